/* What a stream tells the depot: how its data is cut, how much of it a window holds, and how to
 * read it. */
#pragma once

#include "daemon/segment/block_source.h"
#include "proto/hash.h"

struct crate;
struct loading;

/* What a stream needs of one field, as crate_cost() counts it. */
struct demand {
    size_t field;
    uint64_t lane_bytes;   /* For one lane's window. */
    uint64_t floor_bytes;  /* That each lane reads ahead at least. */
    uint64_t most_bytes;   /* For all lanes together. */
    uint64_t all_bytes;    /* For every crate there is. */
    uint64_t stored_bytes; /* Of the whole field. */
};

/* All zeros asks for no supply. */
struct terms {
    struct block_source *blocks;
    uint32_t segments;   /* That the data may lie in. */
    struct hash cutting; /* Streams that agree in this have the same crates... */
    struct hash order;   /* ...and in this, want a lane's at the same steps. */
    uint64_t lanes;      /* A bit for each that this stream reads. */
    unsigned all_lanes, lanes_ahead;
    uint64_t steps, reach; /* In an epoch; and for which a crate is held. */
    uint64_t window_bytes;
    uint32_t data_size;
    size_t field_count;

    void *context;
    struct demand (*demand)(const void *context, size_t index, uint64_t window_bytes);
    /* Lists what goes into a crate, and reads it. It runs on many threads at once. */
    int (*load)(const void *context, size_t index, const struct crate *crate,
                struct loading *loading, struct error *err);
    /* Releases every crate. No part is between supply_enter() and supply_leave() meanwhile. */
    void (*forget)(void *context);
};
