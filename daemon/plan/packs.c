/* A pack starts with the oldest sample of the sequence, so none waits long and lengths stay mixed.
 * It goes on in sequence, and closes its last gap with the samples ahead that fit it best.
 *
 * The number of packs that this needs varies a little with the order, and trainers want one number
 * of steps. So trial runs fix that number. An epoch that has room to spare thins out its last
 * packs; one that does not fit draws another order, and in the end takes the trial's.
 *
 * With lanes, the packer makes all of one lane's packs and then the next one's. It sees the
 * sequence a window at a time, and towards a lane's end in ever smaller parts, so that two lanes
 * share one block and not a whole window. */
#include "daemon/plan/packs.h"

#include "daemon/plan/permutation.h"
#include "daemon/plan/pool.h"
#include "proto/bounds.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#define LEAST_SPAN 4096
#define MOST_SPAN ((uint32_t)1 << 22)
#define PACKS_IN_SPAN 128
#define TRIALS 3
#define LEAST_PACKS_IN_VIEW 2

struct packer {
    const struct packing *packing;
    struct pool *pool;
    uint32_t *samples;
    uint32_t taken;
    uint32_t reserve; /* A gap that best fits are likely to close. */
    uint32_t lanes;   /* 0 for none. */
    bool out_of_memory;
};

/* One attempt at an epoch. */
struct run {
    uint64_t key;
    uint32_t offered, wanted; /* Samples of the sequence that it may take, and that it should. */
    uint64_t limit;           /* Of packs; 0 for none. */
    bool exact;               /* Keeps a sample for each pack up to the limit. */
    bool paced;
    uint32_t *starts; /* May be NULL. */
    uint64_t lane_packs;

    uint64_t packs, last_load;
    uint64_t packed, shown, last_shown; /* Tokens in packs, given to the pool, and given last. */
};

static uint64_t total_tokens(const struct packing *packing) {
    uint64_t tokens = 0;
    for (uint32_t i = 0; i < packing->sequence.count; i++)
        tokens += packing->lengths[i];
    return tokens;
}

/* Free its pool even on failure. */
static bool packer_init(struct packer *packer, const struct packing *packing, uint32_t *samples) {
    uint64_t count = packing->sequence.count, mean = packing->tokens / count;
    uint64_t wanted = min_u64(PACKS_IN_SPAN * (packing->budget / mean), MOST_SPAN);
    uint32_t span = 1;
    while (span < count && (span < LEAST_SPAN || span < wanted))
        span *= 2;
    *packer = (struct packer){packing, pool_new(span), .reserve = (uint32_t)mean};
    packer->lanes = packing->blocks.count ? packing_lanes(packing) : 0;
    packer->samples = samples;
    return packer->pool && samples;
}

struct pack {
    uint64_t load, count, longest;
};

static uint32_t next_in_order(const struct packer *packer, const struct pack *pack,
                              uint64_t quota) {
    uint32_t place = pool_oldest(packer->pool);
    uint64_t length = pool_length(packer->pool, place);
    uint64_t longest = length > pack->longest ? length : pack->longest;
    if (packer->packing->padded && longest * (pack->count + 1) > packer->packing->budget)
        return POOL_NONE;
    return pack->load + length <= quota ? place : POOL_NONE;
}

static uint32_t next_to_concatenate(const struct packer *packer, uint64_t gap) {
    uint32_t place = pool_oldest(packer->pool);
    if ((uint64_t)pool_length(packer->pool, place) + packer->reserve <= gap)
        return place;
    return pool_longest_within(packer->pool, (uint32_t)gap);
}

/* The longest that costs the pack none of its places, or else the one that costs it fewest. */
static uint32_t next_to_pad(const struct packer *packer, const struct pack *pack) {
    assert(pack->longest > 0);
    uint32_t budget = packer->packing->budget, places = budget / (uint32_t)pack->longest;
    if (pack->count == places)
        return POOL_NONE;
    uint32_t place = pool_longest_within(packer->pool, budget / places);
    if (place == POOL_NONE)
        place = pool_shortest(packer->pool);
    return pool_length(packer->pool, place) * (pack->count + 1) <= budget ? place : POOL_NONE;
}

/* Returns its tokens. */
static uint64_t fill_pack(struct packer *packer, uint64_t most, uint64_t quota) {
    struct pack pack = {0};
    for (uint32_t place = pool_oldest(packer->pool); place != POOL_NONE;) {
        uint64_t length = pool_length(packer->pool, place);
        packer->samples[packer->taken++] = pool_take(packer->pool, place);
        pack.load += length;
        pack.longest = length > pack.longest ? length : pack.longest;
        if (++pack.count == most || pack.load >= quota)
            break;
        if (!packer->packing->sequence.shuffle)
            place = next_in_order(packer, &pack, quota);
        else if (packer->packing->padded)
            place = next_to_pad(packer, &pack);
        else
            place = next_to_concatenate(packer, quota - pack.load);
    }
    return pack.load;
}

