/* A plan of buckets or packs, with the schedules of the epochs in use. It takes time and memory in
 * proportion to the samples, so all streams that would make the same one share it. */
#pragma once

#include "daemon/base/budget.h"
#include "daemon/plan/buckets.h"
#include "daemon/plan/packs.h"
#include "proto/error.h"
#include "proto/hash.h"

struct lineup;

/* All that a plan depends on. Zero it with memset() first, because it is hashed. */
struct lineup_settings {
    bool packs;
    struct bucketing bucketing;       /* Without its arrays. */
    struct packing packing;           /* Likewise. */
    uint32_t samples_per_step, ranks; /* For packing_derive(), unless the first is 0. */
    struct hash numbers;
};

/* Charges what a plan of this many samples takes. */
int lineup_charge(struct budget *budget, uint64_t samples, struct receipt *receipt,
                  struct error *err);

/* `numbers` has each sample's bucket or length. Takes it and the receipt over, even on failure. */
int lineup_acquire(const struct lineup_settings *settings, uint32_t *numbers,
                   struct receipt receipt, struct lineup **out, struct error *err);
void lineup_release(struct lineup *lineup);

struct hash lineup_recipe(const struct lineup *lineup);
const struct sequence *lineup_sequence(const struct lineup *lineup);
/* NULL for the other kind. */
const struct bucketing *lineup_bucketing(const struct lineup *lineup);
const struct packing *lineup_packing(const struct lineup *lineup);

/* Leaves the schedule in `*schedule`, if there is one, and puts that of `epoch` there. */
int lineup_enter(struct lineup *lineup, uint64_t epoch, const struct schedule **schedule,
                 struct error *err);
void lineup_leave(struct lineup *lineup, const struct schedule **schedule);
