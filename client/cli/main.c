/* latentctl: the command line, and which report each command asks for. */
#include "client/cli/render.h"
#include "latentd.h"
#include "proto/address.h"
#include "proto/bounds.h"
#include "proto/text.h"

#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { EXIT_FAILED = 1, EXIT_USAGE = 2, EXIT_NO_DAEMON = 3 };

struct command {
    const char *name, *arguments, *summary;
    latentd_status (*run)(latentd_client *client, const char *name, char **json,
                          latentd_error *error);
    void (*render)(const json_t *report);
};

static latentd_status run_status(latentd_client *client, const char *name, char **json,
                                 latentd_error *error) {
    (void)name;
    return latentd_status_json(client, json, error);
}

static latentd_status run_list(latentd_client *client, const char *name, char **json,
                               latentd_error *error) {
    (void)name;
    return latentd_list_json(client, json, error);
}

static latentd_status run_remove(latentd_client *client, const char *name, char **json,
                                 latentd_error *error) {
    TRY(latentd_remove_dataset(client, name, error));
    json_t *report = json_pack("{ss}", "removed", name);
    *json = json_dumps(report, 0);
    json_decref(report);
    return LATENTD_OK;
}

static const struct command commands[] = {
    {"status", "[--watch]",
     "Datasets, clients, streams, memory and disk; with --watch, every second", run_status,
     render_status},
    {"ls", "", "List the datasets", run_list, render_list},
    {"show", "NAME", "A dataset's fields, fingerprint and versions", latentd_show_json,
     render_show},
    {"verify", "NAME", "Check every stored byte; exits with 1 if samples are damaged",
     latentd_verify_json, render_verify},
    {"rm", "NAME", "Delete a dataset with all its versions, and free its disk", run_remove,
     render_removed},
};

struct invocation {
    const struct command *command;
    const char *socket, *store, *name;
    bool json, watch, help, version;
};

static void print_help(const struct command *only) {
    printf("Usage: latentctl [--socket PATH | --store DIR] %s [--json]\n\n",
           only ? only->name : "COMMAND");
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (!only || only == &commands[i])
            printf("  %s %-*s %s\n", commands[i].name, 17 - (int)strlen(commands[i].name),
                   commands[i].arguments, commands[i].summary);
    puts("\n"
         "  --socket PATH      The daemon's socket. Default: $" SOCKET_VARIABLE
         ", else " SYSTEM_SOCKET "\n"
         "  --store DIR        The daemon of this store, which is started if need be\n"
         "  --json             Print one line of JSON\n"
         "  --help, --version\n\n"
         "Exit codes: 0 done, 1 failed, 2 wrong usage, 3 no daemon.");
}

