#include "client/cli/inspect.h"

#include <grp.h>
#include <math.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

int run_inspection(latentd_client *client, struct invocation *call, char **json,
                   struct error *err) {
    latentd_error *error = (latentd_error *)err;
    switch (call->command) {
    case STATUS:
        return latentd_status_json(client, json, error);
    case LS:
        return latentd_list_json(client, json, error);
    case SHOW:
        return latentd_show_json(client, call->name, json, error);
    default:
        return (call->values[OPT_DROP_UNREADABLE].given ? latentd_force_repair
                : call->values[OPT_REPAIR].given
                    ? latentd_repair
                    : latentd_verify_json)(client, call->name, json, error);
    }
}

static struct phrase out_of(const json_t *value, long long total) {
    struct phrase out;
    snprintf(out.text, sizeof out.text, "%lld/%lld", (long long)json_integer_value(value), total);
    return out;
}

static struct phrase format_step(const json_t *value, const json_t *row) {
    return number(row, "steps") ? out_of(value, number(row, "steps")) : format_plain(value, row);
}

static struct phrase format_rank(const json_t *value, const json_t *row) {
    return out_of(value, number(row, "data_size"));
}

static struct phrase format_rate(const json_t *value, const json_t *row) {
    struct phrase out;
    snprintf(out.text, sizeof out.text, "%.32s/s", format_size(value, row).text);
    return out;
}

static struct phrase format_seconds(const json_t *value, const json_t *row) {
    (void)row;
    struct phrase out;
    snprintf(out.text, sizeof out.text, "%.2f s", json_number_value(value));
    return out;
}

static struct phrase format_done(const json_t *value, const json_t *row) {
    struct phrase out = {"-"};
    if (number(row, "total"))
        snprintf(out.text, sizeof out.text, "%d%%",
                 (int)(100 * json_number_value(value) / (double)number(row, "total")));
    return out;
}

static struct phrase format_time(const json_t *value, const json_t *row) {
    (void)row;
    struct phrase out = {"-"};
    time_t when = json_integer_value(value);
    struct tm parts;
    if (localtime_r(&when, &parts))
        strftime(out.text, sizeof out.text, "%F %R", &parts);
    return out;
}

static struct phrase format_user(const json_t *value, const json_t *row) {
    const struct passwd *user =
        json_is_integer(value) ? getpwuid((uid_t)json_integer_value(value)) : NULL;
    return user ? format_text(user->pw_name) : format_plain(value, row);
}

/* As `share` takes it. */
static struct phrase format_grantee(const json_t *grant) {
    struct phrase out = plain(grant, "kind");
    if (strcmp(out.text, "user") == 0)
        return format_user(json_object_get(grant, "id"), grant);
    if (strcmp(out.text, "group") == 0) {
        const struct group *group = getgrgid((gid_t)number(grant, "id"));
        snprintf(out.text, sizeof out.text, "@%.300s",
                 (group ? format_text(group->gr_name) : plain(grant, "id")).text);
    }
    return out;
}

static void print_policy(const json_t *dataset) {
    const json_t *shared = json_object_get(dataset, "shared");
    printf("owner        %s\n", format_user(json_object_get(dataset, "owner"), dataset).text);
    printf("shared with  %s", json_array_size(shared) ? "" : "nobody");
    for (size_t i = 0; i < json_array_size(shared); i++)
        printf("%s%s (%s)", i ? ", " : "", format_grantee(json_array_get(shared, i)).text,
               plain(json_array_get(shared, i), "right").text);
    if (number(dataset, "quota_bytes"))
        printf("\ndisk quota   %s, of which %s is taken\n", sized(dataset, "quota_bytes").text,
               sized(dataset, "disk_bytes").text);
    else
        puts("\ndisk quota   none");
}

void render_policy(const json_t *dataset) {
    printf("dataset      %s\n", plain(dataset, "name").text);
    print_policy(dataset);
}

static void print_errors(const json_t *datasets) {
    for (size_t i = 0; i < json_array_size(datasets); i++)
        if (json_object_get(json_array_get(datasets, i), "error"))
            print_wrapped(plain(json_array_get(datasets, i), "error").text, 0);
}

