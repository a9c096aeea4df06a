#include "daemon/server/server.h"

#include "daemon/select/composite.h"
#include "daemon/server/connection.h"
#include "daemon/server/supervisor.h"
#include "daemon/session/log.h"
#include "proto/clock.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

#define MAX_CONNECTIONS 4096
#define FDS_PER_CONNECTION 6
#define FDS_KEPT_BACK 256
#define ACCEPT_RETRY_MS 100
#define LOG_FLUSH_MS 10000

struct server {
    struct connections connections; /* First, so that they are their server. */
    struct service service;
    uv_loop_t loop;
    struct listener *listeners;
    uv_poll_t accept_watches[SERVER_LISTENERS];
    uv_signal_t signals[2];
    uv_timer_t idle_timer, retry_timer, log_timer;
    struct supervisor supervisor;
    const struct config *config;
    uint64_t idle_exit_ms;
    unsigned max_connections;
    bool stopping;
};

static void close_handle(void *handle) {
    if (((uv_handle_t *)handle)->loop)
        uv_close(handle, NULL);
}

static void finish_stopping(struct server *server) {
    jobs_stop(server->connections.jobs);
    close_handle(&server->supervisor.timer);
    close_handle(&server->log_timer);
    for (size_t i = 0; i < COUNT_OF(server->signals); i++)
        close_handle(&server->signals[i]);
}

static void stop(struct server *server, const char *reason) {
    if (server->stopping)
        return;
    server->stopping = true;
    log_line("stopping: %s", reason);
    supervisor_stopping();
    for (size_t i = 0; i < SERVER_LISTENERS; i++) {
        close_handle(&server->accept_watches[i]);
        listener_close(&server->listeners[i]);
    }
    close_handle(&server->idle_timer);
    close_handle(&server->retry_timer);
    if (server->connections.count)
        connections_close_all(&server->connections);
    else
        finish_stopping(server);
}

static void on_signal(uv_signal_t *handle, int number) {
    stop(handle->loop->data, number == SIGINT ? "SIGINT" : "SIGTERM");
}

static void on_idle(uv_timer_t *timer) {
    struct server *server = timer->loop->data;
    if (server->connections.count == 0)
        stop(server, "no clients are left");
}

static void on_log_timer(uv_timer_t *timer) {
    (void)timer;
    log_flush(false);
}

static void on_none_left(struct connections *connections) {
    struct server *server = (struct server *)connections;
    if (server->stopping)
        finish_stopping(server);
    else if (server->idle_exit_ms)
        uv_timer_start(&server->idle_timer, on_idle, server->idle_exit_ms, 0);
}

/* Root has no quota, so that an operator can look while a user is at theirs. */
static int admit(const struct server *server, uid_t uid, struct error *err) {
    uint64_t quota = server->config->user_connections;
    if (server->connections.count >= server->max_connections)
        return FAIL(err, CODE_BUSY,
                    "latentd has %u connections, its limit; close some loaders and writers",
                    server->max_connections);
    if (quota && uid != 0 && connections_count_of(&server->connections, uid) >= quota)
        return FAIL(err, CODE_BUSY,
                    "uid %u has %" PRIu64 " connections to latentd, the quota of each user; close "
                    "some loaders and writers, or have user-connections raised",
                    (unsigned)uid, quota);
    return CODE_OK;
}

static void welcome(struct server *server, int socket) {
    struct error err;
    struct ucred peer = {0};
    socklen_t size = sizeof peer;
    int code = getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0
                   ? admit(server, peer.uid, &err)
                   : FAIL_ERRNO(&err, "cannot tell who has connected");
    if (code == CODE_OK) {
        connection_open(&server->connections, socket);
        return;
    }
    log_warning("refused pid %d of uid %u: %s", (int)peer.pid, (unsigned)peer.uid, err.message);
    struct buffer frame = {0};
    Wire__Reply reply = WIRE__REPLY__INIT;
    reply.code = (uint32_t)code;
    reply.message = wire_text(err.message);
    if (frame_pack(&reply.base, &frame, NULL) == CODE_OK)
        frame_send(socket, frame.data, frame.size, NULL, 0);
    buffer_free(&frame);
    close(socket);
}

static void start_accepting(uv_timer_t *timer);

