/* liblatentd: write samples to a latentd daemon, and stream batches from it.
 *
 * Errors    Calls return a latentd_status. Unless that is LATENTD_OK they fill `error`, which may
 *           be NULL, and leave their other results alone.
 *
 * Threads   Clients, datasets and batches may be used from several threads at once. Use each writer
 *           and each stream from one thread at a time.
 *
 * Blocking  Calls that talk to the daemon wait for it. If it goes away they reconnect and go on,
 *           and fail with LATENTD_TIMEOUT if it stays away for the client's timeout.
 *
 * fork()    In a child, clients, datasets and streams reconnect by themselves, and writers fail
 *           with LATENTD_FORKED. Inherited batches may be released but not read. The parent is
 *           unaffected.
 *
 * Lifetime  Objects may be closed in any order, but a fill before its writer. Closing NULL does
 *           nothing.
 *
 * Growth    Structs that you fill start with `struct_size`: set it to their sizeof. Structs that
 *           the library gives you may gain members at their end.
 *
 * Text is UTF-8. */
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
    LATENTD_BUDGET = 5,    /* Beyond the daemon's --memory, or the user's quota of it. */
    LATENTD_NO_MEMORY = 6,
    LATENTD_IO = 7,          /* The disk or the system failed. */
    LATENTD_DAMAGED = 8,     /* Stored bytes fail their checksum. */
    LATENTD_UNAVAILABLE = 9, /* No daemon listens, or it cannot start. */
    LATENTD_TIMEOUT = 10,
    LATENTD_INTERRUPTED = 11, /* The `interrupted` callback said so. */
    LATENTD_BUSY = 12,
    LATENTD_PROTOCOL = 13, /* Daemon, client or store are too far apart in version. */
    LATENTD_FORKED = 14,
    LATENTD_DENIED = 15, /* The dataset or the socket is not this user's to use so. */
    LATENTD_QUOTA = 16,  /* Beyond the dataset's disk quota. */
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
    /* When a call waits for long work, such as a first filter, say every few seconds on standard
     * error how far that is. */
    bool show_progress;
    uint64_t memory; /* The --memory of a daemon that is started for `store`; 0 for its default. */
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

/* Verifies, and commits a version without the damaged samples, as `latentctl verify --repair`.
 * It drops only what fails its checksum. Fails with LATENTD_BUSY while the dataset has writers. */
latentd_status latentd_repair(latentd_client *client, const char *name, char **json,
                              latentd_error *error);
/* The same, and it also drops the samples whose files are missing, cut short or unreadable. */
latentd_status latentd_force_repair(latentd_client *client, const char *name, char **json,
                                    latentd_error *error);
/* Has a follower's cursor hold nothing any more. The dataset's owner may release anybody's. */
latentd_status latentd_release_cursor(latentd_client *client, const char *name, const char *cursor,
                                      latentd_error *error);

/* Deletes a dataset and frees its disk. Fails with LATENTD_BUSY while it has writers or streams. */
latentd_status latentd_remove_dataset(latentd_client *client, const char *name,
                                      latentd_error *error);
/* The same, even while it is in use. Its writers and streams then fail with LATENTD_NOT_FOUND. */
latentd_status latentd_force_remove_dataset(latentd_client *client, const char *name,
                                            latentd_error *error);

/* Fails with LATENTD_BUSY while it is in use. Saved states load under the new name, but open
 * datasets, and joins that have it as their right side, must be made again. */
latentd_status latentd_rename_dataset(latentd_client *client, const char *name,
                                      const char *new_name, latentd_error *error);

typedef uint32_t latentd_right;
enum { LATENTD_RIGHT_NONE = 0, LATENTD_RIGHT_READ, LATENTD_RIGHT_WRITE /* And read. */ };

typedef struct latentd_grant {
    const char *who; /* A user's name or number, "@" and a group's, or "everyone". */
    latentd_right right;
} latentd_grant;

/* A dataset is its creator's, who alone may share, compact or remove it and set its quota. Each
 * grant takes the place of an earlier one to the same; all apply or none. Writers and streams that
 * lose their right fail with LATENTD_DENIED. Gives the JSON of `latentctl share`, to free with
 * latentd_free(); with no grants it only does that. */
latentd_status latentd_share(latentd_client *client, const char *name, const latentd_grant *grants,
                             size_t count, char **json, latentd_error *error);
/* Writes that would take the dataset beyond `disk_bytes` fail with LATENTD_QUOTA, and lose nothing
 * that was accepted before. 0 lifts the quota. Gives the same JSON. */
latentd_status latentd_set_quota(latentd_client *client, const char *name, uint64_t disk_bytes,
                                 char **json, latentd_error *error);

/* Zero means the default. Each call ignores the members that are the other's. */
typedef struct latentd_rewrite_options {
    uint32_t struct_size;
    bool drop_old_versions; /* Compacting: keep only the newest version and its views. */
    uint64_t memory;        /* To work in. Default: 1 GiB, or half of the daemon's free budget. */
    uint64_t seed;          /* Shuffling. */
    const char *const *fields; /* Shuffling. Default: all. */
    size_t field_count;
    /* Called several times a second, on the calling thread. `total` may be 0 at first. */
    void (*on_progress)(void *context, uint64_t done, uint64_t total);
    void *context;
} latentd_rewrite_options;

/* As `latentctl compact` and `shuffle`, whose JSON they give; free it with latentd_free().
 * `options` may be NULL. They wait until the work is done. If they are interrupted, or the daemon
 * stops, the work is either whole or undone. Compacting fails with LATENTD_BUSY while the dataset
 * has writers. */
