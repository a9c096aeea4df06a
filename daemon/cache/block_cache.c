/* Readers block in pread(), which beat io_uring and the page cache when measured, and works in any
 * container. The next read is for the stream that has had the fewest bytes, and within a stream for
 * what a batch waits for. */
#include "daemon/base/watchdog.h"
#include "daemon/cache/block_load.h"
#include "daemon/cache/cache_state.h"

#include <stdlib.h>
#include <string.h>

#define READER_STACK (256 * KIB)
#define LEAST_COST (32 * KIB) /* Of a read, however short, in a stream's share of the disk. */

static size_t queue_length(const struct queue *queue) {
    return BUFFER_COUNT(queue->crates, struct crate *) - queue->head;
}

static bool has_work(const struct supply *supply) {
    return queue_length(&supply->urgent) || queue_length(&supply->later);
}

static struct crate *pop(struct supply *supply) {
    struct queue *queue = queue_length(&supply->urgent) ? &supply->urgent : &supply->later;
    struct crate **crates = queue->crates.data, *crate = crates[queue->head++];
    size_t left = queue_length(queue);
    if (left <= queue->head) {
        memmove(crates, crates + queue->head, left * sizeof(struct crate *));
        queue->crates.size = left * sizeof(struct crate *);
        queue->head = 0;
    }
    crate->queued_by = crate->queued_by == supply ? NULL : crate->queued_by;
    crate->hurried_by = crate->hurried_by == supply ? NULL : crate->hurried_by;
    return crate;
}

bool depot_queue(struct supply *supply, struct crate *crate, bool urgent) {
    const struct supply **by = urgent ? &crate->hurried_by : &crate->queued_by;
    if (crate->state != CRATE_WANTED || *by == supply)
        return true;
    supply->turn = max_u64(supply->turn, supply->depot->turn);
    if (!buffer_append(urgent ? &supply->urgent.crates : &supply->later.crates, &crate,
                       sizeof(struct crate *)))
        return false;
    *by = supply;
    crate->entries++;
    return true;
}

void depot_clear_queues(struct supply *supply) {
    while (has_work(supply))
        crate_end_entry(supply->depot, pop(supply));
    buffer_free(&supply->urgent.crates);
    buffer_free(&supply->later.crates);
    if (atomic_exchange(&supply->waiting, 0))
        supply->depot->wake(supply->depot->context);
}

static struct supply *next_in_turn(const struct depot *depot) {
    struct supply *chosen = NULL;
    for (struct supply *supply = depot->supplies; supply; supply = supply->next)
        if (has_work(supply) && (!chosen || supply->turn < chosen->turn))
            chosen = supply;
    return chosen;
}

static void wake_waiters(struct depot *depot, const struct crate *crate) {
    for (struct supply *supply = depot->supplies; supply; supply = supply->next) {
        for (uint64_t parts = supply->waiting; parts; parts &= parts - 1) {
            if (supply->awaited[__builtin_ctzll(parts)] == crate) {
                supply->waiting &= ~(parts & -parts);
                depot->wake(depot->context);
            }
        }
    }
}

/* Called and returns with the lock held. */
static void load(struct supply *supply, struct crate *crate, struct loading *loading) {
    struct depot *depot = supply->depot;
    const struct terms *terms = supply->terms;
    size_t index = (size_t)(supply_share(supply, crate->stock) - supply->shares);
    depot->turn = supply->turn;
    supply->turn += max_u64(crate->room, LEAST_COST);
    supply->loads++;
    crate->state = CRATE_LOADING;
    crate->frame = arena_take(&depot->arena, crate->room);
    depot_rouse(depot);
    pthread_mutex_unlock(&depot->pool.lock);

    struct error err;
    disk_open(&loading->disk, terms->blocks, !supply->fits_cache);
    loading_begin(loading, crate->frame, crate->room);
    err.code =
        crate->frame ? terms->load(terms->context, index, crate, loading, &err) : FAIL_MEMORY(&err);
    disk_close_file(&loading->disk);
    crate->bytes = loading->bytes;
    if (err.code != CODE_OK && (crate->failure = malloc(sizeof err)))
        *crate->failure = err;

    pthread_mutex_lock(&depot->pool.lock);
    crate->state = err.code == CODE_OK ? CRATE_READY : CRATE_FAILED;
    if (err.code != CODE_OK)
        crate_unlist(depot, crate);
    if (crate->awaited)
        wake_waiters(depot, crate);
    supply->read_bytes += loading->disk.bytes_read;
    depot->read_bytes += loading->disk.bytes_read;
    if (--supply->loads == 0)
        pthread_cond_broadcast(&depot->pool.quiet);
}

static void read_crates(void *context) {
    struct depot *depot = context;
    struct loading loading = {0};
    while (!depot->pool.stopping) {
        struct supply *supply = next_in_turn(depot);
        if (!supply) {
            pthread_cond_wait(&depot->pool.work, &depot->pool.lock);
            continue;
        }
        struct crate *crate = pop(supply);
        depot->busy_readers++;
        pulse_begin("reads ahead");
        if (crate->state == CRATE_WANTED && crate->holds)
            load(supply, crate, &loading);
        pulse_end();
        depot->busy_readers--;
        crate_end_entry(depot, crate);
    }
    loading_destroy(&loading);
}

void depot_rouse(struct depot *depot) {
    if (!next_in_turn(depot))
        return;
    if (depot->busy_readers < depot->pool.count)
        pthread_cond_signal(&depot->pool.work);
    else if (depot->pool.count < DEPOT_READERS)
        thread_pool_add(&depot->pool);
}

static void relieve(void *context, uint64_t bytes) {
    struct depot *depot = context;
    pthread_mutex_lock(&depot->pool.lock);
    crates_relieve(depot, bytes);
    pthread_mutex_unlock(&depot->pool.lock);
}

int depot_start(struct budget *budget, uint64_t page_cache, void (*wake)(void *context),
                void *context, struct depot **out, struct error *err) {
    struct depot *depot = malloc(sizeof *depot);
    if (!depot)
        return FAIL_MEMORY(err);
    *depot = (struct depot){
        .budget = budget, .page_cache = page_cache, .wake = wake, .context = context};
    thread_pool_init(&depot->pool, "latentd-read", READER_STACK, read_crates, depot);
    pthread_mutex_lock(&depot->pool.lock);
    bool started = thread_pool_add(&depot->pool);
    pthread_mutex_unlock(&depot->pool.lock);
    if (!started) {
        depot_stop(depot);
        return FAIL(err, CODE_NO_MEMORY, "cannot start a thread");
    }
    budget->relieve = relieve;
    budget->context = *out = depot;
    return CODE_OK;
}

void depot_stop(struct depot *depot) {
    if (!depot)
        return;
    thread_pool_stop(&depot->pool);
    depot->budget->relieve = NULL;
    arena_destroy(&depot->arena);
    free(depot->table);
    free(depot);
}

struct depot_report depot_report(struct depot *depot) {
    pthread_mutex_lock(&depot->pool.lock);
    struct depot_report report = {depot->reserved, depot->held + depot->kept,
                                  stocks_in_page_cache(depot), depot->page_cache,
                                  depot->read_bytes};
    pthread_mutex_unlock(&depot->pool.lock);
    return report;
}
