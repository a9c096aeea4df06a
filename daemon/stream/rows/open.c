#include "daemon/base/shared_memory.h"
#include "daemon/dataset/versions.h"
#include "daemon/stream/repeats.h"
#include "daemon/stream/request.h"
#include "daemon/stream/rows/rows.h"
#include "proto/dtype.h"
#include "proto/frame.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static int pick_fields(struct rows *rows, const Wire__OpenStream *request, struct error *err) {
    const struct schema *schema = rows->snapshot->schema;
    rows->fields = calloc(schema->field_count, sizeof *rows->fields);
    if (!rows->fields)
        return FAIL_MEMORY(err);
    TRY(picks_init(&rows->picks, request, schema, err));
    for (; rows->field_count < rows->picks.count; rows->field_count++) {
        const struct pick *pick = &rows->picks.list[rows->field_count];
        rows->fields[rows->field_count] =
            (struct row_field){.field = pick->field, .cast = pick->cast};
    }
    for (size_t i = 0; i < request->n_by_field; i++)
        if (request->by_field[i]->n_patch || request->by_field[i]->pad_multiple)
            return FAIL(err, CODE_INVALID, "rows are neither patched nor padded");
    return CODE_OK;
}

static bool may_differ_in_masks(const struct snapshot *snapshot, size_t a, size_t b) {
    const struct field *fields = snapshot->schema->fields;
    const struct column *columns = snapshot->columns;
    return a != b && fields[a].rank && fields[b].rank &&
           (snapshot->origin.range_count || columns[a].kept != columns[b].kept ||
            columns[a].map != columns[b].map);
}

/* Checks that a field has the rows of `leader` in each sample, and that they all have one
 * shape. Sets `*example` to the shape of a sample that has rows, if any does. */
static int check_field(const struct snapshot *snapshot, const struct subset *subset, size_t leader,
                       size_t field, const uint64_t **example, struct error *err) {
    const struct field *fields = snapshot->schema->fields;
    uint32_t rank = fields[field].rank, leader_rank = fields[leader].rank;
    uint64_t example_sample = 0;
    bool compares_masks = may_differ_in_masks(snapshot, leader, field);
    *example = NULL;
    if (snapshot->columns[field].is_drawn)
        return FAIL(err, CODE_INVALID,
                    "field %s is drawn by odds, and the rows of every epoch must be the same; use "
                    "samples or packs, or leave it out with `fields`",
                    quote(fields[field].name).text);
    for (uint64_t sample = 0; sample < (snapshot->uniform ? 1 : snapshot->samples); sample++) {
        if (!snapshot->uniform && !subset_has(subset, sample))
            continue;
        const uint64_t *shape = snapshot_shape(snapshot, field, sample);
        uint64_t count = tensor_rows(shape, rank);
        uint64_t expected = tensor_rows(snapshot_shape(snapshot, leader, sample), leader_rank);
        if (count != expected)
            return FAIL(err, CODE_INVALID,
                        "in sample %s, field %s has %" PRIu64 " rows but field %s has %" PRIu64
                        "; use `fields` to pick ones that line up",
                        snapshot_phrase(snapshot, sample).text, quote(fields[leader].name).text,
                        expected, quote(fields[field].name).text, count);
        if (compares_masks && !snapshot_masks_agree(snapshot, leader, field, sample))
            return FAIL(err, CODE_INVALID,
                        "in sample %s, fields %s and %s have %" PRIu64 " and %" PRIu64
                        " rows, but their masks kept different ones; write both with one mask, or "
                        "use `fields` to pick ones that line up",
                        snapshot_phrase(snapshot, sample).text, quote(fields[leader].name).text,
                        quote(fields[field].name).text, expected, count);
        if (count && !*example) {
            *example = shape;
            example_sample = sample;
        }
        if (count && rank > 1 && memcmp(shape + 1, *example + 1, (rank - 1) * sizeof *shape) != 0)
            return FAIL(err, CODE_INVALID,
                        "the rows of field %s differ in width: it is %s in sample %s but %s in "
                        "sample %s; use `keys` or `fields` to pick ones that agree",
                        quote(fields[field].name).text, phrase_shape(*example, rank).text,
                        snapshot_phrase(snapshot, example_sample).text,
                        phrase_shape(shape, rank).text, snapshot_phrase(snapshot, sample).text);
    }
    return CODE_OK;
}

static uint64_t row_elements(const uint64_t *shape, uint32_t rank) {
    uint64_t elements = 1;
    for (size_t i = 1; shape && i < rank; i++)
        elements *= shape[i];
    return elements;
}

