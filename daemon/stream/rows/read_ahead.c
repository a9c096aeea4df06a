/* Holds the cached blocks of each lane's window, and of its next ones when plan/read_ahead.h says
 * so. A cached block is one field of a block. A row whose block has found no room gets a cached
 * block of its own for one step. */
#include "daemon/dataset/versions.h"
#include "daemon/stream/rows/rows.h"

#include <stdlib.h>

#define REQUESTS_AT_ONCE 256
#define USUAL_FLOOR (64 * MIB)

static uint64_t block_room(const struct row_field *field, uint64_t rows) {
    return block_load_room(max_u64(rows * field->in_bytes, 1), BLOCK_LOAD_ANY_SKEW);
}

/* The block cache tells 64 lanes apart. Beyond that, this many neighbours count as one, and the
 * numbers wrap around, which is harmless since a node's ranks are neighbours too. */
static unsigned lanes_in_group(const struct rows *rows) {
    return (unsigned)divide_up(rows->order.lanes, max_u64(rows->data_size, ORDER_MAX_LANES));
}

static uint64_t lane_mask(const struct rows *rows) {
    uint64_t mask = 0;
    for (unsigned i = 0; i < rows->lane_count; i++)
        mask |= (uint64_t)1 << rows->lanes[i].number / lanes_in_group(rows) % 64;
    return mask;
}

struct window_need rows_window_need(const struct rows *rows, const struct order *order,
                                    size_t index) {
    const struct row_field *field = &rows->fields[index];
    struct order_settings settings = order->settings;
    /* Clipped blocks take little more than their rows. */
    uint64_t size = divide_up(settings.block_rows, rows->clips ? 16 : 1);
    uint64_t cost = cached_block_cost(block_room(field, size));
    uint64_t slots = divide_up(settings.batch, order->lanes), rest = settings.rows % size;
    return (struct window_need){
        .field = field->field,
        .lane_bytes =
            (divide_up(order->window_steps * slots, size) + 1) * cost * lanes_in_group(rows),
        .floor_bytes = divide_up(rows->min_steps_ahead * slots, size) * cost,
        .most_bytes = UINT64_MAX,
        .all_bytes =
            settings.rows / size * cost + (rest ? cached_block_cost(block_room(field, rest)) : 0),
        .stored_bytes = field->stored_bytes,
    };
}

static struct window_need need_of(const void *context, size_t index, uint64_t window_bytes) {
    const struct rows *rows = context;
    struct order_settings settings = rows->order.settings;
    struct order order;
    settings.window_rows = min_u64(window_bytes / rows->widest_bytes, INT64_MAX);
    order_init(&order, &settings);
    return rows_window_need(rows, &order, index);
}

int rows_load(const struct rows *rows, size_t index, uint64_t first, uint64_t end,
              struct block_load *load, struct error *err) {
    const struct row_field *field = &rows->fields[index];
    const struct run *run = run_holding(rows->eligible.runs, rows->eligible.run_count, first);
    for (; first < end; first = (++run)->start)
        TRY(block_load_add(load, &rows->snapshot->columns[field->field], run->sample,
                           (run->row + first - run->start) * field->in_bytes,
                           (min_u64(end, run[1].start) - first) * field->in_bytes, err));
    return block_load_finish(load, rows->snapshot, err);
}

static int load(const void *context, size_t index, const struct cached_block *block,
                struct block_load *load, struct error *err) {
    const struct rows *rows = context;
    const struct order_settings *settings = &rows->order.settings;
    uint64_t first = block->number - rows->first_block;
    uint64_t end =
        min_u64(first + (block->piece ? block->piece : settings->block_rows), settings->rows);
    return rows_load(rows, index, rows->first_row + first, rows->first_row + end, load, err);
}

static void drop_first(struct rows *rows, struct lane *lane) {
    struct held_window *held = lane->held;
    cache_client_release(rows->source.cache_client, held->blocks, held->held);
    lane->held = held->next;
    free(held);
}

static void drop_loose(struct rows *rows, struct lane *lane) {
    if (lane->loose)
        cache_client_release(rows->source.cache_client, lane->loose, lane->loose_count);
    free(lane->loose);
    lane->loose = NULL;
}

