/* A record's name is a stem, then its version complemented and big-endian, so that one seek finds
 * what a version sees. The stem is the integer key, or the string and a 0. LMDB limits names to 511
 * bytes, so a longer string keeps its start, a 1 and its hash; those that share a start are then
 * adjacent but unsorted, and a scan sorts them. */
#include "daemon/dataset/samples.h"

#include "proto/dtype.h"
#include "proto/frame.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

#define KEY_START 480
#define VERSIONS_TRIED 4096 /* Past these, a damaged neighbour is taken for the worst. */
#define VERSION_BYTES sizeof(uint64_t)
#define LONG_NAME (KEY_START + 1 + HASH_BYTES + VERSION_BYTES)

static struct key make_name(const struct schema *schema, struct key key, uint64_t version,
                            uint8_t name[LONG_NAME]) {
    size_t size = min_u64(key.size, KEY_START);
    if (size)
        memcpy(name, key.bytes, size);
    if (schema->key_kind == KEY_STRING)
        name[size++] = key.size > KEY_START;
    if (key.size > KEY_START) {
        struct hash hash = hash_bytes(key.bytes, key.size);
        memcpy(name + size, hash.bytes, HASH_BYTES);
        size += HASH_BYTES;
    }
    uint64_t suffix = htobe64(~version);
    memcpy(name + size, &suffix, sizeof suffix);
    return (struct key){name, size + sizeof suffix};
}

static struct key name_stem(struct key name) {
    return (struct key){name.bytes, name.size - min_u64(name.size, VERSION_BYTES)};
}

static uint64_t name_version(struct key name) {
    uint64_t suffix = UINT64_MAX;
    if (name.size >= sizeof suffix)
        memcpy(&suffix, name.bytes + name.size - sizeof suffix, sizeof suffix);
    return ~be64toh(suffix);
}

static struct key name_key(const struct schema *schema, struct key name,
                           const Record__Sample *record) {
    if (record && record->long_key.len)
        return (struct key){record->long_key.data, record->long_key.len};
    struct key key = name_stem(name);
    if (schema->key_kind == KEY_STRING && key.size)
        key.size = min_u64(key.size - 1, KEY_START);
    return key;
}

static bool is_named(const struct schema *schema, struct key name, const Record__Sample *record) {
    struct key key = {record->long_key.data, record->long_key.len};
    uint8_t space[LONG_NAME];
    if (key.size == 0)
        return schema->key_kind == KEY_INTEGER
                   ? name.size == INTEGER_KEY_BYTES + VERSION_BYTES
                   : name.size > VERSION_BYTES && name.size < LONG_NAME &&
                         name.bytes[name.size - VERSION_BYTES - 1] == 0;
    return key.size > KEY_START && key_check(schema->key_kind, key, NULL) == CODE_OK &&
           key_compare(name, make_name(schema, key, name_version(name), space)) == 0;
}

/* Extents must cover each field exactly, in whole elements: readers trust that from here on. */
static bool is_whole(const struct schema *schema, const Record__Sample *record) {
    uint64_t total;
    if (record->removed)
        return record->n_extents == 0;
    if (schema->field_count == 0 || record->hash.len != HASH_BYTES ||
        schema_sample_bytes(schema, record->dims, record->n_dims, &total, NULL) != CODE_OK ||
        !schema_fits_mask(schema, record->dims, record->kept, record->n_kept) ||
        !schema_fits_losses(schema, record->losses, record->n_losses))
        return false;
    size_t next = 0;
    for (size_t i = 0; i < schema->field_count; i++) {
        size_t odd_bits = schema->fields[i].encoding ? 0 : dtype_size(schema->fields[i].dtype) - 1;
        for (uint64_t left = field_bytes(&schema->fields[i], record->dims); left; next++) {
            if (next == sample_extent_count(record))
                return false;
            const struct extent *extent = &sample_extents(record)[next];
            if (extent->length == 0 || extent->length > left ||
                ((extent->offset | extent->length) & odd_bits) || extent->segment >= MAX_SEGMENTS ||
                extent->length > LONGEST_EXTENT)
                return false;
            left -= extent->length;
        }
    }
    return next == sample_extent_count(record);
}

