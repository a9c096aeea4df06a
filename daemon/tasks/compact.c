/* Samples are copied a memory-load at a time, and each load is read in its order on disk. So even
 * small samples that were written in random order come in long reads. */
#include "daemon/tasks/compact.h"

#include "daemon/dataset/policy.h"
#include "daemon/dataset/reader.h"
#include "daemon/dataset/versions.h"
#include "daemon/write/builder.h"
#include "daemon/write/omissions.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct copy {
    struct dataset *old, *new;
    struct compaction *compaction;
    uint64_t newest, current_bytes;
    struct builder builder;
    struct block_reader reader;
    struct buffer requests;
    uint8_t *load;
    uint64_t used, room;
};

static int blame(struct copy *copy, const struct read_request *failed, bool current, int code,
                 struct error *err) {
    struct key key = builder_key(&copy->builder, failed->owner);
    if (current || code != CODE_DAMAGED)
        return reader_blame(copy->old->name, dataset_schema(copy->old), key, code, err);
    error_prefix(err,
                 "sample %s is damaged as version %" PRIu64
                 " wrote it; --drop-old-versions would leave that out",
                 key_phrase(dataset_schema(copy->old)->key_kind, key).text,
                 builder_version(&copy->builder, failed->owner));
    return code;
}

static int unload(struct copy *copy, bool current, struct error *err) {
    struct read_request *requests = copy->requests.data;
    size_t count = BUFFER_COUNT(copy->requests, struct read_request);
    const struct read_request *failed = NULL;
    if (count)
        qsort(requests, count, sizeof *requests, read_request_compare);
    int code = block_reader_run(&copy->reader, requests, count, NULL, 0, &failed, err);
    if (code != CODE_OK)
        return blame(copy, failed, current, code, err);
    for (uint64_t done = 0, size; done < copy->used; done += size) {
        size = min_u64(copy->used - done, CHUNK_BYTES);
        TRY(builder_feed(&copy->builder, copy->load + done, size, err));
        TRY(progress_add(copy->compaction->progress, size, err));
    }
    copy->requests.size = copy->used = 0;
    return CODE_OK;
}

static int copy_sample(struct copy *copy, const struct bookmark *bookmark,
                       const Record__Sample *record, bool current, struct error *err) {
    const struct extent *extents = sample_extents(record);
    uint64_t bytes = 0;
    for (size_t i = 0; i < sample_extent_count(record); i++)
        bytes += extents[i].length;
    if (copy->used + bytes > copy->room ||
        copy->builder.held_bytes + 2 * copy->requests.size > copy->room) {
        TRY(unload(copy, current, err));
        TRY(builder_flush(&copy->builder, err));
    }
    TRY(builder_add(&copy->builder, bookmark_key(bookmark, dataset_schema(copy->old), record),
                    bookmark_version(bookmark), record, err));
    for (size_t i = 0; i < sample_extent_count(record); i++) {
        TRY(extent_check(&extents[i], err));
        if (copy->used + extents[i].length > copy->room)
            TRY(unload(copy, current, err));
        struct read_request request = {extents[i], copy->load + copy->used,
                                       builder_count(&copy->builder) - 1};
        if (!buffer_append(&copy->requests, &request, sizeof request))
            return FAIL_MEMORY(err);
        copy->used += extents[i].length;
    }
    return progress_add(copy->compaction->progress, 0, err);
}

/* The current records are those of the draft and the newest version. The others are copied in a
 * pass of their own, so that they do not lie between them. */
static int copy_samples(struct copy *copy, bool current, struct error *err) {
    struct bookmark bookmark = {0}, newest_seen = {0};
    Record__Sample *record;
    int code;
    for (;;) {
        struct bookmark before = bookmark;
        code = samples_next(copy->old, &bookmark, &record, err);
        bool is_old = bookmark_same_key(&bookmark, &newest_seen);
        /* A damaged record that a repair has hidden need not be read, if it is to be dropped. */
        bool is_hidden = code == CODE_DAMAGED && is_old &&
                         bookmark_version(&bookmark) != bookmark_version(&before);
        if (is_hidden && copy->compaction->drop_old)
            continue;
        if (is_hidden)
            error_prefix(err,
                         "an old version is damaged; --drop-old-versions would leave that out");
        if (code != CODE_OK)
            break;
        bool is_committed = bookmark_version(&bookmark) <= copy->newest;
        bool hides_nothing = record->removed && is_committed && copy->compaction->drop_old;
        if (is_committed)
            newest_seen = bookmark;
        if (is_old != current && !hides_nothing)
            code = copy_sample(copy, &bookmark, record, current, err);
        record_free(record);
        TRY(code);
    }
    if (code != CODE_END)
        return code;
    TRY(unload(copy, current, err));
    return builder_flush(&copy->builder, err);
}

struct transfer {
    struct copy *copy;
    struct txn *to;
};

