/* One stream's share of the depot: its reservation, the crates that it holds, and its turn at the
 * disk. Unless it says otherwise, make these calls between supply_enter() and supply_leave().
 */
#pragma once

#include "daemon/cache/block_cache.h"
#include "daemon/cache/block_load.h"
#include "daemon/cache/cached_block.h"
#include "daemon/cache/window_spec.h"

/* Make these calls while no part runs. The terms must outlive the supply. After a restart it holds
 * nothing, and no call of their `load` is running. */
int supply_open(struct depot *depot, const struct terms *terms, uint64_t ring_bytes,
                struct supply **out, struct error *err);
void supply_restart(struct supply *supply);
void supply_close(struct supply *supply);

/* These may be called at any time. */
uint64_t supply_waiting_parts(const struct supply *supply);
/* What it would reserve if it were alone. */
uint64_t supply_need(const struct supply *supply);
uint64_t supply_read_bytes(const struct supply *supply);
/* True if the page cache has room for the data, so that it needs crates only while that is cold. */
bool supply_fits_cache(const struct supply *supply);
/* True while the stream is short of its window, and reads just what each batch needs. */
bool supply_is_short(const struct supply *supply);
/* The lanes that this daemon's streams of the same order read. */
uint64_t supply_node_lanes(const struct supply *supply);

/* Gives the patience for mapping if the part is to use the maps, and NULL for crates. */
_Atomic int *supply_enter(struct supply *supply, uint64_t epoch, uint64_t step);
/* `code` is the fill's. CODE_NOT_CACHED from the maps turns the rest of the epoch over to crates.
 */
void supply_leave(struct supply *supply, uint64_t epoch, int code);

enum need {
    NEED_LATER, /* Refused unless there is room. */
    NEED_NOW,   /* The same, but it may take the room of a stream that has fallen behind. */
    NEED_AT_ANY_COST,
};

/* Holds crates, and has those read that are not there yet. Stops at the first that is refused, and
 * gives the number before it. NEED_AT_ANY_COST is refused only when out of memory. */
size_t supply_hold(struct supply *supply, const struct wish *wishes, size_t count, enum need need,
                   struct crate **crates);
/* Passes over NULLs. The terms' `forget` may call this too. */
void supply_release(struct supply *supply, struct crate *const *crates, size_t count);

/* CODE_OK if these crates, which the stream holds, are ready, or else the error of one that failed.
 * Or moves them to the front, has the part wait for the last, and gives CODE_LOADING. */
int supply_await(struct supply *supply, unsigned part, struct crate *const *crates, size_t count,
                 struct error *err);

/* For going on after a wait, so that all that a part needs is asked for at once. Keeps CODE_LOADING
 * in
 * `*noted`, and gives any other error back. */
static inline int note_wait(int *noted, int code) {
    *noted = code == CODE_LOADING ? code : *noted;
    return code == CODE_LOADING ? CODE_OK : code;
}