void rows_drop_blocks(struct rows *rows, struct lane *lane) {
    while (lane->held)
        drop_first(rows, lane);
    drop_loose(rows, lane);
}

static void forget(void *context) {
    struct rows *rows = context;
    for (unsigned i = 0; i < rows->lane_count; i++)
        rows_drop_blocks(rows, &rows->lanes[i]);
}

void rows_set_window_spec(struct rows *rows, uint64_t window_bytes, const struct budget *budget) {
    const Record__Version *version = rows->snapshot->version;
    const struct order_settings *settings = &rows->order.settings;
    uint64_t row_bytes = 1;
    for (size_t i = 0; i < rows->field_count; i++) {
        struct row_field *field = &rows->fields[i];
        field->stored_bytes = version_field_bytes(version, field->field);
        row_bytes += field->in_bytes;
    }
    rows->min_steps_ahead =
        min_u64(min_u64(USUAL_FLOOR, budget_most(budget) / 16) / row_bytes / settings->batch,
                AHEAD_MOST_STEPS);
    struct {
        struct hash keys, ignore;
        uint64_t block_rows, rows, in_turns;
    } cut = {rows->keys_hash, rows->ignore_hash, settings->block_rows, settings->rows,
             rows->source.in_turns};
    const uint64_t order[] = {settings->batch,   rows->order.window_steps, settings->seed,
                              rows->order.steps, settings->shuffle,        rows->order.full_steps};
    rows->source.spec = (struct window_spec){
        .blocks = rows->snapshot->origin.blocks,
        .segments = version->next_segment,
        .partition = snapshot_recipe(rows->snapshot, "blocks", &cut, sizeof cut),
        .order = hash_bytes(order, sizeof order),
        .lanes = lane_mask(rows),
        .all_lanes = (unsigned)min_u64(rows->order.lanes, ORDER_MAX_LANES),
        .lanes_ahead = rows->order.lanes > ORDER_MAX_LANES ? ORDER_MAX_LANES : AHEAD_LANES,
        .steps = rows->order.steps,
        .reach = rows->order.window_steps + rows->min_steps_ahead,
        .window_bytes = window_bytes,
        .data_size = rows->data_size,
        .field_count = rows->field_count,
        .context = rows,
        .demand = need_of,
        .load = load,
        .forget = forget,
    };
}

static bool add_held_window(struct rows *rows, struct lane *lane, uint64_t epoch, uint64_t step) {
    struct held_window head = {0};
    if (lane->held && lane->last->epoch.number == epoch)
        head.epoch = lane->last->epoch;
    else
        epoch_init(&head.epoch, &rows->order, epoch);
    epoch_window(&head.epoch, lane->number, step, &head.window);
    head.count = window_blocks(&head.epoch, &head.window) * rows->field_count;
    struct held_window *held = malloc(sizeof head + head.count * sizeof(struct cached_block *));
    if (!held)
        return false;
    *held = head;
    *(lane->held ? &lane->last->next : &lane->held) = held;
    lane->last = held;
    lane->lead_lanes = 0;
    return true;
}

/* True once it has them all. */
static bool hold_blocks(struct rows *rows, struct held_window *held, enum need need) {
    const struct order_settings *settings = &rows->order.settings;
    struct block_request requests[REQUESTS_AT_ONCE];
    /* A stream that is short of memory would only be refused, so it tries just one. */
    size_t most = cache_client_is_short(rows->source.cache_client) ? 1 : REQUESTS_AT_ONCE;
    for (; held->held < held->count; most = REQUESTS_AT_ONCE) {
        size_t count = min_u64(held->count - held->held, most);
        for (size_t i = 0; i < count; i++) {
            uint64_t at = held->held + i, index = at % rows->field_count;
            struct block_span span =
                window_block(&held->epoch, &held->window, at / rows->field_count);
            uint64_t whole = min_u64(settings->block_rows, settings->rows - span.row);
            if (!rows->clips)
                span = (struct block_span){span.row, 0, whole};
            uint64_t length = span.end - span.begin;
            requests[i] = (struct block_request){(uint32_t)index,
                                                 length == whole ? WHOLE_BLOCK : (uint32_t)length,
                                                 rows->first_block + span.row + span.begin,
                                                 block_room(&rows->fields[index], length)};
        }
        size_t got = cache_client_hold(rows->source.cache_client, requests, count, need,
                                       held->blocks + held->held);
        held->held += got;
        if (got < count)
            return false;
    }
    return true;
}

