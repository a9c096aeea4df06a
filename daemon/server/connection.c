#include "daemon/server/connection.h"

#include "daemon/requests/dispatch.h"
#include "daemon/session/log.h"
#include "proto/clock.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Memory follows the bytes that have come, not the length that is claimed. */
#define READ_STEP MIB
#define KEPT_CAPACITY (64 * KIB)
/* What all frames above that size may take while they are half sent or unread. */
#define MAX_PARKED_BYTES (4 * MAX_FRAME_BYTES)
#define PARKING_PATIENCE (5 * SECOND)

struct connection {
    struct job job; /* First, so that a job is its connection. */
    struct connections *all;
    struct connection *next;
    uv_poll_t socket_watch, bell_watch;
    unsigned watches;
    int events;
    bool working, closing;
    struct buffer frame;
    uint64_t parked_bytes, parked_at;
    struct session session;
};

static void on_socket(uv_poll_t *watch, int status, int events);

static void on_watch_closed(uv_handle_t *watch) {
    struct connection *connection = watch->data;
    if (--connection->watches)
        return;
    struct connections *all = connection->all;
    struct connection **link = &all->first;
    while (*link != connection)
        link = &(*link)->next;
    *link = connection->next;
    session_destroy(&connection->session);
    buffer_free(&connection->frame);
    free(connection);
    if (--all->count == 0)
        all->on_none_left(all);
}

static void end_session(struct job *job) {
    session_end(&((struct connection *)job)->session);
}

/* The socket closes last, so a client that waits for that knows that all it held is free. */
static void on_session_ended(struct job *job) {
    struct connection *connection = (struct connection *)job;
    if (connection->watches == 2)
        uv_close((uv_handle_t *)&connection->bell_watch, on_watch_closed);
    uv_close((uv_handle_t *)&connection->socket_watch, on_watch_closed);
}

static void set_parked(struct connection *connection, uint64_t bytes) {
    if (bytes && !connection->parked_bytes)
        connection->parked_at = clock_now();
    connection->all->parked_bytes += bytes - connection->parked_bytes;
    connection->parked_bytes = bytes;
}

static void start_job(struct connection *connection, void (*run)(struct job *),
                      void (*done)(struct job *)) {
    set_parked(connection, 0);
    connection->working = true;
    connection->job = (struct job){run, done, NULL};
    jobs_submit(connection->all->jobs, &connection->job);
}

static void close_connection(struct connection *connection) {
    if (!connection->closing)
        uv_poll_stop(&connection->socket_watch);
    connection->closing = true;
    connection->session.cancelled = true;
    if (connection->working)
        return;
    buffer_free(&connection->frame);
    buffer_free(&connection->session.reply);
    start_job(connection, end_session, on_session_ended);
}

/* The oldest frame if its client dawdles. Otherwise the newest, so that the others get through. */
static struct connection *choose_to_drop(const struct connections *all) {
    struct connection *oldest = NULL, *newest = NULL;
    for (struct connection *other = all->first; other; other = other->next) {
        if (other->parked_bytes && (!oldest || other->parked_at < oldest->parked_at))
            oldest = other;
        if (other->parked_bytes && (!newest || other->parked_at > newest->parked_at))
            newest = other;
    }
    return oldest && clock_now() - oldest->parked_at > PARKING_PATIENCE ? oldest : newest;
}

/* Counts what now waits for this client. A client that is dropped connects and asks again. */
static void park(struct connection *connection) {
    struct connections *all = connection->all;
    if (connection->working)
        return;
    uint64_t bytes = connection->frame.size + connection->session.reply.size;
    set_parked(connection, bytes > KEPT_CAPACITY ? bytes : 0);
    struct connection *dropped;
    while (all->parked_bytes > MAX_PARKED_BYTES && (dropped = choose_to_drop(all))) {
        log_warning("dropped pid %d of uid %u, with %s of a frame: unfinished frames may take %s "
                    "in all",
                    (int)dropped->session.peer.pid, (unsigned)dropped->session.peer.uid,
                    phrase_size(dropped->parked_bytes).text, phrase_size(MAX_PARKED_BYTES).text);
        close_connection(dropped);
    }
}

static void watch_for(struct connection *connection, int events) {
    if (events != connection->events &&
        uv_poll_start(&connection->socket_watch, events, on_socket) != 0)
        close_connection(connection);
    connection->events = events;
}

