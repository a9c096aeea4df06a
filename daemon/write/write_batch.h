/* Changes that a writer has accepted and that are not yet durable. Once its payload is written, a
 * write batch needs nothing more of its writer, so another thread may flush it. */
#pragma once

#include "daemon/write/chunker.h"
#include "daemon/write/pending_keys.h"

/* Zero all but `dataset` and `writer_id` to start. */
struct write_batch {
    struct dataset *dataset;
    struct key writer_id;
    struct buffer puts, changes;
    uint64_t put_bytes;
    uint64_t promised; /* Of a size limit. */
    size_t whole;      /* Changes that have all their payload. Only these are flushed. */
    uint64_t sequence; /* Of the last put that is whole. */
    struct written written;
};

static inline size_t write_batch_count(const struct write_batch *batch) {
    return BUFFER_COUNT(batch->changes, struct change);
}

/* What else the flush's transaction does. */
struct flush_extras {
    bool commit;
    bool finish; /* After a commit: followers end here. */
    bool forget_writer;
    uint64_t version; /* Set to the newest after a commit. */
};

/* Makes the whole changes durable. It clears the write batch even on failure. */
int write_batch_flush(struct write_batch *batch, struct flush_extras *extras, struct error *err);
/* Forgets every change, and its key is no longer pending. */
void write_batch_clear(struct write_batch *batch);

/* The last sequence that this writer has flushed, or 0. */
int write_batch_durable_sequence(const struct write_batch *batch, uint64_t *sequence,
                                 struct error *err);
