/* Fills a batch in groups of rows, one stage at a time over the group, so that the cache misses of
 * different rows overlap: place in the window, run of eligible rows, address, copy.
 *
 * A block enters its lane's window when the first of its rows is wanted. That is when its pages are
 * read in and verified; nothing is copied from a block that has not been admitted. */
#include "daemon/store/guard.h"
#include "daemon/store/reader.h"
#include "daemon/stream/gather.h"
#include "daemon/stream/rows.h"
#include "proto/dtype.h"

#include <string.h>

#define GROUP WINDOW_MAX_PLACES

/* Gathers neighbouring extents into one, to save system calls on small samples. */
struct admission {
    struct rows *rows;
    bool merge;
    struct extent pending;
};

static int admit_pending(struct admission *admission, struct error *err) {
    struct extent extent = admission->pending;
    admission->pending.length = 0;
    return extent.length
               ? segments_admit(&admission->rows->dataset->segments, &extent, CHECK_IF_NEW, err)
               : CODE_OK;
}

static int admit_extent(struct admission *admission, struct extent extent, struct error *err) {
    struct extent *pending = &admission->pending;
    uint32_t end = pending->offset + pending->length;
    if (pending->length && pending->segment == extent.segment && pending->page == extent.page &&
        extent.offset >= end && extent.offset - end < CHUNK_PAGE) {
        pending->length = extent.offset + extent.length - pending->offset;
        return CODE_OK;
    }
    TRY(admit_pending(admission, err));
    *pending = extent;
    return admission->merge ? CODE_OK : admit_pending(admission, err);
}

/* Admits one field of the eligible rows [first, end), which start in `run`. */
static int admit_field(struct admission *admission, const struct row_field *field,
                       const struct run *run, uint64_t first, uint64_t end, struct error *err) {
    struct rows *rows = admission->rows;
    const struct column *column = &rows->manifest->columns[field->field];
    for (; first < end; first = (++run)->start) {
        uint64_t offset = (run->row + first - run->start) * field->in_bytes;
        uint64_t left = (min_u64(end, run[1].start) - first) * field->in_bytes;
        while (left) {
            struct extent extent = column_extent(column, run->sample, offset, left);
            int code = admit_extent(admission, extent, err);
            if (code != CODE_OK)
                return reader_blame(rows->dataset, MANIFEST_KEY(rows->manifest, run->sample), code,
                                    err);
            offset += extent.length;
            left -= extent.length;
        }
    }
    return admit_pending(admission, err);
}

static int admit_block(struct rows *rows, struct lane *lane, uint64_t index, struct error *err) {
    struct block_span span = window_block(&lane->epoch, &lane->window, index);
    uint64_t first = span.row + span.begin, end = span.row + span.end;
    const struct run *runs = rows->eligible.runs;
    const struct run *run = run_holding(runs, rows->eligible.run_count, first), *last = run;
    while (last[1].start < end)
        last++;
    for (size_t i = 0; !rows->source.receives && i < rows->field_count; i++) {
        struct admission merged = {rows, true, {0}}, single = {rows, false, {0}};
        /* After a failure, go again sample by sample to name the one at fault. */
        if (admit_field(&merged, &rows->fields[i], run, first, end, NULL) != CODE_OK)
            TRY(admit_field(&single, &rows->fields[i], run, first, end, err));
    }
    lane->blocks[index] =
        (struct block){span.row, (uint64_t)(run - runs), (uint64_t)(last - run) + 1};
    return CODE_OK;
}

static void enter_window(const struct rows *rows, struct lane *lane, unsigned number,
                         uint64_t epoch, uint64_t step) {
    bool same_epoch = lane->window.steps && lane->epoch.number == epoch;
    if (same_epoch && step - lane->window.first_step < lane->window.steps)
        return;
    if (!same_epoch)
        epoch_init(&lane->epoch, &rows->order, epoch);
    epoch_window(&lane->epoch, number, step, &lane->window);
    memset(lane->blocks, 0, lane->block_count * sizeof *lane->blocks);
}

struct group {
    size_t count;
    uint64_t at; /* The first row's index in this rank's batch. */
    uint64_t samples[GROUP], rows[GROUP], positions[GROUP];
};

static void find_uniform_rows(uint64_t stride, struct lane *lane, const struct place *places,
                              struct group *group) {
    for (size_t i = 0; i < group->count; i++) {
        struct block *block = &lane->blocks[places[i].block];
        if (block->runs == 0)
            *block = (struct block){window_block(&lane->epoch, &lane->window, places[i].block).row,
                                    0, 1};
        group->samples[i] = (block->row + places[i].offset) / stride;
        group->rows[i] = group->positions[i] = (block->row + places[i].offset) % stride;
    }
}