latentd_status latentd_compact(latentd_client *client, const char *name,
                               const latentd_rewrite_options *options, char **json,
                               latentd_error *error);
latentd_status latentd_shuffle(latentd_client *client, const char *name, const char *new_name,
                               const latentd_rewrite_options *options, char **json,
                               latentd_error *error);

/* ---- Writing --------------------------------------------------------------------------------- */

typedef struct latentd_writer latentd_writer;

/* Makes the dataset if need be. `fingerprint` is a JSON object that must equal the dataset's, or
 * NULL to state none. */
latentd_status latentd_writer_open(latentd_client *client, const char *name,
                                   const char *fingerprint, latentd_writer **writer,
                                   latentd_error *error);

typedef struct latentd_writer_options {
    uint32_t struct_size;
    const char *fingerprint;
    /* Bytes of disk, at least 32 MiB; 0 leaves the dataset's limit as it is. Only an empty dataset
     * can be given one. It then only gains samples, and commits at each flush. Its oldest samples
     * are dropped once every follower has passed them, and until then writes wait for room. Writing
     * a dropped key again does nothing. */
    uint64_t size_limit;
    /* A dataset that has never had a sample, and has no other writer, takes this fingerprint
     * instead of refusing it. A fill wants this, so that a run which stored nothing leaves no mark.
     */
    bool replace_unused_fingerprint;
} latentd_writer_options;

latentd_status latentd_writer_open_with(latentd_client *client, const char *name,
                                        const latentd_writer_options *options,
                                        latentd_writer **writer, latentd_error *error);

/* Samples with a NaN or an infinity are LATENTD_INVALID, unless this allows them. */
void latentd_writer_allow_nonfinite(latentd_writer *writer, bool allow);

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

/* A field that is stored in fewer bits, and decoded whenever it is read. */
typedef struct latentd_encoding {
    const char *field; /* NULL for each field of float16, bfloat16 or float32 with several axes. */
    uint32_t bits;     /* 8, 6 or 4. */
    /* The channels' means and scales. With NULL, they come from the first rows that are encoded. */
    const void *calibration;
    size_t calibration_size;
} latentd_encoding;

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
    /* NULL, or 16 bytes for each sample: the `stamp` of the latentd_sample that it copies. */
    const uint8_t *stamps;
    /* Fields that are encoded already, with their calibrations. Their columns are uint8 of
     * [rows, bytes], as from latentd_encode() or latentd_dataset_read_encoded(). */
    const latentd_encoding *encodings;
    size_t encoding_count;
    const double *losses; /* NULL, or as in latentd_sample, one sample's after another. */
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
/* Commits, and tells followers that no more will come. New keys are refused from then on. */
latentd_status latentd_finish(latentd_writer *writer, uint64_t *version, latentd_error *error);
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
    bool is_view;                 /* It has only some of the version's samples. */
    uint64_t size_limit;          /* If not 0, samples are read from whatever is kept by then. */
    size_t encoded_count;         /* Of its fields. */
    bool is_join;                 /* Or a view of one. The rest above is of its left side. */
    bool is_scattered;            /* It joins locations that are not stored alike, so is slow. */
} latentd_dataset_info;

/* A version, which never changes. 0 is the newest. */
latentd_status latentd_dataset_open(latentd_client *client, const char *name, uint64_t version,
                                    latentd_dataset **dataset, latentd_error *error);
/* The newest version with this digest, or else the view, or this user's join. */
latentd_status latentd_dataset_find(latentd_client *client, const char *name, const char *digest,
                                    latentd_dataset **dataset, latentd_error *error);
/* A view of some samples. It has the keys, digest and batches of a dataset without the others. */
latentd_status latentd_dataset_select(latentd_dataset *dataset, const latentd_keys *keys,
                                      latentd_dataset **view, latentd_error *error);
/* Several datasets of one daemon, in proportion to their weights, for streams and statistics. It
 * has the fields that all have alike, and its samples are the first dataset's, then the second's,
 * and so on. Weights count eligible rows in streams of rows, and else samples. An epoch is the
 * shortest that serves every dataset whole. The datasets may be closed afterwards. */
latentd_status latentd_mix(latentd_dataset *const *datasets, const double *weights, size_t count,
                           latentd_dataset **mixture, latentd_error *error);
/* As a mixture of one, or the same mixture, whose epoch has everything `times` over. */
latentd_status latentd_dataset_repeat(latentd_dataset *dataset, uint32_t times,
                                      latentd_dataset **repeated, latentd_error *error);

/* What becomes of a left sample that has no partner. */
typedef uint32_t latentd_missing;
enum {
    LATENTD_MISSING_ERROR, /* LATENTD_NOT_FOUND. */
    LATENTD_MISSING_DROP,
    LATENTD_MISSING_EMPTY, /* The right side's fields have no rows. */
};

/* Zero is the default for each. */
typedef struct latentd_join_options {
    uint32_t struct_size;
    latentd_missing missing;
    const char *const *fields; /* Of the right side. None means all. */
    const char *const *names;  /* NULL, or what each of those is called in the join. */
    size_t field_count;
    /* NULL has equal keys meet. Otherwise these list pairs of a left key and a right key. A left
     * key with several partners gets one of them each time that it is served, by their `odds`,
     * which may be NULL for equal ones. Left keys that the dataset lacks are passed over. */
    const latentd_keys *left, *right;
    const double *odds;
} latentd_join_options;

