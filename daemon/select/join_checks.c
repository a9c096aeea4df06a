#include "daemon/select/join_checks.h"

#include "daemon/base/task.h"
#include "daemon/dataset/versions.h"
#include "daemon/segment/block_reader.h"
#include "daemon/select/join_fields.h"
#include "daemon/snapshot/storage_order.h"
#include "proto/dtype.h"

#include <stdlib.h>
#include <string.h>

#define SAMPLES_PROBED 1024
#define WIDEST_VALUE ((size_t)8)
#define VALUES_AT_ONCE ((uint64_t)1 << 21)
#define RUNS_AT_ONCE 16384

int join_check_sides(const struct join *join, struct error *err) {
    const Record__Join *record = join->record;
    const struct snapshot *left = join->parts[LEFT].snapshot, *right = join->parts[RIGHT].snapshot;
    if (record->missing > MISSING_EMPTY || record->n_fields != record->n_names ||
        record->n_fields > MAX_FIELDS || (record->pairs.len && !record->has_pairs))
        return FAIL(err, CODE_PROTOCOL, "the options of the join do not fit each other");
    if (join->depth > MAX_JOIN_DEPTH)
        return FAIL(err, CODE_INVALID,
                    "joins and their views nest at most %d deep; join groups of them instead",
                    MAX_JOIN_DEPTH);
    for (const struct part *part = join->parts; part < join->parts + join->composite.count;
         part++) {
        const char *fault = part->dataset->mock                    ? "is a mock"
                            : !part->snapshot->schema->field_count ? "has never had a sample"
                            : part->snapshot->samples >= NO_SAMPLE ? "has 2^32 samples or more"
                                                                   : NULL;
        if (fault)
            return FAIL(err, CODE_INVALID, "dataset %s %s, so it cannot be joined",
                        quote(part->dataset->name).text, fault);
    }
    if (right && !record->has_pairs && left->schema->key_kind != right->schema->key_kind)
        return FAIL(err, CODE_INVALID,
                    "%s has %s keys and %s has %s keys, so none are equal; pair them with `on`",
                    quote(left->origin.name).text, key_kind_name(left->schema->key_kind),
                    quote(right->origin.name).text, key_kind_name(right->schema->key_kind));
    return CODE_OK;
}

/* ---- Remote sides ---------------------------------------------------------------------------- */

/* The side's largest remote field, or else the count of fields. */
static size_t largest_remote(const struct join *join, size_t side) {
    const struct snapshot *snapshot = join->composite.snapshot;
    size_t none = join->schema->field_count, best = none;
    for (size_t i = 0; i < none; i++)
        if (join->fields[i].side == side && snapshot->columns[i].is_remote &&
            (best == none || version_field_bytes(snapshot->version, i) >
                                 version_field_bytes(snapshot->version, best)))
            best = i;
    return best;
}

/* Where a sample's field starts. */
struct start {
    uint64_t rows; /* 0 if it has no bytes. */
    uint64_t part, row;
};

static int find_start(const struct snapshot *snapshot, size_t field, uint64_t sample,
                      struct start *start, struct error *err) {
    const struct field *stored = &snapshot->schema->fields[field];
    const struct column *column = &snapshot->columns[field];
    const uint64_t *shape = snapshot_shape(snapshot, field, sample);
    uint64_t bytes = field_shape_bytes(stored, shape), rows = tensor_rows(shape, stored->rank);
    struct stored_place place;
    *start = (struct start){0};
    if (!bytes || !rows)
        return CODE_OK;
    struct extent extent = column_extent(column, sample, 0, bytes);
    TRY(snapshot->origin.blocks->ops->place(snapshot->origin.blocks, &extent, &place, err));
    *start = (struct start){rows, extent.segment - column->first_segment,
                            place.offset / max_u64(bytes / rows, 1)};
    return CODE_OK;
}

