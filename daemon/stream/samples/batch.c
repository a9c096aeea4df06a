/* Each part fills its share of every field's rows, wherever the samples begin and end, so that even
 * a batch of one clip uses all threads. */
#include "daemon/base/guard.h"
#include "daemon/kernels/gather.h"
#include "daemon/stream/samples/patch.h"
#include "daemon/stream/samples/samples.h"
#include "proto/dtype.h"

#include <assert.h>
#include <string.h>

struct task {
    struct samples *samples;
    struct members members;
    unsigned part;
    uint8_t *slot;
    _Atomic int *patience;
    const struct held_batch *batch; /* NULL for the maps. */
    uint32_t member;                /* That is being read. */
    uint64_t sample;
};

/* A field, as rows. Those of a stacked field are its elements, unless it is combined. */
struct target {
    const struct served *served;
    uint64_t row_elements;
    uint64_t first, end; /* This part's. */
};

/* Rows of one sample that stand together in the batch. */
struct row_range {
    uint64_t at;         /* In the batch. */
    uint64_t first, end; /* In the sample, with its padding. */
    uint64_t length;     /* The sample's, without. */
    bool counts;         /* The sample is no repeat. */
};

static void pad(const struct collation *collation, uint8_t *out, uint64_t elements) {
    size_t size = dtype_size(collation->cast.to), total = elements * size;
    if (memcmp(collation->padding, (uint8_t[sizeof collation->padding]){0}, size) == 0)
        memset(out, 0, total);
    else
        for (size_t at = 0; at < total; at += size)
            memcpy(out + at, collation->padding, size);
}

static void write_positions(const struct task *task, const struct served *served,
                            struct row_range range, uint64_t real) {
    uint64_t *ids = (uint64_t *)(task->slot + served->layouts[LAYOUT(POSITION_IDS)].offset);
    uint8_t *mask = task->slot + served->layouts[LAYOUT(LOSS_MASK)].offset + range.at;
    uint64_t rows = range.end - range.first;
    for (uint64_t i = 0; i < rows; i++)
        ids[range.at + i] = range.first + i;
    memset(mask, range.counts, real);
    memset(mask + real, 0, rows - real);
}

static int fill_range(const struct task *task, const struct target *target, struct row_range range,
                      struct error *err) {
    uint64_t first = max_u64(range.at, target->first);
    uint64_t end = min_u64(range.at + (range.end - range.first), target->end);
    if (first >= end)
        return CODE_OK;
    range.first += first - range.at;
    range.end = range.first + (end - first);
    range.at = first;

    const struct samples *samples = task->samples;
    const struct collation *collation = &target->served->collation;
    struct field_reader reader = {
        samples->snapshot, collation->field, task->sample, task->patience, NULL, NULL};
    uint64_t width = target->row_elements, row_bytes = width * dtype_size(collation->cast.to);
    uint64_t real = min_u64(range.end, max_u64(range.length, range.first)) - range.first;
    if (target->served->writes_layouts)
        write_positions(task, target->served, range, real);
    if (samples->source.receives)
        return CODE_OK;
    const struct pick *pick = target->served->pick;
    uint64_t stride = row_bytes * pick_width(pick), gap = stride - row_bytes;
    uint8_t *out = task->slot + target->served->spot.offset + range.at * stride;
    if (!pick->place) /* For all members, whose lengths are equal. */
        pad(collation, out + real * stride, (end - first - real) * width * pick_width(pick));
    out += pick->place * row_bytes;
    if (real * width == 0)
        return CODE_OK;
    if (task->batch)
        held_batch_point(task->batch, samples, task->member,
                         (size_t)(target->served - samples->fields), &reader);
    if (collation->patched)
        return patch_copy(&reader, collation->patch, collation->cast, range.first, real, out, gap,
                          err);
    if (gap)
        return field_reader_spread_rows(&reader, collation->cast, range.first, real, width, out,
                                        gap, err);
    return field_reader_admit_and_copy(&reader, collation->cast, range.first * width, real * width,
                                       out, err);
}

