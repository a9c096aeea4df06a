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
struct link {
    struct owned_fd socket;
    const struct interrupt *interrupt;
    uint64_t deadline;
    int fds[FRAME_MAX_FDS]; /* That came with the last reply. */
    size_t fd_count;
};

static inline bool link_is_open(const struct link *link) {
    return link->socket.open;
}

/* Connects and agrees on the protocol. CODE_UNAVAILABLE means that nobody listens. With
 * `shows_progress`, long waits for a reply are explained on standard error. */
int link_open(struct link *link, const char *path, uint64_t deadline, bool shows_progress,
              const struct interrupt *interrupt, struct error *err);
void link_close(struct link *link);
/* Closes, after giving the daemon a moment to free what the connection held. */
void link_hang_up(struct link *link);

/* Gives a reply whose body is `expected`, to free with frame_free_message(); `reply` may be NULL.
 * The daemon's refusal comes back as its code. Any other failure closes the link, and
 * CODE_UNAVAILABLE then means that the daemon went away. */
int link_call(struct link *link, const Wire__Request *request, Wire__Reply__BodyCase expected,
              Wire__Reply **reply, struct error *err);
int link_call_packed(struct link *link, const void *frame, size_t size,
                     Wire__Reply__BodyCase expected, Wire__Reply **reply, struct error *err);

/* Takes the next descriptor of the last reply, or gives -1. */
int link_take_fd(struct link *link);
