#include "daemon/write/draft.h"
#include "daemon/log/retention.h"

#include "daemon/dataset/versions.h"
#include "daemon/index/totals.h"
#include "daemon/log/commit_log.h"
#include "daemon/log/evicted_keys.h"

static void advance_counters(struct totals *totals, struct key key, const Record__Sample *record) {
    Record__Version *version = &totals->version;
    if (totals->schema->key_kind == KEY_INTEGER)
        version->next_key = key_after(version->next_key, key);
    for (size_t i = 0; i < sample_extent_count(record); i++)
        version->next_segment =
            (uint32_t)max_u64(version->next_segment, sample_extents(record)[i].segment + 1);
}

struct drafting {
    struct dataset *dataset;
    struct totals totals;
    struct commit_log_head head;
};

static int apply_one(struct txn *txn, struct drafting *drafting, const struct change *change,
                     struct extent *extents, struct error *err) {
    struct totals *totals = &drafting->totals;
    struct key key = change_key(change);
    bool evicted; /* Another writer's copy may have come and gone. */
    TRY(evicted_keys_has(txn, drafting->dataset, key, &evicted, err));
    if (evicted)
        return CODE_OK;
    Record__Sample *old, record = RECORD__SAMPLE__INIT;
    TRY(samples_get(txn, totals->schema, key, VERSION_DRAFT, &old, err));
    /* Pending keys let an add through only if the key is free, or another writer has the same
     * bytes. */
    bool already_there = old && (change->mode == WIRE__PUT__MODE__ADD || drafting->head.size_limit);
    if (change->shared)
        already_there |= change->mode == WIRE__PUT__MODE__REMOVE
                             ? !old
                             : sample_is_fresh(old, change->entry->stamp);
    if (old && !already_there)
        totals_count(totals, old, UINT64_MAX);
    record_free(old);
    if (already_there)
        return CODE_OK;

    record.removed = change->mode == WIRE__PUT__MODE__REMOVE;
    if (!record.removed) {
        const Wire__Put__Entry *entry = change->entry;
        record.hash = entry->hash;
        record.meta = entry->meta;
        record.stamp = entry->stamp;
        record.n_dims = entry->n_dims;
        record.dims = entry->dims;
        record.n_kept = entry->n_kept;
        record.kept = entry->kept;
        record.n_losses = entry->n_losses;
        record.losses = entry->losses;
        record.n_extents = change->extent_count * EXTENT_WORDS;
        record.extents = change->extent_count ? (uint32_t *)(extents + change->first_extent) : NULL;
        totals_count(totals, &record, 1);
        advance_counters(totals, key, &record);
    }
    totals->version.changes++;
    TRY(commit_log_list(txn, &drafting->head, key, totals->version.number, &record, err));
    return samples_put(txn, totals->schema, key, totals->version.number, &record, err);
}

int draft_apply(struct txn *txn, struct dataset *dataset, const struct change *changes,
                size_t count, struct extent *extents, struct error *err) {
    struct drafting drafting = {.dataset = dataset};
    Record__Version *draft;
    TRY(commit_log_get_head(txn, &drafting.head, err));
    TRY(versions_get_draft(txn, &draft, err));
    totals_init(&drafting.totals, dataset_schema(dataset), draft);
    int code = CODE_OK;
    for (size_t i = 0; code == CODE_OK && i < count; i++)
        if (changes[i].needed)
            code = apply_one(txn, &drafting, &changes[i], extents, err);
    if (code == CODE_OK)
        code = versions_put_draft(txn, &drafting.totals.version, err);
    record_free(draft);
    return code;
}
