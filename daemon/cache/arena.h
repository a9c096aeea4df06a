/* Memory for the disk to write into: whole pages, from large regions of huge pages. Freed frames
 * are used again as they are, because a fresh page costs more than reading into it. It has
 * no lock of its own. */
#pragma once

#include "proto/buffer.h"

/* All zeros is an empty arena. */
struct arena {
    struct buffer regions; /* By address. */
    size_t rover;
};

/* Frames of at least this size are aligned to a page; the others come from malloc(). */
#define ARENA_ALIGNED_FROM 16384

/* What a frame of this size takes. */
uint64_t arena_cost(uint64_t size);
/* NULL when out of memory. */
uint8_t *arena_take(struct arena *arena, uint64_t size);
void arena_give(struct arena *arena, uint8_t *frame, uint64_t size);

/* Unmaps empty regions for as long as there are more than `keep` bytes of regions. */
void arena_trim(struct arena *arena, uint64_t keep);
/* Gives the system back each huge page that no frame lies in. */
void arena_purge(struct arena *arena);
/* Every frame must have been given back. */
void arena_destroy(struct arena *arena);
