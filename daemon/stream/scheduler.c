/* One lock guards all scheduling; a worker holds it for well under a microsecond between parts that
 * take tens. Parts of successive batches overlap, so no thread waits for another to end a batch.
 *
 * A ring lies on its trainer's NUMA node, and the workers of that node fill it. Another node's
 * workers help only while none of those is idle. */
#include "daemon/stream/scheduler.h"

#include "daemon/base/numa.h"
#include "daemon/base/thread_pool.h"
#include "daemon/base/watchdog.h"
#include "daemon/cache/reservation.h"
#include "daemon/stream/activity.h"
#include "proto/bounds.h"
#include "proto/clock.h"
#include "proto/convert.h"
#include "proto/frame.h"
#include "proto/ring.h"
#include "proto/text.h"

#include <inttypes.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#define STACK_BYTES (2 * MIB)
#define FEWEST_SLOTS 2
#define USUAL_SLOTS 6
#define LEAST_COST (32 * KIB) /* Of a part, however small, in a stream's share of the threads. */
#define SMALL_BATCH_RING (32 * MIB) /* Small batches get more slots, to wake the daemon less. */

struct filling {
    unsigned slot;
    unsigned parts_left;
    uint64_t epoch, step;
    bool failed, overflowed;
};

struct stream {
    struct scheduler *scheduler;
    struct stream *next;
    struct batch_source *source;
    struct shared_memory ring;
    struct ring_header *header;
    unsigned slot_count;
    int bell;
    void (*tell)(void *context, const struct error *failure);
    void *listener;

    int node;               /* -1 for any. */
    uint64_t claimed_bytes; /* Of the ring, by the workers that give it its pages. */
    bool flowing;
    unsigned workers;
    unsigned preparers;     /* They touch only the ring, so a seek does not wait for them. */
    uint32_t slots_filling; /* A bit for each. */
    uint64_t next_ticket, next_epoch, next_step;
    struct filling fillings[RING_MAX_SLOTS]; /* By ticket. */
    struct {
        uint64_t ticket;
        bool busy;
    } parts[SOURCE_MAX_PARTS];
    uint64_t turn; /* Bytes filled for it, from the scheduler's turn when it last had work. */
    struct activity activity;

    /* For a source that has to enter each epoch. */
    enum { EPOCH_UNKNOWN, EPOCH_ENTERING, EPOCH_AWAITED, EPOCH_ENTERED } epoch_state;
    bool woken; /* Since it began to enter. */
    struct error entry_failure;
};

struct scheduler {
    struct thread_pool pool;
    struct stream *streams; /* By their turns. */
    uint64_t turn;
    struct block_cache *cache;
    unsigned started;
    struct {
        pthread_cond_t work;
        unsigned idle;
    } nodes[MOST_NUMA_NODES];
};

/* One on `node`, if that has one to spare. */
static void wake_worker(struct scheduler *scheduler, int node) {
    if (node < 0 || !scheduler->nodes[node].idle)
        for (node = 0; node < MOST_NUMA_NODES && !scheduler->nodes[node].idle;)
            node++;
    if (node < MOST_NUMA_NODES)
        pthread_cond_signal(&scheduler->nodes[node].work);
}

static uint32_t bit(unsigned slot) {
    return (uint32_t)1 << slot;
}

static bool find_free_slot(const struct stream *stream, unsigned *slot) {
    for (*slot = 0; *slot < stream->slot_count; ++*slot)
        if (!(stream->slots_filling & bit(*slot)) && stream->header->slots[*slot].ticket == 0)
            return true;
    return false;
}

static void stop_working(struct stream *stream) {
    if (--stream->workers == 0 && !stream->flowing)
        pthread_cond_broadcast(&stream->scheduler->pool.quiet);
}

