/* Measures samples against a token budget, and refuses settings that cannot be packed. */

#include "daemon/snapshot/sums.h"
#include "daemon/stream/request.h"
#include "daemon/stream/samples/samples.h"

#include <inttypes.h>
#include <string.h>

/* Without `by`, the largest patched field, or else any sequence if all have as many rows. */
static int choose_by(struct samples *samples, const Record__Version *version,
                     ProtobufCBinaryData name, const struct collation *collations,
                     struct error *err) {
    const struct schema *schema = samples->snapshot->schema;
    size_t by = schema->field_count, other = by;
    for (size_t i = 0; i < schema->field_count && i < version->n_rows && i < version->n_bytes;
         i++) {
        if (collations[i].joining == JOIN_STACK || collations[i].is_drawn)
            continue;
        if (by == schema->field_count ||
            (collations[i].patched &&
             (!collations[by].patched || version->bytes[i] > version->bytes[by])))
            by = i;
        else if (version->rows[i] != version->rows[by])
            other = i;
    }
    if (name.len) {
        struct field_list found;
        TRY(picks_find(&samples->picks, name, &found, err));
        by = found.fields[0];
    }
    if (by < schema->field_count && collations[by].is_drawn)
        return FAIL(err, CODE_INVALID,
                    "field %s is drawn by odds, so it cannot set a pack's budget; name a field of "
                    "the left side with `by`, or use samples with `pad`",
                    quote(schema->fields[by].name).text);
    if (!name.len && other < schema->field_count && !collations[by].patched)
        return FAIL(
            err, CODE_INVALID,
            "fields %s and %s differ in length; say with `by` whose rows the budget counts, "
            "or give a `patch` for latents",
            quote(schema->fields[by].name).text, quote(schema->fields[other].name).text);
    if (by == schema->field_count || collations[by].joining == JOIN_STACK)
        return FAIL(err, CODE_INVALID,
                    "the budget counts the rows of a field, which must be neither a scalar nor in "
                    "`stack`; choose another with `by`");
    samples->by = collations[by];
    return CODE_OK;
}

static int check_joinable(const struct samples *samples, const struct collation *collation,
                          struct error *err) {
    const struct snapshot *snapshot = samples->snapshot;
    const struct field *field = &snapshot->schema->fields[collation->field];
    uint64_t first = samples_id(samples, 0);
    size_t count;
    const uint64_t *expected = collation_fixed_dims(collation, &samples->shaping, first, &count);
    for (uint32_t i = 1; count && i < samples->count; i++) {
        uint64_t sample = samples_id(samples, i);
        if (memcmp(expected, collation_fixed_dims(collation, &samples->shaping, sample, &count),
                   count * sizeof *expected) != 0)
            return FAIL(
                err, CODE_INVALID,
                "field %s is %s in sample %s but %s in sample %s, so they cannot share a "
                "pack; %sleave one out with `keys`, or the field with `fields`",
                quote(field->name).text,
                phrase_shape(snapshot_shape(snapshot, collation->field, first), field->rank).text,
                snapshot_phrase(snapshot, first).text,
                phrase_shape(snapshot_shape(snapshot, collation->field, sample), field->rank).text,
                snapshot_phrase(snapshot, sample).text,
                field->rank == 4 && !collation->patched ? "give a `patch`, or " : "");
    }
    return CODE_OK;
}

/* An empty sample counts as one token, which bounds the samples of a pack. */
static int take_lengths(struct samples *samples, uint64_t budget, bool skip, uint32_t *lengths,
                        struct error *err) {
    uint64_t longest = 0, shortest = UINT64_MAX, culprit = 0, oversize = 0;
    uint32_t kept = 0;
    for (uint32_t i = 0; i < samples->count; i++) {
        uint64_t sample = samples_id(samples, i);
        TRY(collation_check(&samples->by, &samples->shaping, sample, err));
        uint64_t length = max_u64(collation_length(&samples->by, &samples->shaping, sample), 1);
        if (samples->by.pad_multiple > 1)
            length = round_up(length, samples->by.pad_multiple);
        culprit = length > longest ? sample : culprit;
        longest = max_u64(longest, length);
        shortest = min_u64(shortest, length);
        if (length <= budget && skip)
            samples->ids[kept] = (uint32_t)sample;
        if (length <= budget)
            lengths[kept++] = (uint32_t)length;
        else if (oversize++ < SKIPPED_LISTED &&
                 !buffer_append(&samples->skipped, &sample, sizeof sample))
            return FAIL_MEMORY(err);
    }
    if (oversize && !skip)
        return FAIL(err, CODE_INVALID,
                    "max_tokens is %" PRIu64 ", but sample %s has %" PRIu64 " tokens, and %" PRIu64
                    " of %u samples have more than fit; use max_tokens=%" PRIu64
                    " or more, or oversize=\"skip\" to leave them out",
                    budget, snapshot_phrase(samples->snapshot, culprit).text, longest, oversize,
                    samples->count, longest);
    if (kept == 0)
        return FAIL(err, CODE_INVALID,
                    "max_tokens is %" PRIu64 ", which would skip every sample; they have %" PRIu64
                    " to %" PRIu64 " tokens",
                    budget, shortest, longest);
    samples->count = kept;
    samples->source.plan.skipped = oversize;
    return CODE_OK;
}

