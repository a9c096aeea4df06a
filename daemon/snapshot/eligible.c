#include "daemon/snapshot/eligible.h"

#include "daemon/base/task.h"
#include "daemon/dataset/reader.h"
#include "daemon/snapshot/storage_order.h"
#include "proto/dtype.h"

#include <stdlib.h>
#include <string.h>

#define ELIGIBLE_LAYOUT 1
#define ROWS_AT_ONCE 4096

static int compare_values(const void *a, const void *b) {
    int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;
    return (x > y) - (x < y);
}

static int compare_ignores(const void *a, const void *b) {
    size_t x = ((const struct ignore *)a)->field, y = ((const struct ignore *)b)->field;
    return (x > y) - (x < y);
}

static int take_ignore(struct ignore *ignore, const struct schema *schema,
                       Wire__OpenStream__Ignore *request, struct error *err) {
    TRY(schema_find(schema, request->field.data, request->field.len, &ignore->field, err));
    const struct field *field = &schema->fields[ignore->field];
    if (dtype_is_float(field->dtype))
        return FAIL(err, CODE_INVALID, "`ignore` needs a field of integers, and %s is %s",
                    quote(field->name).text, dtype_name(field->dtype));
    if (request->n_values > MAX_IGNORED_VALUES)
        return FAIL(err, CODE_INVALID, "`ignore` lists %zu values of %s; the limit is %zu",
                    request->n_values, quote(field->name).text, MAX_IGNORED_VALUES);
    ignore->values = request->values;
    ignore->count = 0;
    if (request->n_values)
        qsort(ignore->values, request->n_values, sizeof(int64_t), compare_values);
    for (size_t i = 0; i < request->n_values; i++)
        if (i == 0 || ignore->values[i] != ignore->values[ignore->count - 1])
            ignore->values[ignore->count++] = ignore->values[i];
    return CODE_OK;
}

int filter_init(struct filter *filter, const struct schema *schema,
                const Wire__OpenStream__Rows *request, struct error *err) {
    Wire__OpenStream__Ignore *const *ignores = request->ignore;
    size_t count = request->n_ignore;
    *filter = (struct filter){.ignores = calloc(count + 1, sizeof(struct ignore)),
                              .skip_first = request->skip_first};
    if (filter->skip_first)
        filter->hash = hash_bytes(&filter->skip_first, sizeof filter->skip_first);
    if (!filter->ignores)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < count; i++) {
        TRY(take_ignore(&filter->ignores[filter->count], schema, ignores[i], err));
        filter->count += filter->ignores[filter->count].count > 0;
    }
    qsort(filter->ignores, filter->count, sizeof(struct ignore), compare_ignores);
    for (size_t i = 0; i < filter->count; i++) {
        const struct ignore *ignore = &filter->ignores[i];
        const char *name = schema->fields[ignore->field].name;
        if (i && ignore->field == ignore[-1].field)
            return FAIL(err, CODE_INVALID, "`ignore` names field %s twice", quote(name).text);
        struct hash parts[] = {filter->hash, hash_bytes(name, strlen(name)),
                               hash_bytes(ignore->values, ignore->count * sizeof(int64_t))};
        filter->hash = hash_bytes(parts, sizeof parts);
    }
    return CODE_OK;
}

void filter_destroy(struct filter *filter) {
    free(filter->ignores);
    *filter = (struct filter){0};
}

struct build {
    struct eligible *eligible;

    const struct snapshot *snapshot;
    size_t field;
    const struct subset *subset;
    const struct filter *filter;
    bool as_stored;
    uint64_t sample, done;
    uint32_t *order;
    struct block_reader reader;
};

/* Adds rows to the last run if they continue it. */
static int add_rows(struct eligible *eligible, struct run run, uint64_t count, struct error *err) {
    struct table *table = &eligible->table;
    if ((eligible->run_count + 2) * sizeof run > table->size)
        TRY(table_resize(table, 2 * table->size, err));
    struct run *next = (struct run *)table->data + eligible->run_count;
    uint64_t length = eligible->run_count ? eligible->rows - next[-1].start : 0;
    if (!length || next[-1].sample != run.sample || next[-1].row + length != run.row ||
        next[-1].position + length != run.position) {
        run.start = eligible->rows;
        *next = run;
        eligible->run_count++;
    }
    eligible->rows += count;
    return CODE_OK;
}

static int mark_ignored(struct build *build, const struct ignore *ignore, uint64_t row,
                        size_t count, bool *ignored, struct error *err) {
    uint32_t dtype = build->snapshot->schema->fields[ignore->field].dtype;
    size_t size = dtype_size(dtype);
    for (size_t done = 0; done < count;) {
        struct extent extent =
            column_extent(&build->snapshot->columns[ignore->field], build->sample,
                          (row + done) * size, (count - done) * size);
        const uint8_t *bytes;
        TRY(block_reader_get(&build->reader, &extent, &bytes, err));
        for (size_t at = 0; at < extent.length; at += size, done++) {
            int64_t value = dtype_load_integer(dtype, bytes + at, size);
            if (value >= ignore->values[0] && value <= ignore->values[ignore->count - 1] &&
                bsearch(&value, ignore->values, ignore->count, sizeof value, compare_values))
                ignored[done] = true;
        }
    }
    return CODE_OK;
}

