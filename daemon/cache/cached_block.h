/* The unit of the block cache: one field of a block of rows or small samples, or one stored piece
 * of a large sample. */
#pragma once

#include "proto/error.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define CACHE_CLIENT_MAX_PARTS 64

struct cache_client;

struct cached_block {
    const uint8_t *bytes; /* Once it is ready. */
    _Atomic enum { BLOCK_WANTED, BLOCK_LOADING, BLOCK_READY, BLOCK_FAILED } state;
    uint32_t piece;
    uint64_t number;

    /* The rest is the block cache's. */
    struct block_set *set;
    uint8_t *frame;
    uint64_t room;
    struct error *failure;
    struct cached_block *chain, *older, *newer;
    const struct cache_client *queued_by, *hurried_by;
    uint32_t holds, entries; /* By streams; and in queues or being read. */
    bool listed, awaited;
    bool needs_thread; /* It does not suit io_uring, or has failed there. */
};

struct block_request {
    uint32_t index; /* Of the field, among the window spec's. */
    uint32_t piece;
    uint64_t number;
    uint64_t room; /* From block_load_room(); or 0 to take only a cached block that is there. */
};

/* What a cached block of this room takes from the budget. */
uint64_t cached_block_cost(uint64_t room);
