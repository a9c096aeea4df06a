#include "daemon/index/schema.h"

#include "proto/dtype.h"
#include "proto/key.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct schema *schema_new(uint32_t key_kind, size_t field_count) {
    struct schema *schema = calloc(1, sizeof *schema + field_count * sizeof *schema->fields);
    if (schema)
        schema->key_kind = key_kind;
    return schema;
}

int schema_add(struct schema *schema, const void *name, size_t name_size, uint32_t dtype,
               uint32_t rank, struct error *err) {
    TRY(text_check_field_name(name, name_size, err));
    struct field *field = &schema->fields[schema->field_count];
    *field = (struct field){.dtype = dtype, .rank = rank, .first_dim = schema->dim_count};
    memcpy(field->name, name, name_size);
    if (dtype_size(dtype) == 0)
        return FAIL(err, CODE_INVALID, "field %s has the unknown dtype %u", quote(field->name).text,
                    dtype);
    if (rank > MAX_AXES)
        return FAIL(err, CODE_INVALID, "field %s has %u axes; the limit is %d",
                    quote(field->name).text, rank, MAX_AXES);
    if (schema->field_count && strcmp(field[-1].name, field->name) >= 0)
        return FAIL(err, CODE_INVALID, "field %s is repeated or out of order",
                    quote(field->name).text);
    schema->field_count++;
    schema->dim_count += rank;
    return CODE_OK;
}

void schema_free(struct schema *schema) {
    for (size_t i = 0; schema && i < schema->field_count; i++)
        encoding_release(schema->fields[i].encoding);
    free(schema);
}

int schema_share_encoding(struct schema *schema, struct encoding *encoding, struct error *err) {
    struct field *field = &schema->fields[schema->field_count - 1];
    if (!encoding)
        return CODE_OK;
    if (encoding->head.dtype != field->dtype || encoding->head.row_rank + 1 != field->rank)
        return FAIL(err, CODE_INVALID, "field %s does not have the dtype and axes of its encoding",
                    quote(field->name).text);
    if ((schema->encoded_widths += encoding->width) > MAX_ALL_ENCODED_WIDTHS)
        return FAIL(err, CODE_INVALID,
                    "a row of all encoded fields together has at most %" PRIu64
                    " values; store field %s in another dataset",
                    MAX_ALL_ENCODED_WIDTHS, quote(field->name).text);
    field->encoding = encoding_retain(encoding);
    field->first_loss = schema->loss_count;
    schema->loss_count += 2;
    return CODE_OK;
}

int schema_take_calibration(struct schema *schema, const void *calibration, size_t size,
                            struct error *err) {
    struct encoding *encoding = NULL;
    if (size)
        TRY(encoding_new(calibration, size, &encoding, err));
    int code = schema_share_encoding(schema, encoding, err);
    encoding_release(encoding);
    return code;
}

int schema_add_like(struct schema *schema, const struct field *field, struct error *err) {
    TRY(schema_add(schema, field->name, strlen(field->name), field->dtype, field->rank, err));
    return schema_share_encoding(schema, field->encoding, err);
}

static struct phrase field_names(const struct schema *schema) {
    struct phrase names = {""};
    for (size_t i = 0; i < schema->field_count; i++)
        phrase_list_add(&names, quote(schema->fields[i].name).text);
    return names;
}

int schema_check_key_kind(const struct schema *schema, uint32_t key_kind, struct error *err) {
    if (schema->key_kind != KEY_NONE && schema->key_kind != key_kind)
        return FAIL(err, CODE_INVALID, "the dataset has %s keys, not %s keys",
                    key_kind_name(schema->key_kind), key_kind_name(key_kind));
    return CODE_OK;
}

static int match_encoding(const struct field *have, const struct field *got, struct error *err) {
    uint32_t bits = encoding_bits(have->encoding);
    if (bits != encoding_bits(got->encoding))
        return FAIL(
            err, CODE_CONFLICT,
            "field %s is stored as %s in the dataset, and this writer sends it as %s; write "
            "to another dataset%s",
            quote(have->name).text, encoding_name(bits),
            encoding_name(encoding_bits(got->encoding)),
            got->encoding ? "" : ", or upgrade the client");
    if (bits && !hash_equal(have->encoding->id, got->encoding->id))
        return FAIL(err, CODE_CONFLICT,
                    "field %s was encoded with another calibration than the dataset's; write it to "
                    "another dataset, or decode it first",
                    quote(have->name).text);
    return CODE_OK;
}

