#include "daemon/base/task.h"
#include "daemon/reports/report.h"
#include "daemon/session/accounts.h"
#include "daemon/stream/follow/follow.h"
#include "proto/clock.h"
#include "proto/ring.h"

#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

static json_t *stream_json(const struct session *session) {
    const struct role *role = &session->role;
    struct stream_report report = stream_report(role->stream);
    return json_pack(
        "{sI si sI ss ss ss sI sI sI sI sI so sI sf sf sI ss sI sb}", "id",
        report_count(session->number), "pid", (int)session->peer.pid, "uid",
        report_count(session->peer.uid), "path", path_name(report.path), "replica_role",
        replica_role_name(role->replica_role), "dataset", role->dataset->name, "version",
        report_count(role->version), "data_rank", report_count(role->data_rank), "data_size",
        report_count(role->data_size), "epoch", report_count(report.epoch), "step",
        report_count(report.step), "steps",
        report.steps == FOLLOW_STEPS ? json_null() : json_integer(report_count(report.steps)),
        "batches", report_count(report.batches), "bytes_per_second", report.bytes_per_second,
        "waited_seconds", (double)report.waited_ns / (double)SECOND, "ring_bytes",
        report_count(report.ring_bytes), "bottleneck", bottleneck_name(report.bottleneck),
        "read_bytes", report_count(report.read_bytes), "fits_page_cache", report.fits_page_cache);
}

static json_t *writer_json(const struct session *session) {
    return json_pack("{si sI ss sI}", "pid", (int)session->peer.pid, "uid",
                     report_count(session->peer.uid), "dataset", session->role.dataset->name,
                     "bytes", report_count(session->bytes_written));
}

/* A client is a process, which may hold several connections. */
static int count_client(json_t *clients, json_t *by_process, const struct session *session) {
    char process[32];
    snprintf(process, sizeof process, "%d %u", (int)session->peer.pid, session->peer.uid);
    json_t *count = json_object_get(json_object_get(by_process, process), "connections");
    if (count)
        return json_integer_set(count, json_integer_value(count) + 1);
    json_t *client = json_pack("{si sI si}", "pid", (int)session->peer.pid, "uid",
                               report_count(session->peer.uid), "connections", 1);
    int failed = json_object_set(by_process, process, client);
    return json_array_append_new(clients, client) | failed;
}

static json_t *user_json(const struct account *account) {
    uint64_t quota = account->budget.quota;
    return json_pack("{sI sI sI so}", "uid", report_count(account->uid), "connections",
                     report_count(account->sessions), "memory_bytes",
                     report_count(account->budget.used), "memory_quota_bytes",
                     quota == UINT64_MAX ? json_null() : json_integer(report_count(quota)));
}

/* A session on files that were replaced has their policy, which may be out of date. So what counts
 * is whether the asker was just shown a dataset of that name. */
static bool may_see(const struct session *asker, const json_t *shown, const struct session *other) {
    const struct dataset *dataset = other->role.dataset;
    return dataset && (asker->identity.is_admin || asker->peer.uid == other->peer.uid ||
                       json_object_get(shown, dataset->name));
}

struct task_list {
    const struct session *asker;
    const json_t *shown;
    json_t *tasks;
    int failed;
};

static void add_task(const struct task_report *task, void *context) {
    struct task_list *list = context;
    if (!list->asker->identity.is_admin && list->asker->peer.uid != task->uid &&
        !json_object_get(list->shown, task->dataset))
        return;
    list->failed |= json_array_insert_new(
        list->tasks, 0,
        json_pack("{ss so sI sI sf sI}", "what", task->what, "dataset",
                  *task->dataset ? report_text(task->dataset, strlen(task->dataset)) : json_null(),
                  "done", report_count(task->done), "total", report_count(task->total), "seconds",
                  (double)(clock_now() - task->started_at) / (double)SECOND, "clients",
                  report_count(task->clients)));
}