/* Shuffles more of the sequence and gives it to the pool, until that has a choice for the next
 * pack. It stops short of the tokens that the lane is likely to have room for. */
static void show_more(struct packer *packer, struct run *run) {
    const struct packing *packing = packer->packing;
    uint64_t budget = packing->budget, room = UINT64_MAX;
    assert(run->lane_packs > 0);
    if (run->packs / run->lane_packs + 1 < packer->lanes) {
        uint64_t left = run->lane_packs - run->packs % run->lane_packs;
        room = max_u64(left * (run->packs ? run->packed / run->packs : budget / 2) / 8 * 7, budget);
    }
    uint64_t choice = min_u64(run->last_shown / 2, PACKS_IN_SPAN * budget);
    choice = max_u64(min_u64(max_u64(choice, LEAST_PACKS_IN_VIEW * budget), room / 4), budget);
    while (packer->pool->count < run->offered && run->shown - run->packed < choice) {
        uint32_t first = packer->pool->count, end = first, *samples = packer->samples;
        uint64_t before = run->shown;
        do
            run->shown += packing->lengths[samples[end++] & ~WINDOW_START];
        while (end < run->offered && !(samples[end] & WINDOW_START) &&
               run->shown - run->packed < room);
        run->last_shown = run->shown - before;
        lanes_shuffle_windows(samples + first, end - first, seed_derive(~run->key, first));
        pool_extend(packer->pool, end);
    }
}

/* True if it took all that it should. */
static bool attempt(struct packer *packer, struct run *run) {
    const struct packing *packing = packer->packing;
    uint64_t tokens_left = packing->tokens;
    if (!packer->lanes)
        sequence_write(&packing->sequence, run->key, packer->samples);
    else if (!lanes_write_sequence(&packing->blocks, packer->lanes, NULL, run->key,
                                   packer->samples))
        packer->out_of_memory = true;
    if (packer->out_of_memory)
        return false;
    for (uint32_t i = run->offered; i < packing->sequence.count; i++)
        tokens_left -= packing->lengths[packer->samples[i] & ~WINDOW_START];
    pool_start(packer->pool, packer->samples, packer->lanes ? 0 : run->offered, packing->lengths);
    run->packed = run->shown = run->last_shown = 0;
    packer->taken = 0;
    for (run->packs = 0; packer->taken < run->wanted && (!run->limit || run->packs < run->limit);) {
        uint64_t packs_left = run->limit - run->packs, most = run->wanted - packer->taken;
        uint64_t quota = packing->budget;
        if (run->exact)
            most = most > packs_left ? most - (packs_left - 1) : 1;
        /* Even shares begin once they leave an eighth of room for bad luck. */
        if (run->paced && divide_up(tokens_left, packs_left) <= (uint64_t)packing->usual * 7 / 8)
            quota = divide_up(tokens_left, packs_left);
        if (packer->lanes)
            show_more(packer, run);
        run->last_load = fill_pack(packer, min_u64(most, packing->max_samples), quota);
        tokens_left -= run->last_load;
        run->packed += run->last_load;
        run->packs++;
        if (run->starts)
            run->starts[run->packs] = packer->taken;
    }
    return packer->taken == run->wanted;
}

static uint64_t lane_share(const struct packer *packer, uint64_t packs) {
    return packer->lanes ? max_u64(packs / packer->lanes, 1) : 0;
}

static struct run trial(struct packer *packer, uint64_t number, uint64_t limit) {
    const struct sequence *sequence = &packer->packing->sequence;
    uint64_t likely = limit ? limit : packer->packing->tokens / packer->packing->budget;
    struct run run = {.key = seed_derive(~sequence->seed, number),
                      .offered = sequence->count,
                      .wanted = sequence->count,
                      .limit = limit,
                      .lane_packs = lane_share(packer, likely)};
    attempt(packer, &run);
    return run;
}

/* The middle one of three, so that most epochs fit. One is enough if its last step has room for
 * all that the packs before have wasted, once more. */
static uint64_t choose_trial(struct packer *packer, struct run *chosen) {
    const struct packing *packing = packer->packing;
    uint64_t per_step = packing->packs_per_step;
    struct run runs[TRIALS] = {trial(packer, 0, 0)};
    uint64_t wasted = (runs[0].packs - 1) * packing->budget - (packing->tokens - runs[0].last_load);
    uint64_t spare = divide_up(runs[0].packs, per_step) * per_step - runs[0].packs;
    uint64_t number = 0;
    if (packing->sequence.shuffle && spare <= wasted / packing->budget) {
        runs[1] = trial(packer, 1, 0);
        if (divide_up(runs[0].packs, per_step) != divide_up(runs[1].packs, per_step)) {
            runs[2] = trial(packer, 2, 0);
            uint64_t low = runs[1].packs < runs[0].packs, high = !low;
            number = runs[2].packs < runs[low].packs    ? low
                     : runs[2].packs > runs[high].packs ? high
                                                        : 2;
        }
    }
    *chosen = runs[number];
    return number;
}

