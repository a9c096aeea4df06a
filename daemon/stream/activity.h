/* What a stream has spent its last few seconds on. It has no lock. */
#pragma once

#include "proto/ring.h"

#include <stdbool.h>

struct activity_totals {
    uint64_t time, batches, waited_ns;
    uint64_t disk_ns, threads_ns, producer_ns;
};

struct activity {
    enum bottleneck doing; /* The trainer's turn is when there is nothing to do. */
    struct activity_totals total, older, newer;
    uint64_t published_at;
};

void activity_init(struct activity *activity, uint64_t now);
/* Charges the time since the last call to what was being done, and goes on with `doing`. */
void activity_note(struct activity *activity, const struct ring_header *header,
                   enum bottleneck doing, uint64_t now);

double activity_batches_per_second(const struct activity *activity);
/* The trainer, unless it waits a tenth of its time; then what the daemon was mostly busy with. */
enum bottleneck activity_bottleneck(const struct activity *activity, bool client_sleeps,
                                    bool short_of_memory);
