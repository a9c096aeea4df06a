#include "daemon/requests/dispatch.h"

#include "daemon/base/task.h"
#include "daemon/requests/handlers.h"
#include "daemon/select/composite.h"
#include "daemon/session/access.h"
#include "daemon/session/accounts.h"
#include "daemon/session/admission.h"

#include <errno.h>
#include <malloc.h>

static int greet(struct session *session, struct error *err) {
    TRY(access_identify(session, err));
    pthread_mutex_lock(&session->service->lock);
    int code = accounts_enter(session, err);
    pthread_mutex_unlock(&session->service->lock);
    session->greeted = code == CODE_OK;
    return code;
}

static int handle_hello(struct session *session, const Wire__Hello *request, struct error *err) {
    if (request->oldest > PROTOCOL_VERSION || request->newest < PROTOCOL_VERSION)
        return FAIL(err, CODE_PROTOCOL,
                    "the client speaks protocol %u to %u, and this latentd speaks %d; upgrade the "
                    "older of the two",
                    request->oldest, request->newest, PROTOCOL_VERSION);
    Wire__Hello hello = WIRE__HELLO__INIT;
    hello.oldest = hello.newest = PROTOCOL_VERSION;
    hello.revision = PROTOCOL_REVISION;
    session->wants_working = request->wants_working;
    if (!session->greeted)
        TRY(greet(session, err));
    return session_reply(session, &WIRE_REPLY(HELLO, hello, &hello), err);
}

static int dispatch(struct session *session, Wire__Request *request, struct error *err) {
    if (request->body_case == WIRE__REQUEST__BODY_HELLO)
        return handle_hello(session, request->hello, err);
    if (!session->greeted)
        return FAIL(err, CODE_PROTOCOL, "the first request must be Hello");
    switch (request->body_case) {
    case WIRE__REQUEST__BODY_INSPECT:
        return handle_inspect(session, request->inspect, err);
    case WIRE__REQUEST__BODY_REMOVE:
        return handle_removal(session, request->remove, err);
    case WIRE__REQUEST__BODY_SHARE:
        return handle_share(session, request->share, err);
    case WIRE__REQUEST__BODY_DELETE_CURSOR:
        return handle_delete_cursor(session, request->delete_cursor, err);
    case WIRE__REQUEST__BODY_ATTACH:
        return handle_attach(session, request->attach, err);
    case WIRE__REQUEST__BODY_ADD_PARTS:
        return handle_add_parts(session, request->add_parts, err);
    case WIRE__REQUEST__BODY_OPEN_FETCHER:
        return handle_open_fetcher(session, request->open_fetcher, err);
    case WIRE__REQUEST__BODY_QUOTA:
        return handle_quota(session, request->quota, err);
    case WIRE__REQUEST__BODY_DESCRIBE:
        return handle_describe(session, request->describe, err);
    case WIRE__REQUEST__BODY_LIST_ENCODINGS:
        return handle_list_encodings(session, request->list_encodings, err);
    case WIRE__REQUEST__BODY_LIST_KEYS:
        return handle_list_keys(session, request->list_keys, err);
    case WIRE__REQUEST__BODY_READ_SAMPLE:
        return handle_read_sample(session, request->read_sample, err);
    case WIRE__REQUEST__BODY_OPEN_WRITER:
        return handle_open_writer(session, request->open_writer, err);
    case WIRE__REQUEST__BODY_PUT:
        TRY(admission_check(session, request->put, err));
        return handle_put(session, &request->put, err);
    case WIRE__REQUEST__BODY_PUT_MORE:
        return handle_put_more(session, request->put_more, err);
    case WIRE__REQUEST__BODY_FLUSH:
        return handle_flush(session, request->flush, err);
    case WIRE__REQUEST__BODY_OPEN_STREAM:
        return handle_open_stream(session, request->open_stream, err);
    case WIRE__REQUEST__BODY_SEEK:
        return handle_seek(session, request->seek, err);
    case WIRE__REQUEST__BODY_LEASE:
        return handle_lease(session, request->lease, err);
    case WIRE__REQUEST__BODY_SELECT:
        return handle_select(session, request->select, err);
    case WIRE__REQUEST__BODY_JOIN:
        return handle_join(session, request->join, err);
    case WIRE__REQUEST__BODY_LIST_METAS:
        return handle_list_metas(session, request->list_metas, err);
    case WIRE__REQUEST__BODY_LIST_BUCKETS:
        return handle_list_buckets(session, request->list_buckets, err);
    case WIRE__REQUEST__BODY_RENAME:
        return handle_rename(session, request->rename, err);
    case WIRE__REQUEST__BODY_NOTE_OMISSIONS:
        return handle_note_omissions(session, request->note_omissions, err);
    case WIRE__REQUEST__BODY_LIST_OMISSIONS:
        return handle_list_omissions(session, request->list_omissions, err);
    case WIRE__REQUEST__BODY_MAKE_MOCK:
        return handle_make_mock(session, request->make_mock, err);
    case WIRE__REQUEST__BODY_REWRITE:
        return handle_rewrite(session, &request->rewrite, err);
    case WIRE__REQUEST__BODY_FOLLOW:
        return handle_progress(session, err);
    case WIRE__REQUEST__BODY_STATISTICS:
        return handle_statistics(session, request->statistics, err);
    case WIRE__REQUEST__BODY_RELEASE:
        return handle_release(session, err);
    case WIRE__REQUEST__BODY_DESCRIBE_MIXTURE:
        return handle_describe_mixture(session, request->describe_mixture, err);
    case WIRE__REQUEST__BODY_PREVIEW:
        return handle_preview(session, request->preview, err);
    default:
        return FAIL(err, CODE_PROTOCOL, "this latentd does not know the request; upgrade it");
    }
}

