/* The loop's side of one client: it reads a frame, hands it to a job, and reads the next only when
 * the reply has left. So a client that stops reading or writing costs one frame, and no time. */
#pragma once

#include "daemon/server/jobs.h"
#include "daemon/session/session.h"

struct connection;

struct connections {
    uv_loop_t *loop;
    struct jobs *jobs;
    struct service *service;
    void (*on_none_left)(struct connections *connections);
    struct connection *first;
    unsigned count;
    uint64_t parked_bytes; /* Of large frames that wait for their clients, in either direction. */
};

/* Takes over the socket, even on failure. */
void connection_open(struct connections *connections, int socket);
unsigned connections_count_of(const struct connections *connections, uid_t uid);
void connections_close_all(struct connections *connections);
