/* Holds the crates of each lane's window, and of its next ones when plan/read_ahead.h says so. A
 * crate is one field of a block. A row whose block has found no room gets a crate of its own for
 * one step. */
#include "daemon/dataset/versions.h"
#include "daemon/stream/rows/rows.h"

#include <stdlib.h>

#define WISHES_AT_ONCE 256
#define USUAL_FLOOR (64 * MIB)

static uint64_t block_room(const struct row_field *field, uint64_t rows) {
    return loading_room(max_u64(rows * field->in_bytes, 1), LOADING_ANY_SKEW);
}

struct demand rows_demand(const struct rows *rows, const struct order *order, size_t index) {
    const struct row_field *field = &rows->fields[index];
    struct order_settings settings = order->settings;
    uint64_t size = settings.block_rows, cost = crate_cost(block_room(field, size));
    uint64_t slots = divide_up(settings.batch, order->lanes), rest = settings.rows % size;
    return (struct demand){
        .field = field->field,
        .lane_bytes = (divide_up(order->window_steps * slots, size) + 1) * cost,
        .floor_bytes = divide_up(rows->min_steps_ahead * slots, size) * cost,
        .most_bytes = UINT64_MAX,
        .all_bytes = settings.rows / size * cost + (rest ? crate_cost(block_room(field, rest)) : 0),
        .stored_bytes = field->stored_bytes,
    };
}

static struct demand demand_of(const void *context, size_t index, uint64_t window_bytes) {
    const struct rows *rows = context;
    struct order_settings settings = rows->order.settings;
    struct order order;
    settings.window_rows = min_u64(window_bytes / rows->widest_bytes, INT64_MAX);
    order_init(&order, &settings);
    return rows_demand(rows, &order, index);
}

int rows_load(const struct rows *rows, size_t index, uint64_t first, uint64_t end,
              struct loading *loading, struct error *err) {
    const struct row_field *field = &rows->fields[index];
    const struct run *run = run_holding(rows->eligible.runs, rows->eligible.run_count, first);
    for (; first < end; first = (++run)->start)
        TRY(loading_add(loading, &rows->snapshot->columns[field->field], run->sample,
                        (run->row + first - run->start) * field->in_bytes,
                        (min_u64(end, run[1].start) - first) * field->in_bytes, err));
    return loading_finish(loading, rows->snapshot, err);
}

static int load(const void *context, size_t index, const struct crate *crate,
                struct loading *loading, struct error *err) {
    const struct rows *rows = context;
    const struct order_settings *settings = &rows->order.settings;
    uint64_t first = crate->number - rows->first_crate;
    uint64_t end =
        min_u64(first + (crate->piece == ONE_ROW ? 1 : settings->block_rows), settings->rows);
    return rows_load(rows, index, rows->first_row + first, rows->first_row + end, loading, err);
}

static void drop_first(struct rows *rows, struct lane *lane) {
    struct holding *holding = lane->holding;
    supply_release(rows->source.supply, holding->crates, holding->held);
    lane->holding = holding->next;
    free(holding);
}

static void drop_loose(struct rows *rows, struct lane *lane) {
    if (lane->loose)
        supply_release(rows->source.supply, lane->loose, lane->loose_count);
    free(lane->loose);
    lane->loose = NULL;
}

void rows_drop_crates(struct rows *rows, struct lane *lane) {
    while (lane->holding)
        drop_first(rows, lane);
    drop_loose(rows, lane);
}

static void forget(void *context) {
    struct rows *rows = context;
    for (unsigned i = 0; i < rows->lane_count; i++)
        rows_drop_crates(rows, &rows->lanes[i]);
}

void rows_set_terms(struct rows *rows, uint64_t window_bytes, const struct budget *budget) {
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
        uint64_t block_rows, rows;
    } cut = {rows->keys_hash, rows->ignore_hash, settings->block_rows, settings->rows};
    const uint64_t order[] = {settings->batch,   rows->order.window_steps, settings->seed,
                              rows->order.steps, settings->shuffle,        rows->order.full_steps};
    rows->source.terms = (struct terms){
        .blocks = rows->snapshot->origin.blocks,
        .segments = version->next_segment,
        .cutting = snapshot_recipe(rows->snapshot, "blocks", &cut, sizeof cut),
        .order = hash_bytes(order, sizeof order),
        .lanes = UINT64_MAX >> (64 - rows->lane_count) << rows->lanes[0].number,
        .all_lanes = rows->order.lanes,
        .lanes_ahead = AHEAD_LANES,
        .steps = rows->order.steps,
        .reach = rows->order.window_steps + rows->min_steps_ahead,
        .window_bytes = window_bytes,
        .data_size = rows->data_size,
        .field_count = rows->field_count,
        .context = rows,
        .demand = demand_of,
        .load = load,
        .forget = forget,
    };
}

static bool add_holding(struct rows *rows, struct lane *lane, uint64_t epoch, uint64_t step) {
    struct holding head = {0};
    if (lane->holding && lane->last->epoch.number == epoch)
        head.epoch = lane->last->epoch;
    else
        epoch_init(&head.epoch, &rows->order, epoch);
    epoch_window(&head.epoch, lane->number, step, &head.window);
    head.count = window_blocks(&head.epoch, &head.window) * rows->field_count;
    struct holding *holding = malloc(sizeof head + head.count * sizeof(struct crate *));
    if (!holding)
        return false;
    *holding = head;
    *(lane->holding ? &lane->last->next : &lane->holding) = holding;
    lane->last = holding;
    lane->lead_lanes = 0;
    return true;
}

