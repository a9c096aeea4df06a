#include "daemon/store/versions.h"
#include "daemon/stream/rows.h"
#include "daemon/stream/shared.h"
#include "proto/dtype.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define SMALLEST_PART (256 * KIB)
#define PARTS_PER_THREAD 4

static int check_batch(const Wire__OpenStream *request, struct error *err) {
    uint64_t batch = request->rows->global_batch, size = request->data_size;
    if (request->data_rank >= size)
        return FAIL(err, CODE_INVALID, "data rank %u is not among %u ranks", request->data_rank,
                    request->data_size);
    if (batch == 0 || batch > MAX_BATCH_ROWS)
        return FAIL(err, CODE_INVALID, "a global batch has 1 to %" PRIu64 " rows, not %" PRIu64,
                    MAX_BATCH_ROWS, batch);
    if (batch < size)
        return FAIL(err, CODE_INVALID,
                    "a global batch of %" PRIu64 " cannot be divided among %" PRIu64
                    " data ranks; the nearest size that works is %" PRIu64,
                    batch, size, size);
    if (batch % size)
        return FAIL(err, CODE_INVALID,
                    "a global batch of %" PRIu64 " cannot be divided among %" PRIu64
                    " data ranks; the nearest sizes that work are %" PRIu64 " and %" PRIu64,
                    batch, size, batch / size * size, round_up(batch, size));
    if (request->rows->window_bytes == 0)
        return FAIL(err, CODE_INVALID, "the window must be at least 1 byte");
    if (request->max_steps && !request->drop_last)
        return FAIL(err, CODE_INVALID, "a limit on steps leaves rows out, so it needs drop_last");
    if (request->dtype != DTYPE_NONE && !convert_can_make(request->dtype))
        return FAIL(err, CODE_INVALID,
                    "floating-point fields can be cast to float16, bfloat16, float32 or float64, "
                    "not to %s",
                    dtype_name(request->dtype));
    return CODE_OK;
}

static int pick_fields(struct rows *rows, const Wire__OpenStream *request, struct error *err) {
    const struct schema *schema = rows->manifest->schema;
    size_t count = request->n_fields ? request->n_fields : schema->field_count;
    bool picked[MAX_FIELDS] = {false};
    rows->fields = calloc(schema->field_count, sizeof *rows->fields);
    if (!rows->fields)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < count; i++) {
        size_t field = i;
        if (request->n_fields)
            TRY(schema_find(schema, request->fields[i].data, request->fields[i].len, &field, err));
        if (picked[field])
            return FAIL(err, CODE_INVALID, "`fields` names %s twice",
                        quote(schema->fields[field].name).text);
        picked[field] = true;
        uint32_t dtype = schema->fields[field].dtype;
        rows->fields[rows->field_count++] = (struct row_field){
            .field = field,
            .cast = {dtype, request->dtype && dtype_is_float(dtype) ? request->dtype : dtype},
        };
    }
    return CODE_OK;
}

static struct phrase sample_phrase(const struct manifest *manifest, uint64_t sample) {
    return key_phrase(manifest->schema->key_kind, manifest_key(manifest, sample));
}

/* Checks that a field has as many rows as `leader` in each sample, and that they all have one
 * shape. Sets `*example` to the shape of a sample that has rows, if any does. */
static int check_field(const struct manifest *manifest, const struct subset *subset, size_t leader,
                       size_t field, const uint64_t **example, struct error *err) {
    const struct field *fields = manifest->schema->fields;
    uint32_t rank = fields[field].rank, leader_rank = fields[leader].rank;
    uint64_t example_sample = 0;
    *example = NULL;
    for (uint64_t sample = 0; sample < manifest->samples; sample++) {
        if (!subset_has(subset, sample))
            continue;
        const uint64_t *shape = manifest_shape(manifest, field, sample);
        uint64_t count = tensor_rows(shape, rank);
        uint64_t expected = tensor_rows(manifest_shape(manifest, leader, sample), leader_rank);
        if (count != expected)
            return FAIL(err, CODE_INVALID,
                        "in sample %s, field %s has %" PRIu64 " rows but field %s has %" PRIu64
                        "; use `fields` to pick ones that line up",
                        sample_phrase(manifest, sample).text, quote(fields[leader].name).text,
                        expected, quote(fields[field].name).text, count);
        if (count && !*example) {
            *example = shape;
            example_sample = sample;
        }
        if (count && rank > 1 && memcmp(shape + 1, *example + 1, (rank - 1) * sizeof *shape) != 0)
            return FAIL(err, CODE_INVALID,
                        "the rows of field %s differ in width: it is %s in sample %s but %s in "
                        "sample %s; use `keys` or `fields` to pick ones that agree",
                        quote(fields[field].name).text, phrase_shape(*example, rank).text,
                        sample_phrase(manifest, example_sample).text,
                        phrase_shape(shape, rank).text, sample_phrase(manifest, sample).text);
    }
    return CODE_OK;
}

