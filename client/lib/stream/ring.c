#include "client/lib/stream/ring.h"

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
    pthread_mutex_t doorbell_lock; /* Any thread may release a batch while the stream closes. */
    struct owned_fd doorbell;
    Wire__Reply *reply;
    unsigned slot_count;
    struct slot_format format;
    uint64_t dropped_at_end;
};

/* What slot_read() needs follows it. */
struct batch {
    struct slot_view view;
    _Atomic unsigned references;
    struct ring *ring;
    unsigned slot;
    void (*on_release)(void *context);
    void *context;
};

struct ring *ring_retain(struct ring *ring) {
    ring->references++;
    return ring;
}

void ring_release(struct ring *ring) {
    if (--ring->references)
        return;
    if (mapping_is_live(&ring->mapping))
        pthread_mutex_destroy(&ring->doorbell_lock);
    mapping_close(&ring->mapping);
    slot_format_destroy(&ring->format);
    frame_free_message(ring->reply);
    free(ring);
}

void ring_close(struct ring *ring) {
    if (!ring)
        return;
    if (ring->doorbell.open) {
        pthread_mutex_lock(&ring->doorbell_lock);
        owned_fd_close(&ring->doorbell);
        pthread_mutex_unlock(&ring->doorbell_lock);
    }
    ring_release(ring);
}

static int set_up(struct ring *ring, struct connection *conn, struct error *err) {
    const Wire__Stream *plan = ring_plan(ring);
    TRY(mapping_open(&ring->mapping, connection_take_fd(conn), err));
    pthread_mutex_init(&ring->doorbell_lock, NULL);
    int doorbell = connection_take_fd(conn);
    if (doorbell >= 0)
        owned_fd_adopt(&ring->doorbell, doorbell);
    if (doorbell < 0 || !plan->dataset || plan->steps == 0 || plan->slots == 0 ||
        plan->slots > RING_MAX_SLOTS || ring->mapping.size < RING_HEADER_BYTES ||
        plan->slot_bytes > (ring->mapping.size - RING_HEADER_BYTES) / plan->slots)
        return FAIL(err, CODE_PROTOCOL, "the daemon's ring does not match its description");
    ring->slot_count = plan->slots;
    return slot_format_init(&ring->format, plan, err);
}

int ring_open(struct connection *conn, Wire__Reply *reply, struct ring **out, struct error *err) {
    struct ring *ring = calloc(1, sizeof *ring);
    if (!ring) {
        frame_free_message(reply);
        return FAIL_MEMORY(err);
    }
    ring->references = 1;
    ring->reply = reply;
    int code = set_up(ring, conn, err);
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

void *ring_slots(const struct ring *ring, size_t *size) {
    if (size)
        *size = ring->slot_count * ring_plan(ring)->slot_bytes;
    return ring->mapping.base + RING_HEADER_BYTES;
}

uint64_t ring_batch_bytes(const struct ring *ring) {
    return ring_plan(ring)->slot_bytes + ring_plan(ring)->absent_bytes;
}

void ring_hold(struct ring *ring, unsigned slot) {
    ring_header(ring)->slots[slot].ticket = RING_LEASED;
}

void ring_give_back(struct ring *ring, unsigned slot) {
    struct ring_header *header = ring_header(ring);
    if (!header)
        return;
    header->slots[slot].ticket = 0;
    if (!header->daemon_sleeps || !atomic_exchange(&header->daemon_sleeps, 0))
        return;
    pthread_mutex_lock(&ring->doorbell_lock);
    if (ring->doorbell.open)
        frame_send(ring->doorbell.fd, "", 1, NULL, 0);
    pthread_mutex_unlock(&ring->doorbell_lock);
}

void ring_skip_to(struct ring *ring, uint64_t ticket) {
    for (unsigned slot = 0; slot < ring->slot_count; slot++) {
        uint64_t found = ring_header(ring)->slots[slot].ticket;
        if (found && found < ticket)
            ring_give_back(ring, slot);
    }
}

bool ring_find(const struct ring *ring, uint64_t ticket, unsigned *slot) {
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
        if (ring_find(ring, ticket, slot))
            return CODE_OK;
        TRY(wait_for(ring->doorbell.fd, POLLIN, deadline, interrupt, err));
        char rings[64];
        ssize_t got = recv(ring->doorbell.fd, rings, sizeof rings, MSG_DONTWAIT);
        if (ring_find(ring, ticket, slot))
            return CODE_OK;
        if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR))
            return FAIL(err, CODE_UNAVAILABLE, "the daemon closed the connection");
    }
}

