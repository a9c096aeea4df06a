#include "daemon/store/fingerprint.h"
#include "proto/json.h"

#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

int fingerprint_check(const char *text, struct error *err) {
    if (!*text)
        return CODE_OK;
    if (strlen(text) > MAX_META_BYTES)
        return FAIL(err, CODE_INVALID, "the fingerprint takes %s; the limit is %s",
                    phrase_size(strlen(text)).text, phrase_size(MAX_META_BYTES).text);
    json_error_t problem;
    errno = 0;
    json_t *value = json_loads(text, 0, &problem);
    if (!value && errno == ENOMEM)
        return FAIL_MEMORY(err);
    int code = json_is_object(value)
                   ? CODE_OK
                   : FAIL(err, CODE_INVALID, "the fingerprint must be a JSON object: %s",
                          quote(value ? text : problem.text).text);
    json_decref(value);
    return code;
}

static void describe(char *out, size_t capacity, const json_t *value) {
    char *text = value ? json_to_text(value, JSON_ENCODE_ANY | JSON_SORT_KEYS) : NULL;
    const char *shown = text ? text : "absent";
    text_escape(out, capacity, shown, strlen(shown));
    free(text);
}

static void add_difference(struct phrase *list, const char *name, const json_t *stored,
                           const json_t *offered) {
    char here[100], there[100], line[300];
    describe(here, sizeof here, stored);
    describe(there, sizeof there, offered);
    snprintf(line, sizeof line, "%.60s is %s there and %s here", quote(name).text, here, there);
    phrase_list_add(list, line);
}

int fingerprint_match(const struct dataset *dataset, const char *text, struct error *err) {
    if (!*text)
        return CODE_OK;
    ProtobufCBinaryData kept = dataset->record->fingerprint;
    json_t *stored =
        kept.len ? json_loadb((const char *)kept.data, kept.len, 0, NULL) : json_object();
    json_t *offered = json_loads(text, 0, NULL), *value;
    int code = stored && offered ? CODE_OK : FAIL_MEMORY(err);
    struct phrase differences = {""};
    const char *name;
    json_object_foreach(stored, name, value) {
        if (!json_equal(value, json_object_get(offered, name)))
            add_difference(&differences, name, value, json_object_get(offered, name));
    }
    json_object_foreach(offered, name, value) {
        if (!json_object_get(stored, name))
            add_difference(&differences, name, NULL, value);
    }
    json_decref(stored);
    json_decref(offered);
    if (code == CODE_OK && *differences.text)
        return FAIL(err, CODE_CONFLICT,
                    "dataset %s has another fingerprint: %s; write under another name, or remove "
                    "the dataset first",
                    quote(dataset->name).text, differences.text);
    return code;
}
