/* The copies from a stream's ring to the device.
 *
 * An *upload* is a batch whose copy has been started on the side stream. Uploads queue in the order
 * of their tickets. Each keeps its slot until its copy is over, whether it has been handed over or
 * dropped meanwhile. Calls need the context. */
#pragma once

#include "client/lib/gpu/buffers.h"
#include "client/lib/stream/ring.h"

struct upload {
    CUevent copied;
    unsigned slot;
    latentd_batch *batch;         /* Until it is handed over or dropped. */
    struct device_buffer *buffer; /* NULL if the caller's allocator gave its memory. */
};

/* All zeros is closed. */
struct uploads {
    latentd_cuda_options options;
    const struct context *context;
    CUstream side;
    struct buffers *buffers;
    struct ring *ring;
    bool pinned;
    /* Upload n has place n % RING_MAX_SLOTS. Those from `freed` on hold slots, and those from
     * `handed` on are queued. */
    uint64_t begun, handed, freed;
    struct upload places[RING_MAX_SLOTS];
};

/* Close them even on failure. */
int uploads_open(struct uploads *uploads, const struct context *context,
                 const latentd_cuda_options *options, struct error *err);
void uploads_close(struct uploads *uploads);

/* Ends all uploads from the ring before, and page-locks this one. `why` says why that failed. */
void uploads_use_ring(struct uploads *uploads, struct ring *ring, struct error *why);

/* A failure leaves the slot as it was. */
int uploads_begin(struct uploads *uploads, unsigned slot, struct position position,
                  struct error *err);
void uploads_drop_queued(struct uploads *uploads);
/* Gives back the slots whose copies are over. */
int uploads_reclaim(struct uploads *uploads, struct error *err);

/* Makes `consumer` wait for the first in the queue, which stays there until uploads_pop(). */
int uploads_order(struct uploads *uploads, CUstream consumer, latentd_batch **batch,
                  struct error *err);
void uploads_pop(struct uploads *uploads);