/* Sides are stored alike if each sample is in the same part, and at the same row of it. */
int join_note_scattering(struct join *join, struct error *err) {
    const struct snapshot *snapshot = join->composite.snapshot;
    const size_t fields[] = {largest_remote(join, LEFT), largest_remote(join, RIGHT)};
    if (max_u64(fields[LEFT], fields[RIGHT]) == join->schema->field_count)
        return CODE_OK;
    join->is_scattered |= join->record->has_pairs;
    uint64_t probes = min_u64(snapshot->samples, SAMPLES_PROBED);
    for (uint64_t i = 0; i < probes && !join->is_scattered; i++) {
        struct start left, right;
        TRY(find_start(snapshot, fields[LEFT], i * snapshot->samples / probes, &left, err));
        TRY(find_start(snapshot, fields[RIGHT], i * snapshot->samples / probes, &right, err));
        join->is_scattered =
            left.rows && right.rows &&
            (left.part != right.part || (left.rows == right.rows && left.row != right.row));
    }
    return CODE_OK;
}

/* ---- Shared fields --------------------------------------------------------------------------- */

struct side {
    const struct snapshot *snapshot;
    size_t field;
    uint32_t dtype;
    uint8_t *values;
    struct buffer requests;
    struct block_reader reader;
};

/* Values of one sample that wait to be compared. */
struct run {
    uint64_t sample, end;
};

struct comparison {
    const struct join *join;
    struct side sides[2];
    struct run *runs;
    size_t run_count;
    uint64_t values;
};

static int differ(const struct comparison *comparison, uint64_t sample, const char *how,
                  struct error *err) {
    const struct side *left = &comparison->sides[LEFT], *right = &comparison->sides[RIGHT];
    return FAIL(err, CODE_CONFLICT,
                "field %s of sample %s differs between %s and %s%s, so they were not made from the "
                "same data; make one of them again, or if they are meant to differ, pair the keys "
                "with `on`",
                quote(left->snapshot->schema->fields[left->field].name).text,
                snapshot_phrase(comparison->join->composite.snapshot, sample).text,
                quote(left->snapshot->origin.name).text, quote(right->snapshot->origin.name).text,
                how);
}

static int64_t value_at(const struct side *side, uint64_t index) {
    size_t size = dtype_size(side->dtype);
    return dtype_load_integer(side->dtype, side->values + index * size, size);
}

static int compare_waiting(struct comparison *comparison, struct error *err) {
    struct side *left = &comparison->sides[LEFT], *right = &comparison->sides[RIGHT];
    for (struct side *side = left; side <= right; side++) {
        const struct read_request *failed = NULL;
        int code = block_reader_run(&side->reader, side->requests.data,
                                    BUFFER_COUNT(side->requests, struct read_request), NULL, 0,
                                    &failed, err);
        TRY(failed ? snapshot_blame(side->snapshot, failed->owner, code, err) : code);
        side->requests.size = 0;
    }
    bool equal = left->dtype == right->dtype &&
                 !memcmp(left->values, right->values, comparison->values * dtype_size(left->dtype));
    for (uint64_t i = 0, run = 0; !equal && i < comparison->values; i++) {
        run += i == comparison->runs[run].end;
        if (value_at(left, i) != value_at(right, i))
            return differ(comparison, comparison->runs[run].sample, "", err);
    }
    comparison->values = comparison->run_count = 0;
    return CODE_OK;
}

static int request_values(struct side *side, uint64_t sample, uint64_t first, uint64_t count,
                          uint64_t at, struct error *err) {
    uint64_t size = dtype_size(side->dtype);
    for (uint64_t done = 0; done < count * size;) {
        struct read_request request = {column_extent(&side->snapshot->columns[side->field], sample,
                                                     first * size + done, count * size - done),
                                       side->values + at * size + done, sample};
        if (!buffer_append(&side->requests, &request, sizeof request))
            return FAIL_MEMORY(err);
        done += request.extent.length;
    }
    return CODE_OK;
}