/* The left dataset's samples, with the fields of their partners beside their own. Nothing is
 * copied, and both may be closed afterwards. On equal keys, a field of integers that both have is
 * served once, and is LATENTD_CONFLICT if it differs. `options` may be NULL. */
latentd_status latentd_dataset_join(latentd_dataset *left, latentd_dataset *right,
                                    const latentd_join_options *options, latentd_dataset **join,
                                    latentd_error *error);

/* Lives as long as the dataset. */
const latentd_dataset_info *latentd_dataset_describe(const latentd_dataset *dataset);
void latentd_dataset_close(latentd_dataset *dataset);

/* All keys, in order. Free them with latentd_free(). */
latentd_status latentd_dataset_keys(latentd_dataset *dataset, latentd_keys **keys,
                                    latentd_error *error);

/* Each sample's meta in that order, as JSON or NULL. Free the list with latentd_free(). */
latentd_status latentd_dataset_metas(latentd_dataset *dataset, const char ***metas,
                                     latentd_error *error);

typedef struct latentd_sample {
    size_t field_count;
    const latentd_tensor *fields;
    const char *meta;  /* JSON, or NULL. */
    uint8_t hash[16];  /* Its term in the digest, most significant byte first. */
    uint8_t stamp[16]; /* A hash of the stamp that a fill gave it, or zeros. */
    /* (first, count) of each run of rows that its mask kept. None if no row has moved. */
    size_t kept_runs;
    const uint64_t *kept;
    /* NULL, or for each encoded field its squared error, and what it added to the field's squared
     * deviations from the mean. The ratio of their sums is the unexplained variance. */
    const double *losses;
} latentd_sample;

/* Without `payload`, gives only shapes and meta. Free the sample with latentd_free(). */
latentd_status latentd_dataset_read(latentd_dataset *dataset, const latentd_key *key, bool payload,
                                    latentd_sample **sample, latentd_error *error);

typedef struct latentd_read_options {
    uint32_t struct_size;
    bool no_payload;
    bool encoded;              /* As latentd_dataset_read_encoded(). */
    const char *const *fields; /* None means all. No other field is read. */
    size_t field_count;
} latentd_read_options;

/* The sample has its fields in the order of their names. With only some, or in a join, its hash is
 * zeros. A sample that is paired by odds has its likeliest partner. */
latentd_status latentd_dataset_read_with(latentd_dataset *dataset, const latentd_key *key,
                                         const latentd_read_options *options,
                                         latentd_sample **sample, latentd_error *error);

/* ---- Encoded storage ------------------------------------------------------------------------- */

/* Has the writer encode these fields. A dataset's first samples fix its encodings, and every writer
 * then uses them with their calibration, whether or not it calls this. Asking for other bits is
 * LATENTD_CONFLICT. Values that are not finite cannot be encoded. */
latentd_status latentd_writer_encode(latentd_writer *writer, const latentd_encoding *encodings,
                                     size_t count, latentd_error *error);
/* NULL, or text that lasts until the next write: a calibration had few rows, or later rows fit it
 * badly. Each is given once. */
const char *latentd_writer_take_warning(latentd_writer *writer);

/* A dataset's encodings, with their calibrations. Free the list with latentd_free(). */
latentd_status latentd_list_encodings(latentd_client *client, const char *name,
                                      latentd_encoding **encodings, size_t *count,
                                      latentd_error *error);
/* The same, of any dataset, view or join that is open. */
latentd_status latentd_dataset_encodings(latentd_dataset *dataset, latentd_encoding **encodings,
                                         size_t *count, latentd_error *error);
/* As latentd_dataset_read(), but each encoded field stays uint8 of [rows, bytes]. */
latentd_status latentd_dataset_read_encoded(latentd_dataset *dataset, const latentd_key *key,
                                            bool payload, latentd_sample **sample,
                                            latentd_error *error);

/* Encodes without a writer or a daemon. Use each from one thread at a time. To calibrate on rows of
 * your choice, encode them with one, and give the result's `encodings` to a writer. */
typedef struct latentd_encoder latentd_encoder;

latentd_status latentd_encoder_open(const latentd_encoding *encodings, size_t count,
                                    latentd_encoder **encoder, latentd_error *error);
/* The result points into `samples` and the encoder, and lasts until the next call. */
latentd_status latentd_encode(latentd_encoder *encoder, const latentd_samples *samples,
                              const latentd_samples **encoded, latentd_error *error);
const char *latentd_encoder_take_warning(latentd_encoder *encoder);
void latentd_encoder_close(latentd_encoder *encoder);
/* Gives `count` rows the bits that a daemon would. `out` is aligned for the field's dtype. */
latentd_status latentd_decode(const latentd_encoding *encoding, const void *rows, uint64_t count,
                              void *out, latentd_error *error);

/* ---- Encoding once --------------------------------------------------------------------------- */

/* All processes that fill one dataset on one daemon share the keys that it lacks. */
typedef struct latentd_fill latentd_fill;

typedef struct latentd_fill_options {
    uint32_t struct_size;
    /* How long to wait for keys that another process holds, before taking them over from it. One
     * that has died gives them up at once. 0 is 10 minutes. */
    uint32_t patience_ms;
    const latentd_keys *keys; /* A key that is listed again counts once. */
    /* NULL, or for each key NULL or text that changes when its source does. A sample that was
     * stored with another stamp, or none, is made again. */
    const char *const *stamps;
    /* Keys that were left out under their present stamp count as done: those that were left out on
     * purpose; and those that failed. */
    bool skip_unwanted, skip_failed;
} latentd_fill_options;

