#include "daemon/session/stream_input.h"

#include "daemon/log/retention.h"
#include "daemon/stream/picks.h"

#include <string.h>

static int open_part(struct dataset_ref *ref, struct part *part, struct session *session,
                     const Wire__Mixture__Part *request, struct error *err) {
    TRY(dataset_ref_open(ref, session, request->dataset, err));
    TRY(retention_check_still(ref->dataset, "a part in a mixture", err));
    if (dataset_ref_schema(ref)->field_count == 0)
        return FAIL(err, CODE_INVALID, "dataset %s has no samples to mix",
                    quote(ref->dataset->name).text);
    part->weight = request->weight;
    return dataset_ref_take_part(ref, part, err);
}

static int open_parts(struct part *parts, struct session *session, const Wire__Mixture *request,
                      struct error *err) {
    bool weighs = false;
    for (size_t i = 0; i < request->n_parts; i++) {
        struct dataset_ref ref;
        int code = open_part(&ref, &parts[i], session, request->parts[i], err);
        dataset_ref_close(&ref);
        TRY(code);
        weighs |= request->parts[i]->weight != 0;
    }
    return weighs ? CODE_OK : FAIL(err, CODE_INVALID, "all weights of the mixture are 0");
}

int stream_input_open_mixture(struct stream_input *input, struct session *session,
                              const Wire__Mixture *request, struct error *err) {
    struct part parts[MAX_MIXED] = {0};
    size_t count = request->n_parts;
    *input = (struct stream_input){0};
    if (count == 0 || count > MAX_MIXED)
        return FAIL(err, CODE_INVALID, "a mixture has 1 to %d datasets, not %zu", MAX_MIXED, count);
    int code = open_parts(parts, session, request, err);
    if (code == CODE_OK)
        code = dataset_ref_open(&input->ref, session, request->parts[0]->dataset, err);
    for (size_t i = 0; code != CODE_OK && i < count; i++)
        part_release(&parts[i]);
    TRY(code);
    TRY(mixture_acquire(parts, count, request->repeats, &input->mixture, err));
    input->snapshot = input->mixture->snapshot;
    input->snapshot->references++;
    return CODE_OK;
}

static bool has_field(const struct schema *schema, const Wire__OpenStream *request,
                      ProtobufCBinaryData name) {
    size_t field;
    return request_combination(request, name) ||
           schema_find(schema, name.data, name.len, &field, NULL) == CODE_OK;
}

static int check_fields(const struct composite *mixture, const Wire__OpenStream *request,
                        struct error *err) {
    const struct schema *schema = mixture->snapshot->schema;
    const char *unshared = mixture_unshared(mixture);
    bool lacks = request->n_fields == 0;
    for (size_t i = 0; i < min_u64(request->n_fields, MAX_FIELDS); i++)
        lacks |= !has_field(schema, request, request->fields[i]);
    if (!lacks || !*unshared)
        return CODE_OK;
    struct phrase shared = {""};
    for (size_t i = 0; i < schema->field_count; i++)
        phrase_list_add(&shared, quote(schema->fields[i].name).text);
    return FAIL(
        err, CODE_INVALID,
        "the mixture's datasets differ in %s; use `fields` to pick from those that all have "
        "alike: %s%s",
        unshared, shared.text,
        strstr(unshared, " as int") ? "; or `copy` them to one `encoding`" : "");
}

int stream_input_open(struct stream_input *input, struct session *session,
                      const Wire__OpenStream *request, struct error *err) {
    *input = (struct stream_input){0};
    bool follows = request->kind_case == WIRE__OPEN_STREAM__KIND_ROWS && request->rows->following;
    if (!request->mixture) {
        struct dataset_ref *ref = &input->ref;
        TRY(dataset_ref_open(ref, session, request->dataset, err));
        if (follows && ref->join)
            return FAIL(err, CODE_INVALID, "a join is of fixed versions, so it cannot be followed");
        return follows ? CODE_OK : dataset_ref_snapshot(ref, &input->snapshot, err);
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
    composite_release(input->mixture);
    dataset_ref_close(&input->ref);
}

void stream_input_describe(const struct stream_input *input, struct description *description) {
    if (input->mixture)
        describe_samples(input->snapshot->schema, input->snapshot->version, description);
    else
        dataset_ref_describe(&input->ref, description);
}
