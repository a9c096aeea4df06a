/* A session notes the name before it looks at the policy, and whoever changes a policy or removes a
 * dataset looks at the notes afterwards. So a session is either refused or found. */
#include "daemon/session/access.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct use {
    struct dataset_name name;
    enum right right;
};

int access_identify(struct session *session, struct error *err) {
    uint32_t uid = session->peer.uid;
    if (uid == NO_UID)
        return FAIL(err, CODE_DENIED, "the socket does not tell who is connecting");
    /* With no room, the kernel gives the size that is needed. */
    socklen_t size = 0;
    if (getsockopt(session->socket, SOL_SOCKET, SO_PEERGROUPS, NULL, &size) != 0 && errno != ERANGE)
        size = 0;
    uint32_t *groups = malloc(sizeof *groups + size);
    if (!groups)
        return FAIL_MEMORY(err);
    groups[0] = session->peer.gid;
    if (size && getsockopt(session->socket, SOL_SOCKET, SO_PEERGROUPS, groups + 1, &size) != 0)
        size = 0;
    free(session->identity.groups);
    session->identity =
        (struct identity){uid, groups, 1 + size / sizeof *groups, uid == 0 || uid == geteuid()};
    return CODE_OK;
}

static int deny(const struct session *session, const struct dataset *dataset, enum right right,
                bool would_make, struct error *err) {
    struct phrase name = quote(dataset->name);
    uint32_t owner = dataset->record->creator_uid, uid = session->peer.uid;
    if (right == RIGHT_OWN)
        return FAIL(err, CODE_DENIED,
                    "dataset %s belongs to uid %u, who alone may remove, compact or share it, or "
                    "set its quota",
                    name.text, owner);
    const char *verb = right == RIGHT_READ ? "read" : "write";
    return FAIL(
        err, CODE_DENIED,
        "dataset %s belongs to uid %u, and uid %u may not %s it; %sits owner can allow that "
        "with `latentctl share NAME --%s %u`",
        name.text, owner, uid, verb, would_make ? "choose another name, or " : "", verb, uid);
}

static bool may_read(const struct session *session, const char *name) {
    struct summary summary;
    return session->identity.is_admin ||
           (store_peek(session->service->store, name, &summary, NULL) == CODE_OK &&
            rules_right(&summary.rules, summary.owner, &session->identity) >= RIGHT_READ);
}

static int not_found(const struct session *session, const char *name, struct error *err) {
    struct buffer list = {0};
    struct phrase others = {""};
    store_list(session->service->store, &list, NULL);
    const struct dataset_name *names = list.data;
    for (size_t i = 0; i < BUFFER_COUNT(list, struct dataset_name); i++)
        if (may_read(session, names[i].text))
            phrase_list_add(&others, quote(names[i].text).text);
    buffer_free(&list);
    return FAIL(err, CODE_NOT_FOUND, "there is no dataset %s; the store has %s%s", quote(name).text,
                *others.text ? others.text : "none",
                session->identity.is_admin ? "" : " for this user");
}

int access_open(struct session *session, ProtobufCBinaryData name, enum right right,
                const struct dataset_spec *spec, struct dataset **out, struct error *err) {
    struct service *service = session->service;
    struct use use = {.right = right};
    TRY(store_take_name(&use.name, name.data, name.len, err));
    pthread_mutex_lock(&service->lock);
    bool noted = buffer_append(&session->uses, &use, sizeof use);
    pthread_mutex_unlock(&service->lock);
    if (!noted)
        return FAIL_MEMORY(err);

    struct dataset *dataset;
    bool made;
    int code = store_obtain(service->store, use.name.text, spec, &dataset, &made, err);
    if (made)
        SESSION_LOG(log_line, session, "created %s", quote(use.name.text).text);
    TRY(code == CODE_NOT_FOUND ? not_found(session, use.name.text, err) : code);
    if (policy_right(dataset, &session->identity) >= right) {
        *out = dataset;
        return CODE_OK;
    }
    code = deny(session, dataset, right, spec != NULL, err);
    store_release(dataset);
    return code;
}

void access_forget(struct session *session, size_t kept) {
    if (session->uses.size == kept)
        return;
    pthread_mutex_lock(&session->service->lock);
    session->uses.size = kept;
    pthread_mutex_unlock(&session->service->lock);
}

const char *access_last_name(const struct session *session) {
    size_t count = BUFFER_COUNT(session->uses, struct use);
    return count ? ((const struct use *)session->uses.data)[count - 1].name.text : NULL;
}

static bool must_leave(const struct session *session, const char *name, const struct dataset *now) {
    const struct use *uses = session->uses.data;
    for (size_t i = 0; i < BUFFER_COUNT(session->uses, struct use); i++)
        if (strcmp(uses[i].name.text, name) == 0 &&
            (!now || policy_right(now, &session->identity) < uses[i].right))
            return true;
    return false;
}

unsigned access_evict(struct session *session, const char *name, const struct dataset *now) {
    unsigned count = 0;
    pthread_mutex_lock(&session->service->lock);
    for (struct session *other = session->service->sessions; other; other = other->next) {
        if (other == session || !must_leave(other, name, now))
            continue;
        count++;
        /* The client of a rewrite does not connect again, so it is told in its next reply. */
        if (other->rewrite) {
            other->rewrite_stopped_with = now ? CODE_DENIED : CODE_NOT_FOUND;
            other->rewrite_progress.cancelled = true;
        } else {
            shutdown(other->socket, SHUT_RDWR);
        }
    }
    pthread_mutex_unlock(&session->service->lock);
    return count;
}
