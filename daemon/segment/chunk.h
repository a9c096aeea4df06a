/* The format of a segment: an append-only LMDB file whose values are chunks.
 *
 * A chunk holds up to 1 MiB of one field. Its first page holds a checksum for each later page, and
 * payload starts on the second, so checking a run of rows reads no page that the rows do not.
 * LMDB never moves a value of this size that is not overwritten, so the index names a chunk by its
 * page in the file, and readers need neither LMDB nor the segment's tree. */
#pragma once

#include "daemon/base/files.h"
#include "proto/bounds.h"
#include "proto/hash.h"

#include <stdio.h>
#include <sys/mman.h>

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif

#define SEGMENT_BYTES GIB
#define MAX_SEGMENTS ((uint32_t)1 << 20)
#define SEGMENT_PREFIX "segment-"
#define CHUNK_PAGE ((size_t)4096)
#define CHUNK_BYTES MIB
#define LONGEST_EXTENT (16 * MIB) /* Only a remote dataset's are longer than a chunk. */
#define CHUNK_SUMS_OFFSET 16      /* LMDB's own page header comes first. */

/* Bytes [offset, offset + length) of the payload of the chunk that starts at `page`. */
struct extent {
    uint32_t segment;
    uint32_t page;
    uint32_t offset;
    uint32_t length;
};

static inline uint64_t extent_file_offset(const struct extent *extent) {
    return ((uint64_t)extent->page + 1) * CHUNK_PAGE + extent->offset;
}

static inline uint64_t extent_pages_start(const struct extent *extent) {
    return extent_file_offset(extent) / CHUNK_PAGE * CHUNK_PAGE;
}

static inline uint64_t extent_pages_size(const struct extent *extent) {
    return round_up(extent->offset % CHUNK_PAGE + extent->length, CHUNK_PAGE);
}

/* The seed ties a page to its dataset, segment and place, so that a misplaced file is damage. */
static inline uint64_t chunk_page_sum(const void *page, uint64_t dataset_seed, uint32_t segment,
                                      uint64_t page_in_chunk) {
    return hash_checksum(page, CHUNK_PAGE,
                         dataset_seed + ((uint64_t)segment << 32) + page_in_chunk);
}

static inline struct path segment_name(uint32_t segment) {
    struct path name;
    snprintf(name.text, sizeof name.text, SEGMENT_PREFIX "%07u.mdb", segment);
    return name;
}