typedef struct latentd_fill_info {
    uint64_t keys;
    uint64_t done;          /* By any process, now or before. */
    const uint8_t *missing; /* For each listed key, 1 if it was needed when the fill was opened. */
    uint64_t omitted_count; /* Of those that are done. */
    const uint8_t *omitted; /* For each listed key, 1 if it has been found to be left out. */
} latentd_fill_info;

/* Uses the writer, under the same rule for threads. */
latentd_status latentd_fill_open(latentd_writer *writer, const latentd_fill_options *options,
                                 latentd_fill **fill, latentd_error *error);
/* Lives as long as the fill, and follows it. */
const latentd_fill_info *latentd_fill_describe(const latentd_fill *fill);

/* Gives 1 to `most` keys, as places in the list, that are yours to write before the next call. Any
 * that you do not write are handed out again. While others hold all that are left, it waits up to
 * `timeout_ms`, or for ever if that is negative, and then sets `*count` to 0. Returns LATENTD_END
 * once every key is durable. */
latentd_status latentd_fill_next(latentd_fill *fill, size_t most, int timeout_ms, size_t *places,
                                 size_t *count, latentd_error *error);
/* The same, but the keys of the call before stay yours until the call after, so that their samples
 * may be written while these are made. It never waits. After it has given none, write all that you
 * hold, and go on with latentd_fill_next(). */
latentd_status latentd_fill_more(latentd_fill *fill, size_t most, size_t *places, size_t *count,
                                 latentd_error *error);
/* As latentd_write(), for listed keys, with their stamps. If two processes write one key, the first
 * to flush stands. */
latentd_status latentd_fill_write(latentd_fill *fill, const latentd_samples *samples,
                                  latentd_error *error);
/* Leaves out keys, given as places in the list, and keeps each one's message with the dataset. One
 * whose message is NULL is left out on purpose. Set the options that skip them, or they are handed
 * out again. A message is cut to 1,024 bytes. */
latentd_status latentd_fill_omit(latentd_fill *fill, const size_t *places,
                                 const char *const *messages, size_t count, latentd_error *error);
/* Takes that back, so that the next fill to be opened tries them again. */
latentd_status latentd_fill_forget(latentd_fill *fill, const size_t *places, size_t count,
                                   latentd_error *error);

typedef struct latentd_omission {
    latentd_key key;
    const char *message; /* NULL if it was left out on purpose. */
} latentd_omission;

/* In no order. Free the list with latentd_free(). */
latentd_status latentd_list_omissions(latentd_client *client, const char *name,
                                      latentd_omission **omissions, size_t *count,
                                      latentd_error *error);

/* Commits, and gives a dataset of just the listed keys that are not left out. With `prune`, all
 * others are removed. */
latentd_status latentd_fill_finish(latentd_fill *fill, bool prune, latentd_dataset **dataset,
                                   latentd_error *error);
/* Keys that are still yours go to the others when the writer is closed. */
void latentd_fill_close(latentd_fill *fill);

/* ---- Remote datasets ------------------------------------------------------------------------- */

/* The daemon opens no network connection. A client *attaches* a location as a read-only dataset of
 * its own, tells it of the location's parts, and fetches the bytes that it asks for. The Python
 * package does all three; a C program can then open that dataset by the name that `latentctl ls`
 * shows. docs/publishing.md has the format of a location. */

#define LATENTD_KEEP_CACHE_SIZE UINT64_MAX

typedef struct latentd_attach_options {
    uint32_t struct_size;
    const char *location;    /* For reports and messages. */
    const uint8_t *identity; /* The location's 16 bytes. Others than before are LATENTD_CONFLICT. */
    const char *fingerprint; /* JSON, or NULL. */
    uint64_t cache_size;     /* Of the store's disk, for keeping what has been fetched. */
} latentd_attach_options;

/* Makes the dataset if need be, and gives the number of parts that it has. */
latentd_status latentd_attach(latentd_client *client, const char *name,
                              const latentd_attach_options *options, uint64_t *parts,
                              latentd_error *error);

/* Up to 1 GiB of samples that take the place of any with their keys, and keys that are removed. */
typedef struct latentd_part {
    uint32_t struct_size;
    uint32_t extents;             /* That each dealt field has. */
    uint64_t number;              /* From 0, over all versions. */
    bool ends_version, finishes;  /* The second as latentd_finish(). */
    size_t field_count;           /* 0 if it has no samples. */
    const latentd_tensor *fields; /* Names, dtypes and ranks, in the order of the names. */
    const uint8_t *objects;       /* An id of 16 bytes for each field. */
    const uint64_t *block_bytes;  /* For each field; 0 if it is not dealt. */
    const latentd_keys *keys;
    const uint8_t *hashes, *stamps;    /* As in latentd_sample, for each. `stamps` may be NULL. */
    const uint64_t *dims;              /* Each sample's fields' shapes, one after another. */
    const char *const *metas;          /* NULL, or JSON or NULL for each sample. */
    const uint64_t *kept_runs, *kept;  /* NULL, or as in latentd_sample, one after another. */
    const latentd_keys *removed;       /* May be NULL. */
    const latentd_encoding *encodings; /* These three are as in latentd_samples. */
    size_t encoding_count;
    const double *losses;
} latentd_part;

/* Takes consecutive parts with up to 48 MiB of all that, durably and all or none. It passes over
 * those that it has, so processes may race. Gives the number of parts that it has then. */
