#include "daemon/write/pending_keys.h"

#include "daemon/base/task.h"
#include "daemon/dataset/reader.h"
#include "daemon/dataset/versions.h"
#include "daemon/log/evicted_keys.h"

#include <errno.h>
#include <jansson.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

/* What a key will hold once its writers flush. */
struct pending_key {
    struct key key;     /* First, for key_order(). */
    const void *writer; /* NULL if several writers are adding the same bytes. */
    unsigned references;
    bool removed;
    bool shared;
    struct hash hash; /* All zeros if shared puts differ. */
    uint8_t key_bytes[];
};

bool sample_is_fresh(const Record__Sample *record, ProtobufCBinaryData stamp) {
    struct hash wanted = hash_load(stamp.data, stamp.len);
    return record && (hash_equal(wanted, (struct hash){0}) ||
                      hash_equal(wanted, hash_load(record->stamp.data, record->stamp.len)));
}

static int check_meta(ProtobufCBinaryData meta, struct error *err) {
    if (meta.len == 0)
        return CODE_OK;
    if (meta.len > MAX_META_BYTES)
        return FAIL(err, CODE_INVALID,
                    "its meta takes %s, and the limit is %s; store it as a field",
                    phrase_size(meta.len).text, phrase_size(MAX_META_BYTES).text);
    json_error_t problem;
    errno = 0;
    json_t *value =
        json_loadb((const char *)meta.data, meta.len,
                   JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &problem);
    if (!value && errno == ENOMEM)
        return FAIL_MEMORY(err);
    if (!value)
        return FAIL(err, CODE_INVALID, "its meta is not JSON: %s", quote(problem.text).text);
    json_decref(value);
    return CODE_OK;
}

static int check_entry(const struct schema *schema, const Wire__Put__Entry *entry,
                       struct error *err) {
    uint64_t bytes;
    if (entry->hash.len != HASH_BYTES || (entry->stamp.len && entry->stamp.len != HASH_BYTES))
        return FAIL(err, CODE_INVALID, "it has no hash");
    TRY(schema_sample_bytes(schema, entry->dims, entry->n_dims, &bytes, err));
    if (!schema_fits_mask(schema, entry->dims, entry->kept, entry->n_kept))
        return FAIL(err, CODE_INVALID, "its mask does not match its rows");
    if (!schema_fits_losses(schema, entry->losses, entry->n_losses))
        return FAIL(err, CODE_INVALID, "its losses are not two sums for each encoded field");
    return check_meta(entry->meta, err);
}

static int take_encoding(const Wire__Field *field, const struct schema *known,
                         struct schema *schema, struct error *err) {
    size_t index;
    struct encoding *encoding =
        schema_find(known, field->name.data, field->name.len, &index, NULL) == CODE_OK
            ? known->fields[index].encoding
            : NULL;
    if (encoding &&
        hash_equal(encoding->id, hash_load(field->encoding_id.data, field->encoding_id.len)))
        TRY(schema_share_encoding(schema, encoding, err));
    else
        TRY(schema_take_calibration(schema, field->calibration.data, field->calibration.len, err));
    if (encoding_bits(schema->fields[schema->field_count - 1].encoding) != field->bits)
        return FAIL(err, CODE_CONFLICT, "field %s lacks the calibration of its encoding",
                    quote_bytes(field->name.data, field->name.len).text);
    return CODE_OK;
}

static int check_all(const Wire__Put *put, const struct schema *known, struct schema *schema,
                     struct error *err) {
    for (size_t i = 0; i < put->n_fields; i++) {
        const Wire__Field *field = put->fields[i];
        TRY(schema_add(schema, field->name.data, field->name.len, field->dtype, field->rank, err));
        if (field->bits)
            TRY(take_encoding(field, known, schema, err));
    }
    for (size_t i = 0; i < put->n_entries; i++) {
        struct key key = {put->entries[i]->key.data, put->entries[i]->key.len};
        TRY(key_check(put->key_kind, key, err));
        int code = put->mode == WIRE__PUT__MODE__REMOVE ? CODE_OK
                                                        : check_entry(schema, put->entries[i], err);
        if (code != CODE_OK) {
            error_prefix(err, "cannot store sample %s", key_phrase(put->key_kind, key).text);
            return code;
        }
    }
    return CODE_OK;
}

