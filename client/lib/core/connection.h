/* One connection to the daemon, used for one request at a time. */
#pragma once

#include "client/lib/core/process.h"
#include "proto/frame.h"

#define NO_DEADLINE UINT64_MAX

struct interrupt {
    bool (*asked)(void *context);
    void *context;
};

/* Sleeps until `fd` is ready, or gives CODE_TIMEOUT without a message. `fd` may be -1. */
int wait_for(int fd, short events, uint64_t deadline, const struct interrupt *interrupt,
             struct error *err);

/* All zeros is closed. It must not move while open. */
struct connection {
    struct owned_fd socket;
    const struct interrupt *interrupt;
    uint64_t deadline;
    uint32_t revision;      /* The daemon's. */
    int fds[FRAME_MAX_FDS]; /* That came with the last reply. */
    size_t fd_count;
};

static inline bool connection_is_open(const struct connection *conn) {
    return conn->socket.open;
}

/* Connects and agrees on the protocol. CODE_UNAVAILABLE means that nobody listens. With
 * `shows_progress`, long waits for a reply are explained on standard error. */
int connection_open(struct connection *conn, const char *path, uint64_t deadline,
                    bool shows_progress, const struct interrupt *interrupt, struct error *err);
void connection_close(struct connection *conn);
/* Closes, after giving the daemon a moment to free what the connection held. */
void connection_hang_up(struct connection *conn);

/* Gives a reply whose body is `expected`, to free with frame_free_message(); `reply` may be NULL.
 * The daemon's refusal comes back as its code. Any other failure closes the connection, and
 * CODE_UNAVAILABLE then means that the daemon went away. */
int connection_call(struct connection *conn, const Wire__Request *request,
                    Wire__Reply__BodyCase expected, Wire__Reply **reply, struct error *err);
int connection_call_packed(struct connection *conn, const void *frame, size_t size,
                           Wire__Reply__BodyCase expected, Wire__Reply **reply, struct error *err);

/* Takes the next descriptor of the last reply, or gives -1. */
int connection_take_fd(struct connection *conn);
