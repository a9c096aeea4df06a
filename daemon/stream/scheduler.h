/* The worker threads, which keep every stream's ring full. They take streams in turn and sleep when
 * no ring has room. proto/ring.h describes the ring. */
#pragma once

#include "daemon/base/shared_memory.h"
#include "daemon/stream/batch_source.h"

struct scheduler;
struct stream;

int scheduler_start(const struct node_resources *resources, struct scheduler **out,
                    struct error *err);
/* Every stream must have been closed. */
void scheduler_stop(struct scheduler *scheduler);
/* Some client has given a slot back. Never waits long, so the loop may call it. */
void scheduler_wake(struct scheduler *scheduler);
struct block_cache_report scheduler_report(struct scheduler *scheduler);

/* Takes over the source, even on failure. `bell` must stay open until the stream is closed. */
int stream_open(struct scheduler *scheduler, struct batch_source *source, struct budget *budget,
                int bell, struct stream **out, struct error *err);
void stream_close(struct stream *stream);
struct batch_source *stream_source(const struct stream *stream);
/* Call before the first seek. `tell` hears of each part of a batch that fails, on its thread. */
void stream_watch(struct stream *stream, void (*tell)(void *context, const struct error *failure),
                  void *context);

/* Drops unfinished batches and goes on from here. Gives the ticket of that first batch. */
int stream_seek(struct stream *stream, uint64_t epoch, uint64_t step, uint64_t *first_ticket,
                struct error *err);

struct stream_report {
    int ring_fd;
    unsigned slots;
    uint64_t slot_bytes, ring_bytes, steps;
    double bytes_per_second; /* Over the last few seconds. */
    unsigned bottleneck;     /* Likewise. */
    uint64_t read_bytes;
    bool fits_page_cache;
    /* As the client tells it. */
    uint64_t epoch, step, batches, waited_ns, path;
};

struct stream_report stream_report(struct stream *stream);
