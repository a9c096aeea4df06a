#include "daemon/stream/samples/collate.h"

#include "daemon/stream/request.h"
#include "proto/dtype.h"

#include <inttypes.h>
#include <string.h>

static struct phrase patch_phrase(const uint32_t patch[3]) {
    return phrase_shape((uint64_t[]){patch[0], patch[1], patch[2]}, 3);
}

static int take_patch(struct shaping *shaping, const uint32_t *patch, size_t count,
                      struct error *err) {
    bool good = count == 3;
    for (size_t i = 0; good && i < count; i++) {
        shaping->patch[i] = patch[i];
        good = patch[i] >= 1 && patch[i] <= MAX_PATCH;
    }
    if (count && !good)
        return FAIL(err, CODE_INVALID,
                    "a patch is three sizes of 1 to %d: frames, height and width", MAX_PATCH);
    return CODE_OK;
}

int shaping_init(struct shaping *shaping, const struct snapshot *snapshot,
                 const Wire__OpenStream__Shaping *request, const Wire__Mock *mock,
                 struct error *err) {
    if (!request)
        return FAIL(err, CODE_PROTOCOL, "the request does not say how to shape its batches");
    *shaping = (struct shaping){.snapshot = snapshot,
                                .context_rank = request->context_rank,
                                .context_size = (uint32_t)max_u64(request->context_size, 1),
                                .pad_multiple = max_u64(request->pad_multiple, 1)};
    if (shaping->context_rank >= shaping->context_size)
        return FAIL(err, CODE_INVALID, "context rank %u is not among %u ranks",
                    shaping->context_rank, shaping->context_size);
    if (shaping->pad_multiple > MAX_PAD_MULTIPLE || shaping->context_size > MAX_PAD_MULTIPLE)
        return FAIL(err, CODE_INVALID, "pad_multiple and the context axis are each at most %u",
                    MAX_PAD_MULTIPLE);
    uint64_t chunks = shaping->context_size > 1 ? 2 * (uint64_t)shaping->context_size : 1;
    for (shaping->multiple = shaping->pad_multiple; shaping->multiple % chunks;)
        shaping->multiple += shaping->pad_multiple;
    return request->n_patch || !mock ? take_patch(shaping, request->patch, request->n_patch, err)
                                     : take_patch(shaping, mock->patch, mock->n_patch, err);
}

static int set_padding(struct collation *collation, const struct field *field, double value,
                       struct error *err) {
    uint32_t dtype = collation->cast.to;
    int bits = dtype == DTYPE_BOOL ? 1 : 8 * (int)dtype_size(dtype);
    double span = 2 * (double)((uint64_t)1 << (bits - 1));
    double low = dtype_is_signed_integer(dtype) ? -span / 2 : 0;
    if (collation->joining == JOIN_STACK)
        return FAIL(err, CODE_INVALID, "field %s has a pad value, but is never padded",
                    quote(field->name).text);
    if (convert_can_make(dtype)) {
        convert((struct cast){DTYPE_F64, dtype}, collation->padding, &value, 1);
        return CODE_OK;
    }
    bool fits = dtype_is_float(dtype) ? value == 0 : value >= low && value < low + span;
    uint64_t integer = !fits ? 0 : value < 0 ? (uint64_t)(int64_t)value : (uint64_t)value;
    if (!fits || (value < 0 ? (double)(int64_t)integer : (double)integer) != value)
        return FAIL(err, CODE_INVALID, "field %s is %s, and cannot be padded with %g",
                    quote(field->name).text, dtype_name(dtype), value);
    memcpy(collation->padding, &integer, sizeof integer);
    return CODE_OK;
}

static int take_exceptions(struct collation *collations, const struct schema *schema,
                           const Wire__OpenStream *request, struct error *err) {
    bool packs = request->kind_case == WIRE__OPEN_STREAM__KIND_PACKS;
    const ProtobufCBinaryData *names = packs ? request->packs->stack : request->samples->pad;
    for (size_t i = 0; i < (packs ? request->packs->n_stack : request->samples->n_pad); i++) {
        size_t field;
        TRY(schema_find(schema, names[i].data, names[i].len, &field, err));
        if (!packs && schema->fields[field].rank == 0)
            return FAIL(err, CODE_INVALID, "field %s is a scalar, so it has no length to pad",
                        quote(schema->fields[field].name).text);
        collations[field].joining = packs ? JOIN_STACK : JOIN_PAD;
        collations[field].any_length = !packs;
        collations[field].patched &= !packs;
    }
    return CODE_OK;
}