int put_check(const Wire__Put *put, const struct schema *known, struct schema **schema,
              struct error *err) {
    if ((unsigned)put->mode > WIRE__PUT__MODE__REMOVE)
        return FAIL(err, CODE_PROTOCOL, "this latentd does not know write mode %d", (int)put->mode);
    if (put->n_entries == 0 || put->n_entries > MAX_SAMPLES_PER_PUT)
        return FAIL(err, CODE_INVALID, "one call writes 1 to %d samples, not %zu",
                    MAX_SAMPLES_PER_PUT, put->n_entries);
    if (put->n_fields > MAX_FIELDS || (put->n_fields == 0 && put->mode != WIRE__PUT__MODE__REMOVE))
        return FAIL(err, CODE_INVALID, "a sample has 1 to %d fields, not %zu", MAX_FIELDS,
                    put->n_fields);
    *schema = schema_new(put->key_kind, put->n_fields);
    return *schema ? check_all(put, known, *schema, err) : FAIL_MEMORY(err);
}

static struct pending_key *find_pending(struct dataset *dataset, struct key key) {
    struct pending_key **found = tfind(&key, &dataset->pending_keys, key_order);
    return found ? *found : NULL;
}

static struct hash change_hash(const struct change *change) {
    return hash_load(change->entry->hash.data, change->entry->hash.len);
}

struct decision {
    struct dataset *dataset;
    const void *writer;
    const Wire__Put *put;
    struct change *changes;
};

static bool has_same_content(const struct change *change, const Record__Sample *record) {
    const Wire__Put__Entry *entry = change->entry;
    return hash_equal(hash_load(record->hash.data, record->hash.len), change_hash(change)) &&
           record->n_kept == entry->n_kept &&
           (!entry->n_kept || !memcmp(record->kept, entry->kept, entry->n_kept * sizeof(uint64_t)));
}

/* Never 0. */
static uint64_t place_of(const Record__Sample *record) {
    return hash_checksum(record->extents, record->n_extents * sizeof *record->extents, 0) | 1;
}

/* Replacing a sample with its own bytes is how damage is mended, so intact is part of "same". */
static bool replaces_nothing(const struct change *change, const Record__Sample *record) {
    return has_same_content(change, record) && change->intact_at == place_of(record);
}

struct comparison {
    struct dataset *dataset;
    struct change *changes;
    size_t count;
    Record__Sample **equals; /* For each change, a stored sample with its content, or NULL. */
};

static int find_equals(struct txn *txn, void *context, struct error *err) {
    const struct comparison *comparison = context;
    for (size_t i = 0; i < comparison->count; i++) {
        const struct change *change = &comparison->changes[i];
        Record__Sample *record;
        TRY(samples_get(txn, dataset_schema(comparison->dataset), change_key(change), VERSION_DRAFT,
                        &record, err));
        if (record && has_same_content(change, record))
            comparison->equals[i] = record;
        else
            record_free(record);
    }
    return CODE_OK;
}

static int verify_equals(const struct comparison *comparison, struct error *err) {
    struct dataset *dataset = comparison->dataset;
    struct task task = {
        .owner = comparison, .what = "verifying the replaced samples", .dataset = dataset->name};
    TRY(task_begin(&task, err));
    int code = CODE_OK;
    for (size_t i = 0; code == CODE_OK && i < comparison->count; i++) {
        struct change *change = &comparison->changes[i];
        const Record__Sample *record = comparison->equals[i];
        if (record && reader_verify(dataset, NULL, change_key(change), record, NULL) == CODE_OK)
            change->intact_at = place_of(record);
        code = task_advance(i + 1, comparison->count, err);
    }
    task_end(&task);
    return code;
}

