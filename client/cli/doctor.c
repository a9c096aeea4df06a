#include "client/cli/doctor.h"

#include "client/lib/gpu/probe.h"
#include "proto/address.h"
#include "proto/cgroup.h"
#include "proto/file_system.h"
#include "proto/slurm.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <linux/io_uring.h>
#include <linux/magic.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#define USUAL_WINDOW (4 * GIB)
#define ENOUGH_MEMORY (10 * GIB) /* Half is the budget, for a window, its read-ahead and rings. */
#define ENOUGH_DISK (10 * GIB)
#define ENOUGH_FILES 4096
#define PROBE_BYTES 4096

enum level { FINE, WARNING, ERROR };

struct finding {
    enum level level;
    char text[ERROR_MESSAGE_BYTES], fix[ERROR_MESSAGE_BYTES];
};

struct node {
    const char *store;
    char folder[PATH_MAX]; /* The store, or the nearest folder above it that exists. */
};

/* `fix` is NULL for what is fine. */
__attribute__((format(printf, 3, 4))) static struct finding found(enum level level, const char *fix,
                                                                  const char *format, ...) {
    struct finding finding = {.level = level};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(finding.text, sizeof finding.text, format, arguments);
    va_end(arguments);
    snprintf(finding.fix, sizeof finding.fix, "%s", fix ? fix : "");
    return finding;
}

static struct finding check_file_system(const struct node *node) {
    struct phrase name = quote(node->store);
    struct statfs disk;
    struct stat file;
    if (statfs(node->folder, &disk) != 0 || stat(node->folder, &file) != 0)
        return found(ERROR, "name another folder with --store", "%s cannot be reached: %m",
                     name.text);
    if (!S_ISDIR(file.st_mode))
        return found(ERROR, "name a folder with --store", "%s is a file", quote(node->folder).text);
    const char *network = file_system_network_name((unsigned long)disk.f_type);
    if (network) {
        char advice[ERROR_MESSAGE_BYTES];
        file_system_advise(node->store, advice, sizeof advice);
        return found(ERROR, advice, "%s is on a network file system (%s), which the daemon refuses",
                     name.text, network);
    }
    uint64_t room = (uint64_t)disk.f_bavail * (uint64_t)disk.f_bsize;
    if (disk.f_type == TMPFS_MAGIC)
        return found(WARNING, "put the store on a local disk",
                     "%s is in memory (tmpfs), so its data counts against the memory limit",
                     name.text);
    if (disk.f_type == OVERLAYFS_SUPER_MAGIC)
        return found(WARNING, "mount a folder of the node's disk, and put the store there",
                     "%s is in a container's own layer, which goes when the container does",
                     name.text);
    if (disk.f_type == 0x65735546) /* Older headers lack FUSE_SUPER_MAGIC. */
        return found(WARNING, "make sure that a local disk is behind it, or choose another folder",
                     "%s is on a FUSE mount, which may hide a network file system", name.text);
    if (room < ENOUGH_DISK)
        return found(WARNING, "free some disk, or keep datasets at a location and not in the store",
                     "%s has only %s free", name.text, phrase_size(room).text);
    return found(FINE, NULL, "%s is on a local disk, with %s free", name.text,
                 phrase_size(room).text);
}

static struct finding check_direct_reads(const struct node *node) {
    _Alignas(PROBE_BYTES) static char page[PROBE_BYTES];
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/.latentd-doctor-XXXXXX", node->folder);
    int fd = mkstemp(path);
    bool written = fd >= 0 && unlink(path) == 0 && write(fd, page, sizeof page) == sizeof page;
    struct finding finding;
    if (!written)
        finding = found(WARNING, "run this as the store's owner, or name another with --store",
                        "not tried, because a file cannot be written in %s: %m",
                        quote(node->folder).text);
    else if (fcntl(fd, F_SETFL, O_DIRECT) != 0 || pread(fd, page, sizeof page, 0) != sizeof page)
        finding = found(WARNING, "put the store on ext4 or XFS",
                        "they fail (%m), so data beyond memory goes through the page cache, which "
                        "is slower");
    else
        finding = found(FINE, NULL, "they work");
    if (fd >= 0)
        close(fd);
    return finding;
}

static struct finding check_io_uring(const struct node *node) {
    (void)node;
    struct io_uring_params parameters = {0};
    int ring = (int)syscall(__NR_io_uring_setup, 1, &parameters);
    if (ring < 0)
        return found(WARNING,
                     errno == ENOSYS
                         ? "use Linux 5.7 or later, and in a container a seccomp profile that "
                           "allows io_uring"
                         : "set the sysctl kernel.io_uring_disabled to 0, and in a container use a "
                           "seccomp profile that allows io_uring",
                     "it is not allowed (%m), so threads read instead, with more CPU for each GB");
    close(ring);
    if (!(parameters.features & IORING_FEAT_FAST_POLL))
        return found(WARNING, "use Linux 5.7 or later",
                     "it is too old, so threads read instead, with more CPU for each GB");
    return found(FINE, NULL, "it is allowed");
}

static struct finding check_huge_pages(const struct node *node) {
    (void)node;
    char modes[128] = "";
    FILE *file = fopen("/sys/kernel/mm/transparent_hugepage/enabled", "re");
    bool on = file && fgets(modes, sizeof modes, file) && !strstr(modes, "[never]");
    if (file)
        fclose(file);
    if (on)
        return found(FINE, NULL, "transparent huge pages are on");
    return found(WARNING, "as root, write madvise to /sys/kernel/mm/transparent_hugepage/enabled",
                 "transparent huge pages are off, so narrow rows are gathered more slowly");
}

