#include "client/lib/ring.h"

#include "client/lib/slot.h"
#include "proto/bounds.h"
#include "proto/clock.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>

/* A batch is copied out rather than leave the daemon fewer slots than this to work in. */
#define WORKING_SLOTS 2
#define NO_SLOT RING_MAX_SLOTS

struct ring {
    _Atomic unsigned references;
    struct mapping mapping;
    pthread_mutex_t bell_lock; /* Any thread may release a batch while the stream closes. */
    struct owned_fd bell;
    Wire__Reply *reply;
    unsigned slot_count;
    struct slot_format format;
};

/* What slot_read() needs follows it. */
struct batch {
    struct slot_view view;
    _Atomic unsigned references;
    struct ring *ring;
    unsigned slot;
    void *copy;
};

static void ring_release(struct ring *ring) {
    if (--ring->references)
        return;
    if (mapping_is_live(&ring->mapping))
        pthread_mutex_destroy(&ring->bell_lock);
    mapping_close(&ring->mapping);
    slot_format_destroy(&ring->format);
    frame_free_message(ring->reply);
    free(ring);
}

void ring_close(struct ring *ring) {
    if (!ring)
        return;
    if (ring->bell.open) {
        pthread_mutex_lock(&ring->bell_lock);
        owned_fd_close(&ring->bell);
        pthread_mutex_unlock(&ring->bell_lock);
    }
    ring_release(ring);
}

static int set_up(struct ring *ring, struct link *link, struct error *err) {
    const Wire__Stream *plan = ring_plan(ring);
    TRY(mapping_open(&ring->mapping, link_take_fd(link), err));
    pthread_mutex_init(&ring->bell_lock, NULL);
    int bell = link_take_fd(link);
    if (bell >= 0)
        owned_fd_adopt(&ring->bell, bell);
    if (bell < 0 || !plan->dataset || plan->steps == 0 || plan->slots == 0 ||
        plan->slots > RING_MAX_SLOTS || ring->mapping.size < RING_HEADER_BYTES ||
        plan->slot_bytes > (ring->mapping.size - RING_HEADER_BYTES) / plan->slots)
        return FAIL(err, CODE_PROTOCOL, "the daemon's ring does not match its description");
    ring->slot_count = plan->slots;
    return slot_format_init(&ring->format, plan, err);
}

int ring_open(struct link *link, Wire__Reply *reply, struct ring **out, struct error *err) {
    struct ring *ring = calloc(1, sizeof *ring);
    if (!ring) {
        frame_free_message(reply);
        return FAIL_MEMORY(err);
    }
    ring->references = 1;
    ring->reply = reply;
    int code = set_up(ring, link, err);
    if (code == CODE_OK)
        *out = ring;
    else
        ring_close(ring);
    return code;
}

const Wire__Stream *ring_plan(const struct ring *ring) {
    return ring->reply->stream;
}

struct ring_header *ring_header(const struct ring *ring) {
    return mapping_is_live(&ring->mapping) ? (struct ring_header *)ring->mapping.base : NULL;
}

static void give_back(struct ring *ring, unsigned slot) {
    struct ring_header *header = ring_header(ring);
    if (!header)
        return;
    header->slots[slot].ticket = 0;
    if (!header->daemon_sleeps || !atomic_exchange(&header->daemon_sleeps, 0))
        return;
    pthread_mutex_lock(&ring->bell_lock);
    if (ring->bell.open)
        frame_send(ring->bell.fd, "", 1, NULL, 0);
    pthread_mutex_unlock(&ring->bell_lock);
}

void ring_skip_to(struct ring *ring, uint64_t ticket) {
    for (unsigned slot = 0; slot < ring->slot_count; slot++) {
        uint64_t found = ring_header(ring)->slots[slot].ticket;
        if (found && found < ticket)
            give_back(ring, slot);
    }
}

static bool find(const struct ring *ring, uint64_t ticket, unsigned *slot) {
    const struct ring_header *header = ring_header(ring);
    for (*slot = 0; *slot < ring->slot_count; ++*slot)
        if (header->slots[*slot].ticket == ticket)
            return true;
    return false;
}

