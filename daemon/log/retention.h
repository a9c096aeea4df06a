/* Keeps a dataset within its size limit. Such a dataset only gains samples, commits at each flush,
 * and has only its newest version. When a write needs room, the oldest segment goes with all
 * commits that have bytes in it, unless a cursor holds them. Nothing goes sooner than it must. */
#pragma once

#include "daemon/dataset/dataset.h"

#define LEAST_SIZE_LIMIT (32 * MIB)
/* Shares of the limit. They leave room for one more write beside a window and its ragged ends. */
#define LIMIT_PER_WINDOW 2
#define LIMIT_PER_WRITE 8
#define LIMIT_PER_SEGMENT 32

/* Only an empty dataset can be given a limit, but it may be changed. */
int retention_set_limit(struct dataset *dataset, uint64_t limit, struct error *err);
uint64_t retention_segment_bytes(uint64_t limit);

/* Promises room for a put, and adds it to `*promised`. Gives CODE_NO_ROOM if the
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

/* Fails if samples may yet be dropped. `what` completes "... it cannot have ...". */
int retention_check_still(struct dataset *dataset, const char *what, struct error *err);
