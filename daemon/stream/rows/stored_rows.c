/* Lists remote rows in the order in which they are stored, so that a block of the list is one
 * request. A writer has dealt each part out, so such a block has rows of many samples. Local rows
 * of a mixture are dealt here, so that they mix as well. */
#include "daemon/base/task.h"
#include "daemon/stream/rows/rows.h"
#include "proto/frame.h"

#include <stdlib.h>
#include <string.h>

#define LAYOUT 1
#define MOST_SORTED ((size_t)1 << 20)
#define LOCAL_BLOCKS_DEALT 8192 /* Together, as a part of 1 GiB has. */

struct keyed_run {
    uint64_t key, count;
    struct run run;
};

struct sorting {
    const struct rows *rows;
    const struct row_field *field;
    uint64_t first, end, block_rows;
    struct table *table;
    struct buffer group; /* Of one part. */
    uint64_t part, runs, listed;
    struct hash hash;
};

static int compare_runs(const void *first, const void *second) {
    const struct keyed_run *a = first, *b = second;
    if (a->key != b->key)
        return a->key < b->key ? -1 : 1;
    return (a->run.start > b->run.start) - (a->run.start < b->run.start);
}

static int end_group(struct sorting *sorting, struct error *err) {
    struct keyed_run *group = sorting->group.data;
    size_t count = BUFFER_COUNT(sorting->group, struct keyed_run);
    size_t size = (sorting->runs + count + 1) * sizeof(struct run);
    if (size > sorting->table->size)
        TRY(table_resize(sorting->table, size + size / 4, err));
    if (count)
        qsort(group, count, sizeof *group, compare_runs);
    struct run *runs = (struct run *)sorting->table->data + sorting->runs;
    for (size_t i = 0; i < count; sorting->listed += group[i++].count) {
        runs[i] = group[i].run;
        runs[i].start = sorting->listed;
    }
    sorting->hash = hash_add(sorting->hash, hash_bytes(runs, count * sizeof *runs));
    sorting->runs += count;
    sorting->group.size = 0;
    return task_advance(sorting->listed, sorting->end - sorting->first, err);
}

/* Lowers `count` to the rows that lie together. */
static int add_run(struct sorting *sorting, struct keyed_run *keyed, struct error *err) {
    const struct snapshot *snapshot = sorting->rows->snapshot;
    struct block_source *blocks = snapshot->origin.blocks;
    uint64_t row_bytes = sorting->field->in_bytes, row = keyed->run.row;
    struct extent extent =
        column_extent(&snapshot->columns[sorting->field->field], keyed->run.sample, row * row_bytes,
                      keyed->count * row_bytes);
    struct stored_place place;
    TRY(blocks->ops->place(blocks, &extent, &place, err));
    if (place.is_remote) {
        keyed->key = place.offset;
        keyed->count = divide_up(place.length, row_bytes);
    } else {
        keyed->key = seed_derive(LAYOUT, keyed->run.start / sorting->block_rows);
        keyed->count =
            min_u64(keyed->count, sorting->block_rows - keyed->run.start % sorting->block_rows);
    }
    uint64_t part = place.is_remote ? extent.segment
                                    : MAX_SEGMENTS + keyed->run.start / sorting->block_rows /
                                                         LOCAL_BLOCKS_DEALT;
    if (part != sorting->part || BUFFER_COUNT(sorting->group, struct keyed_run) == MOST_SORTED)
        TRY(end_group(sorting, err));
    sorting->part = part;
    return buffer_append(&sorting->group, keyed, sizeof *keyed) ? CODE_OK : FAIL_MEMORY(err);
}

static int build_table(void *context, struct error *err) {
    struct sorting *sorting = context;
    const struct eligible *eligible = &sorting->rows->eligible;
    const struct run *run = run_holding(eligible->runs, eligible->run_count, sorting->first);
    uint64_t expected = (sorting->end - sorting->first) / sorting->block_rows + 2;
    TRY(table_create(sorting->table, sorting->rows->snapshot->origin.tables, expected * sizeof *run,
                     err));
    for (uint64_t row = sorting->first; row < sorting->end;) {
        uint64_t skip = row - run->start;
        struct keyed_run keyed = {0,
                                  min_u64(run[1].start, sorting->end) - row,
                                  {row, run->sample, run->row + skip, run->position + skip}};
        TRY(add_run(sorting, &keyed, err));
        row += keyed.count;
        run += row == run[1].start;
    }
    TRY(end_group(sorting, err));
    TRY(table_resize(sorting->table, (sorting->runs + 1) * sizeof *run, err));
    /* The run at the end has no rows, so it has room for the hash. */
    struct run *last = (struct run *)sorting->table->data + sorting->runs;
    *last = (struct run){.start = sorting->listed};
    memcpy(&last->sample, sorting->hash.bytes, sizeof last->sample);
    return CODE_OK;
}

int rows_sort_as_stored(struct rows *rows, uint64_t first, uint64_t count, uint64_t widest_bytes,
                        struct error *err) {
    struct eligible sorted = {0};
    struct sorting sorting = {.rows = rows,
                              .field = rows->fields,
                              .first = first,
                              .end = first + count,
                              .block_rows = rows_in_block(ORDER_BLOCK_BYTES, widest_bytes),
                              .table = &sorted.table};
    while (!sorting.field->in_bytes)
        if (++sorting.field == rows->fields + rows->field_count)
            return FAIL(err, CODE_INVALID,
                        "the rows of a remote dataset's served fields are all empty");
    /* A join goes by its widest remote field. */
    const struct column *columns = rows->snapshot->columns;
    for (const struct row_field *each = rows->fields; each < rows->fields + rows->field_count;
         each++)
        if (columns[each->field].is_remote &&
            each->in_bytes > sorting.field->in_bytes * columns[sorting.field->field].is_remote)
            sorting.field = each;
    const struct {
        uint64_t layout, field;
        struct hash listed;
    } details = {LAYOUT, sorting.field->field, rows->eligible.recipe};
    sorted.recipe = snapshot_recipe(rows->snapshot, "sorted rows", &details, sizeof details);
    int code = table_obtain(&sorted.table, rows->snapshot->origin.tables, sorted.recipe,
                            "listing the rows as they are stored", build_table, &sorting, err);
    buffer_free(&sorting.group);
    eligible_close(&rows->eligible);
    rows->eligible = sorted;
    TRY(code);
    eligible_take_runs(&rows->eligible);
    rows->layout_hash = rows->eligible.runs[rows->eligible.run_count].sample;
    rows->source.plan.layout_hash = wire_bytes(&rows->layout_hash, sizeof rows->layout_hash);
    return CODE_OK;
}
