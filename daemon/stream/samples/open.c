#include "daemon/base/shared_memory.h"
#include "daemon/stream/repeats.h"
#include "daemon/stream/request.h"
#include "daemon/stream/samples/samples.h"
#include "proto/frame.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct opening {
    struct samples *samples;
    const Wire__OpenStream *request;
    struct budget *budget;
    bool packs, remote;
    uint64_t window_bytes;

    struct collation *collations; /* For every field, served or not. */
    struct subset subset;
    uint32_t *numbers;
    struct receipt receipt;
};

static int choose_collations(struct opening *opening, struct error *err) {
    struct samples *samples = opening->samples;
    const struct schema *schema = samples->snapshot->schema;
    opening->collations = calloc(schema->field_count, sizeof *opening->collations);
    samples->fields = calloc(schema->field_count, sizeof *samples->fields);
    if (!opening->collations || !samples->fields)
        return FAIL_MEMORY(err);
    TRY(picks_init(&samples->picks, opening->request, schema, err));
    TRY(shaping_init(&samples->shaping, samples->snapshot, opening->request->shaping,
                     opening->packs ? samples->snapshot->origin.pack_defaults : NULL, err));
    TRY(collations_init(opening->collations, &samples->shaping, &samples->picks, opening->request,
                        err));
    const struct pick *picks = samples->picks.list;
    /* If one member of a combination is drawn, all follow the draw. */
    for (size_t i = 0; i < samples->picks.count; i++)
        opening->collations[picks[i - picks[i].place].field].is_drawn |=
            opening->collations[picks[i].field].is_drawn;
    for (size_t i = 0; i < samples->picks.count; i++) {
        samples->fields[i].pick = &picks[i];
        samples->fields[i].collation = opening->collations[picks[i].field];
        samples->fields[i].collation.is_drawn =
            samples->fields[i - picks[i].place].collation.is_drawn;
    }
    return CODE_OK;
}

static int list_eligible(struct opening *opening, struct error *err) {
    struct samples *samples = opening->samples;
    const Wire__OpenStream *request = opening->request;
    struct subset *subset = &opening->subset;
    uint64_t all = samples->snapshot->samples, count = 0;
    if (all > SCHEDULE_MAX_SAMPLES)
        return FAIL(err, CODE_INVALID,
                    "dataset %s has %" PRIu64
                    " samples, and the limit for whole samples is %" PRIu64,
                    quote(samples->snapshot->origin.name).text, all, SCHEDULE_MAX_SAMPLES);
    TRY(subset_init(subset, samples->snapshot, request->key_kind,
                    (struct key){request->keys.data, request->keys.len}, err));
    samples->keys_hash = subset->hash;
    samples->source.plan.keys_hash = wire_bytes(&samples->keys_hash, subset->bits ? HASH_BYTES : 0);
    for (uint64_t word = 0; subset->bits && word <= all / 64; word++)
        count += (uint64_t)__builtin_popcountll(subset->bits[word]);
    samples->count = (uint32_t)(subset->bits ? count : all);
    if (samples->count == 0)
        return FAIL(err, CODE_INVALID, "`keys` is empty, so there are no samples to serve");

    if (samples->snapshot->origin.range_count)
        TRY(repeat_samples(&samples->source, samples->snapshot, request->shuffle, opening->budget,
                           &samples->ids, &samples->count, &samples->ids_receipt, err));

    size_t size = samples->count * sizeof(uint32_t);
    TRY(cached_plan_charge(opening->budget, samples->count, &opening->receipt, err));
    if (!(opening->numbers = malloc(size)))
        return FAIL_MEMORY(err);
    bool as_stored = opening->remote && request->shuffle;
    if (!samples->ids &&
        (subset->bits || as_stored || (opening->packs && request->packs->skip_oversize))) {
        TRY(budget_charge(opening->budget, size, "the list of samples", &samples->ids_receipt,
                          err));
        if (!(samples->ids = malloc(size)))
            return FAIL_MEMORY(err);
        for (uint32_t sample = 0, next = 0; next < samples->count; sample++)
            if (subset_has(subset, sample))
                samples->ids[next++] = sample;
    }
    return as_stored ? samples_sort_as_stored(samples, subset, err) : CODE_OK;
}

/* Blocks and windows count the field that takes the most bytes, whichever are served. */
static void describe_sequence(const struct opening *opening, struct sequence *sequence) {
    const Record__Version *version = opening->samples->snapshot->version;
    uint64_t bytes = 1;
    for (size_t i = 0; i < version->n_bytes; i++)
        bytes = max_u64(bytes, version->bytes[i] / version->samples);
    opening->samples->widest_bytes = bytes;
    sequence->count = opening->samples->count;
    sequence->block =
        opening->remote ? 1 : (uint32_t)max_u64(request_block_bytes(opening->request) / bytes, 1);
    opening->samples->source.plan.block_bytes = opening->remote ? 0 : sequence->block * bytes;
    sequence->window = (uint32_t)min_u64(max_u64(opening->window_bytes / bytes, 1), UINT32_MAX);
    sequence->seed = opening->request->seed;
    sequence->shuffle = opening->request->shuffle;
}

