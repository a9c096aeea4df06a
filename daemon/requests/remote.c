/* Attaching a location, telling of its parts, and fetching for it. */
#include "daemon/remote/remote.h"

#include "daemon/remote/parts.h"
#include "daemon/requests/handlers.h"
#include "daemon/session/access.h"
#include "daemon/write/fingerprint.h"

#include <stdlib.h>

static int check_attached(const struct dataset *dataset, struct error *err) {
    return dataset->remote ? CODE_OK
                           : FAIL(err, CODE_CONFLICT, "dataset %s is not attached to a location",
                                  quote(dataset->name).text);
}

static int reply_parts(struct session *session, struct dataset *dataset, Wire__Part *const *parts,
                       size_t count, struct error *err) {
    uint64_t known;
    TRY(check_attached(dataset, err));
    TRY(parts_add(dataset, parts, count, &known, err));
    return session_reply(session, &WIRE_REPLY(PARTS, parts, known), err);
}

static int attach(struct session *session, const Wire__Attach *request, const char *fingerprint,
                  struct dataset **dataset, struct error *err) {
    struct dataset_spec spec = {.fingerprint = fingerprint,
                                .creator_uid = session->peer.uid,
                                .location = request->location,
                                .id = request->identity.data};
    TRY(fingerprint_check(fingerprint, err));
    TRY(access_open(session, request->name, RIGHT_OWN, &spec, dataset, err));
    TRY(check_attached(*dataset, err));
    if (memcmp((*dataset)->id, spec.id, DATASET_ID_BYTES) != 0)
        return FAIL(err, CODE_CONFLICT, "dataset %s is attached to another location",
                    quote((*dataset)->name).text);
    if (!request->keeps_cache_size)
        TRY(remote_set_cache_size((*dataset)->remote, request->cache_size, err));
    return reply_parts(session, *dataset, NULL, 0, err);
}

int handle_attach(struct session *session, const Wire__Attach *request, struct error *err) {
    if (request->identity.len != DATASET_ID_BYTES || request->location.len == 0 ||
        request->location.len > MAX_KEY_BYTES)
        return FAIL(err, CODE_INVALID, "a location has 1 to %d bytes, and an identity of %d",
                    MAX_KEY_BYTES, DATASET_ID_BYTES);
    struct dataset *dataset = NULL;
    char *fingerprint = wire_copy_text(request->fingerprint);
    int code =
        fingerprint ? attach(session, request, fingerprint, &dataset, err) : FAIL_MEMORY(err);
    store_release(dataset);
    free(fingerprint);
    return code;
}

int handle_add_parts(struct session *session, const Wire__AddParts *request, struct error *err) {
    struct dataset *dataset;
    TRY(access_open(session, request->name, RIGHT_OWN, NULL, &dataset, err));
    int code = reply_parts(session, dataset, request->parts, request->n_parts, err);
    store_release(dataset);
    return code;
}

int handle_open_fetcher(struct session *session, const Wire__OpenFetcher *request,
                        struct error *err) {
    struct role role = {.fetches = true};
    TRY(session_check_no_role(session, err));
    TRY(access_open(session, request->name, RIGHT_OWN, NULL, &role.dataset, err));
    int code = check_attached(role.dataset, err);
    if (code == CODE_OK)
        code = fetcher_connect(&role.dataset->remote->fetcher, &session->client_bell, err);
    if (code != CODE_OK) {
        store_release(role.dataset);
        return code;
    }
    TRY(session_set_role(session, &role, err));
    session_attach(session, session->client_bell);
    return session_reply(session, &(Wire__Reply)WIRE__REPLY__INIT, err);
}