static void read_ahead(struct rows *rows, struct lane *lane, uint64_t epoch, uint64_t step) {
    struct cache_client *client = rows->source.cache_client;
    struct ahead ahead = {cache_client_node_lanes(client), rows->min_steps_ahead};
    while (hold_blocks(rows, lane->last, NEED_LATER)) {
        const struct window *last = &lane->last->window;
        uint64_t steps = rows->order.steps;
        uint64_t start =
            (lane->last->epoch.number - epoch) * steps + last->first_step + last->steps;
        if (start >= steps && (rows->one_window || cache_client_fits_cache(client)))
            return;
        if (rows->order.lanes > ORDER_MAX_LANES)
            lane->lead = rows->order.window_steps;
        else if (lane->lead_lanes != ahead.lanes)
            lane->lead = start - ahead_due(&rows->order, ahead, lane->number, start, step);
        lane->lead_lanes = ahead.lanes;
        if (start - step > lane->lead ||
            !add_held_window(rows, lane, epoch + start / steps, start % steps))
            return;
    }
}

int rows_hold(struct rows *rows, struct lane *lane, uint64_t epoch, uint64_t step,
              struct error *err) {
    if (lane->loose_step != step || lane->loose_epoch != epoch)
        drop_loose(rows, lane);
    lane->loose_epoch = epoch;
    lane->loose_step = step;
    while (lane->held && (lane->held->epoch.number != epoch ||
                          step - lane->held->window.first_step >= lane->held->window.steps))
        drop_first(rows, lane);
    if (!lane->held && !add_held_window(rows, lane, epoch, step))
        return FAIL_MEMORY(err);
    struct held_window *held = lane->held;
    if (hold_blocks(rows, held, NEED_NOW))
        read_ahead(rows, lane, epoch, step);
    while (held->ready < held->held && held->blocks[held->ready]->state == BLOCK_READY)
        held->ready++;
    return CODE_OK;
}

/* Takes the row's block if another stream has it. */
static struct cached_block *hold_loose(struct rows *rows, struct lane *lane, struct place place,
                                       uint64_t slot, size_t index) {
    const struct held_window *held = lane->held;
    if (!lane->loose) {
        lane->loose_count = lane->slots * rows->field_count;
        if (!(lane->loose = calloc(lane->loose_count, sizeof(struct cached_block *))))
            return NULL;
    }
    struct cached_block **block =
        &lane->loose[(slot - lane->first_slot) * rows->field_count + index];
    if (*block)
        return *block;
    uint64_t row = rows->first_block + window_block(&held->epoch, &held->window, place.block).row;
    struct block_request whole = {(uint32_t)index, WHOLE_BLOCK, row, 0};
    struct block_request alone = {(uint32_t)index, ONE_ROW, row + place.offset,
                                  block_room(&rows->fields[index], 1)};
    if (!cache_client_hold(rows->source.cache_client, &whole, 1, NEED_AT_ANY_COST, block))
        cache_client_hold(rows->source.cache_client, &alone, 1, NEED_AT_ANY_COST, block);
    return *block;
}

int rows_await(struct rows *rows, struct lane *lane, unsigned part, uint64_t slot,
               const struct place *places, size_t count, struct error *err) {
    const struct held_window *held = lane->held;
    int code = CODE_OK;
    for (size_t index = 0; index < rows->field_count; index++) {
        struct cached_block *blocks[WINDOW_MAX_PLACES];
        for (size_t i = 0; i < count; i++) {
            uint64_t at = places[i].block * rows->field_count + index;
            blocks[i] = at < held->held ? held->blocks[at]
                                        : hold_loose(rows, lane, places[i], slot + i, index);
            if (!blocks[i])
                return FAIL_MEMORY(err);
        }
        TRY(note_wait(&code,
                      cache_client_await(rows->source.cache_client, part, blocks, count, err)));
    }
    return code;
}
