#include "daemon/dataset/reader.h"

#include "daemon/kernels/decode.h"
#include "proto/dtype.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define DECODED_AT_ONCE (2 * MIB)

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

int reader_no_key(const char *name, uint64_t version, bool is_view, uint32_t key_kind,
                  struct key key, struct error *err) {
    return FAIL(err, CODE_NOT_FOUND, "%sversion %" PRIu64 " of dataset %s has no key %s",
                is_view ? "this view of " : "", version, quote(name).text,
                key_phrase(key_kind, key).text);
}

int reader_find(struct dataset *dataset, uint32_t key_kind, struct key key, uint64_t version,
                Record__Sample **record, struct error *err) {
    struct lookup lookup = {dataset_schema(dataset), key, version, record};
    *record = NULL;
    TRY(key_check(key_kind, key, err));
    if (key_kind == lookup.schema->key_kind)
        TRY(index_read(dataset->index, look_up, &lookup, err));
    return *record ? CODE_OK : reader_no_key(dataset->name, version, false, key_kind, key, err);
}

int reader_copy(const struct payload *payload, uint64_t offset, void *out, uint64_t *size,
                struct error *err) {
    const Record__Sample *record = payload->record;
    struct block_reader reader = {0};
    block_reader_open(&reader, payload->blocks, false);
    struct buffer requests = {0};
    const struct read_request *failed;
    uint64_t done = 0;
    bool listed = true;
    for (size_t i = 0; listed && i < sample_extent_count(record) && done < *size; i++) {
        struct read_request request = {sample_extents(record)[i], (uint8_t *)out + done, 0};
        uint32_t skipped = (uint32_t)min_u64(offset, request.extent.length);
        offset -= skipped;
        request.extent.offset += skipped;
        request.extent.length = (uint32_t)min_u64(request.extent.length - skipped, *size - done);
        done += request.extent.length;
        listed = !request.extent.length || buffer_append(&requests, &request, sizeof request);
    }
    int code = listed ? block_reader_run(&reader, requests.data,
                                         BUFFER_COUNT(requests, struct read_request), NULL, 0,
                                         &failed, err)
                      : FAIL_MEMORY(err);
    block_reader_close(&reader);
    buffer_free(&requests);
    *size = done;
    return code;
}

struct stored_field {
    const struct payload *payload;
    uint64_t start; /* In the sample's payload. */
    uint8_t *buffer;
};

static int find_stored(const void *context, uint64_t offset, uint64_t size, struct key *bytes,
                       struct error *err) {
    const struct stored_field *field = context;
    size = min_u64(size, DECODED_AT_ONCE);
    TRY(reader_copy(field->payload, field->start + offset, field->buffer, &size, err));
    *bytes = (struct key){field->buffer, size};
    return CODE_OK;
}

/* `out` need not be aligned, and the bytes may begin and end within a value. */
static int decode_bytes(const struct stored_field *stored, const struct field *field,
                        uint64_t offset, uint8_t *out, uint64_t size, struct error *err) {
    uint64_t width = dtype_size(field->dtype), first = offset / width;
    struct value_range range = {.encoding = field->encoding,
                                .first = first,
                                .count = divide_up(offset + size, width) - first,
                                .dtype = field->dtype,
                                .find = find_stored,
                                .context = stored};
    if (!(range.out = malloc(range.count * width)))
        return FAIL_MEMORY(err);
    int code = decode_range(&range, err);
    if (code == CODE_OK)
        memcpy(out, range.out + offset % width, size);
    free(range.out);
    return code;
}

int reader_decode(const struct payload *payload, uint64_t offset, void *out, uint64_t *size,
                  struct error *err) {
    const struct schema *schema = payload->schema;
    const Record__Sample *record = payload->record;
    if (schema->loss_count == 0)
        return reader_copy(payload, offset, out, size, err);
    struct stored_field stored = {payload, 0, malloc(DECODED_AT_ONCE)};
    int code = stored.buffer ? CODE_OK : FAIL_MEMORY(err);
    uint64_t done = 0;
    for (size_t i = 0; code == CODE_OK && i < schema->field_count; i++) {
        const struct field *field = &schema->fields[i];
        uint64_t bytes = 0;
        tensor_bytes(field->dtype, record->dims + field->first_dim, field->rank, &bytes);
        uint64_t skipped = min_u64(offset, bytes), taken = min_u64(bytes - skipped, *size - done);
        uint8_t *next = (uint8_t *)out + done;
        if (taken)
            code = field->encoding
                       ? decode_bytes(&stored, field, skipped, next, taken, err)
                       : reader_copy(payload, stored.start + skipped, next, &taken, err);
        stored.start += field_bytes(field, record->dims);
        offset -= skipped;
        done += taken;
    }
    free(stored.buffer);
    *size = done;
    return code;
}

static int hash_fields(struct block_reader *reader, const struct schema *schema,
                       const Record__Sample *record, struct hasher *hasher, struct error *err) {
    const struct extent *extent = sample_extents(record);
    for (size_t i = 0; i < schema->field_count; i++) {
        const struct field *field = &schema->fields[i];
        field_begin_hash(field, record->dims, hasher);
        for (uint64_t left = field_bytes(field, record->dims); left; left -= extent++->length) {
            const uint8_t *bytes;
            TRY(block_reader_get(reader, extent, &bytes, err));
            hasher_update(hasher, bytes, extent->length);
        }
    }
    if (!hash_equal(hasher_finish(hasher), hash_load(record->hash.data, record->hash.len)))
        return FAIL(err, CODE_DAMAGED,
                    "its bytes do not match the hash that they were written with");
    return CODE_OK;
}

int reader_verify(struct dataset *dataset, struct block_reader *reader, struct key key,
                  const Record__Sample *record, struct error *err) {
    const struct schema *schema = dataset_schema(dataset);
    struct hasher *hasher = hasher_new();
    if (!hasher)
        return FAIL_MEMORY(err);
    struct block_reader own = {0};
    block_reader_open(&own, dataset->blocks, false);
    hasher_begin_sample(hasher, schema->key_kind, key, record->meta.data, record->meta.len);
    int code = hash_fields(reader ? reader : &own, schema, record, hasher, err);
    block_reader_close(&own);
    hasher_free(hasher);
    return code;
}

int reader_blame(const char *name, const struct schema *schema, struct key key, int code,
                 struct error *err) {
    if (code == CODE_DAMAGED)
        error_prefix(err,
                     "sample %s of dataset %s is damaged (`latentctl verify` lists all that are; "
                     "write them again with `replace`, or drop them with `--repair`)",
                     key_phrase(schema->key_kind, key).text, quote(name).text);
    return code;
}
