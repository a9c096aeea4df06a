/* Where a snapshot's payload comes from. A block source gives the verified bytes of an extent in
 * one of two ways: it reads them into the caller's memory, or it maps them.
 *
 * Segment files (segments.h), a mock's values (mock.h) locations (remote.h) and mixtures
 * (mixture.h) are block sources. Any thread may use one. */
#pragma once

#include "daemon/segment/chunk.h"
#include "proto/error.h"

#include <stdatomic.h>

struct block_source;
struct block_reader;

struct read_request;
struct segments;

#define FULL_PATIENCE 256

struct stored_place {
    bool is_remote;          /* If not, the rest is 0. */
    uint64_t offset, length; /* In its segment's object; and the bytes that follow it there. */
};

struct block_source_ops {
    /* `pages` is aligned, and has room for the pages that the extent touches, up to a chunk's.
     * `*bytes` is then in there, or in memory of the source's own. */
    int (*read)(struct block_source *source, struct block_reader *reader,
                const struct extent *extent, uint8_t *pages, const uint8_t **bytes,
                struct error *err);
    /* Starts to bring in an extent that will be read or mapped soon. */
    void (*prefetch)(struct block_source *source, struct block_reader *reader,
                     const struct extent *extent);

    /* Brings an extent into memory and verifies the pages that need it. Call it under guard_run().
     * Waits for the disk use `*patience` up, and extents that were in memory restore it. Once more
     * than about one in nine is missing, it gives CODE_NOT_CACHED instead of waiting.
     *
     * With `unverified`, it only sets that if any page needs verifying. The caller must then
     * `verify` whatever it copies, while that is in the processor's cache. */
    int (*map)(struct block_source *source, const struct extent *extent, _Atomic int *patience,
               bool *unverified, struct error *err);
    /* The addresses of extents that have been mapped. */
    void (*locate)(struct block_source *source, const struct extent *extents, size_t count,
                   const uint8_t **addresses);
    /* Brackets a stream's use of maps. The last user unmaps them all, if they span more than
     * `worth_keeping` bytes. */
    void (*begin_maps)(struct block_source *source);
    void (*end_maps)(struct block_source *source, uint64_t worth_keeping);

    /* A source with `read_bytes` has these, and cannot be mapped. The first gets many extents at
     * once. The second says where an extent starts, which is the same on every node. */
    int (*read_all)(struct block_source *source, struct block_reader *reader,
                    const struct read_request *requests, size_t count, struct error *err);
    int (*place)(struct block_source *source, const struct extent *extent,
                 struct stored_place *place, struct error *err);
    bool (*is_fetching)(struct block_source *source);

    /* NULL if `map` never leaves it anything. */
    int (*verify)(struct block_source *source, const struct extent *extent, struct error *err);
    /* May be NULL. The segment files that have an extent, which it renumbers as theirs; or NULL. */
    const struct segments *(*files)(struct block_source *source, struct extent *extent);
};

/* Comes first in the struct that implements it. */
struct block_source {
    const struct block_source_ops *ops;
    uint64_t read_bytes; /* For remote data, what a request should have to be worth it. Else 0. */
    unsigned loads;      /* The block cache's count. */
    bool in_memory;      /* It is always mapped, so its streams need no window. */
    _Atomic uint32_t read_directly; /* Streams may bypass the page cache on segments below this. */
};

static inline const uint8_t *block_source_address(struct block_source *source,
                                                  const struct extent *extent) {
    const uint8_t *address;
    source->ops->locate(source, extent, 1, &address);
    return address;
}
