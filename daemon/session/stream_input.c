#include "daemon/session/stream_input.h"

#include "daemon/log/retention.h"
#include "daemon/snapshot/stored.h"

static int open_parts(struct view *views, struct ingredient *ingredients, struct session *session,
                      const Wire__Mixture *mixture, struct error *err) {
    bool weighs = false;
    for (size_t i = 0; i < mixture->n_parts; i++) {
        TRY(view_open(&views[i], session, mixture->parts[i]->dataset, err));
        TRY(retention_check_still(views[i].dataset, "a part in a mixture", err));
        if (dataset_schema(views[i].dataset)->field_count == 0)
            return FAIL(err, CODE_INVALID, "dataset %s has no samples to mix",
                        quote(views[i].dataset->name).text);
        TRY(stored_snapshot(views[i].dataset, views[i].version, &ingredients[i].snapshot, err));
        weighs |= mixture->parts[i]->weight != 0;
    }
    return weighs ? CODE_OK : FAIL(err, CODE_INVALID, "all weights of the mixture are 0");
}

int subject_open_mixture(struct subject *subject, struct session *session,
                         const Wire__Mixture *mixture, struct error *err) {
    struct view views[MAX_MIXED] = {0};
    struct ingredient ingredients[MAX_MIXED] = {0};
    size_t count = mixture->n_parts;
    *subject = (struct subject){0};
    if (count == 0 || count > MAX_MIXED)
        return FAIL(err, CODE_INVALID, "a mixture has 1 to %d datasets, not %zu", MAX_MIXED, count);
    int code = open_parts(views, ingredients, session, mixture, err);
    if (code == CODE_OK)
        code = view_open(&subject->view, session, mixture->parts[0]->dataset, err);
    for (size_t i = 0; i < count; i++) {
        ingredients[i].weight = mixture->parts[i]->weight;
        if (code == CODE_OK)
            ingredients[i].dataset = view_hand_over(&views[i]);
        else
            snapshot_release(ingredients[i].snapshot);
        view_close(&views[i]);
    }
    TRY(code);
    TRY(blend_acquire(ingredients, count, &subject->blend, err));
    subject->snapshot = subject->blend->snapshot;
    subject->snapshot->references++;
    return CODE_OK;
}

static int check_fields(const struct blend *blend, const Wire__OpenStream *request,
                        struct error *err) {
    size_t field;
    bool lacks = request->n_fields == 0;
    for (size_t i = 0; i < request->n_fields; i++)
        lacks |= schema_find(blend->schema, request->fields[i].data, request->fields[i].len, &field,
                             NULL) != CODE_OK;
    if (!lacks || !*blend->unshared.text)
        return CODE_OK;
    struct phrase shared = {""};
    for (size_t i = 0; i < blend->schema->field_count; i++)
        phrase_list_add(&shared, quote(blend->schema->fields[i].name).text);
    return FAIL(
        err, CODE_INVALID,
        "the mixture's datasets differ in %s; use `fields` to pick from those that all have "
        "alike: %s",
        blend->unshared.text, shared.text);
}

int subject_open(struct subject *subject, struct session *session, const Wire__OpenStream *request,
                 struct error *err) {
    *subject = (struct subject){0};
    bool follows = request->kind_case == WIRE__OPEN_STREAM__KIND_ROWS && request->rows->following;
    if (!request->mixture) {
        struct view *view = &subject->view;
        TRY(view_open(view, session, request->dataset, err));
        return follows ? CODE_OK
                       : stored_snapshot(view->dataset, view->version, &subject->snapshot, err);
    }
    if (request->key_kind)
        return FAIL(err, CODE_INVALID,
                    "a mixture takes no `keys`; mix views that `select` has made instead");
    if (follows)
        return FAIL(err, CODE_INVALID, "a mixture is of fixed versions, so it cannot be followed");
    TRY(subject_open_mixture(subject, session, request->mixture, err));
    return check_fields(subject->blend, request, err);
}

void subject_close(struct subject *subject) {
    snapshot_release(subject->snapshot);
    blend_release(subject->blend);
    view_close(&subject->view);
}

void subject_describe(const struct subject *subject, struct description *description) {
    if (subject->blend)
        describe_samples(subject->snapshot->schema, subject->snapshot->version, description);
    else
        view_describe(&subject->view, description);
}