int pending_keys_prepare(struct dataset *dataset, const Wire__Put *put, struct change *changes,
                         struct error *err) {
    for (size_t i = 0; i < put->n_entries; i++)
        changes[i] =
            (struct change){.entry = put->entries[i], .mode = put->mode, .shared = put->shared};
    const struct schema *schema = dataset_schema(dataset);
    if (put->mode != WIRE__PUT__MODE__REPLACE || put->shared || !schema->field_count ||
        schema->key_kind != put->key_kind)
        return CODE_OK;
    struct comparison comparison = {dataset, changes, put->n_entries,
                                    calloc(put->n_entries + 1, sizeof(Record__Sample *))};
    if (!comparison.equals)
        return FAIL_MEMORY(err);
    int code = index_read(dataset->index, find_equals, &comparison, err);
    if (code == CODE_OK)
        code = verify_equals(&comparison, err);
    for (size_t i = 0; i < put->n_entries; i++)
        record_free(comparison.equals[i]);
    free(comparison.equals);
    return code;
}

static int decide_one(struct txn *txn, const struct decision *decision, struct change *change,
                      struct error *err) {
    struct dataset *dataset = decision->dataset;
    struct key key = change_key(change);
    uint32_t kind = decision->put->key_kind;
    const struct pending_key *pending = find_pending(dataset, key);
    bool removing = change->mode == WIRE__PUT__MODE__REMOVE, exists, same;
    if (pending && pending->shared && change->shared && pending->removed == removing) {
        change->needed = true; /* The other writer may never flush. */
        return CODE_OK;
    }
    if (pending) {
        exists = !pending->removed;
        same = exists && !removing && hash_equal(pending->hash, change_hash(change));
        /* Only our own copy is sure to be durable after our flush. */
        change->needed =
            !same || pending->writer != decision->writer || change->mode != WIRE__PUT__MODE__ADD;
        if (!same && pending->writer != decision->writer)
            return FAIL(err, CODE_CONFLICT,
                        "another writer is giving key %s of dataset %s other bytes; once it has "
                        "flushed, `replace` can change them",
                        key_phrase(kind, key).text, quote(dataset->name).text);
    } else {
        Record__Sample *record;
        TRY(samples_get(txn, dataset_schema(dataset), key, VERSION_DRAFT, &record, err));
        exists = record != NULL;
        same = exists && !removing &&
               hash_equal(hash_load(record->hash.data, record->hash.len), change_hash(change));
        if (change->shared)
            change->needed = removing || !sample_is_fresh(record, change->entry->stamp);
        else
            change->needed = !same || (change->mode == WIRE__PUT__MODE__REPLACE &&
                                       !replaces_nothing(change, record));
        record_free(record);
    }
    change->needed &= !removing || exists;
    if (removing && !exists && !change->shared)
        return FAIL(err, CODE_NOT_FOUND, "dataset %s has no key %s to remove",
                    quote(dataset->name).text, key_phrase(kind, key).text);
    if (change->mode == WIRE__PUT__MODE__ADD && exists && !same)
        return FAIL(err, CODE_CONFLICT,
                    "dataset %s already has key %s with other bytes or meta; use `replace` to "
                    "change it",
                    quote(dataset->name).text, key_phrase(kind, key).text);
    return CODE_OK;
}

static int decide_in(struct txn *txn, void *context, struct error *err) {
    const struct decision *decision = context;
    for (size_t i = 0; i < decision->put->n_entries; i++)
        TRY(decide_one(txn, decision, &decision->changes[i], err));
    return CODE_OK;
}

static int compare_changes(const void *a, const void *b) {
    return key_compare(change_key(*(struct change *const *)a),
                       change_key(*(struct change *const *)b));
}

static int settle_repeats(const Wire__Put *put, struct change *changes, struct error *err) {
    struct change **sorted = malloc(put->n_entries * sizeof(struct change *));
    if (!sorted)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < put->n_entries; i++)
        sorted[i] = &changes[i];
    qsort(sorted, put->n_entries, sizeof(struct change *), compare_changes);
    int code = CODE_OK;
    for (size_t i = 1; code == CODE_OK && i < put->n_entries; i++) {
        if (compare_changes(&sorted[i - 1], &sorted[i]) != 0)
            continue;
        sorted[i]->needed = false;
        if (!hash_equal(change_hash(sorted[i - 1]), change_hash(sorted[i])))
            code = FAIL(err, CODE_CONFLICT, "key %s is given twice in one call, with other bytes",
                        key_phrase(put->key_kind, change_key(sorted[i])).text);
    }
    free(sorted);
    return code;
}

