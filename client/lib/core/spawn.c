#include "client/lib/core/spawn.h"

#include "proto/text.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* Returns an errno. The program's error messages go to `stderr_fd`. */
static int start(const char *program, const char *store, int stderr_fd, pid_t *child) {
    char *arguments[] = {"latentd", "--embedded", "--store", (char *)store, NULL};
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
static int await(pid_t child, int stderr_fd, struct error *err) {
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

int spawn_daemon(const char *program, const char *store, struct error *err) {
    int stderr_fd = memfd_create("latentd-start", MFD_CLOEXEC);
    if (stderr_fd < 0)
        return FAIL_ERRNO(err, "cannot start the daemon");
    pid_t child = 0;
    int cause = start(program ? program : "latentd", store, stderr_fd, &child);
    if (cause == ENOENT && !program)
        cause = start(LATENTD_BINDIR "/latentd", store, stderr_fd, &child);
    errno = cause;
    int code = cause ? FAIL_ERRNO(err, "cannot run %s", quote(program ? program : "latentd").text)
                     : await(child, stderr_fd, err);
    close(stderr_fd);
    return code;
}
