/* Every conversion goes through f32, which holds each narrower format exactly. A NaN stays a NaN,
 * with F16C's bits for f16. */
#include "proto/convert.h"

#include "proto/bounds.h"
#include "proto/dtype.h"

#include <math.h>
#include <string.h>

#define STEP 256

static _Thread_local bool overflowed;

static float from_f16(uint32_t half) {
    uint32_t sign = (half & 0x8000) << 16, exponent = half >> 10 & 0x1f, fraction = half & 0x3ff;
    if (exponent == 0)
        return float_from_bits(sign | float_to_bits((float)fraction * 0x1p-24F));
    if (exponent == 0x1f)
        return float_from_bits(sign | 0x7f800000 | (fraction ? 0x400000 : 0) | fraction << 13);
    return float_from_bits(sign | (exponent + 112) << 23 | fraction << 13);
}

static float from_e4m3(uint32_t byte) {
    uint32_t sign = (byte & 0x80) << 24, exponent = byte >> 3 & 0xf, fraction = byte & 7;
    if (exponent == 0)
        return float_from_bits(sign | float_to_bits((float)fraction * 0x1p-9F));
    if ((byte & 0x7f) == 0x7f)
        return float_from_bits(sign | 0x7fc00000);
    return float_from_bits(sign | (exponent + 120) << 23 | fraction << 20);
}

static uint32_t shift_to_nearest_even(uint32_t value, unsigned shift) {
    return (value + (1U << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

static uint16_t to_f16(float value) {
    uint32_t bits = float_to_bits(value), size = bits & 0x7fffffff, exponent = size >> 23, half = 0;
    if (size > 0x7f800000)
        half = 0x7e00 | (size >> 13 & 0x3ff);
    else if (exponent > 142)
        half = 0x7c00;
    else if (exponent > 112)
        half = shift_to_nearest_even(size - (112U << 23), 13);
    else if (exponent > 101)
        half = shift_to_nearest_even((size & 0x7fffff) | 0x800000, 126 - exponent);
    return (uint16_t)((bits >> 16 & 0x8000) | half);
}

static uint16_t to_bf16(float value) {
    uint32_t bits = float_to_bits(value);
    return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : (uint16_t)shift_to_nearest_even(bits, 16);
}

/* Rounds towards zero and marks an inexact result in its last bit, so that rounding again to 16
 * bits gives what rounding once would. */
static float round_to_odd(double value) {
    float nearest = (float)value;
    if (nearest == value || isnan(value))
        return nearest;
    return float_from_bits((float_to_bits(nearest) - (fabs((double)nearest) > fabs(value))) | 1);
}

#define EACH(expression)               \
    for (size_t i = 0; i < count; i++) \
        expression;                    \
    break

static void widen(struct cast cast, float *out, const void *in, size_t count) {
    const double *doubles = in;
    switch (cast.from) {
    case DTYPE_F16:
        EACH(out[i] = from_f16(((const uint16_t *)in)[i]));
    case DTYPE_BF16:
        EACH(out[i] = float_from_bits((uint32_t)((const uint16_t *)in)[i] << 16));
    case DTYPE_F64:
        EACH(out[i] = cast.to == DTYPE_F32 ? (float)doubles[i] : round_to_odd(doubles[i]));
    case DTYPE_F8_E4M3:
        EACH(out[i] = from_e4m3(((const uint8_t *)in)[i]));
    case DTYPE_F8_E5M2:
        EACH(out[i] = from_f16((uint32_t)((const uint8_t *)in)[i] << 8));
    default:
        memcpy(out, in, count * sizeof *out);
    }
}

static void narrow(uint32_t dtype, void *out, const float *in, size_t count) {
    switch (dtype) {
    case DTYPE_F16:
        EACH(((uint16_t *)out)[i] = to_f16(in[i]));
    case DTYPE_BF16:
        EACH(((uint16_t *)out)[i] = to_bf16(in[i]));
    case DTYPE_F64:
        EACH(((double *)out)[i] = in[i]);
    default:
        memcpy(out, in, count * sizeof *in);
    }
}

static bool made_infinity(struct cast cast, const void *out, const void *in, const float *middle,
                          size_t count) {
    bool any = false;
    if (cast.to == DTYPE_F32) {
        for (size_t i = 0; cast.from == DTYPE_F64 && i < count; i++)
            any |= isinf(middle[i]) && !isinf(((const double *)in)[i]);
    } else if (cast.to != DTYPE_F64) {
        uint16_t infinity = cast.to == DTYPE_F16 ? 0x7c00 : 0x7f80;
        for (size_t i = 0; i < count; i++)
            any |= (((const uint16_t *)out)[i] & 0x7fff) == infinity && !isinf(middle[i]);
    }
    return any;
}

bool convert_take_overflow(void) {
    bool was = overflowed;
    overflowed = false;
    return was;
}

bool convert_can_make(uint32_t dtype) {
    return dtype_is_float(dtype) && dtype_size(dtype) > 1;
}

void convert(struct cast cast, void *out, const void *in, size_t count) {
    size_t in_size = dtype_size(cast.from), out_size = dtype_size(cast.to);
    if (cast.from == cast.to) {
        memcpy(out, in, count * in_size);
        return;
    }
    float middle[STEP];
    for (size_t done = 0; done < count; done += STEP) {
        size_t step = min_u64(STEP, count - done);
        const uint8_t *from = (const uint8_t *)in + done * in_size;
        uint8_t *to = (uint8_t *)out + done * out_size;
        widen(cast, middle, from, step);
        narrow(cast.to, to, middle, step);
        overflowed |= made_infinity(cast, to, from, middle, step);
    }
}
