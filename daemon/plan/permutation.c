/* An index is a cell of a nearly square grid. Each round moves one coordinate by a keyed hash of
 * the other, which is a bijection whatever the hash. The grid has fewer than `height` spare cells,
 * and a result among them is sent through again. Such networks are measurably uneven on tiny
 * grids, so small sizes get a Fisher-Yates table and middling ones get twice the rounds. */
#include "daemon/plan/permutation.h"

#define GROUP 32

uint64_t seed_derive(uint64_t key, uint64_t label) {
    uint64_t x = key;
    for (int pass = 0; pass < 2; pass++) {
        x += 0x9e3779b97f4a7c15;
        x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
        x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
        x ^= (x >> 31) ^ (pass == 0 ? label : 0);
    }
    return x;
}

uint64_t seed_below(uint64_t key, uint64_t size) {
    return (uint64_t)(__extension__(unsigned __int128) key * size >> 64);
}

static uint32_t square_root_up(uint64_t value) {
    uint64_t root = 0;
    for (uint64_t bit = (uint64_t)1 << 30; bit; bit >>= 1)
        if ((root | bit) * (root | bit) < value)
            root |= bit;
    return (uint32_t)root + 1;
}

void permutation_init(struct permutation *permutation, uint64_t size, uint64_t key) {
    *permutation = (struct permutation){.size = size};
    if (size <= PERMUTATION_TABLE) {
        for (uint64_t i = 0; i < size; i++) {
            uint64_t other = seed_below(seed_derive(key, i), i + 1);
            permutation->table[i] = permutation->table[other];
            permutation->table[other] = (uint8_t)i;
        }
        return;
    }
    permutation->height = square_root_up(size);
    permutation->width = (uint32_t)((size + permutation->height - 1) / permutation->height);
    permutation->rounds = size < 16384 ? PERMUTATION_MAX_ROUNDS : PERMUTATION_MAX_ROUNDS / 2;
    for (unsigned i = 0; i < permutation->rounds; i++)
        permutation->keys[i] = (uint32_t)seed_derive(key, i);
}

static inline uint32_t displace(uint32_t moved, uint32_t other, uint32_t key, uint32_t modulus) {
    uint32_t x = (other + key) * 0x9e3779b1U;
    x = (x ^ (x >> 15)) * 0x85ebca77U;
    x = (x ^ (x >> 13)) * 0xc2b2ae3dU;
    uint32_t sum = moved + (uint32_t)((uint64_t)x * modulus >> 32), wrapped = sum - modulus;
    return wrapped < sum ? wrapped : sum;
}

uint64_t permutation_at(const struct permutation *permutation, uint64_t index) {
    if (permutation->rounds == 0)
        return permutation->table[index];
    uint32_t y = (uint32_t)(index / permutation->width), x = (uint32_t)(index % permutation->width);
    do {
        for (unsigned i = 0; i < permutation->rounds; i += 2) {
            y = displace(y, x, permutation->keys[i], permutation->height);
            x = displace(x, y, permutation->keys[i + 1], permutation->width);
        }
        index = (uint64_t)y * permutation->width + x;
    } while (index >= permutation->size);
    return index;
}

/* Fixed-length loops over whole groups, so that the compiler vectorises them. */
static inline __attribute__((always_inline)) void
mix_group(const struct permutation *permutation, uint32_t *restrict y, uint32_t *restrict x) {
    const uint32_t height = permutation->height, width = permutation->width;
    for (unsigned round = 0; round < permutation->rounds; round += 2) {
        const uint32_t first = permutation->keys[round], second = permutation->keys[round + 1];
        for (size_t i = 0; i < GROUP; i++) {
            y[i] = displace(y[i], x[i], first, height);
            x[i] = displace(x[i], y[i], second, width);
        }
    }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void mix_group_avx2(const struct permutation *permutation,
                                                           uint32_t *y, uint32_t *x) {
    mix_group(permutation, y, x);
}
#endif

static void mix_group_fastest(const struct permutation *permutation, uint32_t *y, uint32_t *x) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        mix_group_avx2(permutation, y, x);
        return;
    }
#endif
    mix_group(permutation, y, x);
}

void permutation_range(const struct permutation *permutation, uint64_t first, size_t count,
                       uint64_t *out) {
    if (permutation->rounds == 0 || count < GROUP / 4) {
        for (size_t i = 0; i < count; i++)
            out[i] = permutation_at(permutation, first + i);
        return;
    }
    const uint32_t width = permutation->width;
    uint32_t row = (uint32_t)(first / width), column = (uint32_t)(first % width);
    for (size_t done = 0; done < count; done += GROUP) {
        uint32_t y[GROUP], x[GROUP];
        for (size_t i = 0; i < GROUP; i++) {
            y[i] = row;
            x[i] = column;
            if (++column == width) {
                column = 0;
                row++;
            }
        }
        mix_group_fastest(permutation, y, x);
        for (size_t i = 0; i < GROUP && done + i < count; i++) {
            uint64_t index = (uint64_t)y[i] * width + x[i];
            out[done + i] = index < permutation->size ? index : permutation_at(permutation, index);
        }
    }
}
