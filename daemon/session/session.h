/* What one connection holds and asks for. A session is used by one job at a time, and by the loop
 * only between its jobs. */
#pragma once

#include "daemon/base/progress.h"
#include "daemon/catalog/store.h"
#include "daemon/dataset/policy.h"
#include "daemon/session/log.h"
#include "daemon/stream/scheduler.h"
#include "daemon/write/writer.h"
#include "proto/frame.h"

#include <sys/socket.h>

#define NO_UID UINT32_MAX

/* Since the daemon started. */
struct counters {
    _Atomic uint64_t connections, requests, written_bytes;
    _Atomic uint64_t failures[CODES]; /* Of requests, and of streams. */
};

/* What all sessions share. */
struct service {
    struct store *store;
    struct scheduler *scheduler;
    struct budget budget;
    uint64_t user_memory; /* The most of the budget that one user may hold; 0 for no quota. */
    unsigned threads;
    const char *socket_path;
    uint64_t started_at;
    uint8_t instance[16]; /* Random, so that ranks can tell whether they share a daemon. */

    struct counters counters;

    /* Guards the lists, and each session's `role`, `uses` and `rewrite`. Never held while waiting
     * for the disk. */
    pthread_mutex_t lock;
    struct session *sessions;
    struct account *accounts;
};

/* What `status` shows of a session that holds a writer or a stream. */
struct role {
    struct dataset *dataset;
    struct composite
        *composite; /* The mixture or join of its stream, whose first dataset that is. */
    uint64_t version;
    struct stream *stream;
    uint32_t data_rank, data_size, replica_role;
    uint8_t writer_id[WRITER_ID_BYTES];
    bool writes, fetches;
};

struct session {
    struct service *service;
    struct session *next;
    int socket;
    struct ucred peer;
    uint64_t number; /* Counts from 1. */
    bool greeted, wants_working;
    bool asked_to_write;      /* Set under the service's lock, before its ring is sized. */
    struct identity identity; /* This and the budget are set once it is greeted. */
    struct budget *budget;    /* Its user's. Charge this, and not the service's. */
    struct buffer uses;       /* access.c's. */
    _Atomic bool cancelled;   /* Nobody wants the reply any more. */

    unsigned join_depth; /* Of the joins that the request is in the middle of opening. */

    struct role role;
    struct writer *writer;
    struct rewrite *rewrite;
    struct progress rewrite_progress;
    _Atomic int
        rewrite_stopped_with;  /* CODE_DENIED or CODE_NOT_FOUND: its dataset was taken away. */
    struct shared_memory ring; /* Of a writer, or for reading samples. */
    _Atomic uint64_t bytes_written;
    _Atomic uint64_t bytes_promised; /* This and the next are admission.c's. */
    bool has_unflushed;
    _Atomic uint64_t failed_at; /* When its stream's failure was last logged. */
    int bell, client_bell;

    /* The reply, or as much of it as the socket has not taken. */
    bool replied, hang_up;
    struct buffer reply;
    size_t reply_sent;
    int reply_fds[FRAME_MAX_FDS];
    size_t reply_fd_count;
};

/* `write` is one of log.h's functions. The line begins with who the client is. */
#define SESSION_LOG(write, session, format, ...) \
    write("pid %d of uid %u " format, (int)(session)->peer.pid, (session)->peer.uid, __VA_ARGS__)

void session_init(struct session *session, struct service *service, int socket);
void session_destroy(struct session *session);

/* Sends as much of the reply as the socket takes now. Sets `hang_up` if the client is gone. */
void session_send(struct session *session);

/* For the handlers. One that returns without replying gets an empty reply, or its error. */
int session_reply(struct session *session, const Wire__Reply *reply, struct error *err);
void session_attach(struct session *session, int fd);
/* Counts it, and logs it if an operator would want to know. `name` is a dataset's, or NULL. */
void session_note_failure(struct session *session, int code, const char *name, const char *message);
int session_check_no_role(const struct session *session, struct error *err);
/* Takes over the role's dataset. Fails if another session still has its writer id. */
int session_set_role(struct session *session, const struct role *role, struct error *err);
