/* Saved states. A state names the data by its digest, not by dataset name or version number, which
 * may differ between nodes that hold the same samples. Released states must keep loading. */
#include "client/lib/dataset/dataset.h"
#include "client/lib/dataset/mixture.h"
#include "client/lib/stream/bucket_sizes.h"
#include "client/lib/stream/stream.h"
#include "proto/json.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STATE_FORMAT 1

static struct phrase hex(ProtobufCBinaryData bytes) {
    return phrase_hex(bytes.data, bytes.len);
}

static bool is_packs(const latentd_stream *stream) {
    return stream->request->kind_case == WIRE__OPEN_STREAM__KIND_PACKS;
}

static const char *size_name(const latentd_stream *stream) {
    return is_packs(stream) ? "packs_per_step" : "global_batch_size";
}

/* What a state has under that name: 0 if each bucket has its own size. */
static uint64_t step_size(const latentd_stream *stream) {
    return stream->size_of_bucket ? 0 : stream->info.global_batch_size;
}

static const char *kind_name(const latentd_stream *stream) {
    bool rows = stream->request->kind_case == WIRE__OPEN_STREAM__KIND_ROWS;
    return stream_follows(stream) ? "followed rows"
           : rows                 ? "rows"
           : is_packs(stream)     ? "packs"
                                  : "samples";
}

/* Frees both unless it succeeds. */
static json_t *merged(json_t *object, json_t *more) {
    if (json_object_update_new(object, more) == 0)
        return object;
    json_decref(object);
    return NULL;
}

/* What the user chose. The seed is stored as a signed number, which every JSON reader can hold. */
static json_t *settings_json(const latentd_stream *stream, uint64_t global_batch) {
    const Wire__OpenStream *request = stream->request;
    const Wire__OpenStream__Packs *packs = request->packs;
    uint64_t window = request->kind_case == WIRE__OPEN_STREAM__KIND_ROWS
                          ? request->rows->window_bytes
                      : is_packs(stream) ? packs->window_bytes
                                         : request->samples->window_bytes;
    json_t *settings =
        json_pack("{ss sI sI sb sb sI}", "kind", kind_name(stream), size_name(stream),
                  (json_int_t)global_batch, "seed", (json_int_t)request->seed, "shuffle",
                  request->shuffle, "drop_last", request->drop_last, "window", (json_int_t)window);
    if (request->block)
        settings = merged(settings, json_pack("{sI}", "block", (json_int_t)request->block));
    if (request->mixture)
        settings =
            merged(settings, json_pack("{so}", "weights", mixture_weights_json(request->mixture)));
    if (request->mixture && request->mixture->repeats > 1)
        settings =
            merged(settings, json_pack("{sI}", "repeats", (json_int_t)request->mixture->repeats));
    if (!is_packs(stream))
        return settings;
    return merged(settings,
                  json_pack("{sI sI sI sI sb}", "max_tokens", (json_int_t)packs->max_tokens,
                            "effective_batch_size", (json_int_t)packs->effective_batch,
                            "max_samples", (json_int_t)packs->max_samples, "balance",
                            (json_int_t)packs->attention_parity, "padded", packs->padded));
}

/* What that came to on a version of the data. Its steps are global ones. */
static json_t *plan_json(const latentd_stream *stream, const struct session *session) {
    const Wire__Stream *plan = ring_plan(session->ring);
    bool rows = stream->request->kind_case == WIRE__OPEN_STREAM__KIND_ROWS;
    json_t *json =
        json_pack("{ss ss ss si sI sI}", "digest", session_digest(session).text, "keys",
                  hex(plan->keys_hash).text, rows ? "ignore" : "shapes",
                  hex(rows ? plan->ignore_hash : plan->shapes_hash).text, "order",
                  (int)plan->order_version, "eligible", (json_int_t)plan->eligible, "steps",
                  (json_int_t)(plan->steps / session_batches_per_step(stream, session)));
    if (plan->layout_hash.len)
        json = merged(json, json_pack("{ss}", "layout", hex(plan->layout_hash).text));
    if (stream->size_of_bucket)
        json = merged(json, json_pack("{so}", "bucket_sizes", bucket_sizes_json(plan)));
    if (session->mixture)
        return merged(json, json_pack("{so}", "sources", mixture_digests_json(session->mixture)));
    return stream_follows(stream)
               ? merged(json, json_pack("{sI}", "start", (json_int_t)plan->log_start))
               : json;
}

