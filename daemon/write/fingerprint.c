#include "daemon/write/fingerprint.h"
#include "proto/frame.h"
#include "proto/json.h"

#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#define SHOWN_BYTES 100
#define LONGEST_PATH 56      /* Below it, values are compared as wholes. */
#define LONGEST_SHUFFLED 256 /* Of the lists that are searched for each other's items. */
#define OLD_RECORDS_BYTES (4 * MIB)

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

struct comparison {
    struct phrase differences;
    char path[LONGEST_PATH + 1]; /* Of the values at hand, as in vae.blocks[2]. */
};

static char *spell(const json_t *value) {
    return value ? json_to_text(value, JSON_ENCODE_ANY | JSON_SORT_KEYS) : strdup("absent");
}

/* How much of a long common start to leave out, so that what differs is shown. */
static size_t shared_start(const char *a, const char *b) {
    size_t same = 0;
    while (a[same] && a[same] == b[same])
        same++;
    size_t cut = same > SHOWN_BYTES / 2 ? same - SHOWN_BYTES / 4 : 0;
    while (cut && (a[cut] & 0xc0) == 0x80)
        cut--;
    return cut;
}

static void add_values(struct comparison *comparison, const json_t *stored, const json_t *offered) {
    char *old = spell(stored), *new = spell(offered);
    char there[SHOWN_BYTES] = "one value", here[SHOWN_BYTES] = "another", line[300];
    size_t cut = 0;
    if (old && new) {
        cut = shared_start(old, new);
        text_escape(there, sizeof there, old + cut, strlen(old + cut));
        text_escape(here, sizeof here, new + cut, strlen(new + cut));
    }
    const char *dots = cut ? "..." : "";
    snprintf(line, sizeof line, "%.70s is %s%s there and %s%s here", quote(comparison->path).text,
             dots, there, dots, here);
    phrase_list_add(&comparison->differences, line);
    free(old);
    free(new);
}

static size_t count_equal(const json_t *list, const json_t *item) {
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(list); i++)
        count += (size_t)json_equal(json_array_get(list, i), item);
    return count;
}

static bool is_shuffled(const json_t *a, const json_t *b) {
    size_t size = json_array_size(a);
    bool alike = size == json_array_size(b) && size <= LONGEST_SHUFFLED;
    for (size_t i = 0; alike && i < size; i++)
        alike = count_equal(a, json_array_get(a, i)) == count_equal(b, json_array_get(a, i));
    return alike;
}

/* NOLINTBEGIN(misc-no-recursion): each level lengthens the path, up to LONGEST_PATH. */
static void compare(struct comparison *comparison, json_t *stored, json_t *offered);

static void compare_part(struct comparison *comparison, const char *point, const char *name,
                         json_t *stored, json_t *offered) {
    size_t used = strlen(comparison->path);
    snprintf(comparison->path + used, sizeof comparison->path - used, "%s%s", point, name);
    compare(comparison, stored, offered);
    comparison->path[used] = '\0';
}

static void compare_objects(struct comparison *comparison, const char *point, json_t *stored,
                            json_t *offered) {
    const char *name;
    json_t *value;
    json_object_foreach(stored, name, value) {
        compare_part(comparison, point, name, value, json_object_get(offered, name));
    }
    json_object_foreach(offered, name, value) {
        if (!json_object_get(stored, name))
            compare_part(comparison, point, name, NULL, value);
    }
}

static void compare_lists(struct comparison *comparison, json_t *stored, json_t *offered) {
    char text[120];
    if (is_shuffled(stored, offered)) {
        snprintf(text, sizeof text, "%.70s has the same items in another order",
                 quote(comparison->path).text);
        phrase_list_add(&comparison->differences, text);
        return;
    }
    for (size_t i = 0; i < max_u64(json_array_size(stored), json_array_size(offered)); i++) {
        snprintf(text, sizeof text, "[%zu]", i);
        compare_part(comparison, "", text, json_array_get(stored, i), json_array_get(offered, i));
    }
}

static void compare(struct comparison *comparison, json_t *stored, json_t *offered) {
    if (json_equal(stored, offered))
        return;
    bool has_room = strlen(comparison->path) < LONGEST_PATH;
    if (has_room && json_is_object(stored) && json_is_object(offered))
        compare_objects(comparison, ".", stored, offered);
    else if (has_room && json_is_array(stored) && json_is_array(offered))
        compare_lists(comparison, stored, offered);
    else
        add_values(comparison, stored, offered);
}
/* NOLINTEND(misc-no-recursion) */

int fingerprint_match(const struct dataset *dataset, const char *text, struct error *err) {
    if (!*text)
        return CODE_OK;
    ProtobufCBinaryData kept = dataset->record->fingerprint;
    json_t *stored =
        kept.len ? json_loadb((const char *)kept.data, kept.len, 0, NULL) : json_object();
    json_t *offered = json_loads(text, 0, NULL);
    int code = stored && offered ? CODE_OK : FAIL_MEMORY(err);
    struct comparison comparison = {{""}, ""};
    if (code == CODE_OK)
        compare_objects(&comparison, "", stored, offered);
    json_decref(stored);
    json_decref(offered);
    if (*comparison.differences.text)
        return FAIL(err, CODE_CONFLICT,
                    "dataset %s has another fingerprint: %s; write under another name, or remove "
                    "the dataset first",
                    quote(dataset->name).text, comparison.differences.text);
    return code;
}

struct replacement {
    Record__Dataset wanted, *stored;
};

static int put_replacement(struct txn *txn, void *context, struct error *err) {
    struct replacement *replacement = context;
    record_free(replacement->stored);
    replacement->stored = NULL;
    TRY(txn_put(txn, TABLE_INFO, DATASET_RECORD_KEY, &replacement->wanted.base, err));
    return txn_get(txn, TABLE_INFO, DATASET_RECORD_KEY, &record__dataset__descriptor,
                   &replacement->stored, err);
}

/* Old records stay in memory until the dataset is closed, so a client may not make many. */
static bool can_replace(const struct dataset *dataset) {
    Record__Dataset *const *old = dataset->old_records.data;
    size_t bytes = 0;
    for (size_t i = 0; i < BUFFER_COUNT(dataset->old_records, Record__Dataset *); i++)
        bytes += KIB + old[i]->fingerprint.len;
    return !dataset->schema && !dataset->mock && !dataset->writers && !dataset->frozen &&
           bytes < OLD_RECORDS_BYTES;
}

static int replace(struct dataset *dataset, const char *text, struct error *err) {
    Record__Dataset *old = dataset->record;
    struct replacement replacement = {*old, NULL};
    replacement.wanted.fingerprint = wire_text(text);
    if (!buffer_append(&dataset->old_records, &old, sizeof(Record__Dataset *)))
        return FAIL_MEMORY(err);
    int code = index_write(dataset->index, put_replacement, &replacement, err);
    if (code == CODE_OK) {
        dataset->record = replacement.stored;
    } else {
        dataset->old_records.size -= sizeof(Record__Dataset *);
        record_free(replacement.stored);
    }
    return code;
}

int fingerprint_replace_unused(struct dataset *dataset, const char *text, struct error *err) {
    int code = fingerprint_match(dataset, text, err);
    if (code != CODE_CONFLICT)
        return code;
    pthread_mutex_lock(&dataset->write_lock);
    bool replaces = can_replace(dataset);
    if (replaces)
        code = replace(dataset, text, err);
    pthread_mutex_unlock(&dataset->write_lock);
    /* Another rank may have put the same text there meanwhile. */
    return replaces ? code : fingerprint_match(dataset, text, err);
}
