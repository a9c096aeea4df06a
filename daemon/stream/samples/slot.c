/* Gives each tensor room for the largest that any batch of any epoch can make it. */
#include "daemon/plan/permutation.h"
#include "daemon/stream/samples/samples.h"
#include "proto/dtype.h"

/* Of some amount that each sample has. */
struct amounts {
    double largest, total, per_token;
};

static void add_amount(struct amounts *amounts, uint64_t amount, double inverse_length) {
    double value = (double)amount;
    amounts->largest = value > amounts->largest ? value : amounts->largest;
    amounts->total += value;
    value *= inverse_length;
    amounts->per_token = value > amounts->per_token ? value : amounts->per_token;
}

static double least(double a, double b) {
    return a < b ? a : b;
}

/* `padded` says that each sample of a batch takes as much as its largest. */
static uint64_t batch_bound(const struct samples *samples, struct amounts amounts, bool padded) {
    const struct packing *packing = cached_plan_packing(samples->cached_plan);
    double bound = amounts.largest * samples->most;
    if (samples->batches)
        bound = least(bound, amounts.per_token);
    if (packing && (packing->padded || !padded))
        bound = least(bound, amounts.per_token * packing->budget);
    if (packing && !padded)
        bound = least(bound, amounts.total);
    /* The margin covers the rounding of a sum of 2^31 terms. */
    return (uint64_t)least(bound * (1 + 0x1p-20) + 1, 0x1p60);
}

/* In buckets of several sizes, a sample takes that fraction of this rank's batch. */
static double inverse_length(const struct samples *samples, uint32_t eligible) {
    const struct packing *packing = cached_plan_packing(samples->cached_plan);
    if (samples->batches) {
        uint32_t bucket = cached_plan_bucketing(samples->cached_plan)->bucket_of[eligible];
        return (double)samples->batches[bucket] / samples->data_size;
    }
    return packing ? 1.0 / packing->lengths[eligible] : 1;
}

static int add_spot(struct samples *samples, struct slot_column column, uint64_t room,
                    struct spot *spot, struct error *err) {
    if (!spot->room) {
        spot->room = max_u64(room, 1);
        spot->offset = (column.role == WIRE__STREAM__ROLE__FIELD ? batch_source_reserve_field
                                                                 : batch_source_reserve)(
            &samples->source, spot->room, dtype_size(column.dtype));
        spot->shape_offset = batch_source_reserve(&samples->source, column.rank, sizeof(uint64_t));
    }
    column.offset = spot->offset;
    column.shape_offset = spot->shape_offset;
    return batch_source_add_column(&samples->source, column, err);
}

struct survey {
    uint64_t rows; /* Of a batch, on this rank. */
    uint64_t lengths_hash;
};

/* Of a sample, or of one of its variants. */
static int measure(const struct samples *samples, const struct served *served, uint64_t sample,
                   uint64_t *length, uint64_t *rows, uint64_t *size, struct error *err) {
    const struct collation *collation = &served->collation;
    bool stacked = collation->joining == JOIN_STACK;
    TRY(collation_check(collation, &samples->shaping, sample, err));
    for (size_t i = 1; i < served->pick->members; i++)
        TRY(pick_check_member(served->pick + i, samples->snapshot, sample, err));
    struct shape shape = collation_shape(collation, &samples->shaping, sample);
    *rows = *length = stacked ? 1 : shape.dims[0];
    if (!stacked && collation->multiple > 1)
        *rows = round_up(*length, collation->multiple) / samples->shaping.context_size;
    if (__builtin_mul_overflow(*rows * pick_width(served->pick), shape_elements(&shape, !stacked),
                               size))
        *size = UINT64_MAX;
    return CODE_OK;
}

static int add_field(struct samples *samples, struct served *served, struct survey *survey,
                     struct error *err) {
    const struct collation *collation = &served->collation;
    const struct shaping *shaping = &samples->shaping;
    const struct field *field = &samples->snapshot->schema->fields[collation->field];
    struct amounts rows = {0}, elements = {0};
    bool stacked = collation->joining == JOIN_STACK, padded = collation->joining == JOIN_PAD;
    TRY(samples_check_drawn(samples, collation, err));
    survey->lengths_hash =
        seed_derive(collation->patched ? collation->field + 1 : 0, collation->multiple);
    for (uint32_t i = 0; i < samples->count; i++) {
        struct variants variants = {.first = samples_id(samples, i), .count = 1};
        uint64_t length, own_rows, size, most_rows = 0, most_size = 0;
        if (collation->is_drawn)
            variants = snapshot_variants(samples->snapshot, variants.first);
        for (uint64_t k = 0; k < variants.count; k++) {
            TRY(measure(samples, served, variants.first + k, &length, &own_rows, &size, err));
            survey->lengths_hash += seed_derive(k << 32 | i, length);
            most_rows = max_u64(most_rows, own_rows);
            most_size = max_u64(most_size, size);
        }
        add_amount(&rows, most_rows, inverse_length(samples, i));
        add_amount(&elements, most_size, inverse_length(samples, i));
    }
    survey->rows = batch_bound(samples, rows, padded);
    if (!stacked && survey->rows > INT32_MAX / shaping->context_size)
        return FAIL(err, CODE_INVALID,
                    "field %s could have more than %d rows in a batch, which 32-bit offsets cannot "
                    "count; make batches smaller",
                    quote(field->name).text, INT32_MAX);
    double batches = (double)samples->source.steps * samples->data_size;
    uint64_t room = batch_bound(samples, elements, padded);
    samples->source.batch_bytes +=
        (uint64_t)least(elements.total / batches, (double)room) * dtype_size(collation->cast.to);
    uint32_t rank = (collation->patched ? 2 : field->rank) +
                    (collation->joining != JOIN_CONCATENATE) + (served->pick->members > 0);
    TRY(add_spot(
        samples,
        (struct slot_column){.name = served->pick->name, .dtype = collation->cast.to, .rank = rank},
        room, &served->spot, err));
    for (size_t i = 1; i < served->pick->members; i++)
        served[i].spot = served->spot;
    return CODE_OK;
}

