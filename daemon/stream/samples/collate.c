#include "daemon/stream/samples/collate.h"

#include "daemon/stream/request.h"
#include "proto/dtype.h"

#include <inttypes.h>
#include <string.h>

static struct phrase patch_phrase(const uint32_t patch[3]) {
    return phrase_shape((uint64_t[]){patch[0], patch[1], patch[2]}, 3);
}

static int take_patch(uint32_t out[3], const uint32_t *patch, size_t count, struct error *err) {
    bool good = count == 3;
    for (size_t i = 0; good && i < count; i++) {
        out[i] = patch[i];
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
    return request->n_patch || !mock
               ? take_patch(shaping->patch, request->patch, request->n_patch, err)
               : take_patch(shaping->patch, mock->patch, mock->n_patch, err);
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

static int take_exceptions(struct collation *collations, const struct picks *picks,
                           const Wire__OpenStream *request, struct error *err) {
    bool packs = request->kind_case == WIRE__OPEN_STREAM__KIND_PACKS;
    const ProtobufCBinaryData *names = packs ? request->packs->stack : request->samples->pad;
    for (size_t i = 0; i < (packs ? request->packs->n_stack : request->samples->n_pad); i++) {
        struct field_list found;
        TRY(picks_find(picks, names[i], &found, err));
        const struct field *field = &picks->schema->fields[found.fields[0]];
        if (!packs && field->rank == 0)
            return FAIL(err, CODE_INVALID, "field %s is a scalar, so it has no length to pad",
                        quote(field->name).text);
        for (size_t k = 0; k < found.count; k++) {
            struct collation *collation = &collations[found.fields[k]];
            collation->joining = packs ? JOIN_STACK : JOIN_PAD;
            collation->any_length = !packs;
            collation->patched &= !packs;
        }
    }
    return CODE_OK;
}

static int take_own_patch(struct collation *collation, const struct field *field,
                          const Wire__OpenStream__FieldOptions *given, struct error *err) {
    if (given->n_patch && field->rank != 4)
        return FAIL(
            err, CODE_INVALID,
            "`patch` is for fields of [channels, frames, height, width], and %s has %u axes",
            quote(field->name).text, field->rank);
    collation->patched |= given->n_patch > 0;
    return take_patch(collation->patch, given->patch, given->n_patch, err);
}

static int take_own_multiple(struct collation *collation, const struct field *field,
                             const Wire__OpenStream__FieldOptions *given, struct error *err) {
    if (given->pad_multiple > MAX_PAD_MULTIPLE)
        return FAIL(err, CODE_INVALID, "pad_multiple is at most %u", MAX_PAD_MULTIPLE);
    if (given->pad_multiple && collation->joining == JOIN_STACK)
        return FAIL(err, CODE_INVALID, "field %s has a pad_multiple, but is never padded",
                    quote(field->name).text);
    collation->pad_multiple = given->pad_multiple ? given->pad_multiple : collation->pad_multiple;
    return CODE_OK;
}

typedef int option_taker(struct collation *collation, const struct field *field,
                         const Wire__OpenStream__FieldOptions *given, struct error *err);

static int take_by_field(struct collation *collations, const struct picks *picks,
                         const Wire__OpenStream *request, option_taker *take, struct error *err) {
    for (size_t i = 0; i < request->n_by_field; i++) {
        struct field_list found;
        TRY(picks_find(picks, request->by_field[i]->field, &found, err));
        for (const size_t *field = found.fields; field < found.fields + found.count; field++)
            TRY(take(&collations[*field], &picks->schema->fields[*field], request->by_field[i],
                     err));
    }
    return CODE_OK;
}

static int take_pad_values(struct collation *collations, const struct picks *picks,
                           const Wire__OpenStream__Shaping *request, struct error *err) {
    for (size_t i = 0; i < request->n_pad_values; i++) {
        struct field_list found;
        TRY(picks_find(picks, request->pad_values[i]->field, &found, err));
        for (const size_t *field = found.fields; field < found.fields + found.count; field++)
            TRY(set_padding(&collations[*field], &picks->schema->fields[*field],
                            request->pad_values[i]->value, err));
    }
    return CODE_OK;
}

int collations_init(struct collation *collations, struct shaping *shaping,
                    const struct picks *picks, const Wire__OpenStream *request, struct error *err) {
    const struct schema *schema = shaping->snapshot->schema;
    struct collation *end = collations + schema->field_count;
    bool packs = request->kind_case == WIRE__OPEN_STREAM__KIND_PACKS, any_patched = false;
    for (size_t i = 0; i < schema->field_count; i++) {
        const struct field *field = &schema->fields[i];
        collations[i] = (struct collation){.field = i,
                                           .cast = request_cast(request, field, request->dtype),
                                           .patched = shaping->patch[0] && field->rank == 4,
                                           .is_drawn = shaping->snapshot->columns[i].is_drawn,
                                           .pad_multiple = shaping->pad_multiple,
                                           .any_length = packs && field->rank};
        memcpy(collations[i].patch, shaping->patch, sizeof shaping->patch);
        any_patched |= collations[i].patched;
    }
    if (shaping->patch[0] && !any_patched)
        return FAIL(
            err, CODE_INVALID,
            "`patch` is for fields of [channels, frames, height, width], and no field has 4 "
            "axes; store an image with a frame axis of 1");
    for (size_t i = 0; i < picks->count; i++)
        collations[picks->list[i].field].cast = picks->list[i].cast;
    for (size_t i = 0; i < request->n_by_field; i++)
        shaping->has_own_patches |= request->by_field[i]->n_patch > 0;
    TRY(take_by_field(collations, picks, request, take_own_patch, err));
    for (struct collation *each = collations; each < end; each++)
        if (each->any_length || each->patched)
            each->joining = packs && !request->packs->padded ? JOIN_CONCATENATE : JOIN_PAD;
    TRY(take_exceptions(collations, picks, request, err));
    TRY(take_by_field(collations, picks, request, take_own_multiple, err));
    uint64_t chunks = shaping->context_size > 1 ? 2 * (uint64_t)shaping->context_size : 1;
    for (struct collation *each = collations; each < end; each++)
        each->multiple = each->pad_multiple / gcd_u64(each->pad_multiple, chunks) * chunks;
    return take_pad_values(collations, picks, request->shaping, err);
}

int collation_check(const struct collation *collation, const struct shaping *shaping,
                    uint64_t sample, struct error *err) {
    if (!collation->patched)
        return CODE_OK;
    const uint64_t *dims = snapshot_shape(shaping->snapshot, collation->field, sample);
    const char *name = shaping->snapshot->schema->fields[collation->field].name;
    const uint32_t *patch = collation->patch;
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
    const uint32_t *patch = collation->patch;
    if (collation->patched)
        return dims[1] / patch[0] * (dims[2] / patch[1]) * (dims[3] / patch[2]);
    return tensor_rows(dims, shaping->snapshot->schema->fields[collation->field].rank);
}

struct shape collation_shape(const struct collation *collation, const struct shaping *shaping,
                             uint64_t sample) {
    const uint64_t *dims = snapshot_shape(shaping->snapshot, collation->field, sample);
    const uint32_t *patch = collation->patch;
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
