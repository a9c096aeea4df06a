#include "client/lib/core/connection.h"

#include "proto/address.h"
#include "proto/bounds.h"
#include "proto/clock.h"
#include "proto/text.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define INTERRUPT_PERIOD (250 * MILLISECOND) /* The signal may have gone to another thread. */
#define HANG_UP_TIMEOUT (2 * SECOND)

int wait_for(int fd, short events, uint64_t deadline, const struct interrupt *interrupt,
             struct error *err) {
    bool asks = interrupt && interrupt->asked;
    for (;;) {
        uint64_t now = deadline == NO_DEADLINE ? 0 : clock_now();
        uint64_t left =
            min_u64(deadline - min_u64(now, deadline), asks ? INTERRUPT_PERIOD : 3600 * SECOND);
        struct pollfd watch = {fd, events, 0};
        int ready = poll(&watch, 1, (int)((left + MILLISECOND - 1) / MILLISECOND));
        if (ready > 0)
            return CODE_OK;
        if (ready < 0 && errno != EINTR)
            return FAIL_ERRNO(err, "cannot wait for the daemon");
        if (asks && interrupt->asked(interrupt->context))
            return FAIL(err, CODE_INTERRUPTED, "interrupted while waiting for the daemon");
        if (deadline != NO_DEADLINE && clock_now() >= deadline)
            return CODE_TIMEOUT;
    }
}

int connection_take_fd(struct connection *conn) {
    if (conn->fd_count == 0)
        return -1;
    int fd = conn->fds[0];
    memmove(conn->fds, conn->fds + 1, --conn->fd_count * sizeof fd);
    return fd;
}

static void drop_fds(struct connection *conn) {
    while (conn->fd_count)
        close(connection_take_fd(conn));
}

void connection_close(struct connection *conn) {
    drop_fds(conn);
    /* A child that was spawned without our fork handlers may still share the socket. */
    if (connection_is_open(conn))
        shutdown(conn->socket.fd, SHUT_RDWR);
    owned_fd_close(&conn->socket);
}

void connection_hang_up(struct connection *conn) {
    if (connection_is_open(conn) && shutdown(conn->socket.fd, SHUT_WR) == 0)
        wait_for(conn->socket.fd, POLLRDHUP, clock_now() + HANG_UP_TIMEOUT, NULL, NULL);
    connection_close(conn);
}

static int wait_on(struct connection *conn, short events, struct error *err) {
    int code = wait_for(conn->socket.fd, events, conn->deadline, conn->interrupt, err);
    return code == CODE_TIMEOUT ? FAIL(err, CODE_TIMEOUT, "the daemon does not answer") : code;
}

/* A failure here shows when reading, after any last error from the daemon. */
static int send_all(struct connection *conn, const uint8_t *bytes, size_t size, struct error *err) {
    while (size) {
        ssize_t sent = frame_send(conn->socket.fd, bytes, size, NULL, 0);
        if (sent < 0 && (errno == EPIPE || errno == ECONNRESET))
            break;
        if (sent < 0 && errno != EAGAIN && errno != EINTR)
            return FAIL_ERRNO(err, "cannot write to the daemon");
        if (sent < 0) {
            TRY(wait_on(conn, POLLOUT, err));
            continue;
        }
        bytes += sent;
        size -= (size_t)sent;
    }
    return CODE_OK;
}

