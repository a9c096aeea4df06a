/* liblatentd: write samples to a latentd daemon, and stream batches from it.
 *
 * Errors    Calls return a latentd_status. Unless that is LATENTD_OK they fill `error`, which may
 *           be NULL, and leave their other results alone.
 * Threads   Clients, datasets and batches may be used from several threads at once. Use each writer
 *           and each stream from one thread at a time.
 * Blocking  Calls that talk to the daemon wait for it. If it goes away they reconnect and go on,
 * and fail with LATENTD_TIMEOUT if it stays away for the client's timeout. fork()    In a child,
 * clients, datasets and streams reconnect by themselves, and writers fail with LATENTD_FORKED.
 * Inherited batches may be released but not read. The parent is unaffected. Lifetimes Objects may
 * be closed in any order. Closing NULL does nothing. Growth    Structs that you fill start with
 * `struct_size`: set it to their sizeof. Structs that the library gives you may gain members at
 * their end. Text is UTF-8. */
#ifndef LATENTD_H
#define LATENTD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef int latentd_status;
enum {
    LATENTD_OK = 0,
    LATENTD_END = 1,       /* The epoch is over. Not an error. */
    LATENTD_INVALID = 2,   /* An argument or setting cannot work. */
    LATENTD_NOT_FOUND = 3, /* No such dataset, version, field or key. */
    LATENTD_CONFLICT = 4,  /* It disagrees with what is stored or saved. */
    LATENTD_BUDGET = 5,    /* Beyond the daemon's --memory. */
    LATENTD_NO_MEMORY = 6,
    LATENTD_IO = 7,          /* The disk or the system failed. */
    LATENTD_DAMAGED = 8,     /* Stored bytes fail their checksum. */
    LATENTD_UNAVAILABLE = 9, /* No daemon listens, or it cannot start. */
    LATENTD_TIMEOUT = 10,
    LATENTD_INTERRUPTED = 11, /* The `interrupted` callback said so. */
    LATENTD_BUSY = 12,
    LATENTD_PROTOCOL = 13, /* Daemon, client or store are too far apart in version. */
    LATENTD_FORKED = 14,
};

typedef struct latentd_error {
    latentd_status status;
    char message[1020];
} latentd_error;

typedef uint32_t latentd_dtype;
enum {
    LATENTD_AS_STORED = 0,
    LATENTD_BOOL,
    LATENTD_U8,
    LATENTD_I8,
    LATENTD_U16,
    LATENTD_I16,
    LATENTD_U32,
    LATENTD_I32,
    LATENTD_U64,
    LATENTD_I64,
    LATENTD_F16,
    LATENTD_BF16,
    LATENTD_F32,
    LATENTD_F64,
    LATENTD_F8_E4M3,
    LATENTD_F8_E5M2,
};

const char *latentd_version(void);
/* "bfloat16", say; and an element's bytes, or 0 if there is no such dtype. */
const char *latentd_dtype_name(latentd_dtype dtype);
size_t latentd_dtype_size(latentd_dtype dtype);

/* Frees text, keys or a sample that the library returned. */
void latentd_free(void *memory);

/* Contiguous and row-major. */
typedef struct latentd_tensor {
    const char *name;
    latentd_dtype dtype;
    uint32_t rank;
    const uint64_t *shape;
    void *data;
} latentd_tensor;

/* A string key, or an integer key if `string` is NULL. */
typedef struct latentd_key {
    const char *string;
    int64_t integer;
} latentd_key;

/* String keys, or integer keys if `strings` is NULL. */
typedef struct latentd_keys {
    size_t count;
    const char *const *strings;
    const int64_t *integers;
} latentd_keys;

/* ---- Connecting ------------------------------------------------------------------------------ */

typedef struct latentd_client latentd_client;

typedef struct latentd_options {
    uint32_t struct_size;
    uint32_t timeout_ms; /* How long to wait for a daemon that went away. 0 is 60 s. */
    /* At most one of these. With neither: $LATENTD_SOCKET, else the system service. */
    const char *socket;
    const char *store; /* Joins the store's daemon, or starts a private one that exits when idle. */
    /* The program to start for `store`. NULL looks in $PATH, then where it was installed. */
    const char *daemon;
    /* If set, a waiting call asks this after a signal and four times a second, and gives up with
     * LATENTD_INTERRUPTED if it returns true. An interrupted write may or may not have happened. */
    bool (*interrupted)(void *context);
    void *context;
} latentd_options;

/* `options` may be NULL. Fails at once if no daemon listens. */
latentd_status latentd_connect(const latentd_options *options, latentd_client **client,
                               latentd_error *error);
/* Open writers and streams go on until they are closed, and datasets reconnect if they are used. */
void latentd_disconnect(latentd_client *client);

