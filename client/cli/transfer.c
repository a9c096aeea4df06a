#include "client/cli/transfer.h"

#include "client/cli/inspect.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define PYTHON_VARIABLE "LATENTD_PYTHON"

/* The current folder may hold anybody's files. Python 3.10 lacks -P to keep it off the path. */
#define SAFE_PATH "import sys; sys.path[:] = filter(None, sys.path); "
#define RUN_MODULE                                                                    \
    SAFE_PATH "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', " \
              "alter_sys=True)"

static bool has_package(const char *python) {
    const char *arguments[] = {
        python, "-c",
        SAFE_PATH "import importlib.util as u; raise SystemExit(not u.find_spec('latentd'))", NULL};
    pid_t child;
    int status;
    return posix_spawnp(&child, python, NULL, NULL, (char **)arguments, environ) == 0 &&
           waitpid(child, &status, 0) == child && status == 0;
}

static int find_python(const struct invocation *call, const char **python, struct error *err) {
    *python = getenv(PYTHON_VARIABLE);
    if (!*python || !**python)
        *python = "python3";
    bool always = call->command == IMPORT || call->command == EXPORT || call->command == COPY ||
                  call->command == CAPTURE;
    if (!has_package(*python))
        return FAIL(err, CODE_NOT_FOUND,
                    "%s needs Python 3.10 or later with the latentd package, which %s is not; "
                    "install the package with pip, or set $" PYTHON_VARIABLE
                    " to a Python that has it",
                    always ? command_name(call->command) : "a location", quote(*python).text);
    return CODE_OK;
}

static int exec_module(const char *python, const char *module, const struct invocation *call,
                       struct error *err) {
    const struct value *values = call->values;
    const char *arguments[OPTIONS + 10] = {python, "-c", (RUN_MODULE), module};
    char *flags[OPTIONS] = {NULL};
    size_t count = 4;
    bool whole = true;
    /* Joined to its option, a value that starts with a dash is not taken for another option. */
    for (size_t i = 0; whole && i < OPTIONS; i++) {
        const char *text = values[i].text;
        if (!values[i].given)
            continue;
        whole =
            asprintf(&flags[i], "--%s%s%s", option_name(i), text ? "=" : "", text ? text : "") >= 0;
        arguments[count++] = flags[i] = whole ? flags[i] : NULL;
    }
    if (call->command != CAPTURE)
        arguments[count++] = command_name(call->command);
    memcpy(arguments + count, (const char *[]){"--", call->name, call->new_name, call->target},
           4 * sizeof *arguments);
    if (whole)
        execvp(python, (char **)arguments);
    int code = FAIL_ERRNO(err, "cannot run %s", quote(python).text);
    for (size_t i = 0; i < OPTIONS; i++)
        free(flags[i]);
    return code;
}

int exec_transfer(const struct invocation *call, struct error *err) {
    const char *python;
    TRY(find_python(call, &python, err));
    return exec_module(python, call->command == CAPTURE ? "latentd.capture" : "latentd._transfer",
                       call, err);
}

bool is_for_python(const struct invocation *call) {
    switch (call->command) {
    case COPY:
        return true;
    case LS:
    case GC:
    case SHOW:
    case KEYS:
    case VERIFY:
    case RM:
    case RELEASE:
    case PLAN:
    case BENCH:
        return call->name && strchr(call->name, '/');
    default:
        return false;
    }
}

static int take_answer(int output, struct python *python, struct error *err) {
    json_t *answer = json_loadfd(output, JSON_DISABLE_EOF_CHECK, NULL);
    const char *message = json_string_value(json_object_get(answer, "error"));
    int code = CODE_OK;
    python->report = json_incref(json_object_get(answer, "report"));
    if (message)
        code = FAIL(err, (int)number(answer, "status"), "%s", message);
    else if (!python->report)
        code = FAIL(err, CODE_IO, "Python has ended without a result");
    json_decref(answer);
    return code;
}

int python_run(const struct invocation *call, struct python *python, struct error *err) {
    *python = (struct python){.pid = -1, .socket = -1};
    const char *program;
    int ends[2];
    TRY(find_python(call, &program, err));
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return FAIL_ERRNO(err, "cannot run %s", quote(program).text);
    python->socket = ends[0];
    python->pid = fork();
    if (python->pid == 0) {
        /* Stopping latentctl must stop a copy too. */
        if (prctl(PR_SET_PDEATHSIG, SIGTERM) == 0 && dup2(ends[1], STDIN_FILENO) >= 0 &&
            dup2(ends[1], STDOUT_FILENO) >= 0)
            exec_module(program, "latentd._remote", call, NULL);
        _exit(EXIT_FAILURE);
    }
    int code = python->pid < 0 ? FAIL_ERRNO(err, "cannot run %s", quote(program).text) : CODE_OK;
    close(ends[1]);
    return code == CODE_OK ? take_answer(ends[0], python, err) : code;
}

void python_end(struct python *python) {
    if (python->socket >= 0)
        shutdown(python->socket, SHUT_WR);
    if (python->pid > 0)
        waitpid(python->pid, NULL, 0);
    if (python->socket >= 0)
        close(python->socket);
    json_decref(python->report);
}

void render_copied(const json_t *report) {
    if (json_is_true(json_object_get(report, "dry_run"))) {
        printf("A copy of %lld samples would take %s. Nothing was written.\n",
               number(report, "samples"), sized(report, "bytes").text);
        print_encoded_fields(json_object_get(report, "fields"));
        return;
    }
    printf("Copied %lld of %lld samples to %s: version %lld, digest %s\n", number(report, "copied"),
           number(report, "samples"), plain(report, "name").text, number(report, "version"),
           plain(report, "digest").text);
}

void render_collected(const json_t *report) {
    printf("Deleted %lld objects of %s, with %s. Uploads in progress have %s.\n",
           number(report, "removed_objects"), plain(report, "name").text,
           sized(report, "removed_bytes").text, sized(report, "spared_bytes").text);
}