static int add_filtered(struct build *build, struct run run, uint64_t count, struct error *err) {
    uint64_t skip = build->filter->skip_first;
    skip = min_u64(skip - min_u64(skip, run.row), count);
    run.row += skip;
    run.position += skip;
    count -= skip;
    if (build->filter->count == 0)
        return count ? add_rows(build->eligible, run, count, err) : CODE_OK;
    for (uint64_t done = 0; done < count; done += ROWS_AT_ONCE) {
        TRY(task_advance(build->done, build->snapshot->samples, err));
        bool ignored[ROWS_AT_ONCE];
        size_t step = min_u64(count - done, ROWS_AT_ONCE);
        memset(ignored, 0, step);
        for (size_t i = 0; i < build->filter->count; i++)
            TRY(mark_ignored(build, &build->filter->ignores[i], run.row + done, step, ignored,
                             err));
        for (size_t first = 0, end = 0; first < step; first = ++end) {
            while (end < step && !ignored[end])
                end++;
            struct run kept = {0, run.sample, run.row + done + first, run.position + done + first};
            if (end > first)
                TRY(add_rows(build->eligible, kept, end - first, err));
        }
    }
    return CODE_OK;
}

static int add_samples(struct build *build, struct error *err) {
    const struct snapshot *snapshot = build->snapshot;
    uint32_t rank = snapshot->schema->fields[build->field].rank;
    if (build->as_stored)
        TRY(storage_order_samples(snapshot, &build->order, err));
    for (; build->done < snapshot->samples; build->done++) {
        uint64_t sample = build->sample = build->order ? build->order[build->done] : build->done;
        if (!subset_has(build->subset, sample))
            continue;
        TRY(task_advance(build->done, snapshot->samples, err));
        struct run run = {.sample = sample};
        uint64_t *kept;
        size_t words = snapshot_kept(snapshot, build->field, sample, &kept);
        if (words == 0) {
            uint64_t rows = tensor_rows(snapshot_shape(snapshot, build->field, sample), rank);
            TRY(add_filtered(build, run, rows, err));
            continue;
        }
        for (const uint64_t *end = kept + words; kept < end; run.row += kept[1], kept += 2) {
            run.position = kept[0];
            TRY(add_filtered(build, run, kept[1], err));
        }
    }
    return CODE_OK;
}

static int build_table(void *context, struct error *err) {
    struct build *build = context;
    struct eligible *eligible = build->eligible;
    struct table *table = &eligible->table;
    TRY(table_create(table, build->snapshot->origin.tables, 64 * KIB, err));
    block_reader_open(&build->reader, build->snapshot->origin.blocks, false);
    int code = add_samples(build, err);
    block_reader_close(&build->reader);
    free(build->order);
    if (code != CODE_OK)
        return snapshot_blame(build->snapshot, build->sample, code, err);
    TRY(table_resize(table, (eligible->run_count + 1) * sizeof(struct run), err));
    ((struct run *)table->data)[eligible->run_count] = (struct run){.start = eligible->rows};
    return CODE_OK;
}

void eligible_take_runs(struct eligible *eligible) {
    eligible->runs = eligible->table.data;
    eligible->run_count = eligible->table.size / sizeof(struct run) - 1;
    eligible->rows = eligible->runs[eligible->run_count].start;
}

int eligible_open(struct eligible *eligible, const struct snapshot *snapshot, size_t field,
                  const struct subset *subset, const struct filter *filter, bool as_stored,
                  struct error *err) {
    as_stored &= snapshot->origin.blocks->read_bytes > 0;
    /* With a filter, streams of any fields that line up with it share one table. */
    if (filter->count)
        field = filter->ignores[0].field;
    struct {
        uint64_t layout, field;
        struct hash subset, filter;
    } details = {ELIGIBLE_LAYOUT, field, subset->hash, filter->hash};
    struct build build = {eligible, snapshot, field, subset, filter, as_stored, 0, 0, NULL, {0}};

    *eligible = (struct eligible){0};
    if (snapshot->uniform && !subset->bits && !filter->count && !filter->skip_first) {
        eligible->stride =
            tensor_rows(snapshot_shape(snapshot, field, 0), snapshot->schema->fields[field].rank);
        eligible->rows = eligible->stride * snapshot->samples;
        return CODE_OK;
    }
    eligible->recipe =
        snapshot_recipe(snapshot, as_stored ? "stored rows" : "rows", &details, sizeof details);
    TRY(table_obtain(&eligible->table, snapshot->origin.tables, eligible->recipe,
                     filter->count ? "filtering the rows" : "listing the rows", build_table, &build,
                     err));
    eligible_take_runs(eligible);
    return CODE_OK;
}

void eligible_close(struct eligible *eligible) {
    table_close(&eligible->table);
}
