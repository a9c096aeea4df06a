#include "tests/support/c/stage.h"

#include "daemon/server/config.h"
#include "daemon/server/server.h"
#include "proto/address.h"
#include "proto/clock.h"
#include "tests/support/c/scratch.h"

#include <fcntl.h>
#include <jansson.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

char stage_socket[4200];
static char *folder;
static int datasets, saved;
static struct store *store;
static struct listener listeners[SERVER_LISTENERS];
static struct config config = {.memory = 32 * MIB, .threads = 2};
static pthread_t thread;
static latentd_client *observer;

static void *serve(void *context) {
    (void)context;
    struct error err;
    MUST(server_run(store, listeners,
                    &(struct server_options){.config = &config, .socket_path = stage_socket},
                    &err));
    return NULL;
}

latentd_status stage_connect(latentd_client **client, latentd_error *err) {
    latentd_options options = {.struct_size = sizeof options, .socket = stage_socket};
    return latentd_connect(&options, client, err);
}

void stage_start(uint64_t page_cache) {
    struct error err;
    folder = scratch_make();
    /* A fault that writes without end must not fill the machine. */
    signal(SIGXFSZ, SIG_IGN);
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){256 * MIB, 256 * MIB}) == 0);
    config.page_cache = page_cache;
    snprintf(stage_socket, sizeof stage_socket, "%s/" STORE_SOCKET, folder);
    MUST(store_open(folder, &store, &err));
    CHECK(mkdirat(store_folder(store), "saved", 0700) == 0);
    saved = files_open_folder(store_folder(store), "saved");
    datasets = files_open_folder(store_folder(store), "datasets");
    MUST(listener_open(&listeners[0], stage_socket, S_IRWXG | S_IRWXO, &err));
    CHECK(pthread_create(&thread, NULL, serve, NULL) == 0);
    CHECK(stage_connect(&observer, NULL) == LATENTD_OK);
}

void stage_stop(void) {
    latentd_disconnect(observer);
    CHECK(raise(SIGTERM) == 0 && pthread_join(thread, NULL) == 0);
    store_close(store);
    close(saved);
    close(datasets);
    scratch_remove(folder);
}

static int copy_file(int from, const char *name, void *to) {
    if (strstr(name, "-lock"))
        return CODE_OK;
    int in = openat(from, name, O_RDONLY | O_CLOEXEC);
    int out = openat(*(int *)to, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    ssize_t sent;
    while ((sent = sendfile(out, in, NULL, GIB)) > 0)
        continue;
    CHECK(sent == 0 && close(in) == 0 && close(out) == 0);
    return CODE_OK;
}

static void copy_folder(int from_parent, int to_parent, const char *name) {
    struct error err;
    CHECK(mkdirat(to_parent, name, 0700) == 0);
    int from = files_open_folder(from_parent, name), to = files_open_folder(to_parent, name);
    MUST(files_each(from, copy_file, &to, &err));
    close(from);
    close(to);
}

void stage_save(const char *name) {
    copy_folder(datasets, saved, name);
}

void stage_restore(const char *name) {
    copy_folder(saved, datasets, name);
}

static int remove_dataset(int parent, const char *name, void *context) {
    (void)parent, (void)context;
    latentd_error err;
    if (*name != '.') /* Those are on their way out. */
        MUST(latentd_remove_dataset(observer, name, &err));
    return CODE_OK;
}

void stage_reopen(const char *name) {
    copy_folder(datasets, store_folder(store), name);
    remove_dataset(datasets, name, NULL);
    CHECK(renameat(store_folder(store), name, datasets, name) == 0);
}

void stage_clear(void) {
    struct error err;
    MUST(files_each(datasets, remove_dataset, NULL, &err));
}

int stage_folder(const char *name) {
    return files_open_folder(datasets, name);
}

void stage_check_idle(void) {
    for (uint64_t deadline = clock_now() + 60 * SECOND;; usleep(200)) {
        latentd_error err;
        char *text;
        json_int_t connections, used;
        MUST(latentd_status_json(observer, &text, &err));
        json_t *status = json_loads(text, 0, NULL);
        CHECK(json_unpack(status, "{s[{sI}] s{sI}}", "clients", "connections", &connections,
                          "memory", "used_bytes", &used) == 0);
        json_decref(status);
        bool idle = connections == 1 && used == 0;
        if (!idle && clock_now() > deadline) {
            fprintf(stderr, "the daemon never became idle: %s\n", text);
            abort();
        }
        latentd_free(text);
        if (idle)
            return;
    }
}