static void note_activity(struct stream *stream) {
    bool fills =
        stream->flowing && (stream->slots_filling || stream->epoch_state == EPOCH_ENTERING);
    activity_note(&stream->activity, stream->header,
                  stream->epoch_state == EPOCH_AWAITED                       ? BOTTLENECK_PRODUCER
                  : !fills                                                   ? BOTTLENECK_TRAINER
                  : cache_client_waiting_parts(stream->source->cache_client) ? BOTTLENECK_DISK
                                                                             : BOTTLENECK_THREADS,
                  clock_now());
}

static void wake_stream(void *context) {
    struct stream *stream = context;
    pthread_mutex_lock(&stream->scheduler->pool.lock);
    stream->woken = true;
    if (stream->epoch_state == EPOCH_AWAITED)
        stream->epoch_state = EPOCH_UNKNOWN;
    wake_worker(stream->scheduler, stream->node);
    pthread_mutex_unlock(&stream->scheduler->pool.lock);
}

/* It counts as one of the stream's workers, so nothing else touches the source or moves the stream.
 */
static void *enter_epoch(void *context) {
    struct stream *stream = context;
    struct scheduler *scheduler = stream->scheduler;
    struct error *failure = &stream->entry_failure;
    watchdog_begin("plans an epoch");
    failure->code =
        stream->source->enter(stream->source, stream->next_epoch, stream->next_step, failure);
    watchdog_end();
    pthread_mutex_lock(&scheduler->pool.lock);
    stream->epoch_state = failure->code != CODE_UNCOMMITTED ? EPOCH_ENTERED
                          : stream->woken                   ? EPOCH_UNKNOWN
                                                            : EPOCH_AWAITED;
    stream->header->awaited = stream->epoch_state == EPOCH_AWAITED ? stream->next_step + 1 : 0;
    note_activity(stream);
    stop_working(stream);
    wake_worker(scheduler, stream->node);
    pthread_mutex_unlock(&scheduler->pool.lock);
    return NULL;
}

/* Planning waits for the last epoch's batches to be filled. The trainer has those to go on with. */
static bool is_in_epoch(struct stream *stream) {
    if (stream->source->enter && stream->epoch_state == EPOCH_UNKNOWN && !stream->slots_filling) {
        pthread_t thread;
        stream->woken = false;
        bool started = pthread_create(&thread, NULL, enter_epoch, stream) == 0;
        if (started)
            pthread_detach(thread);
        else
            error_set(&stream->entry_failure, CODE_NO_MEMORY,
                      "cannot start a thread to plan the epoch");
        stream->workers += started;
        stream->epoch_state = started ? EPOCH_ENTERING : EPOCH_ENTERED;
    }
    return !stream->source->enter || stream->epoch_state == EPOCH_ENTERED;
}

static uint64_t slot_end(const struct stream *stream, unsigned slot) {
    return RING_HEADER_BYTES + (slot + 1) * stream->source->slot_bytes;
}

static bool begin_batch(struct stream *stream) {
    unsigned slot;
    if (!is_in_epoch(stream))
        return false;
    if (!find_free_slot(stream, &slot)) {
        stream->header->daemon_sleeps = 1;
        if (!find_free_slot(stream, &slot))
            return false;
    }
    /* New pages cost several fills, so a large ring grows only once the trainer has all it can get.
     * A small one must be deep, or jobs that share a window drift apart. */
    uint64_t ready = max_u64(stream->claimed_bytes, RING_HEADER_BYTES + SMALL_BATCH_RING);
    if (stream->slots_filling && slot_end(stream, slot) > ready)
        return false;
    stream->slots_filling |= bit(slot);
    bool failed = stream->entry_failure.code != CODE_OK;
    if (failed)
        stream->header->errors[slot] = stream->entry_failure;
    stream->fillings[stream->next_ticket++ % RING_MAX_SLOTS] = (struct filling){
        slot, stream->source->parts, stream->next_epoch, stream->next_step, failed, false};
    if (++stream->next_step == stream->source->steps) {
        stream->next_step = 0;
        stream->next_epoch++;
        stream->epoch_state = EPOCH_UNKNOWN;
    } else if (!failed && stream->next_step == stream->source->entered_until) {
        stream->epoch_state = EPOCH_UNKNOWN;
    }
    return true;
}