/* All its members' rows have one shape each, so the first sample with rows tells. */
static int check_member(const struct rows *rows, const struct subset *subset, size_t index,
                        struct error *err) {
    const struct snapshot *snapshot = rows->snapshot;
    const struct pick *pick = &rows->picks.list[index];
    uint32_t rank = snapshot->schema->fields[pick->field].rank;
    for (uint64_t sample = 0; pick->place && sample < snapshot->samples; sample++)
        if (snapshot->uniform || (subset_has(subset, sample) &&
                                  tensor_rows(snapshot_shape(snapshot, pick->field, sample), rank)))
            return pick_check_member(pick, snapshot, sample, err);
    return CODE_OK;
}

static int measure_fields(struct rows *rows, const struct subset *subset,
                          const struct filter *filter, struct error *err) {
    const struct field *fields = rows->snapshot->schema->fields;
    const uint64_t *shape;
    size_t leader = rows->fields[0].field;
    for (size_t i = 0; i < rows->field_count; i++) {
        struct row_field *field = &rows->fields[i];
        TRY(check_field(rows->snapshot, subset, leader, field->field, &shape, err));
        TRY(check_member(rows, subset, i, err));
        field->row_dims = shape ? shape + 1 : NULL;
        field->elements = row_elements(shape, fields[field->field].rank);
        const struct encoding *encoding = fields[field->field].encoding;
        field->in_bytes = encoding && shape ? encoding->row_bytes
                                            : field->elements * dtype_size(field->cast.from);
        field->out_bytes = field->elements * dtype_size(field->cast.to);
    }
    for (size_t i = 0; i < filter->count; i++) {
        const struct field *field = &fields[filter->ignores[i].field];
        TRY(check_field(rows->snapshot, subset, leader, filter->ignores[i].field, &shape, err));
        if (row_elements(shape, field->rank) != 1)
            return FAIL(err, CODE_INVALID, "`ignore` needs one value a row, and field %s is %s",
                        quote(field->name).text, phrase_shape(shape, field->rank).text);
    }
    return CODE_OK;
}

static int select_rows(struct rows *rows, Wire__OpenStream *request, struct error *err) {
    struct subset subset;
    struct filter filter = {0};
    int code = subset_init(&subset, rows->snapshot, request->key_kind,
                           (struct key){request->keys.data, request->keys.len}, err);
    if (code == CODE_OK)
        code = filter_init(&filter, rows->snapshot->schema, request->rows, err);
    if (code == CODE_OK)
        code = measure_fields(rows, &subset, &filter, err);
    if (code == CODE_OK)
        code = eligible_open(&rows->eligible, rows->snapshot, rows->fields[0].field, &subset,
                             &filter, request->shuffle && !request->rows->following, err);
    rows->source.plan.keys_hash = wire_bytes(&rows->keys_hash, subset.bits ? HASH_BYTES : 0);
    rows->source.plan.ignore_hash =
        wire_bytes(&rows->ignore_hash, filter.count || filter.skip_first ? HASH_BYTES : 0);
    rows->keys_hash = subset.hash;
    rows->ignore_hash = filter.hash;
    subset_destroy(&subset);
    filter_destroy(&filter);
    if (code != CODE_OK || !rows->snapshot->origin.range_count)
        return code;
    const struct hash picking[] = {rows->ignore_hash,
                                   hash_bytes(&rows->fields[0].field, sizeof(size_t))};
    return repeat_rows(&rows->source, rows->snapshot, request->shuffle,
                       hash_bytes(picking, sizeof picking), &rows->eligible, err);
}

static void set_order(struct rows *rows, const Wire__OpenStream *request,
                      const struct rows_span *span, uint64_t window_rows) {
    bool as_stored = rows_go_as_stored(rows, request);
    rows->block_bytes =
        as_stored ? rows->snapshot->origin.blocks->read_bytes : request_block_bytes(request);
    rows->widest_bytes = span->row_bytes;
    rows->first_row = span->first;
    rows->first_id = span->first_id;
    rows->first_block = span->first_block;
    order_init(&rows->order,
               &(struct order_settings){
                   .rows = span->count,
                   .batch = request->rows->global_batch,
                   .block_rows = rows_in_block(rows->block_bytes, span->row_bytes),
                   .lanes = as_stored ? order_remote_lanes(request->rows->window_bytes) : 0,
                   .window_rows = min_u64(window_rows, INT64_MAX),
                   .seed = span->seed,
                   .max_steps = request->max_steps,
                   .shuffle = request->shuffle,
                   .drop_last = request->drop_last,
               });
    rows->clips = as_stored && rows->order.window_steps < rows->order.full_steps;
    rows->source.plan.order_version = as_stored ? REMOTE_ORDER_VERSION : ORDER_VERSION;
}