static void on_bell(uv_poll_t *watch, int status, int events) {
    (void)events;
    struct connection *connection = watch->data;
    char rings[256];
    ssize_t got = recv(connection->session.bell, rings, sizeof rings, MSG_DONTWAIT);
    if (status < 0 || got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR))
        uv_poll_stop(watch);
    scheduler_wake(connection->all->service->scheduler);
}

static bool watch_bell(struct connection *connection) {
    if (!connection->session.role.stream || connection->watches == 2)
        return true;
    if (uv_poll_init(connection->all->loop, &connection->bell_watch, connection->session.bell) != 0)
        return false;
    connection->watches++;
    connection->bell_watch.data = connection;
    return uv_poll_start(&connection->bell_watch, UV_READABLE, on_bell) == 0;
}

static void go_on(struct connection *connection) {
    if (connection->closing || connection->session.hang_up || !watch_bell(connection))
        close_connection(connection);
    else
        watch_for(connection, connection->session.reply.size ? UV_WRITABLE : UV_READABLE);
    park(connection);
}

static void handle_request(struct job *job) {
    struct connection *connection = (struct connection *)job;
    session_handle(&connection->session, (uint8_t *)connection->frame.data + FRAME_HEADER_BYTES,
                   connection->frame.size - FRAME_HEADER_BYTES);
}

static void on_request_handled(struct job *job) {
    struct connection *connection = (struct connection *)job;
    connection->working = false;
    connection->frame.size = 0;
    if (connection->frame.capacity > KEPT_CAPACITY)
        buffer_free(&connection->frame);
    go_on(connection);
}

static size_t frame_size(const struct buffer *frame) {
    uint32_t body = 0;
    if (frame->size >= FRAME_HEADER_BYTES)
        memcpy(&body, frame->data, sizeof body);
    return FRAME_HEADER_BYTES + body;
}

/* Reads the header and at most one step of the body, so that every client gets its turn. */
static void read_frame(struct connection *connection) {
    struct buffer *frame = &connection->frame;
    for (int turn = 0; turn < 2; turn++) {
        size_t wanted = min_u64(frame_size(frame) - frame->size, READ_STEP);
        ssize_t got = buffer_reserve(frame, wanted)
                          ? recv(connection->session.socket, (uint8_t *)frame->data + frame->size,
                                 wanted, MSG_DONTWAIT)
                          : 0;
        if (got < 0 && (errno == EAGAIN || errno == EINTR))
            return;
        frame->size += got > 0 ? (size_t)got : 0;
        if (got <= 0 || frame_size(frame) > FRAME_HEADER_BYTES + MAX_FRAME_BYTES) {
            close_connection(connection);
            return;
        }
        if (frame->size == frame_size(frame)) {
            start_job(connection, handle_request, on_request_handled);
            return;
        }
    }
}

static void on_socket(uv_poll_t *watch, int status, int events) {
    struct connection *connection = watch->data;
    if (status < 0 || (events & UV_DISCONNECT)) {
        close_connection(connection);
    } else if (connection->working) {
        watch_for(connection, UV_DISCONNECT); /* The next request must wait. */
    } else if (events & UV_WRITABLE) {
        session_send(&connection->session);
        go_on(connection);
    } else {
        read_frame(connection);
        park(connection);
    }
}

void connection_open(struct connections *connections, int socket) {
    struct connection *connection = calloc(1, sizeof *connection);
    if (!connection || uv_poll_init(connections->loop, &connection->socket_watch, socket) != 0) {
        log_error("out of memory for a new connection");
        free(connection);
        close(socket);
        return;
    }
    connection->all = connections;
    connection->next = connections->first;
    connections->first = connection;
    connections->count++;
    connection->watches = 1;
    connection->socket_watch.data = connection;
    session_init(&connection->session, connections->service, socket);
    go_on(connection);
}

unsigned connections_count_of(const struct connections *connections, uid_t uid) {
    unsigned count = 0;
    for (const struct connection *other = connections->first; other; other = other->next)
        count += other->session.peer.uid == uid;
    return count;
}

void connections_close_all(struct connections *connections) {
    for (struct connection *connection = connections->first; connection;
         connection = connection->next)
        close_connection(connection);
}