/* The idle part that is furthest behind, if it has a batch to fill. */
static bool find_part(struct stream *stream, unsigned *part) {
    bool found = false;
    uint64_t waiting = cache_client_waiting_parts(stream->source->cache_client);
    for (unsigned i = 0; stream->flowing && i < stream->source->parts; i++) {
        if (!stream->parts[i].busy && !(waiting >> i & 1) &&
            (!found || stream->parts[i].ticket < stream->parts[*part].ticket)) {
            *part = i;
            found = true;
        }
    }
    return found && (stream->parts[*part].ticket < stream->next_ticket || begin_batch(stream));
}

static struct stream **link_to(struct scheduler *scheduler, const struct stream *stream) {
    struct stream **link = &scheduler->streams;
    while (*link != stream)
        link = &(*link)->next;
    return link;
}

static enum bottleneck bottleneck_of(const struct stream *stream) {
    enum bottleneck found =
        activity_bottleneck(&stream->activity, stream->header->client_sleeps,
                            cache_client_is_short(stream->source->cache_client));
    struct block_source *blocks = stream->source->spec.blocks;
    bool fetches = blocks && blocks->read_bytes && blocks->ops->is_fetching(blocks);
    return found == BOTTLENECK_DISK && fetches ? BOTTLENECK_NETWORK : found;
}

/* Streams that all want more get equal bytes, whatever the size of their batches. */
static void take_turn(struct scheduler *scheduler, struct stream *stream) {
    struct stream **link = link_to(scheduler, stream);
    *link = stream->next;
    scheduler->turn = max_u64(scheduler->turn, stream->turn);
    stream->turn =
        scheduler->turn + max_u64(stream->source->batch_bytes / stream->source->parts, LEAST_COST);
    while (*link && (*link)->turn <= stream->turn)
        link = &(*link)->next;
    stream->next = *link;
    *link = stream;
}

static struct stream *take_part(struct scheduler *scheduler, int node, unsigned *part) {
    for (struct stream *stream = scheduler->streams; stream; stream = stream->next) {
        if (!find_part(stream, part))
            continue;
        if (stream->node >= 0 && stream->node != node && scheduler->nodes[stream->node].idle) {
            wake_worker(scheduler, stream->node);
            continue;
        }
        stream->parts[*part].busy = true;
        stream->workers++;
        take_turn(scheduler, stream);
        note_activity(stream);
        return stream;
    }
    return NULL;
}

/* Returns true if the client needs to be woken. */
static bool publish(struct stream *stream, const struct filling *filling, uint64_t ticket) {
    struct ring_slot *slot = &stream->header->slots[filling->slot];
    const struct batch_source *source = stream->source;
    struct slice slice = filling->failed ? (struct slice){.global_valid = source->dropped_at_end}
                                         : source->slice(source, filling->step);
    slot->epoch = filling->epoch;
    slot->step = filling->step;
    slot->rows = slice.slots;
    slot->valid = slice.valid;
    slot->global_valid = slice.global_valid;
    slot->overflowed = filling->overflowed;
    if (!filling->failed)
        stream->header->errors[filling->slot].code = CODE_OK;
    stream->header->bottleneck = bottleneck_of(stream);
    slot->ticket = ticket;
    stream->slots_filling &= ~bit(filling->slot);
    note_activity(stream);
    stream->activity.published_at = stream->activity.total.time;
    return atomic_exchange(&stream->header->client_sleeps, 0);
}

static int fill(struct batch_source *source, struct assignment job, struct error *err) {
    if (!source->cache_client)
        return source->make_batch(source, &job, err);
    job.patience = cache_client_enter(source->cache_client, job.epoch, job.step);
    job.from_cache = !job.patience;
    int code = source->make_batch(source, &job, err);
    cache_client_leave(source->cache_client, job.epoch, code);
    return code;
}

/* Gives a piece of the ring its pages, unless all before `end` are claimed. This and the next are
 * called and return with the lock held. */
