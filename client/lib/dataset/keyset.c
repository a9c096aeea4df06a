#include "client/lib/dataset/keyset.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static int by_key_then_place(const void *a, const void *b) {
    const struct keyset_entry *x = a, *y = b;
    int order = key_order(a, b);
    return order ? order : (x->place > y->place) - (x->place < y->place);
}

int keyset_init(struct keyset *set, const latentd_keys *keys, struct error *err) {
    *set = (struct keyset){0};
    if (!keys)
        return FAIL(err, CODE_INVALID, "the list of keys is NULL");
    set->kind = public_key_kind(keys);
    TRY(public_encode_keys(&set->list, keys, err));
    if (!(set->entries = calloc(keys->count + 1, sizeof *set->entries)))
        return FAIL_MEMORY(err);
    struct key rest = {set->list.data, set->list.size};
    for (size_t i = 0; key_list_pop(set->kind, &rest, &set->entries[i].key); i++)
        set->entries[i].place = i;
    qsort(set->entries, keys->count, sizeof *set->entries, by_key_then_place);
    for (size_t i = 0; i < keys->count; i++)
        if (i == 0 || key_order(&set->entries[i], &set->entries[set->count - 1]) != 0)
            set->entries[set->count++] = set->entries[i];
    return CODE_OK;
}

void keyset_destroy(struct keyset *set) {
    free(set->entries);
    buffer_free(&set->list);
    *set = (struct keyset){0};
}

int keyset_find(const struct keyset *set, const latentd_keys *keys, size_t index,
                const struct keyset_entry **entry) {
    uint8_t integer[INTEGER_KEY_BYTES];
    struct key key = {integer, sizeof integer};
    if (public_key_kind(keys) != set->kind ||
        (keys->strings ? !keys->strings[index] : !keys->integers))
        return CODE_NOT_FOUND;
    if (keys->strings)
        key = (struct key){(const uint8_t *)keys->strings[index], strlen(keys->strings[index])};
    else
        key_encode_integer(keys->integers[index], integer);
    *entry = bsearch(&key, set->entries, set->count, sizeof *set->entries, key_order);
    return *entry ? CODE_OK : CODE_NOT_FOUND;
}

/* Walks both lists of keys. Sets a bit for each of the dataset's that is in the set, and appends
 * the others to a key list; either may be NULL. */
static int compare(const struct keyset *set, latentd_dataset *dataset, uint8_t **picked,
                   struct buffer *others, struct error *err) {
    uint32_t kind = dataset_key_kind(dataset);
    struct buffer list = {0};
    int code = dataset_fetch_keys(dataset, &list, err);
    /* Only now has the daemon checked the count against the samples. */
    if (code == CODE_OK && picked && !(*picked = calloc(dataset->info.samples / 8 + 1, 1)))
        code = FAIL_MEMORY(err);
    struct key rest = {list.data, list.size}, key;
    size_t found = 0;
    for (uint64_t i = 0;
         code == CODE_OK && i < dataset->info.samples && key_list_pop(kind, &rest, &key); i++) {
        bool ours = kind == set->kind && found < set->count &&
                    key_compare(key, set->entries[found].key) == 0;
        found += ours;
        if (ours && picked)
            (*picked)[i / 8] |= (uint8_t)(1 << i % 8);
        if (!ours && others && !buffer_append(others, key.bytes, key.size + (kind == KEY_STRING)))
            code = FAIL_MEMORY(err);
    }
    buffer_free(&list);
    if (code == CODE_OK && found < set->count)
        return FAIL(err, CODE_NOT_FOUND, "%sversion %" PRIu64 " of dataset %s has no key %s",
                    dataset->info.is_view ? "this view of " : "", dataset->info.version,
                    quote(dataset->info.name).text,
                    key_phrase(set->kind, set->entries[found].key).text);
    return code;
}

int keyset_select(const struct keyset *set, latentd_dataset *dataset, latentd_dataset **view,
                  struct error *err) {
    Wire__Select request = WIRE__SELECT__INIT;
    request.dataset = &dataset->reference;
    request.picked.len = dataset->info.samples / 8 + 1;
    int code = compare(set, dataset, &request.picked.data, NULL, err);
    Wire__Request call = set->count == dataset->info.samples
                             ? WIRE_REQUEST(DESCRIBE, describe, request.dataset)
                             : WIRE_REQUEST(SELECT, select, &request);
    if (code == CODE_OK)
        code = dataset_request(dataset->client, dataset->info.name, &call, view, err);
    free(request.picked.data);
    return code;
}

int keyset_others(const struct keyset *set, latentd_dataset *dataset, latentd_keys **others,
                  struct error *err) {
    struct buffer list = {0};
    int code = compare(set, dataset, NULL, &list, err);
    if (code == CODE_OK && !(*others = keys_decode(dataset_key_kind(dataset),
                                                   dataset->info.samples - set->count, &list)))
        code = FAIL_MEMORY(err);
    buffer_free(&list);
    return code;
}

latentd_status latentd_dataset_select(latentd_dataset *dataset, const latentd_keys *keys,
                                      latentd_dataset **view, latentd_error *error) {
    struct keyset set;
    int code = keyset_init(&set, keys, internal(error));
    if (code == CODE_OK)
        code = keyset_select(&set, dataset, view, internal(error));
    keyset_destroy(&set);
    return code;
}
