/* A group is two vectors of codes, and eight of floats. */
#include "daemon/kernels/decode.h"

#ifdef __aarch64__

#include "daemon/kernels/gather.h"
#include "daemon/kernels/neon.h"

INLINE int8x16_t load_levels(uint32_t bits, const uint8_t *in, size_t half) {
    uint8x16_t codes = vld1q_u8(in + (bits == 8 ? 16 * half : 0));
    if (bits < 8)
        codes = half ? vshrq_n_u8(codes, 4) : vandq_u8(codes, vdupq_n_u8(15));
    if (bits == 6) {
        uint8x8_t tops = vld1_u8(in + 16);
        uint8x16_t moved = half ? vcombine_u8(tops, vshr_n_u8(tops, 2))
                                : vcombine_u8(vshl_n_u8(tops, 4), vshl_n_u8(tops, 2));
        codes = vorrq_u8(codes, vandq_u8(moved, vdupq_n_u8(0x30)));
    }
    return vreinterpretq_s8_u8(vsubq_u8(codes, vdupq_n_u8((uint8_t)(1 << (bits - 1)))));
}

INLINE void decode_run(uint32_t bits, uint32_t dtype, bool streams, const struct group_run *run) {
    const struct group_run own = *run;
    const float *means = own.encoding->means + own.first,
                *scales = own.encoding->scales + own.first;
    uint8_t *out = own.out;
    for (size_t group = 0; group < own.groups; group++) {
        const uint8_t *in = own.in + group * group_bytes(bits, GROUP_VALUES);
        gather_prefetch(own.ahead + (in - own.in));
        const float step = float_from_bits((uint32_t)(in[0] | in[1] << 8) << 16);
        for (size_t half = 0; half < 2; half++) {
            int8x16_t levels = load_levels(bits, in + STEP_BYTES, half);
            int16x8_t low = vmovl_s8(vget_low_s8(levels)), high = vmovl_high_s8(levels);
            int32x4_t wide[] = {vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low),
                                vmovl_s16(vget_low_s16(high)), vmovl_high_s16(high)};
            float32x4_t values[4];
            for (size_t i = 0; i < 4; i++, means += 4, scales += 4)
                values[i] = vfmaq_f32(vld1q_f32(means), vmulq_n_f32(vcvtq_f32_s32(wide[i]), step),
                                      vld1q_f32(scales));
            for (size_t i = 0; dtype == DTYPE_F32 && i < 4; i += 2, out += 32)
                neon_store(streams, out, vreinterpretq_u16_f32(values[i]),
                           vreinterpretq_u16_f32(values[i + 1]));
            if (dtype != DTYPE_F32) {
                neon_store(streams, out, neon_narrow(dtype, values[0], values[1]),
                           neon_narrow(dtype, values[2], values[3]));
                out += 32;
            }
        }
    }
}

static void kernel(const struct group_run *run) {
    DECODE_SPECIALISED(decode_run, run);
}

decode_kernel *decode_neon(void) {
    return kernel;
}

#else

decode_kernel *decode_neon(void) {
    return NULL;
}

#endif
