/* What the AVX-512 kernels share. Include it only on x86-64. */
#pragma once

#include <immintrin.h>

#define KERNEL __attribute__((target("avx512f,avx512bw")))
#define INLINE static inline __attribute__((always_inline)) KERNEL

/* The result is in the high half of each lane. That of a NaN means nothing. */
INLINE __m512i round_to_bf16(__m512 values) {
    __m512i bits = _mm512_castps_si512(values);
    __mmask16 odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
    __m512i even = _mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff));
    return _mm512_mask_add_epi32(even, odd, bits, _mm512_set1_epi32(0x8000));
}
