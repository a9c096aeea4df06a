#include "daemon/write/write_batch.h"

#include "daemon/dataset/versions.h"
#include "daemon/index/totals.h"
#include "daemon/log/commit_log.h"
#include "daemon/log/cursors.h"
#include "daemon/log/evicted_keys.h"
#include "daemon/log/retention.h"
#include "proto/frame.h"

void write_batch_clear(struct write_batch *batch) {
    struct dataset *dataset = batch->dataset;
    pthread_mutex_lock(&dataset->write_lock);
    for (size_t i = 0; i < write_batch_count(batch); i++)
        pending_keys_drop(dataset, (struct change *)batch->changes.data + i);
    pthread_mutex_unlock(&dataset->write_lock);
    for (size_t i = 0; i < BUFFER_COUNT(batch->puts, Wire__Put *); i++)
        frame_free_message(((Wire__Put **)batch->puts.data)[i]);
    buffer_free(&batch->puts);
    buffer_free(&batch->changes);
    written_free(&batch->written);
    retention_settle(dataset, batch->promised);
    batch->put_bytes = batch->promised = batch->whole = 0;
}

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
        record.n_extents = change->extent_count * EXTENT_WORDS;
        record.extents = change->extent_count ? (uint32_t *)(extents + change->first_extent) : NULL;
        totals_count(totals, &record, 1);
        advance_counters(totals, key, &record);
    }
    totals->version.changes++;
    TRY(commit_log_list(txn, &drafting->head, key, totals->version.number, &record, err));
    return samples_put(txn, totals->schema, key, totals->version.number, &record, err);
}

/* Enters the whole changes into the index, and keeps the draft's totals and digest current. */
static int apply_to_draft(struct txn *txn, const struct write_batch *batch, struct error *err) {
    const struct change *changes = batch->changes.data;
    struct drafting drafting = {.dataset = batch->dataset};
    Record__Version *draft;
    TRY(commit_log_get_head(txn, &drafting.head, err));
    TRY(versions_get_draft(txn, &draft, err));
    totals_init(&drafting.totals, dataset_schema(batch->dataset), draft);
    int code = CODE_OK;
    for (size_t i = 0; code == CODE_OK && i < batch->whole; i++)
        if (changes[i].needed)
            code = apply_one(txn, &drafting, &changes[i], batch->written.extents.data, err);
    if (code == CODE_OK)
        code = versions_put_draft(txn, &drafting.totals.version, err);
    record_free(draft);
    return code;
}

struct flush {
    const struct write_batch *batch;
    struct flush_extras *extras;
};

static int flush_in(struct txn *txn, void *context, struct error *err) {
    const struct flush *flush = context;
    const struct write_batch *batch = flush->batch;
    if (batch->whole) {
        Record__Writer record = RECORD__WRITER__INIT;
        record.durable_sequence = batch->sequence;
        TRY(apply_to_draft(txn, batch, err));
        TRY(txn_put(txn, TABLE_WRITERS, batch->writer_id, &record.base, err));
    }
    if (flush->extras->forget_writer)
        TRY(txn_delete(txn, TABLE_WRITERS, batch->writer_id, err));
    if (flush->extras->commit)
        TRY((batch->dataset->retention.size_limit ? versions_commit_alone : versions_commit)(
            txn, &flush->extras->version, err));
    return flush->extras->finish ? commit_log_finish(txn, err) : CODE_OK;
}

int write_batch_flush(struct write_batch *batch, struct flush_extras *extras, struct error *err) {
    /* Bytes reach the disk before the index names them. A crash in between wastes space, but
     * cannot show a torn sample. */
    int code = written_sync(&batch->written, batch->dataset, err);
    /* Only followers make room under a size limit, and they get only what is committed. */
    extras->commit |= batch->whole && batch->dataset->retention.size_limit;
    if (code == CODE_OK && (batch->whole || extras->commit || extras->forget_writer))
        code = index_write(batch->dataset->index, flush_in, &(struct flush){batch, extras}, err);
    if (code == CODE_OK && batch->written.chunker)
        retention_end_segments(batch->dataset, batch->written.chunker, &batch->written.segment);
    if (code == CODE_OK && extras->commit)
        cursors_notify(batch->dataset);
    write_batch_clear(batch);
    return code;
}

struct lookup {
    struct key writer_id;
    Record__Writer *record;
};

static int look_up(struct txn *txn, void *context, struct error *err) {
    struct lookup *lookup = context;
    return txn_get(txn, TABLE_WRITERS, lookup->writer_id, &record__writer__descriptor,
                   &lookup->record, err);
}

int write_batch_durable_sequence(const struct write_batch *batch, uint64_t *sequence,
                                 struct error *err) {
    struct lookup lookup = {batch->writer_id, NULL};
    int code = index_read(batch->dataset->index, look_up, &lookup, err);
    *sequence = lookup.record ? lookup.record->durable_sequence : 0;
    record_free(lookup.record);
    return code;
}