static void keep_fds(struct connection *conn, struct msghdr *message) {
    struct cmsghdr *header = CMSG_FIRSTHDR(message);
    if (!header || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
        return;
    drop_fds(conn);
    conn->fd_count = min_u64((header->cmsg_len - CMSG_LEN(0)) / sizeof(int), FRAME_MAX_FDS);
    memcpy(conn->fds, CMSG_DATA(header), conn->fd_count * sizeof(int));
}

static int receive_all(struct connection *conn, void *bytes, size_t size, struct error *err) {
    for (size_t done = 0; done < size;) {
        union {
            struct cmsghdr header;
            char space[CMSG_SPACE(FRAME_MAX_FDS * sizeof(int))];
        } control;
        struct iovec part = {(uint8_t *)bytes + done, size - done};
        struct msghdr message = {.msg_iov = &part,
                                 .msg_iovlen = 1,
                                 .msg_control = &control,
                                 .msg_controllen = sizeof control};
        ssize_t got = recvmsg(conn->socket.fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
        if (got < 0 && (errno == EAGAIN || errno == EINTR)) {
            TRY(wait_on(conn, POLLIN, err));
            continue;
        }
        if (got <= 0)
            return FAIL(err, CODE_UNAVAILABLE, "the daemon closed the connection");
        keep_fds(conn, &message);
        if (message.msg_flags & MSG_CTRUNC)
            return FAIL(err, CODE_IO, "this process has too many open files; raise `ulimit -n`");
        done += (size_t)got;
    }
    return CODE_OK;
}

static int receive_reply(struct connection *conn, Wire__Reply **reply, struct error *err) {
    uint32_t length;
    TRY(receive_all(conn, &length, sizeof length, err));
    if (length > MAX_FRAME_BYTES)
        return FAIL(err, CODE_PROTOCOL, "what listens there is not latentd");
    void *body = malloc(length + 1);
    int code = body ? receive_all(conn, body, length, err) : FAIL_MEMORY(err);
    if (code == CODE_OK && !(*reply = frame_unpack(&wire__reply__descriptor, body, length)))
        code = errno == ENOMEM
                   ? FAIL_MEMORY(err)
                   : FAIL(err, CODE_PROTOCOL, "the daemon's reply is not a valid message");
    free(body);
    return code;
}

static void show_working(const Wire__Working *working) {
    char what[128], done[32] = "";
    text_escape(what, sizeof what, (const char *)working->what.data, working->what.len);
    if (working->total)
        snprintf(done, sizeof done, ": %u%%",
                 (unsigned)(100 * (double)min_u64(working->done, working->total) /
                            (double)working->total));
    fprintf(stderr, "latentd is %s%s%s%s\n", what, working->dataset.len ? " of " : "",
            working->dataset.len ? quote_bytes(working->dataset.data, working->dataset.len).text
                                 : "",
            done);
}

static int exchange(struct connection *conn, const void *frame, size_t size, Wire__Reply **reply,
                    struct error *err) {
    drop_fds(conn);
    TRY(send_all(conn, frame, size, err));
    for (;;) {
        TRY(receive_reply(conn, reply, err));
        if ((*reply)->body_case != WIRE__REPLY__BODY_WORKING)
            return CODE_OK;
        show_working((*reply)->working);
        frame_free_message(*reply);
        *reply = NULL;
    }
}

int connection_call_packed(struct connection *conn, const void *frame, size_t size,
                           Wire__Reply__BodyCase expected, Wire__Reply **reply, struct error *err) {
    if (!connection_is_open(conn))
        return FAIL(err, CODE_UNAVAILABLE, "the connection to the daemon is closed");
    Wire__Reply *got = NULL;
    int code = exchange(conn, frame, size, &got, err);
    if (code == CODE_OK && got->code == CODE_OK && got->body_case != expected)
        code = FAIL(err, CODE_PROTOCOL, "the daemon's reply does not fit the request");
    if (code != CODE_OK) {
        connection_close(conn);
    } else if (got->code != CODE_OK) {
        code = got->code > CODE_END && got->code < CODES ? (int)got->code : CODE_PROTOCOL;
        error_set(err, code, "%.*s", (int)got->message.len,
                  got->message.len ? (const char *)got->message.data : "");
    }
    if (code == CODE_OK && reply)
        *reply = got;
    else
        frame_free_message(got);
    return code;
}

static bool has_new_options(const Wire__OpenStream *request) {
    return request->n_combine || request->n_by_field || request->block ||
           (request->kind_case == WIRE__OPEN_STREAM__KIND_ROWS && request->rows->skip_first);
}

/* A daemon of revision 0 would pass over these options without a word. */
static bool needs_revision(const Wire__Request *request) {
    switch (request->body_case) {
    case WIRE__REQUEST__BODY_OPEN_STREAM:
        return has_new_options(request->open_stream);
    case WIRE__REQUEST__BODY_STATISTICS:
        return has_new_options(request->statistics);
    case WIRE__REQUEST__BODY_DESCRIBE_MIXTURE:
        return request->describe_mixture->repeats > 1;
    case WIRE__REQUEST__BODY_READ_SAMPLE:
        return request->read_sample->n_fields > 0;
    default:
        return false;
    }
}

int connection_call(struct connection *conn, const Wire__Request *request,
                    Wire__Reply__BodyCase expected, Wire__Reply **reply, struct error *err) {
    if (connection_is_open(conn) && conn->revision == 0 && needs_revision(request))
        return FAIL(err, CODE_PROTOCOL,
                    "an option is newer than the daemon; upgrade and restart it");
    struct buffer frame = {0};
    int code = frame_pack(&request->base, &frame, err);
    if (code == CODE_OK)
        code = connection_call_packed(conn, frame.data, frame.size, expected, reply, err);
    buffer_free(&frame);
    return code;
}

static int connect_to(struct connection *conn, const char *path, struct error *err) {
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return FAIL_ERRNO(err, "cannot make a socket");
    owned_fd_adopt(&conn->socket, fd);
    if (address_connect(fd, path) == 0)
        return CODE_OK;
    if (errno == EACCES || errno == EPERM)
        return FAIL(err, CODE_DENIED, "uid %u may not connect to %s; %s", geteuid(),
                    quote(path).text,
                    strcmp(path, SYSTEM_SOCKET) == 0
                        ? "the system service admits members of the group latentd"
                        : "a store is private to its daemon's user, and a socket admits those who "
                          "may write to it");
    if (errno == ENAMETOOLONG)
        return FAIL_ERRNO(err, "cannot connect to %s", quote(path).text);
    error_set_errno(err, CODE_UNAVAILABLE, "no daemon listens on %s", quote(path).text);
    return CODE_UNAVAILABLE;
}

int connection_open(struct connection *conn, const char *path, uint64_t deadline,
                    bool shows_progress, const struct interrupt *interrupt, struct error *err) {
    connection_close(conn);
    *conn = (struct connection){.interrupt = interrupt, .deadline = deadline};
    Wire__Hello hello = WIRE__HELLO__INIT;
    hello.oldest = hello.newest = PROTOCOL_VERSION;
    hello.wants_working = shows_progress;
    Wire__Reply *reply = NULL;
    int code = connect_to(conn, path, err);
    if (code == CODE_OK)
        code = connection_call(conn, &WIRE_REQUEST(HELLO, hello, &hello), WIRE__REPLY__BODY_HELLO,
                               &reply, err);
    conn->revision = reply ? reply->hello->revision : 0;
    frame_free_message(reply);
    if (code != CODE_OK)
        connection_close(conn);
    conn->deadline = NO_DEADLINE;
    return code;
}
