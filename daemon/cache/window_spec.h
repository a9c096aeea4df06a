/* What a stream tells the block cache: how its data is cut, how much of it a window holds, and how
 * to read it. */
#pragma once

#include "daemon/segment/block_source.h"
#include "proto/hash.h"

struct cached_block;
struct block_load;

/* What a stream needs of one field, as cached_block_cost() counts it. */
struct window_need {
    size_t field;
    uint64_t lane_bytes;   /* For one lane's window. */
    uint64_t floor_bytes;  /* That each lane reads ahead at least. */
    uint64_t most_bytes;   /* For all lanes together. */
    uint64_t all_bytes;    /* For every cached block there is. */
    uint64_t stored_bytes; /* Of the whole field. */
};

/* All zeros asks for no cache client. */
struct window_spec {
    struct block_source *blocks;
    uint32_t segments;     /* That the data may lie in. */
    struct hash partition; /* Streams that agree in this have the same cached blocks... */
    struct hash order;     /* ...and in this, want a lane's at the same steps. */
    uint64_t lanes;        /* A bit for each that this stream reads. */
    unsigned all_lanes, lanes_ahead;
    uint64_t steps, reach; /* In an epoch; and for which a cached block is held. */
    uint64_t window_bytes;
    uint32_t data_size;
    size_t field_count;

    void *context;
    struct window_need (*demand)(const void *context, size_t index, uint64_t window_bytes);
    /* Lists what goes into a cached block, and reads it. It runs on many threads at once. */
    int (*load)(const void *context, size_t index, const struct cached_block *block,
                struct block_load *load, struct error *err);
    /* May be NULL. Adds to the frame, once its bytes have come. */
    void (*finish_load)(const void *context, size_t index, const struct cached_block *block);
    bool files_change; /* Segments are deleted while it reads, so none may be kept open. */
    /* Releases every cached block. No part is between cache_client_enter() and cache_client_leave()
     * meanwhile. */
    void (*forget)(void *context);
};
