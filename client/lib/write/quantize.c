/* The loops are plain, and of a constant length for full groups, so that the compiler uses vectors.
 * Each sum has a lane for each place in a group, which fixes the order of its additions. */
#include "client/lib/write/quantize.h"

#include "proto/convert.h"
#include "proto/dtype.h"

#include <math.h>
#include <stdlib.h>

#define INLINE static inline __attribute__((always_inline))
#define SIGN 0x80000000U
#define ROUNDER 0x1.8p23F      /* Adding it leaves the nearest integer in a float's low bits. */
#define SMALLEST_STEP 0x1p-60F /* With the smallest scale, no product is subnormal. */
#define LARGEST_F16 65504.0F
#define ROWS_IN_FLOATS 256
#define TILE_GROUPS 16

struct row {
    const float *means, *scales, *inverse_scales;
    float *deviations;
    uint32_t bits, dtype;
    float errors[GROUP_VALUES], squares[GROUP_VALUES];
};

INLINE float load(uint32_t dtype, const void *in, size_t i) {
    if (dtype == DTYPE_F32) {
        float value;
        memcpy(&value, (const uint8_t *)in + i * sizeof value, sizeof value);
        return value;
    }
    uint16_t half;
    memcpy(&half, (const uint8_t *)in + i * sizeof half, sizeof half);
    if (dtype == DTYPE_BF16)
        return float_from_bits((uint32_t)half << 16);
    /* An infinity or a NaN comes out above the largest float16. */
    return float_from_bits((uint32_t)(half & 0x8000) << 16 | (uint32_t)(half & 0x7fff) << 13) *
           0x1p112F;
}

INLINE bool is_in_range(uint32_t dtype, const void *in, size_t count) {
    uint32_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t size = float_to_bits(load(dtype, in, i)) & ~SIGN;
        largest = size > largest ? size : largest;
    }
    return largest <= float_to_bits(dtype == DTYPE_F16 ? LARGEST_F16 : LARGEST_ENCODED);
}

/* As the dtype rounds, but for float16's subnormal numbers. */
INLINE float rounded(uint32_t dtype, float value) {
    uint32_t bits = float_to_bits(value), dropped = dtype == DTYPE_BF16 ? 16 : 13;
    uint32_t mask = (1U << dropped) - 1;
    return dtype == DTYPE_F32 ? value
                              : float_from_bits((bits + mask / 2 + (bits >> dropped & 1)) & ~mask);
}

/* The value that is furthest from its mean gets code 0, so that all codes are used. The step is
 * rounded away from zero, so that no value needs a lower code. */
INLINE float choose_step(const struct row *row, uint32_t dtype, const void *in, size_t first,
                         size_t count) {
    uint32_t furthest = 0;
    for (size_t i = first; i < first + count; i++) {
        uint32_t bits =
            float_to_bits((load(dtype, in, i) - row->means[i]) * row->inverse_scales[i]);
        uint32_t by_size = bits << 1 | bits >> 31;
        furthest = by_size > furthest ? by_size : furthest;
    }
    float step = float_from_bits(furthest >> 1 | furthest << 31) *
                 float_from_bits(SIGN | (128 - row->bits) << 23);
    return fabsf(step) < SMALLEST_STEP ? 0
                                       : float_from_bits((float_to_bits(step) + 0xffff) & ~0xffffU);
}

INLINE void pack(uint32_t bits, const uint8_t *codes, size_t count, uint8_t *restrict out) {
    const size_t half = (count + 1) / 2, quarter = (count + 3) / 4;
    if (bits == 8) {
        memcpy(out, codes, count);
        return;
    }
    for (size_t i = 0; i < half; i++)
        out[i] = (uint8_t)((codes[i] & 15) | (codes[half + i] & 15) << 4);
    for (size_t i = 0; bits == 6 && i < quarter; i++)
        out[half + i] =
            (uint8_t)(codes[i] >> 4 | (codes[quarter + i] & 0x30) >> 2 |
                      (codes[2 * quarter + i] & 0x30) | (codes[3 * quarter + i] & 0x30) << 2);
}

INLINE void encode_group(struct row *restrict row, uint32_t dtype, const void *restrict in,
                         size_t first, size_t count, float step, uint8_t *restrict out) {
    const float *restrict means = row->means + first, *restrict scales = row->scales + first;
    const float *restrict inverse_scales = row->inverse_scales + first;
    float *restrict deviations = row->deviations + first;
    const float inverse_step = step == 0 ? 0 : 1 / step;
    const int32_t zero = 1 << (row->bits - 1);
    uint8_t codes[GROUP_VALUES] = {0};
    for (size_t i = 0; i < count; i++) {
        float value = load(dtype, in, first + i), deviation = value - means[i];
        int32_t level =
            (int32_t)(float_to_bits(deviation * inverse_scales[i] * inverse_step + ROUNDER) -
                      float_to_bits(ROUNDER));
        level = level < zero ? level : zero - 1;
        /* One level nearer to the mean is between that and the value, so it cannot overflow. */
        if (dtype == DTYPE_F16)
            level -= (fabsf((float)level * step * scales[i] + means[i]) > LARGEST_F16) *
                     ((level > 0) - (level < 0));
        float error = rounded(dtype, (float)level * step * scales[i] + means[i]) - value;
        codes[i] = (uint8_t)(level + zero);
        row->errors[i] += error * error;
        row->squares[i] += deviation * deviation;
        deviations[i] += deviation;
    }
    memcpy(out, &(uint16_t){(uint16_t)(float_to_bits(step) >> 16)}, STEP_BYTES);
    pack(row->bits, codes, count, out + STEP_BYTES);
}

