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

static struct gaps find_gaps(const struct set_member *member) {
    const struct cache_client *client = member->client;
    const struct window_spec *spec = client->spec;
    struct gaps gaps = {0, 0};
    for (const struct set_member *each = member->set->members; each; each = each->next) {
        const struct cache_client *other = each->client;
        if (other->position < 0 || !(other->spec->lanes & spec->lanes) ||
            !hash_equal(other->spec->order, spec->order))
            continue;
        double gap = other->position - client->position;
        gaps.ahead = gap > gaps.ahead ? gap : gaps.ahead;
        if (-gap > (double)max_u64(spec->reach / 2, LEAST_GAP_KEPT) &&
            (gaps.behind == 0 || -gap < gaps.behind))
            gaps.behind = -gap;
    }
    return gaps;
}

/* In windows; 0 for a stream that keeps up. */
static double lag_of(const struct cache_client *client) {
    double lag = 0, reach = (double)client->spec->reach;
    for (size_t i = 0; client->position >= 0 && i < client->spec->field_count; i++) {
        double ahead = find_gaps(&client->members[i]).ahead;
        lag = ahead > lag ? ahead : lag;
    }
    return lag > 2 && lag > reach / 32 ? lag / reach : 0;
}

/* No part may be inside. Lets go of the lock meanwhile. */
static void forget(struct cache_client *client) {
    struct block_cache *cache = client->cache;
    client->must_forget = false;
    client->forgetting = true;
    pthread_mutex_unlock(&cache->pool.lock);
    client->spec->forget(client->spec->context);
    pthread_mutex_lock(&cache->pool.lock);
    block_cache_clear_queues(client);
    client->forgetting = false;
    pthread_cond_broadcast(&cache->pool.quiet);
}

