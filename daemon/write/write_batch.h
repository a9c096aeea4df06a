/* Changes that a writer has accepted and that are not yet durable. Once its payload is written, a
 * backlog needs nothing more of its writer, so another thread may flush it. */
#pragma once

#include "daemon/write/chunker.h"
#include "daemon/write/pending_keys.h"

/* Zero all but `dataset` and `writer_id` to start. */
struct backlog {
    struct dataset *dataset;
    struct key writer_id;
    struct buffer puts, changes;
    uint64_t put_bytes;
    uint64_t promised; /* Of a size limit. */
    size_t whole;      /* Changes that have all their payload. Only these are flushed. */
    uint64_t sequence; /* Of the last put that is whole. */
    struct written written;
};

static inline size_t backlog_count(const struct backlog *backlog) {
    return BUFFER_COUNT(backlog->changes, struct change);
}

/* What else the flush's transaction does. */
struct flush_extras {
    bool commit;
    bool finish; /* After a commit: followers end here. */
    bool forget_writer;
    uint64_t version; /* Set to the newest after a commit. */
};

/* Makes the whole changes durable. It clears the backlog even on failure. */
int backlog_flush(struct backlog *backlog, struct flush_extras *extras, struct error *err);
/* Forgets every change, and drops its claim. */
void backlog_clear(struct backlog *backlog);

/* The last sequence that this writer has flushed, or 0. */
int backlog_durable_sequence(const struct backlog *backlog, uint64_t *sequence, struct error *err);
