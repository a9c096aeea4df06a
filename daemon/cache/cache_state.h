/* What the depot's own files share. Its one lock guards all of this, and all calls here need it.
 * block_table.c keeps the crates and their memory, block_sets.c the reservations, block_cache.c the
 * readers, and cache_client.c each stream's standing among the others. */
#pragma once

#include "daemon/base/budget.h"
#include "daemon/base/thread_pool.h"
#include "daemon/cache/arena.h"
#include "daemon/cache/cached_block.h"
#include "daemon/cache/window_spec.h"

#define DEPOT_READERS 32

/* One field of some data, cut one way. */
struct stock {
    struct stock *next;
    struct hash cutting;
    const struct block_source *blocks;
    size_t field;
    struct share *shares;
    bool whole; /* The reservation covers every crate, so none is dropped. */
};

/* A stream's interest in a stock. */
struct share {
    struct share *next;
    struct supply *supply;
    struct stock *stock;
    struct demand demand;
    bool followed; /* Another stream will want the crates after this one has let them go. */
};

struct queue {
    struct buffer crates;
    size_t head;
};

struct supply {
    struct supply *next;
    struct depot *depot;
    const struct terms *terms;
    _Atomic uint64_t node_lanes, read_bytes;

    uint64_t need;
    bool fits_cache, is_cold;
    uint64_t cold_epoch, epoch;
    _Atomic int patience;

    double position; /* In steps from the start of epoch 0; negative until it has one. */
    uint64_t entered_at, holds;
    unsigned parts_inside;
    bool must_forget, forgetting;
    bool is_demoted;
    _Atomic bool is_short;
    bool was_refused; /* Since a part last entered. */

    struct queue urgent, later;
    uint64_t turn; /* Bytes read for it, from the depot's turn when it last had to wait. */
    unsigned loads;
    _Atomic uint64_t waiting;
    const struct crate *awaited[SUPPLY_MAX_PARTS];

    struct share shares[];
};

struct depot {
    struct thread_pool pool; /* Of readers. */
    struct budget *budget;
    struct receipt receipt; /* For the larger of `reserved` and `held + kept`. */
    uint64_t page_cache;
    void (*wake)(void *context);
    void *context;

    struct supply *supplies;
    struct stock *stocks;
    struct buffer reservations;
    uint64_t reserved;

    struct arena arena;
    struct crate **table;
    size_t table_size, crate_count;
    uint64_t held, kept;
    struct crate *oldest, *newest; /* Of those that are kept, which no stream holds. */

    uint64_t turn, read_bytes;
    unsigned busy_readers;
};

/* ---- block_table.c
 * -------------------------------------------------------------------------------- */

/* What can be held beyond what is, leaving some of the budget to new clients. */
uint64_t crates_room(const struct depot *depot);
/* Drops kept crates until the depot may be charged for this much more, if that is enough. */
bool crates_make_room(struct depot *depot, uint64_t bytes);
/* Drops kept crates until this much of the budget is free, or none is left. */
void crates_relieve(struct depot *depot, uint64_t free_bytes);
void crates_drop_kept(struct depot *depot, const struct stock *stock);
/* Brings the receipt in line with what is used. False if the budget lacks some of it. */
bool crates_settle(struct depot *depot);

struct crate *crate_find(const struct depot *depot, const struct stock *stock,
                         const struct wish *wish);
/* NULL when out of memory. It must be held at once. */
struct crate *crate_new(struct depot *depot, struct stock *stock, const struct wish *wish);
void crate_hold(struct depot *depot, struct crate *crate);
void crate_release(struct depot *depot, struct crate *crate, bool keep);
/* Later wishes get a new crate. */
void crate_unlist(struct depot *depot, struct crate *crate);
void crate_end_entry(struct depot *depot, struct crate *crate);

/* ---- block_sets.c
 * -------------------------------------------------------------------------------- */

/* After a failure too, call stocks_leave(). */
int stocks_join(struct supply *supply, uint64_t ring_bytes, struct error *err);
void stocks_leave(struct supply *supply);
uint64_t stocks_in_page_cache(const struct depot *depot);

/* ---- block_cache.c
 * --------------------------------------------------------------------------------- */

/* False when out of memory. Call depot_rouse() afterwards. */
bool depot_queue(struct supply *supply, struct crate *crate, bool urgent);
void depot_rouse(struct depot *depot);
void depot_clear_queues(struct supply *supply);

static inline struct share *supply_share(struct supply *supply, const struct stock *stock) {
    struct share *share = supply->shares;
    while (share->stock != stock)
        share++;
    return share;
}
