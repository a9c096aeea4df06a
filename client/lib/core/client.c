#include "client/lib/core/client.h"

#include "proto/address.h"
#include "proto/bounds.h"
#include "proto/clock.h"
#include "proto/text.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define DEFAULT_TIMEOUT (60 * SECOND)

static void channel_free(struct channel *channel) {
    if (!channel)
        return;
    connection_close(&channel->conn);
    mapping_close(&channel->ring);
    free(channel);
}

latentd_client *client_retain(latentd_client *client) {
    client->references++;
    return client;
}

static void client_free(latentd_client *client) {
    channel_free(client->idle);
    free(client->socket);
    free(client->store);
    free(client->daemon);
    free(client);
}

void client_release(latentd_client *client) {
    if (client && --client->references == 0)
        client_free(client);
}

/* Returns an errno. The program's error messages go to `stderr_fd`. */
static int start_program(const char *program, const latentd_client *client, int stderr_fd,
                         pid_t *child) {
    char memory[32];
    snprintf(memory, sizeof memory, "--memory=%" PRIu64, client->memory);
    char *arguments[] = {
        "latentd", "--embedded", "--store", client->store, client->memory ? memory : NULL, NULL};
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&files);
    posix_spawnattr_init(&attributes);
    int cause = posix_spawn_file_actions_adddup2(&files, stderr_fd, STDERR_FILENO);
    if (!cause)
        cause = posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    if (!cause)
        cause = posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    if (!cause) /* Away from the terminal's Ctrl-C. */
        cause = posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    if (!cause)
        cause = posix_spawnp(child, program, &files, &attributes, arguments, environ);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    return cause;
}

/* The exit status is lost if the application ignores SIGCHLD or reaps every child, so an error
 * message counts as failure too. */
static int await_start(pid_t child, int stderr_fd, struct error *err) {
    int status = 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR)
        continue;
    char text[ERROR_MESSAGE_BYTES] = "";
    bool reported =
        pread(stderr_fd, text, sizeof text - 1, 0) > 0 && strncmp(text, "latentd: ", 9) == 0;
    if (status == 0 && !reported)
        return CODE_OK;
    text[strcspn(text, "\n")] = '\0';
    return FAIL(err, CODE_IO, "the daemon could not start: %s",
                reported ? text + 9
                : *text  ? text
                         : "it gave no reason");
}

/* Starts an embedded daemon, and returns once it listens or has found that another one holds the
 * store. */
static int spawn_daemon(const latentd_client *client, struct error *err) {
    const char *program = client->daemon;
    int stderr_fd = memfd_create("latentd-start", MFD_CLOEXEC);
    if (stderr_fd < 0)
        return FAIL_ERRNO(err, "cannot start the daemon");
    pid_t child = 0;
    int cause = start_program(program ? program : "latentd", client, stderr_fd, &child);
    if (cause == ENOENT && !program)
        cause = start_program(LATENTD_BINDIR "/latentd", client, stderr_fd, &child);
    errno = cause;
    int code = cause ? FAIL_ERRNO(err, "cannot run %s", quote(program ? program : "latentd").text)
                     : await_start(child, stderr_fd, err);
    close(stderr_fd);
    return code;
}

/* Anyone who can write in the folder could be listening there, and would be handed the data. */
static int check_store_is_ours(const latentd_client *client, struct connection *conn,
                               struct error *err) {
    struct ucred daemon = {.uid = (uid_t)-1};
    socklen_t size = sizeof daemon;
    getsockopt(conn->socket.fd, SOL_SOCKET, SO_PEERCRED, &daemon, &size);
    if (daemon.uid == geteuid() || daemon.uid == 0 || geteuid() == 0)
        return CODE_OK;
    connection_close(conn);
    return FAIL(err, CODE_DENIED,
                "the daemon of the store %s is run by uid %u; use a store of your own, or name its "
                "socket if you trust it",
                quote(client->store).text, daemon.uid);
}

