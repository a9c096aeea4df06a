#include "daemon/plan/order.h"

#include "proto/bounds.h"

enum { LABEL_BLOCKS, LABEL_ROTATION, LABEL_TAIL, LABEL_FIRST_LANE };

static uint64_t at_least_one(uint64_t value) {
    return value ? value : 1;
}

unsigned order_remote_lanes(uint64_t window_bytes) {
    unsigned lanes = ORDER_MAX_LANES;
    while (lanes < REMOTE_MAX_LANES && window_bytes / REMOTE_LANE_BYTES >= (uint64_t)2 * lanes)
        lanes *= 2;
    return lanes;
}

void order_init(struct order *order, const struct order_settings *settings) {
    *order = (struct order){.settings = *settings};
    order->full_steps = settings->rows / settings->batch;
    if (settings->max_steps)
        order->full_steps = min_u64(order->full_steps, settings->max_steps);
    order->tail = settings->rows - order->full_steps * settings->batch;
    order->steps = order->full_steps + (order->tail && !settings->drop_last);
    order->lanes =
        (unsigned)min_u64(settings->lanes ? settings->lanes : ORDER_MAX_LANES, settings->batch);
    uint64_t fit = min_u64(settings->window_rows / settings->batch, order->full_steps);
    order->window_steps = settings->shuffle ? at_least_one(fit) : 1;
}

struct slice order_slice(const struct order *order, uint64_t step, uint32_t rank, uint32_t size) {
    uint64_t share = order->settings.batch / size, first = rank * share;
    uint64_t real = step < order->full_steps ? order->settings.batch : order->tail;
    uint64_t valid = real > first ? min_u64(real - first, share) : 0;
    return (struct slice){first, size == 1 ? valid : share, valid, real};
}

uint64_t order_lane_start(const struct order *order, unsigned lane) {
    return lane * order->settings.batch / order->lanes;
}

unsigned order_lane_of(const struct order *order, uint64_t slot) {
    return (unsigned)(((slot + 1) * order->lanes - 1) / order->settings.batch);
}

uint64_t order_window_blocks(const struct order *order, unsigned lane) {
    uint64_t slots = order_lane_start(order, lane + 1) - order_lane_start(order, lane);
    uint64_t rows = order->window_steps * slots;
    if (!order->settings.drop_last && order->tail > rows)
        rows = order->tail;
    /* Parts of a block at both ends, and the short block. */
    return rows / order->settings.block_rows + 3;
}

/* The short block stays behind the permuted whole ones, and the sequence is then rotated by a keyed
 * number of rows. So every row is equally likely at every place, the dropped tail included, even
 * in a dataset of one block. */
void epoch_init(struct epoch *epoch, const struct order *order, uint64_t number) {
    const struct order_settings *settings = &order->settings;
    uint64_t key = seed_derive(settings->seed, number);
    *epoch = (struct epoch){.order = order, .number = number, .key = key};
    if (!settings->shuffle)
        return;
    epoch->rotation = seed_below(seed_derive(key, LABEL_ROTATION), settings->rows);
    permutation_init(&epoch->blocks, settings->rows / settings->block_rows,
                     seed_derive(key, LABEL_BLOCKS));
}

/* Lane l's first window is cut to (l + 1) / lanes of the rest, so lanes turn over one by one. */
static struct steps find_steps(const struct order *order, unsigned lane, uint64_t step) {
    uint64_t length = order->window_steps, lead = length;
    if (length < order->full_steps)
        lead = at_least_one(length * (lane + 1) / order->lanes);
    uint64_t first = step < lead ? 0 : step - (step - lead) % length;
    return (struct steps){first, min_u64(step < lead ? lead : first + length, order->full_steps)};
}

struct steps order_window_steps(const struct order *order, unsigned lane, uint64_t step) {
    uint64_t start = step - step % order->steps;
    if (step - start >= order->full_steps)
        return (struct steps){step, step + 1};
    struct steps steps = find_steps(order, lane, step - start);
    return (struct steps){start + steps.first, start + steps.end};
}

void epoch_window(const struct epoch *epoch, unsigned lane, uint64_t step, struct window *window) {
    const struct order *order = epoch->order;
    const struct order_settings *settings = &order->settings;
    uint64_t start, key;
    if (step >= order->full_steps) {
        *window = (struct window){
            .first_step = step, .steps = 1, .slots = settings->batch, .rows = order->tail};
        start = order->full_steps * settings->batch;
        key = seed_derive(epoch->key, LABEL_TAIL);
    } else {
        struct steps steps = find_steps(order, lane, step);
        window->first_step = steps.first;
        window->steps = steps.end - steps.first;
        window->first_slot = order_lane_start(order, lane);
        window->slots = order_lane_start(order, lane + 1) - window->first_slot;
        window->rows = window->steps * window->slots;
        start = settings->shuffle
                    ? order->full_steps * window->first_slot + window->first_step * window->slots
                    : step * settings->batch + window->first_slot;
        key = seed_derive(seed_derive(epoch->key, LABEL_FIRST_LANE + lane), window->first_step);
    }
    start = (start + epoch->rotation) % settings->rows;
    window->first_block = start / settings->block_rows;
    window->skip = start % settings->block_rows;
    window->gap_at = settings->rows - start;
    window->gap = settings->block_rows - 1 - (settings->rows - 1) % settings->block_rows;
    if (settings->shuffle)
        permutation_init(&window->shuffle, window->rows, key);
}

void window_places(const struct epoch *epoch, const struct window *window, uint64_t step,
                   uint64_t slot, size_t count, struct place *places) {
    const struct order_settings *settings = &epoch->order->settings;
    uint64_t indices[WINDOW_MAX_PLACES];
    uint64_t first = (step - window->first_step) * window->slots + slot - window->first_slot;
    if (settings->shuffle && first + count <= window->rows) {
        permutation_range(&window->shuffle, first, count, indices);
    } else {
        /* Only the tail has more slots than rows. It fills them by repeating itself. */
        for (size_t i = 0; i < count; i++) {
            uint64_t index = (first + i) % window->rows;
            indices[i] = settings->shuffle ? permutation_at(&window->shuffle, index) : index;
        }
    }
    for (size_t i = 0; i < count; i++) {
        uint64_t at = indices[i] + window->skip + (indices[i] >= window->gap_at ? window->gap : 0);
        places[i] = (struct place){at / settings->block_rows, at % settings->block_rows};
    }
}

/* Counted from the start of its first block. */
static uint64_t window_end(const struct window *window) {
    return window->skip + window->rows + (window->rows > window->gap_at ? window->gap : 0);
}

uint64_t window_blocks(const struct epoch *epoch, const struct window *window) {
    return divide_up(window_end(window), epoch->order->settings.block_rows);
}

struct block_span window_block(const struct epoch *epoch, const struct window *window,
                               uint64_t block) {
    const struct order_settings *settings = &epoch->order->settings;
    uint64_t size = settings->block_rows, blocks = divide_up(settings->rows, size);
    uint64_t number = (window->first_block + block) % blocks;
    if (settings->shuffle && number < settings->rows / size)
        number = permutation_at(&epoch->blocks, number);
    uint64_t end = window_end(window);
    return (struct block_span){
        .row = number * size,
        .begin = block == 0 ? window->skip : 0,
        .end = min_u64(min_u64(size, settings->rows - number * size), end - block * size),
    };
}
