/* Long reads past the page cache go through io_uring where that is allowed (uring_loads.c). For all
 * else, each reader waits for one read. The next read is for the stream that has had the fewest
 * bytes, and within a stream for what a batch waits for. */
#include "daemon/cache/block_cache.h"

#include "daemon/base/watchdog.h"
#include "daemon/cache/block_load.h"
#include "daemon/cache/cache_state.h"
#include "daemon/segment/uring.h"

#include <stdlib.h>
#include <string.h>

#define READER_STACK (256 * KIB)
#define MOST_OPEN_FILES 16384
#define LEAST_COST (32 * KIB) /* Of a read, however short, in a stream's share of the disk. */

static size_t queue_length(const struct queue *queue) {
    return BUFFER_COUNT(queue->blocks, struct cached_block *) - queue->head;
}

static bool has_work(const struct cache_client *client, enum method method) {
    return queue_length(&client->urgent[method]) || queue_length(&client->later[method]);
}

struct cached_block *block_cache_pop(struct cache_client *client, enum method method) {
    struct queue *queue =
        queue_length(&client->urgent[method]) ? &client->urgent[method] : &client->later[method];
    struct cached_block **blocks = queue->blocks.data, *block = blocks[queue->head++];
    size_t left = queue_length(queue);
    if (left <= queue->head) {
        memmove(blocks, blocks + queue->head, left * sizeof(struct cached_block *));
        queue->blocks.size = left * sizeof(struct cached_block *);
        queue->head = 0;
    }
    block->queued_by = block->queued_by == client ? NULL : block->queued_by;
    block->hurried_by = block->hurried_by == client ? NULL : block->hurried_by;
    return block;
}

bool block_cache_queue(struct cache_client *client, struct cached_block *block, bool urgent) {
    const struct cache_client **by = urgent ? &block->hurried_by : &block->queued_by;
    if (block->state != BLOCK_WANTED || *by == client)
        return true;
    client->turn = max_u64(client->turn, client->cache->turn);
    enum method method = client->uses_uring && !block->needs_thread ? BY_URING : BY_THREAD;
    if (!buffer_append(&(urgent ? client->urgent : client->later)[method].blocks, &block,
                       sizeof(struct cached_block *)))
        return false;
    *by = client;
    block->entries++;
    return true;
}

void block_cache_clear_queues(struct cache_client *client) {
    for (enum method method = 0; method < METHODS; method++) {
        while (has_work(client, method))
            cached_block_end_entry(client->cache, block_cache_pop(client, method));
        buffer_free(&client->urgent[method].blocks);
        buffer_free(&client->later[method].blocks);
    }
    if (atomic_exchange(&client->waiting, 0))
        client->cache->wake(client->cache->context);
}

static bool has_reader_for(const struct block_cache *cache, const struct block_source *blocks) {
    return blocks->read_bytes
               ? blocks->loads < READERS_PER_REMOTE && cache->remote_readers < MOST_REMOTE_READERS
               : cache->busy_readers - cache->remote_readers - cache->urings < BLOCK_CACHE_READERS;
}

struct cache_client *block_cache_next_in_turn(const struct block_cache *cache, enum method method) {
    struct cache_client *chosen = NULL;
    for (struct cache_client *client = cache->clients; client; client = client->next)
        if (has_work(client, method) && (!chosen || client->turn < chosen->turn) &&
            ((method == BY_URING && cache->most_urings) ||
             has_reader_for(cache, client->spec->blocks)))
            chosen = client;
    return chosen;
}

/* Without a reader for io_uring, threads serve its queues too. */
static struct cache_client *next_for_thread(const struct block_cache *cache, enum method *method) {
    struct cache_client *client = block_cache_next_in_turn(cache, *method = BY_THREAD);
    return client || cache->most_urings ? client
                                        : block_cache_next_in_turn(cache, *method = BY_URING);
}

static bool needs_uring(const struct block_cache *cache) {
    return cache->full_urings == cache->urings && cache->urings < cache->most_urings &&
           block_cache_next_in_turn(cache, BY_URING);
}

static void wake_waiters(struct block_cache *cache, const struct cached_block *block) {
    for (struct cache_client *client = cache->clients; client; client = client->next) {
        for (uint64_t parts = client->waiting; parts; parts &= parts - 1) {
            if (client->awaited[__builtin_ctzll(parts)] == block) {
                client->waiting &= ~(parts & -parts);
                cache->wake(cache->context);
            }
        }
    }
}

size_t block_cache_begin_load(struct cache_client *client, struct cached_block *block) {
    struct block_cache *cache = client->cache;
    cache->turn = client->turn;
    client->turn += max_u64(block->room, LEAST_COST);
    client->loads++;
    client->spec->blocks->loads++;
    cache->remote_readers += client->spec->blocks->read_bytes > 0;
    block->state = BLOCK_LOADING;
    block->frame = arena_take(&cache->arena, block->room);
    return (size_t)(cache_client_member(client, block->set) - client->members);
}