static struct finding check_memory(const struct node *node) {
    (void)node;
    uint64_t limit = min_u64(cgroup_own_memory_limit(), slurm_memory());
    if (limit >= ENOUGH_MEMORY)
        return found(FINE, NULL, "%s may be used, and half is the daemon's budget",
                     phrase_size(limit).text);
    return found(WARNING, "give the job or container 10 GiB, or give loaders a smaller window",
                 "%s may be used, and half of that is too little for a loader's usual window of %s",
                 phrase_size(limit).text, phrase_size(USUAL_WINDOW).text);
}

static struct finding check_locked_memory(const struct node *node) {
    (void)node;
    struct rlimit limit = {0};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    if (limit.rlim_cur == RLIM_INFINITY)
        return found(FINE, NULL, "it has no limit");
    if (limit.rlim_cur >= USUAL_WINDOW)
        return found(FINE, NULL, "%s may be locked", phrase_size(limit.rlim_cur).text);
    return found(WARNING,
                 "run `ulimit -l unlimited` first, which memlock in /etc/security/limits.conf must "
                 "allow; or give a container the capability IPC_LOCK",
                 "%s may be locked, so without IPC_LOCK the kernel pins a window's pages anew for "
                 "each read",
                 phrase_size(limit.rlim_cur).text);
}

static struct finding check_open_files(const struct node *node) {
    (void)node;
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    if (limit.rlim_max >= ENOUGH_FILES)
        return found(FINE, NULL, "the hard limit is %" PRIu64, (uint64_t)limit.rlim_max);
    return found(WARNING, "raise nofile to 65536 in /etc/security/limits.conf, or LimitNOFILE",
                 "the hard limit is only %" PRIu64 ", and each loader or writer may take six",
                 (uint64_t)limit.rlim_max);
}

static struct finding check_gpu(const struct node *node) {
    (void)node;
    struct error err;
    int count = 0;
    if (latentd_cuda_lacks())
        return found(WARNING, "install the wheel, which has them", "%s", latentd_cuda_lacks());
    if (gpu_probe(&count, &err) != CODE_OK)
        return found(WARNING,
                     "for a trainer on a GPU, install NVIDIA's driver and ask for a GPU in the job "
                     "or pod; the daemon needs none",
                     "%s", err.message);
    return found(FINE, NULL, "it works, with %d %s", count, count == 1 ? "GPU" : "GPUs");
}

static const struct {
    const char *name;
    struct finding (*run)(const struct node *node);
} checks[] = {
    {"file_system", check_file_system}, {"direct_reads", check_direct_reads},
    {"io_uring", check_io_uring},       {"huge_pages", check_huge_pages},
    {"memory", check_memory},           {"locked_memory", check_locked_memory},
    {"open_files", check_open_files},   {"gpu_driver", check_gpu},
};

static int find_folder(struct node *node, struct error *err) {
    if (!*node->store || strlen(node->store) >= sizeof node->folder)
        return FAIL(err, CODE_INVALID, "--store takes a folder, in 1 to 4095 bytes");
    snprintf(node->folder, sizeof node->folder, "%s", node->store);
    while (access(node->folder, F_OK) != 0 && errno == ENOENT && strcmp(node->folder, ".") != 0) {
        const char *parent = dirname(node->folder);
        memmove(node->folder, parent, strlen(parent) + 1);
    }
    return CODE_OK;
}

/* A message may hold the system's own words, in any encoding. */
static json_t *json_of(const char *text) {
    char escaped[4 * ERROR_MESSAGE_BYTES];
    text_escape(escaped, sizeof escaped, text, strlen(text));
    return *text ? json_string(escaped) : json_null();
}

int run_doctor(latentd_client *client, struct invocation *call, char **json, struct error *err) {
    static const char *const levels[] = {"ok", "warning", "error"};
    (void)client;
    if (call->values[OPT_SOCKET].given)
        return FAIL(err, CODE_INVALID, "doctor asks no daemon; name a folder with --store");
    const char *usual = access(SYSTEM_STORE, F_OK) == 0 ? SYSTEM_STORE : ".";
    struct node node = {call->values[OPT_STORE].given ? call->values[OPT_STORE].text : usual, ""};
    TRY(find_folder(&node, err));
    json_t *list = json_array();
    bool ok = true, whole = true;
    for (size_t i = 0; i < COUNT_OF(checks); i++) {
        struct finding finding = checks[i].run(&node);
        ok &= finding.level != ERROR;
        whole &= json_array_append_new(list, json_pack("{ss ss so so}", "name", checks[i].name,
                                                       "status", levels[finding.level], "finding",
                                                       json_of(finding.text), "fix",
                                                       json_of(finding.fix))) == 0;
    }
    json_t *report = whole ? json_pack("{sb sO}", "ok", ok, "checks", list) : NULL;
    json_decref(list);
    return public_give_json(report, json, err);
}

void render_doctor(const json_t *report) {
    enum { INDENT = 24 };
    size_t index;
    const json_t *check;
    json_array_foreach(json_object_get(report, "checks"), index, check) {
        const char *fix = json_string_value(json_object_get(check, "fix"));
        printf("%-9s%-15s", plain(check, "status").text, plain(check, "name").text);
        print_wrapped(json_string_value(json_object_get(check, "finding")), INDENT);
        if (fix) {
            printf("%*s", INDENT, "fix: ");
            print_wrapped(fix, INDENT);
        }
    }
}
