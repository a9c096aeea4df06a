#include "daemon/server/report.h"
#include "proto/clock.h"
#include "proto/ring.h"

#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

static json_t *stream_json(const struct session *session) {
    const struct role *role = &session->role;
    struct stream_report report = stream_report(role->stream);
    return json_pack(
        "{si ss ss ss sI sI sI sI sI sI sI sf sf sI ss sI sb}", "pid", (int)session->peer.pid,
        "path", path_name(report.path), "replica_role", replica_role_name(role->replica_role),
        "dataset", role->dataset->name, "version", report_count(role->version), "data_rank",
        report_count(role->data_rank), "data_size", report_count(role->data_size), "epoch",
        report_count(report.epoch), "step", report_count(report.step), "steps",
        report_count(report.steps), "batches", report_count(report.batches), "bytes_per_second",
        report.bytes_per_second, "waited_seconds", (double)report.waited_ns / (double)SECOND,
        "ring_bytes", report_count(report.ring_bytes), "bottleneck",
        bottleneck_name(report.bottleneck), "read_bytes", report_count(report.read_bytes),
        "fits_page_cache", report.fits_page_cache);
}

static json_t *writer_json(const struct session *session) {
    return json_pack("{si ss sI}", "pid", (int)session->peer.pid, "dataset",
                     session->role.dataset->name, "bytes", report_count(session->bytes_written));
}

/* A client is a process, which may hold several connections. */
static int count_client(json_t *clients, const struct session *session) {
    size_t i;
    json_t *client;
    json_array_foreach(clients, i, client) {
        json_t *count = json_object_get(client, "connections");
        if (json_integer_value(json_object_get(client, "pid")) == session->peer.pid)
            return json_integer_set(count, json_integer_value(count) + 1);
    }
    return json_array_append_new(clients,
                                 json_pack("{si sI si}", "pid", (int)session->peer.pid, "uid",
                                           report_count(session->peer.uid), "connections", 1));
}

static int add_sessions(struct service *service, json_t *status) {
    int failed = 0;
    pthread_mutex_lock(&service->lock);
    for (const struct session *session = service->sessions; session; session = session->next) {
        failed |= count_client(json_object_get(status, "clients"), session);
        if (session->role.stream)
            failed |=
                json_array_insert_new(json_object_get(status, "streams"), 0, stream_json(session));
        if (session->role.writes)
            failed |=
                json_array_insert_new(json_object_get(status, "writers"), 0, writer_json(session));
    }
    pthread_mutex_unlock(&service->lock);
    return failed;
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

int report_status(struct service *service, json_t **out, struct error *err) {
    json_t *datasets = NULL, *dataset;
    int code = report_list(service->store, &datasets, err);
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
    struct depot_report depot = pump_report(service->pump);
    const char *store = store_path(service->store);
    *out = json_pack(
        "{ss ss si so so sf si s{sI sI sI sI sI sI sI} s{sI sI sI sI} so s[] s[] s[]}", "version",
        LATENTD_VERSION, "instance", phrase_hex(service->instance, sizeof service->instance).text,
        "pid", (int)getpid(), "store", report_text(store, strlen(store)), "socket",
        report_text(service->socket_path, strlen(service->socket_path)), "uptime_seconds",
        (double)(clock_now() - service->started_at) / (double)SECOND, "threads",
        (int)service->threads, "memory", "budget_bytes", report_count(service->budget.limit),
        "used_bytes", report_count(service->budget.used), "private_bytes",
        report_count(private_bytes()), "reserved_bytes", report_count(depot.reserved_bytes),
        "window_bytes", report_count(depot.window_bytes), "page_cache_bytes",
        report_count(depot.page_cache_bytes), "page_cache_limit_bytes",
        report_count(depot.page_cache_limit), "disk", "used_bytes", stored, "free_bytes",
        report_count(disk.f_bavail * disk.f_frsize), "total_bytes",
        report_count(disk.f_blocks * disk.f_frsize), "read_bytes", report_count(depot.read_bytes),
        "datasets", datasets, "clients", "streams", "writers");
    return *out && !add_sessions(service, *out) ? CODE_OK : FAIL_MEMORY(err);
}
