#include "client/cli/metrics.h"

#include <string.h>

enum scope { DAEMON, MEMORY, DISK, COUNTERS, FAILURES, DATASETS, REMOTES, USERS, STREAMS, SCOPES };

/* Where each is in the status. One with labels is a list, and they are keys of its entries. */
static const struct {
    const char *key, *labels[4];
} scopes[SCOPES] = {
    [MEMORY] = {"memory", {NULL}},
    [DISK] = {"disk", {NULL}},
    [COUNTERS] = {"counters", {NULL}},
    [DATASETS] = {"datasets", {"name"}},
    [REMOTES] = {"datasets", {"name"}},
    [USERS] = {"users", {"uid"}},
    [STREAMS] = {"streams", {"dataset", "uid", "pid", "id"}},
};

/* A name that ends in _total is a counter's. */
static const struct family {
    enum scope scope;
    const char *key, *name, *help;
} families[] = {
    {DAEMON, "uptime_seconds", "uptime_seconds", "Time since the daemon started"},
    {DAEMON, "threads", "threads", "Threads that fill batches"},
    {DAEMON, "clients", "clients", "Processes that are connected"},
    {DAEMON, "streams", "streams", "Open loaders"},
    {DAEMON, "writers", "writers", "Open writers"},
    {COUNTERS, "connections", "connections_total", "Connections accepted"},
    {COUNTERS, "requests", "requests_total", "Requests received"},
    {FAILURES, NULL, "failures_total", "Requests and streams that failed, by cause"},
    {COUNTERS, "written_bytes", "written_bytes_total", "Payload received from writers"},
    {MEMORY, "budget_bytes", "memory_budget_bytes", "The budget for batches, windows and plans"},
    {MEMORY, "used_bytes", "memory_used_bytes", "What is charged to the budget"},
    {MEMORY, "private_bytes", "memory_private_bytes", "The daemon's anonymous memory"},
    {MEMORY, "reserved_bytes", "memory_reserved_bytes", "Reserved for windows"},
    {MEMORY, "window_bytes", "memory_window_bytes", "Held in windows"},
    {MEMORY, "page_cache_bytes", "page_cache_bytes", "Data served from the page cache"},
    {DISK, "used_bytes", "disk_used_bytes", "Taken by datasets"},
    {DISK, "free_bytes", "disk_free_bytes", "Free on the store's disk"},
    {DISK, "total_bytes", "disk_size_bytes", "The size of the store's disk"},
    {DISK, "read_bytes", "disk_read_bytes_total", "Read into windows"},
    {DATASETS, "error", "dataset_broken", "1 if the dataset cannot be opened"},
    {DATASETS, "version", "dataset_version", "The number of the newest version"},
    {DATASETS, "committed_at", "dataset_commit_timestamp_seconds", "When that was committed"},
    {DATASETS, "samples", "dataset_samples", "Samples of the newest version"},
    {DATASETS, "rows", "dataset_rows", "Rows of the newest version"},
    {DATASETS, "bytes", "dataset_payload_bytes", "Payload of the newest version"},
    {DATASETS, "disk_bytes", "dataset_disk_bytes", "Disk taken by all versions"},
    {DATASETS, "quota_bytes", "dataset_quota_bytes", "The disk quota, if there is one"},
    {DATASETS, "uncommitted", "dataset_uncommitted_changes", "Flushed, and not yet committed"},
    {DATASETS, "streams", "dataset_streams", "Open loaders"},
    {DATASETS, "writers", "dataset_writers", "Open writers"},
    {REMOTES, "fetched_bytes", "remote_fetched_bytes_total", "Fetched from the location"},
    {REMOTES, "requests", "remote_requests_total", "Requests for those bytes"},
    {REMOTES, "fetch_seconds", "remote_fetch_seconds_total", "The sum of the requests' times"},
    {REMOTES, "cache_bytes", "remote_cache_bytes", "Kept on the local disk"},
    {REMOTES, "cache_size", "remote_cache_size_bytes", "The most that may be kept there"},
    {REMOTES, "cache_read_bytes", "remote_cache_read_bytes_total", "Read from the local cache"},
    {REMOTES, "has_fetcher", "remote_has_fetcher", "1 if a process fetches for the dataset"},
    {USERS, "connections", "user_connections", "Open connections"},
    {USERS, "memory_bytes", "user_memory_bytes", "What is charged to the user"},
    {USERS, "memory_quota_bytes", "user_memory_quota_bytes", "The memory quota, if there is one"},
    {STREAMS, "batches", "stream_batches_total", "Batches that the trainer has taken"},
    {STREAMS, "waited_seconds", "stream_waited_seconds_total", "Time that the trainer has waited"},
    {STREAMS, "read_bytes", "stream_read_bytes_total", "Read from disk for the stream"},
    {STREAMS, "bytes_per_second", "stream_bytes_per_second", "The recent rate of batches' bytes"},
};

