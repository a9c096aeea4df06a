/* A keyed bijection on [0, size) that needs no table of that size. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define PERMUTATION_TABLE 256
#define PERMUTATION_MAX_ROUNDS 12

struct permutation {
    uint64_t size;
    uint32_t height, width; /* The Feistel network acts on a height x width grid. */
    unsigned rounds;        /* 0 for a table. */
    union {
        uint32_t keys[PERMUTATION_MAX_ROUNDS];
        uint8_t table[PERMUTATION_TABLE];
    };
};

/* Derives an independent key from a key and a label. */
uint64_t seed_derive(uint64_t key, uint64_t label);
/* Scales a key to [0, size). */
uint64_t seed_below(uint64_t key, uint64_t size);

/* `size` is at most 2^60. */
void permutation_init(struct permutation *permutation, uint64_t size, uint64_t key);
uint64_t permutation_at(const struct permutation *permutation, uint64_t index);
/* out[i] = permutation_at(first + i), several times faster. */
void permutation_range(const struct permutation *permutation, uint64_t first, size_t count,
                       uint64_t *out);
