#include "client/lib/dataset/dataset.h"

#include "proto/dtype.h"

#include <stdlib.h>
#include <string.h>

int tensor_from_wire(latentd_tensor *tensor, const Wire__Field *field, struct error *err) {
    if (!field || dtype_size(field->dtype) == 0 || field->rank > MAX_AXES + 1)
        return FAIL(err, CODE_PROTOCOL, "a field's dtype is newer than this client; upgrade it");
    *tensor = (latentd_tensor){wire_copy_text(field->name), field->dtype, field->rank, NULL, NULL};
    return tensor->name ? CODE_OK : FAIL_MEMORY(err);
}

static int describe(latentd_dataset *dataset, const char *name, struct error *err) {
    const Wire__Dataset *message = dataset->reply->dataset;
    latentd_dataset_info *info = &dataset->info;
    dataset->digest = phrase_hex(message->digest.data, message->digest.len);
    *info = (latentd_dataset_info){
        .name = strdup(name),
        .version = message->version,
        .digest = dataset->digest.text,
        .fingerprint = message->fingerprint.len ? wire_copy_text(message->fingerprint) : NULL,
        .samples = message->samples,
        .rows = message->rows,
        .string_keys = message->key_kind == KEY_STRING,
        .fields = dataset->fields,
        .is_view = message->view,
        .size_limit = message->size_limit,
        .is_join = message->lineage.len > 0,
        .is_scattered = message->scattered,
    };
    if (!info->name || (message->fingerprint.len && !info->fingerprint))
        return FAIL_MEMORY(err);
    for (; info->field_count < message->n_fields; info->field_count++) {
        TRY(tensor_from_wire(&dataset->fields[info->field_count],
                             message->fields[info->field_count], err));
        info->encoded_count += message->fields[info->field_count]->bits != 0;
    }
    wire__dataset_ref__init(&dataset->reference);
    dataset->reference.name = wire_text(info->name);
    dataset->reference.id = message->id;
    dataset->reference.version = message->version;
    dataset->reference.view = message->view;
    if (message->view)
        dataset->reference.digest = message->digest;
    return CODE_OK;
}

int dataset_request(latentd_client *client, const char *name, const Wire__Request *request,
                    latentd_dataset **out, struct error *err) {
    Wire__Reply *reply;
    TRY(client_call(client, request, WIRE__REPLY__BODY_DATASET, &reply, err));
    latentd_dataset *dataset =
        calloc(1, sizeof *dataset + reply->dataset->n_fields * sizeof(latentd_tensor));
    if (!dataset) {
        frame_free_message(reply);
        return FAIL_MEMORY(err);
    }
    dataset->client = client_retain(client);
    dataset->reply = reply;
    int code = describe(dataset, name, err);
    if (code == CODE_OK)
        *out = dataset;
    else
        latentd_dataset_close(dataset);
    return code;
}

latentd_status latentd_dataset_open(latentd_client *client, const char *name, uint64_t version,
                                    latentd_dataset **out, latentd_error *error) {
    Wire__DatasetRef request = WIRE__DATASET_REF__INIT;
    request.name = wire_text(name);
    request.version = version;
    return dataset_request(client, name, &WIRE_REQUEST(DESCRIBE, describe, &request), out,
                           internal(error));
}

latentd_status latentd_dataset_find(latentd_client *client, const char *name, const char *digest,
                                    latentd_dataset **out, latentd_error *error) {
    Wire__DatasetRef request = WIRE__DATASET_REF__INIT;
    struct hash hash;
    if (!hash_parse(digest, &hash))
        return FAIL(internal(error), CODE_INVALID, "a digest is 32 hexadecimal digits, not %s",
                    quote(digest ? digest : "").text);
    request.name = wire_text(name);
    request.digest = wire_bytes(&hash, sizeof hash);
    return dataset_request(client, name, &WIRE_REQUEST(DESCRIBE, describe, &request), out,
                           internal(error));
}

const latentd_dataset_info *latentd_dataset_describe(const latentd_dataset *dataset) {
    return &dataset->info;
}

void latentd_dataset_close(latentd_dataset *dataset) {
    if (!dataset)
        return;
    for (size_t i = 0; i < dataset->info.field_count; i++)
        free((void *)dataset->fields[i].name);
    free((void *)dataset->info.name);
    free((void *)dataset->info.fingerprint);
    frame_free_message(dataset->reply);
    frame_free_message(dataset->mixture);
    client_release(dataset->client);
    free(dataset);
}

