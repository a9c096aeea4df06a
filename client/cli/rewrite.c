/* `compact` and `shuffle`, with their progress on standard error. */
#include "client/cli/commands.h"
#include "proto/clock.h"
#include "proto/text.h"

#include <stdio.h>
#include <unistd.h>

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
