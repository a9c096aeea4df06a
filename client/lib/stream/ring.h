/* The client's side of a stream's ring, and the batches that it lends. Each lent batch holds a
 * reference, so the mapping outlives the stream, the connection and the daemon. */
#pragma once

#include "client/lib/core/connection.h"
#include "client/lib/stream/slot.h"
#include "proto/ring.h"

struct ring;

/* Takes over the reply, even on failure, and the descriptors that came with it. */
int ring_open(struct connection *conn, Wire__Reply *reply, struct ring **out, struct error *err);
/* The stream is done with it. */
void ring_close(struct ring *ring);

struct ring *ring_retain(struct ring *ring);
void ring_release(struct ring *ring);

const Wire__Stream *ring_plan(const struct ring *ring);
/* NULL in a forked child. */
struct ring_header *ring_header(const struct ring *ring);
/* The memory of all slots. `size` may be NULL. */
void *ring_slots(const struct ring *ring, size_t *size);
/* Enough for all tensors of any batch, each aligned. */
uint64_t ring_batch_bytes(const struct ring *ring);

bool ring_find(const struct ring *ring, uint64_t ticket, unsigned *slot);
/* Waits for a ticket, and adds the time to `*waited`. CODE_UNAVAILABLE means that the daemon is
 * gone, and CODE_TIMEOUT comes without a message. */
int ring_await(struct ring *ring, uint64_t ticket, uint64_t deadline,
               const struct interrupt *interrupt, unsigned *slot, uint64_t *waited,
               struct error *err);
/* True if that ticket is a batch that can be lent now. */
bool ring_can_lend(const struct ring *ring, uint64_t ticket);

/* The batch that is due. */
struct position {
    uint64_t epoch, step, batches_per_step;
};

/* Makes a batch of a slot, or reports the slot's error. The slot stays as it is. */
int ring_read(struct ring *ring, unsigned slot, struct position position, enum slot_copying copying,
              latentd_batch **batch, struct error *err);
/* The rows that a follower left out, once that has given CODE_END. */
uint64_t ring_dropped_at_end(const struct ring *ring);
/* The same as ring_read(), and lends the slot to the batch, or copies it and gives it back. Counts
 * the copies. */
int ring_take(struct ring *ring, unsigned slot, struct position position, latentd_batch **batch,
              uint64_t *copies, struct error *err);
void ring_hold(struct ring *ring, unsigned slot);
void ring_give_back(struct ring *ring, unsigned slot);
/* Gives back the slots with older tickets, which a seek has made useless. */
void ring_skip_to(struct ring *ring, uint64_t ticket);

/* Has `function` called when the batch's last reference goes, on whichever thread. */
void batch_on_release(latentd_batch *batch, void (*function)(void *context), void *context);