static uint64_t row_elements(const uint64_t *shape, uint32_t rank) {
    uint64_t elements = 1;
    for (size_t i = 1; shape && i < rank; i++)
        elements *= shape[i];
    return elements;
}

static int measure_fields(struct rows *rows, const struct subset *subset,
                          const struct filter *filter, struct error *err) {
    const struct field *fields = rows->manifest->schema->fields;
    const uint64_t *shape;
    size_t leader = rows->fields[0].field;
    for (size_t i = 0; i < rows->field_count; i++) {
        struct row_field *field = &rows->fields[i];
        TRY(check_field(rows->manifest, subset, leader, field->field, &shape, err));
        field->row_dims = shape ? shape + 1 : NULL;
        field->elements = row_elements(shape, fields[field->field].rank);
        field->in_bytes = field->elements * dtype_size(field->cast.from);
        field->out_bytes = field->elements * dtype_size(field->cast.to);
    }
    for (size_t i = 0; i < filter->count; i++) {
        const struct field *field = &fields[filter->ignores[i].field];
        TRY(check_field(rows->manifest, subset, leader, filter->ignores[i].field, &shape, err));
        if (row_elements(shape, field->rank) != 1)
            return FAIL(err, CODE_INVALID, "`ignore` needs one value a row, and field %s is %s",
                        quote(field->name).text, phrase_shape(shape, field->rank).text);
    }
    return CODE_OK;
}

static int select_rows(struct rows *rows, Wire__OpenStream *request, struct error *err) {
    struct subset subset;
    struct filter filter = {0};
    int code = subset_init(&subset, rows->dataset, rows->manifest, request->key_kind,
                           (struct key){request->keys.data, request->keys.len}, err);
    if (code == CODE_OK)
        code = filter_init(&filter, rows->manifest->schema, request->rows->ignore,
                           request->rows->n_ignore, err);
    if (code == CODE_OK)
        code = measure_fields(rows, &subset, &filter, err);
    if (code == CODE_OK)
        code = eligible_open(&rows->eligible, rows->dataset, rows->manifest, rows->fields[0].field,
                             &subset, &filter, err);
    rows->has_keys = subset.bits != NULL;
    rows->has_ignore = filter.count > 0;
    rows->keys_hash = subset.hash;
    rows->ignore_hash = filter.hash;
    subset_destroy(&subset);
    filter_destroy(&filter);
    return code;
}