static int decode(const struct schema *schema, struct raw_entry entry, Record__Sample **record,
                  struct error *err) {
    *record = NULL;
    TRY(entry_decode(entry, &record__sample__descriptor, record, err));
    if (is_named(schema, entry.key, *record) && is_whole(schema, *record))
        return CODE_OK;
    record_free(*record);
    *record = NULL;
    return FAIL(err, CODE_DAMAGED, "a record of the index does not fit the dataset's fields");
}

/* A changed byte in the name of a key's newer record would let an older one stand for it. That
 * record still comes just before, and its checksum still fits its true name. */
static int check_none_newer(struct txn *txn, const struct schema *schema, struct key key,
                            uint64_t found, uint64_t version, struct error *err) {
    uint8_t space[LONG_NAME];
    struct raw_entry entry;
    TRY(txn_previous(txn, TABLE_SAMPLES, &entry, err));
    if (!entry.key.bytes || entry_is_intact(entry))
        return CODE_OK;
    for (uint64_t tried = 0; version - tried > found; tried++) {
        entry.key = make_name(schema, key, version - tried, space);
        if (tried == VERSIONS_TRIED || entry_is_intact(entry))
            return FAIL(err, CODE_DAMAGED, "a record of the index fails its checksum");
    }
    return CODE_OK;
}

int samples_get(struct txn *txn, const struct schema *schema, struct key key, uint64_t version,
                Record__Sample **record, struct error *err) {
    uint8_t space[LONG_NAME];
    struct key name = make_name(schema, key, version, space);
    struct raw_entry entry;
    *record = NULL;
    TRY(txn_seek(txn, TABLE_SAMPLES, name, &entry, err));
    if (!entry.key.bytes || key_compare(name_stem(entry.key), name_stem(name)) != 0)
        return CODE_OK;
    if (version != VERSION_DRAFT && name_version(entry.key) < version)
        TRY(check_none_newer(txn, schema, key, name_version(entry.key), version, err));
    TRY(decode(schema, entry, record, err));
    if ((*record)->removed) {
        record_free(*record);
        *record = NULL;
    }
    return CODE_OK;
}

int samples_put(struct txn *txn, const struct schema *schema, struct key key, uint64_t version,
                Record__Sample *record, struct error *err) {
    uint8_t space[LONG_NAME];
    record->long_key = wire_bytes(key.bytes, key.size > KEY_START ? key.size : 0);
    return txn_put(txn, TABLE_SAMPLES, make_name(schema, key, version, space), &record->base, err);
}

int samples_delete(struct txn *txn, const struct schema *schema, struct key key, uint64_t version,
                   struct error *err) {
    uint8_t space[LONG_NAME];
    return txn_delete(txn, TABLE_SAMPLES, make_name(schema, key, version, space), err);
}

struct scan {
    const struct schema *schema;
    uint64_t version;
    sample_visitor *visit;
    void *context;
    struct buffer held; /* Records whose long keys share a start. */
    ProtobufCBinaryData picked;
    uint64_t seen;
};

static int offer(struct scan *scan, struct key key, const Record__Sample *record,
                 struct error *err) {
    if (scan->picked.len && !picked_has(scan->picked, scan->seen++))
        return CODE_OK;
    return scan->visit(key, record, scan->context, err);
}

static struct key held_key(const void *held) {
    const Record__Sample *record = *(Record__Sample *const *)held;
    return (struct key){record->long_key.data, record->long_key.len};
}

static int compare_held(const void *a, const void *b) {
    return key_compare(held_key(a), held_key(b));
}

