#include "daemon/remote/fetcher.h"

#include "daemon/base/task.h"
#include "proto/clock.h"
#include "proto/frame.h"
#include "proto/text.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#define LOOKING_PERIOD_MS 50
#define RETRY_MS 5

struct fetch_message {
    struct hash id;
    uint64_t offset, length;
};

int fetcher_connect(struct fetcher *fetcher, int *theirs, struct error *err) {
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair) != 0)
        return FAIL_ERRNO(err, "cannot make a socket pair");
    pthread_mutex_lock(&fetcher->lock);
    bool taken = fetcher->socket >= 0;
    fetcher->socket = taken ? fetcher->socket : pair[0];
    pthread_mutex_unlock(&fetcher->lock);
    if (!taken) {
        *theirs = pair[1];
        return CODE_OK;
    }
    close(pair[0]);
    close(pair[1]);
    return FAIL(err, CODE_BUSY, "the dataset has a fetcher already");
}

void fetcher_disconnect(struct fetcher *fetcher) {
    pthread_mutex_lock(&fetcher->lock);
    if (fetcher->socket >= 0)
        close(fetcher->socket);
    fetcher->socket = -1;
    pthread_mutex_unlock(&fetcher->lock);
}

bool fetcher_is_connected(struct fetcher *fetcher) {
    pthread_mutex_lock(&fetcher->lock);
    bool connected = fetcher->socket >= 0;
    pthread_mutex_unlock(&fetcher->lock);
    return connected;
}

/* It wakes often, which also shows the watchdog that this thread is not stuck. */
static int await(const struct fetch *fetch, int socket, int milliseconds, struct error *err) {
    if (fetch->cancelled && *fetch->cancelled)
        return FAIL(err, CODE_INTERRUPTED, "it was stopped");
    TRY(task_check_wanted(err));
    fetch->fetcher->waited_at = clock_now();
    poll(&(struct pollfd){socket, POLLIN, 0}, 1, milliseconds);

    return CODE_OK;
}

static bool try_send(struct fetcher *fetcher, const struct fetch_message *message, int socket) {
    pthread_mutex_lock(&fetcher->lock);
    bool sent = fetcher->socket >= 0 &&
                frame_send(fetcher->socket, message, sizeof *message, &socket, 1) > 0;
    pthread_mutex_unlock(&fetcher->lock);
    return sent;
}

int fetch_begin(struct fetch *fetch, const struct object *object, uint64_t offset, uint64_t length,
                uint64_t deadline, struct error *err) {
    int pair[2], code = CODE_OK;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) != 0)
        return FAIL_ERRNO(err, "cannot make a socket pair");
    fetch->socket = pair[0];
    fetch->answered = false;
    fetch->started_at = clock_now();
    setsockopt(pair[1], SOL_SOCKET, SO_SNDBUF, &(int){2 * MIB}, sizeof(int));
    while (code == CODE_OK &&
           !try_send(fetch->fetcher, &(struct fetch_message){object->id, offset, length}, pair[1]))
        code = clock_now() < deadline
                   ? await(fetch, -1, RETRY_MS, err)
                   : FAIL(err, CODE_IO,
                          "nothing on this node is fetching its data; keep the dataset open in a "
                          "process of the user who first opened it, and try again");
    close(pair[1]);
    fetch->fetcher->requests += code == CODE_OK;
    return code;
}

/* Stops early only at the answer's end. */
static int receive(struct fetch *fetch, void *out, size_t size, size_t *done, struct error *err) {
    for (*done = 0; *done < size;) {
        ssize_t got = recv(fetch->socket, (uint8_t *)out + *done, size - *done, MSG_DONTWAIT);
        if (got > 0)
            *done += (size_t)got;
        else if (got < 0 && (errno == EAGAIN || errno == EINTR))
            TRY(await(fetch, fetch->socket, LOOKING_PERIOD_MS, err));
        else
            break;
    }
    return CODE_OK;
}

/* A client's other codes would make the loader reconnect, or end its epoch. */
static int take_failure(struct fetch *fetch, uint32_t status, struct error *err) {
    char text[ERROR_MESSAGE_BYTES / 2], escaped[ERROR_MESSAGE_BYTES];
    size_t size;
    TRY(receive(fetch, text, sizeof text, &size, err));
    text_escape(escaped, sizeof escaped, text, size);
    bool kept = status == CODE_NOT_FOUND || status == CODE_DENIED || status == CODE_DAMAGED;
    return FAIL(err, kept ? (int)status : CODE_IO, "%s", escaped);
}

int fetch_read(struct fetch *fetch, void *out, size_t size, struct error *err) {
    uint32_t status;
    size_t done = 0;
    if (!fetch->answered) {
        TRY(receive(fetch, &status, sizeof status, &done, err));
        if ((fetch->answered = done == sizeof status) && status != CODE_OK)
            return take_failure(fetch, status, err);
    }
    if (fetch->answered)
        TRY(receive(fetch, out, size, &done, err));
    if (!fetch->answered || done < size)
        return FAIL(err, CODE_UNAVAILABLE, "the fetcher has gone");
    fetch->fetcher->bytes += size;
    return CODE_OK;
}

void fetch_end(struct fetch *fetch) {
    if (fetch->socket < 0)
        return;
    close(fetch->socket);
    fetch->socket = -1;
    fetch->fetcher->busy_ns += clock_now() - fetch->started_at;
}
