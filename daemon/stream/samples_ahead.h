/* Holds the crates of the coming batches of samples or packs. A crate is one field of a block of
 * small samples, or one stored piece of a larger sample's field. */
#pragma once

#include "daemon/stream/reading.h"
#include "daemon/stream/source.h"

struct samples;
struct booking;

struct lookahead {
    pthread_mutex_t lock; /* Between the parts. */
    uint64_t steps;       /* How far it looks. */
    uint32_t block;       /* Samples in a block; 1 if they have none. */
    uint64_t epoch;
    uint64_t part_steps[SOURCE_MAX_PARTS]; /* The next that each part fills. */
    /* In step order. Those before `current` are filled, and kept until the others reach far enough
     * to hold every crate that is needed again. */
    struct booking *oldest, *current, *newest;
};

void samples_set_terms(struct samples *samples, 
                       uint64_t window_bytes);
/* Call while no part runs, with the step that they will start at. */
void samples_look_from(struct samples *samples, uint64_t epoch, uint64_t step);

/* Gives the step's crates once they are ready, as supply_await() does. */
int samples_book(struct samples *samples, unsigned part, uint64_t step, const struct booking **out,
                 struct error *err);
/* The part has filled its step, from crates or not. */
void samples_pass(struct samples *samples, unsigned part, uint64_t step);

/* Points a reading at the crates of the `index`-th served field of a batch's `member`. */
void booking_point(const struct booking *booking, const struct samples *samples, uint32_t member,
                   size_t index, struct reading *reading);
