/* What the NEON kernels share. Include it only on aarch64. */
#pragma once

#include "proto/dtype.h"

#include <arm_neon.h>

#define INLINE static inline __attribute__((always_inline))

INLINE uint16x4_t neon_round_to_bf16(float32x4_t values) {
    uint32x4_t bits = vreinterpretq_u32_f32(values);
    uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    return vaddhn_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7fff)));
}

/* To float16, or to bfloat16 if no value is a NaN. */
INLINE uint16x8_t neon_narrow(uint32_t dtype, float32x4_t low, float32x4_t high) {
    if (dtype == DTYPE_F16)
        return vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(low), high));
    return vcombine_u16(neon_round_to_bf16(low), neon_round_to_bf16(high));
}

/* The non-temporal store has no intrinsic. */
INLINE void neon_store(bool streams, uint8_t *out, uint16x8_t low, uint16x8_t high) {
    if (streams) {
        __asm__("stnp %q2, %q3, [%1]" : "=m"(*(uint8_t(*)[32])out) : "r"(out), "w"(low), "w"(high));
    } else {
        vst1q_u8(out, vreinterpretq_u8_u16(low));
        vst1q_u8(out + 16, vreinterpretq_u8_u16(high));
    }
}
