/* The memory of all streams' windows, and the threads that read the disk into it.
 *
 * Data is cut into *cached blocks*: a block of one field, or a piece of a large sample. A cached
 * block is read and verified once, however many streams hold it, and no fill thread ever waits for
 * one. cache_client.h is a stream's side of this. docs/architecture.md has the model. */
#pragma once

#include "daemon/base/budget.h"
#include "proto/error.h"

struct block_cache;

/* What streams may use. */
struct node_resources {
    struct budget *budget;
    uint64_t page_cache;  /* Up to this much data is served from the page cache instead. */
    unsigned threads;     /* That fill batches. Up to half as many read through io_uring. */
    uint64_t descriptors; /* For keeping segments open. */
};

/* `wake` is called, from any thread, when a part that was waiting can go on. */
int block_cache_start(const struct node_resources *resources, void (*wake)(void *context),
                      void *context, struct block_cache **out, struct error *err);
/* Every cache client must have been closed. */
void block_cache_stop(struct block_cache *cache);

struct block_cache_report {
    uint64_t reserved_bytes; /* Promised to windows. */
    uint64_t window_bytes;   /* In cached blocks, or on their way. */
    uint64_t page_cache_bytes, page_cache_limit;
    uint64_t read_bytes, uring_bytes; /* The second are among the first. */
    bool has_uring;
};

struct block_cache_report block_cache_report(struct block_cache *cache);
