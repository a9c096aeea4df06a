/* Puts records of one size in order, in bounded memory, when each knows its place and every place
 * is taken once. What does not fit is dealt into buckets in an unnamed file, and each bucket is
 * then sorted likewise. So it takes two sequential passes up to memory² / 256 KiB, and three far
 * beyond. */
#pragma once

#include "daemon/base/progress.h"

#include <stddef.h>

/* A record starts with its place, as a uint64_t. */
struct sorting {
    uint64_t count, record_bytes;
    uint64_t unit;   /* `take` gets multiples of this many records, until the last. */
    uint64_t memory; /* For at least two units. */
    int folder;
    struct progress *progress;
    int (*take)(void *context, const uint8_t *records, uint64_t count, struct error *err);
    void *context;
};

struct sorter;

/* Besides `memory`, it takes this much. */
uint64_t sorter_extra_bytes(const struct sorting *sorting);

/* Free the sorter even on failure. `sorting` must outlive it. */
int sorter_new(const struct sorting *sorting, struct sorter **out, struct error *err);
int sorter_add(struct sorter *sorter, const uint8_t *record, struct error *err);
/* Once it has every record. */
int sorter_finish(struct sorter *sorter, struct error *err);
void sorter_free(struct sorter *sorter);
