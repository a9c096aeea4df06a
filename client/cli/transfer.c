#include "client/cli/transfer.h"

#include <errno.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define PYTHON_VARIABLE "LATENTD_PYTHON"

/* -P keeps the current folder, which may hold anybody's files, off the module path. */
static bool has_package(const char *python) {
    const char *arguments[] = {
        python, "-P", "-c",
        "import importlib.util as u; raise SystemExit(not u.find_spec('latentd'))", NULL};
    pid_t child;
    int status;
    return posix_spawnp(&child, python, NULL, NULL, (char **)arguments, environ) == 0 &&
           waitpid(child, &status, 0) == child && status == 0;
}

int exec_transfer(const struct invocation *call, struct error *err) {
    const struct value *values = call->values;
    const char *command = call->command == IMPORT ? "import" : "export";
    const char *python = getenv(PYTHON_VARIABLE);
    if (!python || !*python)
        python = "python3";
    if (!has_package(python))
        return FAIL(err, CODE_NOT_FOUND,
                    "%s needs Python 3.11 or later with the latentd package, which %s is not; "
                    "install the package with pip, or set $" PYTHON_VARIABLE
                    " to a Python that has it",
                    command, quote(python).text);
    const char *arguments[OPTIONS + 9] = {python, "-P", "-m", "latentd._transfer"};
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
    memcpy(arguments + count, (const char *[]){command, "--", call->name, call->new_name},
           4 * sizeof *arguments);
    if (whole)
        execvp(python, (char **)arguments);
    int code = FAIL_ERRNO(err, "cannot run %s", quote(python).text);
    for (size_t i = 0; i < OPTIONS; i++)
        free(flags[i]);
    return code;
}
