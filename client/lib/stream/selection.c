#include "client/lib/stream/selection.h"

#include "client/lib/dataset/dataset.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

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

/* A fill's list of keys grows and shrinks from run to run without making a version, so its views
 * are older data to each other. But a list that lacks most of the state's keys is another split. */
static int check_overlap(const struct comparison *comparison, bool filled, struct error *err) {
    const latentd_dataset_info *own = &comparison->own.dataset->info,
                               *whole = &comparison->whole.dataset->info,
                               *saved = &comparison->saved.dataset->info;
    bool listed = filled && own->samples < whole->samples;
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

static int compare(struct comparison *comparison, const latentd_stream *stream, size_t part,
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

int selection_check(const latentd_stream *stream, const struct session *saved,
                    struct key_changes *changes, struct error *err) {
    const Wire__Mixture *mixture = stream->request->mixture;
    for (size_t i = 0; i < (mixture ? mixture->n_parts : 1); i++) {
        const Wire__DatasetRef *own =
            mixture ? mixture->parts[i]->dataset : stream->request->dataset;
        ProtobufCBinaryData ours =
            mixture ? own->digest : wire_bytes(&stream->own.digest, HASH_BYTES);
        ProtobufCBinaryData theirs = mixture ? saved->mixture->parts[i]->dataset->digest
                                             : ring_plan(saved->ring)->dataset->digest;
        if (ours.len == theirs.len && memcmp(ours.data, theirs.data, ours.len) == 0)
            continue;
        struct comparison comparison = {0};
        int code = compare(&comparison, stream, i, own, ours, theirs, changes, err);
        listing_close(&comparison.own);
        listing_close(&comparison.whole);
        listing_close(&comparison.saved);
        TRY(code);
    }
    return CODE_OK;
}
