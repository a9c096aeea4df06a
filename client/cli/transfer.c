#include "client/cli/transfer.h"

#include <errno.h>
#include <spawn.h>
#include <stdlib.h>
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
    const char *arguments[16] = {python, "-P", "-m", "latentd._transfer"};
    size_t count = 4;
    if (values[OPT_SOCKET].given || values[OPT_STORE].given) {
        arguments[count++] = values[OPT_SOCKET].given ? "--socket" : "--store";
        arguments[count++] = values[values[OPT_SOCKET].given ? OPT_SOCKET : OPT_STORE].text;
    }
    if (values[OPT_JSON].given)
        arguments[count++] = "--json";
    if (values[OPT_KEEP_MASKED].given)
        arguments[count++] = "--keep-masked";
    if (values[OPT_SQUEEZE].given)
        arguments[count++] = "--squeeze";
    /* Joined to its option, a name that starts with a dash is not taken for another option. */
    static const enum option_id lists[] = {OPT_FIELDS, OPT_SQUEEZE_FIELDS};
    char *joined[COUNT_OF(lists)] = {NULL};
    bool whole = true;
    for (size_t i = 0; whole && i < COUNT_OF(lists); i++) {
        if (!values[lists[i]].given)
            continue;
        whole = asprintf(&joined[i], "--%s=%s", option_name(lists[i]), values[lists[i]].text) >= 0;
        if (!whole)
            joined[i] = NULL;
        arguments[count++] = joined[i];
    }
    arguments[count++] = command;
    arguments[count++] = "--";
    arguments[count++] = call->name;
    arguments[count] = call->new_name;
    if (whole)
        execvp(python, (char **)arguments);
    int code = FAIL_ERRNO(err, "cannot run %s", quote(python).text);
    for (size_t i = 0; i < COUNT_OF(joined); i++)
        free(joined[i]);
    return code;
}