int dataset_check_single(const latentd_dataset *dataset, struct error *err) {
    return dataset->mixture
               ? FAIL(err, CODE_INVALID,
                      "a mixture has no keys or samples of its own; use one of its datasets")
               : CODE_OK;
}

Wire__DatasetRef dataset_current(const latentd_dataset *dataset) {
    Wire__DatasetRef reference = dataset->reference;
    if (dataset->info.size_limit && !reference.view)
        reference.version = 0;
    return reference;
}

uint32_t dataset_key_kind(const latentd_dataset *dataset) {
    return dataset->info.string_keys ? KEY_STRING : KEY_INTEGER;
}

/* Metas come as strings do. */
static int fetch_list(latentd_dataset *dataset, bool metas, struct buffer *list,
                      struct error *err) {
    uint32_t kind = metas ? KEY_STRING : dataset_key_kind(dataset);
    Wire__ListKeys request = WIRE__LIST_KEYS__INIT;
    request.dataset = &dataset->reference;
    TRY(dataset_check_single(dataset, err));
    while (request.first < dataset->info.samples) {
        Wire__Reply *reply;
        TRY(client_call(dataset->client,
                        metas ? &WIRE_REQUEST(LIST_METAS, list_metas, &request)
                              : &WIRE_REQUEST(LIST_KEYS, list_keys, &request),
                        WIRE__REPLY__BODY_KEYS, &reply, err));
        uint64_t before = request.first;
        struct key page = {reply->keys.data, reply->keys.len}, key;
        while (key_list_pop(kind, &page, &key))
            request.first++;
        bool kept = buffer_append(list, reply->keys.data, reply->keys.len);
        frame_free_message(reply);
        if (!kept)
            return FAIL_MEMORY(err);
        if (request.first == before || page.size)
            return FAIL(err, CODE_PROTOCOL, "the daemon's list of keys is cut short");
    }
    return CODE_OK;
}

int dataset_fetch_keys(latentd_dataset *dataset, struct buffer *list, struct error *err) {
    return fetch_list(dataset, false, list, err);
}

latentd_status latentd_dataset_metas(latentd_dataset *dataset, const char ***out,
                                     latentd_error *error) {
    struct buffer list = {0};
    size_t count = dataset->info.samples;
    int code = fetch_list(dataset, true, &list, internal(error));
    const char **metas = code == CODE_OK ? malloc((count + 1) * sizeof *metas + list.size) : NULL;
    if (metas) {
        const char *next = list.size ? memcpy(metas + count, list.data, list.size) : "";
        for (size_t i = 0; i < count; i++, next += strlen(next) + 1)
            metas[i] = *next ? next : NULL;
        *out = metas;
    }
    buffer_free(&list);
    return code == CODE_OK && !metas ? FAIL_MEMORY(internal(error)) : code;
}

/* One block holds the struct, its array and the strings' bytes. */
latentd_keys *keys_decode(uint32_t kind, size_t count, const struct buffer *list) {
    latentd_keys *keys =
        malloc(sizeof *keys + count * sizeof(int64_t) + (kind == KEY_STRING ? list->size : 0));
    if (!keys)
        return NULL;
    int64_t *integers = (int64_t *)(keys + 1);
    const char **strings = (const char **)(keys + 1);
    struct key rest = {list->data, list->size}, key;
    if (kind == KEY_STRING && list->size)
        rest.bytes = memcpy(strings + count, list->data, list->size);
    for (size_t i = 0; i < count && key_list_pop(kind, &rest, &key); i++) {
        if (kind == KEY_STRING)
            strings[i] = (const char *)key.bytes;
        else
            integers[i] = key_decode_integer(key.bytes);
    }
    *keys = (latentd_keys){count, kind == KEY_STRING ? strings : NULL,
                           kind == KEY_STRING ? NULL : integers};
    return keys;
}

latentd_status latentd_dataset_keys(latentd_dataset *dataset, latentd_keys **out,
                                    latentd_error *error) {
    struct buffer list = {0};
    int code = dataset_fetch_keys(dataset, &list, internal(error));
    latentd_keys *keys = code == CODE_OK
                             ? keys_decode(dataset_key_kind(dataset), dataset->info.samples, &list)
                             : NULL;
    buffer_free(&list);
    TRY(code);
    if (!keys)
        return FAIL_MEMORY(internal(error));
    *out = keys;
    return CODE_OK;
}
