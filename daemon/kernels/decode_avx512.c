/* A group is two vectors of floats, and one cache line of 16-bit values. */
#include "daemon/kernels/decode.h"

#ifdef __x86_64__

#include "daemon/kernels/gather.h"

#include "daemon/kernels/avx512.h"

INLINE __m512i load_codes(uint32_t bits, const uint8_t *in, size_t half) {
    __m512i bytes =
        _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)in + (bits == 8 ? half : 0)));
    if (bits == 8)
        return bytes;
    __m512i low =
        half ? _mm512_srli_epi32(bytes, 4) : _mm512_and_si512(bytes, _mm512_set1_epi32(15));
    if (bits == 4)
        return low;
    __m512i tops =
        _mm512_cvtepu8_epi32(_mm_broadcastq_epi64(_mm_loadl_epi64((const __m128i *)(in + 16))));
    __m512i turns = _mm512_mask_blend_epi32(0xff00, _mm512_set1_epi32(half ? 0 : 4),
                                            _mm512_set1_epi32(half ? 30 : 2));
    return _mm512_or_si512(
        low, _mm512_and_si512(_mm512_rolv_epi32(tops, turns), _mm512_set1_epi32(0x30)));
}

INLINE void store(bool streams, __m512i *out, __m512i line) {
    if (streams)
        _mm512_stream_si512(out, line);
    else
        _mm512_storeu_si512(out, line);
}

INLINE void decode_run(uint32_t bits, uint32_t dtype, bool streams, const struct group_run *run) {
    static const uint16_t high_halves[] = {1,  3,  5,  7,  9,  11, 13, 15, 17, 19, 21,
                                           23, 25, 27, 29, 31, 33, 35, 37, 39, 41, 43,
                                           45, 47, 49, 51, 53, 55, 57, 59, 61, 63};
    const __m512i picks = _mm512_loadu_si512(high_halves);
    const float *means = run->encoding->means + run->first;
    const float *scales = run->encoding->scales + run->first;
    const uint8_t *in = run->in, *ahead = run->ahead;
    const size_t size = group_bytes(bits, GROUP_VALUES), count = run->groups * GROUP_VALUES;
    __m512i *out = (__m512i *)run->out;
    for (size_t at = 0; at < count; at += GROUP_VALUES, in += size, ahead += size) {
        gather_prefetch(ahead);
        const __m512 step = _mm512_castsi512_ps(
            _mm512_slli_epi32(_mm512_set1_epi32(_mm_cvtsi128_si32(_mm_loadu_si32(in))), 16));
        __m512 values[2];
        for (size_t half = 0; half < 2; half++) {
            __m512i levels = _mm512_sub_epi32(load_codes(bits, in + STEP_BYTES, half),
                                              _mm512_set1_epi32(1 << (bits - 1)));
            values[half] = _mm512_fmadd_ps(_mm512_mul_ps(_mm512_cvtepi32_ps(levels), step),
                                           _mm512_loadu_ps(scales + at + 16 * half),
                                           _mm512_loadu_ps(means + at + 16 * half));
        }
        if (dtype == DTYPE_F32) {
            store(streams, out++, _mm512_castps_si512(values[0]));
            store(streams, out++, _mm512_castps_si512(values[1]));
        } else if (dtype == DTYPE_F16) {
            __m256i low = _mm512_cvtps_ph(values[0], _MM_FROUND_TO_NEAREST_INT);
            __m256i high = _mm512_cvtps_ph(values[1], _MM_FROUND_TO_NEAREST_INT);
            store(streams, out++, _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1));
        } else {
            store(streams, out++,
                  _mm512_permutex2var_epi16(round_to_bf16(values[0]), picks,
                                            round_to_bf16(values[1])));
        }
    }
}

static KERNEL void kernel(const struct group_run *run) {
    DECODE_SPECIALISED(decode_run, run);
}

decode_kernel *decode_avx512(void) {
    return processor_has_avx512() ? kernel : NULL;
}

#else

decode_kernel *decode_avx512(void) {
    return NULL;
}

#endif
