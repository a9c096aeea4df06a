/* The reading of one crate: ranges of samples, laid end to end in its frame. */
#pragma once

#include "daemon/segment/block_reader.h"
#include "daemon/snapshot/snapshot.h"

#define LOADING_ANY_SKEW (CHUNK_PAGE - 1)

struct loading {
    struct disk disk;
    struct buffer errands;
    uint8_t *frame;
    uint64_t room;
    uint8_t *bytes; /* Where in the frame they start, once there are any. */
    uint64_t size;
};

/* For `size` bytes that start `skew` bytes into a page on disk. A long read lands in the frame at
 * that same skew, so that it needs no copy. */
uint64_t loading_room(uint64_t size, uint64_t skew);

void loading_begin(struct loading *loading, uint8_t *frame, uint64_t room);
void loading_destroy(struct loading *loading);
int loading_add(struct loading *loading, const struct column *column, uint64_t sample,
                uint64_t offset, uint64_t size, struct error *err);
/* Names the sample in the error if one is damaged. */
int loading_finish(struct loading *loading, const struct snapshot *snapshot, struct error *err);