void render_list(const json_t *datasets) {
    if (json_array_size(datasets) == 0) {
        puts("No datasets.");
        return;
    }
    TABLE(datasets, 1, {"DATASET", "name", format_plain}, {"VERSION", "version", format_plain},
          {"SAMPLES", "samples", format_plain}, {"ROWS", "rows", format_plain},
          {"SIZE", "bytes", format_size}, {"ON DISK", "disk_bytes", format_size},
          {"UNCOMMITTED", "uncommitted", format_plain}, {"OWNER", "owner", format_user});
    print_errors(datasets);
}

void render_locations(const json_t *datasets) {
    if (json_array_size(datasets) == 0) {
        puts("No datasets.");
        return;
    }
    TABLE(datasets, 1, {"DATASET", "name", format_plain}, {"VERSION", "version", format_plain},
          {"SIZE", "stored_bytes", format_size}, {"PARTS", "parts", format_plain},
          {"LAYOUT", "layout", format_plain}, {"COMMITTED", "committed_at", format_time});
    print_errors(datasets);
}

/* The mean time of a request, which grows when the network is slow or full. */
static struct phrase format_latency(const json_t *value, const json_t *row) {
    struct phrase out = {"-"};
    if (number(row, "requests"))
        snprintf(out.text, sizeof out.text, "%.0f ms",
                 1000 * json_number_value(value) / (double)number(row, "requests"));
    return out;
}

static struct phrase format_running(const json_t *value, const json_t *row) {
    (void)row;
    return format_text(json_is_true(value) ? "running" : "none");
}

static void print_remotes(const json_t *datasets) {
    json_t *remotes = json_array();
    for (size_t i = 0; i < json_array_size(datasets); i++) {
        json_t *remote = json_object_get(json_array_get(datasets, i), "remote");
        if (remote)
            json_array_append(remotes, remote);
    }
    if (json_array_size(remotes)) {
        putchar('\n');
        TABLE(remotes, 1, {"LOCATION", "location", format_plain},
              {"FETCHED", "fetched_bytes", format_size}, {"REQUESTS", "requests", format_plain},
              {"EACH", "fetch_seconds", format_latency}, {"FETCHER", "has_fetcher", format_running},
              {"CACHED", "cache_bytes", format_size}, {"CACHE SIZE", "cache_size", format_size},
              {"FROM CACHE", "cache_read_bytes", format_size});
    }
    json_decref(remotes);
}

static bool begin_section(const json_t *rows) {
    return json_array_size(rows) && putchar('\n') != EOF;
}

void render_status(const json_t *status) {
    const json_t *memory = json_object_get(status, "memory"),
                 *disk = json_object_get(status, "disk");
    const json_t *streams = json_object_get(status, "streams"),
                 *writers = json_object_get(status, "writers");
    printf("latentd %s, pid %lld, up %.0f s, %lld threads\n", plain(status, "version").text,
           number(status, "pid"), real(status, "uptime_seconds"), number(status, "threads"));
    printf("store    %s\n", plain(status, "store").text);
    printf("socket   %s\n", plain(status, "socket").text);
    printf("memory   %s of the %s budget, and %s private\n", sized(memory, "used_bytes").text,
           sized(memory, "budget_bytes").text, sized(memory, "private_bytes").text);
    printf("windows  %s reserved, %s held; %s served from the page cache\n",
           sized(memory, "reserved_bytes").text, sized(memory, "window_bytes").text,
           sized(memory, "page_cache_bytes").text);
    printf("disk     %s in datasets, %s free, %s read ahead\n", sized(disk, "used_bytes").text,
           sized(disk, "free_bytes").text, sized(disk, "read_bytes").text);
    printf("clients  %zu, with this one\n\n", json_array_size(json_object_get(status, "clients")));
    render_list(json_object_get(status, "datasets"));
    print_remotes(json_object_get(status, "datasets"));
    if (begin_section(streams))
        TABLE(streams, 2, {"STREAM OF", "dataset", format_plain}, {"PID", "pid", format_plain},
              {"STEP", "step", format_step}, {"WAITED", "waited_seconds", format_seconds},
              {"WAITS ON", "bottleneck", format_plain}, {"PATH", "path", format_plain},
              {"RATE", "bytes_per_second", format_rate}, {"RANK", "data_rank", format_rank},
              {"EPOCH", "epoch", format_plain}, {"VERSION", "version", format_plain},
              {"BUFFERS", "ring_bytes", format_size}, {"REPLICA", "replica_role", format_plain},
              {"USER", "uid", format_user});
    if (begin_section(writers))
        TABLE(writers, 1, {"WRITER OF", "dataset", format_plain}, {"PID", "pid", format_plain},
              {"WRITTEN", "bytes", format_size}, {"USER", "uid", format_user});
    if (begin_section(json_object_get(status, "tasks")))
        TABLE(json_object_get(status, "tasks"), 1, {"TASK", "what", format_plain},
              {"DATASET", "dataset", format_plain}, {"DONE", "done", format_done},
              {"TIME", "seconds", format_seconds}, {"CLIENTS", "clients", format_plain});
    putchar('\n');
    TABLE(json_object_get(status, "users"), 1, {"USER", "uid", format_user},
          {"CONNECTIONS", "connections", format_plain}, {"MEMORY", "memory_bytes", format_size},
          {"QUOTA", "memory_quota_bytes", format_size});
}

