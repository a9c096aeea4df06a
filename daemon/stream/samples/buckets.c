/* Sorts samples into buckets by the shapes of the fields that are served. Buckets are numbered by
 * their first samples, so fields that split the samples alike give the same order. */
#include "daemon/stream/request.h"
#include "daemon/stream/samples/samples.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Open addressing. An entry is a bucket plus 1, or 0. */
struct directory {
    const struct samples *samples;
    uint32_t *entries;
    uint64_t size;
    struct buffer examples;
};

static bool same_shapes(const struct samples *samples, uint64_t a, uint64_t b) {
    for (size_t i = 0; i < samples->picks.count; i++) {
        size_t count;
        const uint64_t *x =
            collation_fixed_dims(&samples->fields[i].collation, &samples->shaping, a, &count);
        const uint64_t *y =
            collation_fixed_dims(&samples->fields[i].collation, &samples->shaping, b, &count);
        if (count && memcmp(x, y, count * sizeof *x) != 0)
            return false;
    }
    return true;
}

static uint32_t *entry_for(const struct directory *directory, uint64_t sample) {
    const struct samples *samples = directory->samples;
    const uint32_t *examples = directory->examples.data;
    uint64_t at = samples->snapshot->origin.tables->seed;
    for (size_t i = 0; i < samples->picks.count; i++) {
        size_t count;
        const uint64_t *dims =
            collation_fixed_dims(&samples->fields[i].collation, &samples->shaping, sample, &count);
        at = count ? hash_checksum(dims, count * sizeof *dims, at) : at;
    }
    for (;; at++) {
        uint32_t *entry = &directory->entries[at & (directory->size - 1)];
        assert(!*entry || examples);
        if (!*entry || same_shapes(samples, examples[*entry - 1], sample))
            return entry;
    }
}

static bool grow(struct directory *directory) {
    free(directory->entries);
    directory->size = max_u64(2 * directory->size, 64);
    directory->entries = calloc(directory->size, sizeof *directory->entries);
    for (uint32_t i = 0; directory->entries && i < BUFFER_COUNT(directory->examples, uint32_t); i++)
        *entry_for(directory, ((uint32_t *)directory->examples.data)[i]) = i + 1;
    return directory->entries != NULL;
}

static int sort_samples(struct directory *directory, uint32_t *numbers, struct error *err) {
    const struct samples *samples = directory->samples;
    for (uint32_t i = 0; i < samples->count; i++) {
        uint32_t sample = (uint32_t)samples_id(samples, i);
        uint32_t buckets = (uint32_t)BUFFER_COUNT(directory->examples, uint32_t);
        if (buckets >= directory->size / 2 && !grow(directory))
            return FAIL_MEMORY(err);
        uint32_t *entry = entry_for(directory, sample);
        if (!*entry && !buffer_append(&directory->examples, &sample, sizeof sample))
            return FAIL_MEMORY(err);
        *entry = *entry ? *entry : buckets + 1;
        numbers[i] = *entry - 1;
    }
    return CODE_OK;
}

int samples_bucket(struct samples *samples, const Wire__OpenStream *request, uint32_t *numbers,
                   struct plan_settings *settings, struct error *err) {
    struct directory directory = {.samples = samples};
    int code = sort_samples(&directory, numbers, err);
    free(directory.entries);
    samples->examples = directory.examples.data;
    settings->bucketing.buckets = (uint32_t)BUFFER_COUNT(directory.examples, uint32_t);
    settings->bucketing.drop_last = request->drop_last;
    return code;
}

struct shape samples_bucket_shape(const struct samples *samples, uint32_t bucket, size_t index) {
    const struct collation *collation = &samples->fields[index].collation;
    uint64_t sample = samples->examples[bucket];
    const uint64_t *dims = snapshot_shape(samples->snapshot, collation->field, sample);
    struct shape shape = {.rank = samples->snapshot->schema->fields[collation->field].rank};
    size_t count;
    const uint64_t *fixed = collation_fixed_dims(collation, &samples->shaping, sample, &count);
    for (size_t axis = 0; axis < shape.rank; axis++)
        shape.dims[axis] =
            dims + axis >= fixed && dims + axis < fixed + count ? dims[axis] : FREE_AXIS;
    return shape;
}

