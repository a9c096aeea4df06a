/* A dataset's LMDB index: tables of checksummed protobuf records, in a map that grows by itself. */
#pragma once

#include "daemon/index/records.pb-c.h"
#include "proto/error.h"
#include "proto/key.h"

#include <stdbool.h>

#define INDEX_FILE "index.mdb"

enum table_id { TABLE_INFO, TABLE_VERSIONS, TABLE_SAMPLES, TABLE_WRITERS, TABLE_LOG, TABLE_COUNT };

struct index;
struct txn;

/* A raw entry, valid until its transaction ends or writes. `key.bytes` is NULL past the end. */
struct raw_entry {
    struct key key;
    struct key value;
};

/* Makes the index if the folder has none. The folder must outlive it. */
int index_open(int folder, struct index **out, struct error *err);
void index_close(struct index *index);

/* Runs `body` in a transaction, from any thread. A write is durable on return; its body may run
 * again after the map has grown. A body must not start another transaction. */
typedef int txn_body(struct txn *txn, void *context, struct error *err);
int index_read(struct index *index, txn_body *body, void *context, struct error *err);
int index_write(struct index *index, txn_body *body, void *context, struct error *err);

/* `*record` is NULL if the key is absent. Free records with record_free(). */
int txn_get(struct txn *txn, enum table_id table, struct key key,
            const ProtobufCMessageDescriptor *type, void *record, struct error *err);
int txn_put(struct txn *txn, enum table_id table, struct key key, const ProtobufCMessage *record,
            struct error *err);
int txn_delete(struct txn *txn, enum table_id table, struct key key, struct error *err);

/* The first entry at or after `key`, the ones after and before the last found, and the last of all.
 */
int txn_seek(struct txn *txn, enum table_id table, struct key key, struct raw_entry *entry,
             struct error *err);
int txn_next(struct txn *txn, enum table_id table, struct raw_entry *entry, struct error *err);
int txn_previous(struct txn *txn, enum table_id table, struct raw_entry *entry, struct error *err);
int txn_last(struct txn *txn, enum table_id table, struct raw_entry *entry, struct error *err);

bool entry_is_intact(struct raw_entry entry);
int entry_decode(struct raw_entry entry, const ProtobufCMessageDescriptor *type, void *record,
                 struct error *err);
void record_free(void *record);
