/* Gets pieces of objects with as few requests as will do, several at a time, from the local cache
 * or the fetcher. Every page is verified before any of it is copied out. */
#pragma once

#include "daemon/remote/fetcher.h"
#include "daemon/remote/local_cache.h"
#include "daemon/segment/block_reader.h"

/* The most that one request asks for, and so the longest piece. */
#define TRANSFER_MOST_BYTES (16 * MIB)

struct object_piece {
    const struct object *object;
    uint64_t position, length; /* As dealt. */
    uint8_t *to;
};

/* Sorts the pieces. It uses the reader's spare buffer. */
int transfer_run(struct fetcher *fetcher, struct local_cache *cache, struct block_reader *reader,
                 struct object_piece *pieces, size_t count, struct error *err);