static bool prepare_piece(struct stream *stream, uint64_t end) {
    uint64_t offset = stream->claimed_bytes;
    if (offset >= end)
        return false;
    stream->claimed_bytes += HUGE_PAGE;
    pthread_mutex_unlock(&stream->scheduler->pool.lock);
    shared_memory_populate(&stream->ring, offset);
    pthread_mutex_lock(&stream->scheduler->pool.lock);
    return true;
}

static void fill_part(struct scheduler *scheduler, struct stream *stream, unsigned part) {
    struct batch_source *source = stream->source;
    uint64_t ticket = stream->parts[part].ticket;
    struct filling *filling = &stream->fillings[ticket % RING_MAX_SLOTS], task = *filling;
    uint64_t offset = slot_end(stream, task.slot) - source->slot_bytes;
    struct error err;
    while (prepare_piece(stream, slot_end(stream, task.slot)))
        continue;

    pthread_mutex_unlock(&scheduler->pool.lock);
    struct assignment job = {part, task.epoch, task.step, stream->ring.base + offset, false, NULL};
    int code = task.failed ? CODE_OK : fill(source, job, &err);
    if (code != CODE_OK && !fill_must_wait(code) && stream->tell)
        stream->tell(stream->listener, &err);
    pthread_mutex_lock(&scheduler->pool.lock);

    stream->parts[part].busy = false;
    filling->overflowed |= convert_take_overflow();
    if (fill_must_wait(code)) {
        note_activity(stream);
        stop_working(stream);
        return;
    }
    if (code != CODE_OK && !filling->failed) {
        filling->failed = true;
        stream->header->errors[task.slot] = err;
    }
    stream->parts[part].ticket++;
    if (--filling->parts_left == 0) {
        if (publish(stream, filling, ticket)) {
            pthread_mutex_unlock(&scheduler->pool.lock);
            frame_send(stream->bell, "", 1, NULL, 0);
            pthread_mutex_lock(&scheduler->pool.lock);
        }
    }
    stop_working(stream);
}

/* A trainer is usually busy with its model between making a loader and asking for a batch. */
static bool prepare_a_ring(struct scheduler *scheduler) {
    struct stream *stream = scheduler->streams;
    while (stream && (stream->next_ticket > 1 || stream->claimed_bytes >= stream->ring.size))
        stream = stream->next;
    if (!stream)
        return false;
    stream->preparers++;
    wake_worker(scheduler, stream->node);
    watchdog_begin("fills batches");
    prepare_piece(stream, stream->ring.size);
    watchdog_end();
    if (--stream->preparers == 0)
        pthread_cond_broadcast(&scheduler->pool.quiet);
    return true;
}

static void work(void *context) {
    struct scheduler *scheduler = context;
    unsigned node = nodes_deal(scheduler->started++);
    nodes_move_thread(node);
    /* A batch thread that wakes does not take the core from the trainer that woke it. */
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &(struct sched_param){0});
    while (!scheduler->pool.stopping) {
        unsigned part = 0, other = 0;
        struct stream *stream = take_part(scheduler, (int)node, &part);
        if (!stream && !prepare_a_ring(scheduler)) {
            scheduler->nodes[node].idle++;
            pthread_cond_wait(&scheduler->nodes[node].work, &scheduler->pool.lock);
            scheduler->nodes[node].idle--;
        }
        if (!stream)
            continue;
        if (scheduler->streams != stream || stream->next || find_part(stream, &other))
            wake_worker(scheduler, (int)node);
        watchdog_begin("fills batches");
        fill_part(scheduler, stream, part);
        watchdog_end();
    }
}

static void wake(void *scheduler) {
    scheduler_wake(scheduler);
}

