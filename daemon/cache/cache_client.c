/* Streams of one order share a reservation, which is enough while they keep together. As they drift
 * apart, they use what else the budget has free. When that runs out, the one furthest behind is
 * demoted: it gives up its window, and reads only what each batch needs until it has room. */
#include "daemon/cache/cache_client.h"

#include "daemon/cache/cache_state.h"
#include "proto/clock.h"

#include <stdlib.h>

#define PAUSED_AFTER (250 * MILLISECOND)
#define LEAST_GAP_KEPT 8 /* In steps. A stream's own parts are this far apart. */

/* In steps: how far the furthest stream of the same lanes is ahead, and the nearest that may be too
 * far behind to hold what this one does. */
struct gaps {
    double ahead, behind;
};

static struct gaps find_gaps(const struct share *share) {
    const struct supply *supply = share->supply;
    const struct terms *terms = supply->terms;
    struct gaps gaps = {0, 0};
    for (const struct share *each = share->stock->shares; each; each = each->next) {
        const struct supply *other = each->supply;
        if (other->position < 0 || !(other->terms->lanes & terms->lanes) ||
            !hash_equal(other->terms->order, terms->order))
            continue;
        double gap = other->position - supply->position;
        gaps.ahead = gap > gaps.ahead ? gap : gaps.ahead;
        if (-gap > (double)max_u64(terms->reach / 2, LEAST_GAP_KEPT) &&
            (gaps.behind == 0 || -gap < gaps.behind))
            gaps.behind = -gap;
    }
    return gaps;
}

/* In windows; 0 for a stream that keeps up. */
static double lag_of(const struct supply *supply) {
    double lag = 0, reach = (double)supply->terms->reach;
    for (size_t i = 0; supply->position >= 0 && i < supply->terms->field_count; i++) {
        double ahead = find_gaps(&supply->shares[i]).ahead;
        lag = ahead > lag ? ahead : lag;
    }
    return lag > 2 && lag > reach / 32 ? lag / reach : 0;
}

/* No part may be inside. Lets go of the lock meanwhile. */
static void forget(struct supply *supply) {
    struct depot *depot = supply->depot;
    supply->must_forget = false;
    supply->forgetting = true;
    pthread_mutex_unlock(&depot->pool.lock);
    supply->terms->forget(supply->terms->context);
    pthread_mutex_lock(&depot->pool.lock);
    depot_clear_queues(supply);
    supply->forgetting = false;
    pthread_cond_broadcast(&depot->pool.quiet);
}

/* True if it has freed anything. Reading ahead is only worth the window of a stream that rests. */
static bool demote_one(struct depot *depot, enum need need) {
    struct supply *last = NULL;
    double most = 0;
    for (struct supply *supply = depot->supplies; supply; supply = supply->next) {
        bool rests = !supply->waiting && clock_now() - supply->entered_at > PAUSED_AFTER;
        if (!supply->holds || supply->forgetting || (need == NEED_LATER && !rests) ||
            (supply->is_demoted && !supply->must_forget))
            continue;
        double lag = lag_of(supply);
        last = lag > most ? supply : last;
        most = lag > most ? lag : most;
    }
    if (!last)
        return false;
    last->is_demoted = last->must_forget = true;
    last->is_short = true;
    if (last->parts_inside)
        return false;
    forget(last);
    return true;
}

int supply_open(struct depot *depot, const struct terms *terms, uint64_t ring_bytes,
                struct supply **out, struct error *err) {
    struct supply *supply = calloc(1, sizeof *supply + terms->field_count * sizeof(struct share));
    if (!supply)
        return FAIL_MEMORY(err);
    supply->depot = depot;
    supply->terms = terms;
    supply->position = -1;
    pthread_mutex_lock(&depot->pool.lock);
    int code = stocks_join(supply, ring_bytes, err);
    if (code == CODE_OK) {
        if (!supply->fits_cache && terms->segments > terms->blocks->read_directly)
            terms->blocks->read_directly = terms->segments;
        supply->next = depot->supplies;
        *out = depot->supplies = supply;
    } else {
        stocks_leave(supply);
    }
    pthread_mutex_unlock(&depot->pool.lock);
    if (code != CODE_OK)
        free(supply);
    else if (supply->fits_cache)
        terms->blocks->ops->begin_maps(terms->blocks);
    return code;
}

