#include "daemon/server/flags.h"

#include "daemon/server/cgroup.h"
#include "proto/address.h"

#include <getopt.h>
#include <stdlib.h>
#include <uv.h>

#define SYSTEM_STORE "/var/lib/latentd"
#define SMALLEST_MEMORY (4 * MIB)
#define MAX_THREADS 1024
#define DEFAULT_THREADS 16
#define EMBEDDED_IDLE_MS 5000

static const char usage[] =
    "Usage: latentd [--store DIR] [--socket PATH] [--memory SIZE]\n"
    "               [--page-cache SIZE] [--threads N]\n"
    "\n"
    "Caches activations and latents, and streams batches of them to trainers.\n"
    "\n"
    "  --store DIR     Where datasets live, on a local disk. Default: " SYSTEM_STORE "\n"
    "  --socket PATH   Where to listen, besides DIR/" STORE_SOCKET ".\n"
    "                  Default: $" SOCKET_VARIABLE ", else " SYSTEM_SOCKET " without --store\n"
    "  --memory SIZE   The budget for all clients' rings and windows, such as 8G.\n"
    "                  Default: half of what the machine or cgroup allows\n"
    "  --page-cache SIZE\n"
    "                  How much data is served from the page cache. The rest is read\n"
    "                  straight into windows. Default: as for --memory\n"
    "  --threads N     Threads that fill batches. Default: one a core, at most 16\n"
    "  --embedded      Detach, log to DIR/latentd.log, and exit after 5 s without\n"
    "                  clients. connect(store=...) starts the daemon this way\n"
    "  --help, --version\n";

static int take_flag(struct flags *flags, int flag, const char *value, struct error *err) {
    char *end;
    unsigned long count;
    switch (flag) {
    case 'd':
        flags->store = value;
        return *value ? CODE_OK : FAIL(err, CODE_INVALID, "--store needs a folder");
    case 's':
        flags->socket = value;
        return *value ? CODE_OK : FAIL(err, CODE_INVALID, "--socket needs a path");
    case 'm':
        if (!text_parse_size(value, &flags->server.memory) ||
            flags->server.memory < SMALLEST_MEMORY)
            return FAIL(err, CODE_INVALID,
                        "--memory takes a size of 4M or more, such as 8G, not %s",
                        quote(value).text);
        return CODE_OK;
    case 'p':
        if (!text_parse_size(value, &flags->server.page_cache))
            return FAIL(err, CODE_INVALID, "--page-cache takes a size, such as 64G or 0, not %s",
                        quote(value).text);
        return CODE_OK;
    case 't':
        count = strtoul(value, &end, 10);
        flags->server.threads = (unsigned)count;
        if (*end || count == 0 || count > MAX_THREADS)
            return FAIL(err, CODE_INVALID, "--threads takes 1 to %d, not %s", MAX_THREADS,
                        quote(value).text);
        return CODE_OK;
    case 'e':
        flags->embedded = true;
        flags->server.idle_exit_ms = EMBEDDED_IDLE_MS;
        return CODE_OK;
    case 'v':
        puts("latentd " LATENTD_VERSION);
        return CODE_END;
    default:
        fputs(usage, stdout);
        return CODE_END;
    }
}

int flags_parse(struct flags *flags, int argc, char **argv, struct error *err) {
    static const struct option known[] = {
        {"store", required_argument, NULL, 'd'},
        {"socket", required_argument, NULL, 's'},
        {"memory", required_argument, NULL, 'm'},
        {"threads", required_argument, NULL, 't'},
        {"embedded", no_argument, NULL, 'e'},
        {"version", no_argument, NULL, 'v'},
        {"help", no_argument, NULL, 'h'},
        {"page-cache", required_argument, NULL, 'p'},
        {0},
    };
    *flags = (struct flags){
        .server = {.memory = cgroup_memory_limit("/proc/self/cgroup", "/sys/fs/cgroup") / 2}};
    flags->server.page_cache = flags->server.memory;
    flags->server.threads = (unsigned)min_u64(uv_available_parallelism(), DEFAULT_THREADS);
    for (int flag; (flag = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        if (flag == ':' || flag == '?')
            return FAIL(err, CODE_INVALID, "%s %s; see `latentd --help`",
                        quote(argv[optind - 1]).text,
                        flag == ':' ? "needs a value" : "is not an option");
        TRY(take_flag(flags, flag, optarg ? optarg : "", err));
    }
    if (optind < argc)
        return FAIL(err, CODE_INVALID, "%s is not an option; see `latentd --help`",
                    quote(argv[optind]).text);
    const char *inherited = getenv(SOCKET_VARIABLE);
    if (!flags->socket && !flags->embedded)
        flags->socket = inherited && *inherited ? inherited : flags->store ? NULL : SYSTEM_SOCKET;
    if (!flags->store)
        flags->store = SYSTEM_STORE;
    return CODE_OK;
}
