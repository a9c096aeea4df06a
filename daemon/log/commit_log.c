#include "daemon/log/commit_log.h"

#include "daemon/base/task.h"
#include "daemon/dataset/versions.h"
#include "proto/frame.h"

#include <endian.h>
#include <string.h>

#define KEY_START 200
#define LISTED_AT_ONCE (4 * MIB)

struct commit_log_name commit_log_name(enum commit_log_kind kind) {
    return (struct commit_log_name){1, {(uint8_t)kind}};
}

static void add_bytes(struct commit_log_name *name, const void *bytes, size_t size) {
    assert(size <= sizeof name->bytes - name->size);
    if (size)
        memcpy(name->bytes + name->size, bytes, size);
    name->size += size;
}

void commit_log_name_add_number(struct commit_log_name *name, uint64_t number) {
    number = htobe64(number);
    add_bytes(name, &number, sizeof number);
}

struct commit_log_name commit_log_numbered(enum commit_log_kind kind, uint64_t number) {
    struct commit_log_name name = commit_log_name(kind);
    commit_log_name_add_number(&name, number);
    return name;
}

void commit_log_name_add_key(struct commit_log_name *name, struct key key) {
    add_bytes(name, key.bytes, min_u64(key.size, KEY_START));
    if (key.size > KEY_START)
        add_bytes(name, hash_bytes(key.bytes, key.size).bytes, HASH_BYTES);
}

uint64_t commit_log_name_number(struct key name) {
    uint64_t number = 0;
    if (name.size > sizeof number)
        memcpy(&number, name.bytes + 1, sizeof number);
    return be64toh(number);
}

int commit_log_get_head(struct txn *txn, struct commit_log_head *head, struct error *err) {
    struct commit_log_name name = commit_log_name(LOG_HEAD);
    Record__LogHead *record;
    *head = (struct commit_log_head){0};
    TRY(txn_get(txn, TABLE_LOG, commit_log_key(&name), &record__log_head__descriptor, &record,
                err));
    if (record)
        *head = (struct commit_log_head){true,
                                         record->complete,
                                         hash_load(record->identity.data, record->identity.len),
                                         record->row_bytes,
                                         record->size_limit,
                                         record->dropped_version,
                                         record->dropped_samples};
    record_free(record);
    return CODE_OK;
}

/* Dropping old versions can change what was added when, so the oldest one is part of it. */
static int make_identity(struct txn *txn, const struct dataset *dataset, struct hash *identity,
                         struct error *err) {
    struct {
        uint8_t id[DATASET_ID_BYTES];
        uint64_t oldest;
    } parts;
    memcpy(parts.id, dataset->id, sizeof parts.id);
    TRY(versions_oldest(txn, &parts.oldest, err));
    *identity = hash_bytes(&parts, sizeof parts);
    return CODE_OK;
}

int commit_log_put_head(struct txn *txn, const struct dataset *dataset,
                        struct commit_log_head *head, struct error *err) {
    if (!head->exists)
        TRY(make_identity(txn, dataset, &head->identity, err));
    head->exists = true;
    struct commit_log_name name = commit_log_name(LOG_HEAD);
    Record__LogHead record = RECORD__LOG_HEAD__INIT;
    record.complete = head->complete;
    record.identity = wire_bytes(&head->identity, HASH_BYTES);
    record.row_bytes = head->row_bytes;
    record.size_limit = head->size_limit;
    record.dropped_version = head->dropped_version;
    record.dropped_samples = head->dropped_samples;
    return txn_put(txn, TABLE_LOG, commit_log_key(&name), &record.base, err);
}

static int read_head(struct txn *txn, void *head, struct error *err) {
    return commit_log_get_head(txn, head, err);
}

int commit_log_read_head(struct dataset *dataset, struct commit_log_head *head, struct error *err) {
    return index_read(dataset->index, read_head, head, err);
}