static void print_following(const json_t *dataset) {
    if (number(dataset, "size_limit_bytes"))
        printf("size limit   %s; %lld samples have been dropped\n",
               sized(dataset, "size_limit_bytes").text, number(dataset, "dropped_samples"));
    if (json_is_true(json_object_get(dataset, "finished")))
        puts("finished     yes");
    size_t i;
    const json_t *cursor;
    json_array_foreach(json_object_get(dataset, "cursors"), i, cursor) {
        printf("cursor       ");
        print_escaped(json_string_value(json_object_get(cursor, "name")));
        if (json_object_get(cursor, "uid"))
            printf(" of uid %lld", number(cursor, "uid"));
        printf(", which expires in %.0f s unless it moves\n", real(cursor, "expires_in_seconds"));
    }
}

static void print_remote(const json_t *dataset) {
    const json_t *remote = json_object_get(dataset, "remote");
    if (!remote)
        return;
    printf("location     %s\n", plain(remote, "location").text);
    if (json_object_get(dataset, "layout"))
        printf("layout       %s, in %lld parts\n", plain(dataset, "layout").text,
               number(dataset, "parts"));
    printf("fetched      %s by this node, in %lld requests", sized(remote, "fetched_bytes").text,
           number(remote, "requests"));
    if (number(remote, "requests"))
        printf(" of %s each",
               format_latency(json_object_get(remote, "fetch_seconds"), remote).text);
    printf("\nlocal cache  %s of %s, which has served %s\n", sized(remote, "cache_bytes").text,
           sized(remote, "cache_size").text, sized(remote, "cache_read_bytes").text);
}

static struct phrase format_saved(const json_t *decoded, const json_t *field) {
    struct phrase phrase;
    double all = json_number_value(decoded), saved = fmax(all - real(field, "bytes"), 0);
    snprintf(phrase.text, sizeof phrase.text, "%.20s (%.0f%%)", phrase_size((uint64_t)saved).text,
             all > 0 ? 100 * saved / all : 0);
    return phrase;
}

static struct phrase format_loss(const json_t *value, UNUSED const json_t *field) {
    struct phrase phrase = {"-"};
    if (json_is_number(value))
        snprintf(phrase.text, sizeof phrase.text, "%.1e", json_number_value(value));
    return phrase;
}

void print_encoded_fields(const json_t *fields) {
    json_t *encoded = json_array();
    for (size_t i = 0; i < json_array_size(fields); i++)
        if (json_object_get(json_array_get(fields, i), "encoding"))
            json_array_append(encoded, json_array_get(fields, i));
    if (json_array_size(encoded)) {
        putchar('\n');
        TABLE(encoded, 1, {"FIELD", "name", format_plain}, {"ENCODING", "encoding", format_plain},
              {"SAVES", "decoded_bytes", format_saved},
              {"UNEXPLAINED VARIANCE", "unexplained_variance", format_loss});
    }
    json_decref(encoded);
}

/* An axis that differs between samples is a range. */
static struct phrase format_shape(const json_t *least, const json_t *field) {
    const json_t *most = json_object_get(field, "max_shape");
    struct phrase axes = {""}, out = {"-"};
    for (size_t i = 0; i < json_array_size(least); i++) {
        long long low = json_integer_value(json_array_get(least, i)),
                  high = json_integer_value(json_array_get(most, i));
        char axis[48];
        snprintf(axis, sizeof axis, low == high ? "%lld" : "%lld-%lld", low, high);
        phrase_list_add(&axes, axis);
    }
    if (least)
        snprintf(out.text, sizeof out.text, "[%.300s]", axes.text);
    return out;
}

