#include "daemon/plan/pool.h"

#include <stdlib.h>
#include <string.h>

#define PREFETCH_PLACES 32

static uint64_t bit(uint32_t index) {
    return (uint64_t)1 << (index % 64);
}

static uint32_t highest(uint64_t bits) {
    return 63 - (uint32_t)__builtin_clzll(bits);
}

static uint32_t class_of(uint32_t length) {
    uint32_t shift = highest(length | 1024) - 10;
    return shift * 1024 + (length >> shift);
}

struct pool *pool_new(uint32_t span) {
    struct pool *pool = malloc(sizeof *pool + (size_t)span * sizeof(struct pool_entry));
    if (pool)
        pool->mask = span - 1;
    return pool;
}

static void refill(struct pool *pool) {
    for (; pool->end < pool->count && pool->end - pool->oldest <= pool->mask; pool->end++) {
        uint32_t place = pool->end, sample = pool->sequence[place];
        if (pool->count - place > PREFETCH_PLACES)
            __builtin_prefetch(&pool->lengths[pool->sequence[place + PREFETCH_PLACES]]);
        uint32_t length = pool->lengths[sample], class = class_of(length);
        struct pool_entry *entry = &pool->entries[place & pool->mask];
        *entry = (struct pool_entry){sample, length, POOL_NONE};
        /* Whether a class is empty is a coin toss, so this and pool_take() avoid branching on it.
         */
        uint32_t *link = pool->present[class / 64] & bit(class)
                             ? &pool->entries[pool->queues[class].last & pool->mask].next
                             : &pool->queues[class].first;
        *link = pool->queues[class].last = place;
        pool->present[class / 64] |= bit(class);
        pool->summary[class / 4096] |= bit(class / 64);
    }
}

void pool_start(struct pool *pool, const uint32_t *sequence, uint32_t count,
                const uint32_t *lengths) {
    pool->sequence = sequence;
    pool->lengths = lengths;
    pool->count = count;
    pool->oldest = pool->end = 0;
    memset(pool->summary, 0, sizeof pool->summary);
    memset(pool->present, 0, sizeof pool->present);
    refill(pool);
}

void pool_extend(struct pool *pool, uint32_t count) {
    pool->count = count;
    refill(pool);
}

/* The oldest of the highest class below `end`. */
static uint32_t first_below(const struct pool *pool, uint32_t end) {
    uint32_t word = end / 64;
    uint64_t bits = pool->present[word] & (bit(end) - 1);
    if (!bits) {
        uint32_t top = word / 64;
        uint64_t words = pool->summary[top] & (bit(word) - 1);
        while (!words && top)
            words = pool->summary[--top];
        if (!words)
            return POOL_NONE;
        word = top * 64 + highest(words);
        bits = pool->present[word];
    }
    return pool->queues[word * 64 + highest(bits)].first;
}

uint32_t pool_longest_within(const struct pool *pool, uint32_t limit) {
    uint32_t class = class_of(limit);
    if ((pool->present[class / 64] & bit(class)) &&
        pool_length(pool, pool->queues[class].first) <= limit)
        return pool->queues[class].first;
    return first_below(pool, class);
}

uint32_t pool_shortest(const struct pool *pool) {
    for (uint32_t top = 0; top <= POOL_WORDS / 64; top++) {
        if (!pool->summary[top])
            continue;
        uint32_t word = top * 64 + (uint32_t)__builtin_ctzll(pool->summary[top]);
        return pool->queues[word * 64 + (uint32_t)__builtin_ctzll(pool->present[word])].first;
    }
    return POOL_NONE;
}

uint32_t pool_take(struct pool *pool, uint32_t place) {
    struct pool_entry *entry = &pool->entries[place & pool->mask];
    uint32_t class = class_of(entry->length), sample = entry->sample;
    pool->queues[class].first = entry->next;
    pool->present[class / 64] ^= (uint64_t)(entry->next == POOL_NONE) << (class % 64);
    pool->summary[class / 4096] ^= (uint64_t)(pool->present[class / 64] == 0) << (class / 64 % 64);
    entry->length = 0;
    while (pool->oldest < pool->end && pool_length(pool, pool->oldest) == 0)
        pool->oldest++;
    refill(pool);
    return sample;
}
