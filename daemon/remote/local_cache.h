/* The copies of a remote dataset's bytes on the store's disk. A shuffled epoch defeats evicting
 * what was used least recently, so the cache keeps what came first, until it is full.
 *
 * Each object has a sparse file with the same layout. Its pages carry their checksums, so a file
 * needs neither an index nor a sync: what a crash has spoilt is just fetched again. */
#pragma once

#include "daemon/remote/object.h"

#include <stdatomic.h>

struct local_cache {
    int folder;
    _Atomic uint64_t size, used, read_bytes;
};

/* Deletes files until it fits. */
void local_cache_resize(struct local_cache *cache, uint64_t size);
struct byte_span {
    uint64_t start, end;
};

/* Gives the object's file, to close, or -1. `missing` reaches from the first of these bytes that it
 * lacks to the last, and is empty if it has them all. */
int local_cache_find(const struct local_cache *cache, const struct object *object, uint64_t offset,
                     uint64_t length, struct byte_span *missing);
/* A file to write them to, to close(); or -1 if there is no room for them. */
int local_cache_admit(struct local_cache *cache, const struct object *object, uint64_t length);
