/* Samples are copied a memory-load at a time, and each load is read in its order on disk. Small
 * samples in random order would give each load a few pages of every chunk, so if they fill several
 * loads, their payload is sorted through a temporary file instead. */
#include "daemon/tasks/compact.h"

#include "daemon/dataset/policy.h"
#include "daemon/dataset/reader.h"
#include "daemon/dataset/versions.h"
#include "daemon/tasks/fragmentation.h"
#include "daemon/tasks/payload_sorter.h"
#include "daemon/tasks/spill.h"
#include "daemon/write/builder.h"
#include "daemon/write/omissions.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define LOADS_WORTH_SORTING 4

struct copy {
    struct dataset *old, *new;
    struct compaction *compaction;
    uint64_t newest, current_bytes;
    struct sample_batch batch;
    struct builder builder;
    struct block_reader reader;
    struct buffer requests;
    uint8_t *load;
    uint64_t used, room;

    struct payload_sorter *sorter;
    struct spill *records; /* The index is in no order on disk either, so it is read once. */
    struct buffer packed;
    uint64_t failed; /* Where in the payload that is left the sorter could not read. */
};

/* A record that is to be copied. The current ones are those of the draft and the newest version. */
struct kept {
    struct key key;
    uint64_t version;
    const Record__Sample *record;
    bool current;
};

typedef int kept_visitor(struct copy *copy, const struct kept *kept, struct error *err);

static int blame(struct copy *copy, const struct kept *kept, int code, struct error *err) {
    if (kept->current || code != CODE_DAMAGED)
        return reader_blame(copy->old->name, dataset_schema(copy->old), kept->key, code, err);
    error_prefix(err,
                 "sample %s is damaged as version %" PRIu64
                 " wrote it; --drop-old-versions would leave that out",
                 key_phrase(dataset_schema(copy->old)->key_kind, kept->key).text, kept->version);
    return code;
}

static uint64_t payload_bytes(const Record__Sample *record) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < sample_extent_count(record); i++)
        bytes += sample_extents(record)[i].length;
    return bytes;
}

static int unload(struct copy *copy, bool current, struct error *err) {
    struct read_request *requests = copy->requests.data;
    size_t count = BUFFER_COUNT(copy->requests, struct read_request);
    const struct read_request *failed = NULL;
    if (count)
        qsort(requests, count, sizeof *requests, read_request_compare);
    int code = block_reader_run(&copy->reader, requests, count, NULL, 0, &failed, err);
    if (code != CODE_OK)
        return blame(copy,
                     &(struct kept){builder_key(&copy->builder, failed->owner),
                                    builder_version(&copy->builder, failed->owner), NULL, current},
                     code, err);
    for (uint64_t done = 0, size; done < copy->used; done += size) {
        size = min_u64(copy->used - done, CHUNK_BYTES);
        TRY(builder_feed(&copy->builder, copy->load + done, size, err));
        TRY(progress_add(copy->compaction->progress, size, err));
    }
    copy->requests.size = copy->used = 0;
    return CODE_OK;
}

