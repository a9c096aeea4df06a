/* Evens out the packs of each step, which all ranks wait for. Packs of similar cost from a few
 * neighbouring steps are put into one step, and those steps are shuffled. A step that is still
 * uneven is dealt again, longest sample first, if that helps. No pack is added, and no
 * sample leaves its lane. */
#include "daemon/plan/packs.h"
#include "daemon/plan/permutation.h"
#include "proto/bounds.h"

#include <stdlib.h>
#include <string.h>

#define MOST_STEPS_SORTED 32
#define MOST_STEPS_SORTED_IN_LANES 256 /* A lane has fewer packs of each step to choose from. */
#define FEWEST_STRETCHES 4             /* With one, every epoch could have the same steps. */
#define HAND 32                        /* Packs that are dealt again together. */

struct tally {
    uint64_t count, longest, tokens, squares;
};

/* A sample with its length and the pack that it goes to, or a pack with its cost, start and size.
 * No two have one `index`, so no order is left to qsort(). */
struct ranked {
    uint64_t weight;
    uint32_t index;
    union {
        uint32_t pack, size;
    };
};

static struct tally with_sample(struct tally tally, uint64_t length) {
    return (struct tally){tally.count + 1, length > tally.longest ? length : tally.longest,
                          tally.tokens + length, tally.squares + length * length};
}

static uint64_t tally_tokens(const struct packing *packing, struct tally tally) {
    return packing->padded ? tally.count * tally.longest : tally.tokens;
}

static uint64_t tally_cost(const struct packing *packing, struct tally tally) {
    uint64_t tokens = tally_tokens(packing, tally);
    if (!packing->parity)
        return tokens;
    return tokens * packing->parity + (packing->padded ? tokens * tally.longest : tally.squares);
}

static uint64_t pack_cost(const struct packing *packing, const struct schedule *schedule,
                          uint64_t pack) {
    struct tally tally = {0};
    for (uint32_t i = schedule->starts[pack]; i < schedule->starts[pack + 1]; i++)
        tally = with_sample(tally, packing->lengths[schedule->samples[i]]);
    return tally_cost(packing, tally);
}

double packing_evenness(const struct packing *packing, const struct schedule *schedule) {
    double all = 0, dearest = 0;
    for (uint64_t step = 0, pack = 0; step < packing->steps; step++) {
        uint64_t worst = 0;
        for (uint32_t i = 0; i < packing->packs_per_step; i++) {
            uint64_t cost = pack_cost(packing, schedule, pack++);
            all += (double)cost;
            worst = max_u64(cost, worst);
        }
        dearest += (double)worst * packing->packs_per_step;
    }
    return all / dearest;
}

static int heaviest_first(const void *a, const void *b) {
    const struct ranked *x = a, *y = b;
    if (x->weight != y->weight)
        return x->weight < y->weight ? 1 : -1;
    return (x->index > y->index) - (x->index < y->index);
}

/* Gives each sample the cheapest pack that has room. False if one would cost `worst` or more. */
static bool assign(const struct packing *packing, struct ranked *samples, uint32_t count,
                   struct tally *tallies, uint32_t packs, uint64_t worst) {
    for (uint32_t i = 0; i < count; i++) {
        uint32_t best = packs;
        uint64_t least = UINT64_MAX;
        for (uint32_t pack = 0; pack < packs; pack++) {
            struct tally grown = with_sample(tallies[pack], samples[i].weight);
            uint64_t cost = tally_cost(packing, tallies[pack]);
            if (cost < least && grown.count <= packing->max_samples &&
                tally_tokens(packing, grown) <= packing->budget &&
                tally_cost(packing, grown) < worst) {
                best = pack;
                least = cost;
            }
        }
        if (best == packs)
            return false;
        tallies[best] = with_sample(tallies[best], samples[i].weight);
        samples[i].pack = best;
    }
    return true;
}

static bool deal_again(const struct packing *packing, uint64_t key, uint32_t *samples,
                       uint32_t *starts, uint32_t packs, uint64_t worst) {
    uint32_t count = starts[packs] - starts[0], order[HAND], next[HAND];
    struct ranked *ranked = malloc(count * sizeof *ranked);
    if (!ranked)
        return false;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t sample = samples[starts[0] + i];
        ranked[i] = (struct ranked){packing->lengths[sample], sample, {0}};
    }
    qsort(ranked, count, sizeof *ranked, heaviest_first);
    struct tally tallies[HAND] = {{0}};
    if (assign(packing, ranked, count, tallies, packs, worst)) {
        for (uint32_t i = 0; i < packs; i++)
            order[i] = i;
        shuffle_numbers(order, packs, key);
        for (uint32_t i = 0; i < packs; i++) {
            next[order[i]] = starts[i];
            starts[i + 1] = starts[i] + (uint32_t)tallies[order[i]].count;
        }
        for (uint32_t i = 0; i < count; i++)
            samples[next[ranked[i].pack]++] = ranked[i].index;
    }
    free(ranked);
    return true;
}

struct stretch {
    const struct packing *packing;
    struct schedule *schedule;
    uint64_t key, first_pack;
    uint32_t steps;
    uint32_t lane_width;  /* In packs of a step. */
    struct ranked *packs; /* Lane by lane. */
    uint32_t *order;      /* Of `packs`, as they will stand. */
};