/* What `latentctl status`, `ls`, `show` and `verify` print with --json. Free it with
 * latentd_free(). Damage that `verify` finds is in the report, and not an error. */
latentd_status latentd_status_json(latentd_client *client, char **json, latentd_error *error);
latentd_status latentd_list_json(latentd_client *client, char **json, latentd_error *error);
latentd_status latentd_show_json(latentd_client *client, const char *name, char **json,
                                 latentd_error *error);
latentd_status latentd_verify_json(latentd_client *client, const char *name, char **json,
                                   latentd_error *error);

/* Deletes a dataset and frees its disk. Fails with LATENTD_BUSY while it has writers or streams. */
latentd_status latentd_remove_dataset(latentd_client *client, const char *name,
                                      latentd_error *error);

/* ---- Writing --------------------------------------------------------------------------------- */

typedef struct latentd_writer latentd_writer;

/* Makes the dataset if need be. `fingerprint` is a JSON object that must equal the dataset's, or
 * NULL to state none. */
latentd_status latentd_writer_open(latentd_client *client, const char *name,
                                   const char *fingerprint, latentd_writer **writer,
                                   latentd_error *error);

/* Copies one sample. `key` NULL takes the next integer, which needs the dataset's only writer.
 * `meta` is JSON or NULL. A key that is there with the same bytes is left alone; with other bytes
 * it is LATENTD_CONFLICT. A refused write changes nothing, and the writer stays usable. */
latentd_status latentd_add(latentd_writer *writer, const latentd_key *key,
                           const latentd_tensor *fields, size_t field_count, const char *meta,
                           latentd_error *error);

/* One field of several samples. */
typedef struct latentd_column {
    const char *name;
    latentd_dtype dtype;
    uint32_t rank;
    const uint64_t *shapes;  /* `rank` numbers for each sample. */
    const void *const *data; /* A contiguous tensor for each sample. */
} latentd_column;

typedef struct latentd_samples {
    uint32_t struct_size;
    bool replace; /* Keys that are there with other bytes take these instead. */
    size_t count;
    const latentd_keys *keys; /* NULL takes the next integers. */
    const latentd_column *columns;
    size_t column_count;
    const char *const *metas; /* NULL, or JSON or NULL for each sample. */
    /* NULL, or for each sample one byte a row. Rows with a 0 are not stored. Every field but the
     * scalars must have `mask_lengths[i]` rows. */
    const uint8_t *const *masks;
    const uint64_t *mask_lengths;
} latentd_samples;

/* As latentd_add(), for several samples that are accepted or refused together. */
latentd_status latentd_write(latentd_writer *writer, const latentd_samples *samples,
                             latentd_error *error);
latentd_status latentd_remove(latentd_writer *writer, const latentd_keys *keys,
                              latentd_error *error);

/* The key that the next automatic sample would get, as of this writer's last call. */
int64_t latentd_writer_next_key(const latentd_writer *writer);

/* Makes this writer's samples durable. After LATENTD_IO or LATENTD_TIMEOUT from any call, the
 * writer still holds every sample that it accepted, and its next call sends them again. */
latentd_status latentd_flush(latentd_writer *writer, latentd_error *error);
/* Flushes, then publishes what all writers have flushed. `version` may be NULL. If nothing has
 * changed, it is the version before. */
latentd_status latentd_commit(latentd_writer *writer, uint64_t *version, latentd_error *error);
/* Tries once to flush, and does not commit. Flush first to learn of a failure. */
void latentd_writer_close(latentd_writer *writer);

/* ---- Reading samples ------------------------------------------------------------------------- */

typedef struct latentd_dataset latentd_dataset;

typedef struct latentd_dataset_info {
    const char *name;
    uint64_t version;
    const char *digest;      /* 32 hexadecimal digits. */
    const char *fingerprint; /* JSON, or NULL. */
    uint64_t samples;
    uint64_t rows; /* Of the widest field. */
    bool string_keys;
    size_t field_count;
    const latentd_tensor *fields; /* Names, dtypes and ranks only, in the order of the names. */
} latentd_dataset_info;

/* A version, which never changes. 0 is the newest. */
latentd_status latentd_dataset_open(latentd_client *client, const char *name, uint64_t version,
                                    latentd_dataset **dataset, latentd_error *error);
/* Lives as long as the dataset. */
const latentd_dataset_info *latentd_dataset_describe(const latentd_dataset *dataset);
void latentd_dataset_close(latentd_dataset *dataset);

/* All keys, in order. Free them with latentd_free(). */
latentd_status latentd_dataset_keys(latentd_dataset *dataset, latentd_keys **keys,
                                    latentd_error *error);

typedef struct latentd_sample {
    size_t field_count;
    const latentd_tensor *fields;
    const char *meta; /* JSON, or NULL. */
} latentd_sample;

