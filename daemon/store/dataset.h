/* One open dataset, shared by every client that uses it. The store owns it: see store.h. */
#pragma once

#include "daemon/store/appender.h"
#include "daemon/store/index.h"
#include "daemon/store/retention.h"
#include "daemon/store/schema.h"
#include "daemon/store/segments.h"
#include "proto/buffer.h"

#define STORE_FORMAT 1
#define DATASET_RECORD_KEY ((struct key){(const uint8_t *)"dataset", 7}) /* In TABLE_INFO. */

struct blend;
struct mock;
struct policy;

struct dataset {
    char name[MAX_DATASET_NAME + 1];
    uint8_t id[DATASET_ID_BYTES];
    uint64_t seed;
    int folder;
    _Atomic uint32_t read_directly; /* Streams may bypass the page cache on segments below this. */
    struct index *index;
    Record__Dataset *_Atomic record; /* Its `fields` may be out of date. */
    struct buffer
        old_records; /* With replaced fingerprints, which a thread may still be reading. */
    struct schema *_Atomic schema; /* NULL until the first sample, then fixed. */
    struct segments segments;
    _Atomic unsigned writers, streams;

    struct mock *mock;         /* NULL if its samples are stored. */
    const struct blend *blend; /* Set if it stands in for a mixture. */
    struct retention retention;

    pthread_mutex_t write_lock; /* Guards the next six. */
    void *leases;               /* Keys that a writer has been given to make. */
    uint64_t lease_count;
    void *claims; /* Keys that writers have accepted but not flushed. */
    int64_t next_key;
    uint32_t next_segment;
    struct buffer spare_appenders; /* Left by closed writers, for the next ones to fill. */
    uint64_t segment_bytes;
    _Atomic bool frozen; /* Set under the lock: nothing may change its index. */

    pthread_mutex_t table_lock;  /* Guards the next, and the making of a mock's values. */
    struct manifest *manifest;   /* The last one used. */
    pthread_mutex_t survey_lock; /* Held while the commit log is started. */

    struct store *store;   /* The store guards the rest. */
    struct policy *policy; /* Set while it is open under a name. */
    unsigned references;
    uint64_t released_at;
    bool is_hidden; /* It is not yet listed, or no longer. Its folder goes when it is closed. */
    struct path hidden_name;
};

/* What a dataset is made with. */
struct birth {
    const char *fingerprint;
    uint32_t creator_uid;
    const struct mock *mock;        /* NULL for an empty dataset. */
    const Record__Dataset *heir_of; /* If set, it takes this one's identity instead. */
};

/* The folder must be empty. */
int dataset_format(int folder, const struct birth *birth, struct error *err);
/* Takes over `folder`, even on failure. */
int dataset_open(int folder, const char *name, struct dataset **out, struct error *err);
void dataset_close(struct dataset *dataset);

/* Never NULL: a dataset that has had no sample has no fields. */
const struct schema *dataset_schema(struct dataset *dataset);
/* Stores the first sample's schema and takes it over on success. Needs the write lock. */
int dataset_set_schema(struct dataset *dataset, struct schema *schema, struct error *err);

/* Fails with CODE_BUSY if it has writers or followers, or is frozen already. */
int dataset_freeze(struct dataset *dataset, struct error *err);
/* Needs the write lock, until the change is made. */
int dataset_check_not_frozen(const struct dataset *dataset, struct error *err);

/* Takes a spare appender or starts a segment, for an owner as in retention.h. Give back only
 * appenders that are synced. */
int dataset_take_appender(struct dataset *dataset, const void *owner, struct appender **out,
                          struct error *err);
void dataset_return_appender(struct dataset *dataset, struct appender *appender);