static int add_numbers(struct opening *opening, size_t *size, size_t count, uint32_t **added,
                       struct error *err) {
    uint32_t *numbers = realloc(opening->numbers, *size + count * sizeof *numbers);
    if (!numbers)
        return FAIL_MEMORY(err);
    opening->numbers = numbers;
    *added = numbers + *size / sizeof *numbers;
    *size += count * sizeof *numbers;
    return CODE_OK;
}

/* A shuffle of remote data depends on its blocks, so they become part of the plan's numbers. */
static int add_blocks(struct opening *opening, struct plan_settings *settings, size_t *size,
                      struct error *err) {
    struct samples *samples = opening->samples;
    const struct blocks *blocks = &samples->fetching.blocks;
    TRY(samples_cut_blocks(samples, opening->window_bytes, opening->budget, err));
    if (!blocks->count || !opening->request->shuffle)
        return CODE_OK;
    uint32_t *starts;
    TRY(add_numbers(opening, size, (size_t)blocks->count + 1, &starts, err));
    memcpy(starts, blocks->starts, ((size_t)blocks->count + 1) * sizeof *starts);
    *(opening->packs ? &settings->packing.blocks : &settings->bucketing.blocks) =
        (struct blocks){.count = blocks->count, .window = blocks->window};
    return CODE_OK;
}

static int make_plan(struct opening *opening, struct error *err) {
    struct samples *samples = opening->samples;
    struct plan_settings settings;
    memset(&settings, 0, sizeof settings);
    settings.packs = opening->packs;
    TRY(opening->packs
            ? samples_measure(samples, opening->request, opening->collations, opening->numbers,
                              &settings, err)
            : samples_bucket(samples, opening->request, opening->numbers, &settings, err));
    if (!opening->packs)
        TRY(samples_size_batches(samples, opening->request, &settings, err));
    describe_sequence(opening,
                      opening->packs ? &settings.packing.sequence : &settings.bucketing.sequence);
    size_t size = samples->count * sizeof(uint32_t);
    if (samples->ids)
        samples->ids_hash = hash_bytes(samples->ids, size);
    if (opening->remote)
        TRY(add_blocks(opening, &settings, &size, err));
    settings.numbers = samples->shapes_hash = hash_bytes(opening->numbers, size);
    if (samples->source.plan.skipped || (opening->remote && opening->request->shuffle))
        samples->shapes_hash = hash_add(samples->shapes_hash, samples->ids_hash);
    if (samples->batches) {
        uint32_t *batches;
        settings.batches_at = size / sizeof *batches;
        TRY(add_numbers(opening, &size, settings.bucketing.buckets, &batches, err));
        for (uint32_t i = 0; i < settings.bucketing.buckets; i++)
            batches[i] = (uint32_t)samples->batches[i];
        settings.numbers = hash_bytes(opening->numbers, size);
    }

    int code = cached_plan_acquire(&settings, opening->numbers, opening->receipt,
                                   &samples->cached_plan, err);
    opening->numbers = NULL;
    opening->receipt = (struct receipt){0};
    return code;
}

static int plan(struct opening *opening, struct error *err) {
    struct samples *samples = opening->samples;
    TRY(make_plan(opening, err));
    TRY(samples_prepare_draws(samples, opening->request->seed, opening->budget, err));
    if (opening->packs)
        samples_count_packs(samples);
    else
        TRY(samples_count_batches(samples, opening->request->max_steps, err));
    samples->source.plan.eligible = samples->count;
    samples->source.plan.order_version = opening->remote ? LANES_VERSION : SCHEDULE_VERSION;
    samples->source.plan.shapes_hash = wire_bytes(&samples->shapes_hash, HASH_BYTES);
    TRY(metas_open(&samples->metas, samples->snapshot, err));
    TRY(samples_lay_out(samples, err));
    TRY(cached_plan_enter(samples->cached_plan, 0, &samples->schedule, err));
    if (samples->snapshot->origin.blocks->in_memory || samples->source.receives)
        return CODE_OK;
    return samples_set_window_spec(samples, opening->window_bytes, err);
}

struct members samples_members(const struct samples *samples, const struct schedule *schedule,
                               uint64_t step) {
    const struct packing *packing = cached_plan_packing(samples->cached_plan);
    const uint32_t *variants =
        samples->draws.variants[(samples->ahead.epoch + (schedule != samples->schedule)) % 2];
    if (!packing) {
        const struct bucketing *bucketing = cached_plan_bucketing(samples->cached_plan);
        uint32_t size = schedule_group_size(schedule, step);
        uint32_t count = samples->data_size > 1
                             ? step_batch(bucketing, schedule, step) / samples->data_size
                             : size;
        uint32_t first = samples->data_rank * count;
        return (struct members){schedule->samples + schedule->starts[step],
                                size,
                                first,
                                count,
                                (uint32_t)min_u64(size - min_u64(size, first), count),
                                size,
                                variants};
    }
    uint64_t first = step / samples->per_rank * packing->packs_per_step;
    uint64_t index = (uint64_t)samples->data_rank * samples->per_rank + step % samples->per_rank;
    uint32_t all = schedule->starts[first + packing->packs_per_step] - schedule->starts[first];
    uint32_t valid = schedule_group_size(schedule, first + index);
    /* Only a step of single samples has empty packs, which repeat its first ones. */
    uint64_t pack = first + (valid ? index : index % all);
    uint32_t size = schedule_group_size(schedule, pack);
    return (struct members){
        schedule->samples + schedule->starts[pack], size, 0, size, valid, all, variants};
}

