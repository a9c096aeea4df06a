/* A dataset's segment files, as a block source. A read verifies every page each time, and maps
 * nothing. Streams of data that fits the page cache map each file on first use instead, and it
 * remembers which of its pages have been checked since they last came from disk. */
#pragma once

#include "daemon/segment/block_source.h"

#include <pthread.h>

#define SEGMENTS_PER_GROUP 1024

struct segments {
    struct block_source source;
    int folder;
    uint64_t seed;
    pthread_mutex_t lock;
    unsigned users, mapped;
    struct map_group *_Atomic groups[MAX_SEGMENTS / SEGMENTS_PER_GROUP];
};

/* `segments` must be zeroed, and the folder must outlive it. */
void segments_init(struct segments *segments, int folder, uint64_t seed);
void segments_destroy(struct segments *segments);

/* Fails with CODE_DAMAGED unless it lies within a segment. */
int extent_check(const struct extent *extent, struct error *err);