static int check_logged_change(struct txn *txn, struct dataset *dataset, bool finished,
                               struct change *change, struct error *err) {
    const struct schema *schema = dataset_schema(dataset);
    struct key key = change_key(change);
    bool limited = dataset->retention.size_limit, evicted;
    Record__Sample *record;
    TRY(evicted_keys_has(txn, dataset, key, &evicted, err));
    TRY(samples_get(txn, schema, key, VERSION_DRAFT, &record, err));
    bool exists = record != NULL;
    record_free(record);
    change->needed = !evicted;
    if (limited && !evicted &&
        (exists || (change->mode != WIRE__PUT__MODE__ADD && !change->shared)))
        return FAIL(err, CODE_CONFLICT,
                    "dataset %s has a size limit, so key %s can be neither replaced nor removed; "
                    "only add new keys",
                    quote(dataset->name).text, key_phrase(schema->key_kind, key).text);
    /* A fill may still make again what a repair has removed. */
    if (finished && !evicted && !exists && (limited || !change->shared))
        return FAIL(err, CODE_CONFLICT,
                    "dataset %s is finished, so its followers would never get the new key %s; "
                    "write it to another dataset",
                    quote(dataset->name).text, key_phrase(schema->key_kind, key).text);
    return CODE_OK;
}

static int check_log_in(struct txn *txn, void *context, struct error *err) {
    const struct decision *decision = context;
    Record__Version *draft;
    TRY(versions_get_draft(txn, &draft, err));
    bool finished = draft->finished;
    record_free(draft);
    if (!finished && !decision->dataset->retention.size_limit)
        return CODE_OK;
    for (size_t i = 0; i < decision->put->n_entries; i++)
        if (decision->changes[i].needed)
            TRY(check_logged_change(txn, decision->dataset, finished, &decision->changes[i], err));
    return CODE_OK;
}

int pending_keys_decide(struct dataset *dataset, const void *writer, const Wire__Put *put,
                        struct change *changes, struct error *err) {
    struct decision decision = {dataset, writer, put, changes};
    TRY(index_read(dataset->index, decide_in, &decision, err));
    TRY(settle_repeats(put, changes, err));
    return index_read(dataset->index, check_log_in, &decision, err);
}

int pending_keys_take(struct dataset *dataset, const void *writer, struct change *change,
                      struct error *err) {
    struct key key = change_key(change);
    struct pending_key *pending = find_pending(dataset, key);
    if (!pending) {
        pending = malloc(sizeof *pending + key.size);
        if (!pending)
            return FAIL_MEMORY(err);
        *pending = (struct pending_key){.key = {pending->key_bytes, key.size},
                                        .writer = writer,
                                        .shared = true,
                                        .hash = change_hash(change)};
        if (key.size)
            memcpy(pending->key_bytes, key.bytes, key.size);
        if (!tsearch(pending, &dataset->pending_keys, key_order)) {
            free(pending);
            return FAIL_MEMORY(err);
        }
    }
    if (pending->writer != writer)
        pending->writer = NULL;
    pending->references++;
    pending->removed = change->mode == WIRE__PUT__MODE__REMOVE;
    pending->shared &= change->shared;
    bool unsure = pending->shared && !hash_equal(pending->hash, change_hash(change));
    pending->hash = unsure ? (struct hash){0} : change_hash(change);
    change->pending = pending;
    return CODE_OK;
}

void pending_keys_drop(struct dataset *dataset, struct change *change) {
    struct pending_key *pending = change->pending;
    change->pending = NULL;
    if (!pending || --pending->references)
        return;
    tdelete(pending, &dataset->pending_keys, key_order);
    free(pending);
}

bool pending_keys_has(struct dataset *dataset, struct key key) {
    return find_pending(dataset, key) != NULL;
}
