#include "daemon/tasks/shuffle_quality.h"

#include "daemon/stream/request.h"

#include <stdlib.h>

#define MOST_BATCHES 64
#define MOST_ROWS ((uint64_t)65536)
#define ROWS_IN_A_QUICK_LOOK 8192
#define BADLY_MIXED 0.7
#define WELL_MIXED 0.8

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

static int measure(const struct rows *rows, const struct order *order, uint64_t rows_in_all,
                   struct shuffle_quality *mixing, struct error *err) {
    uint64_t slots = min_u64(order->settings.batch, order->settings.rows);
    uint64_t count = min_u64(slots, MOST_ROWS), steps = max_u64(order->full_steps, 1);
    uint64_t batches = min_u64(min_u64(steps, MOST_BATCHES), divide_up(rows_in_all, count));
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

int shuffle_quality_measure(const struct rows *rows, struct shuffle_quality *mixing,
                            struct error *err) {
    return measure(rows, &rows->order, 8 * MOST_ROWS, mixing, err);
}

static double quick_look(const struct rows *rows, struct order_settings settings) {
    struct order order;
    struct shuffle_quality mixing;
    order_init(&order, &settings);
    return measure(rows, &order, ROWS_IN_A_QUICK_LOOK, &mixing, NULL) == CODE_OK
               ? mixing.ours / mixing.uniform
               : 1;
}

/* Doubles the window, or halves the block, until the rows are well mixed. 0 if they never are. */
static uint64_t find_window(const struct rows *rows, uint64_t window_bytes) {
    struct order_settings settings = rows->order.settings;
    while (settings.window_rows < settings.rows) {
        settings.window_rows = (window_bytes *= 2) / rows->widest_bytes;
        settings.lanes = settings.lanes ? order_remote_lanes(window_bytes) : 0;
        if (settings.window_rows > settings.batch && quick_look(rows, settings) >= WELL_MIXED)
            return window_bytes;
    }
    return 0;
}

static uint64_t find_block(const struct rows *rows) {
    struct order_settings settings = rows->order.settings;
    for (uint64_t block = rows->block_bytes / 2;
         !rows->snapshot->origin.blocks->read_bytes && block >= MIN_BLOCK_BYTES; block /= 2) {
        settings.block_rows = rows_in_block(block, rows->widest_bytes);
        if (quick_look(rows, settings) >= WELL_MIXED)
            return block;
    }
    return 0;
}

void shuffle_quality_advise(struct rows *rows, uint64_t window_bytes) {
    const struct order_settings *settings = &rows->order.settings;
    double mixing = settings->window_rows < settings->rows ? quick_look(rows, *settings) : 1;
    if (mixing >= BADLY_MIXED)
        return;
    rows->source.plan.poor_mixing = mixing;
    rows->source.plan.better_window = find_window(rows, window_bytes);
    rows->source.plan.better_block = find_block(rows);
}
