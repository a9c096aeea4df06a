/* Fills a batch in groups of rows, one stage at a time over the group, so that the cache misses of
 * different rows overlap: place in the window, run of eligible rows, address, copy.
 *
 * From the maps, a block enters its lane's window when the first of its rows is wanted. That is
 * when its pages are verified; but rows of a page or more are verified just after they are
 * copied, which saves fetching them twice. From cached blocks, a part first makes sure that all of
 * its rows are there. */
#include "daemon/base/guard.h"
#include "daemon/kernels/decode.h"
#include "daemon/kernels/gather.h"
#include "daemon/stream/field_reader.h"
#include "daemon/stream/rows/rows.h"
#include "proto/dtype.h"

#include <string.h>

#define GROUP WINDOW_MAX_PLACES
#define STAYS_IN_CACHE (256 * KIB)

/* Gathers neighbouring extents into one, to save system calls on small samples. */
struct admission {
    struct rows *rows;
    _Atomic int *patience;
    bool *unverified;
    bool merge;
    struct extent pending;
};

static int admit_pending(struct admission *admission, struct error *err) {
    struct extent extent = admission->pending;
    admission->pending.length = 0;
    struct block_source *blocks = admission->rows->snapshot->origin.blocks;
    return extent.length
               ? blocks->ops->map(blocks, &extent, admission->patience, admission->unverified, err)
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
    const struct column *column = &rows->snapshot->columns[field->field];
    for (; first < end; first = (++run)->start) {
        uint64_t offset = (run->row + first - run->start) * field->in_bytes;
        uint64_t left = (min_u64(end, run[1].start) - first) * field->in_bytes;
        while (left) {
            struct extent extent = column_extent(column, run->sample, offset, left);
            int code = admit_extent(admission, extent, err);
            if (code != CODE_OK)
                return snapshot_blame(rows->snapshot, run->sample, code, err);
            offset += extent.length;
            left -= extent.length;
        }
    }
    return admit_pending(admission, err);
}

static bool is_verified_in_copy(const struct row_field *field) {
    return field->in_bytes >= CHUNK_PAGE;
}

static int admit_block(struct rows *rows, struct lane *lane, uint64_t index, _Atomic int *patience,
                       struct error *err) {
    struct block_span span = window_block(&lane->epoch, &lane->window, index);
    span.row += rows->first_row;
    uint64_t first = span.row + span.begin, end = span.row + span.end;
    const struct run *runs = rows->eligible.runs;
    const struct run *run = run_holding(runs, rows->eligible.run_count, first), *last = run;
    while (last[1].start < end)
        last++;
    for (size_t i = 0; patience && i < rows->field_count; i++) {
        bool *unverified = is_verified_in_copy(&rows->fields[i]) ? &lane->unverified : NULL;
        struct admission merged = {rows, patience, unverified, true, {0}},
                         single = {rows, patience, unverified, false, {0}};
        int code = admit_field(&merged, &rows->fields[i], run, first, end, NULL);
        if (code == CODE_NOT_CACHED)
            return code;
        /* After a failure, go again sample by sample to name the one at fault. */
        if (code != CODE_OK)
            TRY(admit_field(&single, &rows->fields[i], run, first, end, err));
    }
    lane->blocks[index] =
        (struct block){span.row, (uint64_t)(run - runs), (uint64_t)(last - run) + 1};
    return CODE_OK;
}

