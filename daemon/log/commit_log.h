/* The commit log, which followers read: each sample under the version that added it, and within a
 * version in key order. A dataset gets one with its first follower or size limit, so others pay
 * nothing. It says no more than the table of samples does, and is built again after compacting. */
#pragma once

#include "daemon/dataset/samples.h"
#include "proto/wire.pb-c.h"

/* The first byte of each name in TABLE_LOG. */
enum commit_log_kind {
    LOG_CURSOR = 'c',
    LOG_ENTRY = 'e',
    LOG_HEAD = 'h',
    LOG_SEEK_POINT = 'm',
    LOG_SEGMENT = 's',
    LOG_EVICTED = 'x',
};

/* Numbers in it are big-endian, so that they sort. */
struct commit_log_name {
    size_t size;
    uint8_t bytes[256];
};

struct commit_log_name commit_log_name(enum commit_log_kind kind);
struct commit_log_name commit_log_numbered(enum commit_log_kind kind, uint64_t number);
void commit_log_name_add_number(struct commit_log_name *name, uint64_t number);
/* A long key is cut, and ends in its hash. */
void commit_log_name_add_key(struct commit_log_name *name, struct key key);
/* The number that follows the kind, or 0. */
uint64_t commit_log_name_number(struct key name);

static inline struct key commit_log_key(const struct commit_log_name *name) {
    return (struct key){name->bytes, name->size};
}

static inline bool commit_log_is(struct raw_entry entry, enum commit_log_kind kind) {
    return entry.key.size && entry.key.bytes[0] == kind;
}

/* All zeros if the dataset has no log. */
struct commit_log_head {
    bool exists, complete;
    struct hash identity; /* Logs that share it have the same order. */
    uint64_t row_bytes, size_limit, dropped_version, dropped_samples;
};

int commit_log_get_head(struct txn *txn, struct commit_log_head *head, struct error *err);
/* Gives a new head its identity. */
int commit_log_put_head(struct txn *txn, const struct dataset *dataset,
                        struct commit_log_head *head, struct error *err);
int commit_log_read_head(struct dataset *dataset, struct commit_log_head *head, struct error *err);

/* Starts the log if need be, which reads the whole index once. */
int commit_log_start(struct dataset *dataset, struct error *err);
/* Lists a change that a flush makes. */
int commit_log_list(struct txn *txn, const struct commit_log_head *head, struct key key,
                    uint64_t version, const Record__Sample *record, struct error *err);
/* Ends the log at the newest version, unless it has an end already. */
int commit_log_finish(struct txn *txn, struct error *err);
int commit_log_is_finished(struct dataset *dataset, bool *finished, struct error *err);

struct commit_log_place {
    struct commit_log_name entry; /* At or before a sample. */
    uint64_t sample;              /* The number before it. */
};

/* The oldest that is kept. */
struct commit_log_place commit_log_first_place(const struct commit_log_head *head);

/* Visits the committed samples from `place` on, and moves it along. A visitor that gives CODE_END
 * stops the walk before its sample. `*ended` is set if no more will ever come. Fails with
 * CODE_NOT_FOUND if the place has been dropped. */
int commit_log_walk(struct dataset *dataset, struct commit_log_place *place, sample_visitor *visit,
                    void *context, bool *ended, struct error *err);
int commit_log_fail_dropped(const struct dataset *dataset, struct error *err);
