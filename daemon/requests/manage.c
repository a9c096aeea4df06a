#include "daemon/log/cursors.h"
#include "daemon/reports/report.h"
#include "daemon/requests/handlers.h"
#include "daemon/select/composite.h"
#include "daemon/session/access.h"

#include <string.h>

static int reply_policy(struct session *session, struct dataset *dataset, struct error *err) {
    struct summary summary;
    TRY(summary_make(dataset, &summary, err));
    return report_reply(session, report_policy(&summary), err);
}

static void log_grants(const struct session *session, const struct dataset *dataset,
                       const struct grant *grants, size_t count, unsigned evicted) {
    struct phrase list = {""};
    for (size_t i = 0; i < count; i++) {
        char entry[48];
        if (grants[i].kind == GRANT_EVERYONE)
            snprintf(entry, sizeof entry, "%s for everyone", report_right_name(grants[i].right));
        else
            snprintf(entry, sizeof entry, "%s for %s %u", report_right_name(grants[i].right),
                     grants[i].kind == GRANT_USER ? "uid" : "gid", grants[i].id);
        phrase_list_add(&list, entry);
    }
    SESSION_LOG(log_line, session, "set access to %s (%s), which ended %u connections",
                quote(dataset->name).text, list.text, evicted);
}

int handle_share(struct session *session, const Wire__Share *request, struct error *err) {
    struct grant grants[MAX_GRANTS];
    size_t count = request->n_grants;
    if (count > MAX_GRANTS)
        return FAIL(err, CODE_INVALID, "there are %zu grants; the limit is %d", count, MAX_GRANTS);
    for (size_t i = 0; i < count; i++)
        grants[i] = (struct grant){request->grants[i]->kind, request->grants[i]->id,
                                   request->grants[i]->right};
    struct dataset *dataset;
    TRY(access_open(session, request->name, count ? RIGHT_OWN : RIGHT_READ, NULL, &dataset, err));
    int code = count ? policy_grant(dataset, grants, count, err) : CODE_OK;
    if (code == CODE_OK && count)
        log_grants(session, dataset, grants, count, access_evict(session, dataset->name, dataset));
    if (code == CODE_OK)
        code = reply_policy(session, dataset, err);
    store_release(dataset);
    return code;
}

int handle_quota(struct session *session, const Wire__Quota *request, struct error *err) {
    struct dataset *dataset;
    TRY(access_open(session, request->name, RIGHT_OWN, NULL, &dataset, err));
    int code = policy_set_quota(dataset, request->disk_bytes, err);
    if (code == CODE_OK) {
        SESSION_LOG(log_line, session, "set the disk quota of %s to %s", quote(dataset->name).text,
                    request->disk_bytes ? phrase_size(request->disk_bytes).text : "none");
        code = reply_policy(session, dataset, err);
    }
    store_release(dataset);
    return code;
}

int handle_delete_cursor(struct session *session, const Wire__DeleteCursor *request,
                         struct error *err) {
    struct dataset *dataset;
    struct key name = {request->cursor.data, request->cursor.len};
    TRY(access_open(session, request->name, RIGHT_READ, NULL, &dataset, err));
    bool owns = policy_right(dataset, &session->identity) == RIGHT_OWN;
    int code = cursors_delete(dataset, name, owns ? NULL : &session->identity.uid, err);
    if (code == CODE_OK)
        SESSION_LOG(log_line, session, "released cursor %s of %s",
                    quote_bytes(name.bytes, name.size).text, quote(dataset->name).text);
    store_release(dataset);
    return code;
}

int handle_rename(struct session *session, const Wire__Rename *request, struct error *err) {
    struct dataset_name name, new_name;
    struct dataset *dataset;
    uint8_t id[DATASET_ID_BYTES];
    TRY(store_take_name(&name, request->name.data, request->name.len, err));
    TRY(store_take_name(&new_name, request->new_name.data, request->new_name.len, err));
    TRY(access_open(session, request->name, RIGHT_OWN, NULL, &dataset, err));
    memcpy(id, dataset->id, sizeof id);
    int code = dataset_check_stored(dataset, "renamed", err);
    store_release(dataset);
    TRY(code);
    composites_forbid_lingering();
    code = store_rename(session->service->store, name.text, id, new_name.text, err);
    composites_allow_lingering();
    if (code == CODE_OK)
        SESSION_LOG(log_line, session, "renamed %s to %s", quote(name.text).text,
                    quote(new_name.text).text);
    return code;
}

int handle_removal(struct session *session, const Wire__Remove *request, struct error *err) {
    struct dataset_name name;
    struct dataset *dataset = NULL;
    uint8_t id[DATASET_ID_BYTES];
    TRY(store_take_name(&name, request->name.data, request->name.len, err));
    int code = access_open(session, request->name, RIGHT_OWN, NULL, &dataset, err);
    if (dataset)
        memcpy(id, dataset->id, sizeof id);
    store_release(dataset);
    if (code == CODE_NOT_FOUND || code == CODE_DENIED)
        return code;
    if (code != CODE_OK && !session->identity.is_admin) {
        error_prefix(err, "only root or the daemon's user may remove a dataset whose owner cannot "
                          "be read");
        return code;
    }
    composites_forbid_lingering();
    code = store_delete(session->service->store, name.text, session->identity.is_admin ? NULL : id,
                        request->force, err);
    composites_allow_lingering();
    TRY(code);
    if (request->force)
        SESSION_LOG(log_line, session, "removed %s by force, which ended %u connections",
                    quote(name.text).text, access_evict(session, name.text, NULL));
    else
        SESSION_LOG(log_line, session, "removed %s", quote(name.text).text);
    return CODE_OK;
}
