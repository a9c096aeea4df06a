/* The reading of one cached block: ranges of samples, laid end to end in its frame. */
#pragma once

#include "daemon/segment/block_reader.h"
#include "daemon/snapshot/snapshot.h"

#define BLOCK_LOAD_ANY_SKEW (CHUNK_PAGE - 1)

struct block_load {
    struct block_reader reader;
    struct buffer requests;
    uint8_t *frame;
    uint64_t room;
    uint8_t *bytes; /* Where in the frame they start, once there are any. */
    uint64_t size;
    bool only_lists; /* block_load_finish() leaves the requests to the caller. */
};

/* For `size` bytes that start `skew` bytes into a page on disk. A long read lands in the frame at
 * that same skew, so that it needs no copy. */
uint64_t block_load_room(uint64_t size, uint64_t skew);

void block_load_begin(struct block_load *load, uint8_t *frame, uint64_t room);
void block_load_destroy(struct block_load *load);
int block_load_add(struct block_load *load, const struct column *column, uint64_t sample,
                   uint64_t offset, uint64_t size, struct error *err);
/* Names the sample in the error if one is damaged. */
int block_load_finish(struct block_load *load, const struct snapshot *snapshot, struct error *err);
