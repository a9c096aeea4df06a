/* With the compiler's vector types, which become SSE2 on x86-64 and NEON on aarch64. */
#include "daemon/kernels/transpose.h"

#include <stdbool.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

typedef uint16_t halves __attribute__((vector_size(16)));
typedef uint32_t words __attribute__((vector_size(16)));

#ifdef __clang__
#define PICK(type, a, b, ...) (words) __builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__)
#else
#define PICK(type, a, b, ...) (words) __builtin_shuffle((type)(a), (type)(b), (type){__VA_ARGS__})
#endif

INLINE words zip(words a, words b, size_t size, bool high) {
    if (size == 2)
        return high ? PICK(halves, a, b, 4, 12, 5, 13, 6, 14, 7, 15)
                    : PICK(halves, a, b, 0, 8, 1, 9, 2, 10, 3, 11);
    return high ? PICK(words, a, b, 2, 6, 3, 7) : PICK(words, a, b, 0, 4, 1, 5);
}

/* Zipping the first half of n vectors with the second, log2(n) times, transposes them. */
INLINE void move_square(const uint8_t *const *lines, size_t x, size_t size, const uint32_t *places,
                        uint8_t *out, size_t ahead) {
    const size_t side = sizeof(words) / size;
    words now[8], next[8];
#pragma GCC unroll 8
    for (size_t i = 0; i < side; i++) {
        if (x / side % 4 == 0)
            __builtin_prefetch(lines[i] + x * size + ahead);
        memcpy(&now[i], lines[i] + x * size, sizeof(words));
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
    for (size_t i = 0; i < side; i++)
        memcpy(out + places[x + i], &now[i], sizeof(words));
}

INLINE void move_all(const uint8_t *const *all, size_t count, size_t columns, size_t size,
                     const uint32_t *places, uint8_t *out, size_t ahead) {
    const size_t side = sizeof(words) / size;
    size_t line = 0;
    for (; (size == 2 || size == 4) && columns >= side && line + side <= count; line += side) {
        const uint8_t *lines[16]; /* A copy, which the stores cannot alias. */
        memcpy(lines, all + line, side * sizeof *lines);
        for (size_t x = 0; x + side < columns; x += side)
            move_square(lines, x, size, places, out + line * size, ahead);
        move_square(lines, columns - side, size, places, out + line * size, ahead);
    }
    for (; line < count; line++)
        for (size_t x = 0; x < columns; x++)
            memcpy(out + places[x] + line * size, all[line] + x * size, size);
}

void transpose(const uint8_t *const *lines, size_t count, size_t columns, size_t size,
               const uint32_t *places, uint8_t *out, size_t ahead) {
#ifdef __x86_64__
    size_t done = transpose_avx512(lines, count, columns, size, places, out, ahead);
    lines += done;
    count -= done;
    out += done * size;
#endif
    if (size == 1)
        move_all(lines, count, columns, 1, places, out, ahead);
    else if (size == 2)
        move_all(lines, count, columns, 2, places, out, ahead);
    else if (size == 4)
        move_all(lines, count, columns, 4, places, out, ahead);
    else
        move_all(lines, count, columns, 8, places, out, ahead);
}