static int samples_enter(struct batch_source *source, uint64_t epoch, uint64_t step,
                         struct error *err) {
    struct samples *samples = (struct samples *)source;
    samples->totals.step = 0;
    samples_look_from(samples, epoch, step);
    TRY(cached_plan_enter(samples->cached_plan, epoch, &samples->schedule, err));
    /* Without the memory for the next epoch's plan, reading ahead just ends with this one. */
    if (!cache_client_fits_cache(source->cache_client))
        cached_plan_enter(samples->cached_plan, epoch + 1, &samples->next_schedule, NULL);
    samples_draw(samples, epoch);
    return samples_plan_reads(samples, epoch, err);
}

static struct slice samples_slice(const struct batch_source *source, uint64_t step) {
    const struct samples *samples = (const struct samples *)source;
    struct members members = samples_members(samples, samples->schedule, step);
    return (struct slice){members.first, members.count, members.valid, members.global_valid};
}

static void samples_free(struct batch_source *source) {
    struct samples *samples = (struct samples *)source;
    cached_plan_leave(samples->cached_plan, &samples->schedule);
    cached_plan_leave(samples->cached_plan, &samples->next_schedule);
    cached_plan_release(samples->cached_plan);
    pthread_mutex_destroy(&samples->ahead.lock);
    fetching_destroy(&samples->fetching);
    table_close(&samples->metas.table);
    table_close(&samples->mask_sums);
    snapshot_release(samples->snapshot);
    budget_refund(&samples->ids_receipt);
    draws_destroy(&samples->draws);
    buffer_free(&samples->skipped);
    buffer_free(&source->columns);
    free(samples->examples);
    free(samples->ids);
    free(samples->batches);
    free(samples->fields);
    free(samples->picks.list);
    free(samples);
}

static int select_samples(struct opening *opening, struct error *err) {
    TRY(request_check(opening->request, opening->samples->snapshot, opening->window_bytes, err));
    TRY(choose_collations(opening, err));
    return list_eligible(opening, err);
}

/* With `buckets`, it only finds those. */
static int start(struct snapshot *snapshot, const Wire__OpenStream *request, struct budget *budget,
                 uint32_t *buckets, struct samples **out, struct error *err) {
    struct samples *samples = calloc(1, sizeof *samples);
    if (!samples)
        return FAIL_MEMORY(err);
    samples->source = (struct batch_source){.noun = "samples",
                                            .receives = request->replica_role == REPLICA_RECEIVES,
                                            .plan = WIRE__STREAM__INIT,
                                            .enter = samples_enter,
                                            .slice = samples_slice,
                                            .make_batch = samples_make_batch,
                                            .free = samples_free};
    pthread_mutex_init(&samples->ahead.lock, NULL);
    samples->snapshot = snapshot;
    snapshot->references++;
    samples->data_rank = request->data_rank;
    samples->data_size = request->data_size;
    bool packs = request->kind_case == WIRE__OPEN_STREAM__KIND_PACKS;
    struct opening opening = {.samples = samples,
                              .request = request,
                              .budget = budget,
                              .packs = packs,
                              .remote = snapshot->origin.blocks->read_bytes > 0,
                              .window_bytes = packs ? request->packs->window_bytes
                                                    : request->samples->window_bytes};
    struct plan_settings settings = {0};
    int code = select_samples(&opening, err);
    if (code == CODE_OK)
        code = buckets ? samples_bucket(samples, request, opening.numbers, &settings, err)
                       : plan(&opening, err);
    if (buckets)
        *buckets = settings.bucketing.buckets;
    free(opening.collations);
    free(opening.numbers);
    subset_destroy(&opening.subset);
    budget_refund(&opening.receipt);
    if (code != CODE_OK) {
        batch_source_free(&samples->source);
        return code;
    }
    *out = samples;
    return CODE_OK;
}

int samples_open(struct snapshot *snapshot, const Wire__OpenStream *request, struct budget *budget,
                 unsigned threads, struct samples **out, struct error *err) {
    TRY(start(snapshot, request, budget, NULL, out, err));
    batch_source_divide(&(*out)->source, (*out)->source.batch_bytes, threads, SOURCE_MAX_PARTS);
    return CODE_OK;
}

int samples_open_buckets(struct snapshot *snapshot, const Wire__OpenStream *request,
                         struct budget *budget, struct samples **out, uint32_t *count,
                         struct error *err) {
    return start(snapshot, request, budget, count, out, err);
}
