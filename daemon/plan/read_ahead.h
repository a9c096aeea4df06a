/* When a node reads each lane's next window: as early as its memory allows, in order of need. All
 * steps are counted on through later epochs. */
#pragma once

#include "daemon/plan/order.h"

/* A node reads ahead for this many of its lanes at a time. Lanes turn over one by one, so with all
 * of them that is an eighth of a window. A node with fewer has them turn over close together, and
 * needs a whole window of each. */
#define AHEAD_LANES 8
#define AHEAD_MOST_STEPS 64

struct ahead {
    uint64_t lanes;     /* A bit for each that the node reads. */
    uint64_t min_steps; /* That every lane may read ahead, however short the window. */
};

/* The steps' worth of rows that the lanes may hold between them. */
uint64_t ahead_room(const struct order *order, struct ahead ahead);

/* The first step, from `now` on, at which a lane may hold the window that starts at `start`. */
uint64_t ahead_due(const struct order *order, struct ahead ahead, unsigned lane, uint64_t start,
                   uint64_t now);
