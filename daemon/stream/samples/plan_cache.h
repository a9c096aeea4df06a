/* A plan of buckets or packs, with the schedules of the epochs in use. It takes time and memory in
 * proportion to the samples, so all streams that would make the same one share it. */
#pragma once

#include "daemon/base/budget.h"
#include "daemon/plan/buckets.h"
#include "daemon/plan/packs.h"
#include "proto/error.h"
#include "proto/hash.h"

struct cached_plan;

/* All that a plan depends on. Zero it with memset() first, because it is hashed. */
struct plan_settings {
    bool packs;
    struct bucketing bucketing;       /* Without its arrays. */
    struct packing packing;           /* Likewise. */
    uint32_t samples_per_step, ranks; /* For packing_derive(), unless the first is 0. */
    struct hash numbers;
    size_t batches_at; /* Where among those each bucket's batch is, or 0 if all have one. */
};

/* Charges what a plan of this many samples takes. */
int cached_plan_charge(struct budget *budget, uint64_t samples, struct receipt *receipt,
                       struct error *err);

/* `numbers` has each sample's bucket or length, then the starts of any blocks, and then any
 * batches. Takes it and the receipt over, even on failure. */
int cached_plan_acquire(const struct plan_settings *settings, uint32_t *numbers,
                        struct receipt receipt, struct cached_plan **out, struct error *err);
void cached_plan_release(struct cached_plan *cached_plan);

struct hash cached_plan_recipe(const struct cached_plan *cached_plan);
const struct sequence *cached_plan_sequence(const struct cached_plan *cached_plan);
/* NULL for the other kind. */
const struct bucketing *cached_plan_bucketing(const struct cached_plan *cached_plan);
const struct packing *cached_plan_packing(const struct cached_plan *cached_plan);

/* Leaves the schedule in `*schedule`, if there is one, and puts that of `epoch` there. */
int cached_plan_enter(struct cached_plan *cached_plan, uint64_t epoch,
                      const struct schedule **schedule, struct error *err);
void cached_plan_leave(struct cached_plan *cached_plan, const struct schedule **schedule);
