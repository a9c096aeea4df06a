#include "daemon/write/builder.h"

#include <stdlib.h>
#include <string.h>

/* That LMDB holds until the commit, beyond the record's own. */
#define INDEX_BYTES_PER_RECORD 128

/* One allocation holds the dims, the key, and then the packed record. */
struct entry {
    uint64_t *dims;
    uint64_t version;
    uint32_t key_size, record_size;
    uint32_t first_extent;
    bool removed;
};

size_t builder_count(const struct builder *builder) {
    return BUFFER_COUNT(builder->entries, struct entry);
}

static struct entry *entry_at(const struct builder *builder, size_t index) {
    return (struct entry *)builder->entries.data + index;
}

struct key builder_key(const struct builder *builder, size_t index) {
    const struct entry *entry = entry_at(builder, index);
    return (struct key){(uint8_t *)(entry->dims + dataset_schema(builder->dataset)->dim_count),
                        entry->key_size};
}

uint64_t builder_version(const struct builder *builder, size_t index) {
    return entry_at(builder, index)->version;
}

int builder_add(struct builder *builder, struct key key, uint64_t version,
                const Record__Sample *record, struct error *err) {
    if (!builder->chunker)
        TRY(chunker_new(builder->dataset, &builder->chunker, err));
    Record__Sample bare = *record;
    bare.n_extents = 0;
    size_t dims_size = dataset_schema(builder->dataset)->dim_count * sizeof(uint64_t);
    size_t record_size = record__sample__get_packed_size(&bare);
    uint8_t *bytes = buffer_reserve(&builder->entries, sizeof(struct entry))
                         ? malloc(dims_size + key.size + record_size + 1)
                         : NULL;
    if (!bytes)
        return FAIL_MEMORY(err);
    if (!record->removed && dims_size)
        memcpy(bytes, record->dims, dims_size);
    memcpy(bytes + dims_size, key.bytes, key.size);
    record__sample__pack(&bare, bytes + dims_size + key.size);
    *entry_at(builder, builder_count(builder)) = (struct entry){
        (uint64_t *)bytes, version, (uint32_t)key.size, (uint32_t)record_size, 0, record->removed};
    builder->entries.size += sizeof(struct entry);
    builder->held_bytes +=
        dims_size + 2 * (key.size + record_size + sizeof(struct entry)) + INDEX_BYTES_PER_RECORD;
    return CODE_OK;
}

/* Moves to the next field that needs bytes, if there is one. */
static void advance(struct builder *builder) {
    const struct schema *schema = dataset_schema(builder->dataset);
    while (builder->field_left == 0 && builder->whole < builder_count(builder)) {
        struct entry *entry = entry_at(builder, builder->whole);
        if (!builder->in_field)
            entry->first_extent = (uint32_t)chunker_extent_count(builder->chunker);
        builder->field = builder->in_field ? builder->field + 1 : 0;
        builder->in_field = !entry->removed && builder->field < schema->field_count;
        if (!builder->in_field) {
            builder->whole++;
            continue;
        }
        const struct field *field = &schema->fields[builder->field];
        builder->field_left = field_bytes(field, entry->dims);
        chunker_begin_field(builder->chunker, builder->field, builder->field_left,
                            builder->field_left / max_u64(field_rows(field, entry->dims), 1));
    }
}

int builder_feed(struct builder *builder, const uint8_t *bytes, size_t size, struct error *err) {
    for (size_t done = 0, taken; done < size; done += taken) {
        advance(builder);
        taken = min_u64(size - done, builder->field_left);
        assert(taken > 0);
        TRY(chunker_write(builder->chunker, bytes + done, taken, err));
        builder->field_left -= taken;
    }
    return CODE_OK;
}

struct flush {
    const struct builder *builder;
    struct written written;
};

static int put_entries(struct txn *txn, void *context, struct error *err) {
    const struct flush *flush = context;
    const struct builder *builder = flush->builder;
    for (size_t i = 0; i < builder_count(builder); i++) {
        const struct entry *entry = entry_at(builder, i);
        struct key key = builder_key(builder, i);
        Record__Sample *bare =
            record__sample__unpack(NULL, entry->record_size, key.bytes + key.size);
        if (!bare)
            return FAIL_MEMORY(err);
        Record__Sample record = *bare;
        size_t end = i + 1 < builder_count(builder)
                         ? entry[1].first_extent
                         : BUFFER_COUNT(flush->written.extents, struct extent);
        record.n_extents = (end - entry->first_extent) * EXTENT_WORDS;
        if (record.n_extents)
            record.extents =
                (uint32_t *)flush->written.extents.data + entry->first_extent * EXTENT_WORDS;
        int code =
            samples_put(txn, dataset_schema(builder->dataset), key, entry->version, &record, err);
        record_free(bare);
        TRY(code);
    }
    return CODE_OK;
}

static void clear(struct builder *builder) {
    for (size_t i = 0; i < builder_count(builder); i++)
        free(entry_at(builder, i)->dims);
    builder->entries.size = builder->whole = builder->held_bytes = 0;
}

int builder_flush(struct builder *builder, struct error *err) {
    if (builder_count(builder) == 0)
        return CODE_OK;
    advance(builder);
    assert(builder->whole == builder_count(builder));
    struct flush flush = {.builder = builder};
    int code = chunker_finish(builder->chunker, &flush.written, err);
    if (code == CODE_OK)
        code = written_sync(&flush.written, builder->dataset, err);
    if (code == CODE_OK)
        code = index_write(builder->dataset->index, put_entries, &flush, err);
    written_free(&flush.written);
    clear(builder);
    return code;
}

void builder_destroy(struct builder *builder) {
    clear(builder);
    buffer_free(&builder->entries);
    chunker_free(builder->chunker, false);
    builder->chunker = NULL;
}
