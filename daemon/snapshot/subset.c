#include "daemon/snapshot/subset.h"

#include "daemon/dataset/reader.h"

#include <stdlib.h>

int subset_init(struct subset *subset, const struct snapshot *snapshot, uint32_t key_kind,
                struct key list, struct error *err) {
    *subset = (struct subset){0};
    if (key_kind == KEY_NONE)
        return CODE_OK;
    size_t words = snapshot->samples / 64 + 1;
    subset->bits = calloc(words, sizeof *subset->bits);
    if (!subset->bits)
        return FAIL_MEMORY(err);
    for (struct key key; key_list_pop(key_kind, &list, &key);) {
        uint64_t sample;
        TRY(schema_check_key_kind(snapshot->schema, key_kind, err));
        if (!snapshot_find(snapshot, key, &sample))
            return reader_no_key(snapshot->origin.name, snapshot->version->number,
                                 snapshot->version->picked.len, key_kind, key, err);
        subset->bits[sample / 64] |= (uint64_t)1 << (sample % 64);
    }
    if (list.size)
        return FAIL(err, CODE_PROTOCOL, "the list of keys ends in half a key");
    subset->hash = hash_bytes(subset->bits, words * sizeof *subset->bits);
    return CODE_OK;
}

void subset_destroy(struct subset *subset) {
    free(subset->bits);
    subset->bits = NULL;
}
