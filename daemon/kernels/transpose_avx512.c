/* A vector holds four of the squares that transpose.c moves one by one. */
#include "daemon/kernels/gather.h"
#include "daemon/kernels/transpose.h"

#ifdef __x86_64__

#include "daemon/kernels/avx512.h"

INLINE __m512i zip(__m512i a, __m512i b, size_t size, bool high) {
    if (size == 2)
        return high ? _mm512_unpackhi_epi16(a, b) : _mm512_unpacklo_epi16(a, b);
    return high ? _mm512_unpackhi_epi32(a, b) : _mm512_unpacklo_epi32(a, b);
}

INLINE void move_squares(const uint8_t *const *lines, size_t x, size_t size, const uint32_t *places,
                         uint8_t *out, size_t ahead) {
    const size_t side = 16 / size;
    __m512i now[8], next[8];
#pragma GCC unroll 8
    for (size_t i = 0; i < side; i++) {
        __builtin_prefetch(lines[i] + x * size + ahead);
        now[i] = _mm512_loadu_si512(lines[i] + x * size);
    }
#pragma GCC unroll 3
    for (size_t round = 1; round < side; round *= 2) {
#pragma GCC unroll 8
        for (size_t i = 0; i < side; i++)
            next[i] = zip(now[i / 2], now[i / 2 + side / 2], size, i % 2);
#pragma GCC unroll 8
        for (size_t i = 0; i < side; i++)
            now[i] = next[i];
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < side; i++) {
        const uint32_t *place = places + x + i;
        _mm_storeu_si128((__m128i *)(out + place[0]), _mm512_castsi512_si128(now[i]));
        _mm_storeu_si128((__m128i *)(out + place[side]), _mm512_extracti32x4_epi32(now[i], 1));
        _mm_storeu_si128((__m128i *)(out + place[2 * side]), _mm512_extracti32x4_epi32(now[i], 2));
        _mm_storeu_si128((__m128i *)(out + place[3 * side]), _mm512_extracti32x4_epi32(now[i], 3));
    }
}

INLINE size_t move_all(const uint8_t *const *all, size_t count, size_t columns, size_t size,
                       const uint32_t *places, uint8_t *out, size_t ahead) {
    const size_t side = 16 / size, width = 4 * side;
    size_t line = 0;
    for (; columns >= width && line + side <= count; line += side) {
        const uint8_t *lines[8]; /* A copy, which the stores cannot alias. */
        memcpy(lines, all + line, side * sizeof *lines);
        for (size_t x = 0; x + width < columns; x += width)
            move_squares(lines, x, size, places, out + line * size, ahead);
        move_squares(lines, columns - width, size, places, out + line * size, ahead);
    }
    return line;
}

static KERNEL size_t kernel(const uint8_t *const *lines, size_t count, size_t columns, size_t size,
                            const uint32_t *places, uint8_t *out, size_t ahead) {
    return size == 2   ? move_all(lines, count, columns, 2, places, out, ahead)
           : size == 4 ? move_all(lines, count, columns, 4, places, out, ahead)
                       : 0;
}

size_t transpose_avx512(const uint8_t *const *lines, size_t count, size_t columns, size_t size,
                        const uint32_t *places, uint8_t *out, size_t ahead) {
    return processor_has_avx512() ? kernel(lines, count, columns, size, places, out, ahead) : 0;
}

#endif
