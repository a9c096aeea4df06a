/* One stream's share of the block cache: its reservation, the cached blocks that it holds, and its
 * turn at the disk. Unless it says otherwise, make these calls between cache_client_enter() and
 * cache_client_leave().
 */
#pragma once

#include "daemon/cache/block_cache.h"
#include "daemon/cache/block_load.h"
#include "daemon/cache/cached_block.h"
#include "daemon/cache/window_spec.h"

/* Make these calls while no part runs. The window spec must outlive the cache client. After a
 * restart it holds nothing, and no call of their `load` is running. */
int cache_client_open(struct block_cache *cache, const struct window_spec *spec,
                      uint64_t ring_bytes, struct cache_client **out, struct error *err);
void cache_client_restart(struct cache_client *client);
void cache_client_close(struct cache_client *client);

/* These may be called at any time. */
/* Of what this window spec needs, the part that another stream has already reserved. */
uint64_t cache_client_shared_need(struct block_cache *cache, const struct window_spec *spec);
uint64_t cache_client_waiting_parts(const struct cache_client *client);
/* What it would reserve if it were alone. */
uint64_t cache_client_need(const struct cache_client *client);
uint64_t cache_client_read_bytes(const struct cache_client *client);
/* True if the page cache has room for the data, so that it needs cached blocks only while that is
 * cold. */
bool cache_client_fits_cache(const struct cache_client *client);
/* True while the stream is short of its window, and reads just what each batch needs. */
bool cache_client_is_short(const struct cache_client *client);
/* The lanes that this daemon's streams of the same order read. */
uint64_t cache_client_node_lanes(const struct cache_client *client);

/* Gives the patience for mapping if the part is to use the maps, and NULL for cached blocks. */
_Atomic int *cache_client_enter(struct cache_client *client, uint64_t epoch, uint64_t step);
/* `code` is the fill's. CODE_NOT_CACHED from the maps turns the rest of the epoch over to cached
 * blocks.
 */
void cache_client_leave(struct cache_client *client, uint64_t epoch, int code);

enum need {
    NEED_LATER, /* Refused unless there is room. */
    NEED_NOW,   /* The same, but it may take the room of a stream that has fallen behind. */
    NEED_AT_ANY_COST,
};

/* Holds cached blocks, and has those read that are not there yet. Stops at the first that is
 * refused, and gives the number before it. NEED_AT_ANY_COST is refused only when out of memory. */
size_t cache_client_hold(struct cache_client *client, const struct block_request *requests,
                         size_t count, enum need need, struct cached_block **blocks);
/* Passes over NULLs. The window spec's `forget` may call this too. */
void cache_client_release(struct cache_client *client, struct cached_block *const *blocks,
                          size_t count);

/* CODE_OK if these cached blocks, which the stream holds, are ready, or else the error of one that
 * failed. Or moves them to the front, has the part wait for the last, and gives CODE_LOADING. */
int cache_client_await(struct cache_client *client, unsigned part,
                       struct cached_block *const *blocks, size_t count, struct error *err);

/* For going on after a wait, so that all that a part needs is asked for at once. Keeps CODE_LOADING
 * in
 * `*noted`, and gives any other error back. */
static inline int note_wait(int *noted, int code) {
    *noted = code == CODE_LOADING ? code : *noted;
    return code == CODE_LOADING ? CODE_OK : code;
}