int scheduler_start(const struct node_resources *resources, struct scheduler **out,
                    struct error *err) {
    unsigned threads = resources->threads;
    struct scheduler *scheduler = calloc(1, sizeof *scheduler);
    if (!scheduler)
        return FAIL_MEMORY(err);
    thread_pool_init(&scheduler->pool, "latentd-fill", STACK_BYTES, work, scheduler);
    for (unsigned i = 0; i < MOST_NUMA_NODES; i++)
        pthread_cond_init(&scheduler->nodes[i].work, NULL);
    int code = block_cache_start(resources, wake, scheduler, &scheduler->cache, err);
    pthread_mutex_lock(&scheduler->pool.lock);
    while (code == CODE_OK && scheduler->pool.count < threads)
        if (!thread_pool_add(&scheduler->pool))
            code = FAIL(err, CODE_NO_MEMORY, "cannot start %u threads; lower --threads", threads);
    pthread_mutex_unlock(&scheduler->pool.lock);
    if (code != CODE_OK) {
        scheduler_stop(scheduler);
        return code;
    }
    *out = scheduler;
    return CODE_OK;
}

void scheduler_stop(struct scheduler *scheduler) {
    if (!scheduler)
        return;
    pthread_mutex_lock(&scheduler->pool.lock);
    scheduler->pool.stopping = true;
    for (unsigned i = 0; i < MOST_NUMA_NODES; i++)
        pthread_cond_broadcast(&scheduler->nodes[i].work);
    pthread_mutex_unlock(&scheduler->pool.lock);
    thread_pool_stop(&scheduler->pool);
    block_cache_stop(scheduler->cache);
    free(scheduler);
}

void scheduler_wake(struct scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->pool.lock);
    wake_worker(scheduler, -1);
    pthread_mutex_unlock(&scheduler->pool.lock);
}

struct block_cache_report scheduler_report(struct scheduler *scheduler) {
    return block_cache_report(scheduler->cache);
}

/* Takes at most an eighth of what is free, unless that would leave the trainer short; and never
 * more than its share of what the job's windows and least rings leave. */
static unsigned choose_slots(struct scheduler *scheduler, const struct batch_source *source,
                             uint64_t free_bytes) {
    uint64_t slot_bytes = source->slot_bytes, ranks = max_u64(source->node_ranks, 1);
    uint64_t window = window_spec_need(&source->spec, ranks);
    window -= min_u64(window, cache_client_shared_need(scheduler->cache, &source->spec));
    uint64_t needed = window + ranks * RING_HEADER_BYTES;
    uint64_t share = (free_bytes - min_u64(free_bytes, needed)) / ranks / slot_bytes;
    uint64_t wanted = min_u64(max_u64(SMALL_BATCH_RING / slot_bytes, USUAL_SLOTS), RING_MAX_SLOTS);
    uint64_t fit = (free_bytes - min_u64(free_bytes, RING_HEADER_BYTES)) / slot_bytes;
    wanted = min_u64(wanted, share);
    return (unsigned)max_u64(min_u64(wanted, max_u64(fit / 8, min_u64(fit / 2, 4))), FEWEST_SLOTS);
}

int stream_open(struct scheduler *scheduler, struct batch_source *source, struct budget *budget,
                int bell, struct stream **out, struct error *err) {
    unsigned slots = choose_slots(scheduler, source, budget_free(budget));
    char purpose[96];
    snprintf(purpose, sizeof purpose, "a buffer for %u batches of %" PRIu64 " %s, %.16s each,",
             slots, source->slice(source, 0).slots, source->noun,
             phrase_size(source->slot_bytes).text);
    struct stream *stream = calloc(1, sizeof *stream);
    int code =
        stream ? shared_memory_create(&stream->ring, budget,
                                      RING_HEADER_BYTES + slots * source->slot_bytes, purpose, err)
               : FAIL_MEMORY(err);
    if (code == CODE_OK)
        code = user_quota_join(budget, &source->spec, stream->ring.size, err);
    if (code == CODE_OK && source->spec.blocks)
        code = cache_client_open(scheduler->cache, &source->spec, stream->ring.size,
                                 &source->cache_client, err);
    if (code != CODE_OK) {
        user_quota_leave(budget, &source->spec);
        if (stream)
            shared_memory_destroy(&stream->ring);
        batch_source_free(source);
        free(stream);
        return code;
    }
    stream->scheduler = scheduler;
    stream->source = source;
    stream->header = (struct ring_header *)stream->ring.base;
    stream->slot_count = slots;
    stream->bell = bell;
    stream->node = nodes_find(source->trainer_cpu);
    nodes_prefer(stream->ring.base, stream->ring.size, stream->node);
    stream->next_ticket = 1;
    activity_init(&stream->activity, clock_now());
    source->progress = stream->header;
    source->wake_stream = wake_stream;
    source->stream = stream;
    pthread_mutex_lock(&scheduler->pool.lock);
    stream->next = scheduler->streams;
    scheduler->streams = stream;
    wake_worker(scheduler, stream->node);
    pthread_mutex_unlock(&scheduler->pool.lock);
    *out = stream;
    return CODE_OK;
}