static int copy_version(const struct transfer *transfer, enum table_id table,
                        struct raw_entry entry, struct error *err) {
    struct copy *copy = transfer->copy;
    Record__Version *version;
    TRY(entry_decode(entry, &record__version__descriptor, &version, err));
    struct dropped dropped = {version->number, hash_load(version->digest.data, version->digest.len),
                              version->picked.len > 0};
    version->next_segment = copy->new->next_segment;
    int code = CODE_OK;
    if (!copy->compaction->drop_old || version->number >= copy->newest)
        code = txn_put(transfer->to, table, entry.key, &version->base, err);
    else if (!buffer_append(&copy->compaction->dropped, &dropped, sizeof dropped))
        code = FAIL_MEMORY(err);
    record_free(version);
    return code;
}

static int copy_record(const struct transfer *transfer, enum table_id table, struct raw_entry entry,
                       const ProtobufCMessageDescriptor *type, struct error *err) {
    ProtobufCMessage *record;
    TRY(entry_decode(entry, type, &record, err));
    int code = txn_put(transfer->to, table, entry.key, record, err);
    record_free(record);
    return code;
}

static int read_tables(struct txn *txn, void *context, struct error *err) {
    static const enum table_id tables[] = {TABLE_VERSIONS, TABLE_INFO, TABLE_WRITERS};
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        struct raw_entry entry;
        TRY(txn_seek(txn, tables[i], (struct key){0}, &entry, err));
        while (entry.key.bytes) {
            if (tables[i] == TABLE_WRITERS)
                TRY(copy_record(context, tables[i], entry, &record__writer__descriptor, err));
            else if (tables[i] == TABLE_INFO && omissions_own(entry.key))
                TRY(copy_record(context, tables[i], entry, &record__omission__descriptor, err));
            else if (tables[i] != TABLE_INFO || (key_compare(entry.key, DATASET_RECORD_KEY) != 0 &&
                                                 key_compare(entry.key, POLICY_KEY) != 0))
                TRY(copy_version(context, tables[i], entry, err));
            TRY(txn_next(txn, tables[i], &entry, err));
        }
    }
    return CODE_OK;
}

static int write_tables(struct txn *txn, void *context, struct error *err) {
    struct copy *copy = context;
    copy->compaction->dropped.size = 0;
    TRY(policy_copy(txn, copy->old, err));
    return index_read(copy->old->index, read_tables, &(struct transfer){copy, txn}, err);
}

static int copy_schema(struct dataset *to, const struct schema *from, struct error *err) {
    if (from->field_count == 0)
        return CODE_OK;
    struct schema *schema = schema_new(from->key_kind, from->field_count);
    if (!schema)
        return FAIL_MEMORY(err);
    int code = CODE_OK;
    for (size_t i = 0; code == CODE_OK && i < from->field_count; i++)
        code = schema_add_like(schema, &from->fields[i], err);
    if (code != CODE_OK || (code = dataset_set_schema(to, schema, err)) != CODE_OK)
        schema_free(schema);
    return code;
}

static int note_totals(const Record__Version *version, void *context, struct error *err) {
    (void)err;
    struct copy *copy = context;
    copy->newest = version->number - 1;
    copy->current_bytes = version_bytes(version);
    return CODE_END;
}

static int copy_all(struct copy *copy, struct error *err) {
    struct compaction *compaction = copy->compaction;
    TRY(versions_each(copy->old, note_totals, copy, err));
    compaction->progress->total = copy->current_bytes;
    TRY(files_check_room(copy->old->folder, copy->current_bytes, "a compact copy", err));
    TRY(store_begin(copy->old->store, &(struct dataset_spec){.copy_of = copy->old->record},
                    &copy->new, err));
    TRY(copy_schema(copy->new, dataset_schema(copy->old), err));
    copy->builder.dataset = copy->new;
    copy->room = compaction->memory / 2;
    if (!(copy->load = malloc(copy->room)))
        return FAIL_MEMORY(err);
    TRY(copy_samples(copy, true, err));
    if (!compaction->drop_old && copy->newest > 1)
        TRY(copy_samples(copy, false, err));
    return index_write(copy->new->index, write_tables, copy, err);
}

int compact_run(struct dataset *dataset, struct compaction *compaction, struct error *err) {
    if (dataset->mock)
        return FAIL(err, CODE_INVALID, "%s is a mock, which stores no samples",
                    quote(dataset->name).text);
    TRY(dataset_freeze(dataset, err));
    compaction->bytes_before = files_disk_bytes(dataset->folder, "");
    struct copy copy = {.old = dataset, .compaction = compaction};
    block_reader_open(&copy.reader, dataset->blocks, true);
    int code = copy_all(&copy, err);
    block_reader_close(&copy.reader);
    builder_destroy(&copy.builder);
    buffer_free(&copy.requests);
    free(copy.load);
    if (code == CODE_OK) {
        compaction->bytes_after = files_disk_bytes(copy.new->folder, "");
        code = store_replace(dataset, copy.new, err);
    } else {
        store_abandon(copy.new);
    }
    if (store_lists(dataset))
        dataset->frozen = false;
    return code;
}
