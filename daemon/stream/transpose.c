/* With the compiler's vector types, which become SSE2 on x86-64 and NEON on aarch64. */
#include "daemon/stream/transpose.h"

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
                        uint8_t *out) {
    const size_t side = sizeof(words) / size;
    words now[8], next[8];
#pragma GCC unroll 8
    for (size_t i = 0; i < side; i++)
        memcpy(&now[i], lines[i] + x * size, sizeof(words));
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

/* It takes a copy of the job, which the stores then cannot alias. */
INLINE void move_all(const struct transposition job, size_t size) {
    const size_t side = sizeof(words) / size;
    size_t line = 0;
    for (; (size == 2 || size == 4) && job.columns >= side && line + side <= job.count;
         line += side) {
        for (size_t x = 0; x + side < job.columns; x += side)
            move_square(job.lines + line, x, size, job.places, job.out + line * size);
        move_square(job.lines + line, job.columns - side, size, job.places, job.out + line * size);
    }
    for (; line < job.count; line++)
        for (size_t x = 0; x < job.columns; x++)
            memcpy(job.out + job.places[x] + line * size, job.lines[line] + x * size, size);
}

void transpose(const struct transposition *job) {
    for (size_t i = 0; i < job->count; i++)
        for (size_t at = 0; at < job->columns * job->size; at += 64)
            __builtin_prefetch(job->lines[i] + job->ahead + at);
    switch (job->size) {
    case 1:
        move_all(*job, 1);
        break;
    case 2:
        move_all(*job, 2);
        break;
    case 4:
        move_all(*job, 4);
        break;
    default:
        move_all(*job, 8);
    }
}