/* True if it has freed anything. Reading ahead is only worth the window of a stream that rests. */
static bool demote_one(struct block_cache *cache, enum need need) {
    struct cache_client *last = NULL;
    double most = 0;
    for (struct cache_client *client = cache->clients; client; client = client->next) {
        bool rests = !client->waiting && clock_now() - client->entered_at > PAUSED_AFTER;
        if (!client->holds || client->forgetting || (need == NEED_LATER && !rests) ||
            (client->is_demoted && !client->must_forget))
            continue;
        double lag = lag_of(client);
        last = lag > most ? client : last;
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

/* The readers for io_uring close their files, so none is older than a stream or outlasts it. */
static void note_change(struct block_cache *cache, const struct cache_client *client, int step) {
    if (!client->uses_uring)
        return;
    cache->uring_clients += (unsigned)step;
    cache->clients_changed++;
    pthread_cond_broadcast(&cache->pool.quiet);
}

int cache_client_open(struct block_cache *cache, const struct window_spec *spec,
                      uint64_t ring_bytes, struct cache_client **out, struct error *err) {
    struct cache_client *client =
        calloc(1, sizeof *client + spec->field_count * sizeof(struct set_member));
    if (!client)
        return FAIL_MEMORY(err);
    client->cache = cache;
    client->spec = spec;
    client->position = -1;
    pthread_mutex_lock(&cache->pool.lock);
    int code = block_sets_join(client, ring_bytes, err);
    if (code == CODE_OK) {
        if (!client->fits_cache && spec->segments > spec->blocks->read_directly)
            spec->blocks->read_directly = spec->segments;
        client->uses_uring = cache->allowed_urings && !client->fits_cache &&
                             !spec->blocks->read_bytes && !spec->files_change;
        cache->most_urings = cache->allowed_urings;
        note_change(cache, client, 1);
        client->next = cache->clients;
        *out = cache->clients = client;
    } else {
        block_sets_leave(client);
    }
    pthread_mutex_unlock(&cache->pool.lock);
    if (code != CODE_OK)
        free(client);
    else if (client->fits_cache)
        spec->blocks->ops->begin_maps(spec->blocks);
    return code;
}

static void restart_locked(struct cache_client *client) {
    while (client->forgetting)
        pthread_cond_wait(&client->cache->pool.quiet, &client->cache->pool.lock);
    forget(client);
    client->cancels_loads = true;
    while (client->loads)
        pthread_cond_wait(&client->cache->pool.quiet, &client->cache->pool.lock);
    client->cancels_loads = false;
    client->position = -1;
    client->is_cold = client->is_demoted = false;
    client->is_short = false;
}

void cache_client_restart(struct cache_client *client) {
    pthread_mutex_lock(&client->cache->pool.lock);
    restart_locked(client);
    pthread_mutex_unlock(&client->cache->pool.lock);
}

void cache_client_close(struct cache_client *client) {
    if (!client)
        return;
    struct block_cache *cache = client->cache;
    pthread_mutex_lock(&cache->pool.lock);
    restart_locked(client);

    struct cache_client **link = &cache->clients;
    while (*link != client)
        link = &(*link)->next;
    *link = client->next;
    block_sets_leave(client);
    note_change(cache, client, -1);
    pthread_cond_broadcast(&cache->uring_work);
    while (client->uses_uring && cache->urings && !cache->uring_clients)
        pthread_cond_wait(&cache->pool.quiet, &cache->pool.lock);
    pthread_mutex_unlock(&cache->pool.lock);
    if (client->fits_cache)
        client->spec->blocks->ops->end_maps(client->spec->blocks, cache->page_cache);
    free(client);
}

static bool has_same_window(const struct cache_client *client, const struct window_spec *spec) {
    const struct window_spec *theirs = client->spec;
    return theirs->blocks == spec->blocks && hash_equal(theirs->partition, spec->partition) &&
           hash_equal(theirs->order, spec->order);
}

uint64_t cache_client_shared_need(struct block_cache *cache, const struct window_spec *spec) {
    uint64_t shared = 0;
    pthread_mutex_lock(&cache->pool.lock);
    for (const struct cache_client *client = cache->clients; client; client = client->next) {
        if (!has_same_window(client, spec))
            continue;
        size_t common = 0;
        for (size_t i = 0; i < spec->field_count; i++) {
            size_t field = spec->demand(spec->context, i, spec->window_bytes).field;
            for (size_t j = 0; j < client->spec->field_count; j++)
                common += client->members[j].demand.field == field;
        }
        if (common == min_u64(spec->field_count, client->spec->field_count))
            shared = max_u64(shared, client->need);
    }
    pthread_mutex_unlock(&cache->pool.lock);
    return shared;
}

uint64_t cache_client_waiting_parts(const struct cache_client *client) {
    return client ? client->waiting : 0;
}

uint64_t cache_client_need(const struct cache_client *client) {
    return client ? client->need : 0;
}

uint64_t cache_client_read_bytes(const struct cache_client *client) {
    return client ? client->read_bytes : 0;
}

bool cache_client_fits_cache(const struct cache_client *client) {
    return !client || client->fits_cache;
}

bool cache_client_is_short(const struct cache_client *client) {
    return client && client->is_short;
}

uint64_t cache_client_node_lanes(const struct cache_client *client) {
    return client->node_lanes;
}

static void review_standing(struct cache_client *client) {
    const struct block_cache *cache = client->cache;
    for (size_t i = 0; i < client->spec->field_count; i++) {
        /* What a follower needs only after the budget has turned over is not worth keeping. */
        double behind = find_gaps(&client->members[i]).behind / (double)client->spec->reach;
        client->members[i].followed =
            behind > 0 && behind * (double)cache_client_need(client) < (double)cache->budget->limit;
    }
    if (client->is_demoted &&
        (lag_of(client) == 0 || block_table_room(cache) >= cache_client_need(client)))
        client->is_demoted = false;
    client->is_short = client->is_demoted || client->was_refused;
    client->was_refused = false;
}

_Atomic int *cache_client_enter(struct cache_client *client, uint64_t epoch, uint64_t step) {
    struct block_cache *cache = client->cache;
    pthread_mutex_lock(&cache->pool.lock);
    while (client->forgetting || (client->must_forget && client->parts_inside))
        pthread_cond_wait(&cache->pool.quiet, &cache->pool.lock);
    if (client->must_forget)
        forget(client);
    client->parts_inside++;
    if (client->position < 0 || epoch > client->epoch) {
        client->epoch = epoch;
        client->patience = FULL_PATIENCE;
    }
    double position = (double)epoch * (double)client->spec->steps + (double)step;
    client->position = position > client->position ? position : client->position;
    bool maps = client->fits_cache && !(client->is_cold && epoch <= client->cold_epoch);
    if (maps) {
        client->is_short = false;
    } else {
        client->entered_at = clock_now();
        review_standing(client);
    }
    pthread_mutex_unlock(&cache->pool.lock);
    return maps ? &client->patience : NULL;
}

void cache_client_leave(struct cache_client *client, uint64_t epoch, int code) {
    struct block_cache *cache = client->cache;
    pthread_mutex_lock(&cache->pool.lock);
    if (code == CODE_NOT_CACHED) {
        client->cold_epoch = client->is_cold ? max_u64(client->cold_epoch, epoch) : epoch;
        client->is_cold = true;
    }
    if (--client->parts_inside == 0 && client->must_forget)
        pthread_cond_broadcast(&cache->pool.quiet);
    pthread_mutex_unlock(&cache->pool.lock);
}

static struct cached_block *obtain(struct cache_client *client, const struct block_request *request,
                                   enum need need) {
    struct block_cache *cache = client->cache;
    struct block_set *set = client->members[request->index].set;
    if (client->is_demoted && need != NEED_AT_ANY_COST)
        return NULL;
    for (;;) {
        struct cached_block *block = cached_block_find(cache, set, request);
        if (block || request->room == 0)
            return block;
        if (need != NEED_AT_ANY_COST && client->was_refused)
            return NULL;
        if (block_table_make_room(cache, cached_block_cost(request->room)) ||
            need == NEED_AT_ANY_COST)
            return cached_block_new(cache, set, request);
        if (!demote_one(cache, need)) {
            client->was_refused = need == NEED_NOW;
            return NULL;
        }
    }
}

size_t cache_client_hold(struct cache_client *client, const struct block_request *requests,
                         size_t count, enum need need, struct cached_block **blocks) {
    struct block_cache *cache = client->cache;
    size_t done = 0;
    pthread_mutex_lock(&cache->pool.lock);
    for (struct cached_block *block;
         done < count && (block = obtain(client, &requests[done], need)); done++) {
        cached_block_hold(cache, blocks[done] = block);
        block_cache_queue(client, block, false); /* If not now, then when it is awaited. */
    }
    client->holds += done;
    block_cache_wake(cache);
    pthread_mutex_unlock(&cache->pool.lock);
    return done;
}

void cache_client_release(struct cache_client *client, struct cached_block *const *blocks,
                          size_t count) {
    struct block_cache *cache = client->cache;
    pthread_mutex_lock(&cache->pool.lock);
    for (size_t i = 0; i < count; i++) {
        if (!blocks[i])
            continue;
        const struct block_set *set = blocks[i]->set;
        /* Once the page cache has it all, a second copy is of no use. */
        cached_block_release(
            cache, blocks[i],
            (set->whole && !client->fits_cache) ||
                (!client->forgetting && cache_client_member(client, set)->followed));
        client->holds--;
    }
    block_table_settle(cache);
    pthread_mutex_unlock(&cache->pool.lock);
}

static int await_locked(struct cache_client *client, unsigned part,
                        struct cached_block *const *blocks, size_t count, struct error *err) {
    struct cached_block *last = NULL;
    for (size_t i = 0; i < count; i++) {
        if (blocks[i]->state == BLOCK_FAILED && blocks[i]->failure)
            return (*err = *blocks[i]->failure).code;
        if (blocks[i]->state == BLOCK_FAILED || !block_cache_queue(client, blocks[i], true))
            return FAIL_MEMORY(err);
        last = blocks[i]->state == BLOCK_READY ? last : blocks[i];
    }
    if (!last)
        return CODE_OK;
    last->awaited = true;
    client->awaited[part] = last;
    client->waiting |= (uint64_t)1 << part;
    return CODE_LOADING;
}

int cache_client_await(struct cache_client *client, unsigned part,
                       struct cached_block *const *blocks, size_t count, struct error *err) {
    size_t ready = 0;
    while (ready < count && blocks[ready]->state == BLOCK_READY)
        ready++;
    if (ready == count)
        return CODE_OK;
    pthread_mutex_lock(&client->cache->pool.lock);
    int code = await_locked(client, part, blocks + ready, count - ready, err);
    block_cache_wake(client->cache);
    pthread_mutex_unlock(&client->cache->pool.lock);
    return code;
}
