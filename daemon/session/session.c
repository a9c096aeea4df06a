#include "daemon/session/session.h"

#include "proto/clock.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FAILURE_LOG_PERIOD (10 * SECOND)

void session_init(struct session *session, struct service *service, int socket) {
    *session = (struct session){.service = service,
                                .socket = socket,
                                .peer = {0, NO_UID, NO_UID},
                                .number = ++service->counters.connections,
                                .bell = -1,
                                .client_bell = -1};
    socklen_t size = sizeof session->peer;
    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &session->peer, &size);
    pthread_mutex_lock(&service->lock);
    session->next = service->sessions;
    service->sessions = session;
    pthread_mutex_unlock(&service->lock);
}

void session_send(struct session *session) {
    struct buffer *reply = &session->reply;
    while (session->reply_sent < reply->size) {
        ssize_t sent = frame_send(session->socket, (uint8_t *)reply->data + session->reply_sent,
                                  reply->size - session->reply_sent, session->reply_fds,
                                  session->reply_fd_count);
        if (sent < 0 && (errno == EAGAIN || errno == EINTR))
            return;
        if (sent < 0) {
            session->hang_up = true;
            break;
        }
        session->reply_sent += (size_t)sent;
        session->reply_fd_count = 0;
    }
    buffer_free(reply);
    session->reply_sent = 0;
    if (session->client_bell >= 0)
        close(session->client_bell);
    session->client_bell = -1;
}

int session_reply(struct session *session, const Wire__Reply *reply, struct error *err) {
    TRY(frame_pack(&reply->base, &session->reply, err));
    session->replied = true;
    session_send(session);
    return CODE_OK;
}

void session_attach(struct session *session, int fd) {
    session->reply_fds[session->reply_fd_count++] = fd;
}

int session_check_no_role(const struct session *session, struct error *err) {
    if (session->role.dataset || session->ring.base || session->rewrite)
        return FAIL(err, CODE_PROTOCOL,
                    "each writer, stream and rewrite needs a connection of its own");
    return CODE_OK;
}

/* Each outcome has its own format, so that a flood of one does not hide the others in the log. */
void session_note_failure(struct session *session, int code, const char *name,
                          const char *message) {
    struct phrase dataset = name ? quote(name) : (struct phrase){"the daemon"};
    session->service->counters.failures[code > 0 && code < CODES ? code : CODE_PROTOCOL]++;
    if (code == CODE_DAMAGED)
        SESSION_LOG(log_error, session, "met damage in %s: %s", dataset.text, message);
    else if (code == CODE_IO || code == CODE_NO_MEMORY)
        SESSION_LOG(log_error, session, "met a failure in %s: %s", dataset.text, message);
    else if (code == CODE_DENIED)
        SESSION_LOG(log_warning, session, "was denied %s: %s", dataset.text, message);
    else if (code == CODE_QUOTA || code == CODE_BUDGET)
        SESSION_LOG(log_warning, session, "was refused room for %s: %s", dataset.text, message);
    else if (code == CODE_BUSY || code == CODE_PROTOCOL)
        SESSION_LOG(log_warning, session, "was refused by %s: %s", dataset.text, message);
}

/* One fault fails every part of every batch that is filled ahead, so most of these are echoes. */
static void on_stream_failure(void *context, const struct error *failure) {
    struct session *session = context;
    uint64_t now = clock_now(), last = session->failed_at;
    if ((!last || now - min_u64(now, last) >= FAILURE_LOG_PERIOD) &&
        atomic_compare_exchange_strong(&session->failed_at, &last, now))
        session_note_failure(session, failure->code, session->role.dataset->name, failure->message);
}

int session_set_role(struct session *session, const struct role *role, struct error *err) {
    bool taken = false;
    pthread_mutex_lock(&session->service->lock);
    for (const struct session *other = session->service->sessions; other; other = other->next)
        taken |= role->writes && other->role.writes && other->peer.uid == session->peer.uid &&
                 memcmp(other->role.writer_id, role->writer_id, WRITER_ID_BYTES) == 0;
    if (!taken)
        session->role = *role;
    pthread_mutex_unlock(&session->service->lock);
    if (role->stream)
        stream_watch(role->stream, on_stream_failure, session);
    return taken ? FAIL(err, CODE_BUSY, "this writer's last connection is still being closed")
                 : CODE_OK;
}

void session_destroy(struct session *session) {
    const int fds[] = {session->socket, session->bell, session->client_bell};
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        if (fds[i] >= 0)
            close(fds[i]);
    buffer_free(&session->reply);
    buffer_free(&session->uses);
    free(session->identity.groups);
}
