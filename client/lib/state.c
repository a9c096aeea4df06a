/* Saved states. A state names the data by its digest, not by dataset name or version number, which
 * may differ between nodes that hold the same samples. Released states must keep loading. */
#include "client/lib/stream.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STATE_FORMAT 1

static struct phrase hex(ProtobufCBinaryData bytes) {
    return phrase_hex(bytes.data, bytes.len);
}

/* What the user chose. The seed is stored as a signed number, which every JSON reader can hold. */
static json_t *settings_json(const latentd_stream *stream) {
    const Wire__OpenStream *request = stream->request;
    return json_pack("{ss sI sI sb sb sI}", "kind", "rows", "global_batch_size",
                     (json_int_t)request->rows->global_batch, "seed", (json_int_t)request->seed,
                     "shuffle", request->shuffle, "drop_last", request->drop_last, "window",
                     (json_int_t)request->rows->window_bytes);
}

/* What that came to on a version of the data. */
static json_t *plan_json(const struct feed *feed) {
    const Wire__Stream *plan = ring_plan(feed->ring);
    return json_pack("{ss ss ss si sI sI}", "digest", hex(plan->dataset->digest).text, "keys",
                     hex(plan->keys_hash).text, "ignore", hex(plan->ignore_hash).text, "order",
                     (int)plan->order_version, "eligible", (json_int_t)plan->eligible, "steps",
                     (json_int_t)plan->steps);
}

latentd_status latentd_stream_save(const latentd_stream *stream, uint64_t step, char **json,
                                   latentd_error *error) {
    const latentd_stream_info *info = &stream->info;
    if (step != LATENTD_CURRENT_STEP && step > info->steps)
        return FAIL(internal(error), CODE_INVALID,
                    "there is no step %" PRIu64 " in an epoch of %" PRIu64, step, info->steps);
    json_t *state =
        json_pack("{si sI sI}", "latentd_state", STATE_FORMAT, "epoch", (json_int_t)info->epoch,
                  "step", (json_int_t)(step == LATENTD_CURRENT_STEP ? info->step : step));
    int failed = json_object_update_new(state, settings_json(stream));
    failed |= json_object_update_new(state, plan_json(stream->feed));
    char *text = failed ? NULL : json_dumps(state, JSON_COMPACT);
    json_decref(state);
    if (!text)
        return FAIL_MEMORY(internal(error));
    *json = text;
    return CODE_OK;
}

static struct phrase shown(const json_t *value) {
    struct phrase out;
    char *text = json_dumps(value, JSON_ENCODE_ANY);
    const char *plain = !text ? "missing" : strcmp(text, "\"\"") == 0 ? "not set" : text;
    text_escape(out.text, 48, plain, strlen(plain));
    free(text);
    return out;
}

/* Frees `ours`. */
static int compare(json_t *ours, const json_t *state, const char *advice, struct error *err) {
    if (!ours)
        return FAIL_MEMORY(err);
    struct phrase differences = {""};
    const char *name;
    json_t *value;
    json_object_foreach(ours, name, value) {
        char line[160];
        const json_t *saved = json_object_get(state, name);
        snprintf(line, sizeof line, "%.20s is %.48s in the state and %.48s here", name,
                 shown(saved).text, shown(value).text);
        if (!json_equal(value, saved))
            phrase_list_add(&differences, line);
    }
    json_decref(ours);
    if (*differences.text)
        return FAIL(err, CODE_CONFLICT, "the state does not fit this loader: %s; %s",
                    differences.text, advice);
    return CODE_OK;
}

static int compare_settings(const latentd_stream *stream, const json_t *state, struct error *err) {
    uint64_t saved = (uint64_t)json_integer_value(json_object_get(state, "global_batch_size"));
    uint32_t ranks = stream->request->data_size;
    char advice[160] = "make the loader with the settings of the state";
    if (saved != stream->info.global_batch_size && saved % ranks)
        snprintf(advice, sizeof advice,
                 "resume on a number of data ranks that divides %" PRIu64 ", not on %u", saved,
                 ranks);
    else if (saved != stream->info.global_batch_size && stream->sized_per_rank)
        snprintf(advice, sizeof advice, "on %u data ranks, use batch_size=%" PRIu64, ranks,
                 saved / ranks);
    return compare(settings_json(stream), state, advice, err);
}

static bool parse_digest(const char *text, struct hash *digest) {
    if (!text || strlen(text) != 2 * sizeof digest->bytes || text[strspn(text, "0123456789abcdef")])
        return false;
    for (size_t i = 0; i < HASH_BYTES; i++)
        digest->bytes[i] = (uint8_t)strtoul((char[]){text[2 * i], text[2 * i + 1], '\0'}, NULL, 16);
    return true;
}

struct older {
    latentd_stream *stream;
    struct pin pin;
    struct feed *feed;
};

static int open_older(void *context, struct error *err) {
    struct older *older = context;
    int code = feed_open(older->stream, &older->pin, &older->feed, err);
    if (code != CODE_NOT_FOUND && code != CODE_INVALID)
        return code;
    error_prefix(err, "the state is of other data than this loader's, whose digest is %s",
                 hex(ring_plan(older->stream->feed->ring)->dataset->digest).text);
    if (err)
        err->code = CODE_CONFLICT;
    return CODE_CONFLICT;
}

static int load(latentd_stream *stream, json_t *state, struct error *err) {
    json_int_t format = json_integer_value(json_object_get(state, "latentd_state")), epoch, step,
               steps;
    struct older older = {.stream = stream};
    const char *digest;
    if (format > STATE_FORMAT)
        return FAIL(err, CODE_PROTOCOL,
                    "the state has format %lld, and this client reads %d; upgrade it",
                    (long long)format, STATE_FORMAT);
    if (format < 1 ||
        json_unpack(state, "{sI sI sI ss}", "epoch", &epoch, "step", &step, "steps", &steps,
                    "digest", &digest) != 0 ||
        !parse_digest(digest, &older.pin.digest) || epoch < 0 || epoch == INT64_MAX || step < 0 ||
        step > steps)
        return FAIL(err, CODE_INVALID, "this is not a state that a latentd loader saved");
    TRY(compare_settings(stream, state, err));

    older.pin.steps = (uint64_t)steps;
    if (strcmp(digest, hex(ring_plan(stream->feed->ring)->dataset->digest).text) != 0 ||
        (stream->request->max_steps && older.pin.steps != stream->info.steps))
        TRY(client_persist(stream->client, open_older, &older, err));
    int code =
        compare(plan_json(older.feed ? older.feed : stream->feed), state,
                "give the loader the `keys`, `ignore` and rows that the state was saved with", err);
    if (code == CODE_OK && older.feed)
        stream_adopt(stream, older.feed);
    else
        feed_close(older.feed);
    TRY(code);
    return latentd_seek(stream, (uint64_t)epoch, (uint64_t)step, (latentd_error *)err);
}

latentd_status latentd_stream_load(latentd_stream *stream, const char *json, latentd_error *error) {
    json_t *state = json ? json_loads(json, 0, NULL) : NULL;
    int code = load(stream, state, internal(error));
    json_decref(state);
    return code;
}
