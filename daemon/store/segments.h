/* A dataset's segments, from any thread. Streams of data that fits the page cache map each on first
 * use, and it remembers which of its pages have been checked since they last came from disk. */
#pragma once

#include "daemon/store/chunk.h"

#include <pthread.h>
#include <stdatomic.h>

#define SEGMENTS_PER_SHELF 1024
#define FULL_PATIENCE 256

struct segment {
    const uint8_t *base;
    struct timespec modified;
    _Atomic uint64_t checked[SEGMENT_BYTES / CHUNK_PAGE / 64];
};

struct shelf {
    struct segment *_Atomic segments[SEGMENTS_PER_SHELF];
};

/* Where a segment of a mixture really is. */
struct route {
    struct segments *segments;
    uint32_t id;
};

struct segments {
    const struct route *routes; /* If set, it has no files of its own. */
    uint32_t route_count;
    int folder;
    uint64_t seed;
    bool borrowed; /* Segment 0 is memory that is not ours, and needs no checks. */
    pthread_mutex_t lock;
    unsigned users, mapped;
    struct shelf *_Atomic shelves[MAX_SEGMENTS / SEGMENTS_PER_SHELF];
};

/* `segments` must be zeroed, and the folder must outlive it. */
void segments_init(struct segments *segments, int folder, uint64_t seed);
void segments_destroy(struct segments *segments);

/* Makes `memory` the only segment, before any is used. */
int segments_borrow(struct segments *segments, const void *memory, struct error *err);

/* Before any is used. Each dataset's routes start with its segment 0. */
void segments_set_routes(struct segments *segments, const struct route *routes, uint32_t count);

static inline struct route segments_route(struct segments *segments, uint32_t id) {
    return segments->routes ? segments->routes[id] : (struct route){segments, id};
}

/* Brackets the use of maps. Each user forgets the checks of files that were written since, and
 * the last one unmaps them all if they span more than `worth_keeping` bytes. */
void segments_begin_use(struct segments *segments);
void segments_end_use(struct segments *segments, uint64_t worth_keeping);

/* Brings an extent into memory and verifies the pages that need it. Call it under guard_run().
 * Waits for the disk use `*patience` up, and extents that were in memory restore it. Once more than
 * about one in nine is missing, it gives CODE_BUSY instead of waiting. */
int segments_admit(struct segments *segments, const struct extent *extent, _Atomic int *patience,
                   struct error *err);
/* Call before anything else reads these bytes of a file, which may bring them in unchecked. */
void segments_forget(struct segments *segments, uint32_t id, uint64_t start, uint64_t size);

/* This and segments_forget() follow no routes. */
int segments_open_file(const struct segments *segments, uint32_t id, int *fd, struct error *err);
int extent_check(const struct extent *extent, struct error *err);
/* These give CODE_DAMAGED. */
int segments_fail_checksum(uint32_t id, uint64_t offset, struct error *err);
int segments_fail_unreadable(uint32_t id, uint64_t offset, struct error *err);

/* The bytes of an extent that has been admitted. */
static inline const uint8_t *segments_bytes(struct segments *segments,
                                            const struct extent *extent) {
    struct route route = segments_route(segments, extent->segment);
    struct shelf *shelf = route.segments->shelves[route.id / SEGMENTS_PER_SHELF];
    struct segment *segment = shelf->segments[route.id % SEGMENTS_PER_SHELF];
    return segment->base + extent_file_offset(extent);
}