static int add_sessions(const struct session *asker, json_t *status) {
    struct service *service = asker->service;
    json_t *by_process = json_object(), *shown = json_object(), *dataset;
    json_t *streams = json_object_get(status, "streams"),
           *writers = json_object_get(status, "writers");
    int failed = 0;
    size_t i;
    json_array_foreach(json_object_get(status, "datasets"), i, dataset) {
        failed |= json_object_set_new(shown, json_string_value(json_object_get(dataset, "name")),
                                      json_true());
    }
    pthread_mutex_lock(&service->lock);
    for (const struct session *session = service->sessions; session; session = session->next) {
        failed |= count_client(json_object_get(status, "clients"), by_process, session);
        if (session->role.stream && may_see(asker, shown, session))
            failed |= json_array_insert_new(streams, 0, stream_json(session));
        if (session->role.writes && may_see(asker, shown, session))
            failed |= json_array_insert_new(writers, 0, writer_json(session));
    }
    for (const struct account *account = service->accounts; account; account = account->next)
        failed |= json_array_insert_new(json_object_get(status, "users"), 0, user_json(account));
    pthread_mutex_unlock(&service->lock);
    struct task_list list = {asker, shown, json_object_get(status, "tasks"), failed};
    tasks_each(add_task, &list);
    json_decref(by_process);
    json_decref(shown);
    return list.failed;
}

static json_t *counters_json(const struct counters *counters) {
    const _Atomic uint64_t *failures = counters->failures;
    return json_pack(
        "{sI sI sI s{sI sI sI sI sI sI sI sI sI sI}}", "connections",
        report_count(counters->connections), "requests", report_count(counters->requests),
        "written_bytes", report_count(counters->written_bytes), "failures", "invalid",
        report_count(failures[CODE_INVALID]), "not_found", report_count(failures[CODE_NOT_FOUND]),
        "conflict", report_count(failures[CODE_CONFLICT]), "memory",
        report_count(failures[CODE_BUDGET] + failures[CODE_NO_MEMORY]), "storage",
        report_count(failures[CODE_IO]), "damaged", report_count(failures[CODE_DAMAGED]), "busy",
        report_count(failures[CODE_BUSY]), "protocol", report_count(failures[CODE_PROTOCOL]),
        "denied", report_count(failures[CODE_DENIED]), "quota", report_count(failures[CODE_QUOTA]));
}

static uint64_t private_bytes(void) {
    char line[128];
    uint64_t bytes = 0;
    FILE *file = fopen("/proc/self/status", "re");
    while (file && fgets(line, sizeof line, file))
        if (strncmp(line, "RssAnon:", 8) == 0)
            bytes = strtoull(line + 8, NULL, 10) * KIB;
    if (file)
        fclose(file);
    return bytes;
}

int report_status(const struct session *asker, json_t **out, struct error *err) {
    struct service *service = asker->service;
    json_t *datasets = NULL, *dataset;
    int code = report_list(asker, &datasets, err);
    if (code != CODE_OK) {
        json_decref(datasets);
        return code;
    }
    size_t i;
    json_int_t stored = 0;
    json_array_foreach(datasets, i, dataset) {
        stored += json_integer_value(json_object_get(dataset, "disk_bytes"));
    }
    struct statvfs disk = {0};
    fstatvfs(store_folder(service->store), &disk);
    struct block_cache_report cache = scheduler_report(service->scheduler);
    const char *store = store_path(service->store);
    *out = json_pack(
        "{ss ss si so so sf si s{sI sI sI sI sI sI sI} s{sI sI sI sI sb sI} so so s[] s[] s[] s[] "
        "s[]}",
        "version", LATENTD_VERSION, "instance",
        phrase_hex(service->instance, sizeof service->instance).text, "pid", (int)getpid(), "store",
        report_text(store, strlen(store)), "socket",
        report_text(service->socket_path, strlen(service->socket_path)), "uptime_seconds",
        (double)(clock_now() - service->started_at) / (double)SECOND, "threads",
        (int)service->threads, "memory", "budget_bytes", report_count(service->budget.limit),
        "used_bytes", report_count(service->budget.used), "private_bytes",
        report_count(private_bytes()), "reserved_bytes", report_count(cache.reserved_bytes),
        "window_bytes", report_count(cache.window_bytes), "page_cache_bytes",
        report_count(cache.page_cache_bytes), "page_cache_limit_bytes",
        report_count(cache.page_cache_limit), "disk", "used_bytes", stored, "free_bytes",
        report_count(disk.f_bavail * disk.f_frsize), "total_bytes",
        report_count(disk.f_blocks * disk.f_frsize), "read_bytes", report_count(cache.read_bytes),
        "io_uring", cache.has_uring, "io_uring_bytes", report_count(cache.uring_bytes), "datasets",
        datasets, "counters", counters_json(&service->counters), "users", "clients", "streams",
        "writers", "tasks");
    return *out && !add_sessions(asker, *out) ? CODE_OK : FAIL_MEMORY(err);
}