static int copy_sample(struct copy *copy, const struct kept *kept, struct error *err) {
    const Record__Sample *record = kept->record;
    const struct extent *extents = sample_extents(record);
    bool current = kept->current;
    if (copy->used + payload_bytes(record) > copy->room ||
        copy->builder.held_bytes + 2 * copy->requests.size > copy->room) {
        TRY(unload(copy, current, err));
        TRY(builder_flush(&copy->builder, err));
    }
    TRY(builder_add(&copy->builder, kept->key, kept->version, record, err));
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

static int each_kept(struct copy *copy, bool current, kept_visitor *visit, struct error *err) {
    struct bookmark bookmark = {0}, newest_seen = {0};
    Record__Sample *record;
    int code;
    for (;;) {
        struct bookmark before = bookmark;
        code = samples_next_of_batch(copy->old, &copy->batch, &bookmark, &record, err);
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
            code = visit(copy,
                         &(struct kept){bookmark_key(&bookmark, dataset_schema(copy->old), record),
                                        bookmark_version(&bookmark), record, current},
                         err);
        record_free(record);
        TRY(code);
    }
    return code == CODE_END ? CODE_OK : code;
}

static int copy_in_loads(struct copy *copy, bool current, struct error *err) {
    if (!copy->load && !(copy->load = malloc(copy->room)))
        return FAIL_MEMORY(err);
    TRY(each_kept(copy, current, copy_sample, err));
    TRY(unload(copy, current, err));
    return builder_flush(&copy->builder, err);
}

/* In the spill, the key and the packed record follow it. */
struct spilled {
    uint64_t version;
    uint32_t key_size, record_size;
};

static int list_sample(struct copy *copy, const struct kept *kept, struct error *err) {
    struct spilled head = {kept->version, (uint32_t)kept->key.size,
                           (uint32_t)record__sample__get_packed_size(kept->record)};
    if (!buffer_reserve(&copy->packed, head.record_size + 1))
        return FAIL_MEMORY(err);
    record__sample__pack(kept->record, copy->packed.data);
    TRY(spill_write(copy->records, 0, &head, sizeof head, err));
    TRY(spill_write(copy->records, 0, kept->key.bytes, head.key_size, err));
    TRY(spill_write(copy->records, 0, copy->packed.data, head.record_size, err));
    for (size_t i = 0; i < sample_extent_count(kept->record); i++)
        TRY(payload_sorter_add(copy->sorter, sample_extents(kept->record)[i], err));
    return progress_add(copy->compaction->progress, 0, err);
}

static int each_listed(struct copy *copy, kept_visitor *visit, struct error *err) {
    for (uint64_t left = spill_open(copy->records, 0); left;) {
        struct spilled head;
        TRY(spill_read(copy->records, &head, sizeof head, err));
        size_t size = (size_t)head.key_size + head.record_size;
        if (!buffer_reserve(&copy->packed, size + 1))
            return FAIL_MEMORY(err);
        uint8_t *bytes = copy->packed.data;
        TRY(spill_read(copy->records, bytes, size, err));
        Record__Sample *record =
            record__sample__unpack(NULL, head.record_size, bytes + head.key_size);
        int code =
            record ? visit(copy, &(struct kept){{bytes, head.key_size}, head.version, record, true},
                           err)
                   : FAIL_MEMORY(err);
        record_free(record);
        TRY(code);
        left -= sizeof head + size;
    }
    return CODE_OK;
}

static int blame_if_failed(struct copy *copy, const struct kept *kept, struct error *err) {
    if (copy->failed < payload_bytes(kept->record))
        return blame(copy, kept, CODE_DAMAGED, err);
    copy->failed -= payload_bytes(kept->record);
    return CODE_OK;
}

static int take_sorted(struct copy *copy, const struct kept *kept, struct error *err) {
    if (copy->builder.held_bytes > copy->room / 2)
        TRY(builder_flush(&copy->builder, err));
    TRY(builder_add(&copy->builder, kept->key, kept->version, kept->record, err));
    uint64_t total = payload_bytes(kept->record);
    for (uint64_t done = 0, size; done < total; done += size) {
        const uint8_t *bytes;
        size = total - done;
        TRY(payload_sorter_next(copy->sorter, &bytes, &size, err));
        TRY(builder_feed(&copy->builder, bytes, size, err));
    }
    return progress_add(copy->compaction->progress, total / 2, err);
}

static int copy_sorted(struct copy *copy, const struct payload_sorting *sorting,
                       struct error *err) {
    TRY(payload_sorter_new(sorting, &copy->sorter, err));
    TRY(spill_new(sorting->folder, 1, min_u64(copy->room / MIB, 16) * 128 * KIB, &copy->records,
                  err));
    TRY(each_kept(copy, true, list_sample, err));
    TRY(spill_end_writing(copy->records, err));
    copy->failed = UINT64_MAX;
    int code = payload_sorter_deal(copy->sorter, &copy->failed, err);
    if (code == CODE_DAMAGED && copy->failed != UINT64_MAX)
        TRY(each_listed(copy, blame_if_failed, err));
    TRY(code);
    TRY(each_listed(copy, take_sorted, err));
    return builder_flush(&copy->builder, err);
}

static int copy_current(struct copy *copy, struct error *err) {
    struct fragmentation layout = {0};
    struct payload_sorting sorting = {&copy->reader,       copy->old->next_segment,
                                      copy->current_bytes, copy->room / 4 * 5,
                                      copy->new->folder,   copy->compaction->progress};
    if (copy->current_bytes > LOADS_WORTH_SORTING * copy->room && payload_sorter_fits(&sorting))
        TRY(fragmentation_estimate(copy->old, &layout, err));
    int code = layout.scattered ? copy_sorted(copy, &sorting, err) : copy_in_loads(copy, true, err);
    payload_sorter_free(copy->sorter);
    spill_free(copy->records);
    buffer_free(&copy->packed);
    return code;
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
    TRY(copy_current(copy, err));
    /* Old records get a pass of their own, so that they do not lie between the current ones. */
    if (!compaction->drop_old && copy->newest > 1)
        TRY(copy_in_loads(copy, false, err));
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
    sample_batch_clear(&copy.batch);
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