latentd_status latentd_stream_plan_json(const latentd_stream *stream, char **json,
                                        latentd_error *error) {
    const Wire__Stream *plan = ring_plan(stream->session->ring);
    const latentd_stream_info *info = &stream->info;
    Wire__Reply *preview = NULL;
    if (stream->request->kind_case == WIRE__OPEN_STREAM__KIND_ROWS && !stream_follows(stream))
        TRY(stream_preview(stream, &preview, internal(error)));
    ProtobufCBinaryData details = preview ? preview->json : plan->report;
    json_t *report = json_pack(
        "{ss ss sI sI sI sI sI sI sI sI sI}", "kind", kind_name(stream), "digest", info->digest,
        "steps", (json_int_t)(info->steps / info->batches_per_step), "batches",
        (json_int_t)info->steps, size_name(stream), (json_int_t)info->global_batch_size,
        "data_size", (json_int_t)stream->request->data_size, "eligible", (json_int_t)info->eligible,
        "dropped", (json_int_t)info->dropped, "skipped", (json_int_t)info->skipped, "ring_bytes",
        (json_int_t)plan->slot_bytes * plan->slots + RING_HEADER_BYTES, "window_bytes",
        (json_int_t)plan->window_need);
    if (plan->block_bytes)
        report = merged(report, json_pack("{sI}", "block_bytes", (json_int_t)plan->block_bytes));
    if (stream_follows(stream))
        report = merged(report, json_pack("{sn sn sn}", "steps", "batches", "eligible"));
    if (details.len)
        report = merged(report, json_loadb((const char *)details.data, details.len, 0, NULL));
    if (stream->session->mixture) {
        json_t *parts = mixture_plan_json(stream->session->mixture, plan,
                                          json_object_get(report, "served_by_dataset"));
        json_object_del(report, "served_by_dataset");
        report = merged(report, json_pack("{so}", "mixture", parts));
    }
    frame_free_message(preview);
    return public_give_json(report, json, internal(error));
}

/* Between two steps, a state says nothing of the mesh that saved it. */
latentd_status latentd_stream_save(const latentd_stream *stream, uint64_t step, char **json,
                                   latentd_error *error) {
    const latentd_stream_info *info = &stream->info;
    if (step != LATENTD_CURRENT_STEP && step > info->steps)
        return FAIL(internal(error), CODE_INVALID,
                    "there is no step %" PRIu64 " in an epoch of %" PRIu64, step, info->steps);
    step = step == LATENTD_CURRENT_STEP ? info->step : step;
    json_int_t parts = (json_int_t)info->batches_per_step, part = (json_int_t)step % parts;
    json_t *state = json_pack("{si sI sI}", "latentd_state", STATE_FORMAT, "epoch",
                              (json_int_t)info->epoch, "step", (json_int_t)step / parts);
    if (is_packs(stream))
        state = merged(state, json_pack("{sI sI}", "part", part, "parts", part ? parts : 0));
    state = merged(state, settings_json(stream, step_size(stream)));
    ProtobufCBinaryData lineage = ring_plan(stream->session->ring)->dataset->lineage;
    if (lineage.len == (size_t)3 * HASH_BYTES)
        state = merged(
            state, json_pack("{ss++++}", "join", phrase_hex(lineage.data, HASH_BYTES).text, ",",
                             phrase_hex(lineage.data + HASH_BYTES, HASH_BYTES).text, ",",
                             phrase_hex(lineage.data + (size_t)2 * HASH_BYTES, HASH_BYTES).text));
    return public_give_json(merged(state, plan_json(stream, stream->session)), json,
                            internal(error));
}