/* Without `payload`, gives only shapes and meta. Free the sample with latentd_free(). */
latentd_status latentd_dataset_read(latentd_dataset *dataset, const latentd_key *key, bool payload,
                                    latentd_sample **sample, latentd_error *error);

/* ---- Streaming ------------------------------------------------------------------------------- */

typedef struct latentd_stream latentd_stream;

/* Rows where this field of integers has one of these values are left out. */
typedef struct latentd_ignore {
    const char *field;
    const int64_t *values;
    size_t count;
} latentd_ignore;

/* Zero is the default for all but the batch size. */
typedef struct latentd_rows_options {
    uint32_t struct_size;
    latentd_dtype dtype; /* For floating-point fields. */
    /* Exactly one: rows for each data rank, or over all of them. */
    uint64_t batch_size;
    uint64_t global_batch_size;
    /* This process takes slice `data_rank` of `data_size` of each global batch. 0 ranks means 1. */
    uint32_t data_rank;
    uint32_t data_size;
    uint64_t seed;
    uint64_t window;    /* Bytes of the widest field that are shuffled together. 0 is 4 GiB. */
    uint64_t max_steps; /* Ends each epoch early, to match nodes that hold fewer rows. */
    const char *const *fields; /* None means all. */
    size_t field_count;
    const latentd_keys *keys; /* NULL means all. */
    const latentd_ignore *ignore;
    size_t ignore_count;
    bool in_order;  /* Key order, instead of shuffling. */
    bool keep_last; /* Serves the rows after the last full batch, too. */
} latentd_rows_options;

latentd_status latentd_rows_open(latentd_dataset *dataset, const latentd_rows_options *options,
                                 latentd_stream **stream, latentd_error *error);
void latentd_stream_close(latentd_stream *stream);

typedef struct latentd_batch {
    uint64_t epoch, step;
    uint64_t rows;
    /* This rank's real rows, which come first, and all ranks'. The rest repeat rows as padding. */
    uint64_t valid, global_valid;
    size_t field_count;
    const latentd_tensor *fields; /* As they were asked for. */
    int64_t *sample_ids;          /* Indices into the keys of the stream's version. */
    int64_t *positions;           /* Each row's index in its sample, before any mask. */
} latentd_batch;

/* Waits up to `timeout_ms`, or for ever if it is negative. After the last batch of an epoch it
 * returns LATENTD_END once, and moves to the next epoch. A failure leaves the position alone.
 *
 * The batch is yours to read and write until you release it, even after the stream is closed. Any
 * number may be kept; past the first few, each costs a copy. */
latentd_status latentd_next(latentd_stream *stream, int timeout_ms, latentd_batch **batch,
                            latentd_error *error);
/* True if latentd_next() would give a batch now, with no waiting and no copy. */
bool latentd_ready(const latentd_stream *stream);
/* Each retain needs one more release. */
void latentd_batch_retain(latentd_batch *batch);
void latentd_batch_release(latentd_batch *batch);

/* `step` is 0 to the steps of an epoch. Seeking takes no longer for a late step than an early one.
 */
latentd_status latentd_seek(latentd_stream *stream, uint64_t epoch, uint64_t step,
                            latentd_error *error);

typedef struct latentd_stream_info {
    uint64_t version;     /* Of the dataset. Loading a state can change it. */
    uint64_t epoch, step; /* Of the next batch. */
    uint64_t steps;       /* In each epoch, on every rank. */
    uint64_t global_batch_size;
    uint64_t eligible;       /* Rows left after `keys` and `ignore`. */
    uint64_t dropped;        /* Eligible rows that each epoch leaves out. */
    uint64_t batches, bytes; /* Taken so far. */
    uint64_t copies;         /* Batches that were copied because many others were kept. */
    uint64_t waited_ns;
    uint64_t reconnections;
} latentd_stream_info;

/* Lives as long as the stream, and follows it. */
const latentd_stream_info *latentd_stream_describe(const latentd_stream *stream);

#define LATENTD_CURRENT_STEP UINT64_MAX

/* The stream's settings, data and position as a small JSON object, which is the same on every rank.
 * `step` stands in for the current epoch's step, if you have taken batches that you have not
 * trained on; save before the call that returns LATENTD_END. Free the text with latentd_free(). */
latentd_status latentd_stream_save(const latentd_stream *stream, uint64_t step, char **json,
                                   latentd_error *error);
/* Goes on from a saved state, on any number of ranks. If the dataset has changed since, the stream
 * moves to the version that the state was saved from. A state of other data or settings is
 * LATENTD_CONFLICT, and leaves the stream as it was. */
latentd_status latentd_stream_load(latentd_stream *stream, const char *json, latentd_error *error);

#ifdef __cplusplus
}
#endif

#endif