static void print_omissions(const json_t *dataset) {
    const json_t *failed = json_object_get(dataset, "failed");
    if (number(dataset, "left_out_count"))
        printf("\nFills have left out %lld keys on purpose.\n", number(dataset, "left_out_count"));
    if (begin_section(failed))
        TABLE(failed, 1, {"FAILED KEY", "key", format_plain}, {"CAUSE", "error", format_plain});
    print_unlisted(number(dataset, "failed_count"), failed);
}

void render_show(const json_t *dataset) {
    char *fingerprint = json_dumps(json_object_get(dataset, "fingerprint"), JSON_SORT_KEYS);
    printf("dataset      %s%s\n", plain(dataset, "name").text,
           json_is_true(json_object_get(dataset, "mock")) ? " (a mock)" : "");
    printf("version      %lld%s\n", number(dataset, "version"),
           number(dataset, "version") ? "" : " (nothing is committed yet)");
    printf("digest       %s\n", plain(dataset, "digest").text);
    printf("fingerprint  ");
    print_escaped(fingerprint ? fingerprint : "none");
    free(fingerprint);
    printf("\nkeys         %s\n", plain(dataset, "key_kind").text);
    printf("samples      %lld, with %lld rows\n", number(dataset, "samples"),
           number(dataset, "rows"));
    printf("size         %s, and %s on disk\n", sized(dataset, "bytes").text,
           sized(dataset, "disk_bytes").text);
    printf("uncommitted  %lld\n", number(dataset, "uncommitted"));
    print_policy(dataset);
    print_remote(dataset);
    print_following(dataset);
    if (json_is_true(json_object_get(dataset, "compact_would_help")))
        printf(
            "advice       `latentctl compact` would %sfree up to %s%s\n",
            json_is_true(json_object_get(dataset, "scattered")) ? "speed up reading from disk, and "
                                                                : "",
            sized(dataset, "unused_bytes").text,
            json_array_size(json_object_get(dataset, "versions")) > 1 ? ", with --drop-old-versions"
                                                                      : "");
    putchar('\n');
    TABLE(json_object_get(dataset, "fields"), 1, {"FIELD", "name", format_plain},
          {"DTYPE", "dtype", format_plain}, {"SHAPE", "min_shape", format_shape},
          {"ROWS", "rows", format_plain}, {"SIZE", "bytes", format_size});
    if (number(dataset, "shapes_seen") < number(dataset, "samples"))
        printf("The shapes are those of the first %lld samples.\n", number(dataset, "shapes_seen"));
    print_encoded_fields(json_object_get(dataset, "fields"));
    print_omissions(dataset);
    putchar('\n');
    TABLE(json_object_get(dataset, "versions"), 1, {"VERSION", "version", format_plain},
          {"COMMITTED", "committed_at", format_time}, {"SAMPLES", "samples", format_plain},
          {"SIZE", "bytes", format_size}, {"DIGEST", "digest", format_plain});
}

void render_verify(const json_t *report) {
    const json_t *damaged = json_object_get(report, "damaged");
    long long count = number(report, "damaged_count"),
              old = number(report, "damaged_in_old_versions");
    if (count)
        TABLE(damaged, 1, {"DAMAGED KEY", "key", format_plain},
              {"SINCE VERSION", "version", format_plain}, {"CAUSE", "error", format_plain});
    print_unlisted(count, damaged);
    printf("%s: checked %lld samples, %s: ", plain(report, "name").text, number(report, "samples"),
           sized(report, "bytes").text);
    bool repaired = json_is_true(json_object_get(report, "repaired"));
    long long unreadable = number(report, "unreadable_count");
    if (repaired)
        printf("%lld damaged. Version %lld is without them, and `fill` will encode them again.\n",
               number(report, "dropped_count"), number(report, "version"));
    if (unreadable && !json_is_true(json_object_get(report, "ok")))
        printf("%lld cannot be read, and may be intact. Put their files back, or give them up with "
               "--repair --drop-unreadable.\n",
               unreadable);
    if (repaired || (count && count == unreadable))
        return;
    if (count)
        printf("%lld damaged. Write them again with `replace`, or drop them with --repair.\n",
               count - unreadable);
    else if (!json_is_true(json_object_get(report, "digest_ok")))
        puts("the index does not add up to the version's digest; --repair keeps what is there.");
    else if (old)
        printf("the newest version is intact; %lld that only older versions hold are damaged.\n",
               old);
    else
        puts("all intact.");
}