void block_cache_end_load(struct cache_client *client, struct cached_block *block, int code,
                          uint64_t bytes_read) {
    struct block_cache *cache = client->cache;
    client->spec->blocks->loads--;
    cache->remote_readers -= client->spec->blocks->read_bytes > 0;
    if (code == CODE_INTERRUPTED) {
        arena_give(&cache->arena, block->frame, block->room);
        block->frame = NULL;
    }
    block->state = code == CODE_OK            ? BLOCK_READY
                   : code == CODE_INTERRUPTED ? BLOCK_WANTED
                                              : BLOCK_FAILED;
    if (block->state == BLOCK_FAILED)
        cached_block_unlist(cache, block);
    if (block->awaited)
        wake_waiters(cache, block);
    client->read_bytes += bytes_read;
    cache->read_bytes += bytes_read;
    if (--client->loads == 0)
        pthread_cond_broadcast(&cache->pool.quiet);
}

/* Called and returns with the lock held. */
static void load_block(struct cache_client *client, struct cached_block *block,
                       struct block_load *load) {
    struct block_cache *cache = client->cache;
    const struct window_spec *spec = client->spec;
    size_t index = block_cache_begin_load(client, block);
    block_cache_wake(cache);
    pthread_mutex_unlock(&cache->pool.lock);

    struct error err;
    block_reader_open(&load->reader, spec->blocks, !client->fits_cache);
    load->reader.cancelled = &client->cancels_loads;
    block_load_begin(load, block->frame, block->room);
    err.code =
        block->frame ? spec->load(spec->context, index, block, load, &err) : FAIL_MEMORY(&err);
    block_reader_close_file(&load->reader);
    block->bytes = load->bytes;
    if (err.code == CODE_OK && spec->finish_load)
        spec->finish_load(spec->context, index, block);
    if (err.code != CODE_OK && err.code != CODE_INTERRUPTED &&
        (block->failure = malloc(sizeof err)))
        *block->failure = err;

    pthread_mutex_lock(&cache->pool.lock);
    block_cache_end_load(client, block, err.code, load->reader.bytes_read);
}

static void read_blocks(void *context) {
    struct block_cache *cache = context;
    struct block_load load = {0};
    while (!cache->pool.stopping) {
        /* One reader must be left for what io_uring hands back. */
        if (needs_uring(cache) && cache->pool.count == cache->urings + 1 &&
            !thread_pool_add(&cache->pool))
            cache->most_urings = cache->urings;
        if (needs_uring(cache)) {
            cache->busy_readers++;
            uring_loads_run(cache);
            cache->busy_readers--;
            continue;
        }
        enum method method;
        struct cache_client *client = next_for_thread(cache, &method);
        if (!client) {
            pthread_cond_wait(&cache->pool.work, &cache->pool.lock);
            continue;
        }
        struct cached_block *block = block_cache_pop(client, method);
        cache->busy_readers++;
        watchdog_begin("reads ahead");
        if (block->state == BLOCK_WANTED && block->holds)
            load_block(client, block, &load);
        watchdog_end();
        cache->busy_readers--;
        cached_block_end_entry(cache, block);
    }
    block_load_destroy(&load);
}

void block_cache_wake(struct block_cache *cache) {
    enum method method;
    if (cache->urings && block_cache_next_in_turn(cache, BY_URING))
        pthread_cond_signal(&cache->uring_work);
    if (!next_for_thread(cache, &method) && !needs_uring(cache))
        return;
    if (cache->busy_readers < cache->pool.count)
        pthread_cond_signal(&cache->pool.work);
    else
        thread_pool_add(&cache->pool);
}

static void relieve(void *context, uint64_t bytes) {
    struct block_cache *cache = context;
    pthread_mutex_lock(&cache->pool.lock);
    block_table_relieve(cache, bytes);
    pthread_mutex_unlock(&cache->pool.lock);
}

int block_cache_start(const struct node_resources *resources, void (*wake)(void *context),
                      void *context, struct block_cache **out, struct error *err) {
    struct budget *budget = resources->budget;
    unsigned urings = uring_is_allowed() ? (unsigned)divide_up(resources->threads, 2) : 0;
    struct block_cache *cache = malloc(sizeof *cache);
    if (!cache)
        return FAIL_MEMORY(err);
    *cache = (struct block_cache){
        .budget = budget,
        .page_cache = resources->page_cache,
        .wake = wake,
        .context = context,
        .uring_work = PTHREAD_COND_INITIALIZER,
        .allowed_urings = urings,
        .files_per_uring = (unsigned)min_u64(
            max_u64(resources->descriptors / 2 / max_u64(urings, 1), 1), MOST_OPEN_FILES)};
    thread_pool_init(&cache->pool, "latentd-read", READER_STACK, read_blocks, cache);
    pthread_mutex_lock(&cache->pool.lock);
    bool started = thread_pool_add(&cache->pool);
    pthread_mutex_unlock(&cache->pool.lock);
    if (!started) {
        block_cache_stop(cache);
        return FAIL(err, CODE_NO_MEMORY, "cannot start a thread");
    }
    budget->relieve = relieve;
    budget->context = *out = cache;
    return CODE_OK;
}

void block_cache_stop(struct block_cache *cache) {
    if (!cache)
        return;
    thread_pool_stop(&cache->pool);
    cache->budget->relieve = NULL;
    arena_destroy(&cache->arena);
    free(cache->table);
    free(cache);
}

struct block_cache_report block_cache_report(struct block_cache *cache) {
    pthread_mutex_lock(&cache->pool.lock);
    struct block_cache_report report = {
        cache->reserved,          cache->held + cache->kept, block_sets_in_page_cache(cache),
        cache->page_cache,        cache->read_bytes,         cache->uring_bytes,
        cache->allowed_urings > 0};
    pthread_mutex_unlock(&cache->pool.lock);
    return report;
}