static bool stat_store_lock(const latentd_client *client, struct stat *file) {
    char path[PATH_MAX + sizeof STORE_LOCK];
    snprintf(path, sizeof path, "%s/" STORE_LOCK, client->store);
    return stat(path, file) == 0;
}

/* The path would lead to a second daemon, while older connections go on with the first. That one
 * holds its lock file open, so no new file can have the same number. */
static int check_store_is_same(const latentd_client *client, struct error *err) {
    const struct stat *first = &client->store_lock;
    struct stat file;
    if (!first->st_ino)
        return CODE_OK;
    bool found = stat_store_lock(client, &file);
    if (found ? file.st_dev == first->st_dev && file.st_ino == first->st_ino
              : errno != ENOENT && errno != ENOTDIR)
        return CODE_OK;
    return FAIL(err, CODE_IO,
                "the store %s was deleted or moved after this program connected to it; connect "
                "again, to its new path or to start an empty store",
                quote(client->store).text);
}

int client_dial(latentd_client *client, struct connection *conn, struct error *err) {
    uint64_t deadline = clock_now() + client->timeout;
    bool shows = client->shows_progress;
    TRY(check_store_is_same(client, err));
    int code = connection_open(conn, client->socket, deadline, shows, &client->interrupt, err);
    if (code == CODE_UNAVAILABLE && client->store) {
        TRY(spawn_daemon(client, err));
        code = connection_open(conn, client->socket, deadline, shows, &client->interrupt, err);
    }
    if (code != CODE_OK || !client->store)
        return code;
    if ((code = check_store_is_same(client, err)) == CODE_OK)
        return check_store_is_ours(client, conn, err);
    connection_close(conn);
    return code;
}

int client_back_off(latentd_client *client, struct outage *outage, struct error *err) {
    uint64_t now = clock_now();
    if (outage->since == 0) {
        outage->since = now;
        return CODE_OK;
    }
    uint64_t lasted = now - outage->since;
    if (lasted >= client->timeout) {
        *outage = (struct outage){0};
        error_prefix(err, "the daemon did not come back within %g s",
                     (double)client->timeout / (double)SECOND);
        if (err)
            err->code = CODE_TIMEOUT;
        return CODE_TIMEOUT;
    }
    uint64_t pause = min_u64(max_u64(lasted / 4, 5 * MILLISECOND), 250 * MILLISECOND);
    int code = wait_for(-1, 0, now + pause, &client->interrupt, err);
    return code == CODE_TIMEOUT ? CODE_OK : code;
}

int client_retry(latentd_client *client, int (*attempt)(void *context, struct error *err),
                 void *context, struct error *err) {
    for (struct outage outage = {0};;) {
        int code = attempt(context, err);
        if (code != CODE_UNAVAILABLE)
            return code;
        TRY(client_back_off(client, &outage, err));
    }
}

struct use {
    latentd_client *client;
    int (*attempt)(struct channel *channel, void *context, struct error *err);
    void *context;
};

static int use_once(void *context, struct error *err) {
    const struct use *use = context;
    latentd_client *client = use->client;
    struct channel *channel = atomic_exchange(&client->idle, NULL);
    if (!channel && !(channel = calloc(1, sizeof *channel)))
        return FAIL_MEMORY(err);
    int code = CODE_OK;
    if (!connection_is_open(&channel->conn)) {
        mapping_close(&channel->ring);
        code = client_dial(client, &channel->conn, err);
    }
    if (code == CODE_OK && use->attempt)
        code = use->attempt(channel, use->context, err);
    channel_free(atomic_exchange(&client->idle, channel));
    if (client->disconnected)
        channel_free(atomic_exchange(&client->idle, NULL));
    return code;
}

int client_use_channel(latentd_client *client,
                       int (*attempt)(struct channel *channel, void *context, struct error *err),
                       void *context, struct error *err) {
    struct use use = {client, attempt, context};
    return client_retry(client, use_once, &use, err);
}