int ring_await(struct ring *ring, uint64_t ticket, uint64_t deadline,
               const struct interrupt *interrupt, unsigned *slot, uint64_t *waited,
               struct error *err) {
    if (ring_find(ring, ticket, slot))
        return CODE_OK;
    uint64_t start = clock_now();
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
    return ring_find(ring, ticket, &slot) && ring_header(ring)->errors[slot].code == CODE_OK &&
           may_lend(ring) && !ring_plan(ring)->columns[0]->absent;
}

int ring_read(struct ring *ring, unsigned slot, struct position position, enum slot_copying copying,
              latentd_batch **out, struct error *err) {
    struct ring_header *header = ring_header(ring);
    struct ring_slot *label = &header->slots[slot];
    const struct error *failure = &header->errors[slot];
    int failed = failure->code;
    if (failed > CODE_END && failed < CODES)
        return FAIL(err, failed, "%.*s", ERROR_MESSAGE_BYTES - 1, failure->message);
    if (failed == CODE_END && ring_plan(ring)->log_identity.len && label->step == position.step) {
        ring->dropped_at_end = label->global_valid;
        return CODE_END;
    }
    /* A stray write of this process may have reached the label. Each row has an id in the slot. */
    uint64_t rows = label->rows, valid = label->valid, global_valid = label->global_valid;
    if (failed != CODE_OK || label->epoch != position.epoch || label->step != position.step ||
        rows > ring_plan(ring)->slot_bytes / sizeof(int64_t) || valid > min_u64(rows, global_valid))
        return FAIL(err, CODE_PROTOCOL, "the ring holds another batch than the one that is due");

    struct batch *batch = malloc(sizeof *batch + slot_room(&ring->format, rows));
    if (!batch)
        return FAIL_MEMORY(err);
    *batch = (struct batch){
        .view.batch = {.epoch = position.epoch,
                       .step = position.step,
                       .rows = rows,
                       .valid = valid,
                       .global_valid = global_valid,
                       .overflowed = label->overflowed,
                       .global_step = position.step / position.batches_per_step,
                       .ends_step = (position.step + 1) % position.batches_per_step == 0},
        .references = 1,
        .ring = ring,
        .slot = NO_SLOT,
    };
    uint8_t *bytes = (uint8_t *)ring_slots(ring, NULL) + slot * ring_plan(ring)->slot_bytes;
    int code = slot_read(&batch->view, &ring->format, bytes, batch + 1, copying, err);
    if (code != CODE_OK) {
        free(batch->view.copy);
        free(batch);
        return code;
    }
    ring_retain(ring);
    *out = &batch->view.batch;
    return CODE_OK;
}

uint64_t ring_dropped_at_end(const struct ring *ring) {
    return ring->dropped_at_end;
}

int ring_take(struct ring *ring, unsigned slot, struct position position, latentd_batch **batch,
              uint64_t *copies, struct error *err) {
    bool receives = ring_plan(ring)->columns[0]->absent, lend = !receives && may_lend(ring);
    TRY(ring_read(ring, slot, position, lend ? SLOT_LEND : SLOT_COPY_ALL, batch, err));
    *copies += !lend && !receives;
    if (lend) {
        ((struct batch *)*batch)->slot = slot;
        ring_hold(ring, slot);
    } else {
        ring_give_back(ring, slot);
    }
    return CODE_OK;
}

void batch_on_release(latentd_batch *view, void (*function)(void *context), void *context) {
    ((struct batch *)view)->on_release = function;
    ((struct batch *)view)->context = context;
}

void latentd_batch_retain(latentd_batch *view) {
    ((struct batch *)view)->references++;
}

void latentd_batch_release(latentd_batch *view) {
    struct batch *batch = (struct batch *)view;
    if (!batch || --batch->references)
        return;
    if (batch->slot != NO_SLOT)
        ring_give_back(batch->ring, batch->slot);
    if (batch->on_release)
        batch->on_release(batch->context);
    ring_release(batch->ring);
    free(batch->view.copy);
    free(batch);
}