/* Of 2 * size equal chunks, a context rank gets its own and its mirror image. */
static int fill_sequence(const struct task *task, const struct target *target,
                         struct row_range whole, struct error *err) {
    const struct shaping *shaping = &task->samples->shaping;
    uint64_t chunks = 2 * (uint64_t)shaping->context_size, chunk = whole.end / chunks;
    if (shaping->context_size == 1)
        return fill_range(task, target, whole, err);
    const uint64_t ours[] = {shaping->context_rank, chunks - 1 - shaping->context_rank};
    for (size_t i = 0; i < COUNT_OF(ours); i++, whole.at += chunk) {
        whole.first = ours[i] * chunk;
        whole.end = whole.first + chunk;
        TRY(fill_range(task, target, whole, err));
    }
    return CODE_OK;
}

static int fill_field(struct task *task, const struct served *served, struct error *err) {
    const struct samples *samples = task->samples;
    const struct members *members = &task->members;
    const struct collation *collation = &served->collation;
    struct shape shape = collation_shape(collation, &samples->shaping,
                                         member_field_id(samples, members, collation, 0));
    bool stacked = collation->joining == JOIN_STACK;
    bool by_elements = stacked && !served->pick->members;
    uint64_t stacked_rows =
        by_elements ? shape_elements(&shape, 0) : tensor_rows(shape.dims, shape.rank);
    struct sequences sequences = {.rows = stacked_rows * members->count};
    if (!stacked)
        sequences = samples_sequences(samples, collation, members);
    struct target target = {served, by_elements ? 1 : shape_elements(&shape, 1),
                            sequences.rows * task->part / samples->source.parts,
                            sequences.rows * (task->part + 1) / samples->source.parts};
    assert(samples->source.receives ||
           sequences.rows * target.row_elements * pick_width(served->pick) <= served->spot.room);

    for (uint64_t i = 0, at = 0; i < members->count && at < target.end; i++) {
        task->member = (uint32_t)i;
        task->sample = member_field_id(samples, members, collation, task->member);
        struct row_range whole = {.at = at, .counts = i < members->valid};
        if (stacked) {
            at += whole.end = whole.length = stacked_rows;
            TRY(fill_range(task, &target, whole, err));
            continue;
        }
        whole.length = collation_length(collation, &samples->shaping, task->sample);
        whole.end = sequences_padded(collation, &sequences, whole.length);
        at += whole.end / samples->shaping.context_size;
        TRY(fill_sequence(task, &target, whole, err));
    }
    return CODE_OK;
}

static int fill_fields(void *context, struct error *err) {
    struct task *task = context;
    for (size_t i = 0; i < task->samples->picks.count; i++)
        TRY(fill_field(task, &task->samples->fields[i], err));
    return CODE_OK;
}

static int fill_part(struct samples *samples, const struct assignment *job, struct error *err) {
    struct task task = {.samples = samples,
                        .members = samples_members(samples, samples->schedule, job->step),
                        .part = job->part,
                        .slot = job->slot,
                        .patience = job->patience};
    assert(task.members.count <= samples->most);
    if (job->from_cache)
        TRY(samples_hold(samples, job->part, job->step, &task.batch, err));
    if (job->part == 0)
        samples_write_labels(samples, &task.members, job->step, job->slot);
    int code = guard_run(fill_fields, &task, err);
    gather_finish();
    return snapshot_blame(samples->snapshot, task.sample, code, err);
}

int samples_make_batch(struct batch_source *source, const struct assignment *assignment,
                       struct error *err) {
    int code = fill_part((struct samples *)source, assignment, err);
    if (!fill_must_wait(code) && source->cache_client)
        samples_pass((struct samples *)source, assignment->part, assignment->step);
    return code;
}
