/* The size of packs: their budget and number from the samples that a step should have, and the most
 * samples that one can hold. */
#include "daemon/plan/packs.h"

#include <assert.h>

#define PADDING_ROUNDS 3

__extension__ typedef unsigned __int128 wide;

struct window_need {
    uint64_t tokens, longest, samples_per_step, cap;
};

/* Before the cap, but never below the longest sample. Padding is measured by packing. */
static bool budget_for(struct packing *packing, const struct window_need *demand,
                       uint64_t *budget) {
    wide packs_in_epoch = (wide)packing->sequence.count * packing->packs_per_step;
    assert(packs_in_epoch > 0);
    *budget = (uint64_t)((wide)demand->tokens * demand->samples_per_step / packs_in_epoch);
    for (int round = 0;; round++) {
        uint64_t packs;
        *budget = *budget > demand->longest ? *budget : demand->longest;
        if (!packing->padded || round == PADDING_ROUNDS || *budget > demand->cap)
            return true;
        packing->budget = (uint32_t)*budget;
        if (!packing_count_packs(packing, &packs))
            return false;
        if ((wide)packs * demand->samples_per_step <= packs_in_epoch)
            return true;
        *budget = (uint64_t)((wide)*budget * packs * demand->samples_per_step / packs_in_epoch);
    }
}

bool packing_derive(struct packing *packing, uint32_t samples_per_step, uint32_t ranks) {
    uint32_t count = packing->sequence.count;
    struct window_need demand = {.samples_per_step =
                                     samples_per_step < count ? samples_per_step : count,
                                 .cap = packing->budget};
    for (uint32_t i = 0; i < count; i++) {
        demand.tokens += packing->lengths[i];
        demand.longest =
            packing->lengths[i] > demand.longest ? packing->lengths[i] : demand.longest;
    }
    uint64_t most =
        demand.samples_per_step < PACK_MAX_PER_STEP ? demand.samples_per_step : PACK_MAX_PER_STEP;
    most = packing->packs_per_step ? packing->packs_per_step : most / ranks * ranks;
    if (!packing->packs_per_step)
        packing->packs_per_step = ranks;
    uint64_t budget;
    for (;;) {
        if (!budget_for(packing, &demand, &budget))
            return false;
        if (budget <= demand.cap || packing->packs_per_step >= most)
            break;
        /* No fewer packs than this could bring the budget within the cap. */
        wide packs =
            ((wide)budget * packing->packs_per_step / (demand.cap + 1) / ranks + 1) * ranks;
        packing->packs_per_step = (uint32_t)(packs < most ? packs : most);
    }
    packing->budget = (uint32_t)(budget < demand.cap ? budget : demand.cap);
    packing->min_steps = count / demand.samples_per_step;
    return true;
}

/* Counts lengths by their first six bits, and takes the shortest at the least that they could be.
 */
uint32_t packing_most_samples(const struct packing *packing) {
    uint32_t counts[27][64] = {{0}};
    for (uint32_t i = 0; i < packing->sequence.count; i++) {
        uint32_t shift = 26 - (uint32_t)__builtin_clz(packing->lengths[i] | 32);
        counts[shift][packing->lengths[i] >> shift]++;
    }
    uint64_t most = 0, room = packing->budget;
    for (uint32_t shift = 0; shift < 27; shift++) {
        for (uint64_t top = 1; top < 64; top++) {
            uint64_t fit = room / (top << shift);
            fit = fit < counts[shift][top] ? fit : counts[shift][top];
            most += fit;
            room -= fit * (top << shift);
        }
    }
    return most < packing->max_samples ? (uint32_t)most : packing->max_samples;
}
