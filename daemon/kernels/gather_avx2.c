/* A cache line is two vectors. */
#include "daemon/kernels/gather.h"

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>

#define KERNEL __attribute__((target("avx2,f16c")))
#define INLINE static inline __attribute__((always_inline)) KERNEL

INLINE __m256 load_floats(uint32_t dtype, const uint8_t *in) {
    if (dtype == DTYPE_F32)
        return _mm256_loadu_ps((const float *)in);
    __m128i halves = _mm_loadu_si128((const __m128i *)in);
    if (dtype == DTYPE_F16)
        return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

INLINE __m256i round_to_bf16(__m256 values) {
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i biased = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
    __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    return _mm256_blendv_epi8(_mm256_srli_epi32(biased, 16), _mm256_set1_epi32(0x7fc0), nan);
}

/* The 32 bytes of output that start at `in`. */
INLINE __m256i make_vector(struct cast cast, const uint8_t *in) {
    if (cast.from == cast.to)
        return _mm256_loadu_si256((const __m256i *)in);
    __m256 low = load_floats(cast.from, in);
    if (cast.to == DTYPE_F32)
        return _mm256_castps_si256(low);
    __m256 high = load_floats(cast.from, in + 8 * gather_width(cast.from));
    if (cast.to == DTYPE_F16)
        return _mm256_set_m128i(_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT),
                                _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
    return _mm256_permute4x64_epi64(_mm256_packus_epi32(round_to_bf16(low), round_to_bf16(high)),
                                    0xd8);
}

INLINE bool has_infinity(uint32_t dtype, __m256i low, __m256i high) {
    __m256i size = _mm256_set1_epi16(0x7fff);
    __m256i largest = _mm256_max_epu16(_mm256_and_si256(low, size), _mm256_and_si256(high, size));
    return _mm256_movemask_epi8(
        _mm256_cmpgt_epi16(largest, _mm256_set1_epi16(gather_largest_finite(dtype))));
}

INLINE bool stream_line(struct cast cast, uint8_t *out, const uint8_t *in) {
    __m256i low = make_vector(cast, in);
    __m256i high = make_vector(cast, in + 32 / gather_width(cast.to) * gather_width(cast.from));
    _mm256_stream_si256((__m256i *)out, low);
    _mm256_stream_si256((__m256i *)out + 1, high);
    return gather_may_overflow(cast) && has_infinity(cast.to, low, high);
}

#include "daemon/kernels/gather_lines.h"

bool processor_has_avx2(void) {
    unsigned eax, ebx, ecx = 0, edx;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (ecx & bit_F16C);
}

gather_kernel *gather_avx2(void) {
    return processor_has_avx2() ? dispatch : NULL;
}

#else

gather_kernel *gather_avx2(void) {
    return NULL;
}

#endif