latentd_status latentd_add_parts(latentd_client *client, const char *name,
                                 const latentd_part *const *parts, size_t count, uint64_t *known,
                                 latentd_error *error);

typedef struct latentd_fetcher latentd_fetcher;

/* Makes this process the dataset's fetcher. Fails with LATENTD_BUSY if it has one. */
latentd_status latentd_fetcher_open(latentd_client *client, const char *name,
                                    latentd_fetcher **fetcher, latentd_error *error);
/* A SOCK_SEQPACKET socket, which ends if the daemon goes away. Each message is an object's id, and
 * an offset and a length in it as two uint64_t; a stream socket comes with it. Write a uint32_t
 * status to that, then those bytes or else the cause as text, and close it. */
int latentd_fetcher_socket(const latentd_fetcher *fetcher);
void latentd_fetcher_close(latentd_fetcher *fetcher);

/* ---- Mock data and FLOPs --------------------------------------------------------------------- */

/* Zero is the default for each. Members of the other kind must be zero. */
typedef struct latentd_mock_options {
    uint32_t struct_size;
    latentd_dtype dtype; /* bfloat16 for activations, and float32 for Wan. */
    uint64_t samples;    /* 1,024. */
    uint64_t seed;
    /* "activations" is [tokens, width], and "tokens" is [tokens]. */
    uint64_t width;  /* 768. */
    uint64_t tokens; /* 1,024. */
    /* "video_latents" is [16, frames, height, width], and "context_embeddings" is
     * [text_tokens, 4096]. Packs that give no patch or budget take them from here. */
    bool wan;
    uint32_t patch[3];    /* 1, 2, 2. */
    uint64_t latent[3];   /* 24, 104, 60. */
    uint64_t packed;      /* Samples in a pack: 1. */
    uint64_t text_tokens; /* 512. */
} latentd_mock_options;

/* Makes a read-only dataset of seeded values, at no cost in time or disk whatever its size. Making
 * the same one again does nothing. */
latentd_status latentd_mock(latentd_client *client, const char *name,
                            const latentd_mock_options *options, latentd_error *error);

/* Sizes that are 0 are those of the named model. */
typedef struct latentd_wan_model {
    uint32_t struct_size;
    uint32_t hidden, ffn, layers;
    uint32_t token_width; /* Channels times the patch's size: 64. */
    uint32_t text_width;  /* 4,096. */
    const char *name;     /* "wan2.1-1.3b", "wan2.1-14b", or NULL. */
} latentd_wan_model;

/* The forward and backward FLOPs of one pack of `count` samples. `video` and `text` each have the
 * tokens of every sample, and `*_padded` is their sum with any padding, or 0 for none. */
latentd_status latentd_wan_flops(const latentd_wan_model *model, size_t count,
                                 const uint64_t *video, uint64_t video_padded, const uint64_t *text,
                                 uint64_t text_padded, uint64_t *flops, latentd_error *error);

/* ---- Streaming ------------------------------------------------------------------------------- */

typedef struct latentd_stream latentd_stream;

/* Rows where this field of integers has one of these values are left out. */
typedef struct latentd_ignore {
    const char *field;
    const int64_t *values;
    size_t count;
} latentd_ignore;

typedef struct latentd_stats_options {
    uint32_t struct_size;
    const char *field;
    const latentd_ignore *ignore;
    size_t ignore_count;
    uint64_t skip_first; /* As for rows. */
} latentd_stats_options;

/* Of the rows of a field. `mean` and `variance` are float64, in the shape of a row. */
typedef struct latentd_stats {
    uint64_t count;
    latentd_tensor mean, variance; /* The variance divides by `count`. */
    double mean_norm;              /* Euclidean. */
} latentd_stats;

/* The first call reads the field once, and the store keeps the result. Free it with latentd_free().
 */
latentd_status latentd_dataset_stats(latentd_dataset *dataset, const latentd_stats_options *options,
                                     latentd_stats **stats, latentd_error *error);

/* Serves a dataset's samples as they are committed, whichever version it was opened at. Until a
 * window is whole, latentd_next() waits, or gives LATENTD_TIMEOUT; LATENTD_END comes only after
 * latentd_finish(). `sample_ids` count the samples in the order of their commits. Zero is the
 * default for each member, and they matter only under a size limit. */
typedef struct latentd_following {
    uint32_t struct_size;
    uint32_t expiry_ms; /* A cursor that could move and does not lets go after this: 10 minutes. */
    /* The name under which a job's ranks keep samples from being dropped, also after they have
     * closed or died. NULL makes one up, which is released on closing. */
    const char *cursor;
    uint64_t
        keep_steps; /* It also holds this many that were taken, for a saved state to go back to. */
    uint64_t first_sample; /* At a location: the samples of its log to pass over. */
} latentd_following;

/* What a follower has for its `steps`. */
#define LATENTD_ENDLESS ((uint64_t)1 << 62)

/* Of the ranks that need the same batches, one may read them and send them to the others. */
typedef uint32_t latentd_replica_role;
enum {
    LATENTD_REPLICA_READS, /* For itself alone. */
    LATENTD_REPLICA_SENDS,
    /* Its daemon reads no payload. Without a communicator, the fields are yours to fill. */
    LATENTD_REPLICA_RECEIVES,
};

/* Fields of one dtype and shape, served as one tensor with a new axis after the rows: [rows,
 * fields, ...]. It takes the place of the first of them, or of its name, in `fields`, and comes
 * last if that has neither. In any other option, its name and each of theirs stand for all of them.
 */
typedef struct latentd_combination {
    const char *name;
    const char *const *fields;
    size_t field_count;
} latentd_combination;

