/* Whole samples of remote data: the blocks that they are cut into, and the reads that a rank makes
 * of them. plan/lanes.h has the order. */
#include "daemon/dataset/versions.h"
#include "daemon/snapshot/storage_order.h"
#include "daemon/stream/samples/samples.h"

#include <stdlib.h>

#define FEWEST_BLOCKS_IN_WINDOW 8
#define SHARE_UNIT 1024 /* For a field's share of the bytes. */
/* A block's start, the scratch of planning, and its reads in this epoch and the next. */
#define BYTES_PER_BLOCK (sizeof(uint32_t) + 5 * sizeof(struct read))

int samples_sort_as_stored(struct samples *samples, const struct subset *subset,
                           struct error *err) {
    uint32_t *order;
    TRY(storage_order_samples(samples->snapshot, &order, err));
    if (samples->snapshot->origin.range_count)
        for (uint32_t i = 0; i < samples->count; i++)
            samples->ids[i] = order[samples->ids[i]];
    else
        for (uint32_t i = 0, next = 0; next < samples->count; i++)
            if (subset_has(subset, order[i]))
                samples->ids[next++] = order[i];
    free(order);
    return CODE_OK;
}

/* Blocks count every field, so that the order does not depend on which are served. Each field of a
 * block is a request, so a block has a request's worth of bytes for each, as far as its widest
 * field stays within the longest request. */
struct block_size {
    uint64_t bytes;
    uint32_t in_window;
};

static struct block_size choose_block_size(const struct snapshot *snapshot, uint64_t window_bytes) {
    uint64_t fields = 0, total = 0, widest = 0, request = snapshot->origin.blocks->read_bytes;
    for (size_t i = 0; i < snapshot->schema->field_count; i++) {
        uint64_t bytes = version_field_bytes(snapshot->version, i);
        fields += bytes > 0;
        total += bytes;
        widest = max_u64(widest, bytes);
    }
    uint64_t share = widest / divide_up(max_u64(total, 1), SHARE_UNIT);
    share = min_u64(max_u64(share, 1), SHARE_UNIT);
    uint64_t wide = min_u64(request * fields * share / SHARE_UNIT, LONGEST_EXTENT / 16 * 15);
    wide = max_u64(min_u64(wide, window_bytes / FEWEST_BLOCKS_IN_WINDOW), 1);
    /* Fields of nearly one size must not halve the lanes by a block too few. */
    uint64_t blocks = window_bytes / wide;
    blocks = min_u64(blocks, INT32_MAX) + min_u64(blocks, LANES_MOST) / 16;
    return (struct block_size){wide * SHARE_UNIT / share, (uint32_t)max_u64(blocks, 1)};
}

static uint64_t sample_bytes(const struct samples *samples, uint32_t eligible) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < samples->snapshot->schema->field_count; i++)
        bytes += samples_stored_size(samples, i, samples_id(samples, eligible));
    return bytes;
}

/* Gives the number of blocks. `starts` may be NULL. */
static uint32_t cut(const struct samples *samples, uint64_t wanted, uint32_t *starts) {
    uint32_t count = 0;
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < samples->count; i++) {
        uint64_t size = sample_bytes(samples, i);
        if (i == 0 || size >= wanted || (bytes + size / 2 >= wanted && bytes * 5 >= wanted * 4)) {
            if (starts)
                starts[count] = i;
            count++;
            bytes = 0;
        }
        bytes += size;
    }
    if (starts)
        starts[count] = samples->count;
    return count;
}

int samples_cut_blocks(struct samples *samples, uint64_t window_bytes, struct budget *budget,
                       struct error *err) {
    struct block_size size = choose_block_size(samples->snapshot, window_bytes);
    uint32_t count = cut(samples, size.bytes, NULL);
    /* Samples that are nearly a request each gain nothing by blocks, and keep a uniform shuffle. */
    if (count > (uint64_t)samples->count * 7 / 8)
        return CODE_OK;
    struct fetching *fetching = &samples->fetching;
    TRY(budget_charge(budget, count * BYTES_PER_BLOCK, "the list of an epoch's reads",
                      &fetching->receipt, err));
    if (!(fetching->starts = calloc((size_t)count + 1, sizeof *fetching->starts)))
        return FAIL_MEMORY(err);
    cut(samples, size.bytes, fetching->starts);
    fetching->blocks = (struct blocks){fetching->starts, count, size.in_window};
    return CODE_OK;
}

struct reading samples_reading(const struct samples *samples) {
    const struct packing *packing = cached_plan_packing(samples->cached_plan);
    const struct bucketing *bucketing = cached_plan_bucketing(samples->cached_plan);
    const struct blocks *blocks = &samples->fetching.blocks;
    struct reading reading = {.blocks = blocks,
                              .steps = samples->source.steps / samples->per_rank,
                              .slots = packing ? packing->packs_per_step : bucketing->batch,
                              .packs = packing != NULL,
                              .lanes =
                                  packing ? packing_lanes(packing) : bucketing_lanes(bucketing),
                              .rank = samples->data_rank,
                              .ranks = samples->data_size,
                              .bucketing = bucketing};
    /* `max_steps` ends an epoch early, and does not make its steps take more samples. */
    uint64_t steps = packing ? divide_up(packing->steps * samples->count, packing->served)
                             : bucketing_steps(bucketing);
    reading.reach = min_u64(lanes_window_steps(blocks, reading.lanes, steps), reading.steps);
    /* In key order, neighbours go to different ranks. Each reads its own share of a step if that
     * is worth a request, and otherwise all share whole blocks. */
    if (!cached_plan_sequence(samples->cached_plan)->shuffle && reading.ranks > 1 &&
        steps * reading.ranks <= (uint64_t)blocks->count * REQUESTS_IN_BLOCK) {
        reading.lanes = reading.ranks;
        reading.reach = 0;
    }
    return reading;
}

int samples_plan_reads(struct samples *samples, uint64_t epoch, struct error *err) {
    struct fetching *fetching = &samples->fetching;
    const struct schedule *schedules[] = {samples->schedule, samples->next_schedule};
    for (size_t i = 0; i < COUNT_OF(schedules) && schedules[i] && fetching->reading.blocks; i++) {
        struct epoch_reads *each = &fetching->epochs[(epoch + i) % 2];
        if (each->planned && each->epoch == epoch + i)
            continue;
        each->epoch = epoch + i;
        if (!(each->planned = reads_plan(&each->reads, &fetching->reading, schedules[i])))
            return FAIL_MEMORY(err);
    }
    return CODE_OK;
}

void fetching_destroy(struct fetching *fetching) {
    for (size_t i = 0; i < COUNT_OF(fetching->epochs); i++)
        reads_destroy(&fetching->epochs[i].reads);
    free(fetching->starts);
    budget_refund(&fetching->receipt);
}