static void on_client(uv_poll_t *watch, int status, int events) {
    (void)status, (void)events;
    struct server *server = watch->loop->data;
    const struct listener *listener = watch->data;
    int socket = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (socket >= 0) {
        welcome(server, socket);
    } else if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
        /* Out of descriptors or memory. The client is still waiting, so pause rather than spin. */
        struct error err;
        error_set_errno(&err, CODE_IO, "cannot accept clients for now");
        log_error("%s", err.message);
        uv_poll_stop(watch);
        uv_timer_start(&server->retry_timer, start_accepting, ACCEPT_RETRY_MS, 0);
    }
}

static void start_accepting(uv_timer_t *timer) {
    struct server *server = timer->loop->data;
    for (size_t i = 0; i < SERVER_LISTENERS; i++)
        if (server->listeners[i].name)
            uv_poll_start(&server->accept_watches[i], UV_READABLE, on_client);
}

static unsigned raise_descriptor_limit(void) {
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
    getrlimit(RLIMIT_NOFILE, &limit);
    uint64_t spare = limit.rlim_cur - min_u64(limit.rlim_cur / 2, FDS_KEPT_BACK);
    return (unsigned)min_u64(spare / FDS_PER_CONNECTION, MAX_CONNECTIONS);
}

/* What the connections leave, and a quarter of what is kept back for everything else. */
static uint64_t spare_descriptors(unsigned connections) {
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    uint64_t left = limit.rlim_cur - (uint64_t)connections * FDS_PER_CONNECTION;
    return left - min_u64(left, FDS_KEPT_BACK) * 3 / 4;
}

static int start(struct server *server, struct error *err) {
    static const int numbers[] = {SIGTERM, SIGINT};
    uv_loop_t *loop = &server->loop;
    int failed = uv_timer_init(loop, &server->idle_timer) ||
                 uv_timer_init(loop, &server->retry_timer) ||
                 uv_timer_init(loop, &server->log_timer) ||
                 uv_timer_start(&server->log_timer, on_log_timer, LOG_FLUSH_MS, LOG_FLUSH_MS);
    for (size_t i = 0; !failed && i < COUNT_OF(numbers); i++)
        failed = uv_signal_init(loop, &server->signals[i]) ||
                 uv_signal_start(&server->signals[i], on_signal, numbers[i]);
    for (size_t i = 0; !failed && i < SERVER_LISTENERS; i++) {
        if (server->listeners[i].name)
            failed = uv_poll_init(loop, &server->accept_watches[i], server->listeners[i].fd);
        server->accept_watches[i].data = &server->listeners[i];
    }
    if (failed)
        return FAIL(err, CODE_IO, "cannot set up the event loop");
    struct node_resources resources = {&server->service.budget, server->config->page_cache,
                                       server->service.threads,
                                       spare_descriptors(server->max_connections)};
    TRY(scheduler_start(&resources, &server->service.scheduler, err));
    TRY(jobs_start(loop, &server->connections.jobs, err));
    /* Signals were held back until now, so that an early one still stops us cleanly. */
    sigset_t none;
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, NULL);
    start_accepting(&server->retry_timer);
    on_none_left(&server->connections);
    supervisor_ready(&server->supervisor, loop);
    return CODE_OK;
}

int server_run(struct store *store, struct listener listeners[SERVER_LISTENERS],
               const struct server_options *options, struct error *err) {
    const struct config *config = options->config;
    struct server server = {
        .connections = {.loop = &server.loop,
                        .service = &server.service,
                        .on_none_left = on_none_left},
        .service = {.store = store,
                    .budget = {.limit = config->memory},
                    .user_memory = config->user_memory,
                    .threads = (unsigned)config->threads,
                    .socket_path = options->socket_path,
                    .started_at = clock_now(),
                    .lock = PTHREAD_MUTEX_INITIALIZER},
        .listeners = listeners,
        .idle_exit_ms = options->idle_exit_ms,
        .config = config,
        .max_connections = raise_descriptor_limit(),
    };
    TRY(files_random(server.service.instance, sizeof server.service.instance, err));
    if (uv_loop_init(&server.loop) != 0)
        return FAIL(err, CODE_IO, "cannot make the event loop");
    server.loop.data = &server;
    int code = start(&server, err);
    if (code == CODE_OK)
        log_line("latentd %s serves %s on %s with %u threads and %s", LATENTD_VERSION,
                 quote(store_path(store)).text, quote(options->socket_path).text,
                 server.service.threads, phrase_size(config->memory).text);
    else
        stop(&server, "it could not start");
    uv_run(&server.loop, UV_RUN_DEFAULT);
    uv_loop_close(&server.loop);
    scheduler_stop(server.service.scheduler);
    composites_drop_lingering();
    return code;
}
