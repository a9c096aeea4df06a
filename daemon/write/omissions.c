#include "daemon/write/omissions.h"

#include <string.h>

#define PREFIX "omit"
#define PREFIX_BYTES (sizeof PREFIX - 1)

struct name {
    char prefix[PREFIX_BYTES];
    struct hash place;
};

static struct key name_at(struct hash place, struct name *name) {
    memcpy(name->prefix, PREFIX, PREFIX_BYTES);
    name->place = place;
    return (struct key){(const uint8_t *)name, sizeof *name};
}

static struct key name_of(uint32_t key_kind, struct key key, struct name *name) {
    struct hash place = hash_bytes(key.size ? key.bytes : (const uint8_t *)"", key.size);
    place.bytes[0] ^= (uint8_t)key_kind;
    return name_at(place, name);
}

bool omissions_own(struct key name) {
    return name.size == sizeof(struct name) && memcmp(name.bytes, PREFIX, PREFIX_BYTES) == 0;
}

int omissions_get(struct txn *txn, uint32_t key_kind, struct key key, Record__Omission **record,
                  struct error *err) {
    struct name name;
    return txn_get(txn, TABLE_INFO, name_of(key_kind, key, &name), &record__omission__descriptor,
                   record, err);
}

static int note_in(struct txn *txn, void *context, struct error *err) {
    const Wire__Omissions *request = context;
    for (size_t i = 0; i < request->n_entries; i++) {
        const Wire__Omissions__Entry *entry = request->entries[i];
        struct name space;
        struct key name =
            name_of(entry->key_kind, (struct key){entry->key.data, entry->key.len}, &space);
        Record__Omission record = RECORD__OMISSION__INIT;
        record.key_kind = entry->key_kind;
        record.key = entry->key;
        record.stamp = entry->stamp;
        record.message = entry->message;
        TRY(entry->forget ? txn_delete(txn, TABLE_INFO, name, err)
                          : txn_put(txn, TABLE_INFO, name, &record.base, err));
    }
    return CODE_OK;
}

int omissions_note(struct dataset *dataset, const Wire__Omissions *request, struct error *err) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < request->n_entries; i++) {
        const Wire__Omissions__Entry *entry = request->entries[i];
        TRY(key_check(entry->key_kind, (struct key){entry->key.data, entry->key.len}, err));
        if (i == MAX_OMISSIONS_AT_ONCE || entry->message.len > MAX_OMISSION_MESSAGE ||
            entry->stamp.len > HASH_BYTES)
            return FAIL(err, CODE_PROTOCOL, "there are too many omissions, or one is too long");
        bytes += entry->forget ? 0 : 2 * (entry->key.len + entry->message.len + 64);
    }
    if (bytes && !table_folder_has_room(&dataset->tables, bytes))
        return FAIL(err, CODE_QUOTA,
                    "dataset %s is at its disk quota, so it cannot note the keys that are left "
                    "out; raise that with `latentctl quota`",
                    quote(dataset->name).text);
    pthread_mutex_lock(&dataset->write_lock);
    int code = index_write(dataset->index, note_in, (void *)request, err);
    pthread_mutex_unlock(&dataset->write_lock);
    return code;
}

struct walk {
    struct hash first;
    omission_visitor *visit;
    void *context;
};

static int walk_in(struct txn *txn, void *context, struct error *err) {
    const struct walk *walk = context;
    struct name name;
    struct raw_entry entry;
    TRY(txn_seek(txn, TABLE_INFO, name_at(walk->first, &name), &entry, err));
    while (entry.key.bytes && omissions_own(entry.key)) {
        Record__Omission *record;
        TRY(entry_decode(entry, &record__omission__descriptor, &record, err));
        int code = walk->visit(hash_load(entry.key.bytes + PREFIX_BYTES, HASH_BYTES), record,
                               walk->context, err);
        record_free(record);
        if (code != CODE_OK)
            return code == CODE_END ? CODE_OK : code;
        TRY(txn_next(txn, TABLE_INFO, &entry, err));
    }
    return CODE_OK;
}

int omissions_each(struct dataset *dataset, struct hash first, omission_visitor *visit,
                   void *context, struct error *err) {
    return index_read(dataset->index, walk_in, &(struct walk){first, visit, context}, err);
}
