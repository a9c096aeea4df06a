/* Gives the bytes of many short extents in the order in which they are named, however they lie on
 * disk. It reads the segments once in their own order, deals the bytes into a temporary file by
 * where they belong, and reads that back a memory-load at a time. */
#pragma once

#include "daemon/base/progress.h"
#include "daemon/segment/block_reader.h"

struct payload_sorting {
    struct block_reader *reader;
    uint32_t segments;
    uint64_t bytes;  /* That the extents have, roughly. */
    uint64_t memory; /* All that it takes. */
    int folder;
    struct progress *progress; /* Gets half of the bytes. */
};

struct payload_sorter;

/* False if the temporary file would be written in pieces too short to gain anything. */
bool payload_sorter_fits(const struct payload_sorting *sorting);

/* Free the sorter even on failure. */
int payload_sorter_new(const struct payload_sorting *sorting, struct payload_sorter **out,
                       struct error *err);
void payload_sorter_free(struct payload_sorter *sorter);

int payload_sorter_add(struct payload_sorter *sorter, struct extent extent, struct error *err);
/* Once it has them all. If an extent cannot be read, `*failed` is where its bytes belong. */
int payload_sorter_deal(struct payload_sorter *sorter, uint64_t *failed, struct error *err);
/* The next one or more of `*size` bytes. Sets `*size`. */
int payload_sorter_next(struct payload_sorter *sorter, const uint8_t **bytes, uint64_t *size,
                        struct error *err);
