#include "daemon/store/draft.h"

#include "daemon/store/samples.h"
#include "daemon/store/versions.h"
#include "proto/frame.h"

struct totals {
    const struct schema *schema;
    Record__Version version;
    struct hash digest;
    uint64_t rows[MAX_FIELDS], bytes[MAX_FIELDS];
};

/* `sign` is 1 or, to take a sample out, -1 modulo 2^64. */
static void count_sample(struct totals *totals, const Record__Sample *record, uint64_t sign) {
    struct hash hash = hash_load(record->hash.data, record->hash.len);
    totals->digest = (sign == 1 ? hash_add : hash_subtract)(totals->digest, hash);
    totals->version.samples += sign;
    for (size_t i = 0; i < totals->schema->field_count; i++) {
        totals->rows[i] += sign * field_rows(&totals->schema->fields[i], record->dims);
        totals->bytes[i] += sign * field_bytes(&totals->schema->fields[i], record->dims);
    }
}

static void advance_counters(struct totals *totals, struct key key, const Record__Sample *record) {
    Record__Version *version = &totals->version;
    if (totals->schema->key_kind == KEY_INTEGER)
        version->next_key = key_after(version->next_key, key);
    for (size_t i = 0; i < sample_extent_count(record); i++)
        version->next_segment =
            (uint32_t)max_u64(version->next_segment, sample_extents(record)[i].segment + 1);
}

static int apply_one(struct txn *txn, struct totals *totals, const struct change *change,
                     struct extent *extents, struct error *err) {
    struct key key = change_key(change);
    Record__Sample *old, record = RECORD__SAMPLE__INIT;
    TRY(samples_get(txn, totals->schema, key, VERSION_DRAFT, &old, err));
    /* Claims let an add through only if the key is free, or another writer has the same bytes. */
    bool already_there = old && change->mode == WIRE__PUT__MODE__ADD;
    if (old && !already_there)
        count_sample(totals, old, UINT64_MAX);
    record_free(old);
    if (already_there)
        return CODE_OK;

    record.removed = change->mode == WIRE__PUT__MODE__REMOVE;
    if (!record.removed) {
        const Wire__Put__Entry *entry = change->entry;
        record.hash = entry->hash;
        record.meta = entry->meta;
        record.n_dims = entry->n_dims;
        record.dims = entry->dims;
        record.n_kept = entry->n_kept;
        record.kept = entry->kept;
        record.n_extents = change->extent_count * EXTENT_WORDS;
        record.extents = change->extent_count ? (uint32_t *)(extents + change->first_extent) : NULL;
        count_sample(totals, &record, 1);
        advance_counters(totals, key, &record);
    }
    totals->version.changes++;
    return samples_put(txn, totals->schema, key, totals->version.number, &record, err);
}

int draft_apply(struct txn *txn, const struct schema *schema, const struct change *changes,
                size_t count, struct extent *extents, struct error *err) {
    Record__Version *draft;
    TRY(versions_get_draft(txn, &draft, err));
    struct totals totals = {.schema = schema, .version = *draft};
    totals.digest = hash_load(draft->digest.data, draft->digest.len);
    for (size_t i = 0; i < schema->field_count && i < draft->n_rows && i < draft->n_bytes; i++) {
        totals.rows[i] = draft->rows[i];
        totals.bytes[i] = draft->bytes[i];
    }
    totals.version.digest = wire_bytes(&totals.digest, sizeof totals.digest);
    totals.version.n_rows = totals.version.n_bytes = schema->field_count;
    totals.version.rows = totals.rows;
    totals.version.bytes = totals.bytes;

    int code = CODE_OK;
    for (size_t i = 0; code == CODE_OK && i < count; i++)
        if (changes[i].needed)
            code = apply_one(txn, &totals, &changes[i], extents, err);
    if (code == CODE_OK)
        code = versions_put_draft(txn, &totals.version, err);
    record_free(draft);
    return code;
}
