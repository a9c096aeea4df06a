#include "daemon/plan/lanes.h"

#include "daemon/plan/permutation.h"
#include "proto/bounds.h"

#include <stdlib.h>

#define CANDIDATES 24
#define MOST_LAG_IN_WINDOWS 4

uint32_t blocks_find(const struct blocks *blocks, uint32_t sample) {
    uint32_t block = 0;
    for (uint32_t count = blocks->count; count > 1; count -= count / 2)
        block += blocks->starts[block + count / 2] <= sample ? count / 2 : 0;
    return block;
}

/* No two nodes share a lane if their number divides the lanes'. So this takes the number with the
 * most divisors. */
uint32_t lanes_count(uint32_t slots, uint32_t most) {
    uint32_t best = 1, most_divisors = 1;
    for (uint32_t lanes = 2; lanes <= most && lanes <= LANES_MOST; lanes++) {
        uint32_t divisors = 0;
        for (uint32_t divisor = 1; slots % lanes == 0 && divisor <= lanes; divisor++)
            divisors += lanes % divisor == 0;
        if (divisors >= most_divisors) {
            best = lanes;
            most_divisors = divisors;
        }
    }
    return best;
}

uint64_t lanes_window_steps(const struct blocks *blocks, uint32_t lanes, uint64_t steps) {
    uint64_t window = min_u64((uint64_t)blocks->window / lanes * lanes, blocks->count);
    return divide_up(steps * window, blocks->count);
}

/* In a random order of blocks, the count of each kind strays from its share like a random walk,
 * and soon by more than a window. So each next block is the one of a few candidates that has the
 * most of the kinds that lag. */
struct chooser {
    const struct blocks *blocks;
    const struct kinds *kinds;
    uint32_t *seen;   /* Of each kind. */
    uint32_t *due;    /* Where in the sequence each kind's share would be that many. */
    int64_t place;    /* In the sequence. */
    int64_t most_lag; /* So that rare kinds, which always lag or lead, do not decide alone. */
};

static int64_t lead_of(const struct chooser *chooser, uint32_t block) {
    int64_t sum = 0, most = chooser->most_lag;
    for (uint32_t i = chooser->blocks->starts[block]; i < chooser->blocks->starts[block + 1]; i++) {
        int64_t lead = chooser->due[chooser->kinds->kind_of[i]] - chooser->place;
        sum += lead > most ? most : lead < -most ? -most : lead;
    }
    return sum;
}

static void choose_next(struct chooser *chooser, uint32_t *left, uint32_t count, uint64_t key) {
    const struct blocks *blocks = chooser->blocks;
    /* Small blocks stray less, and there are many more of them to choose. */
    uint64_t wanted = min_u64(blocks->starts[blocks->count] / blocks->count + 2, CANDIDATES);
    uint32_t *candidates[CANDIDATES] = {left}, *best = left;
    wanted = min_u64(wanted, count);
    /* These three passes let the cache misses overlap. */
    for (uint64_t i = 1; i < wanted; i++)
        __builtin_prefetch(candidates[i] = left + seed_below(seed_derive(key, i), count));
    for (uint64_t i = 0; i < wanted; i++)
        __builtin_prefetch(&blocks->starts[*candidates[i]]);
    for (uint64_t i = 0; i < wanted; i++)
        __builtin_prefetch(&chooser->kinds->kind_of[blocks->starts[*candidates[i]]]);
    int64_t least = lead_of(chooser, *best);
    for (uint64_t i = 1; i < wanted; i++) {
        int64_t lead = lead_of(chooser, *candidates[i]);
        best = lead < least ? candidates[i] : best;
        least = lead < least ? lead : least;
    }
    uint32_t block = *best;
    *best = *left;
    *left = block;
    for (uint32_t i = blocks->starts[block]; i < blocks->starts[block + 1]; i++) {
        uint32_t kind = chooser->kinds->kind_of[i];
        chooser->due[kind] =
            (uint32_t)((uint64_t)++chooser->seen[kind] * blocks->starts[blocks->count] /
                       chooser->kinds->sizes[kind]);
        chooser->place++;
    }
}

static bool even_out_kinds(const struct blocks *blocks, uint64_t window, const struct kinds *kinds,
                           uint64_t key, uint32_t *order) {
    uint64_t samples = blocks->starts[blocks->count];
    uint64_t lag = min_u64(MOST_LAG_IN_WINDOWS * window, blocks->count) * samples / blocks->count;
    struct chooser chooser = {blocks, kinds, calloc(kinds->count, 2 * sizeof(uint32_t)),
                              .most_lag = (int64_t)lag};
    if (!chooser.seen)
        return false;
    chooser.due = chooser.seen + kinds->count;
    for (uint32_t i = 0; i < blocks->count; i++)
        choose_next(&chooser, order + i, blocks->count - i, seed_derive(key, i));
    free(chooser.seen);
    return true;
}

static uint32_t *write_range(uint32_t *out, uint32_t first, uint32_t end, bool starts_window) {
    for (uint32_t sample = first; sample < end; sample++)
        *out++ = sample == first && starts_window ? sample | WINDOW_START : sample;
    return out;
}

bool lanes_write_sequence(const struct blocks *blocks, uint32_t lanes, const struct kinds *kinds,
                          uint64_t key, uint32_t *out) {
    uint32_t *order = calloc(blocks->count, sizeof *order), window = blocks->window / lanes;
    if (!order)
        return false;
    for (uint32_t i = 0; i < blocks->count; i++)
        order[i] = i;
    shuffle_numbers(order, blocks->count, seed_derive(key, 0));
    bool made = !kinds || kinds->count == 1 ||
                even_out_kinds(blocks, window, kinds, seed_derive(key, 1), order);
    /* It starts within a block and ends there. A dataset of few blocks would otherwise give each
     * rank the same samples in every epoch, and drop the same ones. */
    const uint32_t *starts = blocks->starts, *first = starts + order[0];
    uint32_t turn = first[0] + (uint32_t)seed_below(seed_derive(key, 2), first[1] - first[0]);
    out = write_range(out, turn, first[1], true);
    for (uint32_t i = 1; i < blocks->count; i++)
        out = write_range(out, starts[order[i]], starts[order[i] + 1], i % window == 0);
    write_range(out, first[0], turn, blocks->count % window == 0);
    free(order);
    return made;
}

void lanes_shuffle_windows(uint32_t *samples, size_t count, uint64_t key) {
    for (size_t first = 0, end = 1; first < count; first = end++) {
        samples[first] &= ~WINDOW_START;
        while (end < count && !(samples[end] & WINDOW_START))
            end++;
        shuffle_numbers(samples + first, end - first, seed_derive(key, first));
    }
}
