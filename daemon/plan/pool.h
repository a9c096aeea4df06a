/* The next stretch of a sequence, from which a packer takes the oldest sample or the one that fits
 * best, each in constant time. Lengths are sorted into classes: exact below 2,048, and within 0.1%
 * above. Each class is a queue, and two levels of bits say which classes have samples. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define POOL_CLASSES (22 * 1024)
#define POOL_WORDS (POOL_CLASSES / 64)
#define POOL_NONE UINT32_MAX

struct pool_entry {
    uint32_t sample;
    uint32_t length; /* 0 once taken. */
    uint32_t next;   /* In its class. */
};

struct pool {
    const uint32_t *sequence, *lengths;
    uint32_t count, oldest, end; /* Places in the sequence. */
    uint32_t mask;
    uint64_t summary[POOL_WORDS / 64 + 1], present[POOL_WORDS];
    struct {
        uint32_t first, last;
    } queues[POOL_CLASSES];
    struct pool_entry entries[];
};

/* `span` is a power of two. Free the pool with free(). */
struct pool *pool_new(uint32_t span);
/* Lengths are 1 to 2^31 - 1. The pool reads no place of `sequence` twice, and more places than
 * samples were taken, so the taken samples may be written over it. */
void pool_start(struct pool *pool, const uint32_t *sequence, uint32_t count,
                const uint32_t *lengths);

/* Lets it go on to place `count` of the sequence. */
void pool_extend(struct pool *pool, uint32_t count);

/* These give a place in the sequence, or POOL_NONE. */
static inline uint32_t pool_oldest(const struct pool *pool) {
    return pool->oldest < pool->count ? pool->oldest : POOL_NONE;
}
uint32_t pool_longest_within(const struct pool *pool, uint32_t limit);
uint32_t pool_shortest(const struct pool *pool);

static inline uint32_t pool_length(const struct pool *pool, uint32_t place) {
    return pool->entries[place & pool->mask].length;
}

/* Takes a place that one of the three gave, and returns its sample. */
uint32_t pool_take(struct pool *pool, uint32_t place);