/* Visits the held records if `code` is CODE_OK, and frees them either way. */
static int release_held(struct scan *scan, int code, struct error *err) {
    Record__Sample **held = scan->held.data;
    size_t count = BUFFER_COUNT(scan->held, Record__Sample *);
    if (count)
        qsort(held, count, sizeof(Record__Sample *), compare_held);
    for (size_t i = 0; i < count; i++) {
        if (code == CODE_OK)
            code = offer(scan, held_key(&held[i]), held[i], err);
        record_free(held[i]);
    }
    scan->held.size = 0;
    return code;
}

static int scan_entry(struct scan *scan, struct raw_entry entry, struct error *err) {
    if (scan->held.size &&
        (entry.key.size != LONG_NAME ||
         memcmp(entry.key.bytes, held_key(scan->held.data).bytes, KEY_START) != 0))
        TRY(release_held(scan, CODE_OK, err));
    Record__Sample *record;
    TRY(decode(scan->schema, entry, &record, err));
    int code = CODE_OK;
    if (!record->removed && record->long_key.len <= KEY_START)
        code = offer(scan, name_key(scan->schema, entry.key, record), record, err);
    else if (!record->removed && buffer_append(&scan->held, &record, sizeof(Record__Sample *)))
        return CODE_OK;
    else if (!record->removed)
        code = FAIL_MEMORY(err);
    record_free(record);
    return code;
}

static int scan_in(struct txn *txn, void *context, struct error *err) {
    struct scan *scan = context;
    struct raw_entry entry;
    struct key seen = {0};
    int code = txn_seek(txn, TABLE_SAMPLES, (struct key){0}, &entry, err);
    while (code == CODE_OK && entry.key.bytes) {
        if (name_version(entry.key) <= scan->version &&
            key_compare(name_stem(entry.key), seen) != 0) {
            seen = name_stem(entry.key);
            code = scan_entry(scan, entry, err);
        }
        if (code == CODE_OK)
            code = txn_next(txn, TABLE_SAMPLES, &entry, err);
    }
    return release_held(scan, code, err);
}

int samples_each(struct dataset *dataset, const Record__Version *version, sample_visitor *visit,
                 void *context, struct error *err) {
    struct scan scan = {
        dataset_schema(dataset), version->number, visit, context, {0}, version->picked, 0};
    int code = index_read(dataset->index, scan_in, &scan, err);
    buffer_free(&scan.held);
    return code;
}

struct step {
    struct dataset *dataset;
    struct bookmark *bookmark;
    Record__Sample **record;
};

static struct key bookmark_name(const struct bookmark *bookmark) {
    return (struct key){bookmark->name, bookmark->size};
}

static int seek_after(struct txn *txn, const struct bookmark *bookmark, struct raw_entry *entry,
                      struct error *err) {
    TRY(txn_seek(txn, TABLE_SAMPLES, bookmark_name(bookmark), entry, err));
    if (entry->key.bytes && key_compare(entry->key, bookmark_name(bookmark)) == 0)
        return txn_next(txn, TABLE_SAMPLES, entry, err);
    return CODE_OK;
}

static int step_to(const struct step *step, struct raw_entry entry, struct error *err) {
    if (!entry.key.bytes)
        return CODE_END;
    if (entry.key.size > LONG_NAME || key_compare(entry.key, bookmark_name(step->bookmark)) <= 0)
        return FAIL(err, CODE_DAMAGED, "the index is out of order");
    step->bookmark->size = entry.key.size;
    memcpy(step->bookmark->name, entry.key.bytes, entry.key.size);
    return decode(dataset_schema(step->dataset), entry, step->record, err);
}

static int step_in(struct txn *txn, void *context, struct error *err) {
    const struct step *step = context;
    struct raw_entry entry;
    TRY(seek_after(txn, step->bookmark, &entry, err));
    return step_to(step, entry, err);
}