int samples_size_batches(struct samples *samples, const Wire__OpenStream *request,
                         struct plan_settings *settings, struct error *err) {
    const Wire__OpenStream__Samples *given = request->samples;
    struct bucketing *bucketing = &settings->bucketing;
    if (!given->n_bucket_batches) {
        bucketing->batch = (uint32_t)given->global_batch;
        return request_check_batch(request, "a global batch", given->global_batch, MAX_BATCH_ROWS,
                                   err);
    }
    if (given->n_bucket_batches != bucketing->buckets || bucketing->buckets > MAX_SIZED_BUCKETS)
        return FAIL(err, CODE_PROTOCOL, "there are %zu batch sizes for %u buckets",
                    given->n_bucket_batches, bucketing->buckets);
    if (!(samples->batches = calloc(given->n_bucket_batches, sizeof *samples->batches)))
        return FAIL_MEMORY(err);
    for (uint32_t i = 0; i < bucketing->buckets; i++) {
        char what[400];
        snprintf(what, sizeof what, "in the bucket of sample %s, a global batch",
                 snapshot_phrase(samples->snapshot, samples->examples[i]).text);
        TRY(request_check_batch(request, what, given->bucket_batches[i], MAX_BATCH_ROWS, err));
        samples->batches[i] = given->bucket_batches[i];
        bucketing->batch = (uint32_t)gcd_u64(bucketing->batch, samples->batches[i]);
    }
    samples->source.plan.n_bucket_batches = bucketing->buckets;
    samples->source.plan.bucket_batches = samples->batches;
    return CODE_OK;
}

int samples_count_batches(struct samples *samples, uint64_t max_steps, struct error *err) {
    const struct bucketing *bucketing = cached_plan_bucketing(samples->cached_plan);
    struct batch_source *source = &samples->source;
    uint64_t ranks = samples->data_size, largest = 0, served = 0;
    for (uint32_t i = 0; i < bucketing->buckets; i++) {
        uint64_t size = bucketing->sizes[i], batch = bucket_batch(bucketing, i);
        largest = max_u64(largest, size);
        served += bucket_steps(bucketing, i) * batch;
        samples->most =
            (uint32_t)max_u64(samples->most, ranks > 1 ? batch / ranks : min_u64(batch, size));
        source->plan.global_batch = max_u64(source->plan.global_batch, batch);
    }
    source->steps = min_u64(bucketing_steps(bucketing), max_steps ? max_steps : UINT64_MAX);
    if (samples->batches && (max_steps || source->steps == 0))
        return FAIL(err, CODE_INVALID, "%s",
                    max_steps
                        ? "with a batch size for each bucket, the steps cannot be limited"
                        : "every bucket has fewer samples than its global batch, so there would "
                          "be no batch; use smaller ones, or set drop_last to false");
    if (source->steps == 0) {
        char smaller[64] = "";
        if (ranks && largest >= ranks)
            snprintf(smaller, sizeof smaller, "use at most %" PRIu64 ", ", largest / ranks * ranks);
        return FAIL(err, CODE_INVALID,
                    "a global batch of %u is more than the %" PRIu64
                    " samples of the largest of %u buckets, so there would be no batch; %s%sset "
                    "drop_last to false",
                    bucketing->batch, largest, bucketing->buckets, smaller,
                    bucketing->buckets > 1 ? "`pad` the fields whose lengths differ, or "
                    : *smaller             ? "or "
                                           : "");
    }
    samples->per_rank = 1;
    if (bucketing->drop_last)
        source->plan.dropped =
            samples->count - (samples->batches ? served : source->steps * bucketing->batch);
    return CODE_OK;
}