struct call {
    const Wire__Request *request;
    Wire__Reply__BodyCase expected;
    Wire__Reply **reply;
};

static int call_once(struct channel *channel, void *context, struct error *err) {
    const struct call *call = context;
    return connection_call(&channel->conn, call->request, call->expected, call->reply, err);
}

int client_call(latentd_client *client, const Wire__Request *request,
                Wire__Reply__BodyCase expected, Wire__Reply **reply, struct error *err) {
    struct call call = {request, expected, reply};
    return client_use_channel(client, call_once, &call, err);
}

int client_report(latentd_client *client, const Wire__Request *request, char **json,
                  struct error *err) {
    Wire__Reply *reply;
    TRY(client_call(client, request, WIRE__REPLY__BODY_JSON, &reply, err));
    char *text = wire_copy_text(reply->json);
    frame_free_message(reply);
    if (!text)
        return FAIL_MEMORY(err);
    *json = text;
    return CODE_OK;
}

/* Paths are made absolute, so that reconnecting survives a change of folder. */
static char *absolute_path(const char *path, const char *suffix) {
    char *folder = *path == '/' ? NULL : getcwd(NULL, 0), *joined;
    if (asprintf(&joined, "%s%s%s%s", folder ? folder : "", folder ? "/" : "", path, suffix) < 0)
        joined = NULL;
    free(folder);
    return joined;
}

static int configure(latentd_client *client, const latentd_options *options, struct error *err) {
    if (options->socket && options->store)
        return FAIL(err, CODE_INVALID, "give a socket or a store, not both");
    if (options->memory && !options->store)
        return FAIL(
            err, CODE_INVALID,
            "`memory` is for the private daemon of a store; a service has its own --memory");
    client->memory = options->memory;
    const char *inherited = getenv(SOCKET_VARIABLE),
               *given = options->store ? options->store : options->socket;
    const char *path = given ? given : inherited && *inherited ? inherited : SYSTEM_SOCKET;
    if (!*path)
        return FAIL(err, CODE_INVALID, "the path of the %s is empty",
                    options->store ? "store" : "socket");
    client->timeout = options->timeout_ms ? options->timeout_ms * MILLISECOND : DEFAULT_TIMEOUT;
    client->shows_progress = options->show_progress;
    client->interrupt = (struct interrupt){options->interrupted, options->context};
    client->socket = absolute_path(path, options->store ? "/" STORE_SOCKET : "");
    if (!client->socket || (options->store && !(client->store = absolute_path(path, ""))) ||
        (options->daemon && !(client->daemon = strdup(options->daemon))))
        return FAIL_MEMORY(err);
    return CODE_OK;
}

static int first_contact(latentd_client *client, struct error *err) {
    struct use use = {.client = client};
    if (client->store) {
        TRY(client_retry(client, use_once, &use, err));
        stat_store_lock(client, &client->store_lock);
        return CODE_OK;
    }
    int code = use_once(&use, err);
    if (code == CODE_UNAVAILABLE && err) {
        struct error cause = *err;
        error_set(err, code, "%s; start latentd, or name a store to get a private daemon",
                  cause.message);
    }
    return code;
}

latentd_status latentd_connect(const latentd_options *options, latentd_client **out,
                               latentd_error *error) {
    struct error *err = internal(error);
    latentd_options given = {0};
    if (options)
        TRY(public_copy_struct(&given, sizeof given, options, err));
    latentd_client *client = calloc(1, sizeof *client);
    if (!client)
        return FAIL_MEMORY(err);
    client->references = 1;
    int code = configure(client, &given, err);
    if (code == CODE_OK)
        code = first_contact(client, err);
    if (code == CODE_OK)
        *out = client;
    else
        client_free(client);
    return code;
}

void latentd_disconnect(latentd_client *client) {
    if (!client)
        return;
    client->disconnected = true;
    channel_free(atomic_exchange(&client->idle, NULL));
    client_release(client);
}
