/* Memory for the disk to write into: whole pages, from large regions of huge pages. Freed frames
 * are used again as they are, because a fresh page costs more than reading into it. It has
 * no lock of its own. */
#pragma once

#include "proto/buffer.h"

#define ARENA_NUMBERED 256

/* All zeros is an empty arena. */
struct arena {
    struct buffer regions; /* By address. */
    size_t rover;
    /* The first regions are numbered, so that they can be registered with the kernel. One gets a
     * new serial whenever it may have got other pages. 0 is a number that is free. */
    uint64_t serials[ARENA_NUMBERED], last_serial;
};

struct arena_region {
    uint64_t serial; /* 0 if it has no number. */
    unsigned number;
    uint8_t *base;
    uint64_t size;
};

/* Frames of at least this size are aligned to a page; the others come from malloc(). */
#define ARENA_ALIGNED_FROM 16384

/* What a frame of this size takes. */
uint64_t arena_cost(uint64_t size);
/* NULL when out of memory. */
uint8_t *arena_take(struct arena *arena, uint64_t size);
void arena_give(struct arena *arena, uint8_t *frame, uint64_t size);
struct arena_region arena_region_of(const struct arena *arena, const uint8_t *frame, uint64_t size);

/* Unmaps empty regions for as long as there are more than `keep` bytes of regions. */
void arena_trim(struct arena *arena, uint64_t keep);
/* Gives the system back each huge page that no frame lies in. */
void arena_purge(struct arena *arena);
/* Every frame must have been given back. */
void arena_destroy(struct arena *arena);
