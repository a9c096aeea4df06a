/* Portable conversion between floating-point dtypes, rounding to nearest even as PyTorch does. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* For a function of plain loops, which is then compiled for each width of vector. */
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Equal dtypes, of any kind, copy. */
struct cast {
    uint32_t from, to;
};

/* Any floating-point dtype converts to these: all but the 8-bit ones. */
bool convert_can_make(uint32_t dtype);
void convert(struct cast cast, void *out, const void *in, size_t count);
/* True if a finite value has become an infinity on this thread since the last call. */
bool convert_take_overflow(void);
