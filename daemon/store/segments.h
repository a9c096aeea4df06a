/* Read access to a dataset's segments, from any thread. Each is mapped on first use, and remembers
 * which of its pages have been checked since they last came from disk. */
#pragma once

#include "daemon/store/chunk.h"

#include <pthread.h>
#include <stdatomic.h>

#define SEGMENTS_PER_SHELF 1024

struct segment {
    const uint8_t *base;
    struct timespec modified;
    _Atomic uint64_t checked[SEGMENT_BYTES / CHUNK_PAGE / 64];
};

struct shelf {
    struct segment *_Atomic segments[SEGMENTS_PER_SHELF];
};

struct segments {
    int folder;
    uint64_t seed;
    bool borrowed; /* Segment 0 is memory that is not ours, and needs no checks. */
    pthread_mutex_t lock;
    struct shelf *_Atomic shelves[MAX_SEGMENTS / SEGMENTS_PER_SHELF];
};

/* `segments` must be zeroed, and the folder must outlive it. */
void segments_init(struct segments *segments, int folder, uint64_t seed);
void segments_destroy(struct segments *segments);

/* Makes `memory` the only segment, before any is used. */
int segments_borrow(struct segments *segments, const void *memory, struct error *err);

enum check { CHECK_IF_NEW, CHECK_ALWAYS };

/* Brings an extent into memory and verifies the pages that need it. Call it under guard_run(). */
int segments_admit(struct segments *segments, const struct extent *extent, enum check check,
                   struct error *err);

/* Forgets the checks of files that have been written since they were made. */
void segments_notice_changes(struct segments *segments);

/* The bytes of an extent that has been admitted. */
static inline const uint8_t *segments_bytes(struct segments *segments,
                                            const struct extent *extent) {
    struct shelf *shelf = segments->shelves[extent->segment / SEGMENTS_PER_SHELF];
    struct segment *segment = shelf->segments[extent->segment % SEGMENTS_PER_SHELF];
    return segment->base + extent_file_offset(extent);
}
