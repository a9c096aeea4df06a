#include "daemon/dataset/versions.h"

#include <endian.h>
#include <inttypes.h>
#include <string.h>
#include <time.h>

static const struct key draft_key = {(const uint8_t *)"draft", 5};

/* Complemented, so that the table runs from the newest version to the oldest. */
static uint64_t version_name(uint64_t number) {
    return htobe64(~number);
}

int versions_get_draft(struct txn *txn, Record__Version **draft, struct error *err) {
    TRY(txn_get(txn, TABLE_INFO, draft_key, &record__version__descriptor, draft, err));
    return *draft ? CODE_OK : FAIL(err, CODE_DAMAGED, "the index has lost its totals");
}

int versions_put_draft(struct txn *txn, const Record__Version *draft, struct error *err) {
    return txn_put(txn, TABLE_INFO, draft_key, &draft->base, err);
}

int versions_commit(struct txn *txn, uint64_t *number, struct error *err) {
    Record__Version *draft;
    TRY(versions_get_draft(txn, &draft, err));
    int code = CODE_OK;
    if (draft->changes || draft->number == 1) {
        uint64_t name = version_name(draft->number);
        draft->committed_at = time(NULL);
        code = txn_put(txn, TABLE_VERSIONS, (struct key){(uint8_t *)&name, sizeof name},
                       &draft->base, err);
        draft->number++;
        draft->changes = 0;
        draft->committed_at = 0;
        if (code == CODE_OK)
            code = versions_put_draft(txn, draft, err);
    }
    *number = draft->number - 1;
    record_free(draft);
    return code;
}

int versions_commit_alone(struct txn *txn, uint64_t *number, struct error *err) {
    TRY(versions_commit(txn, number, err));
    uint64_t name = version_name(*number - 1);
    return txn_delete(txn, TABLE_VERSIONS, (struct key){(uint8_t *)&name, sizeof name}, err);
}

int versions_oldest(struct txn *txn, uint64_t *number, struct error *err) {
    struct raw_entry entry;
    uint64_t name = version_name(1);
    TRY(txn_last(txn, TABLE_VERSIONS, &entry, err));
    if (entry.key.size == sizeof name)
        memcpy(&name, entry.key.bytes, sizeof name);
    *number = ~be64toh(name);
    return CODE_OK;
}

struct search {
    struct dataset *dataset;
    uint64_t number;
    const struct hash *digest;
    Record__Version *found;
};

static int search_in(struct txn *txn, void *context, struct error *err) {
    struct search *search = context;
    uint64_t name = version_name(search->number), newest = 0;
    if (search->number && !search->digest) {
        TRY(txn_get(txn, TABLE_VERSIONS, (struct key){(uint8_t *)&name, sizeof name},
                    &record__version__descriptor, &search->found, err));
        if (search->found)
            return CODE_OK;
    }
    struct raw_entry entry;
    TRY(txn_seek(txn, TABLE_VERSIONS, (struct key){0}, &entry, err));
    while (entry.key.bytes) {
        Record__Version *version;
        TRY(entry_decode(entry, &record__version__descriptor, &version, err));
        newest = max_u64(newest, version->number);
        struct hash digest = hash_load(version->digest.data, version->digest.len);
        if (search->digest ? hash_equal(digest, *search->digest) : !search->number) {
            search->found = version;
            return CODE_OK;
        }
        record_free(version);
        TRY(txn_next(txn, TABLE_VERSIONS, &entry, err));
    }
    struct phrase dataset = quote(search->dataset->name);
    if (newest == 0)
        return FAIL(err, CODE_NOT_FOUND, "dataset %s has no version yet; its writer must commit",
                    dataset.text);
    if (search->dataset->retention.size_limit)
        return FAIL(err, CODE_NOT_FOUND,
                    "dataset %s has a size limit, so it keeps only its newest version, which is "
                    "%" PRIu64 "; open it again",
                    dataset.text, newest);
    if (search->digest)
        return FAIL(err, CODE_NOT_FOUND, "no version of dataset %s has the digest %s", dataset.text,
                    phrase_hex(search->digest->bytes, HASH_BYTES).text);
    return FAIL(err, CODE_NOT_FOUND,
                "dataset %s has no version %" PRIu64 "; its newest is %" PRIu64, dataset.text,
                search->number, newest);
}

int versions_find(struct dataset *dataset, uint64_t number, const struct hash *digest,
                  Record__Version **version, struct error *err) {
    struct search search = {dataset, number, digest, NULL};
    int code = index_read(dataset->index, search_in, &search, err);
    *version = search.found;
    return code;
}

struct walk {
    version_visitor *visit;
    void *context;
};

static int walk_in(struct txn *txn, void *context, struct error *err) {
    const struct walk *walk = context;
    struct raw_entry entry;
    Record__Version *version;
    TRY(txn_seek(txn, TABLE_VERSIONS, (struct key){0}, &entry, err));
    TRY(versions_get_draft(txn, &version, err));
    for (;;) {
        int code = walk->visit(version, walk->context, err);
        record_free(version);
        if (code != CODE_OK || !entry.key.bytes)
            return code == CODE_END ? CODE_OK : code;
        struct raw_entry current = entry;
        TRY(txn_next(txn, TABLE_VERSIONS, &entry, err));
        TRY(entry_decode(current, &record__version__descriptor, &version, err));
    }
}

int versions_each(struct dataset *dataset, version_visitor *visit, void *context,
                  struct error *err) {
    struct walk walk = {visit, context};
    return index_read(dataset->index, walk_in, &walk, err);
}

uint64_t version_bytes(const Record__Version *version) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < version->n_bytes; i++)
        bytes += version->bytes[i];
    return bytes;
}

struct widest version_widest(const Record__Version *version) {
    struct widest widest = {0, 0};
    for (size_t i = 0; i < version->n_rows && i < version->n_bytes; i++) {
        uint64_t rows = version->rows[i];
        uint64_t row_bytes = rows ? max_u64(version->bytes[i] / rows, 1) : 0;
        if (row_bytes > widest.row_bytes)
            widest = (struct widest){rows, row_bytes};
    }
    widest.row_bytes = max_u64(widest.row_bytes, 1);
    return widest;
}