static void restart_locked(struct supply *supply) {
    while (supply->forgetting)
        pthread_cond_wait(&supply->depot->pool.quiet, &supply->depot->pool.lock);
    forget(supply);
    while (supply->loads)
        pthread_cond_wait(&supply->depot->pool.quiet, &supply->depot->pool.lock);
    supply->position = -1;
    supply->is_cold = supply->is_demoted = false;
    supply->is_short = false;
}

void supply_restart(struct supply *supply) {
    pthread_mutex_lock(&supply->depot->pool.lock);
    restart_locked(supply);
    pthread_mutex_unlock(&supply->depot->pool.lock);
}

void supply_close(struct supply *supply) {
    if (!supply)
        return;
    struct depot *depot = supply->depot;
    pthread_mutex_lock(&depot->pool.lock);
    restart_locked(supply);

    struct supply **link = &depot->supplies;
    while (*link != supply)
        link = &(*link)->next;
    *link = supply->next;
    stocks_leave(supply);
    pthread_mutex_unlock(&depot->pool.lock);
    if (supply->fits_cache)
        supply->terms->blocks->ops->end_maps(supply->terms->blocks, depot->page_cache);
    free(supply);
}

uint64_t supply_waiting_parts(const struct supply *supply) {
    return supply ? supply->waiting : 0;
}

uint64_t supply_need(const struct supply *supply) {
    return supply ? supply->need : 0;
}

uint64_t supply_read_bytes(const struct supply *supply) {
    return supply ? supply->read_bytes : 0;
}

bool supply_fits_cache(const struct supply *supply) {
    return !supply || supply->fits_cache;
}

bool supply_is_short(const struct supply *supply) {
    return supply && supply->is_short;
}

uint64_t supply_node_lanes(const struct supply *supply) {
    return supply->node_lanes;
}

static void review_standing(struct supply *supply) {
    const struct depot *depot = supply->depot;
    for (size_t i = 0; i < supply->terms->field_count; i++) {
        /* What a follower needs only after the budget has turned over is not worth keeping. */
        double behind = find_gaps(&supply->shares[i]).behind / (double)supply->terms->reach;
        supply->shares[i].followed =
            behind > 0 && behind * (double)supply_need(supply) < (double)depot->budget->limit;
    }
    if (supply->is_demoted && (lag_of(supply) == 0 || crates_room(depot) >= supply_need(supply)))
        supply->is_demoted = false;
    supply->is_short = supply->is_demoted || supply->was_refused;
    supply->was_refused = false;
}

_Atomic int *supply_enter(struct supply *supply, uint64_t epoch, uint64_t step) {
    struct depot *depot = supply->depot;
    pthread_mutex_lock(&depot->pool.lock);
    while (supply->forgetting || (supply->must_forget && supply->parts_inside))
        pthread_cond_wait(&depot->pool.quiet, &depot->pool.lock);
    if (supply->must_forget)
        forget(supply);
    supply->parts_inside++;
    if (supply->position < 0 || epoch > supply->epoch) {
        supply->epoch = epoch;
        supply->patience = FULL_PATIENCE;
    }
    double position = (double)epoch * (double)supply->terms->steps + (double)step;
    supply->position = position > supply->position ? position : supply->position;
    bool maps = supply->fits_cache && !(supply->is_cold && epoch <= supply->cold_epoch);
    if (maps) {
        supply->is_short = false;
    } else {
        supply->entered_at = clock_now();
        review_standing(supply);
    }
    pthread_mutex_unlock(&depot->pool.lock);
    return maps ? &supply->patience : NULL;
}

