/* The layout of a data object: one field of one part of a remote dataset.
 *
 * Its *logical* bytes are the field of each sample in turn. They may be dealt: cut into blocks, and
 * handed round to the object's extents, so that each extent has a little of all its samples. The
 * result is stored in pages that each end in a checksum. */
#pragma once

#include "proto/bounds.h"
#include "proto/hash.h"

#include <string.h>

#define OBJECT_PAGE (32 * KIB)
#define STORED_PAGE (OBJECT_PAGE + sizeof(uint64_t))
#define PART_MOST_BYTES GIB

struct object {
    struct hash id;
    uint64_t size;        /* Without the checksums. */
    uint64_t block_bytes; /* 0 if it is not dealt. */
    uint64_t extents;
    uint64_t address; /* Of its first logical byte, within its part. */
};

/* Where a logical byte has been dealt to. Lowers `*length` to the bytes that follow it there. */
static inline uint64_t object_position(const struct object *object, uint64_t logical,
                                       uint64_t *length) {
    uint64_t size = object->block_bytes, extents = object->extents;
    if (!size || logical / size >= object->size / size)
        return logical;
    uint64_t block = logical / size, blocks = object->size / size, extent = block % extents;
    *length = min_u64(*length, size - logical % size);
    block = extent * (blocks / extents) + min_u64(extent, blocks % extents) + block / extents;
    return block * size + logical % size;
}

/* Where a page starts in the object as it is stored; for any past the last, the object's size. */
static inline uint64_t object_page_offset(const struct object *object, uint64_t page) {
    uint64_t pages = divide_up(object->size, OBJECT_PAGE);
    return page < pages ? page * STORED_PAGE : object->size + pages * sizeof(uint64_t);
}

/* `size` does not count the checksum that follows. */
static inline bool object_page_is_intact(const struct object *object, uint64_t page,
                                         const uint8_t *bytes, size_t size) {
    uint64_t seed, sum;
    memcpy(&seed, object->id.bytes, sizeof seed);
    memcpy(&sum, bytes + size, sizeof sum);
    return sum == hash_seeded(bytes, size, seed + page);
}
