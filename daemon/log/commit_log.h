/* The commit log, which followers read: each sample under the version that added it, and within a
 * version in key order. A dataset gets one with its first follower or size limit, so others pay
 * nothing. It says no more than the table of samples does, and is built again after compacting. */
#pragma once

#include "daemon/dataset/samples.h"
#include "proto/wire.pb-c.h"

/* The first byte of each name in TABLE_LEDGER. */
enum ledger_kind {
    LEDGER_CURSOR = 'c',
    LEDGER_ENTRY = 'e',
    LEDGER_HEAD = 'h',
    LEDGER_MARK = 'm',
    LEDGER_SEGMENT = 's',
    LEDGER_SPENT = 'x',
};

/* Numbers in it are big-endian, so that they sort. */
struct ledger_name {
    size_t size;
    uint8_t bytes[256];
};

struct ledger_name ledger_name(enum ledger_kind kind);
void ledger_name_add_number(struct ledger_name *name, uint64_t number);
/* A long key is cut, and ends in its hash. */
void ledger_name_add_key(struct ledger_name *name, struct key key);
/* The number that follows the kind, or 0. */
uint64_t ledger_name_number(struct key name);

static inline struct key ledger_key(const struct ledger_name *name) {
    return (struct key){name->bytes, name->size};
}

static inline bool ledger_is(struct raw_entry entry, enum ledger_kind kind) {
    return entry.key.size && entry.key.bytes[0] == kind;
}

/* All zeros if the dataset has no log. */
struct ledger_head {
    bool exists, complete;
    struct hash identity; /* Logs that share it have the same order. */
    uint64_t row_bytes, size_limit, dropped_version, dropped_samples;
};

int ledger_get_head(struct txn *txn, struct ledger_head *head, struct error *err);
/* Gives a new head its identity. */
int ledger_put_head(struct txn *txn, const struct dataset *dataset, struct ledger_head *head,
                    struct error *err);
int ledger_read_head(struct dataset *dataset, struct ledger_head *head, struct error *err);

/* Starts the log if need be, which reads the whole index once. */
int ledger_start(struct dataset *dataset, struct error *err);
/* Lists a change that a flush makes. */
int ledger_list(struct txn *txn, const struct ledger_head *head, struct key key, uint64_t version,
                const Record__Sample *record, struct error *err);
/* Ends the log at the newest version, unless it has an end already. */
int ledger_finish(struct txn *txn, struct error *err);
int ledger_is_finished(struct dataset *dataset, bool *finished, struct error *err);

struct ledger_place {
    struct ledger_name entry; /* At or before a sample. */
    uint64_t sample;          /* The number before it. */
};

/* The oldest that is kept. */
struct ledger_place ledger_first_place(const struct ledger_head *head);

/* Visits the committed samples from `place` on, and moves it along. A visitor that gives CODE_END
 * stops the walk before its sample. `*ended` is set if no more will ever come. Fails with
 * CODE_NOT_FOUND if the place has been dropped. */
int ledger_walk(struct dataset *dataset, struct ledger_place *place, sample_visitor *visit,
                void *context, bool *ended, struct error *err);
int ledger_fail_dropped(const struct dataset *dataset, struct error *err);
