#include "daemon/write/write_batch.h"
#include "daemon/log/retention.h"

#include "daemon/dataset/versions.h"
#include "daemon/log/commit_log.h"
#include "daemon/log/cursors.h"
#include "daemon/write/draft.h"
#include "proto/frame.h"

void backlog_clear(struct backlog *backlog) {
    struct dataset *dataset = backlog->dataset;
    pthread_mutex_lock(&dataset->write_lock);
    for (size_t i = 0; i < backlog_count(backlog); i++)
        claims_drop(dataset, (struct change *)backlog->changes.data + i);
    pthread_mutex_unlock(&dataset->write_lock);
    for (size_t i = 0; i < BUFFER_COUNT(backlog->puts, Wire__Put *); i++)
        frame_free_message(((Wire__Put **)backlog->puts.data)[i]);
    buffer_free(&backlog->puts);
    buffer_free(&backlog->changes);
    written_free(&backlog->written);
    retention_settle(dataset, backlog->promised);
    backlog->put_bytes = backlog->promised = backlog->whole = 0;
}

struct flush {
    const struct backlog *backlog;
    struct flush_extras *extras;
};

static int flush_in(struct txn *txn, void *context, struct error *err) {
    const struct flush *flush = context;
    const struct backlog *backlog = flush->backlog;
    if (backlog->whole) {
        Record__Writer record = RECORD__WRITER__INIT;
        record.durable_sequence = backlog->sequence;
        TRY(draft_apply(txn, backlog->dataset, backlog->changes.data, backlog->whole,
                        backlog->written.extents.data, err));
        TRY(txn_put(txn, TABLE_WRITERS, backlog->writer_id, &record.base, err));
    }
    if (flush->extras->forget_writer)
        TRY(txn_delete(txn, TABLE_WRITERS, backlog->writer_id, err));
    if (flush->extras->commit)
        TRY((backlog->dataset->retention.size_limit ? versions_commit_alone : versions_commit)(
            txn, &flush->extras->version, err));
    return flush->extras->finish ? ledger_finish(txn, err) : CODE_OK;
}

int backlog_flush(struct backlog *backlog, struct flush_extras *extras, struct error *err) {
    /* Bytes reach the disk before the index names them. A crash in between wastes space, but
     * cannot show a torn sample. */
    int code = written_sync(&backlog->written, backlog->dataset, err);
    /* Only followers make room under a size limit, and they get only what is committed. */
    extras->commit |= backlog->whole && backlog->dataset->retention.size_limit;
    if (code == CODE_OK && (backlog->whole || extras->commit || extras->forget_writer))
        code =
            index_write(backlog->dataset->index, flush_in, &(struct flush){backlog, extras}, err);
    if (code == CODE_OK && backlog->written.packer)
        retention_end_segments(backlog->dataset, backlog->written.packer,
                               &backlog->written.segment);
    if (code == CODE_OK && extras->commit)
        cursors_notify(backlog->dataset);
    backlog_clear(backlog);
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

int backlog_durable_sequence(const struct backlog *backlog, uint64_t *sequence, struct error *err) {
    struct lookup lookup = {backlog->writer_id, NULL};
    int code = index_read(backlog->dataset->index, look_up, &lookup, err);
    *sequence = lookup.record ? lookup.record->durable_sequence : 0;
    record_free(lookup.record);
    return code;
}