static bool has_work(const struct session *session) {
    return session->role.dataset || session->rewrite;
}

/* A Unix socket takes so short a frame whole or not at all, and a client can do without it. */
static void tell_working(const struct task_report *report, void *context) {
    struct session *session = context;
    Wire__Working working = WIRE__WORKING__INIT;
    working.what = wire_text(report->what);
    working.dataset = wire_text(report->dataset);
    working.done = report->done;
    working.total = report->total;
    struct buffer frame = {0};
    if (!session->replied &&
        frame_pack(&WIRE_REPLY(WORKING, working, &working).base, &frame, NULL) == CODE_OK)
        frame_send(session->socket, frame.data, frame.size, NULL, 0);
    buffer_free(&frame);
}

static int serve(struct session *session, Wire__Request *request, struct error *err) {
    struct counters *counters = &session->service->counters;
    uint64_t written = session->bytes_written;
    counters->requests++;
    struct requester requester = {&session->cancelled, session->peer.uid,
                                  session->wants_working ? tell_working : NULL, session};
    task_work_for(&requester);
    int code = dispatch(session, request, err);
    task_work_for(NULL);
    counters->written_bytes += session->bytes_written - written;
    if (session->writer)
        admission_settle(session,
                         code == CODE_OK && request->body_case == WIRE__REQUEST__BODY_FLUSH);
    return code;
}

void session_handle(struct session *session, const void *frame, size_t size) {
    struct error err = {0};
    size_t uses = session->uses.size;
    bool had_work = has_work(session);
    session->replied = false;
    Wire__Request *request = frame_unpack(&wire__request__descriptor, frame, size);
    int code = request           ? serve(session, request, &err)
               : errno == ENOMEM ? FAIL_MEMORY(&err)
                                 : FAIL(&err, CODE_PROTOCOL, "the request is not a valid message");
    frame_free_message(request);
    if (code != CODE_OK)
        session_note_failure(session, code, access_last_name(session), err.message);
    /* Only the request that begins a writer, stream or rewrite goes on using its datasets. */
    if (had_work || !has_work(session))
        access_forget(session, uses);
    if (session->replied)
        return;
    Wire__Reply reply = WIRE__REPLY__INIT;
    reply.code = (uint32_t)code;
    reply.message = wire_text(code == CODE_OK ? NULL : err.message);
    session->reply_fd_count = 0;
    if (session_reply(session, &reply, NULL) != CODE_OK)
        session->hang_up = true;
}

void session_end(struct session *session) {
    struct service *service = session->service;
    struct error err;
    access_forget(session, 0);
    /* The writer's id stays listed until its last flush is over, so that it cannot reconnect early.
     */
    if (session->writer && writer_close(session->writer, &err) != CODE_OK)
        SESSION_LOG(log_error, session,
                    "left, and its last samples for %s could not be flushed: %s",
                    quote(session->role.dataset->name).text, err.message);
    shared_memory_destroy(&session->ring);
    if (session->role.fetches)
        fetcher_disconnect(&session->role.dataset->remote->fetcher);
    rewrite_end(session->rewrite);

    pthread_mutex_lock(&service->lock);
    struct session **link = &service->sessions;
    while (*link != session)
        link = &(*link)->next;
    *link = session->next;
    pthread_mutex_unlock(&service->lock);

    if (session->role.stream) {
        stream_close(session->role.stream);
        session->role.dataset->streams--;
        composite_count_streams(session->role.composite, -1);
        composite_release(session->role.composite);
    }
    store_release(session->role.dataset);
    pthread_mutex_lock(&service->lock);
    accounts_leave(session);
    pthread_mutex_unlock(&service->lock);
#ifdef __GLIBC__
    if (session->role.dataset || session->rewrite)
        malloc_trim(0);
#endif
}