struct batch_source *stream_source(const struct stream *stream) {
    return stream->source;
}

void stream_watch(struct stream *stream, void (*tell)(void *context, const struct error *failure),
                  void *context) {
    stream->tell = tell;
    stream->listener = context;
}

static void pause_locked(struct stream *stream) {
    stream->flowing = false;
    while (stream->workers)
        pthread_cond_wait(&stream->scheduler->pool.quiet, &stream->scheduler->pool.lock);
}

void stream_close(struct stream *stream) {
    if (!stream)
        return;
    pthread_mutex_lock(&stream->scheduler->pool.lock);
    pause_locked(stream);
    *link_to(stream->scheduler, stream) = stream->next;
    while (stream->preparers)
        pthread_cond_wait(&stream->scheduler->pool.quiet, &stream->scheduler->pool.lock);
    pthread_mutex_unlock(&stream->scheduler->pool.lock);
    cache_client_close(stream->source->cache_client);
    user_quota_leave(stream->ring.receipt.budget, &stream->source->spec);
    batch_source_free(stream->source);
    shared_memory_destroy(&stream->ring);
    free(stream);
}

int stream_seek(struct stream *stream, uint64_t epoch, uint64_t step, uint64_t *first_ticket,
                struct error *err) {
    if (step >= stream->source->steps)
        return FAIL(err, CODE_INVALID, "there is no step %" PRIu64 " in an epoch of %" PRIu64, step,
                    stream->source->steps);
    pthread_mutex_lock(&stream->scheduler->pool.lock);
    pause_locked(stream);
    if (stream->source->cache_client) {
        pthread_mutex_unlock(&stream->scheduler->pool.lock);
        cache_client_restart(stream->source->cache_client);
        pthread_mutex_lock(&stream->scheduler->pool.lock);
    }
    stream->slots_filling = 0;
    stream->next_epoch = epoch;
    stream->next_step = step;
    stream->epoch_state = EPOCH_UNKNOWN;
    for (unsigned i = 0; i < stream->source->parts; i++)
        stream->parts[i].ticket = stream->next_ticket;
    *first_ticket = stream->next_ticket;
    stream->flowing = true;
    wake_worker(stream->scheduler, stream->node);
    pthread_mutex_unlock(&stream->scheduler->pool.lock);
    return CODE_OK;
}

struct stream_report stream_report(struct stream *stream) {
    const struct ring_header *header = stream->header;
    struct stream_report report = {
        .ring_fd = stream->ring.fd,
        .slots = stream->slot_count,
        .slot_bytes = stream->source->slot_bytes,
        .ring_bytes = stream->ring.size,
        .steps = stream->source->steps,
        .epoch = header->epoch,
        .step = header->step,
        .batches = header->batches,
        .waited_ns = header->waited_ns,
        .path = header->path,
        .read_bytes = cache_client_read_bytes(stream->source->cache_client),
        .fits_page_cache = cache_client_fits_cache(stream->source->cache_client),
    };
    pthread_mutex_lock(&stream->scheduler->pool.lock);
    note_activity(stream);
    report.bottleneck = bottleneck_of(stream);
    report.bytes_per_second =
        activity_batches_per_second(&stream->activity) * (double)stream->source->batch_bytes;
    pthread_mutex_unlock(&stream->scheduler->pool.lock);
    return report;
}
