/* A range is filed under its last key, so one seek finds the only range that may hold a key. */
#include "daemon/log/evicted_keys.h"

#include "daemon/log/commit_log.h"
#include "proto/frame.h"

struct range {
    bool found;
    int64_t first, last;
};

static struct commit_log_name name_of(struct key key) {
    struct commit_log_name name = commit_log_name(LOG_EVICTED);
    commit_log_name_add_key(&name, key);
    return name;
}

static struct commit_log_name name_of_integer(int64_t key) {
    uint8_t bytes[INTEGER_KEY_BYTES];
    key_encode_integer(key, bytes);
    return name_of((struct key){bytes, sizeof bytes});
}

/* The first that ends at or after the key. */
static int find_range(struct txn *txn, int64_t key, struct range *range, struct error *err) {
    struct commit_log_name name = name_of_integer(key);
    struct raw_entry entry;
    Record__Listed *first;
    *range = (struct range){0};
    TRY(txn_seek(txn, TABLE_LOG, commit_log_key(&name), &entry, err));
    if (!commit_log_is(entry, LOG_EVICTED))
        return CODE_OK;
    TRY(entry_decode(entry, &record__listed__descriptor, &first, err));
    if (entry.key.size == name.size && first->key.len == INTEGER_KEY_BYTES)
        *range = (struct range){true, key_decode_integer(first->key.data),
                                key_decode_integer(entry.key.bytes + 1)};
    record_free(first);
    return range->found ? CODE_OK : FAIL(err, CODE_DAMAGED, "a range of dropped keys is damaged");
}

static bool are_ranges(struct dataset *dataset, struct key key) {
    return dataset_schema(dataset)->key_kind == KEY_INTEGER && key.size == INTEGER_KEY_BYTES;
}

int evicted_keys_has(struct txn *txn, struct dataset *dataset, struct key key, bool *evicted,
                     struct error *err) {
    *evicted = false;
    if (!dataset->retention.size_limit)
        return CODE_OK;
    if (are_ranges(dataset, key)) {
        struct range range;
        TRY(find_range(txn, key_decode_integer(key.bytes), &range, err));
        *evicted = range.found && range.first <= key_decode_integer(key.bytes);
        return CODE_OK;
    }
    struct commit_log_name name = name_of(key);
    Record__Listed *record;
    TRY(txn_get(txn, TABLE_LOG, commit_log_key(&name), &record__listed__descriptor, &record, err));
    *evicted = record != NULL;
    record_free(record);
    return CODE_OK;
}

static int add_integer(struct txn *txn, int64_t key, struct error *err) {
    struct range merged = {true, key, key}, before = {0}, after;
    TRY(find_range(txn, key, &after, err));
    if (key > INT64_MIN)
        TRY(find_range(txn, key - 1, &before, err));
    if (after.found && after.first <= key)
        return CODE_OK;
    if (after.found && after.first - 1 == key)
        merged.last = after.last;
    if (before.found && before.last == key - 1) {
        struct commit_log_name old = name_of_integer(before.last);
        merged.first = before.first;
        TRY(txn_delete(txn, TABLE_LOG, commit_log_key(&old), err));
    }
    struct commit_log_name name = name_of_integer(merged.last);
    uint8_t first[INTEGER_KEY_BYTES];
    key_encode_integer(merged.first, first);
    Record__Listed record = RECORD__LISTED__INIT;
    record.key = wire_bytes(first, sizeof first);
    return txn_put(txn, TABLE_LOG, commit_log_key(&name), &record.base, err);
}

int evicted_keys_add(struct txn *txn, struct dataset *dataset, struct key key, struct error *err) {
    if (are_ranges(dataset, key))
        return add_integer(txn, key_decode_integer(key.bytes), err);
    struct commit_log_name name = name_of(key);
    Record__Listed record = RECORD__LISTED__INIT;
    return txn_put(txn, TABLE_LOG, commit_log_key(&name), &record.base, err);
}