static void settle(struct packing *packing, struct packer *packer) {
    uint64_t count = packing->sequence.count, per_step = packing->packs_per_step;
    struct run run;
    uint64_t number = choose_trial(packer, &run), needed = divide_up(run.packs, per_step);
    packing->proven = run.key;
    packing->proven_lane_packs = run.lane_packs;
    packing->usual = run.packs > 1 ? (uint32_t)((packing->tokens - run.last_load) / (run.packs - 1))
                                   : packing->budget;
    packing->steps = min_u64(packing->min_steps, count / per_step);
    if (packing->steps < needed)
        packing->steps = needed;
    packing->served = (uint32_t)count;
    /* Too few samples to go round the last step means that each pack holds just one. */
    if (packing->drop_last && packing->steps * per_step > count)
        packing->served = (uint32_t)(--packing->steps * per_step);
    if (!packing->max_steps || packing->max_steps >= packing->steps)
        return;
    packing->steps = packing->max_steps;
    packing->proven_lane_packs = trial(packer, number, packing->steps * per_step).lane_packs;
    packing->served = packer->taken;
}

static bool open_scratch_packer(struct packer *packer, struct packing *packing) {
    packing->tokens = total_tokens(packing);
    return packer_init(packer, packing, malloc(packing->sequence.count * sizeof(uint32_t)));
}

static void close_scratch_packer(struct packer *packer) {
    free(packer->pool);
    free(packer->samples);
}

bool packing_settle(struct packing *packing) {
    struct packer packer;
    bool ready = open_scratch_packer(&packer, packing);
    if (ready)
        settle(packing, &packer);
    close_scratch_packer(&packer);
    return ready && !packer.out_of_memory;
}

bool packing_count_packs(const struct packing *packing, uint64_t *packs) {
    struct packing copy = *packing;
    struct packer packer;
    bool ready = open_scratch_packer(&packer, &copy);
    if (ready)
        *packs = trial(&packer, 0, 0).packs;
    close_scratch_packer(&packer);
    return ready && !packer.out_of_memory;
}

static void deal(struct packer *packer, uint64_t key, uint32_t *starts) {
    const struct packing *packing = packer->packing;
    uint64_t attempts = min_u64(4 + ((uint64_t)1 << 22) / packing->sequence.count, 64);
    struct run run = {.offered = packing->served,
                      .wanted = packing->served,
                      .limit = packing->steps * packing->packs_per_step,
                      .exact = true};
    run.starts = starts;
    run.lane_packs = lane_share(packer, packing_full_steps(packing) * packing->packs_per_step);
    bool done = false;
    for (uint64_t i = 0; !done && i < (packing->sequence.shuffle ? attempts : 1); i++) {
        run.key = seed_derive(key, i + 1);
        run.paced = i <= attempts / 2;
        done = attempt(packer, &run);
    }
    if (!done) {
        /* This makes the trial's packs, until only one sample is left for each pack. */
        run.key = packing->proven;
        run.offered = packing->sequence.count;
        run.lane_packs = packing->proven_lane_packs;
        run.paced = false;
        attempt(packer, &run);
    }
    for (uint64_t pack = run.packs; pack < run.limit; pack++)
        starts[pack + 1] = starts[pack];
}

/* Moves the packs from their lanes' stretches into steps. */
static bool interleave_lanes(const struct packing *packing, uint32_t lanes,
                             struct schedule *schedule) {
    uint32_t slots = packing->packs_per_step;
    uint64_t steps = packing_full_steps(packing), packs = steps * slots;
    struct schedule moved = {0};
    bool ready = schedule_init(&moved, packing->sequence.count, packs);
    for (uint64_t pack = 0; ready && pack < packs; pack++) {
        uint64_t from = lanes_unit(lanes, slots, steps, pack / slots, (uint32_t)(pack % slots));
        uint32_t size = schedule_group_size(schedule, from);
        memcpy(moved.samples + moved.starts[pack], schedule->samples + schedule->starts[from],
               size * sizeof(uint32_t));
        moved.starts[pack + 1] = moved.starts[pack] + size;
    }
    if (ready) {
        memcpy(schedule->samples, moved.samples, moved.starts[packs] * sizeof(uint32_t));
        memcpy(schedule->starts, moved.starts, packs * sizeof(uint32_t));
    }
    schedule_destroy(&moved);
    return ready;
}

bool packing_schedule(const struct packing *packing, uint64_t epoch, struct schedule *out) {
    uint64_t key = seed_derive(packing->sequence.seed, epoch);
    struct packer packer = {0};
    bool ready =
        schedule_init(out, packing->sequence.count, packing->steps * packing->packs_per_step) &&
        packer_init(&packer, packing, out->samples);
    if (ready)
        deal(&packer, key, out->starts);
    free(packer.pool);
    return ready && !packer.out_of_memory &&
           (packer.lanes < 2 || interleave_lanes(packing, packer.lanes, out)) &&
           (!packing->sequence.shuffle || packing_balance(packing, seed_derive(key, 0), out));
}
