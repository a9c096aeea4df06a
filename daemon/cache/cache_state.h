/* What the block cache's own files share. Its one lock guards all of this, and all calls here need
 * it. block_table.c keeps the cached blocks and their memory, block_sets.c the reservations,
 * block_cache.c and uring_loads.c the readers, and cache_client.c each stream's standing among the
 * others. */
#pragma once

#include "daemon/base/budget.h"
#include "daemon/base/thread_pool.h"
#include "daemon/cache/arena.h"
#include "daemon/cache/cached_block.h"
#include "daemon/cache/window_spec.h"

#define BLOCK_CACHE_READERS 32 /* For the disk. Those that wait for a network do not count. */
#define READERS_PER_REMOTE 48
#define MOST_REMOTE_READERS 1024

/* One field of some data, cut one way. */
struct block_set {
    struct block_set *next;
    struct hash partition;
    const struct block_source *blocks;
    size_t field;
    struct set_member *members;
    bool whole; /* The reservation covers every cached block, so none is dropped. */
};

/* A stream's interest in a block set. */
struct set_member {
    struct set_member *next;
    struct cache_client *client;
    struct block_set *set;
    struct window_need demand;
    bool followed; /* Another stream will want the cached blocks after this one has let them go. */
};

struct queue {
    struct buffer blocks;
    size_t head;
};

/* How a cached block is read. */
enum method { BY_THREAD, BY_URING, METHODS };

struct cache_client {
    struct cache_client *next;
    struct block_cache *cache;
    const struct window_spec *spec;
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

    bool uses_uring;
    struct queue urgent[METHODS], later[METHODS];
    uint64_t turn; /* Bytes read for it, from the block cache's turn when it last had to wait. */
    unsigned loads;
    _Atomic bool cancels_loads;
    _Atomic uint64_t waiting;
    const struct cached_block *awaited[CACHE_CLIENT_MAX_PARTS];

    struct set_member members[];
};

struct block_cache {
    struct thread_pool pool; /* Of readers. */
    struct budget *budget;
    struct receipt receipt; /* For the larger of `reserved` and `held + kept`. */
    uint64_t page_cache;
    void (*wake)(void *context);
    void *context;

    struct cache_client *clients;
    struct block_set *sets;
    struct buffer reservations;
    uint64_t reserved;

    struct arena arena;
    struct cached_block **table;
    size_t table_size, cached_block_count;
    uint64_t held, kept;
    struct cached_block *oldest, *newest; /* Of those that are kept, which no stream holds. */

    uint64_t turn, read_bytes;
    unsigned busy_readers, remote_readers;

    pthread_cond_t uring_work;
    unsigned urings, full_urings; /* Readers that have turned to io_uring. */
    unsigned most_urings;         /* Lowered when one cannot start, until the next stream opens. */
    unsigned allowed_urings, files_per_uring, uring_clients;
    uint64_t clients_changed, uring_bytes;
};

/* ---- block_table.c
 * -------------------------------------------------------------------------------- */

/* What can be held beyond what is, leaving some of the budget to new clients. */
uint64_t block_table_room(const struct block_cache *cache);
/* Drops kept cached blocks until the block cache may be charged for this much more, if that is
 * enough. */
bool block_table_make_room(struct block_cache *cache, uint64_t bytes);
/* Drops kept cached blocks until this much of the budget is free, or none is left. */
void block_table_relieve(struct block_cache *cache, uint64_t free_bytes);
void block_table_drop_kept(struct block_cache *cache, const struct block_set *set);
/* Brings the receipt in line with what is used. False if the budget lacks some of it. */
bool block_table_settle(struct block_cache *cache);

struct cached_block *cached_block_find(const struct block_cache *cache, const struct block_set *set,
                                       const struct block_request *request);
/* NULL when out of memory. It must be held at once. */
struct cached_block *cached_block_new(struct block_cache *cache, struct block_set *set,
                                      const struct block_request *request);
void cached_block_hold(struct block_cache *cache, struct cached_block *block);
void cached_block_release(struct block_cache *cache, struct cached_block *block, bool keep);
/* Later requests get a new cached block. */
void cached_block_unlist(struct block_cache *cache, struct cached_block *block);
void cached_block_end_entry(struct block_cache *cache, struct cached_block *block);

/* ---- block_sets.c
 * -------------------------------------------------------------------------------- */

/* After a failure too, call block_sets_leave(). */
int block_sets_join(struct cache_client *client, uint64_t ring_bytes, struct error *err);
void block_sets_leave(struct cache_client *client);
uint64_t block_sets_in_page_cache(const struct block_cache *cache);

/* ---- block_cache.c
 * --------------------------------------------------------------------------------- */

/* False when out of memory. Call block_cache_wake() afterwards. */
bool block_cache_queue(struct cache_client *client, struct cached_block *block, bool urgent);
void block_cache_wake(struct block_cache *cache);
void block_cache_clear_queues(struct cache_client *client);

/* NULL if no stream has a cached block queued for that method. */
struct cache_client *block_cache_next_in_turn(const struct block_cache *cache, enum method method);
/* End the entry with cached_block_end_entry(). */
struct cached_block *block_cache_pop(struct cache_client *client, enum method method);
/* Gives the cached block its frame, if there is memory; and returns the index of its field. */
size_t block_cache_begin_load(struct cache_client *client, struct cached_block *block);
/* After CODE_INTERRUPTED, any stream that holds the cached block asks for it again. */
void block_cache_end_load(struct cache_client *client, struct cached_block *block, int code,
                          uint64_t bytes_read);

/* uring_loads.c: turns the calling reader over to io_uring, for as long as a stream uses that. */
void uring_loads_run(struct block_cache *cache);

static inline struct set_member *cache_client_member(struct cache_client *client,
                                                     const struct block_set *set) {
    struct set_member *member = client->members;
    while (member->set != set)
        member++;
    return member;
}
