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
#define HANG_UP_PATIENCE (2 * SECOND)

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

int link_take_fd(struct link *link) {
    if (link->fd_count == 0)
        return -1;
    int fd = link->fds[0];
    memmove(link->fds, link->fds + 1, --link->fd_count * sizeof fd);
    return fd;
}

static void drop_fds(struct link *link) {
    while (link->fd_count)
        close(link_take_fd(link));
}

void link_close(struct link *link) {
    drop_fds(link);
    /* A child that was spawned without our fork handlers may still share the socket. */
    if (link_is_open(link))
        shutdown(link->socket.fd, SHUT_RDWR);
    owned_fd_close(&link->socket);
}

void link_hang_up(struct link *link) {
    if (link_is_open(link) && shutdown(link->socket.fd, SHUT_WR) == 0)
        wait_for(link->socket.fd, POLLRDHUP, clock_now() + HANG_UP_PATIENCE, NULL, NULL);
    link_close(link);
}

static int wait_on(struct link *link, short events, struct error *err) {
    int code = wait_for(link->socket.fd, events, link->deadline, link->interrupt, err);
    return code == CODE_TIMEOUT ? FAIL(err, CODE_TIMEOUT, "the daemon does not answer") : code;
}

/* A failure here shows when reading, after any parting words from the daemon. */
static int send_all(struct link *link, const uint8_t *bytes, size_t size, struct error *err) {
    while (size) {
        ssize_t sent = frame_send(link->socket.fd, bytes, size, NULL, 0);
        if (sent < 0 && (errno == EPIPE || errno == ECONNRESET))
            break;
        if (sent < 0 && errno != EAGAIN && errno != EINTR)
            return FAIL_ERRNO(err, "cannot write to the daemon");
        if (sent < 0) {
            TRY(wait_on(link, POLLOUT, err));
            continue;
        }
        bytes += sent;
        size -= (size_t)sent;
    }
    return CODE_OK;
}

static void keep_fds(struct link *link, struct msghdr *message) {
    struct cmsghdr *header = CMSG_FIRSTHDR(message);
    if (!header || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
        return;
    drop_fds(link);
    link->fd_count = min_u64((header->cmsg_len - CMSG_LEN(0)) / sizeof(int), FRAME_MAX_FDS);
    memcpy(link->fds, CMSG_DATA(header), link->fd_count * sizeof(int));
}

static int receive_all(struct link *link, void *bytes, size_t size, struct error *err) {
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
        ssize_t got = recvmsg(link->socket.fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
        if (got < 0 && (errno == EAGAIN || errno == EINTR)) {
            TRY(wait_on(link, POLLIN, err));
            continue;
        }
        if (got <= 0)
            return FAIL(err, CODE_UNAVAILABLE, "the daemon closed the connection");
        keep_fds(link, &message);
        if (message.msg_flags & MSG_CTRUNC)
            return FAIL(err, CODE_IO, "this process has too many open files; raise `ulimit -n`");
        done += (size_t)got;
    }
    return CODE_OK;
}

static int receive_reply(struct link *link, Wire__Reply **reply, struct error *err) {
    uint32_t length;
    TRY(receive_all(link, &length, sizeof length, err));
    if (length > MAX_FRAME_BYTES)
        return FAIL(err, CODE_PROTOCOL, "what listens there is not latentd");
    void *body = malloc(length + 1);
    int code = body ? receive_all(link, body, length, err) : FAIL_MEMORY(err);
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

static int exchange(struct link *link, const void *frame, size_t size, Wire__Reply **reply,
                    struct error *err) {
    drop_fds(link);
    TRY(send_all(link, frame, size, err));
    for (;;) {
        TRY(receive_reply(link, reply, err));
        if ((*reply)->body_case != WIRE__REPLY__BODY_WORKING)
            return CODE_OK;
        show_working((*reply)->working);
        frame_free_message(*reply);
        *reply = NULL;
    }
}

int link_call_packed(struct link *link, const void *frame, size_t size,
                     Wire__Reply__BodyCase expected, Wire__Reply **reply, struct error *err) {
    if (!link_is_open(link))
        return FAIL(err, CODE_UNAVAILABLE, "the connection to the daemon is closed");
    Wire__Reply *got = NULL;
    int code = exchange(link, frame, size, &got, err);
    if (code == CODE_OK && got->code == CODE_OK && got->body_case != expected)
        code = FAIL(err, CODE_PROTOCOL, "the daemon's reply does not fit the request");
    if (code != CODE_OK) {
        link_close(link);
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

int link_call(struct link *link, const Wire__Request *request, Wire__Reply__BodyCase expected,
              Wire__Reply **reply, struct error *err) {
    struct buffer frame = {0};
    int code = frame_pack(&request->base, &frame, err);
    if (code == CODE_OK)
        code = link_call_packed(link, frame.data, frame.size, expected, reply, err);
    buffer_free(&frame);
    return code;
}

static int connect_to(struct link *link, const char *path, struct error *err) {
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return FAIL_ERRNO(err, "cannot make a socket");
    owned_fd_adopt(&link->socket, fd);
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

int link_open(struct link *link, const char *path, uint64_t deadline, bool shows_progress,
              const struct interrupt *interrupt, struct error *err) {
    link_close(link);
    *link = (struct link){.interrupt = interrupt, .deadline = deadline};
    Wire__Hello hello = WIRE__HELLO__INIT;
    hello.oldest = hello.newest = PROTOCOL_VERSION;
    hello.wants_working = shows_progress;
    int code = connect_to(link, path, err);
    if (code == CODE_OK)
        code = link_call(link, &WIRE_REQUEST(HELLO, hello, &hello), WIRE__REPLY__BODY_HELLO, NULL,
                         err);
    if (code != CODE_OK)
        link_close(link);
    link->deadline = NO_DEADLINE;
    return code;
}
