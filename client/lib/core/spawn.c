#include "client/lib/core/spawn.h"

#include "proto/text.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* Returns an errno. The program's complaints go to `complaints`. */
static int start(const char *program, const char *store, int complaints, pid_t *child) {
    char *arguments[] = {"latentd", "--embedded", "--store", (char *)store, NULL};
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&files);
    posix_spawnattr_init(&attributes);
    int cause = posix_spawn_file_actions_adddup2(&files, complaints, STDERR_FILENO);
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

/* The exit status is lost if the application ignores SIGCHLD or reaps every child, so a complaint
 * counts as failure too. */
static int await(pid_t child, int complaints, struct error *err) {
    int status = 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR)
        continue;
    char text[ERROR_MESSAGE_BYTES] = "";
    bool complained =
        pread(complaints, text, sizeof text - 1, 0) > 0 && strncmp(text, "latentd: ", 9) == 0;
    if (status == 0 && !complained)
        return CODE_OK;
    text[strcspn(text, "\n")] = '\0';
    return FAIL(err, CODE_IO, "the daemon could not start: %s",
                complained ? text + 9
                : *text    ? text
                           : "it gave no reason");
}

int spawn_daemon(const char *program, const char *store, struct error *err) {
    int complaints = memfd_create("latentd-start", MFD_CLOEXEC);
    if (complaints < 0)
        return FAIL_ERRNO(err, "cannot start the daemon");
    pid_t child = 0;
    int cause = start(program ? program : "latentd", store, complaints, &child);
    if (cause == ENOENT && !program)
        cause = start(LATENTD_BINDIR "/latentd", store, complaints, &child);
    errno = cause;
    int code = cause ? FAIL_ERRNO(err, "cannot run %s", quote(program ? program : "latentd").text)
                     : await(child, complaints, err);
    close(complaints);
    return code;
}
