/* A group is four vectors of floats. */
#include "daemon/kernels/decode.h"

#ifdef __x86_64__

#include "daemon/kernels/gather.h"
#include "proto/dtype.h"

#include <immintrin.h>

#define KERNEL __attribute__((target("avx2,f16c,fma")))
#define INLINE static inline __attribute__((always_inline)) KERNEL

INLINE __m256i widen(const uint8_t *in) {
    return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)in));
}

INLINE __m256i load_codes(uint32_t bits, const uint8_t *in, size_t quarter) {
    if (bits == 8)
        return widen(in + 8 * quarter);
    __m256i bytes = widen(in + 8 * (quarter % 2));
    __m256i low =
        quarter >= 2 ? _mm256_srli_epi32(bytes, 4) : _mm256_and_si256(bytes, _mm256_set1_epi32(15));
    if (bits == 4)
        return low;
    __m256i tops = _mm256_srli_epi32(_mm256_slli_epi32(widen(in + 16), 4), 2 * (int)quarter);
    return _mm256_or_si256(low, _mm256_and_si256(tops, _mm256_set1_epi32(0x30)));
}

/* No value is a NaN. */
INLINE __m256i to_bf16(__m256 values) {
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_srli_epi32(_mm256_slli_epi32(bits, 15), 31);
    return _mm256_srli_epi32(
        _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd), 16);
}

INLINE __m256i narrow(uint32_t dtype, __m256 low, __m256 high) {
    if (dtype == DTYPE_BF16)
        return _mm256_permute4x64_epi64(_mm256_packus_epi32(to_bf16(low), to_bf16(high)), 0xd8);
    return _mm256_set_m128i(_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void decode_run(uint32_t bits, uint32_t dtype, bool streams, const struct group_run *run) {
    const struct group_run own = *run;
    const float *means = own.encoding->means + own.first,
                *scales = own.encoding->scales + own.first;
    __m256i *out = (__m256i *)own.out;
    for (size_t group = 0; group < own.groups; group++) {
        const uint8_t *in = own.in + group * group_bytes(bits, GROUP_VALUES);
        gather_prefetch(own.ahead + (in - own.in));
        const __m256 step =
            _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_broadcastd_epi32(_mm_loadu_si32(in)), 16));
        __m256 values[4];
        for (size_t i = 0; i < 4; i++, means += 8, scales += 8) {
            __m256i levels = _mm256_sub_epi32(load_codes(bits, in + STEP_BYTES, i),
                                              _mm256_set1_epi32(1 << (bits - 1)));
            values[i] = _mm256_fmadd_ps(_mm256_mul_ps(_mm256_cvtepi32_ps(levels), step),
                                        _mm256_loadu_ps(scales), _mm256_loadu_ps(means));
        }
        for (size_t i = 0; i < 4; i += dtype == DTYPE_F32 ? 1 : 2) {
            __m256i vector = dtype == DTYPE_F32 ? _mm256_castps_si256(values[i])
                                                : narrow(dtype, values[i], values[i + 1]);
            if (streams)
                _mm256_stream_si256(out++, vector);
            else
                _mm256_storeu_si256(out++, vector);
        }
    }
}

static KERNEL void kernel(const struct group_run *run) {
    DECODE_SPECIALISED(decode_run, run);
}

decode_kernel *decode_avx2(void) {
    return processor_has_avx2() && __builtin_cpu_supports("fma") ? kernel : NULL;
}

#else

decode_kernel *decode_avx2(void) {
    return NULL;
}

#endif