int collations_init(struct collation *collations, const struct shaping *shaping,
                    const Wire__OpenStream *request, struct error *err) {
    const struct schema *schema = shaping->snapshot->schema;
    bool packs = request->kind_case == WIRE__OPEN_STREAM__KIND_PACKS, any_patched = false;
    for (size_t i = 0; i < schema->field_count; i++) {
        const struct field *field = &schema->fields[i];
        struct collation *collation = &collations[i];
        *collation = (struct collation){.field = i,
                                        .cast = request_cast(request, field),
                                        .patched = shaping->patch[0] && field->rank == 4,
                                        .any_length = packs && field->rank};
        if (collation->any_length || collation->patched)
            collation->joining = packs && !request->packs->padded ? JOIN_CONCATENATE : JOIN_PAD;
        any_patched |= collation->patched;
    }
    if (shaping->patch[0] && !any_patched)
        return FAIL(
            err, CODE_INVALID,
            "`patch` is for fields of [channels, frames, height, width], and no field has 4 "
            "axes; store an image with a frame axis of 1");
    TRY(take_exceptions(collations, schema, request, err));
    for (size_t i = 0; i < request->shaping->n_pad_values; i++) {
        const Wire__OpenStream__PadValue *given = request->shaping->pad_values[i];
        size_t field;
        TRY(schema_find(schema, given->field.data, given->field.len, &field, err));
        TRY(set_padding(&collations[field], &schema->fields[field], given->value, err));
    }
    return CODE_OK;
}

int collation_check(const struct collation *collation, const struct shaping *shaping,
                    uint64_t sample, struct error *err) {
    if (!collation->patched)
        return CODE_OK;
    const uint64_t *dims = snapshot_shape(shaping->snapshot, collation->field, sample);
    const char *name = shaping->snapshot->schema->fields[collation->field].name;
    const uint32_t *patch = shaping->patch;
    if (dims[1] % patch[0] || dims[2] % patch[1] || dims[3] % patch[2])
        return FAIL(err, CODE_INVALID,
                    "field %s of sample %s is %s, whose last three axes do not divide into patches "
                    "of %s; use another patch, or leave the sample out with `keys`",
                    quote(name).text, snapshot_phrase(shaping->snapshot, sample).text,
                    phrase_shape(dims, 4).text, patch_phrase(patch).text);
    if (dims[0] >
        MAX_TOKEN_BYTES / dtype_size(collation->cast.from) / patch[0] / patch[1] / patch[2])
        return FAIL(
            err, CODE_INVALID,
            "patches of %s of the %" PRIu64 " channels of field %s pass the limit of %s a token",
            patch_phrase(patch).text, dims[0], quote(name).text, phrase_size(MAX_TOKEN_BYTES).text);
    return CODE_OK;
}

uint64_t collation_length(const struct collation *collation, const struct shaping *shaping,
                          uint64_t sample) {
    const uint64_t *dims = snapshot_shape(shaping->snapshot, collation->field, sample);
    const uint32_t *patch = shaping->patch;
    if (collation->patched)
        return dims[1] / patch[0] * (dims[2] / patch[1]) * (dims[3] / patch[2]);
    return tensor_rows(dims, shaping->snapshot->schema->fields[collation->field].rank);
}

struct shape collation_shape(const struct collation *collation, const struct shaping *shaping,
                             uint64_t sample) {
    const uint64_t *dims = snapshot_shape(shaping->snapshot, collation->field, sample);
    const uint32_t *patch = shaping->patch;
    struct shape shape;
    shape.rank = collation->patched ? 2 : shaping->snapshot->schema->fields[collation->field].rank;
    for (size_t axis = 0; axis < shape.rank; axis++)
        shape.dims[axis] = dims[axis];
    if (collation->patched) {
        shape.dims[0] = collation_length(collation, shaping, sample);
        shape.dims[1] = dims[0] * patch[0] * patch[1] * patch[2];
    }
    return shape;
}

const uint64_t *collation_fixed_dims(const struct collation *collation,
                                     const struct shaping *shaping, uint64_t sample,
                                     size_t *count) {
    const uint64_t *dims = snapshot_shape(shaping->snapshot, collation->field, sample);
    *count = shaping->snapshot->schema->fields[collation->field].rank;
    if (!collation->any_length)
        return dims;
    *count = collation->patched ? 1 : *count - 1;
    return collation->patched ? dims : dims + 1;
}

uint64_t shape_elements(const struct shape *shape, uint32_t first) {
    uint64_t elements = 1;
    for (size_t axis = first; axis < shape->rank; axis++)
        elements *= shape->dims[axis];
    return elements;
}
