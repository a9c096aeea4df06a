#include "daemon/log/seek_points.h"

#include "proto/frame.h"

#include <string.h>

#define STEM_BYTES (1 + HASH_BYTES)

/* The number is complemented, so that a seek finds the latest. */
static struct ledger_name name_of(struct hash order, uint64_t window) {
    struct ledger_name name = ledger_name(LEDGER_MARK);
    ledger_name_add_key(&name, (struct key){order.bytes, HASH_BYTES});
    ledger_name_add_number(&name, ~window);
    return name;
}

static int decode(struct raw_entry entry, struct mark *mark, struct error *err) {
    Record__Mark *record;
    TRY(entry_decode(entry, &record__mark__descriptor, &record, err));
    ProtobufCBinaryData name = record->entry;
    bool good = name.len && name.len <= sizeof mark->place.entry.bytes &&
                entry.key.size == STEM_BYTES + sizeof(uint64_t);
    if (good) {
        struct key tail = {entry.key.bytes + HASH_BYTES, entry.key.size - HASH_BYTES};
        *mark = (struct mark){
            ~ledger_name_number(tail), {{name.len, {0}}, record->sample}, record->skip};
        memcpy(mark->place.entry.bytes, name.data, name.len);
    }
    record_free(record);
    return good ? CODE_OK : FAIL(err, CODE_DAMAGED, "the commit log has an impossible mark");
}

struct search {
    struct ledger_name name;
    struct mark *mark;
    bool *found;
};

static int find_in(struct txn *txn, void *context, struct error *err) {
    const struct search *search = context;
    struct raw_entry entry;
    TRY(txn_seek(txn, TABLE_LEDGER, ledger_key(&search->name), &entry, err));
    *search->found =
        entry.key.size > STEM_BYTES && memcmp(entry.key.bytes, search->name.bytes, STEM_BYTES) == 0;
    return *search->found ? decode(entry, search->mark, err) : CODE_OK;
}

int marks_find(struct dataset *dataset, struct hash order, uint64_t window, struct mark *mark,
               bool *found, struct error *err) {
    *found = false;
    return index_read(dataset->index, find_in,
                      &(struct search){name_of(order, window), mark, found}, err);
}

struct keeping {
    struct ledger_name name;
    Record__Mark record;
};

static int keep_in(struct txn *txn, void *context, struct error *err) {
    const struct keeping *keeping = context;
    return txn_put(txn, TABLE_LEDGER, ledger_key(&keeping->name), &keeping->record.base, err);
}

int marks_keep(struct dataset *dataset, struct hash order, const struct mark *mark,
               struct error *err) {
    struct mark known;
    bool found;
    TRY(marks_find(dataset, order, mark->window, &known, &found, err));
    if (found && known.window == mark->window)
        return CODE_OK;
    if (!dataset->retention.size_limit && !table_folder_has_room(&dataset->tables, 64 * KIB))
        return CODE_OK;
    struct keeping keeping = {name_of(order, mark->window), RECORD__MARK__INIT};
    keeping.record.entry = wire_bytes(mark->place.entry.bytes, mark->place.entry.size);
    keeping.record.sample = mark->place.sample;
    keeping.record.skip = mark->skip;
    return index_write(dataset->index, keep_in, &keeping, err);
}

int marks_drop(struct txn *txn, uint64_t first_sample, struct error *err) {
    struct ledger_name name = ledger_name(LEDGER_MARK);
    struct raw_entry entry;
    TRY(txn_seek(txn, TABLE_LEDGER, ledger_key(&name), &entry, err));
    while (ledger_is(entry, LEDGER_MARK)) {
        struct mark mark;
        TRY(decode(entry, &mark, err));
        if (mark.place.sample >= first_sample) {
            TRY(txn_next(txn, TABLE_LEDGER, &entry, err));
            continue;
        }
        name.size = entry.key.size;
        memcpy(name.bytes, entry.key.bytes, name.size);
        TRY(txn_delete(txn, TABLE_LEDGER, ledger_key(&name), err));
        TRY(txn_seek(txn, TABLE_LEDGER, ledger_key(&name), &entry, err));
    }
    return CODE_OK;
}
