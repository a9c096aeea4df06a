#include "daemon/remote/parts.h"

#include "daemon/dataset/samples.h"
#include "daemon/dataset/versions.h"
#include "daemon/log/commit_log.h"
#include "daemon/log/cursors.h"
#include "daemon/remote/remote.h"
#include "daemon/write/draft.h"

#include <inttypes.h>
#include <stdlib.h>

#define MOST_BLOCKS ((uint64_t)1 << 20) /* In an object. */

struct adding {
    struct dataset *dataset;
    Wire__Part *const *parts;
    size_t count;
    uint64_t known;
    struct buffer changes, extents;
};

static int check_put(struct dataset *dataset, const Wire__Put *put, Wire__Put__Mode mode,
                     struct error *err) {
    struct schema *offered = NULL;
    if (put->mode != mode || put->automatic_keys || put->shared)
        return FAIL(err, CODE_PROTOCOL, "a part replaces and removes keys, and nothing else");
    const struct schema *schema = dataset_schema(dataset);
    int code = put_check(put, schema, &offered, err);
    if (code == CODE_OK)
        code = mode == WIRE__PUT__MODE__REMOVE ? schema_check_key_kind(schema, put->key_kind, err)
               : schema->field_count           ? schema_match(schema, offered, err)
                                               : dataset_set_schema(dataset, offered, err);
    if (offered != dataset->schema)
        schema_free(offered);
    return code;
}

static int check_part(struct dataset *dataset, const Wire__Part *part, struct error *err) {
    if (part->number >= MAX_SEGMENTS)
        return FAIL(err, CODE_INVALID, "a location has at most %u parts", MAX_SEGMENTS);
    if (part->added) {
        TRY(check_put(dataset, part->added, WIRE__PUT__MODE__REPLACE, err));
        if (part->objects.len != part->added->n_fields * HASH_BYTES || !part->extents ||
            part->n_block_bytes != part->added->n_fields)
            return FAIL(err, CODE_INVALID, "it does not have an object for each field");
    }
    if (part->removed && dataset_schema(dataset)->field_count)
        TRY(check_put(dataset, part->removed, WIRE__PUT__MODE__REMOVE, err));
    return CODE_OK;
}

static int measure_objects(const struct schema *schema, const Wire__Part *part, uint64_t *sizes,
                           struct error *err) {
    uint64_t total = 0;
    for (size_t field = 0; field < schema->field_count; field++) {
        sizes[field] = 0;
        for (size_t i = 0; i < part->added->n_entries; i++)
            sizes[field] += field_bytes(&schema->fields[field], part->added->entries[i]->dims);
        if (sizes[field] > PART_MOST_BYTES || (total += sizes[field]) > PART_MOST_BYTES)
            return FAIL(err, CODE_INVALID, "its samples take more than %s",
                        phrase_size(PART_MOST_BYTES).text);
        if (part->block_bytes[field] && sizes[field] / part->block_bytes[field] > MOST_BLOCKS)
            return FAIL(err, CODE_INVALID, "field %s is dealt into more than %" PRIu64 " blocks",
                        quote(schema->fields[field].name).text, MOST_BLOCKS);
    }
    return CODE_OK;
}

/* `addresses` says where each field of the next sample is; it is NULL for removals. */
static int list_changes(struct adding *adding, const Wire__Put *put, uint32_t number,
                        uint64_t *addresses, struct error *err) {
    const struct schema *schema = dataset_schema(adding->dataset);
    bool listed = true;
    for (size_t i = 0; listed && i < put->n_entries; i++) {
        struct change change = {.entry = put->entries[i],
                                .mode = put->mode,
                                .needed = true,
                                .first_extent = BUFFER_COUNT(adding->extents, struct extent)};
        for (size_t field = 0; addresses && field < schema->field_count; field++) {
            uint64_t end =
                addresses[field] + field_bytes(&schema->fields[field], change.entry->dims);
            for (; listed && addresses[field] < end; change.extent_count++) {
                struct extent extent = part_extent(number, addresses[field],
                                                   min_u64(end - addresses[field], LONGEST_EXTENT));
                addresses[field] += extent.length;
                listed = buffer_append(&adding->extents, &extent, sizeof extent);
            }
        }
        listed = listed && buffer_append(&adding->changes, &change, sizeof change);
    }
    return listed ? CODE_OK : FAIL_MEMORY(err);
}