struct batch_step {
    struct dataset *dataset;
    struct sample_batch *batch;
    struct bookmark bookmark;
};

static int fill_batch(struct txn *txn, void *context, struct error *err) {
    struct batch_step *step = context;
    struct sample_batch *batch = step->batch;
    struct raw_entry entry;
    TRY(seek_after(txn, &step->bookmark, &entry, err));
    while (batch->count < COUNT_OF(batch->records)) {
        TRY(step_to(&(struct step){step->dataset, &step->bookmark, &batch->records[batch->count]},
                    entry, err));
        batch->bookmarks[batch->count++] = step->bookmark;
        TRY(txn_next(txn, TABLE_SAMPLES, &entry, err));
    }
    return CODE_OK;
}

void sample_batch_clear(struct sample_batch *batch) {
    while (batch->taken < batch->count)
        record_free(batch->records[batch->taken++]);
    batch->count = batch->taken = 0;
}

/* A batch ends before any trouble, which the plain step then meets and reports. */
int samples_next_of_batch(struct dataset *dataset, struct sample_batch *batch,
                          struct bookmark *bookmark, Record__Sample **record, struct error *err) {
    if (batch->taken == batch->count) {
        sample_batch_clear(batch);
        index_read(dataset->index, fill_batch, &(struct batch_step){dataset, batch, *bookmark},
                   err);
    }
    if (batch->count == 0)
        return samples_next(dataset, bookmark, record, err);
    *bookmark = batch->bookmarks[batch->taken];
    *record = batch->records[batch->taken++];
    return CODE_OK;
}

int samples_next(struct dataset *dataset, struct bookmark *bookmark, Record__Sample **record,
                 struct error *err) {
    struct step step = {dataset, bookmark, record};
    *record = NULL;
    return index_read(dataset->index, step_in, &step, err);
}

struct key bookmark_key(const struct bookmark *bookmark, const struct schema *schema,
                        const Record__Sample *record) {
    return name_key(schema, bookmark_name(bookmark), record);
}

uint64_t bookmark_version(const struct bookmark *bookmark) {
    return name_version(bookmark_name(bookmark));
}

bool bookmark_same_key(const struct bookmark *a, const struct bookmark *b) {
    return key_compare(name_stem(bookmark_name(a)), name_stem(bookmark_name(b))) == 0;
}

struct estimate {
    unsigned part, parts;
    struct bookmark *bookmark;
};

static uint64_t digits_from(struct key name, size_t start) {
    uint64_t digits = 0;
    memcpy(&digits, name.bytes + start, min_u64(name.size - start, sizeof digits));
    return be64toh(digits);
}

static int estimate_in(struct txn *txn, void *context, struct error *err) {
    const struct estimate *estimate = context;
    struct raw_entry first, last;
    TRY(txn_seek(txn, TABLE_SAMPLES, (struct key){0}, &first, err));
    TRY(txn_last(txn, TABLE_SAMPLES, &last, err));
    if (!first.key.bytes || !last.key.bytes)
        return CODE_OK;
    size_t same = 0, most = min_u64(min_u64(first.key.size, last.key.size), KEY_START);
    while (same < most && first.key.bytes[same] == last.key.bytes[same])
        same++;
    uint64_t low = digits_from(first.key, same), high = digits_from(last.key, same);
    uint64_t digits = htobe64(low + (high - low) / estimate->parts * estimate->part);
    memcpy(estimate->bookmark->name, first.key.bytes, same);
    memcpy(estimate->bookmark->name + same, &digits, sizeof digits);
    estimate->bookmark->size = same + sizeof digits;
    return CODE_OK;
}

int samples_estimate_place(struct dataset *dataset, unsigned part, unsigned parts,
                           struct bookmark *bookmark, struct error *err) {
    bookmark->size = 0;
    return index_read(dataset->index, estimate_in, &(struct estimate){part, parts, bookmark}, err);
}