/* For one field, in place of the options of these names. Zero leaves each to those. */
typedef struct latentd_field_options {
    const char *field;
    latentd_dtype dtype;
    uint32_t patch[3];
    uint32_t pad_multiple;
} latentd_field_options;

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
    /* Fields that are narrower than `dtype` stay as they are, for you to cast on the device. */
    bool keep_narrow;
    latentd_replica_role replica_role;
    const latentd_following *follow; /* NULL serves the dataset's version. */
    const latentd_combination *combine;
    size_t combine_count;
    const latentd_field_options *by_field;
    size_t by_field_count;
    uint64_t skip_first; /* Leaves out so many of each sample's first stored rows. */
    /* Bytes of the widest field that are read together, 4 KiB to 4 MiB. 0 is 128 KiB. Larger blocks
     * are read faster, and mix worse in the same window. */
    uint64_t block;
} latentd_rows_options;

latentd_status latentd_rows_open(latentd_dataset *dataset, const latentd_rows_options *options,
                                 latentd_stream **stream, latentd_error *error);

typedef struct latentd_pad_value {
    const char *field;
    double value;
} latentd_pad_value;

/* A field that is concatenated, padded or patched is a *sequence*. Zero is the default for each. */
typedef struct latentd_shaping {
    uint32_t struct_size;
    /* Frames, height and width. Fields of [C, F, H, W] become [tokens, t * h * w * C], with the
     * channel varying fastest. */
    uint32_t patch[3];
    /* On more than one rank, each sequence is padded to a multiple of 2 * size and cut into that
     * many chunks. This process gets chunk `rank`, then chunk 2 * size - 1 - rank. The budget of a
     * pack does not count that padding, so packs are the same on any mesh. */
    uint32_t context_rank, context_size;
    uint32_t
        pad_multiple; /* Each sequence is padded to a multiple of this, which the budget counts. */
    const latentd_pad_value *pad_values; /* Other fields are padded with 0. */
    size_t pad_value_count;
} latentd_shaping;

#define LATENTD_ANY_LENGTH UINT64_MAX

/* Gives a bucket's batch size, or 0 to fail. It gets the served fields with their stored shapes,
 * which have LATENTD_ANY_LENGTH where `pad` lets them differ. */
typedef uint64_t latentd_bucket_sizer(void *context, const latentd_tensor *fields, size_t count);

/* Members that latentd_rows_options has too mean the same, for samples. */
typedef struct latentd_samples_options {
    uint32_t struct_size;
    latentd_dtype dtype;
    uint64_t batch_size, global_batch_size;
    uint32_t data_rank, data_size;
    uint64_t seed, window, max_steps;
    const char *const *fields;
    size_t field_count;
    const latentd_keys *keys;
    bool in_order, keep_last;
    /* These fields are padded to the longest of the global batch, so their first axis, or their
     * tokens, may differ within a bucket. */
    const char *const *pad;
    size_t pad_count;
    const latentd_shaping *shaping; /* May be NULL. */
    bool keep_narrow;
    latentd_replica_role replica_role;
    const latentd_combination *combine;
    size_t combine_count;
    const latentd_field_options *by_field;
    size_t by_field_count;
    /* One of these may stand in for the two sizes above. Any call on the stream that opens other
     * data calls it for each bucket. The stream's `global_batch_size` is then the largest. */
    latentd_bucket_sizer *batch_size_of, *global_batch_size_of;
    void *context;
    uint64_t block;
} latentd_samples_options;

/* Stacks whole samples. Each global batch comes from one bucket: the samples whose served fields
 * have the same shapes. Without `keep_last`, a bucket smaller than the batch is never served;
 * latentd_stream_plan_json() lists those. */
latentd_status latentd_samples_open(latentd_dataset *dataset,
                                    const latentd_samples_options *options, latentd_stream **stream,
                                    latentd_error *error);

/* Likewise. Zero is the default for all but `max_tokens`. */
typedef struct latentd_packs_options {
    uint32_t struct_size;
    latentd_dtype dtype;
    uint64_t max_tokens; /* In a pack. */
    /* Over all data ranks. 0 takes that of a loaded state, or else one for each rank. */
    uint64_t packs_per_step;
    uint32_t data_rank, data_size;
    uint64_t seed, window, max_steps;
    const char *const *fields;
    size_t field_count;
    const latentd_keys *keys;
    bool in_order, keep_last;
    bool padded;        /* [samples, longest, ...] within the budget, instead of [tokens, ...]. */
    bool skip_oversize; /* Leaves out samples beyond the budget, instead of refusing. */
    /* The field whose rows, or patches, are the tokens. NULL if there is no doubt. */
    const char *by;
    /* If not 0, the samples that a step should have. `max_tokens` is then only a cap, and the
     * budget and the packs of a step are derived. */
    uint64_t effective_batch_size;
    uint64_t max_samples; /* In a pack. */
    /* If not 0, the packs of a step are balanced by n * (n + this) for each sample of n tokens: it
     * is the length at which attention costs as much as the rest of the model. */
    uint64_t attention_parity;
    const char *mask; /* The field that `global_mask_sum` adds up. Its first use reads it all. */
    /* Fields of one shape that are stacked, as scalars are, instead of being sequences. */
    const char *const *stack;
    size_t stack_count;
    const latentd_shaping *shaping;
    bool keep_narrow;
    latentd_replica_role replica_role;
    const latentd_combination *combine;
    size_t combine_count;
    const latentd_field_options *by_field;
    size_t by_field_count;
    uint64_t block;
} latentd_packs_options;