/* `owner` counts the tensors before this one. */
static int add_layouts(struct samples *samples, size_t index, uint32_t owner,
                       const struct survey *surveys, struct error *err) {
    size_t guide = 0;
    while (samples->fields[guide].pick->place ||
           samples->fields[guide].collation.joining == JOIN_STACK ||
           surveys[guide].lengths_hash != surveys[index].lengths_hash)
        guide++;
    struct served *served = &samples->fields[guide];
    uint32_t row_rank = served->collation.joining == JOIN_PAD ? 2 : 1;
    uint64_t most = samples->most, rows = surveys[guide].rows;
    const struct {
        const char *name;
        uint32_t dtype, rank;
        uint64_t room;
    } layouts[LAYOUTS] = {
        [LAYOUT(LENGTHS)] = {"lengths", DTYPE_I64, 1, most},
        [LAYOUT(CU_SEQLENS)] = {"cu_seqlens", DTYPE_I32, 1, most + 1},
        [LAYOUT(CU_SEQLENS_PADDED)] = {"cu_seqlens_padded", DTYPE_I32, 1, most + 1},
        [LAYOUT(MAX_SEQLEN)] = {"max_seqlen", DTYPE_I64, 0, 1},
        [LAYOUT(MAX_SEQLEN_PADDED)] = {"max_seqlen_padded", DTYPE_I64, 0, 1},
        [LAYOUT(POSITION_IDS)] = {"position_ids", DTYPE_I64, row_rank, rows},
        [LAYOUT(LOSS_MASK)] = {"loss_mask", DTYPE_BOOL, row_rank, rows},
        [LAYOUT(GRID_SIZES)] = {"grid_sizes", DTYPE_I32, 2, 3 * most},
    };
    served->writes_layouts = true;
    for (size_t i = 0; i < LAYOUTS; i++) {
        struct slot_column column = {.name = layouts[i].name,
                                     .dtype = layouts[i].dtype,
                                     .rank = layouts[i].rank,
                                     .role = (Wire__Stream__Role)(WIRE__STREAM__ROLE__LENGTHS + i),
                                     .owner = owner};
        if (i != LAYOUT(GRID_SIZES) || served->collation.patched)
            TRY(add_spot(samples, column, layouts[i].room, &served->layouts[i], err));
    }
    return CODE_OK;
}

static int add_label(struct samples *samples, Wire__Stream__Role role, uint32_t dtype,
                     uint64_t room, struct spot *spot, struct error *err) {
    struct slot_column column = {.name = "", .dtype = dtype, .rank = room > 0, .role = role};
    return add_spot(samples, column, room, spot, err);
}

static int add_labels(struct samples *samples, struct error *err) {
    struct amounts keys = {0}, metas = {0};
    bool strings = samples->snapshot->schema->key_kind == KEY_STRING;
    for (uint32_t i = 0; i < samples->count; i++) {
        uint64_t sample = samples_id(samples, i);
        double inverse = inverse_length(samples, i);
        add_amount(&keys, strings ? SNAPSHOT_KEY(samples->snapshot, sample).size + 1 : 1, inverse);
        struct variants variants = {.first = sample, .count = 1};
        uint64_t longest = 0;
        if (samples->draws.variants[0])
            variants = snapshot_variants(samples->snapshot, sample);
        for (uint64_t id = variants.first; id < variants.first + variants.count; id++)
            longest = max_u64(longest, metas_text(&samples->metas, id).size);
        add_amount(&metas, longest + 1, inverse);
    }
    TRY(add_label(samples, WIRE__STREAM__ROLE__SAMPLE_IDS, DTYPE_I64, samples->most,
                  &samples->sample_ids, err));
    TRY(add_label(samples, WIRE__STREAM__ROLE__KEYS, strings ? DTYPE_U8 : DTYPE_I64,
                  batch_bound(samples, keys, false), &samples->keys, err));
    TRY(add_label(samples, WIRE__STREAM__ROLE__METAS, DTYPE_U8, batch_bound(samples, metas, false),
                  &samples->metas_spot, err));
    if (samples->draws.servings)
        TRY(add_label(samples, WIRE__STREAM__ROLE__SERVINGS, DTYPE_I64, samples->most,
                      &samples->servings_spot, err));
    if (cached_plan_packing(samples->cached_plan))
        TRY(add_label(samples, WIRE__STREAM__ROLE__GLOBAL_TOKENS, DTYPE_I64, 0,
                      &samples->global_tokens, err));
    if (samples->mask_sums.data)
        TRY(add_label(samples, WIRE__STREAM__ROLE__GLOBAL_MASK_SUM, DTYPE_F64, 0,
                      &samples->global_mask_sum, err));
    return CODE_OK;
}

int samples_lay_out(struct samples *samples, struct error *err) {
    struct survey surveys[MAX_FIELDS] = {{0}};
    const struct pick *picks = samples->picks.list;
    for (size_t i = 0; i < samples->picks.count; i += pick_width(&picks[i]))
        TRY(add_field(samples, &samples->fields[i], &surveys[i], err));
    for (size_t i = 0, owner = 0; i < samples->picks.count; i += pick_width(&picks[i]), owner++)
        if (samples->fields[i].collation.joining != JOIN_STACK)
            TRY(add_layouts(samples, i, (uint32_t)owner, surveys, err));
    return add_labels(samples, err);
}