static struct phrase shown(const json_t *value) {
    struct phrase out;
    char *text = json_to_text(value, JSON_ENCODE_ANY);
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

static int compare_settings(const latentd_stream *stream, const json_t *state, uint64_t saved,
                            struct error *err) {
    uint32_t ranks = stream->request->data_size;
    uint64_t ours = step_size(stream);
    char advice[160] = "make the loader with the settings of the state";
    TRY(compare(json_pack("{ss}", "kind", kind_name(stream)), state, advice, err));
    if (!stream->request->block && json_object_get(state, "block"))
        return compare(json_pack("{ss}", "block", ""), state, advice, err);
    if (saved != ours && saved % ranks)
        snprintf(advice, sizeof advice,
                 "resume on a number of data ranks that divides %" PRIu64 ", not on %u", saved,
                 ranks);
    else if (saved && stream->adopts_packs)
        ours = saved;
    else if (saved && saved != ours && stream->sized_per_rank)
        snprintf(advice, sizeof advice, "on %u data ranks, use batch_size=%" PRIu64, ranks,
                 saved / ranks);
    return compare(settings_json(stream, ours), state, advice, err);
}

static json_int_t integer(const json_t *state, const char *name) {
    return json_integer_value(json_object_get(state, name));
}

/* Other ranks would have taken other packs of the step, so nothing of it could count as done. */
static int check_part(const latentd_stream *stream, const json_t *state, uint64_t global_batch,
                      struct error *err) {
    json_int_t part = integer(state, "part"), parts = integer(state, "parts");
    if (part && (!is_packs(stream) || (uint64_t)parts != global_batch / stream->request->data_size))
        return FAIL(
            err, CODE_CONFLICT,
            "the state was saved after %lld of each rank's %lld packs of a step, so it fits "
            "only %lld data ranks; save when a batch ends its step, or set the state's "
            "\"part\" to 0 to begin that step again",
            (long long)part, (long long)parts, (long long)global_batch / parts);
    return CODE_OK;
}

/* From the state's data to the stream's own, over all its datasets. */
struct key_changes {
    uint64_t added, removed;
};

struct listing {
    latentd_dataset *dataset;
    struct buffer keys;
};

/* One dataset: what the stream was opened on, the whole version of that, and the state's data. */
struct comparison {
    struct listing own, whole, saved;
    uint64_t shared;   /* The state's keys that are the stream's own too. */
    uint64_t left_out; /* Those that only the whole version has. */
};

static int listing_open(struct listing *listing, latentd_client *client, Wire__DatasetRef reference,
                        ProtobufCBinaryData digest, struct error *err) {
    reference.digest = digest;
    reference.view = false;
    struct phrase name;
    snprintf(name.text, sizeof name.text, "%.*s", (int)reference.name.len, reference.name.data);
    TRY(dataset_request(client, name.text, &WIRE_REQUEST(DESCRIBE, describe, &reference),
                        &listing->dataset, err));
    return dataset_fetch_keys(listing->dataset, &listing->keys, err);
}

static void listing_close(struct listing *listing) {
    latentd_dataset_close(listing->dataset);
    buffer_free(&listing->keys);
}

static uint64_t count_shared(const struct listing *a, const struct listing *b) {
    uint32_t kind = dataset_key_kind(a->dataset);
    struct key left = {a->keys.data, a->keys.size}, right = {b->keys.data, b->keys.size}, x, y;
    uint64_t shared = 0;
    for (int order = 0; (order > 0 || key_list_pop(kind, &left, &x)) &&
                        (order < 0 || key_list_pop(kind, &right, &y));) {
        order = key_compare(x, y);
        shared += order == 0;
    }
    return shared;
}

static bool same_bytes(ProtobufCBinaryData a, ProtobufCBinaryData b) {
    return key_compare((struct key){a.data, a.len}, (struct key){b.data, b.len}) == 0;
}

/* A fill's list of keys grows and shrinks from run to run without making a version, so its views
 * are older data to each other, and so are joins of the same datasets. But a list that lacks most
 * of the state's keys is another split. */
static int check_overlap(const struct comparison *comparison, bool filled, struct error *err) {
    const latentd_dataset_info *own = &comparison->own.dataset->info,
                               *whole = &comparison->whole.dataset->info,
                               *saved = &comparison->saved.dataset->info;
    if (!same_bytes(comparison->own.dataset->reply->dataset->sides_id,
                    comparison->saved.dataset->reply->dataset->sides_id))
        return FAIL(err, CODE_CONFLICT,
                    "in the state, dataset %s is joined with other datasets than in this loader; "
                    "make the loader from the datasets that the state was saved with",
                    quote(own->name).text);
    bool listed = own->is_join || (filled && own->samples < whole->samples);
    bool same_version =
        saved->version == whole->version || strcmp(saved->digest, whole->digest) == 0;
    if (listed ? comparison->left_out <= saved->samples / 2
               : !comparison->left_out && !same_version)
        return CODE_OK;
    return FAIL(err, CODE_CONFLICT,
                "the state is of another selection of dataset %s: it has %" PRIu64
                " samples, of which this loader leaves out %" PRIu64 ", and lacks %" PRIu64
                " of this loader's %" PRIu64
                "; load the state that this loader saved, or make the loader with the keys that "
                "the state was saved with",
                quote(own->name).text, saved->samples, saved->samples - comparison->shared,
                own->samples - comparison->shared, own->samples);
}

static int compare_keys(struct comparison *comparison, const latentd_stream *stream, size_t part,
                        const Wire__DatasetRef *own, ProtobufCBinaryData own_digest,
                        ProtobufCBinaryData saved_digest, struct key_changes *changes,
                        struct error *err) {
    TRY(listing_open(&comparison->own, stream->client, *own, own_digest, err));
    TRY(listing_open(&comparison->whole, stream->client, *own, wire_bytes(NULL, 0), err));
    TRY(listing_open(&comparison->saved, stream->client, *own, saved_digest, err));
    comparison->shared = count_shared(&comparison->saved, &comparison->own);
    /* With `keys`, both serve just those. */
    if (stream->request->key_kind == KEY_NONE) {
        comparison->left_out =
            count_shared(&comparison->saved, &comparison->whole) - comparison->shared;
        changes->added += comparison->own.dataset->info.samples - comparison->shared;
        changes->removed += comparison->saved.dataset->info.samples - comparison->shared;
    }
    return check_overlap(comparison, stream->filled[part], err);
}

/* Tells a state of older data from one of another selection, such as the training split's in the
 * validation loader, which is CODE_CONFLICT. A state has only digests, so the keys come from the
 * daemon. `saved` was opened on the state's data. */
static int check_selection(const latentd_stream *stream, const struct session *saved,
                           struct key_changes *changes, struct error *err) {
    const Wire__Mixture *mixture = stream->request->mixture;
    for (size_t i = 0; i < (mixture ? mixture->n_parts : 1); i++) {
        const Wire__DatasetRef *own =
            mixture ? mixture->parts[i]->dataset : stream->request->dataset;
        ProtobufCBinaryData ours =
            mixture ? own->digest : wire_bytes(&stream->own.digest, HASH_BYTES);
        ProtobufCBinaryData theirs = mixture ? saved->mixture->parts[i]->dataset->digest
                                             : ring_plan(saved->ring)->dataset->digest;
        if (same_bytes(ours, theirs))
            continue;
        struct comparison comparison = {0};
        int code = compare_keys(&comparison, stream, i, own, ours, theirs, changes, err);
        listing_close(&comparison.own);
        listing_close(&comparison.whole);
        listing_close(&comparison.saved);
        TRY(code);
    }
    return CODE_OK;
}

/* What a state says, and what is opened to check it. */
struct resume {
    struct data_ref ref;
    uint64_t epoch, step, part;
    struct session *session; /* NULL if the stream's will do. */
    struct key_changes changes;
};

/* Takes the text of a mixture's digests, if there is one. */
static int copy_sources(struct data_ref *ref, const json_t *sources, struct error *err) {
    const char *text = json_string_value(sources);
    return !text || (ref->sources = strdup(text)) ? CODE_OK : FAIL_MEMORY(err);
}

/* Until its first load, a stream is on its own data. */
static int record_own_data(latentd_stream *stream, struct error *err) {
    if (stream->own.steps)
        return CODE_OK;
    if (stream->request->mixture) {
        json_t *sources = mixture_digests_json(stream->request->mixture);
        int code = sources ? copy_sources(&stream->own, sources, err) : FAIL_MEMORY(err);
        json_decref(sources);
        TRY(code);
    }
    hash_parse(stream->info.digest, &stream->own.digest);
    stream->own.steps = stream->info.steps / stream->info.batches_per_step;
    return CODE_OK;
}

static int parse(const latentd_stream *stream, json_t *state, struct resume *resume,
                 struct error *err) {
    json_int_t format = integer(state, "latentd_state"), part = integer(state, "part"), epoch, step,
               steps;
    const char *digest;
    if (format > STATE_FORMAT)
        return FAIL(err, CODE_PROTOCOL,
                    "the state has format %lld, and this client reads %d; upgrade it",
                    (long long)format, STATE_FORMAT);
    if (format < 1 ||
        json_unpack(state, "{sI sI sI ss}", "epoch", &epoch, "step", &step, "steps", &steps,
                    "digest", &digest) != 0 ||
        !hash_parse(digest, &resume->ref.digest) || epoch < 0 || epoch == INT64_MAX || step < 0 ||
        steps < 0 || step > steps - (part != 0) || part < 0 ||
        (part && part >= integer(state, "parts")))
        return FAIL(err, CODE_INVALID, "this is not a state that a latentd loader saved");
    resume->epoch = (uint64_t)epoch;
    resume->step = (uint64_t)step;
    resume->part = (uint64_t)part;
    resume->ref.steps = (uint64_t)steps;
    resume->ref.global_batch = (uint64_t)integer(state, size_name(stream));
    resume->ref.start = (uint64_t)integer(state, "start");
    return copy_sources(&resume->ref, json_object_get(state, "sources"), err);
}

static bool has_digest(const struct data_ref *ref, const char *digest) {
    return strcmp(phrase_hex(ref->digest.bytes, HASH_BYTES).text, digest) == 0;
}

static int open_saved_data(latentd_stream *stream, struct resume *resume, struct error *err) {
    const latentd_stream_info *info = &stream->info;
    const struct data_ref *ref = &resume->ref;
    if (stream_follows(stream) && !has_digest(ref, info->digest))
        return FAIL(
            err, CODE_CONFLICT,
            "the state follows another commit log: that of another dataset or node, or this "
            "one's before its old versions were dropped; make a new loader");
    if (has_digest(ref, info->digest) &&
        ref->start == ring_plan(stream->session->ring)->log_start &&
        ref->global_batch == step_size(stream) &&
        (!stream->request->max_steps || ref->steps == stream->request->max_steps))
        return CODE_OK;
    int code = session_open_instead(stream, ref, &resume->session, err);
    if (code != CODE_NOT_FOUND && code != CODE_INVALID)
        return code;
    error_prefix(err, "the state is of other data than this loader's, whose digest is %s",
                 info->digest);
    if (err)
        err->code = CODE_CONFLICT;
    return CODE_CONFLICT;
}

/* Joins of one dataset may have other fields. */
static int check_fields(const latentd_stream *stream, const struct session *saved,
                        struct error *err) {
    const Wire__Stream *ours = ring_plan(stream->session->ring), *theirs = ring_plan(saved->ring);
    bool same = ours->n_columns == theirs->n_columns;
    for (size_t i = 0; same && i < ours->n_columns; i++) {
        const Wire__Field *a = ours->columns[i]->field, *b = theirs->columns[i]->field;
        same = same_bytes(a->name, b->name) && a->dtype == b->dtype && a->rank == b->rank;
    }
    return same
               ? CODE_OK
               : FAIL(
                     err, CODE_CONFLICT,
                     "the state is of data with other fields than this loader's; join the datasets "
                     "as they were when it was saved");
}

static int check(latentd_stream *stream, const json_t *state, const latentd_load_options *options,
                 struct resume *resume, struct error *err) {
    TRY(compare_settings(stream, state, resume->ref.global_batch, err));
    TRY(check_part(stream, state, resume->ref.global_batch, err));
    TRY(open_saved_data(stream, resume, err));
    const struct session *session = resume->session ? resume->session : stream->session;
    TRY(check_fields(stream, session, err));
    if (stream->size_of_bucket)
        TRY(compare(
            json_pack("{so}", "bucket_sizes", bucket_sizes_json(ring_plan(session->ring))), state,
            "give each bucket the global batch that it had, and the loader the same `fields` "
            "and padding; on another number of ranks, that is easiest with global_batch_size",
            err));
    TRY(compare(plan_json(stream, session), state,
                stream->request->kind_case == WIRE__OPEN_STREAM__KIND_ROWS
                    ? "give the loader the `keys`, `ignore`, `skip_first` and rows that the state "
                      "was saved with"
                    : "give the loader the `keys` that the state was saved with, and the same "
                      "`fields`, padding and `patch`, which decide its buckets or lengths",
                err));
    if (options->any_selection || stream_follows(stream))
        return CODE_OK;
    return check_selection(stream, session, &resume->changes, err);
}

/* Takes over the session and the data of `resume`. */
static int apply(latentd_stream *stream, const latentd_load_options *options, struct resume *resume,
                 struct error *err) {
    latentd_stream_info *info = &stream->info;
    if (resume->session)
        stream_adopt(stream, resume->session);
    free(stream->saved.sources);
    stream->saved = resume->ref;
    resume->session = NULL;
    resume->ref.sources = NULL;
    stream->own.global_batch = stream->saved.global_batch;

