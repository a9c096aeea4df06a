/* What a slot says about its samples: shapes, offsets, keys, meta and the step's totals. */
#include "daemon/stream/samples/samples.h"

#include <string.h>

struct sequences samples_sequences(const struct samples *samples, const struct collation *collation,
                                   const struct members *members) {
    const struct shaping *shaping = &samples->shaping;
    struct sequences sequences = {0};
    /* Padding goes by the whole global batch, so that its slices are alike on any mesh. */
    for (uint32_t i = 0; i < (collation->any_length ? members->size : 1); i++) {
        uint64_t length = collation_length(
            collation, shaping, drawn_id(samples, members, collation, members->group[i]));
        length = round_up(length, collation->multiple);
        sequences.common = max_u64(sequences.common, length);
        sequences.rows += length;
    }
    if (collation->joining == JOIN_PAD)
        sequences.rows = sequences.common * members->count;
    sequences.rows /= shaping->context_size;
    return sequences;
}

/* Writes a tensor's shape, and gives the place of its elements. */
static void *shaped(uint8_t *slot, struct spot spot, const uint64_t *dims, size_t rank) {
    if (rank)
        memcpy(slot + spot.shape_offset, dims, rank * sizeof *dims);
    return slot + spot.offset;
}

static void write_offsets(const struct samples *samples, const struct served *served,
                          const struct members *members, const struct sequences *sequences,
                          uint8_t *slot) {
    const struct spot *spots = served->layouts;
    uint64_t count = members->count, ends = count + 1, sums[2] = {0}, longest[2] = {0};
    int64_t *lengths = shaped(slot, spots[LAYOUT(LENGTHS)], &count, 1);
    int32_t *offsets[] = {shaped(slot, spots[LAYOUT(CU_SEQLENS)], &ends, 1),
                          shaped(slot, spots[LAYOUT(CU_SEQLENS_PADDED)], &ends, 1)};
    offsets[0][0] = offsets[1][0] = 0;
    for (uint32_t i = 0; i < count; i++) {
        uint64_t real = collation_length(&served->collation, &samples->shaping,
                                         member_field_id(samples, members, &served->collation, i));
        const uint64_t both[] = {real, sequences_padded(&served->collation, sequences, real)};
        lengths[i] = (int64_t)real;
        for (size_t kind = 0; kind < 2; kind++) {
            sums[kind] += both[kind];
            longest[kind] = max_u64(longest[kind], both[kind]);
            offsets[kind][i + 1] = (int32_t)sums[kind];
        }
    }
    *(uint64_t *)shaped(slot, spots[LAYOUT(MAX_SEQLEN)], NULL, 0) = longest[0];
    *(uint64_t *)shaped(slot, spots[LAYOUT(MAX_SEQLEN_PADDED)], NULL, 0) = longest[1];
}

static void write_grids(const struct samples *samples, const struct served *served,
                        const struct members *members, uint8_t *slot) {
    int32_t *grids =
        shaped(slot, served->layouts[LAYOUT(GRID_SIZES)], (uint64_t[]){members->count, 3}, 2);
    for (uint32_t i = 0; i < members->count; i++) {
        const uint64_t *dims =
            snapshot_shape(samples->snapshot, served->collation.field,
                           member_field_id(samples, members, &served->collation, i));
        for (size_t axis = 0; axis < 3; axis++)
            *grids++ = (int32_t)(dims[axis + 1] / served->collation.patch[axis]);
    }
}

