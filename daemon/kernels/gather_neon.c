/* A cache line is four vectors. Every aarch64 processor has NEON. */
#include "daemon/kernels/gather.h"

#ifdef __aarch64__

#include "daemon/kernels/neon.h"

#define KERNEL

INLINE float32x4_t load_floats(uint32_t dtype, const uint8_t *in) {
    if (dtype == DTYPE_F32)
        return vreinterpretq_f32_u8(vld1q_u8(in));
    uint8x8_t halves = vld1_u8(in);
    if (dtype == DTYPE_F16)
        return vcvt_f32_f16(vreinterpret_f16_u8(halves));
    return vreinterpretq_f32_u32(vshll_n_u16(vreinterpret_u16_u8(halves), 16));
}

/* The 16 bytes of output that start at `in`. */
INLINE uint16x8_t make_vector(struct cast cast, const uint8_t *in) {
    if (cast.from == cast.to)
        return vreinterpretq_u16_u8(vld1q_u8(in));
    float32x4_t low = load_floats(cast.from, in);
    if (cast.to == DTYPE_F32)
        return vreinterpretq_u16_f32(low);
    float32x4_t high = load_floats(cast.from, in + 4 * gather_width(cast.from));
    uint16x8_t halves = neon_narrow(cast.to, low, high);
    if (cast.to == DTYPE_F16)
        return halves;
    uint16x8_t numbers =
        vcombine_u16(vmovn_u32(vceqq_f32(low, low)), vmovn_u32(vceqq_f32(high, high)));
    return vbslq_u16(numbers, halves, vdupq_n_u16(0x7fc0));
}

INLINE bool stream_line(struct cast cast, uint8_t *out, const uint8_t *in) {
    const size_t step = 16 / gather_width(cast.to) * gather_width(cast.from);
    const uint16x8_t size = vdupq_n_u16(0x7fff);
    uint16x8_t largest = vdupq_n_u16(0);
    for (size_t i = 0; i < 4; i += 2) {
        uint16x8_t low = make_vector(cast, in + i * step);
        uint16x8_t high = make_vector(cast, in + (i + 1) * step);
        neon_store(true, out + 16 * i, low, high);
        largest = vmaxq_u16(largest, vmaxq_u16(vandq_u16(low, size), vandq_u16(high, size)));
    }
    return gather_may_overflow(cast) && vmaxvq_u16(largest) > gather_largest_finite(cast.to);
}

#include "daemon/kernels/gather_lines.h"

gather_kernel *gather_neon(void) {
    return dispatch;
}

#else

gather_kernel *gather_neon(void) {
    return NULL;
}

#endif