    /* A partition's steps also change when only another partition's data has. */
    info->data_differs = !has_digest(&stream->own, info->digest) ||
                         (stream->request->max_steps && stream->own.steps != stream->saved.steps);
    info->keys_added = resume->changes.added;
    info->keys_removed = resume->changes.removed;
    info->own_data_epoch = UINT64_MAX;
    TRY(latentd_seek(stream, resume->epoch, resume->step * info->batches_per_step + resume->part,
                     (latentd_error *)err));
    if (!options->own_data_next_epoch || !(info->data_differs || stream->request->max_steps))
        return CODE_OK;
    /* Partitions all cross over at one epoch, whichever have changed. The start of an epoch is the
     * end of the one before, which leaves nothing to finish. */
    bool finished = resume->epoch > 0 && info->step == 0;
    info->own_data_epoch = resume->epoch + !finished;
    if (!finished)
        return CODE_OK;
    info->epoch--;
    info->step = info->steps;
    return latentd_seek(stream, resume->epoch, 0, (latentd_error *)err);
}

static int load(latentd_stream *stream, json_t *state, const latentd_load_options *options,
                struct resume *resume, struct error *err) {
    TRY(record_own_data(stream, err));
    TRY(parse(stream, state, resume, err));
    TRY(check(stream, state, options, resume, err));
    return apply(stream, options, resume, err);
}

latentd_status latentd_stream_load_with(latentd_stream *stream, const char *json,
                                        const latentd_load_options *given, latentd_error *error) {
    latentd_load_options options = {0};
    struct resume resume = {0};
    if (given)
        TRY(public_copy_struct(&options, sizeof options, given, internal(error)));
    errno = 0;
    json_t *state = json ? json_loads(json, 0, NULL) : NULL;
    int code = load(stream, state, &options, &resume, internal(error));
    if (code == CODE_INVALID && errno == ENOMEM) /* Jansson fails alike for both. */
        code = FAIL_MEMORY(internal(error));
    session_close(resume.session);
    free(resume.ref.sources);
    json_decref(state);
    return code;
}

latentd_status latentd_stream_load(latentd_stream *stream, const char *json, latentd_error *error) {
    return latentd_stream_load_with(stream, json, NULL, error);
}
