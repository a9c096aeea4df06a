#include "client/cli/manage.h"

#include "proto/clock.h"

#include <string.h>
#include <unistd.h>

int run_remove(latentd_client *client, struct invocation *call, char **json, struct error *err) {
    TRY((call->values[OPT_FORCE].given ? latentd_force_remove_dataset : latentd_remove_dataset)(
        client, call->name, (latentd_error *)err));
    return public_give_json(json_pack("{ss}", "removed", call->name), json, err);
}

int run_rename(latentd_client *client, struct invocation *call, char **json, struct error *err) {
    if (strchr(call->name, '/') || strchr(call->new_name, '/'))
        return FAIL(err, CODE_INVALID,
                    "a location cannot be renamed; `copy` it, and `rm` the old one");
    TRY(latentd_rename_dataset(client, call->name, call->new_name, (latentd_error *)err));
    return public_give_json(json_pack("{ss ss}", "renamed", call->name, "name", call->new_name),
                            json, err);
}

void render_renamed(const json_t *report) {
    printf("Renamed %s to %s.\n", plain(report, "renamed").text, plain(report, "name").text);
}

int run_share(latentd_client *client, struct invocation *call, char **json, struct error *err) {
    static const enum option_id by_right[] = {[LATENTD_RIGHT_NONE] = OPT_REVOKE,
                                              [LATENTD_RIGHT_READ] = OPT_READ,
                                              [LATENTD_RIGHT_WRITE] = OPT_WRITE};
    latentd_grant grants[MAX_GRANTS + 1]; /* One too many, for the library to refuse. */
    size_t count = 0;
    for (latentd_right right = 0; right < COUNT_OF(by_right); right++)
        for (char *rest = call->values[by_right[right]].text; rest && count < COUNT_OF(grants);)
            grants[count++] = (latentd_grant){strsep(&rest, ","), right};
    return latentd_share(client, call->name, grants, count, json, (latentd_error *)err);
}

int run_release(latentd_client *client, struct invocation *call, char **json, struct error *err) {
    TRY(latentd_release_cursor(client, call->name, call->new_name, (latentd_error *)err));
    return public_give_json(json_pack("{ss ss}", "name", call->name, "released", call->new_name),
                            json, err);
}

int run_quota(latentd_client *client, struct invocation *call, char **json, struct error *err) {
    return latentd_set_quota(client, call->name, call->quota_bytes, json, (latentd_error *)err);
}

#define LOG_PERIOD (10 * SECOND) /* Between lines, where one cannot be drawn over. */

struct meter {
    uint64_t started_at, shown_at;
    bool on_terminal, drawn;
};

static void show_progress(void *context, uint64_t done, uint64_t total) {
    struct meter *meter = context;
    uint64_t now = clock_now();
    if (!total || (!meter->on_terminal && now - meter->shown_at < LOG_PERIOD))
        return;
    double seconds = (double)(now - meter->started_at) / (double)SECOND;
    fprintf(stderr, "%s%.1f%% after %.0f s", meter->on_terminal ? "\r\033[K" : "",
            100 * (double)done / (double)total, seconds);
    if (done && done < total)
        fprintf(stderr, ", about %.0f s left", seconds * (double)(total - done) / (double)done);
    fputs(meter->on_terminal ? "" : "\n", stderr);
    meter->shown_at = now;
    meter->drawn = meter->on_terminal;
}

int run_rewrite(latentd_client *client, struct invocation *call, char **json, struct error *err) {
    struct meter meter = {clock_now(), clock_now(), isatty(STDERR_FILENO), false};
    struct names fields;
    split_names(call->values[OPT_FIELDS].text, &fields);
    latentd_rewrite_options options = {.struct_size = sizeof options,
                                       .drop_old_versions = call->values[OPT_DROP_OLD].given,
                                       .memory = call->values[OPT_MEMORY].number,
                                       .seed = call->values[OPT_SEED].number,
                                       .fields = fields.items,
                                       .field_count = fields.count,
                                       .on_progress = show_progress,
                                       .context = &meter};
    latentd_error *error = (latentd_error *)err;
    int code = call->command == COMPACT
                   ? latentd_compact(client, call->name, &options, json, error)
                   : latentd_shuffle(client, call->name, call->new_name, &options, json, error);
    if (meter.drawn)
        fputs("\r\033[K", stderr);
    return code;
}

void render_released(const json_t *report) {
    printf("Released cursor %s of %s.\n", plain(report, "released").text,
           plain(report, "name").text);
}

void render_removed(const json_t *report) {
    printf("Removed %s.\n", plain(report, "removed").text);
}

static struct phrase format_kind(const json_t *value, const json_t *row) {
    (void)row;
    return format_text(json_is_true(value) ? "view" : "version");
}

void render_compacted(const json_t *report) {
    const json_t *dropped = json_object_get(report, "dropped");
    long long count = number(report, "dropped_count"),
              streams = number(report, "streams_on_old_files");
    if (count)
        TABLE(dropped, 1, {"DROPPED", "view", format_kind}, {"NUMBER", "version", format_plain},
              {"DIGEST", "digest", format_plain});
    print_unlisted(count, dropped);
    printf("Compacted %s from %s to %s.\n", plain(report, "name").text,
           sized(report, "disk_bytes_before").text, sized(report, "disk_bytes").text);
    if (streams)
        printf("The old files are freed when their %lld loaders close.\n", streams);
}
