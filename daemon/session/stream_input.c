#include "daemon/session/stream_input.h"

#include "daemon/log/retention.h"
#include "daemon/snapshot/stored.h"

#include <string.h>

static int open_parts(struct dataset_ref *refs, struct mixture_part *parts, struct session *session,
                      const Wire__Mixture *request, struct error *err) {
    bool weighs = false;
    for (size_t i = 0; i < request->n_parts; i++) {
        TRY(dataset_ref_open(&refs[i], session, request->parts[i]->dataset, err));
        TRY(retention_check_still(refs[i].dataset, "a part in a mixture", err));
        if (dataset_schema(refs[i].dataset)->field_count == 0)
            return FAIL(err, CODE_INVALID, "dataset %s has no samples to mix",
                        quote(refs[i].dataset->name).text);
        TRY(stored_snapshot(refs[i].dataset, refs[i].version, &parts[i].snapshot, err));
        weighs |= request->parts[i]->weight != 0;
    }
    return weighs ? CODE_OK : FAIL(err, CODE_INVALID, "all weights of the mixture are 0");
}

int stream_input_open_mixture(struct stream_input *input, struct session *session,
                              const Wire__Mixture *request, struct error *err) {
    struct dataset_ref refs[MAX_MIXED] = {0};
    struct mixture_part parts[MAX_MIXED] = {0};
    size_t count = request->n_parts;
    *input = (struct stream_input){0};
    if (count == 0 || count > MAX_MIXED)
        return FAIL(err, CODE_INVALID, "a mixture has 1 to %d datasets, not %zu", MAX_MIXED, count);
    int code = open_parts(refs, parts, session, request, err);
    if (code == CODE_OK)
        code = dataset_ref_open(&input->ref, session, request->parts[0]->dataset, err);
    for (size_t i = 0; i < count; i++) {
        parts[i].weight = request->parts[i]->weight;
        if (code == CODE_OK)
            parts[i].dataset = dataset_ref_hand_over(&refs[i]);
        else
            snapshot_release(parts[i].snapshot);
        dataset_ref_close(&refs[i]);
    }
    TRY(code);
    TRY(mixture_acquire(parts, count, &input->mixture, err));
    input->snapshot = input->mixture->snapshot;
    input->snapshot->references++;
    return CODE_OK;
}

static int check_fields(const struct mixture *mixture, const Wire__OpenStream *request,
                        struct error *err) {
    size_t field;
    bool lacks = request->n_fields == 0;
    for (size_t i = 0; i < request->n_fields; i++)
        lacks |= schema_find(mixture->schema, request->fields[i].data, request->fields[i].len,
                             &field, NULL) != CODE_OK;
    if (!lacks || !*mixture->unshared.text)
        return CODE_OK;
    struct phrase shared = {""};
    for (size_t i = 0; i < mixture->schema->field_count; i++)
        phrase_list_add(&shared, quote(mixture->schema->fields[i].name).text);
    return FAIL(
        err, CODE_INVALID,
        "the mixture's datasets differ in %s; use `fields` to pick from those that all have "
        "alike: %s%s",
        mixture->unshared.text, shared.text,
        strstr(mixture->unshared.text, " as int") ? "; or `copy` them to one `encoding`" : "");
}

int stream_input_open(struct stream_input *input, struct session *session,
                      const Wire__OpenStream *request, struct error *err) {
    *input = (struct stream_input){0};
    bool follows = request->kind_case == WIRE__OPEN_STREAM__KIND_ROWS && request->rows->following;
    if (!request->mixture) {
        struct dataset_ref *ref = &input->ref;
        TRY(dataset_ref_open(ref, session, request->dataset, err));
        return follows ? CODE_OK
                       : stored_snapshot(ref->dataset, ref->version, &input->snapshot, err);
    }
    if (request->key_kind)
        return FAIL(err, CODE_INVALID,
                    "a mixture takes no `keys`; mix views that `select` has made instead");
    if (follows)
        return FAIL(err, CODE_INVALID, "a mixture is of fixed versions, so it cannot be followed");
    TRY(stream_input_open_mixture(input, session, request->mixture, err));
    return check_fields(input->mixture, request, err);
}

void stream_input_close(struct stream_input *input) {
    snapshot_release(input->snapshot);
    mixture_release(input->mixture);
    dataset_ref_close(&input->ref);
}

void stream_input_describe(const struct stream_input *input, struct description *description) {
    if (input->mixture)
        describe_samples(input->snapshot->schema, input->snapshot->version, description);
    else
        dataset_ref_describe(&input->ref, description);
}