/* True once it has them all. */
static bool hold_blocks(struct rows *rows, struct holding *holding, enum need need) {
    const struct order_settings *settings = &rows->order.settings;
    struct wish wishes[WISHES_AT_ONCE];
    /* A stream that is short of memory would only be refused, so it tries just one. */
    size_t most = supply_is_short(rows->source.supply) ? 1 : WISHES_AT_ONCE;
    for (; holding->held < holding->count; most = WISHES_AT_ONCE) {
        size_t count = min_u64(holding->count - holding->held, most);
        for (size_t i = 0; i < count; i++) {
            uint64_t at = holding->held + i, index = at % rows->field_count;
            uint64_t row =
                window_block(&holding->epoch, &holding->window, at / rows->field_count).row;
            wishes[i] =
                (struct wish){(uint32_t)index, WHOLE_BLOCK, rows->first_crate + row,
                              block_room(&rows->fields[index],
                                         min_u64(settings->block_rows, settings->rows - row))};
        }
        size_t got =
            supply_hold(rows->source.supply, wishes, count, need, holding->crates + holding->held);
        holding->held += got;
        if (got < count)
            return false;
    }
    return true;
}

static void read_ahead(struct rows *rows, struct lane *lane, uint64_t epoch, uint64_t step) {
    struct supply *supply = rows->source.supply;
    struct ahead ahead = {supply_node_lanes(supply), rows->min_steps_ahead};
    while (hold_blocks(rows, lane->last, NEED_LATER)) {
        const struct window *last = &lane->last->window;
        uint64_t steps = rows->order.steps;
        uint64_t start =
            (lane->last->epoch.number - epoch) * steps + last->first_step + last->steps;
        if (start >= steps && (rows->one_window || supply_fits_cache(supply)))
            return;
        if (lane->lead_lanes != ahead.lanes)
            lane->lead = start - ahead_due(&rows->order, ahead, lane->number, start, step);
        lane->lead_lanes = ahead.lanes;
        if (start - step > lane->lead ||
            !add_holding(rows, lane, epoch + start / steps, start % steps))
            return;
    }
}

int rows_hold(struct rows *rows, struct lane *lane, uint64_t epoch, uint64_t step,
              struct error *err) {
    if (lane->loose_step != step || lane->loose_epoch != epoch)
        drop_loose(rows, lane);
    lane->loose_epoch = epoch;
    lane->loose_step = step;
    while (lane->holding &&
           (lane->holding->epoch.number != epoch ||
            step - lane->holding->window.first_step >= lane->holding->window.steps))
        drop_first(rows, lane);
    if (!lane->holding && !add_holding(rows, lane, epoch, step))
        return FAIL_MEMORY(err);
    struct holding *holding = lane->holding;
    if (hold_blocks(rows, holding, NEED_NOW))
        read_ahead(rows, lane, epoch, step);
    while (holding->ready < holding->held && holding->crates[holding->ready]->state == CRATE_READY)
        holding->ready++;
    return CODE_OK;
}

/* Takes the row's block if another stream has it. */
static struct crate *hold_loose(struct rows *rows, struct lane *lane, struct place place,
                                uint64_t slot, size_t index) {
    const struct holding *holding = lane->holding;
    if (!lane->loose) {
        lane->loose_count = lane->slots * rows->field_count;
        if (!(lane->loose = calloc(lane->loose_count, sizeof(struct crate *))))
            return NULL;
    }
    struct crate **crate = &lane->loose[(slot - lane->first_slot) * rows->field_count + index];
    if (*crate)
        return *crate;
    uint64_t row =
        rows->first_crate + window_block(&holding->epoch, &holding->window, place.block).row;
    struct wish block = {(uint32_t)index, WHOLE_BLOCK, row, 0};
    struct wish alone = {(uint32_t)index, ONE_ROW, row + place.offset,
                         block_room(&rows->fields[index], 1)};
    if (!supply_hold(rows->source.supply, &block, 1, NEED_AT_ANY_COST, crate))
        supply_hold(rows->source.supply, &alone, 1, NEED_AT_ANY_COST, crate);
    return *crate;
}

int rows_await(struct rows *rows, struct lane *lane, unsigned part, uint64_t slot,
               const struct place *places, size_t count, struct error *err) {
    const struct holding *holding = lane->holding;
    int code = CODE_OK;
    for (size_t index = 0; index < rows->field_count; index++) {
        struct crate *crates[WINDOW_MAX_PLACES];
        for (size_t i = 0; i < count; i++) {
            uint64_t at = places[i].block * rows->field_count + index;
            crates[i] = at < holding->held ? holding->crates[at]
                                           : hold_loose(rows, lane, places[i], slot + i, index);
            if (!crates[i])
                return FAIL_MEMORY(err);
        }
        TRY(note_wait(&code, supply_await(rows->source.supply, part, crates, count, err)));
    }
    return code;
}