static int find_rows(struct rows *rows, struct lane *lane, const struct place *places,
                     struct group *group, struct error *err) {
    if (rows->eligible.stride) {
        find_uniform_rows(rows->eligible.stride, lane, places, group);
        return CODE_OK;
    }
    for (size_t i = 0; i < group->count; i++)
        if (lane->blocks[places[i].block].runs == 0)
            TRY(admit_block(rows, lane, places[i].block, err));
    for (size_t i = 0; i < group->count; i++) {
        struct block block = lane->blocks[places[i].block];
        uint64_t row = block.row + places[i].offset;
        const struct run *run = run_holding(rows->eligible.runs + block.run, block.runs, row);
        group->samples[i] = run->sample;
        group->rows[i] = run->row + (row - run->start);
        group->positions[i] = run->position + (row - run->start);
    }
    return CODE_OK;
}

/* A row that is larger than a chunk lies in several. */
static void copy_split_row(struct rows *rows, const struct row_field *field, uint64_t sample,
                           uint64_t row, uint8_t *out) {
    size_t in_size = dtype_size(field->cast.from), out_size = dtype_size(field->cast.to);
    for (uint64_t done = 0; done < field->in_bytes;) {
        struct extent extent = column_extent(&rows->manifest->columns[field->field], sample,
                                             row * field->in_bytes + done, field->in_bytes - done);
        const uint8_t *in = segments_bytes(&rows->dataset->segments, &extent);
        gather_rows(&(struct gather){field->cast, out + done / in_size * out_size, &in, 1,
                                     extent.length / in_size});
        done += extent.length;
    }
}

static void copy_field(struct rows *rows, const struct row_field *field, const struct group *group,
                       uint8_t *slot) {
    const struct column *column = &rows->manifest->columns[field->field];
    uint8_t *out = slot + field->offset + group->at * field->out_bytes;
    const uint8_t *addresses[GROUP];
    bool whole = true;
    for (size_t i = 0; i < group->count; i++) {
        struct extent extent = column_extent(column, group->samples[i],
                                             group->rows[i] * field->in_bytes, field->in_bytes);
        addresses[i] = segments_bytes(&rows->dataset->segments, &extent);
        whole &= extent.length == field->in_bytes;
    }
    if (whole)
        gather_rows(&(struct gather){field->cast, out, addresses, group->count, field->elements});
    for (size_t i = 0; !whole && i < group->count; i++)
        copy_split_row(rows, field, group->samples[i], group->rows[i], out + i * field->out_bytes);
}

struct task {
    struct rows *rows;
    unsigned part;
    uint64_t epoch, step;
    uint8_t *slot;
};

static int fill_lane(const struct task *task, unsigned index, struct slice slice,
                     struct error *err) {
    struct rows *rows = task->rows;
    struct lane *lane = &rows->lanes[index];
    unsigned number = rows->first_lane + index;
    uint64_t slot = max_u64(order_lane_start(&rows->order, number), slice.first_slot);
    uint64_t end =
        min_u64(order_lane_start(&rows->order, number + 1), slice.first_slot + slice.slots);
    enter_window(rows, lane, number, task->epoch, task->step);

    for (; slot < end; slot += GROUP) {
        struct place places[GROUP];
        struct group group;
        group.count = min_u64(end - slot, GROUP);
        group.at = slot - slice.first_slot;
        window_places(&lane->epoch, &lane->window, task->step, slot, group.count, places);
        TRY(find_rows(rows, lane, places, &group, err));
        size_t at = group.at * sizeof(int64_t), size = group.count * sizeof(int64_t);
        memcpy(task->slot + rows->ids_offset + at, group.samples, size);
        memcpy(task->slot + rows->positions_offset + at, group.positions, size);
        for (size_t i = 0; i < rows->field_count; i++)
            if (rows->fields[i].in_bytes && !rows->source.receives)
                copy_field(rows, &rows->fields[i], &group, task->slot);
    }
    return CODE_OK;
}

static int fill_part(void *context, struct error *err) {
    const struct task *task = context;
    const struct source *source = &task->rows->source;
    struct slice slice = source->slice(source, task->step);
    unsigned lanes = task->rows->lane_count;
    for (unsigned i = task->part * lanes / source->parts;
         i < (task->part + 1) * lanes / source->parts; i++)
        TRY(fill_lane(task, i, slice, err));
    return CODE_OK;
}

int rows_fill(struct source *source, unsigned part, uint64_t epoch, uint64_t step, uint8_t *slot,
              struct error *err) {
    struct task task = {(struct rows *)source, part, epoch, step, NULL};
    task.slot = slot;
    int code = guard_run(fill_part, &task, err);
    gather_finish();
    return code;
}
