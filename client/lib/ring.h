/* The client's side of a stream's ring, and the batches that it lends. Each lent batch holds a
 * reference, so the mapping outlives the stream, the connection and the daemon. */
#pragma once

#include "client/lib/link.h"
#include "client/lib/public.h"
#include "proto/ring.h"

struct ring;

/* Takes over the reply, even on failure, and the descriptors that came with it. */
int ring_open(struct link *link, Wire__Reply *reply, struct ring **out, struct error *err);
/* The stream is done with it. */
void ring_close(struct ring *ring);

const Wire__Stream *ring_plan(const struct ring *ring);
/* NULL in a forked child. */
struct ring_header *ring_header(const struct ring *ring);

/* Waits for a ticket, and adds the time to `*waited`. CODE_UNAVAILABLE means that the daemon is
 * gone, and CODE_TIMEOUT comes without a message. */
int ring_await(struct ring *ring, uint64_t ticket, int timeout_ms,
               const struct interrupt *interrupt, unsigned *slot, uint64_t *waited,
               struct error *err);
/* True if that ticket is a batch that can be lent now. */
bool ring_can_lend(const struct ring *ring, uint64_t ticket);
/* Makes a batch of a slot, or reports the slot's error. Counts it in `info`. */
int ring_take(struct ring *ring, unsigned slot, latentd_batch **batch, latentd_stream_info *info,
              struct error *err);
/* Gives back the slots with older tickets, which a seek has made useless. */
void ring_skip_to(struct ring *ring, uint64_t ticket);
