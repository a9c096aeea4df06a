/* What depends on how often an epoch serves a sample: its servings, and which of its variants each
 * one gets. That draw depends on the seed, the epoch, the key and the serving, so it is the same on
 * any mesh and in any view. */
#include "daemon/base/shared_memory.h"
#include "daemon/plan/permutation.h"
#include "daemon/stream/samples/samples.h"

#include <stdlib.h>
#include <string.h>

#define DRAW_LABEL 0x6472617773 /* Keeps the draws apart from the shuffle. */

int samples_prepare_draws(struct samples *samples, uint64_t seed, struct budget *budget,
                          struct error *err) {
    struct draws *draws = &samples->draws;
    bool any = false;
    for (size_t i = 0; i < samples->picks.count; i++)
        any |= samples->fields[i].collation.is_drawn;
    uint64_t size = samples->count * sizeof(uint32_t);
    uint64_t seen_size = samples->snapshot->samples * sizeof(uint32_t);
    bool repeats = samples->snapshot->origin.range_count > 0;
    if (!any && !repeats)
        return CODE_OK;
    draws->seed = seed_derive(seed, DRAW_LABEL);
    TRY(budget_charge(budget, repeats * (size + seen_size) + any * (2 * size),
                      repeats ? "the mixture's list of samples" : "the draws of a join",
                      &draws->receipt, err));
    if (repeats && (!(draws->servings = malloc(size)) || !(draws->seen = malloc(seen_size))))
        return FAIL_MEMORY(err);
    for (size_t i = 0; any && i < COUNT_OF(draws->variants); i++)
        if (!(draws->variants[i] = calloc(1, size)))
            return FAIL_MEMORY(err);
    return CODE_OK;
}

static uint32_t draw(const struct snapshot *snapshot, uint64_t sample, uint64_t key,
                     uint32_t serving) {
    struct variants variants = snapshot_variants(snapshot, sample);
    if (variants.count == 1)
        return (uint32_t)variants.first;
    struct key name = SNAPSHOT_KEY(snapshot, sample);
    uint64_t left = seed_below(seed_derive(hash_seeded(name.bytes, name.size, key), serving),
                               variants_sum(variants));
    uint64_t index = 0;
    for (; left >= variants.odds[index]; index++)
        left -= variants.odds[index];
    return (uint32_t)(variants.first + index);
}

static void draw_epoch(struct samples *samples, const struct schedule *schedule, uint64_t epoch) {
    const struct packing *packing = cached_plan_packing(samples->cached_plan);
    struct draws *draws = &samples->draws;
    uint64_t groups = samples->source.steps / samples->per_rank;
    uint64_t key = seed_derive(draws->seed, epoch);
    uint32_t *variants = draws->variants[epoch % 2];
    groups *= packing ? packing->packs_per_step : 1;
    if (draws->seen)
        memset(draws->seen, 0, samples->snapshot->samples * sizeof *draws->seen);
    for (uint32_t i = 0; i < schedule->starts[groups]; i++) {
        uint32_t number = schedule->samples[i], serving = 0;
        uint64_t sample = samples_id(samples, number);
        if (draws->seen)
            serving = draws->servings[number] = draws->seen[sample]++;
        if (variants)
            variants[number] = draw(samples->snapshot, sample, key, serving);
    }
}

/* This epoch comes last, so that the servings are its own. */
void samples_draw(struct samples *samples, uint64_t epoch) {
    if (samples->draws.variants[0] && samples->next_schedule)
        draw_epoch(samples, samples->next_schedule, epoch + 1);
    if (samples->draws.variants[0] || samples->draws.seen)
        draw_epoch(samples, samples->schedule, epoch);
}

void draws_destroy(struct draws *draws) {
    budget_refund(&draws->receipt);
    free(draws->servings);
    free(draws->seen);
    free(draws->variants[0]);
    free(draws->variants[1]);
}

int samples_check_drawn(const struct samples *samples, const struct collation *collation,
                        struct error *err) {
    const struct snapshot *snapshot = samples->snapshot;
    const struct field *field = &snapshot->schema->fields[collation->field];
    const char *cure = collation->any_length ? "give its partners one shape, but for the first axis"
                       : cached_plan_packing(samples->cached_plan) ? "leave it out of `stack`"
                                                                   : "name it in `pad`";
    for (uint32_t i = 0; collation->is_drawn && i < samples->count; i++) {
        uint64_t sample = samples_id(samples, i);
        struct variants variants = snapshot_variants(snapshot, sample);
        size_t count;
        const uint64_t *usual = collation_fixed_dims(collation, &samples->shaping, sample, &count);
        for (uint64_t id = variants.first; count && id < variants.first + variants.count; id++)
            if (memcmp(usual, collation_fixed_dims(collation, &samples->shaping, id, &count),
                       count * sizeof *usual) != 0)
                return FAIL(
                    err, CODE_INVALID,
                    "field %s is drawn by odds, so it cannot set a bucket, and for sample %s it "
                    "may "
                    "be %s or %s; %s",
                    quote(field->name).text, snapshot_phrase(snapshot, sample).text,
                    phrase_shape(snapshot_shape(snapshot, collation->field, sample), field->rank)
                        .text,
                    phrase_shape(snapshot_shape(snapshot, collation->field, id), field->rank).text,
                    cure);
    }
    return CODE_OK;
}
