/* Compacting and shuffling. Each runs for as long as its own connection stays open. */
#include "client/lib/core/client.h"
#include "proto/bounds.h"

struct dial {
    latentd_client *client;
    struct connection conn;
};

static int dial_once(void *context, struct error *err) {
    struct dial *dial = context;
    return client_dial(dial->client, &dial->conn, err);
}

static int await_report(struct connection *conn, Wire__Rewrite *rewrite,
                        const latentd_rewrite_options *options, char **json, struct error *err) {
    Wire__Follow more = WIRE__FOLLOW__INIT;
    Wire__Request request = WIRE_REQUEST(REWRITE, rewrite, rewrite);
    for (;; request = WIRE_REQUEST(FOLLOW, follow, &more)) {
        Wire__Reply *reply;
        TRY(connection_call(conn, &request, WIRE__REPLY__BODY_PROGRESS, &reply, err));
        const Wire__Progress *progress = reply->progress;
        bool over = progress->report.len > 0;
        if (options->on_progress)
            options->on_progress(options->context, progress->done, progress->total);
        if (over)
            *json = wire_copy_text(progress->report);
        frame_free_message(reply);
        if (over)
            return *json ? CODE_OK : FAIL_MEMORY(err);
    }
}

static int run(latentd_client *client, const char *name, Wire__Rewrite *rewrite,
               const latentd_rewrite_options *options, char **json, struct error *err) {
    struct dial dial = {.client = client};
    rewrite->name = wire_text(name);
    rewrite->memory = options->memory;
    TRY(client_retry(client, dial_once, &dial, err));
    int code = await_report(&dial.conn, rewrite, options, json, err);
    connection_hang_up(&dial.conn);
    if (code == CODE_UNAVAILABLE)
        error_prefix(err, "the work is either whole or undone, as `latentctl ls` will show");
    return code;
}

latentd_status latentd_compact(latentd_client *client, const char *name,
                               const latentd_rewrite_options *given, char **json,
                               latentd_error *error) {
    latentd_rewrite_options options = {0};
    if (given)
        TRY(public_copy_struct(&options, sizeof options, given, internal(error)));
    Wire__Rewrite__Compact compact = WIRE__REWRITE__COMPACT__INIT;
    Wire__Rewrite rewrite = WIRE__REWRITE__INIT;
    compact.drop_old_versions = options.drop_old_versions;
    rewrite.kind_case = WIRE__REWRITE__KIND_COMPACT;
    rewrite.compact = &compact;
    return run(client, name, &rewrite, &options, json, internal(error));
}

latentd_status latentd_shuffle(latentd_client *client, const char *name, const char *new_name,
                               const latentd_rewrite_options *given, char **json,
                               latentd_error *error) {
    latentd_rewrite_options options = {0};
    if (given)
        TRY(public_copy_struct(&options, sizeof options, given, internal(error)));
    ProtobufCBinaryData fields[MAX_FIELDS + 1]; /* One too many, for the daemon to refuse. */
    Wire__Rewrite__Shuffle shuffle = WIRE__REWRITE__SHUFFLE__INIT;
    Wire__Rewrite rewrite = WIRE__REWRITE__INIT;
    shuffle.new_name = wire_text(new_name);
    shuffle.seed = options.seed;
    shuffle.fields = fields;
    for (; shuffle.n_fields < min_u64(options.field_count, COUNT_OF(fields)); shuffle.n_fields++)
        fields[shuffle.n_fields] = wire_text(options.fields[shuffle.n_fields]);
    rewrite.kind_case = WIRE__REWRITE__KIND_SHUFFLE;
    rewrite.shuffle = &shuffle;
    return run(client, name, &rewrite, &options, json, internal(error));
}