/* Takes over `labels`. A list counts as its length, true as 1, and anything else but a number has
 * no sample.
 */
static int add_sample(json_t *samples, json_t *labels, json_t *value) {
    json_t *number = json_is_array(value)     ? json_integer((json_int_t)json_array_size(value))
                     : json_is_boolean(value) ? json_integer(json_is_true(value))
                                              : json_incref(value);
    if (json_is_number(number))
        return json_array_append_new(samples,
                                     json_pack("{so so}", "labels", labels, "value", number));
    json_decref(number);
    json_decref(labels);
    return 0;
}

static json_t *labels_of(enum scope scope, const json_t *entry) {
    json_t *labels = json_object();
    for (size_t i = 0; i < COUNT_OF(scopes->labels) && scopes[scope].labels[i]; i++) {
        const char *key = scopes[scope].labels[i];
        json_t *value = json_object_get(entry, key);
        json_t *text = json_is_string(value)
                           ? json_incref(value)
                           : json_sprintf("%lld", (long long)json_integer_value(value));
        if (json_object_set_new(labels, strcmp(key, "name") == 0 ? "dataset" : key, text) != 0) {
            json_decref(labels);
            return NULL;
        }
    }
    return labels;
}

static int add_samples(json_t *samples, const struct family *family, json_t *status) {
    const char *place = scopes[family->scope].key, *cause;
    json_t *source = place ? json_object_get(status, place) : status, *entry;
    int failed = 0;
    size_t i;
    if (family->scope == FAILURES) {
        json_object_foreach(json_object_get(json_object_get(status, "counters"), "failures"), cause,
                            entry) {
            failed |= add_sample(samples, json_pack("{ss}", "cause", cause), entry);
        }
        return failed;
    }
    if (!json_is_array(source))
        return add_sample(samples, json_object(), json_object_get(source, family->key));
    json_array_foreach(source, i, entry) {
        json_t *figures = family->scope == REMOTES ? json_object_get(entry, "remote") : entry;
        json_t *value = json_object_get(figures, family->key);
        value = strcmp(family->key, "error") ? json_incref(value) : json_integer(value != NULL);
        failed |= add_sample(samples, labels_of(family->scope, entry), value);
        json_decref(value);
    }
    return failed;
}

int run_metrics(latentd_client *client, struct invocation *call, char **json, struct error *err) {
    (void)call;
    char *text;
    TRY(latentd_status_json(client, &text, (latentd_error *)err));
    json_t *status = json_loads(text, 0, NULL);
    latentd_free(text);
    json_t *report = json_pack("{s{ss ss s[{s{sO} si}]}}", "latentd_build_info", "type", "gauge",
                               "help", "The daemon's version", "samples", "labels", "version",
                               json_object_get(status, "version"), "value", 1);
    int failed = !report;
    for (const struct family *family = families; !failed && family < families + COUNT_OF(families);
         family++) {
        char name[80];
        snprintf(name, sizeof name, "latentd_%s", family->name);
        json_t *entry =
            json_pack("{ss ss s[]}", "type", strstr(name, "_total") ? "counter" : "gauge", "help",
                      family->help, "samples");
        failed = json_object_set_new(report, name, entry) ||
                 add_samples(json_object_get(entry, "samples"), family, status);
    }
    json_decref(status);
    if (failed)
        json_decref(report);
    return public_give_json(failed ? NULL : report, json, err);
}

/* These are all the escapes that the format has. No name has a control character. */
static void print_label(const char *name, const char *value) {
    printf("%s=\"", name);
    for (; *value; value++) {
        if (strchr("\\\"\n", *value))
            putchar('\\');
        putchar(*value == '\n' ? 'n' : *value);
    }
    putchar('"');
}

static void print_sample(const char *name, const json_t *sample) {
    json_t *labels = json_object_get(sample, "labels"), *value;
    const char *label;
    char separator = '{';
    fputs(name, stdout);
    json_object_foreach(labels, label, value) {
        putchar(separator);
        print_label(label, json_string_value(value));
        separator = ',';
    }
    fputs(json_object_size(labels) ? "} " : " ", stdout);
    value = json_object_get(sample, "value");
    if (json_is_integer(value))
        printf("%lld\n", (long long)json_integer_value(value));
    else
        printf("%.12g\n", json_number_value(value));
}

void render_metrics(const json_t *report) {
    const char *name;
    json_t *family;
    json_object_foreach((json_t *)report, name, family) {
        const json_t *samples = json_object_get(family, "samples");
        if (json_array_size(samples))
            printf("# HELP %s %s.\n# TYPE %s %s\n", name,
                   json_string_value(json_object_get(family, "help")), name,
                   json_string_value(json_object_get(family, "type")));
        for (size_t i = 0; i < json_array_size(samples); i++)
            print_sample(name, json_array_get(samples, i));
    }
}
