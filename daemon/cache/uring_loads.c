/* A reader that keeps dozens of loads on their way through io_uring. It takes the block cache's
 * lock once for each round of them. It stays while any stream reads past the page cache. */
#include "daemon/base/watchdog.h"
#include "daemon/cache/block_load.h"
#include "daemon/cache/cache_state.h"
#include "daemon/segment/uring.h"

#include <stdlib.h>

#define DEPTH 64
#define MOST_BYTES (16 * MIB) /* On their way. More would only delay what a batch waits for. */
#define ROUND_SHARE 4         /* A round ends when this part of them has come. */

static_assert(ARENA_NUMBERED <= URING_BUFFERS, "a numbered region can be registered");

struct job {
    struct uring_read read; /* Comes first. */
    struct block_load load;
    struct cache_client *client; /* NULL while the job is free. */
    struct cached_block *block;
    size_t index;
    struct arena_region region;
};

struct reader {
    struct block_cache *cache;
    struct uring *uring;
    uint64_t clients_changed, bytes;
    size_t running;
    uint64_t registered[ARENA_NUMBERED]; /* Each region's serial, or 0. */
    uint64_t regions_changed;
    bool may_register, is_full;
    struct job jobs[DEPTH];
};

/* Streams have come or gone, and their files with them; or the arena has given memory back. */
static void drop_stale(struct reader *reader) {
    struct block_cache *cache = reader->cache;
    bool files = reader->clients_changed != cache->clients_changed, stale[ARENA_NUMBERED];
    if (!files && reader->regions_changed == cache->arena.last_serial)
        return;
    reader->clients_changed = cache->clients_changed;
    reader->regions_changed = cache->arena.last_serial;
    reader->may_register |= files;
    for (unsigned i = 0; i < ARENA_NUMBERED; i++)
        stale[i] = reader->registered[i] && reader->registered[i] != cache->arena.serials[i];
    pthread_mutex_unlock(&cache->pool.lock);
    if (files)
        uring_close_files(reader->uring);
    for (unsigned i = 0; i < ARENA_NUMBERED; i++)
        if (stale[i] && uring_register(reader->uring, i, NULL, 0))
            reader->registered[i] = 0;
    pthread_mutex_lock(&cache->pool.lock);
}

static bool has_room(const struct reader *reader, size_t taken) {
    return reader->running + taken < DEPTH && reader->bytes < MOST_BYTES;
}

static size_t take_jobs(struct reader *reader, struct job **taken) {
    struct block_cache *cache = reader->cache;
    struct job *job = reader->jobs;
    size_t count = 0;
    for (struct cache_client *client;
         has_room(reader, count) && (client = block_cache_next_in_turn(cache, BY_URING));) {
        struct cached_block *block = block_cache_pop(client, BY_URING);
        if (block->state != BLOCK_WANTED || !block->holds) {
            cached_block_end_entry(cache, block);
            continue;
        }
        while (job->client)
            job++;
        job->client = client;
        job->block = block;
        job->index = block_cache_begin_load(client, block);
        job->region = arena_region_of(&cache->arena, block->frame, block->room);
        reader->bytes += block->room;
        taken[count++] = job;
    }
    bool is_full = !has_room(reader, count);
    cache->full_urings += (unsigned)is_full - (unsigned)reader->is_full;
    reader->is_full = is_full;
    return count;
}

static int buffer_of(struct reader *reader, struct arena_region region) {
    if (!region.serial)
        return -1;
    uint64_t *serial = &reader->registered[region.number];
    if (*serial != region.serial && reader->may_register) {
        reader->may_register =
            uring_register(reader->uring, region.number, region.base, region.size);
        *serial = reader->may_register ? region.serial : *serial;
    }
    return *serial == region.serial ? (int)region.number : -1;
}