static void choose_order(const struct stretch *stretch) {
    const struct schedule *schedule = stretch->schedule;
    uint32_t per_step = stretch->packing->packs_per_step, steps[MOST_STEPS_SORTED_IN_LANES];
    uint32_t width = stretch->lane_width, in_lane = stretch->steps * width;
    for (uint32_t i = 0; i < stretch->steps * per_step; i++) {
        uint32_t start = schedule->starts[stretch->first_pack + i], slot = i % per_step;
        uint32_t size = schedule_group_size(schedule, stretch->first_pack + i);
        stretch->packs[slot / width * in_lane + i / per_step * width + slot % width] =
            (struct ranked){
                pack_cost(stretch->packing, schedule, stretch->first_pack + i), start, {size}};
    }
    for (uint32_t first = 0; first < stretch->steps * per_step; first += in_lane)
        qsort(stretch->packs + first, in_lane, sizeof(struct ranked), heaviest_first);
    for (uint32_t i = 0; i < stretch->steps; i++)
        steps[i] = i;
    shuffle_numbers(steps, stretch->steps, seed_derive(stretch->key, 0));
    for (uint32_t i = 0; i < stretch->steps; i++) {
        uint32_t *order = stretch->order + (size_t)i * per_step;
        for (uint32_t pack = 0; pack < per_step; pack++)
            order[pack] = pack / width * in_lane + steps[i] * width + pack % width;
        for (uint64_t first = 0; first < per_step; first += width)
            shuffle_numbers(order + first, width, seed_derive(stretch->key, (first << 32) + i + 1));
    }
}

static bool move_packs(const struct stretch *stretch) {
    uint32_t *starts = stretch->schedule->starts + stretch->first_pack;
    uint32_t *samples = stretch->schedule->samples, first = starts[0];
    uint32_t packs = stretch->steps * stretch->packing->packs_per_step;
    size_t size = (starts[packs] - first) * sizeof *samples;
    uint32_t *before = malloc(size);
    if (!before)
        return false;
    memcpy(before, samples + first, size);
    for (uint32_t i = 0; i < packs; i++) {
        const struct ranked *pack = &stretch->packs[stretch->order[i]];
        memcpy(samples + starts[i], before + (pack->index - first), pack->size * sizeof *samples);
        starts[i + 1] = starts[i] + pack->size;
    }
    free(before);
    return true;
}

static bool even_out(const struct stretch *stretch, uint32_t first, uint32_t packs) {
    uint32_t *starts = stretch->schedule->starts + stretch->first_pack + first;
    uint32_t *samples = stretch->schedule->samples;
    uint64_t worst = 0, best = UINT64_MAX, key = seed_derive(~stretch->key, first);
    for (uint32_t i = 0; i < packs; i++) {
        uint64_t cost = stretch->packs[stretch->order[first + i]].weight;
        worst = max_u64(cost, worst);
        best = min_u64(cost, best);
    }
    bool uneven = worst - best > worst / 128;
    if (uneven && !deal_again(stretch->packing, key, samples, starts, packs, worst))
        return false;
    /* Both of these leave a pack's samples in order of length. */
    for (uint32_t i = 0; (uneven || stretch->packing->padded) && i < packs; i++)
        shuffle_numbers(samples + starts[i], starts[i + 1] - starts[i], seed_derive(key, i + HAND));
    return true;
}

static bool balance_stretch(const struct stretch *stretch) {
    uint32_t packs = stretch->steps * stretch->packing->packs_per_step, width = stretch->lane_width;
    choose_order(stretch);
    bool good = move_packs(stretch);
    for (uint32_t first = 0; first < packs; first += width)
        for (uint32_t done = 0; good && done < width; done += HAND)
            good = even_out(stretch, first + done, width - done < HAND ? width - done : HAND);
    return good;
}

bool packing_balance(const struct packing *packing, uint64_t key, struct schedule *schedule) {
    uint64_t per_step = packing->packs_per_step, steps = packing_full_steps(packing);
    uint32_t lanes = packing_lanes(packing);
    uint64_t most = MOST_STEPS_SORTED;
    if (packing->blocks.count)
        most = min_u64(divide_up(lanes_window_steps(&packing->blocks, lanes, steps), 2),
                       MOST_STEPS_SORTED_IN_LANES);
    uint64_t width = min_u64(divide_up(steps, FEWEST_STRETCHES), most);
    struct stretch stretch = {.packing = packing,
                              .lane_width = packing->packs_per_step / lanes,
                              .schedule = schedule,
                              .packs = calloc(width * per_step + 1, sizeof(struct ranked)),
                              .order = calloc(width * per_step + 1, sizeof(uint32_t))};
    bool good = stretch.packs && stretch.order;
    for (uint64_t step = 0; good && step < steps; step += width) {
        stretch.key = seed_derive(key, step);
        stretch.first_pack = step * per_step;
        stretch.steps = (uint32_t)min_u64(steps - step, width);
        good = balance_stretch(&stretch);
    }
    free(stretch.packs);
    free(stretch.order);
    return good;
}