static int plan_order(struct rows *rows, const Wire__OpenStream *request, struct error *err) {
    uint64_t eligible = rows->eligible.rows,
             row_bytes = version_widest(rows->snapshot->version).row_bytes;
    uint64_t batch = request->rows->global_batch, size = request->data_size;
    if (eligible == 0 || eligible > ORDER_MAX_ROWS)
        return FAIL(err, CODE_INVALID, "dataset %s has %s rows%s",
                    quote(rows->snapshot->origin.name).text, eligible ? "too many" : "no",
                    rows->source.plan.keys_hash.len || rows->source.plan.ignore_hash.len
                        ? request->rows->skip_first
                              ? " left after `keys`, `ignore` and `skip_first`"
                              : " left after `keys` and `ignore`"
                        : "");
    set_order(rows, request,
              &(struct rows_span){.count = eligible, .row_bytes = row_bytes, .seed = request->seed},
              request->rows->window_bytes / row_bytes);
    if (rows->order.steps)
        return rows_go_as_stored(rows, request)
                   ? rows_sort_as_stored(rows, 0, eligible, row_bytes, err)
                   : CODE_OK;
    if (eligible < size)
        return FAIL(err, CODE_INVALID,
                    "%" PRIu64 " eligible rows cannot give %" PRIu64
                    " data ranks one each; set drop_last to false",
                    eligible, size);
    return FAIL(err, CODE_INVALID,
                "a global batch of %" PRIu64 " is more than the %" PRIu64
                " eligible rows, so there would be no batch; use at most %" PRIu64
                ", or set drop_last to false",
                batch, eligible, eligible / size * size);
}

static int add_ids(struct rows *rows, Wire__Stream__Role role, uint64_t count, uint64_t *offset,
                   struct error *err) {
    *offset = batch_source_reserve(&rows->source, count, sizeof(int64_t));
    return batch_source_add_column(
        &rows->source,
        (struct slot_column){
            .name = "", .dtype = DTYPE_I64, .rank = 1, .role = role, .offset = *offset},
        err);
}

static int add_column(struct rows *rows, struct row_field *served, const struct pick *pick,
                      struct error *err) {
    uint32_t rank = (uint32_t)max_u64(rows->snapshot->schema->fields[served->field].rank, 1);
    served->combined_dims[0] = pick->members;
    for (size_t axis = 1; served->row_dims && axis < rank; axis++)
        served->combined_dims[axis] = served->row_dims[axis - 1];
    return batch_source_add_column(
        &rows->source,
        (struct slot_column){.name = pick->name,
                             .dtype = served->cast.to,
                             .rank = rank + (pick->members > 0),
                             .row_dims = pick->members ? served->combined_dims : served->row_dims,
                             .offset = served->offset},
        err);
}

static int lay_out_slot(struct rows *rows, uint64_t count, struct error *err) {
    for (size_t i = 0; i < rows->field_count; i++) {
        struct row_field *served = &rows->fields[i];
        const struct pick *pick = &rows->picks.list[i];
        served->stride = served->out_bytes * pick_width(pick);
        served->offset = pick->place
                             ? served[-1].offset + served->out_bytes
                             : batch_source_reserve_field(&rows->source, count, served->stride);
        rows->source.batch_bytes += count * served->out_bytes;
        if (!pick->place)
            TRY(add_column(rows, served, pick, err));
    }
    TRY(add_ids(rows, WIRE__STREAM__ROLE__SAMPLE_IDS, count, &rows->ids_offset, err));
    return add_ids(rows, WIRE__STREAM__ROLE__POSITIONS, count, &rows->positions_offset, err);
}

static void describe_order(struct rows *rows) {
    const struct order_settings *settings = &rows->order.settings;
    Wire__Stream *plan = &rows->source.plan;
    rows->source.steps = rows->order.steps;
    plan->eligible = settings->rows;
    plan->dropped = settings->drop_last ? rows->order.tail : 0;

    plan->global_batch = settings->batch;
    plan->block_rows = settings->block_rows;
    plan->block_bytes = settings->block_rows * rows->widest_bytes;
    plan->window_rows = settings->window_rows;
}

