#include "daemon/snapshot/mock.h"

#include "proto/convert.h"
#include "proto/dtype.h"
#include "proto/frame.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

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

static void locate(struct block_source *source, const struct extent *extents, size_t count,
                   const uint8_t **addresses) {
    const uint8_t *values = ((struct mock *)source)->values.data;
    for (size_t i = 0; i < count; i++)
        addresses[i] = values + extent_file_offset(&extents[i]);
}

static int read_values(struct block_source *source, struct block_reader *reader UNUSED,
                       const struct extent *extent, uint8_t *pages UNUSED, const uint8_t **bytes,
                       struct error *err UNUSED) {
    locate(source, extent, 1, bytes);
    return CODE_OK;
}

static int map_values(struct block_source *source UNUSED, const struct extent *extent UNUSED,
                      _Atomic int *patience UNUSED, bool *unverified UNUSED,
                      struct error *err UNUSED) {
    return CODE_OK;
}

static void prefetch(struct block_source *source UNUSED, struct block_reader *reader UNUSED,
                     const struct extent *extent UNUSED) {
}

static void begin_maps(struct block_source *source UNUSED) {
}

static void end_maps(struct block_source *source UNUSED, uint64_t worth_keeping UNUSED) {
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
    static const struct block_source_ops ops = {.read = read_values,
                                                .prefetch = prefetch,
                                                .map = map_values,
                                                .locate = locate,
                                                .begin_maps = begin_maps,
                                                .end_maps = end_maps};
    mock->blocks = (struct block_source){.ops = &ops, .in_memory = true};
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

/* The values come from integer arithmetic, so that they are the same on every machine. */
#define STEP 512 /* Elements, of which a page holds a whole number. */

static uint64_t random_bits(uint64_t *state) {
    uint64_t x = *state += 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93;
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93;
    return x ^ (x >> 32);
}

/* The sum of eight 16-bit numbers, brought to a mean of 0 and a variance of 1. */
static float nearly_normal(uint64_t *state) {
    const uint64_t even = 0x0000ffff0000ffff, a = random_bits(state), b = random_bits(state);
    uint64_t sums = (a & even) + (a >> 16 & even) + (b & even) + (b >> 16 & even);
    return (float)((int32_t)(sums + (sums >> 32)) - 4 * 65535) * (1 / 53509.92F);
}

static void make_field(const Wire__Mock__Part *part, uint64_t state, uint8_t *out, uint64_t size) {
    uint32_t dtype = part->field->dtype;
    for (const uint8_t *end = out + size; out < end; out += STEP * dtype_size(dtype)) {
        if (part->values == WIRE__MOCK__VALUES__NORMAL) {
            float values[STEP];
            for (size_t i = 0; i < STEP; i++)
                values[i] = nearly_normal(&state);
            convert((struct cast){DTYPE_F32, dtype}, out, values, STEP);
        } else {
            uint64_t values[STEP];
            for (size_t i = 0; i < STEP; i++)
                values[i] = (random_bits(&state) >> 32) * part->limit >> 32;
            memcpy(out, values, sizeof values);
        }
    }
}

static int make_values(struct dataset *dataset, struct error *err) {
    struct mock *mock = dataset->mock;
    pthread_mutex_lock(&dataset->table_lock);
    bool made = mock->values.data;
    /* It is never kept, so its file has no name and ends when the dataset is closed. */
    int code = made ? CODE_OK : table_create(&mock->values, &dataset->tables, mock->size, err);
    for (size_t i = 0; !made && code == CODE_OK && i < mock->schema->field_count; i++) {
        const char *name = mock->schema->fields[i].name;
        struct extent start = cycle_extent(mock->cycles[i], 0, 0, 0);
        make_field(mock->message->parts[i], hash_checksum(name, strlen(name), mock->message->seed),
                   (uint8_t *)mock->values.data + extent_file_offset(&start), mock->sizes[i]);
    }
    if (code != CODE_OK)
        table_close(&mock->values);
    pthread_mutex_unlock(&dataset->table_lock);
    return code;
}

int mock_describe(struct dataset *dataset, struct snapshot *snapshot, struct error *err) {
    const struct mock *mock = dataset->mock;
    snapshot->uniform = true;
    snapshot->samples = mock->message->samples;
    snapshot->origin.scan_records = NULL;
    snapshot->origin.pack_defaults = mock->message;
    for (size_t i = 0; i < snapshot->schema->field_count; i++)
        snapshot->columns[i] =
            (struct column){.dims = mock->message->parts[i]->dims, .cycle = mock->cycles[i]};
    return make_values(dataset, err);
}

int mock_find(struct dataset *dataset, struct key key, Record__Sample **record, struct error *err) {
    const struct mock *mock = dataset->mock;
    uint64_t sample = (uint64_t)key_decode_integer(key.bytes);
    *record = NULL;
    if (sample >= mock->message->samples)
        return CODE_OK;
    TRY(make_values(dataset, err));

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