static int parse_flags(struct invocation *call, int argc, char **argv, struct error *err) {
    static const struct option known[] = {
        {"socket", required_argument, NULL, 's'},
        {"store", required_argument, NULL, 'd'},
        {"json", no_argument, NULL, 'j'},
        {"watch", no_argument, NULL, 'w'},
        {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'v'},
        {0},
    };
    for (int flag; (flag = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        if (flag == ':' || flag == '?')
            return FAIL(err, CODE_INVALID, "%s %s", quote(argv[optind - 1]).text,
                        flag == ':' ? "needs a value" : "is not an option");
        call->socket = flag == 's' ? optarg : call->socket;
        call->store = flag == 'd' ? optarg : call->store;
        call->json |= flag == 'j';
        call->watch |= flag == 'w';
        call->help |= flag == 'h';
        call->version |= flag == 'v';
    }
    return CODE_OK;
}

static int parse(struct invocation *call, int argc, char **argv, struct error *err) {
    TRY(parse_flags(call, argc, argv, err));
    for (size_t i = 0; optind < argc && i < COUNT_OF(commands); i++)
        if (strcmp(argv[optind], commands[i].name) == 0)
            call->command = &commands[i];
    if (optind < argc && !call->command)
        return FAIL(err, CODE_INVALID, "%s is not a command", quote(argv[optind]).text);
    if (call->help || call->version)
        return CODE_OK;
    if (!call->command)
        return FAIL(err, CODE_INVALID, "a command is needed");
    bool named = strcmp(call->command->arguments, "NAME") == 0;
    if (argc - optind != 1 + named)
        return FAIL(err, CODE_INVALID, "%s takes %s", call->command->name,
                    named ? "the name of one dataset" : "no name");
    if (call->watch && call->command->run != run_status)
        return FAIL(err, CODE_INVALID, "only status takes --watch");
    if (call->socket && call->store)
        return FAIL(err, CODE_INVALID, "give --socket or --store, not both");
    call->name = argv[optind + 1];
    return CODE_OK;
}

static int fail(const struct invocation *call, int exit_code, const char *message) {
    char escaped[4 * ERROR_MESSAGE_BYTES];
    text_escape(escaped, sizeof escaped, message, strlen(message));
    fprintf(stderr, "latentctl: %s%s\n", escaped,
            exit_code == EXIT_USAGE ? "; see `latentctl --help`" : "");
    json_t *report = call->json ? json_pack("{ss}", "error", escaped) : NULL;
    if (report && json_dumpf(report, stdout, JSON_COMPACT | JSON_ENSURE_ASCII) == 0)
        putchar('\n');
    json_decref(report);
    return exit_code;
}

static int fail_with(const struct invocation *call, const latentd_error *error) {
    bool absent = error->status == LATENTD_UNAVAILABLE || error->status == LATENTD_TIMEOUT;
    return fail(call, absent ? EXIT_NO_DAEMON : EXIT_FAILED, error->message);
}

static int run_once(const struct invocation *call, latentd_client *client) {
    latentd_error error;
    char *text;
    if (call->command->run(client, call->name, &text, &error) != LATENTD_OK)
        return fail_with(call, &error);
    json_t *report = text ? json_loads(text, 0, NULL) : NULL;
    latentd_free(text);
    if (!report)
        return fail(call, EXIT_FAILED, "cannot read the daemon's report");
    if (call->json) {
        json_dumpf(report, stdout, JSON_COMPACT | JSON_ENSURE_ASCII);
        putchar('\n');
    } else {
        if (call->watch)
            fputs(isatty(STDOUT_FILENO) ? "\033[H\033[2J" : "\n", stdout);
        call->command->render(report);
    }
    bool bad = json_is_false(json_object_get(report, "ok"));
    json_decref(report);
    if (fflush(stdout) != 0)
        return fail(&(struct invocation){0}, EXIT_FAILED, "cannot write the output");
    return bad ? EXIT_FAILED : EXIT_SUCCESS;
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

static int run(const struct invocation *call) {
    char path[PATH_MAX];
    latentd_error error;
    /* Looking at a mistyped folder must not make a store there. */
    if (call->store) {
        snprintf(path, sizeof path, "%s/" STORE_FORMAT_FILE, call->store);
        if (access(path, F_OK) != 0) {
            struct error err;
            error_set_errno(&err, CODE_IO, "cannot find a store in %s", quote(call->store).text);
            return fail(call, EXIT_FAILED, err.message);
        }
    }
    latentd_options options = {.struct_size = sizeof options,
                               .timeout_ms = 10000,
                               .socket = call->socket,
                               .store = call->store,
                               .daemon = sibling_daemon(path)};
    latentd_client *client;
    if (latentd_connect(&options, &client, &error) != LATENTD_OK)
        return fail_with(call, &error);
    int exit_code;
    while ((exit_code = run_once(call, client)) == EXIT_SUCCESS && call->watch)
        sleep(1);
    latentd_disconnect(client);
    return exit_code;
}

int main(int argc, char **argv) {
    struct invocation call = {0};
    struct error err;
    if (parse(&call, argc, argv, &err) != CODE_OK)
        return fail(&call, EXIT_USAGE, err.message);
    if (call.help)
        print_help(call.command);
    else if (call.version)
        printf("latentctl %s\n", latentd_version());
    else
        return run(&call);
    return EXIT_SUCCESS;
}
