#include "daemon/log/seek_points.h"

#include "proto/frame.h"

#include <string.h>

#define STEM_BYTES (1 + HASH_BYTES)

/* The number is complemented, so that a seek finds the latest. */
static struct commit_log_name name_of(struct hash order, uint64_t window) {
    struct commit_log_name name = commit_log_name(LOG_SEEK_POINT);
    commit_log_name_add_key(&name, (struct key){order.bytes, HASH_BYTES});
    commit_log_name_add_number(&name, ~window);
    return name;
}

static int decode(struct raw_entry entry, struct seek_point *point, struct error *err) {
    Record__SeekPoint *record;
    TRY(entry_decode(entry, &record__seek_point__descriptor, &record, err));
    ProtobufCBinaryData name = record->entry;
    bool good = name.len && name.len <= sizeof point->place.entry.bytes &&
                entry.key.size == STEM_BYTES + sizeof(uint64_t);
    if (good) {
        struct key tail = {entry.key.bytes + HASH_BYTES, entry.key.size - HASH_BYTES};
        *point = (struct seek_point){
            ~commit_log_name_number(tail), {{name.len, {0}}, record->sample}, record->skip};
        memcpy(point->place.entry.bytes, name.data, name.len);
    }
    record_free(record);
    return good ? CODE_OK : FAIL(err, CODE_DAMAGED, "the commit log has an impossible seek point");
}

struct search {
    struct commit_log_name name;
    struct seek_point *point;
    bool *found;
};

static int find_in(struct txn *txn, void *context, struct error *err) {
    const struct search *search = context;
    struct raw_entry entry;
    TRY(txn_seek(txn, TABLE_LOG, commit_log_key(&search->name), &entry, err));
    *search->found =
        entry.key.size > STEM_BYTES && memcmp(entry.key.bytes, search->name.bytes, STEM_BYTES) == 0;
    return *search->found ? decode(entry, search->point, err) : CODE_OK;
}

int seek_points_find(struct dataset *dataset, struct hash order, uint64_t window,
                     struct seek_point *point, bool *found, struct error *err) {
    *found = false;
    return index_read(dataset->index, find_in,
                      &(struct search){name_of(order, window), point, found}, err);
}

struct keeping {
    struct commit_log_name name;
    Record__SeekPoint record;
};

static int keep_in(struct txn *txn, void *context, struct error *err) {
    const struct keeping *keeping = context;
    return txn_put(txn, TABLE_LOG, commit_log_key(&keeping->name), &keeping->record.base, err);
}

int seek_points_keep(struct dataset *dataset, struct hash order, const struct seek_point *point,
                     struct error *err) {
    struct seek_point known;
    bool found;
    TRY(seek_points_find(dataset, order, point->window, &known, &found, err));
    if (found && known.window == point->window)
        return CODE_OK;
    if (!dataset->retention.size_limit && !table_folder_has_room(&dataset->tables, 64 * KIB))
        return CODE_OK;
    struct keeping keeping = {name_of(order, point->window), RECORD__SEEK_POINT__INIT};
    keeping.record.entry = wire_bytes(point->place.entry.bytes, point->place.entry.size);
    keeping.record.sample = point->place.sample;
    keeping.record.skip = point->skip;
    return index_write(dataset->index, keep_in, &keeping, err);
}

int seek_points_drop(struct txn *txn, uint64_t first_sample, struct error *err) {
    struct commit_log_name name = commit_log_name(LOG_SEEK_POINT);
    struct raw_entry entry;
    TRY(txn_seek(txn, TABLE_LOG, commit_log_key(&name), &entry, err));
    while (commit_log_is(entry, LOG_SEEK_POINT)) {
        struct seek_point point;
        TRY(decode(entry, &point, err));
        if (point.place.sample >= first_sample) {
            TRY(txn_next(txn, TABLE_LOG, &entry, err));
            continue;
        }
        name.size = entry.key.size;
        memcpy(name.bytes, entry.key.bytes, name.size);
        TRY(txn_delete(txn, TABLE_LOG, commit_log_key(&name), err));
        TRY(txn_seek(txn, TABLE_LOG, commit_log_key(&name), &entry, err));
    }
    return CODE_OK;
}