static void enter_window(const struct rows *rows, struct lane *lane, const struct assignment *job) {
    bool same_epoch = lane->window.steps && lane->epoch.number == job->epoch;
    if (same_epoch && job->step - lane->window.first_step < lane->window.steps &&
        lane->from_cache == job->from_cache)
        return;
    if (!same_epoch)
        epoch_init(&lane->epoch, &rows->order, job->epoch);
    epoch_window(&lane->epoch, lane->number, job->step, &lane->window);
    lane->from_cache = job->from_cache;
    lane->unverified = false;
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
                     _Atomic int *patience, struct group *group, struct error *err) {
    if (rows->eligible.stride) {
        find_uniform_rows(rows->eligible.stride, lane, places, group);
        return CODE_OK;
    }
    for (size_t i = 0; i < group->count; i++)
        if (lane->blocks[places[i].block].runs == 0)
            TRY(admit_block(rows, lane, places[i].block, patience, err));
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

static void copy_rows(const struct rows *rows, const struct row_field *field,
                      const struct group *group, const uint8_t *const *addresses, uint8_t *slot) {
    uint8_t *out = slot + field->offset + group->at * field->stride;
    size_t gap = field->stride - field->out_bytes;
    if (!rows->snapshot->schema->fields[field->field].encoding) {
        gather_rows(
            &(struct gather){field->cast, out, addresses, group->count, field->elements, gap});
        return;
    }
    const struct encoding *encodings[GROUP];
    for (size_t i = 0; i < group->count; i++)
        encodings[i] = snapshot_encoding(rows->snapshot, field->field, group->samples[i]);
    decode_rows(&(struct decoding){field->cast.to, out, addresses, encodings, group->count, gap});
}

static void copy_field(struct rows *rows, const struct row_field *field, const struct group *group,
                       uint8_t *slot) {
    const struct column *column = &rows->snapshot->columns[field->field];
    uint8_t *out = slot + field->offset + group->at * field->stride;
    const uint8_t *addresses[GROUP];
    struct extent extents[GROUP];
    bool whole = true;
    for (size_t i = 0; i < group->count; i++) {
        extents[i] = column_extent(column, group->samples[i], group->rows[i] * field->in_bytes,
                                   field->in_bytes);
        whole &= extents[i].length == field->in_bytes;
    }
    if (whole) {
        struct block_source *blocks = rows->snapshot->origin.blocks;
        blocks->ops->locate(blocks, extents, group->count, addresses);
        copy_rows(rows, field, group, addresses, slot);
    }
    /* A row that is larger than a chunk lies in several. */
    for (size_t i = 0; !whole && i < group->count; i++) {
        struct field_reader reader = {rows->snapshot, field->field, group->samples[i],
                                      NULL,           NULL,         NULL};
        field_reader_copy(&reader, field->cast, group->rows[i] * field->elements, field->elements,
                          out + i * field->stride);
    }
}

static int verify_field(const struct rows *rows, const struct row_field *field,
                        const struct group *group, struct error *err) {
    const struct column *column = &rows->snapshot->columns[field->field];
    struct block_source *blocks = rows->snapshot->origin.blocks;
    for (size_t i = 0; i < group->count; i++) {
        for (uint64_t done = 0; done < field->in_bytes;) {
            struct extent extent =
                column_extent(column, group->samples[i], group->rows[i] * field->in_bytes + done,
                              field->in_bytes - done);
            int code = blocks->ops->verify(blocks, &extent, err);
            if (code != CODE_OK)
                return snapshot_blame(rows->snapshot, group->samples[i], code, err);
            done += extent.length;
        }
    }
    return CODE_OK;
}

static void copy_from_cache(const struct rows *rows, const struct lane *lane, size_t index,
                            const struct place *places, uint64_t first_slot,
                            const struct group *group, uint8_t *slot) {
    const struct row_field *field = &rows->fields[index];
    const uint8_t *addresses[GROUP];
    for (size_t i = 0; i < group->count; i++)
        addresses[i] = rows_cached_bytes(rows, lane, index, first_slot + i, places[i]);
    copy_rows(rows, field, group, addresses, slot);
}

struct task {
    struct rows *rows;
    const struct assignment *job;
    struct slice slice;
};

/* The last batch of one rank alone may be short. */
static uint64_t lane_end(const struct task *task, const struct lane *lane) {
    return min_u64(lane->first_slot + lane->slots, task->slice.first_slot + task->slice.slots);
}

static int await_lane(const struct task *task, struct lane *lane, struct error *err) {
    const struct assignment *job = task->job;
    TRY(rows_hold(task->rows, lane, job->epoch, job->step, err));
    const struct held_window *held = lane->held;
    int code = CODE_OK;
    for (uint64_t slot = lane->first_slot, end = lane_end(task, lane);
         held->ready < held->count && slot < end; slot += GROUP) {
        struct place places[GROUP];
        size_t count = min_u64(end - slot, GROUP);
        window_places(&held->epoch, &held->window, job->step, slot, count, places);
        TRY(note_wait(&code, rows_await(task->rows, lane, job->part, slot, places, count, err)));
    }
    return code;
}

static int fill_lane(const struct task *task, struct lane *lane, struct error *err) {
    struct rows *rows = task->rows;
    const struct assignment *job = task->job;
    if (!job->from_cache && lane->held)
        rows_drop_blocks(rows, lane);
    enter_window(rows, lane, job);

    const uint64_t verified_at_once = min_u64(divide_up(STAYS_IN_CACHE, rows->widest_bytes), GROUP);
    struct group group;
    for (uint64_t slot = lane->first_slot, end = lane_end(task, lane); slot < end;
         slot += group.count) {
        struct place places[GROUP];
        group.count = min_u64(end - slot, lane->unverified ? verified_at_once : GROUP);
        group.at = slot - task->slice.first_slot;
        window_places(&lane->epoch, &lane->window, job->step, slot, group.count, places);
        TRY(find_rows(rows, lane, places, job->patience, &group, err));
        size_t at = group.at * sizeof(int64_t), size = group.count * sizeof(int64_t);
        uint64_t *ids = (uint64_t *)(job->slot + rows->ids_offset + at);
        for (size_t i = 0; i < group.count; i++)
            ids[i] = rows->first_id + group.samples[i];
        memcpy(job->slot + rows->positions_offset + at, group.positions, size);
        for (size_t i = 0; i < rows->field_count && !rows->source.receives; i++) {
            if (rows->fields[i].in_bytes && job->from_cache)
                copy_from_cache(rows, lane, i, places, slot, &group, job->slot);
            else if (rows->fields[i].in_bytes)
                copy_field(rows, &rows->fields[i], &group, job->slot);
            if (lane->unverified && is_verified_in_copy(&rows->fields[i]))
                TRY(verify_field(rows, &rows->fields[i], &group, err));
        }
    }
    return CODE_OK;
}

static int fill_part(void *context, struct error *err) {
    const struct task *task = context;
    struct rows *rows = task->rows;
    unsigned first = task->job->part * rows->lane_count / rows->source.parts;
    unsigned end = (task->job->part + 1) * rows->lane_count / rows->source.parts;
    int code = CODE_OK;
    for (unsigned i = first; task->job->from_cache && i < end; i++)
        TRY(note_wait(&code, await_lane(task, &rows->lanes[i], err)));
    for (unsigned i = first; code == CODE_OK && i < end; i++)
        code = fill_lane(task, &rows->lanes[i], err);
    return code;
}

int rows_make_batch(struct batch_source *source, const struct assignment *assignment,
                    struct error *err) {
    struct task task = {(struct rows *)source, assignment, source->slice(source, assignment->step)};
    int code = guard_run(fill_part, &task, err);
    gather_finish();
    return code;
}