static void describe_field(const struct samples *samples, const struct served *served,
                           const struct members *members, uint8_t *slot) {
    const struct collation *collation = &served->collation;
    struct shape shape = collation_shape(collation, &samples->shaping,
                                         member_field_id(samples, members, collation, 0));
    if (served->pick->members) {
        size_t axis = shape.rank > 0;
        memmove(shape.dims + axis + 1, shape.dims + axis, (shape.rank - axis) * sizeof *shape.dims);
        shape.dims[axis] = served->pick->members;
        shape.rank++;
    }
    uint64_t dims[MAX_AXES + 1] = {members->count};
    size_t outer = collation->joining != JOIN_CONCATENATE;
    memcpy(dims + outer, shape.dims, shape.rank * sizeof *dims);
    if (collation->joining != JOIN_STACK) {
        struct sequences sequences = samples_sequences(samples, collation, members);
        dims[outer] = outer ? sequences.rows / members->count : sequences.rows;
        if (served->writes_layouts)
            write_offsets(samples, served, members, &sequences, slot);
    }
    shaped(slot, served->spot, dims, shape.rank + outer);
    if (!served->writes_layouts)
        return;
    shaped(slot, served->layouts[LAYOUT(POSITION_IDS)], dims, outer + 1);
    shaped(slot, served->layouts[LAYOUT(LOSS_MASK)], dims, outer + 1);
    if (collation->patched)
        write_grids(samples, served, members, slot);
}

static uint64_t append_text(uint8_t *out, uint64_t used, struct key text) {
    memcpy(out + used, text.bytes, text.size);
    out[used + text.size] = '\0';
    return used + text.size + 1;
}

static void name_samples(const struct samples *samples, const struct members *members,
                         uint8_t *slot) {
    uint64_t count = members->count, key_size = 0, meta_size = 0;
    uint64_t *ids = shaped(slot, samples->sample_ids, &count, 1);
    uint8_t *keys = slot + samples->keys.offset;
    for (uint32_t i = 0; i < count; i++) {
        uint64_t sample = member_id(samples, members, i);
        struct key key = SNAPSHOT_KEY(samples->snapshot, sample);
        ids[i] = sample;
        if (samples->snapshot->schema->key_kind == KEY_STRING)
            key_size = append_text(keys, key_size, key);
        else
            ((int64_t *)keys)[key_size++] = key_decode_integer(key.bytes);
        if (members->variants)
            sample = members->variants[member_number(members, i)];
        meta_size = append_text(slot + samples->metas_spot.offset, meta_size,
                                metas_text(&samples->metas, sample));
    }
    shaped(slot, samples->keys, &key_size, 1);
    shaped(slot, samples->metas_spot, &meta_size, 1);
    int64_t *servings =
        samples->draws.servings ? shaped(slot, samples->servings_spot, &count, 1) : NULL;
    for (uint32_t i = 0; servings && i < count; i++)
        servings[i] = samples->draws.servings[member_number(members, i)];
}

/* Every rank adds the same numbers in the same order, so all get the same bits. */
static struct step_totals add_up(const struct samples *samples, uint64_t step) {
    const uint32_t *starts = samples->schedule->starts;
    const double *sums = samples->mask_sums.data;
    uint64_t packs = cached_plan_packing(samples->cached_plan)->packs_per_step;
    struct step_totals totals = {.step = step + 1};
    for (uint32_t i = starts[step * packs]; i < starts[(step + 1) * packs]; i++) {
        uint64_t sample = samples_id(samples, samples->schedule->samples[i]);
        totals.tokens += (int64_t)collation_length(&samples->by, &samples->shaping, sample);
        totals.mask_sum += sums ? sums[sample] : 0;
    }
    return totals;
}

void samples_write_labels(struct samples *samples, const struct members *members, uint64_t step,
                          uint8_t *slot) {
    for (size_t i = 0; i < samples->picks.count; i++)
        if (!samples->fields[i].pick->place)
            describe_field(samples, &samples->fields[i], members, slot);
    name_samples(samples, members, slot);
    if (!samples->global_tokens.room)
        return;
    if (samples->totals.step != step / samples->per_rank + 1)
        samples->totals = add_up(samples, step / samples->per_rank);
    *(int64_t *)(slot + samples->global_tokens.offset) = samples->totals.tokens;
    if (samples->global_mask_sum.room)
        *(double *)(slot + samples->global_mask_sum.offset) = samples->totals.mask_sum;
}
