#include "daemon/write/write_batch.h"
#include "daemon/log/retention.h"

#include "daemon/dataset/versions.h"
#include "daemon/log/commit_log.h"
#include "daemon/log/cursors.h"
#include "daemon/write/draft.h"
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
        TRY(draft_apply(txn, batch->dataset, batch->changes.data, batch->whole,
                        batch->written.extents.data, err));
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
