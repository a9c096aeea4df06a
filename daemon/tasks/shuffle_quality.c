#include "daemon/tasks/shuffle_quality.h"

#include <stdlib.h>

#define MOST_BATCHES 64
#define MOST_ROWS ((uint64_t)65536)

static int compare_rows(const void *a, const void *b) {
    uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

static uint64_t count_samples(const struct eligible *eligible, uint64_t *rows, uint64_t count) {
    qsort(rows, count, sizeof *rows, compare_rows);
    uint64_t samples = 0;
    for (uint64_t i = 0, last = UINT64_MAX; i < count; i++) {
        uint64_t sample = eligible->stride
                              ? rows[i] / eligible->stride
                              : run_holding(eligible->runs, eligible->run_count, rows[i])->sample;
        samples += sample != last;
        last = sample;
    }
    return samples;
}

/* Takes slots evenly from all lanes. */
static void list_rows(const struct epoch *epoch, uint64_t step, uint64_t slots, uint64_t count,
                      uint64_t *rows) {
    struct window window = {0};
    for (uint64_t i = 0; i < count; i++) {
        uint64_t slot = i * slots / count;
        struct place place;
        if (slot >= window.first_slot + window.slots)
            epoch_window(epoch, order_lane_of(epoch->order, slot), step, &window);
        window_places(epoch, &window, step, slot, 1, &place);
        rows[i] = window_block(epoch, &window, place.block).row + place.offset;
    }
}

int shuffle_quality_measure(const struct rows *rows, struct shuffle_quality *mixing,
                            struct error *err) {
    const struct order *order = &rows->order;
    uint64_t slots = min_u64(order->settings.batch, order->settings.rows);
    uint64_t count = min_u64(slots, MOST_ROWS), steps = max_u64(order->full_steps, 1);
    uint64_t batches = min_u64(min_u64(steps, MOST_BATCHES), 8 * MOST_ROWS / count);
    uint64_t *list = malloc(count * sizeof *list);
    if (!list)
        return FAIL_MEMORY(err);
    struct epoch epoch;
    struct permutation uniform;
    epoch_init(&epoch, order, 0);
    permutation_init(&uniform, order->settings.rows, epoch.key);
    uint64_t ours = 0, theirs = 0;
    for (uint64_t i = 0; i < batches; i++) {
        /* Evenly spaced steps could all fall at one place in their windows. */
        uint64_t step = (i * steps + seed_below(seed_derive(epoch.key, i), steps)) / batches;
        list_rows(&epoch, step, slots, count, list);
        ours += count_samples(&rows->eligible, list, count);
        permutation_range(&uniform, i * count, count, list);
        theirs += count_samples(&rows->eligible, list, count);
    }
    free(list);
    *mixing =
        (struct shuffle_quality){(double)ours / (double)batches, (double)theirs / (double)batches};
    return CODE_OK;
}