static int put_entry(struct txn *txn, struct key key, uint64_t version, struct error *err) {
    struct commit_log_name name = commit_log_numbered(LOG_ENTRY, version);
    commit_log_name_add_key(&name, key);
    Record__Listed record = RECORD__LISTED__INIT;
    record.key = wire_bytes(key.bytes, key.size);
    return txn_put(txn, TABLE_LOG, commit_log_key(&name), &record.base, err);
}

int commit_log_list(struct txn *txn, const struct commit_log_head *head, struct key key,
                    uint64_t version, const Record__Sample *record, struct error *err) {

    if (!head->exists || record->removed)
        return CODE_OK;
    const struct extent *extents = sample_extents(record);
    for (size_t i = 0; head->size_limit && i < sample_extent_count(record); i++) {
        if (i && extents[i].segment == extents[i - 1].segment)
            continue;
        struct commit_log_name name = commit_log_numbered(LOG_SEGMENT, extents[i].segment);
        Record__SegmentUse use = RECORD__SEGMENT_USE__INIT;
        use.last_version = version;
        TRY(txn_put(txn, TABLE_LOG, commit_log_key(&name), &use.base, err));
    }
    return put_entry(txn, key, version, err);
}

int commit_log_finish(struct txn *txn, struct error *err) {
    Record__Version *draft;
    TRY(versions_get_draft(txn, &draft, err));
    draft->finished = draft->finished ? draft->finished : draft->number - 1;
    int code = versions_put_draft(txn, draft, err);
    record_free(draft);
    return code;
}

/* The last version that followers get for now, and whether that is final. */
struct horizon {
    uint64_t version;
    bool finished;
};

static int find_horizon(struct txn *txn, void *context, struct error *err) {
    Record__Version *draft;
    TRY(versions_get_draft(txn, &draft, err));
    *(struct horizon *)context =
        (struct horizon){draft->finished ? draft->finished : draft->number - 1, draft->finished};
    record_free(draft);
    return CODE_OK;
}

int commit_log_is_finished(struct dataset *dataset, bool *finished, struct error *err) {
    struct horizon horizon;
    TRY(index_read(dataset->index, find_horizon, &horizon, err));
    *finished = horizon.finished;
    return CODE_OK;
}

/* ---- Starting -------------------------------------------------------------------------------- */

struct start {
    struct dataset *dataset;
    struct buffer listed; /* For each sample its version, its key's size, and its key. */
    bool complete;
};

static int list_some(struct txn *txn, void *context, struct error *err) {
    const struct start *start = context;
    const uint8_t *bytes = start->listed.data;
    for (uint64_t at = 0, numbers[2]; at < start->listed.size; at += sizeof numbers + numbers[1]) {
        memcpy(numbers, bytes + at, sizeof numbers);
        TRY(put_entry(txn, (struct key){bytes + at + sizeof numbers, numbers[1]}, numbers[0], err));
    }
    struct commit_log_head head;
    TRY(commit_log_get_head(txn, &head, err));
    head.complete |= start->complete;
    return commit_log_put_head(txn, start->dataset, &head, err);
}

/* The head comes first, so that flushes list their own samples from then on. */
static int list_all(struct start *start, struct error *err) {
    struct dataset *dataset = start->dataset;
    struct bookmark bookmark = {0};
    Record__Sample *record;
    int code;
    TRY(index_write(dataset->index, list_some, start, err));
    while ((code = samples_next(dataset, &bookmark, &record, err)) == CODE_OK) {
        struct key key = bookmark_key(&bookmark, dataset_schema(dataset), record);
        const uint64_t numbers[] = {bookmark_version(&bookmark), key.size};
        bool kept = record->removed || (buffer_append(&start->listed, numbers, sizeof numbers) &&
                                        buffer_append(&start->listed, key.bytes, key.size));
        record_free(record);
        if (!kept)
            return FAIL_MEMORY(err);
        if (start->listed.size < LISTED_AT_ONCE)
            continue;
        TRY(task_advance(0, 0, err));
        if (!table_folder_has_room(&dataset->tables, 8 * start->listed.size))
            return FAIL(err, CODE_QUOTA,
                        "the first loader with follow=True adds a list of the samples to dataset "
                        "%s, and its disk quota has no room for that; have it raised",
                        quote(dataset->name).text);
        TRY(index_write(dataset->index, list_some, start, err));
        start->listed.size = 0;
    }
    start->complete = true;
    return code == CODE_END ? index_write(dataset->index, list_some, start, err) : code;
}

