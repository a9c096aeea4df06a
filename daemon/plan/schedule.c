#include "daemon/plan/schedule.h"

#include "daemon/plan/permutation.h"
#include "proto/bounds.h"

#include <stdlib.h>

#define SWAPS_AT_ONCE 64

/* Fisher-Yates. The places of several swaps are drawn first, so that their cache misses overlap. */
void shuffle_numbers(uint32_t *numbers, size_t count, uint64_t key) {
    for (size_t first = 1; first < count; first += SWAPS_AT_ONCE) {
        size_t swaps = min_u64(count - first, SWAPS_AT_ONCE);
        uint32_t *others[SWAPS_AT_ONCE];
        for (size_t i = 0; i < swaps; i++) {
            others[i] = numbers + seed_below(seed_derive(key, first + i), first + i + 1);
            __builtin_prefetch(others[i]);
        }
        for (size_t i = 0; i < swaps; i++) {
            uint32_t moved = numbers[first + i];
            numbers[first + i] = *others[i];
            *others[i] = moved;
        }
    }
}

void sequence_write(const struct sequence *sequence, uint64_t key, uint32_t *out) {
    uint64_t count = sequence->count, windows = divide_up(count, sequence->window);
    uint64_t block = sequence->shuffle && windows > 1 ? sequence->block : count;
    struct permutation blocks;
    permutation_init(&blocks, divide_up(count, block), seed_derive(key, 0));
    for (uint64_t i = 0, at = 0; i < blocks.size; i++) {
        uint64_t first = permutation_at(&blocks, i) * block;
        for (uint64_t sample = first; sample < first + block && sample < count; sample++)
            out[at++] = (uint32_t)sample;
    }
    for (uint64_t i = 0; sequence->shuffle && i < windows; i++) {
        uint64_t first = count * i / windows, end = count * (i + 1) / windows;
        shuffle_numbers(out + first, end - first, seed_derive(key, i + 1));
    }
}

bool schedule_init(struct schedule *schedule, uint64_t samples, uint64_t groups) {
    schedule->samples = malloc(samples * sizeof(uint32_t));
    schedule->starts = calloc(groups + 1, sizeof(uint32_t));
    return schedule->samples && schedule->starts;
}

void schedule_destroy(struct schedule *schedule) {
    free(schedule->samples);
    free(schedule->starts);
    *schedule = (struct schedule){0};
}
