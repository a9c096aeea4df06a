/* A cache line is one vector. */
#include "daemon/kernels/gather.h"

#ifdef __x86_64__

#include "daemon/kernels/avx512.h"

INLINE __m512 load_floats(uint32_t dtype, const uint8_t *in) {
    if (dtype == DTYPE_F32)
        return _mm512_loadu_ps(in);
    __m256i halves = _mm256_loadu_si256((const __m256i *)in);
    if (dtype == DTYPE_F16)
        return _mm512_cvtph_ps(halves);
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}

INLINE __m256i narrow(uint32_t dtype, __m512 values) {
    if (dtype == DTYPE_F16)
        return _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
    __mmask16 numbers = _mm512_cmp_ps_mask(values, values, _CMP_ORD_Q);
    return _mm512_cvtepi32_epi16(
        _mm512_mask_srli_epi32(_mm512_set1_epi32(0x7fc0), numbers, round_to_bf16(values), 16));
}

INLINE __m512i make_line(struct cast cast, const uint8_t *in) {
    if (cast.from == cast.to)
        return _mm512_loadu_si512(in);
    __m512 low = load_floats(cast.from, in);
    if (cast.to == DTYPE_F32)
        return _mm512_castps_si512(low);
    __m512 high = load_floats(cast.from, in + 16 * gather_width(cast.from));
    return _mm512_inserti64x4(_mm512_castsi256_si512(narrow(cast.to, low)), narrow(cast.to, high),
                              1);
}

INLINE bool stream_line(struct cast cast, uint8_t *out, const uint8_t *in) {
    __m512i line = make_line(cast, in);
    _mm512_stream_si512((__m512i *)out, line);
    return gather_may_overflow(cast) &&
           _mm512_cmpgt_epu16_mask(_mm512_and_si512(line, _mm512_set1_epi16(0x7fff)),
                                   _mm512_set1_epi16(gather_largest_finite(cast.to)));
}

#include "daemon/kernels/gather_lines.h"

gather_kernel *gather_avx512(void) {
    return processor_has_avx512() ? dispatch : NULL;
}

#else

gather_kernel *gather_avx512(void) {
    return NULL;
}

#endif