/* Each batch is one pack, and a rank may get several in a step. Every epoch has the same number of
 * steps and serves every sample, unless there are too few to give each pack of its last step one.
 */
latentd_status latentd_packs_open(latentd_dataset *dataset, const latentd_packs_options *options,
                                  latentd_stream **stream, latentd_error *error);

/* A follower's cursor holds nothing for this rank any more. */
latentd_status latentd_stream_release_cursor(latentd_stream *stream, latentd_error *error);
void latentd_stream_close(latentd_stream *stream);

/* Positions and steps count this rank's batches, here and below. */
typedef struct latentd_batch {
    uint64_t epoch, step;
    uint64_t rows; /* Or samples. */
    /* This rank's real ones, which come first, and the whole step's. The rest are repeats. */
    uint64_t valid, global_valid;
    size_t field_count;
    const latentd_tensor *fields; /* As they were asked for. */
    int64_t *sample_ids;          /* Indices into the keys of the stream's version. */
    int64_t *positions; /* Each row's index in its sample, before any mask. NULL for samples. */

    uint64_t
        global_step; /* In the epoch. It differs from `step` with several packs for each rank. */
    bool ends_step;
    const latentd_keys *keys; /* NULL for rows. */
    const char *const *metas; /* Likewise; else JSON or NULL for each sample. */
    /* For packs: of all ranks' packs of this step, without any padding. */
    uint64_t global_tokens;
    double global_mask_sum;
    /* For a mixture's samples, how often the epoch has served each before. Else NULL. */
    int64_t *servings;
    bool overflowed; /* The cast to `dtype` made an infinity of a finite value. */
} latentd_batch;

/* Offsets and lengths are those of whole sequences, also on a context axis. */
typedef uint32_t latentd_layout;
enum {
    LATENTD_LENGTHS,           /* int64 [samples] */
    LATENTD_CU_SEQLENS,        /* int32 [samples + 1]: 0, then their running sum. */
    LATENTD_CU_SEQLENS_PADDED, /* The same with padding, which is where the rows are. */
    LATENTD_MAX_SEQLEN,        /* int64 scalar */
    LATENTD_MAX_SEQLEN_PADDED,
    LATENTD_POSITION_IDS, /* int64: for each row here, its index in its sequence. */
    LATENTD_LOSS_MASK,    /* bool: for each row here, whether it is real. */
    LATENTD_GRID_SIZES,   /* int32 [samples, 3]: patches along each axis, if it is patched. */
};

/* Describes the sequences in `fields[field]`, or gives NULL. Fields that always have equal lengths
 * may share the memory. */
const latentd_tensor *latentd_batch_layout(const latentd_batch *batch, size_t field,
                                           latentd_layout layout);

/* Waits up to `timeout_ms`, or for ever if it is negative. After the last batch of an epoch it
 * returns LATENTD_END once, and moves to the next epoch. A failure leaves the position alone.
 *
 * The batch is yours to read and write until you release it, even after the stream is closed. Any
 * number may be kept; past the first few, each costs a copy. */
latentd_status latentd_next(latentd_stream *stream, int timeout_ms, latentd_batch **batch,
                            latentd_error *error);
/* True if latentd_next() would give a host batch now, with no waiting and no copy. */
bool latentd_ready(const latentd_stream *stream);
/* Each retain needs one more release. */
void latentd_batch_retain(latentd_batch *batch);
void latentd_batch_release(latentd_batch *batch);

/* `step` is 0 to the steps of an epoch. Seeking takes no longer for a late step than an early one.
 */
latentd_status latentd_seek(latentd_stream *stream, uint64_t epoch, uint64_t step,
                            latentd_error *error);

/* How batches reach their device. */
typedef uint32_t latentd_path;
enum {
    LATENTD_PATH_HOST,     /* They stay in host memory. */
    LATENTD_PATH_PINNED,   /* Copied ahead, straight from the page-locked ring. */
    LATENTD_PATH_PAGEABLE, /* The ring could not be locked, so the driver stages each copy. */
    LATENTD_PATH_BLOCKING, /* The caller copies each batch when it takes it. */
};

typedef struct latentd_stream_info {
    uint64_t version;           /* Of the dataset. Loading a state can change it. */
    uint64_t epoch, step;       /* Of the next batch. */
    uint64_t steps;             /* In each epoch, on every rank. */
    uint64_t global_batch_size; /* Rows, samples or packs. */
    uint64_t eligible;          /* Rows or samples left after `keys`, `ignore` and skipping. */
    uint64_t dropped;           /* Eligible ones that each epoch leaves out. */
    uint64_t batches, bytes;    /* Taken so far. */
    uint64_t copies;            /* Batches that were copied because many others were kept. */
    uint64_t waited_ns;
    uint64_t reconnections;
    uint64_t batches_per_step; /* For each rank; more than 1 only for packs. */
    uint64_t max_tokens;       /* The budget of a pack. */
    uint64_t skipped;          /* Samples beyond it. */
    const char *digest;        /* Of the version or view. */
    uint64_t batch_bytes;      /* No batch takes more device memory. */
    latentd_path path;
    const char *path_reason; /* Why the ring could not be locked, or NULL. */

    /* Of the state that was loaded last: whether its data is other than the stream's own, which is
     * what it was opened on; the keys that only the own data has; those that only the state's has;
     * and the first epoch that serves the own data again, or UINT64_MAX. */
    bool data_differs;
    uint64_t keys_added, keys_removed;
    uint64_t own_data_epoch;

    /* All 0, unless this is data rank 0 of shuffled rows whose batches draw on less than 0.7 of the
     * samples that a uniform shuffle's would. Then that share; and a window, or else a block, that
     * would give 0.8, each 0 if there is none. */
    double poor_mixing;
    uint64_t better_window, better_block;
} latentd_stream_info;