static int compare_sample(struct comparison *comparison, uint64_t sample, struct error *err) {
    const uint64_t *shapes[2];
    uint64_t samples[2], count = 0;
    uint32_t ranks[2];
    for (size_t i = LEFT; i <= RIGHT; i++) {
        const struct side *side = &comparison->sides[i];
        samples[i] = join_side_sample(comparison->join, i, sample);
        if (samples[i] == NO_SAMPLE ||
            column_lacks(&side->snapshot->columns[side->field], samples[i]))
            return CODE_OK;
        shapes[i] = snapshot_shape(side->snapshot, side->field, samples[i]);
        ranks[i] = side->snapshot->schema->fields[side->field].rank;
    }
    if (ranks[LEFT] != ranks[RIGHT] ||
        (ranks[LEFT] && memcmp(shapes[LEFT], shapes[RIGHT], ranks[LEFT] * sizeof count) != 0)) {
        char how[256];
        snprintf(how, sizeof how, " (it is %.100s and %.100s)",
                 phrase_shape(shapes[LEFT], ranks[LEFT]).text,
                 phrase_shape(shapes[RIGHT], ranks[RIGHT]).text);
        return differ(comparison, sample, how, err);
    }
    tensor_bytes(DTYPE_U8, shapes[LEFT], ranks[LEFT], &count);
    for (uint64_t done = 0, some; done < count; done += some) {
        if (comparison->values == VALUES_AT_ONCE || comparison->run_count == RUNS_AT_ONCE)
            TRY(compare_waiting(comparison, err));
        some = min_u64(count - done, VALUES_AT_ONCE - comparison->values);
        for (size_t i = LEFT; i <= RIGHT; i++)
            TRY(request_values(&comparison->sides[i], samples[i], done, some, comparison->values,
                               err));
        comparison->values += some;
        comparison->runs[comparison->run_count++] = (struct run){sample, comparison->values};
    }
    return CODE_OK;
}

static int compare_samples(struct comparison *comparison, const uint32_t *order,
                           struct error *err) {
    uint64_t samples = comparison->join->composite.snapshot->samples;
    for (uint64_t i = 0; i < samples; i++) {
        TRY(compare_sample(comparison, order ? order[i] : i, err));
        TRY(task_advance(i, samples, err));
    }
    return compare_waiting(comparison, err);
}

static int compare_field(const struct join *join, const size_t fields[2], struct error *err) {
    struct comparison comparison = {.join = join,
                                    .runs = malloc(RUNS_AT_ONCE * sizeof(struct run))};
    uint32_t *order = NULL;
    for (size_t i = LEFT; i <= RIGHT; i++) {
        struct side *side = &comparison.sides[i];
        side->snapshot = join->parts[i].snapshot;
        side->field = fields[i];
        side->dtype = side->snapshot->schema->fields[side->field].dtype;
        side->values = malloc(VALUES_AT_ONCE * WIDEST_VALUE);
        block_reader_open(&side->reader, side->snapshot->origin.blocks, false);
    }
    int code = comparison.runs && comparison.sides[LEFT].values && comparison.sides[RIGHT].values
                   ? storage_order_samples(join->composite.snapshot, &order, err)
                   : FAIL_MEMORY(err);
    if (code == CODE_OK)
        code = compare_samples(&comparison, order, err);
    for (size_t i = LEFT; i <= RIGHT; i++) {
        block_reader_close(&comparison.sides[i].reader);
        buffer_free(&comparison.sides[i].requests);
        free(comparison.sides[i].values);
    }
    free(comparison.runs);
    free(order);
    return code;
}

int join_compare_shared(const struct join *join, struct error *err) {
    size_t fields[2];
    for (fields[RIGHT] = 0; fields[RIGHT] < join->parts[RIGHT].snapshot->schema->field_count;
         fields[RIGHT]++)
        if (join_shares_field(join, fields[RIGHT], &fields[LEFT]))
            TRY(compare_field(join, fields, err));
    return CODE_OK;
}