/* Choosing the steps of several groups first hides how long each takes. */
INLINE bool encode_row(struct row *row, uint32_t dtype, const void *in, size_t width,
                       uint8_t *out) {
    const size_t groups = width / GROUP_VALUES, size = group_bytes(row->bits, GROUP_VALUES);
    if (!is_in_range(dtype, in, width))
        return false;
    for (size_t first = 0; first < groups; first += TILE_GROUPS) {
        float steps[TILE_GROUPS];
        size_t count = min_u64(groups - first, TILE_GROUPS);
        for (size_t i = 0; i < count; i++)
            steps[i] = choose_step(row, dtype, in, (first + i) * GROUP_VALUES, GROUP_VALUES);
        for (size_t i = 0; i < count; i++, out += size)
            encode_group(row, dtype, in, (first + i) * GROUP_VALUES, GROUP_VALUES, steps[i], out);
    }
    size_t rest = width % GROUP_VALUES;
    if (rest)
        encode_group(row, dtype, in, width - rest, rest,
                     choose_step(row, dtype, in, width - rest, rest), out);
    return true;
}

WIDEST_VECTORS static bool encode_any_row(struct quantizer *quantizer, const void *in,
                                          uint8_t *out) {
    const struct encoding *encoding = quantizer->encoding;
    struct row row = {.means = encoding->means,
                      .scales = encoding->scales,
                      .inverse_scales = quantizer->inverse_scales,
                      .deviations = quantizer->deviations,
                      .bits = encoding->head.bits,
                      .dtype = encoding->head.dtype};
    bool good = row.dtype == DTYPE_BF16  ? encode_row(&row, DTYPE_BF16, in, encoding->width, out)
                : row.dtype == DTYPE_F16 ? encode_row(&row, DTYPE_F16, in, encoding->width, out)
                                         : encode_row(&row, DTYPE_F32, in, encoding->width, out);
    for (size_t half = GROUP_VALUES / 2; half; half /= 2) {
        for (size_t i = 0; i < half; i++) {
            row.errors[i] += row.errors[half + i];
            row.squares[i] += row.squares[half + i];
        }
    }
    quantizer->all.squared_error += row.errors[0];
    quantizer->all.squared_deviation += row.squares[0];
    quantizer->recent.squared_error += row.errors[0];
    quantizer->recent.squared_deviation += row.squares[0];
    return good;
}

bool quantize_row(struct quantizer *quantizer, const void *row, uint8_t *out) {
    if (!encode_any_row(quantizer, row, out))
        return false;
    if (++quantizer->pending_rows == ROWS_IN_FLOATS)
        quantizer_settle(quantizer);
    return true;
}

void quantizer_settle(struct quantizer *quantizer) {
    const size_t width = quantizer->encoding->width;
    for (size_t i = 0; i < width; i++) {
        quantizer->all.deviations[i] += quantizer->deviations[i];
        quantizer->recent.deviations[i] += quantizer->deviations[i];
        quantizer->deviations[i] = 0;
    }
    quantizer->all.rows += quantizer->pending_rows;
    quantizer->recent.rows += quantizer->pending_rows;
    quantizer->pending_rows = 0;
}

double loss_sums_spread(const struct loss_sums *sums, size_t width) {
    enum { LANES = 8 };
    double lanes[LANES] = {0}, shift = 0;
    size_t whole = width - width % LANES;
    for (size_t i = 0; i < whole; i += LANES)
        for (size_t lane = 0; lane < LANES; lane++)
            lanes[lane] += sums->deviations[i + lane] * sums->deviations[i + lane];
    for (size_t i = whole; i < width; i++)
        shift += sums->deviations[i] * sums->deviations[i];
    for (size_t lane = 0; lane < LANES; lane++)
        shift += lanes[lane];
    double spread = sums->rows ? sums->squared_deviation - shift / (double)sums->rows : 0;
    return spread > 0 ? spread : 0;
}

int quantizer_init(struct quantizer *quantizer, struct encoding *encoding, struct error *err) {
    *quantizer = (struct quantizer){.encoding = encoding,
                                    .inverse_scales = calloc(2 * encoding->width, sizeof(float)),
                                    .all.deviations = calloc(2 * encoding->width, sizeof(double))};
    if (!quantizer->inverse_scales || !quantizer->all.deviations)
        return FAIL_MEMORY(err);
    quantizer->deviations = quantizer->inverse_scales + encoding->width;
    quantizer->recent.deviations = quantizer->all.deviations + encoding->width;
    for (size_t i = 0; i < encoding->width; i++)
        quantizer->inverse_scales[i] = 1 / encoding->scales[i];
    return CODE_OK;
}

void quantizer_clear_recent(struct quantizer *quantizer) {
    quantizer->recent = (struct loss_sums){.deviations = quantizer->recent.deviations};
    memset(quantizer->recent.deviations, 0, quantizer->encoding->width * sizeof(double));
}

void quantizer_destroy(struct quantizer *quantizer) {
    encoding_release(quantizer->encoding);
    free(quantizer->inverse_scales);
    free(quantizer->all.deviations);
    *quantizer = (struct quantizer){0};
}
