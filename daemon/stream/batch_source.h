/* What the scheduler needs from a kind of stream. A batch is filled in parts: each part goes
 * through the steps in order on one thread at a time, so it may keep state without locks. */
#pragma once

#include "daemon/cache/cache_client.h"
#include "daemon/plan/order.h"
#include "proto/buffer.h"
#include "proto/error.h"
#include "proto/ring.h"
#include "proto/wire.pb-c.h"

#define SOURCE_MAX_PARTS CACHE_CLIENT_MAX_PARTS

/* A tensor in each slot, as Wire__Stream__Column. It borrows its name and dims. */
struct slot_column {
    const char *name;
    uint32_t dtype, rank;
    Wire__Stream__Role role;
    uint32_t owner;
    const uint64_t *row_dims;
    uint64_t offset, shape_offset;
};

/* One part of one batch. */
struct assignment {
    unsigned part;
    uint64_t epoch, step;
    uint8_t *slot;
    bool from_cache;
    _Atomic int *patience; /* For the maps. NULL if nothing is read from segments. */
};

struct batch_source {
    uint64_t steps; /* Batches in an epoch; at least 1. */
    uint64_t slot_bytes;
    uint64_t batch_bytes; /* The fields' share of a slot, on average. */
    unsigned parts;
    uint32_t node_ranks; /* The most streams like it that its job may open on this node. */
    int trainer_cpu;     /* Where it last ran, or -1. */
    const char *noun;    /* "rows" or "samples". */
    bool receives; /* Another replica reads the fields, so slots have only what describes them. */

    struct buffer columns;
    Wire__Stream plan; /* All but the dataset, the ring, the columns and the report. */

    struct buffer portions; /* As in the plan. batch_source_free() frees it. */
    bool in_turns;          /* A mixture's datasets are listed in turns, as it is not shuffled. */

    /* For a source that waits for data. The scheduler sets the first three when it takes it over.
     */
    const struct ring_header *_Atomic progress;
    void (*wake_stream)(void *stream);
    void *_Atomic stream;
    uint64_t entered_until;  /* If not 0, the step before which it must enter again. */
    uint64_t dropped_at_end; /* Once entering has given CODE_END. */

    struct window_spec spec;
    struct cache_client
        *cache_client; /* The scheduler opens it, if the window spec asks for one. */

    /* May be NULL. Called before an epoch's batches from `step` on, while no other call runs, and
     * on a thread of its own, so it may take long. After CODE_UNCOMMITTED it is called again once
     * the source has been woken. */
    int (*enter)(struct batch_source *source, uint64_t epoch, uint64_t step, struct error *err);
    struct slice (*slice)(const struct batch_source *source, uint64_t step);
    /* If fill_must_wait(), it is called again once its part no longer waits for the cache client.
     */
    int (*make_batch)(struct batch_source *source, const struct assignment *assignment,
                      struct error *err);
    void (*free)(struct batch_source *source);
};

static inline bool fill_must_wait(int code) {
    return code == CODE_LOADING || code == CODE_NOT_CACHED;
}

void batch_source_free(struct batch_source *source);
/* From any thread, until the source is freed. */
void batch_source_wake(struct batch_source *source);

/* Takes room in the slot and gives its offset. Sizes saturate far above any budget, which then
 * refuses them. */
uint64_t batch_source_reserve(struct batch_source *source, uint64_t count, uint64_t size);
/* The same for a field, which has no room if the source only receives. */
uint64_t batch_source_reserve_field(struct batch_source *source, uint64_t count, uint64_t size);
int batch_source_add_column(struct batch_source *source, struct slot_column column,
                            struct error *err);
/* Sets `parts`, once the slot is laid out, for a batch of this size. */
void batch_source_divide(struct batch_source *source, uint64_t bytes, unsigned threads,
                         unsigned most);