void supply_leave(struct supply *supply, uint64_t epoch, int code) {
    struct depot *depot = supply->depot;
    pthread_mutex_lock(&depot->pool.lock);
    if (code == CODE_NOT_CACHED) {
        supply->cold_epoch = supply->is_cold ? max_u64(supply->cold_epoch, epoch) : epoch;
        supply->is_cold = true;
    }
    if (--supply->parts_inside == 0 && supply->must_forget)
        pthread_cond_broadcast(&depot->pool.quiet);
    pthread_mutex_unlock(&depot->pool.lock);
}

static struct crate *obtain(struct supply *supply, const struct wish *wish, enum need need) {
    struct depot *depot = supply->depot;
    struct stock *stock = supply->shares[wish->index].stock;
    if (supply->is_demoted && need != NEED_AT_ANY_COST)
        return NULL;
    for (;;) {
        struct crate *crate = crate_find(depot, stock, wish);
        if (crate || wish->room == 0)
            return crate;
        if (need != NEED_AT_ANY_COST && supply->was_refused)
            return NULL;
        if (crates_make_room(depot, crate_cost(wish->room)) || need == NEED_AT_ANY_COST)
            return crate_new(depot, stock, wish);
        if (!demote_one(depot, need)) {
            supply->was_refused = need == NEED_NOW;
            return NULL;
        }
    }
}

size_t supply_hold(struct supply *supply, const struct wish *wishes, size_t count, enum need need,
                   struct crate **crates) {
    struct depot *depot = supply->depot;
    size_t done = 0;
    pthread_mutex_lock(&depot->pool.lock);
    for (struct crate *crate; done < count && (crate = obtain(supply, &wishes[done], need));
         done++) {
        crate_hold(depot, crates[done] = crate);
        depot_queue(supply, crate, false); /* If not now, then when it is awaited. */
    }
    supply->holds += done;
    depot_rouse(depot);
    pthread_mutex_unlock(&depot->pool.lock);
    return done;
}

void supply_release(struct supply *supply, struct crate *const *crates, size_t count) {
    struct depot *depot = supply->depot;
    pthread_mutex_lock(&depot->pool.lock);
    for (size_t i = 0; i < count; i++) {
        if (!crates[i])
            continue;
        const struct stock *stock = crates[i]->stock;
        /* Once the page cache has it all, a second copy is of no use. */
        crate_release(depot, crates[i],
                      (stock->whole && !supply->fits_cache) ||
                          (!supply->forgetting && supply_share(supply, stock)->followed));
        supply->holds--;
    }
    crates_settle(depot);
    pthread_mutex_unlock(&depot->pool.lock);
}

static int await_locked(struct supply *supply, unsigned part, struct crate *const *crates,
                        size_t count, struct error *err) {
    struct crate *last = NULL;
    for (size_t i = 0; i < count; i++) {
        if (crates[i]->state == CRATE_FAILED && crates[i]->failure)
            return (*err = *crates[i]->failure).code;
        if (crates[i]->state == CRATE_FAILED || !depot_queue(supply, crates[i], true))
            return FAIL_MEMORY(err);
        last = crates[i]->state == CRATE_READY ? last : crates[i];
    }
    if (!last)
        return CODE_OK;
    last->awaited = true;
    supply->awaited[part] = last;
    supply->waiting |= (uint64_t)1 << part;
    return CODE_LOADING;
}

int supply_await(struct supply *supply, unsigned part, struct crate *const *crates, size_t count,
                 struct error *err) {
    size_t ready = 0;
    while (ready < count && crates[ready]->state == CRATE_READY)
        ready++;
    if (ready == count)
        return CODE_OK;
    pthread_mutex_lock(&supply->depot->pool.lock);
    int code = await_locked(supply, part, crates + ready, count - ready, err);
    depot_rouse(supply->depot);
    pthread_mutex_unlock(&supply->depot->pool.lock);
    return code;
}