static bool start(struct reader *reader, struct job *job) {
    const struct window_spec *spec = job->client->spec;
    struct cached_block *block = job->block;
    struct block_load *load = &job->load;
    struct uring_read *read = &job->read;
    struct error ignored;
    block_load_begin(load, block->frame, block->room);
    load->only_lists = true;
    if (!block->frame || block->needs_thread ||
        spec->load(spec->context, job->index, block, load, &ignored) != CODE_OK)
        return false;
    block->bytes = load->bytes;
    read->source = spec->blocks;
    read->requests = load->requests.data;
    read->count = BUFFER_COUNT(load->requests, struct read_request);
    read->frame = block->frame;
    read->room = arena_cost(block->room);
    read->buffer = buffer_of(reader, job->region);
    return uring_has_room(reader->uring) && uring_start(reader->uring, read);
}

/* Starts the jobs that were taken, and gives those that have ended. */
static size_t run_round(struct reader *reader, struct job **jobs, size_t taken) {
    size_t count = 0;
    for (size_t i = 0; i < taken; i++) {
        jobs[i]->read.failed = true; /* Until it starts. */
        if (start(reader, jobs[i]))
            reader->running++;
        else
            jobs[count++] = jobs[i];
    }
    struct uring_read *ended[DEPTH];
    size_t more = uring_wait(reader->uring, divide_up(reader->running, ROUND_SHARE), ended);
    reader->running -= more;
    for (size_t i = 0; i < more; i++) {
        struct job *job = jobs[count++] = (struct job *)ended[i];
        const struct window_spec *spec = job->client->spec;
        if (!job->read.failed && spec->finish_load)
            spec->finish_load(spec->context, job->index, job->block);
    }
    return count;
}

static void end_job(struct reader *reader, struct job *job) {
    struct cache_client *client = job->client;
    struct cached_block *block = job->block;
    uint64_t bytes = job->read.failed ? 0 : job->read.bytes_read;
    reader->bytes -= block->room;
    reader->cache->uring_bytes += bytes;
    block->needs_thread = job->read.failed;
    block_cache_end_load(client, block, job->read.failed ? CODE_INTERRUPTED : CODE_OK, bytes);
    if (block->needs_thread && block->holds && !client->cancels_loads)
        block_cache_queue(client, block, false);
    cached_block_end_entry(reader->cache, block);
    job->client = NULL;
}

static void run(struct reader *reader) {
    struct block_cache *cache = reader->cache;
    while (reader->running || cache->uring_clients) {
        drop_stale(reader);
        if (reader->clients_changed != cache->clients_changed)
            continue;
        struct job *jobs[DEPTH];
        size_t count = take_jobs(reader, jobs);
        block_cache_wake(cache);
        if (!count && !reader->running) {
            if (cache->uring_clients && reader->regions_changed == cache->arena.last_serial)
                pthread_cond_wait(&cache->uring_work, &cache->pool.lock);
            continue;
        }
        pthread_mutex_unlock(&cache->pool.lock);
        watchdog_begin("reads ahead");
        count = run_round(reader, jobs, count);
        watchdog_end();
        pthread_mutex_lock(&cache->pool.lock);
        for (size_t i = 0; i < count; i++)
            end_job(reader, jobs[i]);
    }
    cache->full_urings -= reader->is_full;
}

void uring_loads_run(struct block_cache *cache) {
    cache->urings++;
    pthread_mutex_unlock(&cache->pool.lock);
    struct reader *reader = calloc(1, sizeof *reader);
    struct uring *uring = reader ? uring_open(cache->files_per_uring) : NULL;
    pthread_mutex_lock(&cache->pool.lock);
    if (uring) {
        reader->cache = cache;
        reader->uring = uring;
        run(reader);
        pthread_mutex_unlock(&cache->pool.lock);
        uring_close(uring);
        pthread_mutex_lock(&cache->pool.lock);
    }
    for (size_t i = 0; uring && i < DEPTH; i++) {
        uring_read_destroy(&reader->jobs[i].read);
        block_load_destroy(&reader->jobs[i].load);
    }
    free(reader);
    cache->urings--;
    cache->most_urings = uring ? cache->most_urings : cache->urings;
    pthread_cond_broadcast(&cache->pool.quiet);
}
