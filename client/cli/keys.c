#include "client/cli/keys.h"

#include "proto/json.h"

#include <stdlib.h>

static json_t *key_json(const latentd_keys *keys, size_t index) {
    return keys->strings ? json_string(keys->strings[index]) : json_integer(keys->integers[index]);
}

/* Meta that Jansson cannot hold, such as a very large integer, stays text. */
static json_t *meta_json(const char *text) {
    json_t *meta = text ? json_loads(text, JSON_DECODE_ANY, NULL) : json_null();
    return meta ? meta : json_string(text);
}

int run_keys(latentd_client *client, struct invocation *call, char **json, struct error *err) {
    latentd_error *error = (latentd_error *)err;
    latentd_dataset *dataset;
    latentd_keys *keys = NULL;
    const char **metas = NULL;
    TRY(latentd_dataset_open(client, call->name, 0, &dataset, error));
    int code = latentd_dataset_keys(dataset, &keys, error);
    if (code == CODE_OK && call->values[OPT_META].given)
        code = latentd_dataset_metas(dataset, &metas, error);
    if (code == CODE_OK) {
        json_t *list = json_array();
        for (size_t i = 0; i < keys->count; i++)
            list = json_appended(list, metas ? json_pack("{so so}", "key", key_json(keys, i),
                                                         "meta", meta_json(metas[i]))
                                             : key_json(keys, i));
        code = public_give_json(list, json, err);
    }
    free(metas);
    free(keys);
    latentd_dataset_close(dataset);
    return code;
}

void render_keys(const json_t *keys) {
    for (size_t i = 0; i < json_array_size(keys); i++) {
        const json_t *entry = json_array_get(keys, i), *meta = json_object_get(entry, "meta");
        const json_t *key = meta ? json_object_get(entry, "key") : entry;
        char *text = meta ? json_to_text(meta, JSON_ENCODE_ANY | JSON_COMPACT) : NULL;
        if (json_is_string(key))
            print_escaped(json_string_value(key));
        else
            printf("%lld", (long long)json_integer_value(key));
        if (text) {
            putchar('\t');
            print_escaped(text);
        }
        putchar('\n');
        free(text);
    }
}