int commit_log_start(struct dataset *dataset, struct error *err) {
    struct start start = {.dataset = dataset};
    struct commit_log_head head;
    struct task task = {
        .owner = &dataset->retention, .what = "starting the commit log", .dataset = dataset->name};
    TRY(task_begin(&task, err));
    int code = commit_log_read_head(dataset, &head, err);
    if (code == CODE_OK && !head.complete)
        code = list_all(&start, err);
    task_end(&task);
    buffer_free(&start.listed);
    return code;
}

/* ---- Walking --------------------------------------------------------------------------------- */

struct commit_log_place commit_log_first_place(const struct commit_log_head *head) {
    return (struct commit_log_place){commit_log_numbered(LOG_ENTRY, head->dropped_version + 1),
                                     head->dropped_samples};
}

int commit_log_fail_dropped(const struct dataset *dataset, struct error *err) {
    return FAIL(err, CODE_NOT_FOUND,
                "dataset %s has dropped the samples of this step to keep to its size limit, since "
                "no cursor held them. A new loader starts at the oldest that are kept; `keep` and "
                "`expiry` make a cursor hold more, and for longer",
                quote(dataset->name).text);
}

struct walk {
    struct dataset *dataset;
    struct commit_log_place *place;
    sample_visitor *visit;
    void *context;
    bool *ended;
};

/* A change adds a sample only if the version before had none with its key. */
static int visit_entry(struct txn *txn, const struct walk *walk, struct key key, uint64_t version,
                       struct error *err) {
    const struct schema *schema = dataset_schema(walk->dataset);
    Record__Sample *record = NULL, *before;
    TRY(samples_get(txn, schema, key, version - 1, &before, err));
    int code = before ? CODE_OK : samples_get(txn, schema, key, version, &record, err);
    if (record && (code = walk->visit(key, record, walk->context, err)) == CODE_OK)
        walk->place->sample++;
    record_free(before);
    record_free(record);
    return code;
}

static int walk_in(struct txn *txn, void *context, struct error *err) {
    const struct walk *walk = context;
    struct commit_log_name *at = &walk->place->entry;
    struct commit_log_head head;
    struct horizon horizon;
    struct raw_entry entry;
    TRY(commit_log_get_head(txn, &head, err));
    TRY(find_horizon(txn, &horizon, err));
    if (walk->place->sample < head.dropped_samples)
        return commit_log_fail_dropped(walk->dataset, err);
    TRY(txn_seek(txn, TABLE_LOG, commit_log_key(at), &entry, err));
    while (commit_log_is(entry, LOG_ENTRY) &&
           commit_log_name_number(entry.key) <= horizon.version) {
        Record__Listed *listed;
        if (entry.key.size > sizeof at->bytes)
            return FAIL(err, CODE_DAMAGED, "the commit log has an impossible entry");
        TRY(entry_decode(entry, &record__listed__descriptor, &listed, err));
        at->size = 0;
        add_bytes(at, entry.key.bytes, entry.key.size);
        int code = visit_entry(txn, walk, (struct key){listed->key.data, listed->key.len},
                               commit_log_name_number(entry.key), err);
        record_free(listed);
        if (code != CODE_OK)
            return code == CODE_END ? CODE_OK : code;
        TRY(txn_next(txn, TABLE_LOG, &entry, err));
    }
    *at = commit_log_numbered(LOG_ENTRY, horizon.version + 1);
    *walk->ended = horizon.finished;
    return CODE_OK;
}

int commit_log_walk(struct dataset *dataset, struct commit_log_place *place, sample_visitor *visit,
                    void *context, bool *ended, struct error *err) {
    *ended = false;
    return index_read(dataset->index, walk_in,
                      &(struct walk){dataset, place, visit, context, ended}, err);
}