static int list_added(struct txn *txn, struct adding *adding, const Wire__Part *part,
                      struct error *err) {
    const struct schema *schema = dataset_schema(adding->dataset);
    uint64_t sizes[MAX_FIELDS], addresses[MAX_FIELDS] = {0};
    TRY(measure_objects(schema, part, sizes, err));
    for (size_t i = 1; i < schema->field_count; i++)
        addresses[i] = part_next_address(addresses[i - 1], sizes[i - 1]);
    Record__Part record = RECORD__PART__INIT;
    record.objects = part->objects;
    record.extents = part->extents;
    record.n_sizes = record.n_block_bytes = schema->field_count;
    record.sizes = sizes;
    record.block_bytes = part->block_bytes;
    TRY(remote_put_part(txn, (uint32_t)part->number, &record, err));
    return list_changes(adding, part->added, (uint32_t)part->number, addresses, err);
}

/* The draft's next segment counts the parts. A version counts even if it changes nothing, so that
 * its number is the location's. */
static int add_part(struct txn *txn, struct adding *adding, const Wire__Part *part,
                    struct error *err) {
    adding->changes.size = adding->extents.size = 0;
    if (part->removed && dataset_schema(adding->dataset)->field_count)
        TRY(list_changes(adding, part->removed, 0, NULL, err));
    if (part->added)
        TRY(list_added(txn, adding, part, err));
    TRY(draft_apply(txn, adding->dataset, adding->changes.data,
                    BUFFER_COUNT(adding->changes, struct change), adding->extents.data, err));
    Record__Version *draft;
    uint64_t version;
    TRY(versions_get_draft(txn, &draft, err));
    draft->next_segment = (uint32_t)++adding->known;
    draft->changes = max_u64(draft->changes, 1);
    int code = versions_put_draft(txn, draft, err);
    record_free(draft);
    TRY(code);
    if (part->ends_version)
        TRY(versions_commit(txn, &version, err));
    return part->ends_version && part->finishes ? commit_log_finish(txn, err) : CODE_OK;
}

static int count_parts(struct txn *txn, void *known, struct error *err) {
    Record__Version *draft;
    TRY(versions_get_draft(txn, &draft, err));
    *(uint64_t *)known = draft->next_segment;
    record_free(draft);
    return CODE_OK;
}

static int add_all(struct txn *txn, void *context, struct error *err) {
    struct adding *adding = context;
    TRY(count_parts(txn, &adding->known, err));
    for (size_t i = 0; i < adding->count; i++) {
        const Wire__Part *part = adding->parts[i];
        if (part->number > adding->known)
            return FAIL(err, CODE_INVALID, "part %" PRIu64 " comes before part %" PRIu64,
                        part->number, adding->known);
        if (part->number == adding->known)
            TRY(add_part(txn, adding, part, err));
    }
    return CODE_OK;
}

int parts_add(struct dataset *dataset, Wire__Part *const *parts, size_t count, uint64_t *known,
              struct error *err) {
    TRY(index_read(dataset->index, count_parts, known, err));
    if (count == 0 || parts[count - 1]->number < *known)
        return CODE_OK;
    struct adding adding = {.dataset = dataset, .parts = parts, .count = count};
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += 4 * wire__part__get_packed_size(parts[i]);
    TRY(files_check_room(dataset->folder, bytes, "the list of the location's samples", err));
    int code = CODE_OK;
    pthread_mutex_lock(&dataset->write_lock);
    for (size_t i = 0; code == CODE_OK && i < count; i++)
        if ((code = check_part(dataset, parts[i], err)) != CODE_OK)
            error_prefix(err, "part %" PRIu64 " of the location cannot be used", parts[i]->number);
    if (code == CODE_OK)
        code = index_write(dataset->index, add_all, &adding, err);
    pthread_mutex_unlock(&dataset->write_lock);
    buffer_free(&adding.changes);
    buffer_free(&adding.extents);
    TRY(code);
    *known = adding.known;
    cursors_notify(dataset);
    return CODE_OK;
}
