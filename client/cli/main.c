/* latentctl: runs a command, and prints its report. */
#include "client/cli/bench.h"
#include "client/cli/doctor.h"
#include "client/cli/inspect.h"
#include "client/cli/keys.h"
#include "client/cli/manage.h"
#include "client/cli/metrics.h"
#include "client/cli/plan.h"
#include "client/cli/synthetic.h"
#include "client/cli/transfer.h"
#include "proto/address.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { EXIT_FAILED = 1, EXIT_USAGE = 2, EXIT_NO_DAEMON = 3 };

static const struct {
    command_runner *run;
    report_printer *render;
} commands[COMMANDS] = {
    [STATUS] = {run_inspection, render_status},
    [LS] = {run_inspection, render_list},
    [SHOW] = {run_inspection, render_show},
    [KEYS] = {run_keys, render_keys},
    [RENAME] = {run_rename, render_renamed},
    [VERIFY] = {run_inspection, render_verify},
    [RM] = {run_remove, render_removed},
    [MOCK] = {run_mock, render_show},
    [PLAN] = {run_plan, render_plan},
    [BENCH] = {run_bench, render_bench},
    [FLOPS] = {run_flops, render_flops},
    [DOCTOR] = {run_doctor, render_doctor},
    [COMPACT] = {run_rewrite, render_compacted},
    [SHUFFLE] = {run_rewrite, render_show},
    [SHARE] = {run_share, render_policy},
    [QUOTA] = {run_quota, render_policy},
    [METRICS] = {run_metrics, render_metrics},
    [RELEASE] = {run_release, render_released},
    [COPY] = {NULL, render_copied},
    [GC] = {NULL, render_collected},
};

static int fail(const struct invocation *call, int exit_code, const char *message) {
    char reworded[2 * ERROR_MESSAGE_BYTES], escaped[4 * ERROR_MESSAGE_BYTES];
    reword_with_flags(message, reworded, sizeof reworded);
    text_escape(escaped, sizeof escaped, reworded, strlen(reworded));
    fprintf(stderr, "latentctl: %s%s\n", escaped,
            exit_code == EXIT_USAGE ? "; see `latentctl --help`" : "");
    json_t *report = call->values[OPT_JSON].given ? json_pack("{ss}", "error", escaped) : NULL;
    if (report && json_dumpf(report, stdout, JSON_COMPACT | JSON_ENSURE_ASCII) == 0)
        putchar('\n');
    json_decref(report);
    return exit_code;
}

static int fail_with(const struct invocation *call, const latentd_error *error) {
    bool absent = error->status == LATENTD_UNAVAILABLE || error->status == LATENTD_TIMEOUT;
    return fail(call, absent ? EXIT_NO_DAEMON : EXIT_FAILED, error->message);
}

static int print_report(const struct invocation *call, const json_t *report) {
    if (call->values[OPT_JSON].given) {
        json_dumpf(report, stdout, JSON_COMPACT | JSON_ENSURE_ASCII);
        putchar('\n');
    } else {
        if (call->values[OPT_WATCH].given)
            fputs(isatty(STDOUT_FILENO) ? "\033[H\033[2J" : "\n", stdout);
        (call->command == LS && call->name ? render_locations
                                           : commands[call->command].render)(report);
    }
    if (json_is_string(json_object_get(report, "warning")))
        fail(&(struct invocation){0}, 0, json_string_value(json_object_get(report, "warning")));
    bool bad = json_is_false(json_object_get(report, "ok"));
    if (fflush(stdout) != 0)
        return fail(&(struct invocation){0}, EXIT_FAILED, "cannot write the output");
    return bad ? EXIT_FAILED : EXIT_SUCCESS;
}

static int run_once(struct invocation *call, latentd_client *client) {
    latentd_error error;
    char *text;
    if (commands[call->command].run(client, call, &text, internal(&error)) != LATENTD_OK)
        return fail_with(call, &error);
    json_t *report = text ? json_loads(text, 0, NULL) : NULL;
    latentd_free(text);
    if (!report)
        return fail(call, EXIT_FAILED, "cannot read the daemon's report");
    int exit_code = print_report(call, report);
    json_decref(report);
    return exit_code;
}

/* The latentd that was installed with us, if it is in the same folder. */
static const char *sibling_daemon(char path[PATH_MAX]) {
    ssize_t size = readlink("/proc/self/exe", path, PATH_MAX - sizeof "latentd");
    char *slash = size > 0 ? memrchr(path, '/', (size_t)size) : NULL;
    if (!slash)
        return NULL;
    memcpy(slash + 1, "latentd", sizeof "latentd");
    return access(path, X_OK) == 0 ? path : NULL;
}

static int run(struct invocation *call) {
    const char *store = call->values[OPT_STORE].text;
    char path[PATH_MAX];
    latentd_error error;
    /* Looking at a mistyped folder must not make a store there. */
    if (store && call->command != MOCK && !call->values[OPT_PRESET].given) {
        snprintf(path, sizeof path, "%s/" STORE_FORMAT_FILE, store);
        if (access(path, F_OK) != 0) {
            struct error err;
            error_set_errno(&err, CODE_IO, "cannot find a store in %s", quote(store).text);
            return fail(call, EXIT_FAILED, err.message);
        }
    }
    latentd_options options = {.struct_size = sizeof options,
                               .timeout_ms = 10000,
                               .socket = call->values[OPT_SOCKET].text,
                               .store = store,
                               .daemon = sibling_daemon(path),
                               .show_progress = true};
    latentd_client *client;
    if (latentd_connect(&options, &client, &error) != LATENTD_OK)
        return fail_with(call, &error);
    int exit_code;
    while ((exit_code = run_once(call, client)) == EXIT_SUCCESS && call->values[OPT_WATCH].given)
        sleep(1);
    latentd_disconnect(client);
    return exit_code;
}

static int run_with_python(struct invocation *call) {
    struct python python;
    latentd_error error;
    int exit_code;
    if (python_run(call, &python, internal(&error)) != CODE_OK) {
        exit_code = fail_with(call, &error);
    } else if (call->command == PLAN || call->command == BENCH || call->command == KEYS) {
        call->location = call->name;
        call->name = json_string_value(python.report);
        exit_code = run(call);
    } else {
        exit_code = print_report(call, python.report);
    }
    python_end(&python);
    return exit_code;
}

static void print_version(void) {
    printf("latentctl %s\n", latentd_version());
    if (latentd_cuda_lacks())
        printf("Note: %s.\n", latentd_cuda_lacks());
}

int main(int argc, char **argv) {
    struct invocation call;
    struct error err;
    if (invocation_parse(&call, argc, argv, &err) != CODE_OK)
        return fail(&call, EXIT_USAGE, err.message);
    if (call.values[OPT_HELP].given)
        invocation_print_help(call.command);
    else if (call.values[OPT_VERSION].given)
        print_version();
    else if (call.command == IMPORT || call.command == EXPORT || call.command == CAPTURE)
        return exec_transfer(&call, &err) ? fail(&call, EXIT_FAILED, err.message) : EXIT_SUCCESS;
    else if (is_for_python(&call))
        return run_with_python(&call);
    else if (call.command == FLOPS || call.command == DOCTOR)
        return run_once(&call, NULL);
    else
        return run(&call);
    return EXIT_SUCCESS;
}