int schema_match(const struct schema *schema, const struct schema *offered, struct error *err) {
    TRY(schema_check_key_kind(schema, offered->key_kind, err));
    bool same = schema->field_count == offered->field_count;
    for (size_t i = 0; same && i < schema->field_count; i++)
        same = strcmp(schema->fields[i].name, offered->fields[i].name) == 0;
    if (!same)
        return FAIL(err, CODE_INVALID,
                    "the sample has the fields %s, but every sample of the dataset has %s",
                    field_names(offered).text, field_names(schema).text);
    for (size_t i = 0; i < schema->field_count; i++) {
        const struct field *have = &schema->fields[i], *got = &offered->fields[i];
        if (have->dtype != got->dtype)
            return FAIL(err, CODE_INVALID, "field %s is %s in the dataset, not %s; cast it first",
                        quote(have->name).text, dtype_name(have->dtype), dtype_name(got->dtype));
        if (have->rank != got->rank)
            return FAIL(err, CODE_INVALID,
                        "field %s has %u axes in each sample of the dataset, not %u",
                        quote(have->name).text, have->rank, got->rank);
        TRY(match_encoding(have, got, err));
    }
    return CODE_OK;
}

int schema_find(const struct schema *schema, const void *name, size_t size, size_t *field,
                struct error *err) {
    for (size_t i = 0; i < schema->field_count; i++) {
        const char *candidate = schema->fields[i].name;
        if (strlen(candidate) == size && memcmp(candidate, name, size) == 0) {
            *field = i;
            return CODE_OK;
        }
    }
    return FAIL(err, CODE_NOT_FOUND, "there is no field %s; the fields are %s",
                quote_bytes(name, size).text, field_names(schema).text);
}

int schema_sample_bytes(const struct schema *schema, const uint64_t *dims, size_t dim_count,
                        uint64_t *bytes, struct error *err) {
    if (dim_count != schema->dim_count)
        return FAIL(err, CODE_INVALID, "a sample has %zu dimensions where its fields need %zu",
                    dim_count, schema->dim_count);
    *bytes = 0;
    for (size_t i = 0; i < schema->field_count; i++) {
        const struct field *field = &schema->fields[i];
        const uint64_t *shape = field->rank ? dims + field->first_dim : NULL;
        uint64_t size;
        if (field->encoding && shape &&
            memcmp(shape + 1, field->encoding->row_dims, (field->rank - 1) * sizeof *shape) != 0)
            return FAIL(err, CODE_INVALID, "field %s is %s, and its encoding is for rows of %s",
                        quote(field->name).text, phrase_shape(shape, field->rank).text,
                        phrase_shape(field->encoding->row_dims, field->rank - 1).text);
        if (!tensor_bytes(field->dtype, shape, field->rank, &size) ||
            (*bytes += field_shape_bytes(field, shape)) > MAX_SAMPLE_BYTES)
            return FAIL(err, CODE_INVALID,
                        "field %s of shape %s takes the sample past the limit of %s",
                        quote(field->name).text, phrase_shape(shape, field->rank).text,
                        phrase_size(MAX_SAMPLE_BYTES).text);
    }
    return CODE_OK;
}

uint64_t schema_checksum(const struct schema *schema) {
    uint64_t sum = schema->key_kind;
    for (size_t i = 0; i < schema->field_count; i++)
        sum = hash_checksum(
            (uint32_t[]){schema->fields[i].dtype | encoding_bits(schema->fields[i].encoding) << 16,
                         schema->fields[i].rank},
            2 * sizeof(uint32_t), sum);
    return sum;
}

bool schema_fits_mask(const struct schema *schema, const uint64_t *dims, const uint64_t *kept,
                      size_t kept_count) {
    uint64_t end = 0, rows = 0;
    bool good = kept_count % 2 == 0;
    for (size_t i = 0; good && i < kept_count; i += 2) {
        uint64_t first = kept[i], count = kept[i + 1];
        good = first >= end && count > 0 && span_fits(first, count, MAX_SAMPLE_BYTES);
        end = first + count;
        rows += count;
    }
    for (size_t i = 0; good && kept_count && i < schema->field_count; i++)
        good = schema->fields[i].rank == 0 || field_rows(&schema->fields[i], dims) == rows;
    return good;
}

bool schema_fits_losses(const struct schema *schema, const double *losses, size_t count) {
    bool good = count == 0 || count == schema->loss_count;
    for (size_t i = 0; good && i < count; i++)
        good = losses[i] >= 0 && losses[i] < 0x1p512; /* So their sums are finite too. */
    return good;
}

uint64_t field_shape_bytes(const struct field *field, const uint64_t *shape) {
    if (field->encoding)
        return tensor_rows(shape, field->rank) * field->encoding->row_bytes;
    uint64_t bytes = dtype_size(field->dtype);
    for (size_t i = 0; i < field->rank; i++)
        bytes *= shape[i];
    return bytes;
}

uint64_t field_bytes(const struct field *field, const uint64_t *sample_dims) {
    return field_shape_bytes(field, field->rank ? sample_dims + field->first_dim : NULL);
}

uint64_t field_rows(const struct field *field, const uint64_t *sample_dims) {
    return field->rank ? sample_dims[field->first_dim] : 1;
}

void field_begin_hash(const struct field *field, const uint64_t *sample_dims,
                      struct hasher *hasher) {
    if (field->encoding)
        encoding_begin_hash(field->encoding, field->name, field_rows(field, sample_dims), hasher);
    else
        hasher_begin_field(hasher, field->name, field->dtype,
                           field->rank ? sample_dims + field->first_dim : NULL, field->rank);
}
