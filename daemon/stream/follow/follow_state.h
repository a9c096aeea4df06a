/* What open.c and windows.c share. */
#pragma once

#include "daemon/log/cursors.h"
#include "daemon/log/seek_points.h"
#include "daemon/stream/follow/follow.h"
#include "daemon/stream/follow/log_slice.h"

/* The samples that have been counted towards a window. */
struct tally {
    bool begun;
    struct seek_point point;
    struct commit_log_place end;
    uint64_t eligible; /* With those that the seek point skips. */
    bool ended;        /* No more will come. */
};

struct follow {
    struct batch_source source;
    struct follower follower;
    struct dataset *dataset;
    Wire__OpenStream *request;
    struct budget *budget;
    unsigned threads;
    bool confirmed;
    uint64_t most_rows; /* That it can ever serve. */

    struct log_slice model; /* It lays out the slots, and is never read. */
    uint64_t start;         /* The sample with which step 0's window begins. */
    uint64_t row_bytes, window_steps, window_rows;
    struct hash identity, order;

    /* Only entering changes these. */
    struct tally tally;
    struct log_slice window;
    uint64_t first_step, first_sample;

    /* For the retention's calls. */
    _Atomic bool planned;
    _Atomic uint64_t commits, commits_seen; /* It is waiting if they are equal, at... */
    _Atomic uint64_t awaited_step;          /* ...this step, unless that is UINT64_MAX. */
};

int follow_enter(struct batch_source *source, uint64_t epoch, uint64_t step, struct error *err);
int follow_make_batch(struct batch_source *source, const struct assignment *assignment,
                      struct error *err);
struct slice follow_slice(const struct batch_source *source, uint64_t step);
