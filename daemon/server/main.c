#include "daemon/server/flags.h"
#include "daemon/server/server.h"
#include "daemon/server/supervisor.h"
#include "daemon/session/log.h"
#include "proto/address.h"

#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#define LOG_FILE "latentd.log"
#define LOG_ROTATION_BYTES (4 << 20)
#define EMBEDDED_IDLE_MS 5000

static void prepare_process(void) {
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    sigset_t held;
    sigemptyset(&held);
    sigaddset(&held, SIGTERM);
    sigaddset(&held, SIGINT);
    sigprocmask(SIG_SETMASK, &held, NULL);
#ifdef __GLIBC__
    /* LMDB allocates each chunk afresh. Served by mmap, every one would fault all its pages in. */
    mallopt(M_MMAP_THRESHOLD, 4 << 20);
    mallopt(M_TRIM_THRESHOLD, 8 << 20);
#endif
}

static int close_inherited(int folder, const char *name, void *context) {
    (void)folder, (void)context;
    int fd = (int)strtol(name, NULL, 10);
    /* Whatever survived exec lacks FD_CLOEXEC; the descriptors of this very listing have it. */
    if (fd > STDERR_FILENO && !(fcntl(fd, F_GETFD) & FD_CLOEXEC))
        close(fd);
    return CODE_OK;
}

/* An embedded daemon outlives its client, and must not keep that client's pipes or files open. */
static void drop_inherited_descriptors(void) {
    int listing = files_open_folder(AT_FDCWD, "/proc/self/fd");
    if (listing < 0)
        return;
    files_each(listing, close_inherited, NULL, NULL);
    close(listing);
}

/* The process that a client spawned exits here, once the socket listens. Its child belongs to
 * nobody, and keeps neither the client's terminal nor its working folder. */
static int detach(const struct store *store, struct error *err) {
    int folder = store_folder(store);
    struct stat old;
    if (fstatat(folder, LOG_FILE, &old, 0) == 0 && old.st_size > LOG_ROTATION_BYTES)
        renameat(folder, LOG_FILE, folder, LOG_FILE ".old");
    pid_t child = fork();
    if (child < 0)
        return FAIL_ERRNO(err, "cannot fork");
    if (child > 0)
        _exit(EXIT_SUCCESS);
    setsid();
    int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    int log = openat(folder, LOG_FILE, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    dup2(nothing, STDIN_FILENO);
    dup2(nothing, STDOUT_FILENO);
    dup2(log >= 0 ? log : nothing, STDERR_FILENO);
    close(nothing);
    if (log >= 0)
        close(log);
    return chdir("/") == 0 ? CODE_OK : FAIL_ERRNO(err, "cannot leave the working folder");
}

static bool is_same_file(const char *a, const char *b) {
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

/* The store's own socket comes first, then those from systemd, then one that was asked for. */
static int open_listeners(struct listener *listeners, const char *own_socket,
                          const struct flags *flags, const char **public_socket,
                          struct error *err) {
    int passed = sd_listen_fds(1);
    if (passed < 0 || passed > SERVER_LISTENERS - 2)
        return FAIL(err, CODE_INVALID, "$LISTEN_FDS must count at most %d open sockets",
                    SERVER_LISTENERS - 2);
    for (int i = 0; i < passed; i++)
        TRY(listener_adopt(&listeners[1 + i], SD_LISTEN_FDS_START + i, err));
    TRY(listener_open(&listeners[0], own_socket, S_IRWXG | S_IRWXO, err));
    const char *asked = *flags->config.socket ? flags->config.socket
                        : passed              ? NULL
                                              : flags->default_socket;
    *public_socket = asked ? asked : passed ? listeners[1].name : own_socket;
    bool is_open = !asked || is_same_file(asked, own_socket);
    for (int i = 0; i < passed && !is_open; i++)
        is_open = is_same_file(asked, listeners[1 + i].name);
    return is_open ? CODE_OK : listener_open(&listeners[1 + passed], asked, 0, err);
}

static int serve(struct store *store, const struct flags *flags, struct error *err) {
    char *own_socket, public_socket[PATH_MAX + sizeof STORE_SOCKET];
    if (asprintf(&own_socket, "%s/" STORE_SOCKET, store_path(store)) < 0)
        return FAIL_MEMORY(err);
    struct server_options options = {&flags->config, flags->embedded ? EMBEDDED_IDLE_MS : 0,
                                     public_socket};
    struct listener listeners[SERVER_LISTENERS] = {0};
    const char *path = "";
    int code = open_listeners(listeners, own_socket, flags, &path, err);
    /* A copy, because `status` may still be running when the listeners close. */
    snprintf(public_socket, sizeof public_socket, "%s", path);
    if (code == CODE_OK && flags->embedded)
        code = detach(store, err);
    if (code == CODE_OK)
        code = server_run(store, listeners, &options, err);
    for (size_t i = 0; i < SERVER_LISTENERS; i++)
        listener_close(&listeners[i]);
    free(own_socket);
    return code;
}

int main(int argc, char **argv) {
    struct flags flags;
    struct error err;
    int code = flags_parse(&flags, argc, argv, &err);
    if (code == CODE_END)
        return EXIT_SUCCESS;
    if (code != CODE_OK) {
        log_fatal(err.message);
        return 2;
    }
    prepare_process();
    if (flags.embedded) {
        drop_inherited_descriptors();
        supervisor_disown();
    }
    struct store *store = NULL;
    code = store_open(flags.config.store, &store, &err);
    /* Another client won the race to start the daemon, which is all that this one wanted. */
    if (code == CODE_BUSY && flags.embedded)
        return EXIT_SUCCESS;
    if (code == CODE_OK)
        code = serve(store, &flags, &err);
    store_close(store);
    log_flush(true);
    if (code != CODE_OK)
        log_fatal(err.message);
    return code == CODE_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