static int sleep_until(struct ring *ring, uint64_t ticket, uint64_t deadline,
                       const struct interrupt *interrupt, unsigned *slot, struct error *err) {
    for (;;) {
        ring_header(ring)->client_sleeps = 1;
        if (find(ring, ticket, slot))
            return CODE_OK;
        TRY(wait_for(ring->bell.fd, POLLIN, deadline, interrupt, err));
        char rings[64];
        ssize_t got = recv(ring->bell.fd, rings, sizeof rings, MSG_DONTWAIT);
        if (find(ring, ticket, slot))
            return CODE_OK;
        if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR))
            return FAIL(err, CODE_UNAVAILABLE, "the daemon closed the connection");
    }
}

int ring_await(struct ring *ring, uint64_t ticket, int timeout_ms,
               const struct interrupt *interrupt, unsigned *slot, uint64_t *waited,
               struct error *err) {
    if (find(ring, ticket, slot))
        return CODE_OK;
    uint64_t start = clock_now();
    uint64_t deadline = timeout_ms < 0 ? NO_DEADLINE : start + (uint64_t)timeout_ms * MILLISECOND;
    int code = sleep_until(ring, ticket, deadline, interrupt, slot, err);
    *waited += clock_now() - start;
    return code;
}

static bool may_lend(const struct ring *ring) {
    const struct ring_header *header = ring_header(ring);
    unsigned leased = 0;
    for (unsigned slot = 0; slot < ring->slot_count; slot++)
        leased += header->slots[slot].ticket == RING_LEASED;
    return ring->slot_count - leased > min_u64(WORKING_SLOTS, ring->slot_count / 2);
}

bool ring_can_lend(const struct ring *ring, uint64_t ticket) {
    unsigned slot;
    return find(ring, ticket, &slot) && ring_header(ring)->errors[slot].code == CODE_OK &&
           may_lend(ring);
}

int ring_take(struct ring *ring, unsigned slot, latentd_batch **out, latentd_stream_info *info,
              struct error *err) {
    struct ring_header *header = ring_header(ring);
    struct ring_slot *label = &header->slots[slot];
    const struct error *failure = &header->errors[slot];
    if (failure->code != CODE_OK) {
        error_set(err, failure->code, "%.*s", ERROR_MESSAGE_BYTES - 1, failure->message);
        return failure->code;
    }
    uint64_t rows = label->rows;
    if (label->epoch != info->epoch || label->step != info->step || rows > MAX_BATCH_ROWS)
        return FAIL(err, CODE_PROTOCOL, "the ring holds another batch than the one that is due");

    bool lend = may_lend(ring);
    struct batch *batch = malloc(sizeof *batch + slot_room(&ring->format, rows));
    if (!batch)
        return FAIL_MEMORY(err);
    *batch = (struct batch){
        .view.batch = {.epoch = info->epoch,
                       .step = info->step,
                       .rows = rows,
                       .valid = label->valid,
                       .global_valid = label->global_valid,
                       .global_step = info->step / info->batches_per_step,
                       .ends_step = (info->step + 1) % info->batches_per_step == 0},
        .references = 1,
        .ring = ring,
        .slot = lend ? slot : NO_SLOT,
    };
    uint8_t *bytes = ring->mapping.base + RING_HEADER_BYTES + slot * ring_plan(ring)->slot_bytes;
    int code =
        slot_read(&batch->view, &ring->format, bytes, batch + 1, lend ? NULL : &batch->copy, err);
    if (code != CODE_OK) {
        free(batch->copy);
        free(batch);
        return code;
    }
    ring->references++;
    if (lend)
        label->ticket = RING_LEASED;
    else
        give_back(ring, slot);

    info->batches++;
    info->copies += !lend;
    info->bytes += batch->view.field_bytes;
    *out = &batch->view.batch;
    return CODE_OK;
}

void latentd_batch_retain(latentd_batch *view) {
    ((struct batch *)view)->references++;
}

void latentd_batch_release(latentd_batch *view) {
    struct batch *batch = (struct batch *)view;
    if (!batch || --batch->references)
        return;
    if (batch->slot != NO_SLOT)
        give_back(batch->ring, batch->slot);
    ring_release(batch->ring);
    free(batch->copy);
    free(batch);
}