static int make_lanes(struct rows *rows, struct budget *budget, unsigned threads,
                      struct error *err) {
    const struct order *order = &rows->order;
    struct slice slice = order_slice(order, 0, rows->data_rank, rows->data_size);
    unsigned first = order_lane_of(order, slice.first_slot);
    unsigned count = order_lane_of(order, slice.first_slot + slice.slots - 1) + 1 - first;
    uint64_t blocks = 0;
    for (unsigned i = 0; i < count; i++)
        blocks += order_window_blocks(order, first + i);
    TRY(budget_charge(budget, blocks * sizeof(struct block), "the window's table of blocks",
                      &rows->receipt, err));
    rows->lanes = calloc(max_u64(count, 1), sizeof *rows->lanes);
    if (!rows->lanes)
        return FAIL_MEMORY(err);
    for (; rows->lane_count < count; rows->lane_count++) {
        struct lane *lane = &rows->lanes[rows->lane_count];
        lane->number = first + rows->lane_count;
        lane->first_slot = max_u64(order_lane_start(order, lane->number), slice.first_slot);
        lane->slots =
            min_u64(order_lane_start(order, lane->number + 1), slice.first_slot + slice.slots) -
            lane->first_slot;
        lane->block_count = order_window_blocks(order, lane->number);
        lane->blocks = malloc(lane->block_count * sizeof *lane->blocks);
        if (!lane->blocks)
            return FAIL_MEMORY(err);
    }
    batch_source_divide(&rows->source, rows->source.slot_bytes, threads,
                        (unsigned)min_u64(count, SOURCE_MAX_PARTS));
    return CODE_OK;
}

static struct slice rows_slice(const struct batch_source *source, uint64_t step) {
    const struct rows *rows = (const struct rows *)source;
    return order_slice(&rows->order, step, rows->data_rank, rows->data_size);
}

static void rows_free(struct batch_source *source) {
    struct rows *rows = (struct rows *)source;
    for (unsigned i = 0; i < rows->lane_count; i++)
        free(rows->lanes[i].blocks);
    free(rows->lanes);
    buffer_free(&source->columns);
    free(rows->fields);
    free(rows->picks.list);
    budget_refund(&rows->receipt);
    eligible_close(&rows->eligible);
    snapshot_release(rows->snapshot);
    free(rows);
}

int rows_select(struct snapshot *snapshot, Wire__OpenStream *request, struct rows **out,
                struct error *err) {
    struct rows *rows = calloc(1, sizeof *rows);
    if (!rows)
        return FAIL_MEMORY(err);
    rows->source = (struct batch_source){.noun = "rows",
                                         .receives = request->replica_role == REPLICA_RECEIVES,
                                         .plan = WIRE__STREAM__INIT,
                                         .slice = rows_slice,
                                         .make_batch = rows_make_batch,
                                         .free = rows_free};
    rows->snapshot = snapshot;
    snapshot->references++;
    rows->data_rank = request->data_rank;
    rows->data_size = request->data_size;
    int code = pick_fields(rows, request, err);
    if (code == CODE_OK)
        code = select_rows(rows, request, err);
    if (code == CODE_OK)
        *out = rows;
    else
        batch_source_free(&rows->source);
    return code;
}

int rows_plan_span(struct rows *rows, const Wire__OpenStream *request, const struct rows_span *span,
                   struct budget *budget, unsigned threads, struct error *err) {
    set_order(rows, request, span, span->count);
    rows->one_window = true;
    describe_order(rows);
    TRY(lay_out_slot(rows, request->rows->global_batch / rows->data_size, err));
    return make_lanes(rows, budget, threads, err);
}

static int plan(struct rows *rows, const Wire__OpenStream *request, struct budget *budget,
                unsigned threads, struct error *err) {
    TRY(plan_order(rows, request, err));
    describe_order(rows);
    TRY(lay_out_slot(rows, rows_slice(&rows->source, 0).slots, err));
    TRY(make_lanes(rows, budget, threads, err));
    if (!rows->snapshot->origin.blocks->in_memory && !rows->source.receives)
        rows_set_window_spec(rows, request->rows->window_bytes, budget);
    return CODE_OK;
}

int rows_open(struct snapshot *snapshot, Wire__OpenStream *request, struct budget *budget,
              unsigned threads, struct rows **out, struct error *err) {
    struct rows *rows;
    TRY(request_check(request, snapshot, request->rows->window_bytes, err));
    TRY(request_check_batch(request, "a global batch", request->rows->global_batch, MAX_BATCH_ROWS,
                            err));
    TRY(rows_select(snapshot, request, &rows, err));
    int code = plan(rows, request, budget, threads, err);
    if (code == CODE_OK)
        *out = rows;
    else
        batch_source_free(&rows->source);
    return code;
}
