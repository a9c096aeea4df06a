#include "daemon/store/reader.h"

#include "daemon/store/guard.h"
#include "daemon/store/mock.h"

#include <inttypes.h>
#include <string.h>

struct lookup {
    const struct schema *schema;
    struct key key;
    uint64_t version;
    Record__Sample **record;
};

static int look_up(struct txn *txn, void *context, struct error *err) {
    const struct lookup *lookup = context;
    return samples_get(txn, lookup->schema, lookup->key, lookup->version, lookup->record, err);
}

int reader_no_key(struct dataset *dataset, uint64_t version, bool is_view, uint32_t key_kind,
                  struct key key, struct error *err) {
    return FAIL(err, CODE_NOT_FOUND, "%sversion %" PRIu64 " of dataset %s has no key %s",
                is_view ? "this view of " : "", version, quote(dataset->name).text,
                key_phrase(key_kind, key).text);
}

int reader_find(struct dataset *dataset, uint32_t key_kind, struct key key, uint64_t version,
                Record__Sample **record, struct error *err) {
    struct lookup lookup = {dataset_schema(dataset), key, version, record};
    *record = NULL;
    TRY(key_check(key_kind, key, err));
    if (key_kind == lookup.schema->key_kind)
        TRY(dataset->mock ? mock_find(dataset, key, record, err)
                          : index_read(dataset->index, look_up, &lookup, err));
    return *record ? CODE_OK : reader_no_key(dataset, version, false, key_kind, key, err);
}

struct copy {
    struct dataset *dataset;
    const Record__Sample *record;
    uint64_t skip;
    uint8_t *out;
    uint64_t room;
};

static int copy_extents(void *context, struct error *err) {
    struct copy *copy = context;
    struct segments *segments = &copy->dataset->segments;
    for (size_t i = 0; i < sample_extent_count(copy->record) && copy->room; i++) {
        struct extent piece = sample_extents(copy->record)[i];
        uint32_t skipped = (uint32_t)min_u64(copy->skip, piece.length);
        copy->skip -= skipped;
        piece.offset += skipped;
        piece.length = (uint32_t)min_u64(piece.length - skipped, copy->room);
        if (piece.length == 0)
            continue;
        TRY(segments_admit(segments, &piece, CHECK_ALWAYS, err));
        memcpy(copy->out, segments_bytes(segments, &piece), piece.length);
        copy->out += piece.length;
        copy->room -= piece.length;
    }
    return CODE_OK;
}

int reader_copy(struct dataset *dataset, const Record__Sample *record, uint64_t offset, void *out,
                uint64_t *size, struct error *err) {
    struct copy copy = {dataset, record, offset, out, *size};
    TRY(guard_run(copy_extents, &copy, err));
    *size -= copy.room;
    return CODE_OK;
}

struct rehash {
    struct dataset *dataset;
    const Record__Sample *record;
    struct hasher *hasher;
};

static int hash_fields(void *context, struct error *err) {
    const struct rehash *rehash = context;
    const struct schema *schema = dataset_schema(rehash->dataset);
    const Record__Sample *record = rehash->record;
    const struct extent *extent = sample_extents(record);
    struct segments *segments = &rehash->dataset->segments;
    for (size_t i = 0; i < schema->field_count; i++) {
        const struct field *field = &schema->fields[i];
        field_begin_hash(field, record->dims, rehash->hasher);
        for (uint64_t left = field_bytes(field, record->dims); left; left -= extent++->length) {
            TRY(segments_admit(segments, extent, CHECK_ALWAYS, err));
            hasher_update(rehash->hasher, segments_bytes(segments, extent), extent->length);
        }
    }
    if (!hash_equal(hasher_finish(rehash->hasher), hash_load(record->hash.data, record->hash.len)))
        return FAIL(err, CODE_DAMAGED,
                    "its bytes do not match the hash that they were written with");
    return CODE_OK;
}

int reader_verify(struct dataset *dataset, struct key key, const Record__Sample *record,
                  struct error *err) {
    struct rehash rehash = {dataset, record, hasher_new()};
    if (!rehash.hasher)
        return FAIL_MEMORY(err);
    hasher_begin_sample(rehash.hasher, dataset_schema(dataset)->key_kind, key, record->meta.data,
                        record->meta.len);
    int code = guard_run(hash_fields, &rehash, err);
    hasher_free(rehash.hasher);
    return code;
}

int reader_blame(struct dataset *dataset, struct key key, int code, struct error *err) {
    if (code == CODE_DAMAGED)
        error_prefix(err,
                     "sample %s of dataset %s is damaged (`latentctl verify` lists all that are; "
                     "write them again with `replace`)",
                     key_phrase(dataset_schema(dataset)->key_kind, key).text,
                     quote(dataset->name).text);
    return code;
}
