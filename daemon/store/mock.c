#include "daemon/store/mock.h"

#include "daemon/store/samples.h"
#include "proto/dtype.h"
#include "proto/frame.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

static int check_values(const Wire__Mock__Part *part, const struct field *field,
                        struct error *err) {
    if (part->values == WIRE__MOCK__VALUES__BELOW_LIMIT && field->dtype == DTYPE_I64 && part->limit)
        return CODE_OK;
    if (part->values == WIRE__MOCK__VALUES__NORMAL && dtype_is_float(field->dtype) &&
        dtype_size(field->dtype) > 1)
        return CODE_OK;
    return FAIL(
        err, CODE_INVALID,
        "a mock's values are float16, bfloat16, float32 or float64, so field %s cannot be %s",
        quote(field->name).text, dtype_name(field->dtype));
}

static int add_part(struct mock *mock, size_t index, struct error *err) {
    const Wire__Mock__Part *part = mock->message->parts[index];
    if (!part->field || part->n_dims != part->field->rank)
        return FAIL(err, CODE_PROTOCOL, "a field of the mock lacks its shape");
    TRY(schema_add(mock->schema, part->field->name.data, part->field->name.len, part->field->dtype,
                   part->field->rank, err));
    const struct field *field = &mock->schema->fields[index];
    TRY(check_values(part, field, err));
    uint64_t bytes;
    if (!tensor_bytes(field->dtype, part->dims, field->rank, &bytes) || bytes == 0 ||
        bytes > MAX_MOCK_FIELD_BYTES)
        return FAIL(err, CODE_INVALID,
                    "field %s would be %s, and a mock's fields take 1 byte to %s in each sample",
                    quote(field->name).text, phrase_shape(part->dims, field->rank).text,
                    phrase_size(MAX_MOCK_FIELD_BYTES).text);
    for (size_t axis = 0; axis < field->rank; axis++)
        mock->dims[field->first_dim + axis] = part->dims[axis];
    uint64_t step = round_up(bytes, 64) | 64;
    mock->cycles[index] = (struct cycle){(uint32_t)(mock->size / CHUNK_PAGE - 1), (uint32_t)step};
    mock->sizes[index] =
        round_up(min_u64((mock->message->samples - 1) * step, CYCLE_BYTES) + bytes, CHUNK_PAGE);
    mock->size += mock->sizes[index];
    return CODE_OK;
}

int mock_load(ProtobufCBinaryData recipe, struct mock **out, struct error *err) {
    struct mock *mock = *out = calloc(1, sizeof *mock);
    if (!mock)
        return FAIL_MEMORY(err);
    const Wire__Mock *message = mock->message =
        frame_unpack(&wire__mock__descriptor, recipe.data, recipe.len);
    if (!message && errno == ENOMEM)
        return FAIL_MEMORY(err);
    if (!message || message->n_parts == 0 || message->n_parts > MAX_MOCK_FIELDS)
        return FAIL(err, CODE_PROTOCOL, "a mock has 1 to %d fields", MAX_MOCK_FIELDS);
    if (message->samples == 0 || message->samples > MAX_MOCK_SAMPLES)
        return FAIL(err, CODE_INVALID, "a mock has 1 to %" PRIu64 " samples, not %" PRIu64,
                    MAX_MOCK_SAMPLES, message->samples);
    mock->recipe = recipe;
    mock->size = CHUNK_PAGE; /* Where a chunk has its checksums. */
    mock->schema = schema_new(KEY_INTEGER, message->n_parts);
    if (!mock->schema)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < message->n_parts; i++)
        TRY(add_part(mock, i, err));
    return CODE_OK;
}

void mock_free(struct mock *mock) {
    if (!mock)
        return;
    table_close(&mock->values);
    frame_free_message(mock->message);
    free(mock->schema);
    free(mock);
}

static Record__Sample any_sample(const struct mock *mock) {
    Record__Sample record = RECORD__SAMPLE__INIT;
    record.n_dims = mock->schema->dim_count;
    record.dims = (uint64_t *)mock->dims;
    return record;
}

void mock_count(const struct mock *mock, struct totals *totals) {
    Record__Sample record = any_sample(mock);
    totals_count(totals, &record, mock->message->samples);
    totals->digest = hash_bytes(mock->recipe.data, mock->recipe.len);
}

int mock_find(struct dataset *dataset, struct key key, Record__Sample **record, struct error *err) {
    const struct mock *mock = dataset->mock;
    uint64_t sample = (uint64_t)key_decode_integer(key.bytes);
    *record = NULL;
    if (sample >= mock->message->samples)
        return CODE_OK;
    pthread_mutex_lock(&dataset->table_lock);
    int code = mock_make_values(dataset, err);
    pthread_mutex_unlock(&dataset->table_lock);
    TRY(code);

    struct extent extents[MAX_MOCK_FIELDS];
    Record__Sample made = any_sample(mock);
    for (size_t i = 0; i < mock->schema->field_count; i++)
        extents[i] = cycle_extent(mock->cycles[i], sample, 0,
                                  field_bytes(&mock->schema->fields[i], mock->dims));
    made.n_extents = mock->schema->field_count * EXTENT_WORDS;
    made.extents = (uint32_t *)extents;
    *record = frame_copy_message(&made.base);
    return *record ? CODE_OK : FAIL_MEMORY(err);
}
