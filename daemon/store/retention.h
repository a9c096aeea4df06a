/* Keeps a dataset within its size limit. Such a dataset only gains samples, commits at each flush,
 * and has only its newest version. When a write needs room, the oldest segment goes with all
 * commits that have bytes in it, unless a cursor holds them. Nothing goes sooner than it must. */
#pragma once

#include "proto/bounds.h"
#include "proto/buffer.h"
#include "proto/error.h"

#include <pthread.h>
#include <stdatomic.h>

#define LEAST_SIZE_LIMIT (32 * MIB)
/* Shares of the limit. They leave room for one more write beside a window and its ragged ends. */
#define LIMIT_PER_WINDOW 2
#define LIMIT_PER_WRITE 8
#define LIMIT_PER_SEGMENT 32

struct dataset;
struct schema;

struct retention {
    _Atomic uint64_t size_limit; /* 0 for none. Changed under the write lock. */
    _Atomic uint64_t dropped_samples;
    _Atomic uint64_t unflushed; /* Bytes that writers have been promised room for. */

    pthread_mutex_t
        lock; /* Inside the write lock. It guards the rest, and is held while dropping. */
    struct follower *followers;
    struct cursor *cursors;
    bool was_followed; /* Until then, producers wait rather than drop what nobody has seen. */
    unsigned pins;
    struct buffer writing; /* Segments with bytes that the index does not name yet. */
    uint64_t credit;       /* Room that is known without looking at the disk. */
};

/* Only an empty dataset can be given a limit, but it may be changed. */
int retention_set_limit(struct dataset *dataset, uint64_t limit, struct error *err);
uint64_t retention_segment_bytes(uint64_t limit);

/* Promises room for a put, and adds it to `*promised`. Gives CODE_BUSY, without a message, if the
 * writer must wait. `settled` says that it has flushed all that it can. Needs the write lock. */
int retention_admit(struct dataset *dataset, const struct schema *schema, uint64_t bytes,
                    size_t samples, bool settled, uint64_t *promised, struct error *err);
/* The promised bytes are on disk, or never will be. */
void retention_settle(struct dataset *dataset, uint64_t promised);

/* An owner's segments stay from the first call until the second names a later one, or NULL. */
bool retention_begin_segment(struct dataset *dataset, const void *owner, uint32_t segment);
void retention_end_segments(struct dataset *dataset, const void *owner, const uint32_t *current);

/* Nothing is dropped between these. Producers wait meanwhile, so keep it short. */
void retention_pin(struct dataset *dataset);
void retention_unpin(struct dataset *dataset);

/* Fails if it has a size limit or followers, which a rewritten index would lose. */
int retention_check_rewrite(struct dataset *dataset, struct error *err);
/* Fails if samples may yet be dropped. `what` completes "... it cannot have ...". */
int retention_check_still(struct dataset *dataset, const char *what, struct error *err);
