#include "proto/encoding.h"

#include "proto/convert.h"
#include "proto/dtype.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define CACHE_LINE 64

bool encoding_takes_dtype(uint32_t dtype) {
    return dtype == DTYPE_F16 || dtype == DTYPE_BF16 || dtype == DTYPE_F32;
}

const char *encoding_name(uint32_t bits) {
    return bits == 8 ? "int8" : bits == 6 ? "int6" : bits == 4 ? "int4" : "plain";
}

/* Gives where the means start, or 0 if the sizes do not fit. */
static size_t take_shape(struct encoding *encoding, const uint8_t *bytes, size_t size) {
    const struct calibration_head *head = &encoding->head;
    if (size < sizeof *head)
        return 0;
    memcpy(&encoding->head, bytes, sizeof *head);
    size_t start = sizeof *head + (size_t)head->row_rank * sizeof(uint64_t);
    if (head->row_rank == 0 || head->row_rank >= MAX_AXES || size < start)
        return 0;
    memcpy(encoding->row_dims, bytes + sizeof *head, start - sizeof *head);
    encoding->width = 1;
    for (size_t axis = 0; axis < head->row_rank; axis++)
        if (encoding->row_dims[axis] == 0 || encoding->row_dims[axis] > MAX_ENCODED_WIDTH ||
            (encoding->width *= encoding->row_dims[axis]) > MAX_ENCODED_WIDTH)
            return 0;
    return size == start + 2 * encoding->width * sizeof(float) ? start : 0;
}

static bool has_usable_numbers(const struct encoding *encoding) {
    bool good = isfinite(encoding->head.expected_loss);
    for (size_t i = 0; i < encoding->width; i++) {
        float scale = encoding->scales[i];
        good &= isfinite(encoding->means[i]) & isfinite(scale) & (scale > 0) &
                (float_to_bits(scale) % 0x10000 == 0);
    }
    return good;
}

int encoding_new(const void *calibration, size_t size, struct encoding **out, struct error *err) {
    struct encoding shape = {.references = 1, .calibration_size = size};
    size_t start = take_shape(&shape, calibration, size);
    if (!start)
        return FAIL(err, CODE_INVALID, "a calibration of %zu bytes does not fit its own shape",
                    size);
    if (!encoding_has_bits(shape.head.bits) || !encoding_takes_dtype(shape.head.dtype))
        return FAIL(err, CODE_INVALID, "this latentd knows no encoding of %s in %u bits",
                    dtype_name(shape.head.dtype), shape.head.bits);
    size_t means_at = round_up(sizeof shape + start, CACHE_LINE);
    struct encoding *encoding = aligned_alloc(CACHE_LINE, round_up(means_at + size, CACHE_LINE));
    if (!encoding)
        return FAIL_MEMORY(err);
    *encoding = shape;
    encoding->calibration = memcpy((uint8_t *)encoding + means_at - start, calibration, size);
    encoding->means = (const float *)(encoding->calibration + start);
    encoding->scales = encoding->means + shape.width;
    encoding->row_bytes = encoded_bytes(shape.head.bits, shape.width);
    encoding->id = hash_bytes(calibration, size);
    if (!has_usable_numbers(encoding)) {
        free(encoding);
        return FAIL(err, CODE_INVALID, "a calibration has a mean or a scale that cannot be used");
    }
    *out = encoding;
    return CODE_OK;
}

struct encoding *encoding_retain(struct encoding *encoding) {
    if (encoding)
        encoding->references++;
    return encoding;
}

void encoding_release(struct encoding *encoding) {
    if (encoding && --encoding->references == 0)
        free(encoding);
}

void encoding_begin_hash(const struct encoding *encoding, const char *name, uint64_t rows,
                         struct hasher *hasher) {
    hasher_begin_field(hasher, name, DTYPE_U8, (uint64_t[]){rows, encoding->row_bytes}, 2);
    hasher_update(hasher, &encoding->id, sizeof encoding->id);
}

static inline void unpack(uint32_t bits, const uint8_t *in, size_t count, uint8_t *codes) {
    const size_t half = (count + 1) / 2, quarter = (count + 3) / 4;
    if (bits == 8) {
        memcpy(codes, in, count);
        return;
    }
    for (size_t i = 0; i < half; i++) {
        codes[i] = in[i] & 15;
        codes[half + i] = in[i] >> 4;
    }
    for (size_t part = 0; bits == 6 && part < 4; part++)
        for (size_t i = 0; i < quarter; i++)
            codes[part * quarter + i] |= (in[half + i] >> 2 * part & 3) << 4;
}

static inline void decode_group(const struct encoding *encoding, const uint8_t *in, size_t first,
                                size_t count, float *restrict values) {
    const float step = float_from_bits((uint32_t)(in[0] | in[1] << 8) << 16);
    const int zero = 1 << (encoding->head.bits - 1);
    uint8_t codes[GROUP_VALUES] = {0};
    unpack(encoding->head.bits, in + STEP_BYTES, count, codes);
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(codes[i] - zero) * step * encoding->scales[first + i] +
                    encoding->means[first + i];
}

void encoding_decode(const struct encoding *encoding, const uint8_t *in, size_t first, size_t count,
                     void *out) {
    const struct cast cast = {DTYPE_F32, encoding->head.dtype};
    for (size_t done = 0; done < count; done += GROUP_VALUES) {
        float values[GROUP_VALUES];
        size_t some = min_u64(count - done, GROUP_VALUES);
        if (some == GROUP_VALUES) /* The constant lets the compiler use vectors. */
            decode_group(encoding, in, first + done, GROUP_VALUES, values);
        else
            decode_group(encoding, in, first + done, some, values);
        convert(cast, (uint8_t *)out + done * dtype_size(cast.to), values, some);
        in += group_bytes(encoding->head.bits, GROUP_VALUES);
    }
}