static int plan_order(struct rows *rows, const Record__Version *version,
                      const Wire__OpenStream *request, struct error *err) {
    uint64_t eligible = rows->eligible.rows, row_bytes = version_widest(version).row_bytes;
    uint64_t batch = request->rows->global_batch, size = request->data_size;
    if (eligible == 0 || eligible > ORDER_MAX_ROWS)
        return FAIL(err, CODE_INVALID, "dataset %s has %s rows%s", quote(rows->dataset->name).text,
                    eligible ? "too many" : "no",
                    rows->has_keys || rows->has_ignore ? " left after `keys` and `ignore`" : "");
    order_init(&rows->order,
               &(struct order_settings){
                   .rows = eligible,
                   .batch = batch,
                   .block_rows = max_u64(ORDER_BLOCK_BYTES / row_bytes, 1),
                   .window_rows = min_u64(request->rows->window_bytes / row_bytes, INT64_MAX),
                   .seed = request->seed,
                   .max_steps = request->max_steps,
                   .shuffle = request->shuffle,
                   .drop_last = request->drop_last,
               });
    if (rows->order.steps)
        return CODE_OK;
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

/* Sizes saturate far above any budget, which then refuses them. */
static uint64_t reserve(uint64_t *used, uint64_t count, uint64_t row_bytes) {
    const uint64_t most = (uint64_t)1 << 56;
    uint64_t offset = *used, bytes;
    if (__builtin_mul_overflow(count, row_bytes, &bytes))
        bytes = most;
    *used = min_u64(offset + round_up(min_u64(bytes, most), 256), most);
    return offset;
}

static void lay_out_slot(struct rows *rows) {
    uint64_t count = order_slice(&rows->order, 0, rows->data_rank, rows->data_size).slots, used = 0;
    for (size_t i = 0; i < rows->field_count; i++) {
        rows->fields[i].offset = reserve(&used, count, rows->fields[i].out_bytes);
        rows->source.batch_bytes += count * rows->fields[i].out_bytes;
    }
    rows->ids_offset = reserve(&used, count, sizeof(int64_t));
    rows->positions_offset = reserve(&used, count, sizeof(int64_t));
    rows->source.slot_bytes = used;
}

static int make_lanes(struct rows *rows, struct budget *budget, unsigned threads,
                      struct error *err) {
    const struct order *order = &rows->order;
    struct slice slice = order_slice(order, 0, rows->data_rank, rows->data_size);
    rows->first_lane = order_lane_of(order, slice.first_slot);
    unsigned count =
        order_lane_of(order, slice.first_slot + slice.slots - 1) + 1 - rows->first_lane;
    uint64_t blocks = 0;
    for (unsigned i = 0; i < count; i++)
        blocks += order_window_blocks(order, rows->first_lane + i);
    TRY(shared_charge(budget, blocks * sizeof(struct block), "the window's table of blocks",
                      &rows->receipt, err));
    rows->lanes = calloc(max_u64(count, 1), sizeof *rows->lanes);
    if (!rows->lanes)
        return FAIL_MEMORY(err);
    for (; rows->lane_count < count; rows->lane_count++) {
        struct lane *lane = &rows->lanes[rows->lane_count];
        lane->block_count = order_window_blocks(order, rows->first_lane + rows->lane_count);
        lane->blocks = malloc(lane->block_count * sizeof *lane->blocks);
        if (!lane->blocks)
            return FAIL_MEMORY(err);
    }
    uint64_t parts =
        min_u64(rows->source.slot_bytes / SMALLEST_PART, (uint64_t)threads * PARTS_PER_THREAD);
    rows->source.parts = (unsigned)max_u64(min_u64(parts, count), 1);
    return CODE_OK;
}

static struct slice rows_slice(const struct source *source, uint64_t step) {
    const struct rows *rows = (const struct rows *)source;
    return order_slice(&rows->order, step, rows->data_rank, rows->data_size);
}

static void rows_free(struct source *source) {
    struct rows *rows = (struct rows *)source;
    for (unsigned i = 0; i < rows->lane_count; i++)
        free(rows->lanes[i].blocks);
    free(rows->lanes);
    free(rows->fields);
    budget_refund(&rows->receipt);
    eligible_close(&rows->eligible);
    manifest_release(rows->manifest);
    free(rows);
}

static int plan(struct rows *rows, const Record__Version *version, Wire__OpenStream *request,
                struct budget *budget, unsigned threads, struct error *err) {
    if (version->samples == 0)
        return FAIL(err, CODE_INVALID, "version %" PRIu64 " of dataset %s has no samples",
                    version->number, quote(rows->dataset->name).text);
    segments_notice_changes(&rows->dataset->segments);
    TRY(manifest_acquire(rows->dataset, version, &rows->manifest, err));
    TRY(pick_fields(rows, request, err));
    TRY(select_rows(rows, request, err));
    TRY(plan_order(rows, version, request, err));
    rows->source.steps = rows->order.steps;
    lay_out_slot(rows);
    return make_lanes(rows, budget, threads, err);
}

int rows_open(struct dataset *dataset, const Record__Version *version, Wire__OpenStream *request,
              struct budget *budget, unsigned threads, struct rows **out, struct error *err) {
    TRY(check_batch(request, err));
    struct rows *rows = calloc(1, sizeof *rows);
    if (!rows)
        return FAIL_MEMORY(err);
    rows->source = (struct source){.slice = rows_slice, .fill = rows_fill, .free = rows_free};
    rows->dataset = dataset;
    rows->data_rank = request->data_rank;
    rows->data_size = request->data_size;
    int code = plan(rows, version, request, budget, threads, err);
    if (code != CODE_OK) {
        rows_free(&rows->source);
        return code;
    }
    *out = rows;
    return CODE_OK;
}
