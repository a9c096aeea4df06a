/* The daemon's end of a fetcher: a client that reads a remote dataset's objects with its user's
 * credentials. Each request takes a socket of its own to the fetcher, on which the answer comes, so
 * either side gives a request up by closing that. latentd.h describes the messages. */
#pragma once

#include "daemon/remote/object.h"
#include "proto/error.h"

#include <pthread.h>
#include <stdatomic.h>

struct fetcher {
    pthread_mutex_t lock; /* Guards the next. Never held while waiting. */
    int socket;           /* -1 while there is none. */
    _Atomic uint64_t requests, bytes, busy_ns;
    _Atomic uint64_t waited_at;
};

/* Gives the other end of its socket. Fails with CODE_BUSY if it has one. */
int fetcher_connect(struct fetcher *fetcher, int *theirs, struct error *err);
void fetcher_disconnect(struct fetcher *fetcher);
bool fetcher_is_connected(struct fetcher *fetcher);

/* Set the first two members, and `socket` to -1. End it even after a failure. */
struct fetch {
    struct fetcher *fetcher;
    const _Atomic bool *cancelled; /* May be NULL. It also stops with this thread's task. */
    int socket;
    bool answered;
    uint64_t started_at;
};

/* Waits for a fetcher if there is none, until `deadline`. */
int fetch_begin(struct fetch *fetch, const struct object *object, uint64_t offset, uint64_t length,
                uint64_t deadline, struct error *err);
/* The next bytes of the answer. CODE_UNAVAILABLE means that the fetcher has gone. */
int fetch_read(struct fetch *fetch, void *out, size_t size, struct error *err);
void fetch_end(struct fetch *fetch);
