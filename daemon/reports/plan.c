/* What a stream will do, as of its first epoch. */
#include "daemon/reports/report.h"
#include "daemon/stream/rows/rows.h"
#include "daemon/stream/samples/samples.h"
#include "proto/json.h"

#define BUCKETS_LISTED 1000
#define MOST_DIMS_LISTED 100000

static json_t *sample_key(const struct samples *samples, uint64_t sample) {
    return report_key(samples->snapshot->schema->key_kind, SNAPSHOT_KEY(samples->snapshot, sample));
}

/* An axis that the bucket leaves free is null. */
static json_t *shapes_json(const struct samples *samples, uint32_t bucket) {
    const struct pick *picks = samples->picks.list;
    json_t *shapes = json_object();
    int failed = 0;
    for (size_t i = 0; i < samples->picks.count; i += pick_width(&picks[i])) {
        struct shape found = samples_bucket_shape(samples, bucket, i);
        json_t *shape = json_array();
        for (size_t axis = 0; axis < found.rank; axis++)
            failed |=
                json_array_append_new(shape, found.dims[axis] == FREE_AXIS
                                                 ? json_null()
                                                 : json_integer(report_count(found.dims[axis])));
        failed |= json_object_set_new(shapes, picks[i].name, shape);
    }
    if (failed)
        json_decref(shapes);
    return failed ? NULL : shapes;
}

/* Buckets that get no step are listed first, so that no limit hides them. */
static json_t *buckets_json(const struct samples *samples, const struct bucketing *bucketing) {
    const struct schema *schema = samples->snapshot->schema;
    size_t most =
        min_u64(BUCKETS_LISTED, MOST_DIMS_LISTED / (schema->dim_count + 4 * schema->field_count));
    json_t *list = json_array();
    uint64_t unserved = 0, unserved_samples = 0;
    for (int served = 0; served < 2; served++) {
        for (uint32_t i = 0; i < bucketing->buckets; i++) {
            uint64_t steps = bucket_steps(bucketing, i), size = bucketing->sizes[i];
            uint64_t batch = bucket_batch(bucketing, i);
            if ((steps > 0) != served)
                continue;
            unserved += !served;
            unserved_samples += served ? 0 : size;
            if (json_array_size(list) < most)
                list = json_appended(
                    list, json_pack("{so so sI sI sI sI}", "shapes", shapes_json(samples, i),
                                    "first_key", sample_key(samples, samples->examples[i]),
                                    "samples", report_count(size), "steps", report_count(steps),
                                    "dropped", report_count(size - min_u64(size, steps * batch)),
                                    "global_batch_size", report_count(batch)));
        }
    }
    return json_pack("{sI sI sI so}", "bucket_count", report_count(bucketing->buckets),
                     "unserved_buckets", report_count(unserved), "unserved_samples",
                     report_count(unserved_samples), "buckets", list);
}

static json_t *packs_json(const struct samples *samples, const struct packing *packing) {
    const struct schedule *schedule = samples->schedule;
    uint64_t packs = packing->steps * packing->packs_per_step, tokens = 0;
    for (uint32_t i = 0; i < packing->served; i++)
        tokens += packing->lengths[schedule->samples[i]];
    json_t *skipped = json_array();
    for (size_t i = 0; i < BUFFER_COUNT(samples->skipped, uint64_t); i++)
        skipped =
            json_appended(skipped, sample_key(samples, ((uint64_t *)samples->skipped.data)[i]));
    const char *by = samples->snapshot->schema->fields[samples->by.field].name;
    for (size_t i = 0; i < samples->picks.count; i++)
        by = samples->picks.list[i].field == samples->by.field ? samples->picks.list[i].name : by;
    return json_pack("{ss sI sI sI sI sf sf so}", "by", by, "max_tokens",
                     report_count(packing->budget), "packs_per_step",
                     report_count(packing->packs_per_step), "accumulation_steps",
                     report_count(samples->per_rank), "tokens", report_count(tokens), "fill",
                     (double)tokens / ((double)packs * packing->budget), "balance",
                     packing_evenness(packing, schedule), "skipped_keys", skipped);
}

static size_t dataset_of(const struct snapshot_origin *origin, uint64_t sample) {
    size_t index = 0;
    for (size_t count = origin->range_count; count > 1; count -= count / 2)
        if (origin->ranges[index + count / 2].first <= sample)
            index += count / 2;
    return index;
}

static json_t *counts_json(const uint64_t *counts, size_t count) {
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        list = json_appended(list, json_integer(report_count(counts[i])));
    return list;
}

/* A mixture's shares, less what is skipped or dropped. */
static json_t *served_samples_json(const struct samples *samples) {
    const struct snapshot_origin *origin = &samples->snapshot->origin;
    uint64_t served[MAX_MIXED] = {0};
    for (uint64_t i = 0; i < samples->count - samples->source.plan.dropped; i++)
        served[dataset_of(origin, samples_id(samples, samples->schedule->samples[i]))]++;
    return counts_json(served, origin->range_count);
}

json_t *report_served_rows(const struct rows *rows) {
    const struct snapshot_origin *origin = &rows->snapshot->origin;
    if (!origin->range_count)
        return NULL;
    const uint64_t *portions = (const uint64_t *)rows->source.portions.data;
    uint64_t served[MAX_MIXED];
    for (size_t i = 0; i < origin->range_count; i++)
        served[i] = portions[2 * i + 1];
    if (!rows->order.settings.drop_last || !rows->order.tail)
        return counts_json(served, origin->range_count);

    struct epoch epoch;
    struct window tail;
    epoch_init(&epoch, &rows->order, 0);
    epoch_window(&epoch, 0, rows->order.full_steps, &tail);
    for (uint64_t block = 0; block < window_blocks(&epoch, &tail); block++) {
        struct block_span span = window_block(&epoch, &tail, block);
        for (uint64_t row = span.row + span.begin, end = span.row + span.end; row < end;) {
            const struct run *run = run_holding(rows->eligible.runs, rows->eligible.run_count, row);
            uint64_t next = min_u64(run[1].start, end);
            served[dataset_of(origin, run->sample)] -= next - row;
            row = next;
        }
    }
    return counts_json(served, origin->range_count);
}

static json_t *patch_json(const uint32_t patch[3]) {
    return patch[0] ? json_pack("[iii]", (int)patch[0], (int)patch[1], (int)patch[2]) : json_null();
}

static json_t *own_patches_json(const struct samples *samples) {
    json_t *patches = json_object();
    int failed = 0;
    for (const struct served *each = samples->fields; each < samples->fields + samples->picks.count;
         each++)
        if (each->collation.patched)
            failed |=
                json_object_set_new(patches, each->pick->name, patch_json(each->collation.patch));
    if (failed)
        json_decref(patches);
    return failed ? NULL : patches;
}

char *report_plan(const struct samples *samples) {
    const struct packing *packing = cached_plan_packing(samples->cached_plan);
    json_t *report = packing ? packs_json(samples, packing)
                             : buckets_json(samples, cached_plan_bucketing(samples->cached_plan));
    int failed =
        json_object_set_new(report, "patch",
                            samples->shaping.has_own_patches ? own_patches_json(samples)
                                                             : patch_json(samples->shaping.patch));
    if (samples->snapshot->origin.range_count)
        failed |= json_object_set_new(report, "served_by_dataset", served_samples_json(samples));
    char *text = failed ? NULL : json_to_text(report, JSON_COMPACT);
    json_decref(report);
    return text;
}
