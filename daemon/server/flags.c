#include "daemon/server/flags.h"

#include "proto/address.h"
#include "proto/bounds.h"
#include "proto/cgroup.h"
#include "proto/slurm.h"
#include "proto/text.h"

#include <errno.h>
#include <getopt.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <uv.h>

#define DEFAULT_THREADS 16

/* The manual pages and shell completion are made from this text. */
static const char usage[] =
    "Usage: latentd [--store DIR] [--socket PATH] [--config FILE] [OPTIONS]\n"
    "\n"
    "Caches activations and latents, and streams batches of them to trainers.\n"
    "\n"
    "Settings, which are also the keys of the configuration file:\n"
    "  --store DIR           Where datasets live, on a local disk.\n"
    "                        Default: " SYSTEM_STORE "\n"
    "  --socket PATH         Where to listen, besides " STORE_SOCKET " in the store and the\n"
    "                        sockets that systemd passes. Without those, the default\n"
    "                        is $" SOCKET_VARIABLE ", else " SYSTEM_SOCKET "\n"
    "                        if no store is named\n"
    "  --memory SIZE         The budget for all clients' rings and windows, such as 8G.\n"
    "                        Default: half of what the machine, cgroup or job allows\n"
    "  --page-cache SIZE     How much data is served from the page cache. The rest is\n"
    "                        read straight into windows. Default: the same half\n"
    "  --threads N           Threads that fill batches. Default: one a core, at most 16\n"
    "  --user-memory SIZE    How much of the budget one user may hold.\n"
    "                        Default: 0, for no quota\n"
    "  --user-connections N  How many connections a user other than root may hold.\n"
    "                        Default: 0, for no quota\n"
    "\n"
    "Options:\n"
    "  --config FILE         Read settings from this INI file. Flags override it\n"
    "  --check               Print the settings that would hold, and exit\n"
    "  --personal            Be one user's service: the store defaults to\n"
    "                        ~/.local/share/latentd, and the file to\n"
    "                        ~/.config/latentd/latentd.conf if it exists\n"
    "  --embedded            Detach, log to latentd.log in the store, and exit after 5 s\n"
    "                        without clients. connect(store=...) starts it this way\n"
    "  --help                Print this text\n"
    "  --version             Print the version\n";

/* An option without a letter is a setting. */
static const struct option known[] = {
    {"store", required_argument, NULL, 0},
    {"socket", required_argument, NULL, 0},
    {"memory", required_argument, NULL, 0},
    {"page-cache", required_argument, NULL, 0},
    {"threads", required_argument, NULL, 0},
    {"user-memory", required_argument, NULL, 0},
    {"user-connections", required_argument, NULL, 0},
    {"config", required_argument, NULL, 'f'},
    {"check", no_argument, NULL, 'c'},
    {"personal", no_argument, NULL, 'p'},
    {"embedded", no_argument, NULL, 'e'},
    {"version", no_argument, NULL, 'v'},
    {"help", no_argument, NULL, 'h'},
    {0},
};

/* Keeps the last value of each setting, to apply after the file's. */
static int read_options(struct flags *flags, int argc, char **argv, const char **file,
                        const char **values, struct error *err) {
    for (int flag, index = 0; (flag = getopt_long(argc, argv, ":h", known, &index)) != -1;) {
        if (flag == ':' || flag == '?')
            return FAIL(err, CODE_INVALID, "%s %s; see `latentd --help`",
                        quote(argv[optind - 1]).text,
                        flag == ':' ? "needs a value" : "is not an option");
        if (flag == 'v' || flag == 'h') {
            fputs(flag == 'v' ? "latentd " LATENTD_VERSION "\n" : usage, stdout);
            return CODE_END;
        }
        if (flag == 0)
            values[index] = optarg;
        if (flag == 'f')
            *file = optarg;
        flags->check |= flag == 'c';
        flags->personal |= flag == 'p';
        flags->embedded |= flag == 'e';
    }
    if (optind < argc)
        return FAIL(err, CODE_INVALID, "%s is not an option; see `latentd --help`",
                    quote(argv[optind]).text);
    return CODE_OK;
}

/* A path under an XDG base folder. */
static int personal_path(char path[PATH_MAX], const char *variable, const char *usual,
                         const char *name, struct error *err) {
    const char *base = getenv(variable), *root = getenv("HOME");
    bool moved = base && *base == '/';
    if ((!moved && (!root || *root != '/')) ||
        snprintf(path, PATH_MAX, "%s%s/%s", moved ? base : root, moved ? "" : usual, name) >=
            PATH_MAX)
        return FAIL(err, CODE_INVALID, "--personal needs a folder in $HOME or $%s", variable);
    return CODE_OK;
}

static int load_file(struct flags *flags, const char *file, struct error *err) {
    char usual[PATH_MAX];
    if (!file && flags->personal) {
        TRY(personal_path(usual, "XDG_CONFIG_HOME", "/.config", "latentd/latentd.conf", err));
        file = access(usual, F_OK) == 0 || errno != ENOENT ? usual : NULL;
    }
    return file ? config_load(&flags->config, file, err) : CODE_OK;
}

static int choose_paths(struct flags *flags, struct error *err) {
    struct config *config = &flags->config;
    const char *inherited = getenv(SOCKET_VARIABLE);
    if (!flags->embedded && inherited && *inherited)
        flags->default_socket = inherited;
    else if (!flags->embedded && !flags->personal && !*config->store)
        flags->default_socket = SYSTEM_SOCKET;
    if (*config->store)
        return CODE_OK;
    return flags->personal
               ? personal_path(config->store, "XDG_DATA_HOME", "/.local/share", "latentd", err)
               : config_set(config, "store", SYSTEM_STORE, err);
}

/* A private daemon serves the whole job, but inherits the binding of the one rank that started it.
 * Asked for every CPU and memory node, the kernel gives those of the job's cpuset. A Slurm job may
 * have no cpuset, and then its tasks' bindings are all that says which CPUs are its own. */
static void drop_inherited_binding(void) {
    cpu_set_t own[8] = {0}, every[8];
    sched_getaffinity(0, sizeof own, own);
    memset(every, 0xff, sizeof every);
    sched_setaffinity(0, sizeof every, every);
    if (sched_getaffinity(0, sizeof every, every) == 0 &&
        (uint64_t)CPU_COUNT_S(sizeof every, every) > slurm_cpu_count()) {
        slurm_add_bound_cpus(own, sizeof own);
        sched_setaffinity(0, sizeof own, own);
    }
    syscall(SYS_set_mempolicy, MPOL_DEFAULT, NULL, 0UL);
}

int flags_parse(struct flags *flags, int argc, char **argv, struct error *err) {
    uint64_t half = min_u64(cgroup_own_memory_limit(), slurm_memory()) / 2;
    *flags = (struct flags){.config = {.memory = half, .page_cache = half}};
    const char *file = NULL, *values[COUNT_OF(known)] = {0};
    TRY(read_options(flags, argc, argv, &file, values, err));
    if (flags->embedded) /* Before the CPUs are counted. */
        drop_inherited_binding();
    flags->config.threads =
        min_u64(min_u64(uv_available_parallelism(), slurm_cpu_count()), DEFAULT_THREADS);
    TRY(load_file(flags, file, err));
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        struct error cause;
        if (values[i] && config_set(&flags->config, known[i].name, values[i], &cause) != CODE_OK)
            return FAIL(err, cause.code, "--%s", cause.message);
    }
    TRY(choose_paths(flags, err));
    if (flags->check)
        config_print(&flags->config, stdout);
    return flags->check ? CODE_END : CODE_OK;
}