/* Lives as long as the stream, and follows it. */
const latentd_stream_info *latentd_stream_describe(const latentd_stream *stream);

/* What kept the stream from going faster in the few seconds before its newest batch: "disk",
 * "network", "threads", "memory", "producer", or "trainer" if the caller hardly waited. It is
 * "producer" also while a follower waits for a commit. The text is static. */
const char *latentd_stream_bottleneck(const latentd_stream *stream);

/* What `latentctl plan --json` prints. A stream reads no payload before its first seek or batch, so
 * opening one is a preview. For rows, this asks the daemon. Free the text with latentd_free(). */
latentd_status latentd_stream_plan_json(const latentd_stream *stream, char **json,
                                        latentd_error *error);

#define LATENTD_CURRENT_STEP UINT64_MAX

/* The stream's settings, data and position as a small JSON object, which is the same on every rank.
 * `step` stands in for the current epoch's step, if you have taken batches that you have not
 * trained on; save before the call that returns LATENTD_END. Free the text with latentd_free(). */
latentd_status latentd_stream_save(const latentd_stream *stream, uint64_t step, char **json,
                                   latentd_error *error);
/* Goes on from a saved state, on any number of ranks. If the dataset has changed since, the stream
 * moves to the version that the state was saved from. It stays there, so check `data_differs`. A
 * state of other data or settings is LATENTD_CONFLICT, and leaves the stream as it was. So is one
 * of another selection, as docs/resuming.md defines that, and one from between the packs of a step,
 * on another number of ranks. */
latentd_status latentd_stream_load(latentd_stream *stream, const char *json, latentd_error *error);

typedef struct latentd_load_options {
    uint32_t struct_size;
    /* Only the epochs that the state had begun serve its data, and later ones the stream's own. The
     * seek or LATENTD_END that crosses over opens the stream again, whatever its timeout; `steps`
     * and `digest` change with it. If that fails, the position stays. */
    bool own_data_next_epoch;
    /* Takes a state of another selection too. No keys are compared, and none are counted. */
    bool any_selection;
} latentd_load_options;

/* `options` may be NULL. */
latentd_status latentd_stream_load_with(latentd_stream *stream, const char *json,
                                        const latentd_load_options *options, latentd_error *error);

/* ---- CUDA and NCCL --------------------------------------------------------------------------- */

/* NULL, or what this build lacks and how to get it. It does not start CUDA. */
const char *latentd_cuda_lacks(void);

/* Zero is the default for each. A stream is a CUstream or a cudaStream_t, of the device's primary
 * context. */
typedef struct latentd_cuda_options {
    uint32_t struct_size;
    int device;
    uint32_t ahead; /* Batches that are copied before they are asked for: 2, and at most 8. */
    uint32_t peer_timeout_ms; /* For a broadcast: 10 minutes. */
    void *copy_stream;        /* By default the library makes one. */

    /* By default the library allocates. Or give it buffers of at least the stream's `batch_bytes`,
     * aligned to 256: one for each batch that you hold at once, and more to copy ahead. Either way,
     * memory is written again only after all that its consumer had been given when the batch was
     * released. */
    void *const *buffers;
    size_t buffer_count;
    uint64_t buffer_bytes;

    /* Or allocate each tensor, as memory that `copy_stream` may write at once; NULL is a failure,
     * even for an empty tensor. It is yours again when you are handed the batch, or when `discard`
     * says that you never will be. A copy may then still be running on `copy_stream`. Both are
     * called only from calls on this stream. */
    void *(*allocate)(void *context, const latentd_batch *batch, const latentd_tensor *tensor);
    void (*discard)(void *context, const latentd_batch *batch);
    void *context;

    /* An ncclComm_t of the replicas, whose rank `root` has the stream that sends. Each batch's
     * fields are broadcast on its consumer, by the call that hands it over, so all replicas must
     * make the same calls. If it reports a failure, abort it before you close the stream. Only a
     * communicator that does not block can time out while it connects. */
    void *communicator;
    int root;
} latentd_cuda_options;

/* From now on, the fields and the layouts that are not scalars are in device memory, and the rest
 * of a batch stays on the host. This loads the driver, and is LATENTD_INVALID if there is none. */
latentd_status latentd_stream_use_cuda(latentd_stream *stream, const latentd_cuda_options *options,
                                       latentd_error *error);
/* As latentd_next(), which is this with the default stream. What `consumer` is given from now on
 * runs after the batch has arrived, and the host does not wait for that. `consumer` must live until
 * the batch is released. */
latentd_status latentd_next_on(latentd_stream *stream, void *consumer, int timeout_ms,
                               latentd_batch **batch, latentd_error *error);
/* Waits for the broadcasts so far, and reports a replica that has died or is at another step. Call
 * it before anything that waits for the consumer, which would wait for ever. Taking a batch makes
 * the same checks without waiting, and the end of an epoch waits. */
latentd_status latentd_stream_synchronize(latentd_stream *stream, latentd_error *error);

/* Tells `latentctl status` of a path that you have built on host batches. */
void latentd_stream_set_path(latentd_stream *stream, latentd_path path);

#ifdef __cplusplus
}
#endif

#endif