static int check_enough(const struct samples *samples, uint64_t count, const char *whose,
                        uint64_t packs, struct error *err) {
    uint64_t ranks = samples->data_size;
    if (count < ranks)
        return FAIL(err, CODE_INVALID,
                    "the %" PRIu64 " samples %s cannot give each of %" PRIu64
                    " data ranks a pack; that takes at least %" PRIu64
                    " samples, or at most %" PRIu64 " ranks",
                    count, whose, ranks, ranks, count);
    if (count < packs)
        return FAIL(err, CODE_INVALID,
                    "the %" PRIu64 " samples %s cannot make the %" PRIu64
                    " packs of a step; that takes at least %" PRIu64
                    " samples, or packs_per_step=%" PRIu64 " or less",
                    count, whose, packs, packs, count / ranks * ranks);
    return CODE_OK;
}

int samples_measure(struct samples *samples, const Wire__OpenStream *request,
                    const struct collation *collations, uint32_t *numbers,
                    struct plan_settings *settings, struct error *err) {
    const Wire__OpenStream__Packs *packs = request->packs;
    const Wire__Mock *defaults = samples->snapshot->origin.pack_defaults;
    uint64_t budget = packs->max_tokens || !defaults ? packs->max_tokens : defaults->max_tokens;
    uint64_t per_step = packs->packs_per_step ? packs->packs_per_step : request->data_size;
    if (budget == 0 || budget > PACK_MAX_TOKENS || packs->attention_parity > PACK_MAX_TOKENS)
        return FAIL(
            err, CODE_INVALID,
            "give max_tokens, the budget of a pack, from 1 to %d; a length in `balance` has "
            "the same limit",
            PACK_MAX_TOKENS);
    TRY(request_check_batch(request, "packs_per_step", per_step, PACK_MAX_PER_STEP, err));
    TRY(choose_by(samples, samples->snapshot->version, packs->by, collations, err));
    TRY(take_lengths(samples, budget, packs->skip_oversize, numbers, err));
    for (size_t i = 0; i < samples->picks.count; i++)
        TRY(check_joinable(samples, &samples->fields[i].collation, err));
    TRY(check_enough(samples, samples->count, "that are eligible", per_step, err));
    if (packs->effective_batch)
        TRY(check_enough(samples, packs->effective_batch, "of effective_batch_size", per_step,
                         err));
    if (packs->mask.len)
        TRY(sums_open(&samples->mask_sums, samples->snapshot, packs->mask, err));

    struct packing *packing = &settings->packing;
    bool derives_packs = packs->effective_batch && !packs->packs_per_step;
    packing->budget = (uint32_t)budget;
    packing->max_samples = (uint32_t)min_u64(packs->max_samples - 1, UINT32_MAX - 1) + 1;
    packing->packs_per_step = derives_packs ? 0 : (uint32_t)per_step;
    packing->parity = (uint32_t)packs->attention_parity;
    packing->padded = packs->padded;
    packing->drop_last = request->drop_last;
    packing->max_steps = request->max_steps;
    settings->samples_per_step = (uint32_t)min_u64(packs->effective_batch, UINT32_MAX);
    settings->ranks = derives_packs ? request->data_size : 1;
    return CODE_OK;
}

void samples_count_packs(struct samples *samples) {
    const struct packing *packing = cached_plan_packing(samples->cached_plan);
    struct batch_source *source = &samples->source;
    samples->per_rank = packing->packs_per_step / samples->data_size;
    samples->most = packing_most_samples(packing);
    source->steps = packing->steps * samples->per_rank;
    source->plan.global_batch = packing->packs_per_step;
    source->plan.max_tokens = packing->budget;
    source->plan.dropped = samples->count - packing->served;
}
