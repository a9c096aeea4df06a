/* One open dataset, shared by every client that uses it. The store owns it: see store.h. */
#pragma once

#include "daemon/dataset/table.h"
#include "daemon/index/index.h"
#include "daemon/index/schema.h"
#include "daemon/segment/segments.h"
#include "proto/buffer.h"

#define STORE_FORMAT 1
#define ATTACHED_FORMAT 2 /* Of a dataset whose payload is at a location. */
#define ENCODED_FORMAT 3  /* Of a stored dataset with an encoded field. */
#define DATASET_RECORD_KEY ((struct key){(const uint8_t *)"dataset", 7}) /* In TABLE_INFO. */

struct mock;
struct policy;

/* The state of retention.h and cursors.h. */
struct retention {
    _Atomic uint64_t size_limit; /* 0 for none. Changed under the write lock. */
    _Atomic uint64_t dropped_samples;
    _Atomic uint64_t unflushed; /* Bytes that writers have been promised room for. */

    pthread_mutex_t
        lock; /* Inside the write lock. It guards the rest, and is held while dropping. */
    struct follower *followers;
    struct cursor *cursors;
    bool was_followed; /* Until then, producers wait rather than drop what nobody has seen. */
    unsigned pins;
    struct buffer writing; /* Segments with bytes that the index does not name yet. */
    uint64_t credit;       /* Room that is known without looking at the disk. */
};

struct dataset {
    char name[MAX_DATASET_NAME + 1];
    uint8_t id[DATASET_ID_BYTES];
    uint64_t seed;
    int folder;
    struct index *index;
    Record__Dataset *_Atomic record; /* Its `fields` may be out of date. */
    struct buffer
        old_records; /* With replaced fingerprints, which a thread may still be reading. */
    struct schema *_Atomic schema; /* NULL until the first sample, then fixed. */
    struct segments files;
    struct block_source *blocks; /* Its files, a mock's values, or its remote. */
    struct remote *remote;       /* NULL unless it is attached to a location. */
    struct table_folder tables;
    _Atomic unsigned writers, streams;

    struct mock *mock; /* NULL if its samples are stored. */
    struct retention retention;

    pthread_mutex_t write_lock; /* Guards the next six. */
    void *leases;               /* Keys that a writer has been given to make. */
    uint64_t lease_count;
    void *pending_keys; /* Keys that writers have accepted but not flushed. */
    int64_t next_key;
    uint32_t next_segment;
    struct buffer spare_appenders; /* Left by closed writers, for the next ones to fill. */
    uint64_t segment_bytes;
    _Atomic bool frozen; /* Set under the lock: nothing may change its index. */

    pthread_mutex_t table_lock; /* Guards the next, and the making of a mock's values. */
    struct snapshot *snapshot;  /* The last one used. */

    struct store *store;   /* The store guards the rest. */
    struct policy *policy; /* Set while it is open under a name. */
    unsigned references;
    uint64_t released_at;
    bool is_hidden; /* It is not yet listed, or no longer. Its folder goes when it is closed. */
    struct path hidden_name;
};

/* The format that a record with these contents has. */
uint32_t dataset_record_format(const Record__Dataset *record);
/* Never NULL: a dataset that has had no sample has no fields. */
const struct schema *dataset_schema(struct dataset *dataset);
/* Stores the first sample's schema and takes it over on success. Needs the write lock. */
int dataset_set_schema(struct dataset *dataset, struct schema *schema, struct error *err);

/* Fails for an attached dataset. `what` completes "... it cannot be ... here". */
int dataset_check_stored(const struct dataset *dataset, const char *what, struct error *err);
/* Fails with CODE_BUSY if it has writers or followers, or is frozen already. */
int dataset_freeze(struct dataset *dataset, struct error *err);
/* Needs the write lock, until the change is made. */
int dataset_check_not_frozen(const struct dataset *dataset, struct error *err);
