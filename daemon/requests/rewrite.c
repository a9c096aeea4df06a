/* A compaction or shuffle runs on a thread of its own, which its connection asks for progress. It
 * stops when the connection ends. */
#include "daemon/base/task.h"
#include "daemon/base/watchdog.h"
#include "daemon/dataset/versions.h"
#include "daemon/log/retention.h"
#include "daemon/reports/report.h"
#include "daemon/requests/handlers.h"
#include "daemon/select/composite.h"
#include "daemon/session/access.h"
#include "daemon/tasks/compact.h"
#include "daemon/tasks/shuffle.h"
#include "proto/clock.h"
#include "proto/json.h"

#include <stdlib.h>

#define USUAL_MEMORY GIB
#define DROPPED_LISTED 10000
#define PROGRESS_WAIT (200 * MILLISECOND)

struct rewrite {
    struct session *session;
    Wire__Rewrite *request;
    struct dataset *dataset; /* The thread releases it. */
    pthread_t thread;
    bool joined;
    struct error outcome;
    char *report;
};

static uint64_t memory_of(const struct rewrite *rewrite) {
    uint64_t asked = rewrite->request->memory;
    return asked ? asked : min_u64(USUAL_MEMORY, budget_free(rewrite->session->budget) / 2);
}

static json_t *dropped_json(const struct buffer *list) {
    json_t *array = json_array();
    for (size_t i = 0; i < BUFFER_COUNT(*list, struct dropped) && i < DROPPED_LISTED; i++) {
        const struct dropped *dropped = (const struct dropped *)list->data + i;
        json_t *entry =
            json_pack("{sI ss sb}", "version", report_count(dropped->version), "digest",
                      phrase_hex(dropped->digest.bytes, HASH_BYTES).text, "view", dropped->is_view);
        array = json_appended(array, entry);
    }
    return array;
}

static int compact(struct rewrite *rewrite, struct dataset *dataset, json_t **report,
                   struct error *err) {
    /* Records and payload get half each, and more than the dataset is of no use. */
    uint64_t memory = min_u64(memory_of(rewrite), 4 * files_disk_bytes(dataset->folder, ""));
    struct compaction compaction = {.drop_old = rewrite->request->compact->drop_old_versions,
                                    .memory = max_u64(memory, COMPACT_LEAST_MEMORY),
                                    .progress = &rewrite->session->rewrite_progress};
    struct receipt receipt;
    TRY(budget_charge(rewrite->session->budget, compaction.memory, "compacting", &receipt, err));
    int code = compact_run(dataset, &compaction, err);
    composites_drop_lingering(); /* They would keep the old files. */
    budget_refund(&receipt);
    size_t dropped = BUFFER_COUNT(compaction.dropped, struct dropped);
    if (code == CODE_OK) {
        SESSION_LOG(log_line, rewrite->session, "compacted %s, and dropped %zu versions and views",
                    quote(dataset->name).text, dropped);
        *report = json_pack("{ss sI sI si sI so}", "name", dataset->name, "disk_bytes_before",
                            report_count(compaction.bytes_before), "disk_bytes",
                            report_count(compaction.bytes_after), "streams_on_old_files",
                            (int)dataset->streams, "dropped_count", report_count(dropped),
                            "dropped", dropped_json(&compaction.dropped));
    }
    buffer_free(&compaction.dropped);
    return code;
}

/* Clips and images have their channels first, so their rows are seldom what was meant. */
static int warn_of_slices(const struct schema *schema, json_t *report, struct error *err) {
    for (const struct field *field = schema->fields; field < schema->fields + schema->field_count;
         field++)
        if (field->rank >= 3 &&
            json_object_set_new(
                report, "warning",
                json_sprintf("field %s has %u axes, and its samples were cut up along the first. "
                             "If they are clips or images, that has mixed their channels: remove "
                             "the new dataset, and read the old one with samples(), which shuffles "
                             "them whole",
                             quote(field->name).text, field->rank)) != 0)
            return FAIL_MEMORY(err);
    return CODE_OK;
}

static int shuffle(struct rewrite *rewrite, struct dataset *dataset, json_t **report,
                   struct error *err) {
    const Wire__Rewrite__Shuffle *request = rewrite->request->shuffle;
    struct shuffling shuffling = {request, memory_of(rewrite), rewrite->session->budget,
                                  rewrite->session->peer.uid, &rewrite->session->rewrite_progress};
    Record__Version *version;
    retention_pin(dataset);
    int code = versions_find(dataset, 0, NULL, &version, err);
    if (code == CODE_OK)
        code = shuffle_run(dataset, version, &shuffling, err);
    retention_unpin(dataset);
    record_free(version);
    TRY(code);
    SESSION_LOG(log_line, rewrite->session, "created %s as a shuffle of %s",
                quote_bytes(request->new_name.data, request->new_name.len).text,
                quote(dataset->name).text);
    struct dataset *made;
    TRY(store_acquire(dataset->store, request->new_name.data, request->new_name.len, NULL, &made,
                      err));
    code = policy_right(made, &rewrite->session->identity) == RIGHT_OWN
               ? report_show(made, report, err)
               : FAIL(err, CODE_NOT_FOUND, "the new dataset has been removed already");
    if (code == CODE_OK)
        code = warn_of_slices(dataset_schema(made), *report, err);
    store_release(made);
    return code;
}

static void *run(void *context) {
    struct rewrite *rewrite = context;
    const Wire__Rewrite *request = rewrite->request;
    struct error *err = &rewrite->outcome;
    struct dataset *dataset = rewrite->dataset;
    json_t *report = NULL;
    pthread_setname_np(pthread_self(), "latentd-rewrite");
    watchdog_begin("rewrites a dataset");
    struct requester requester = {&rewrite->session->rewrite_progress.cancelled,
                                  rewrite->session->peer.uid, NULL, NULL};
    task_work_for(&requester);
    int code = (request->kind_case == WIRE__REWRITE__KIND_COMPACT ? compact : shuffle)(
        rewrite, dataset, &report, err);
    int stopped_with = rewrite->session->rewrite_stopped_with;
    if (code != CODE_OK && stopped_with)
        code = FAIL(err, stopped_with, "the work was undone, because dataset %s %s",
                    quote(dataset->name).text,
                    stopped_with == CODE_DENIED ? "is no longer shared with this user"
                                                : "was removed");
    store_release(dataset);
    if (code == CODE_OK && !(rewrite->report = json_to_text(report, JSON_COMPACT)))
        code = FAIL_MEMORY(err);
    json_decref(report);
    err->code = code;
    task_work_for(NULL);
    watchdog_end();
    return NULL;
}

int handle_progress(struct session *session, struct error *err) {
    struct rewrite *rewrite = session->rewrite;
    if (!rewrite)
        return FAIL(err, CODE_PROTOCOL, "this connection has started no rewrite");
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    uint64_t nanoseconds = (uint64_t)deadline.tv_nsec + PROGRESS_WAIT;
    deadline.tv_sec += (time_t)(nanoseconds / SECOND);
    deadline.tv_nsec = (long)(nanoseconds % SECOND);
    rewrite->joined =
        rewrite->joined || pthread_timedjoin_np(rewrite->thread, NULL, &deadline) == 0;
    if (rewrite->joined && rewrite->outcome.code != CODE_OK)
        return (*err = rewrite->outcome).code;
    Wire__Progress progress = WIRE__PROGRESS__INIT;
    progress.done = rewrite->session->rewrite_progress.done;
    progress.total = max_u64(rewrite->session->rewrite_progress.total, progress.done);
    progress.report = wire_text(rewrite->joined ? rewrite->report : NULL);
    return session_reply(session, &WIRE_REPLY(PROGRESS, progress, &progress), err);
}

int handle_rewrite(struct session *session, Wire__Rewrite **request, struct error *err) {
    TRY(session_check_no_role(session, err));
    if ((*request)->kind_case != WIRE__REWRITE__KIND_COMPACT &&
        (*request)->kind_case != WIRE__REWRITE__KIND_SHUFFLE)
        return FAIL(err, CODE_PROTOCOL, "this latentd does not know the rewrite; upgrade it");
    struct rewrite *rewrite = calloc(1, sizeof *rewrite);
    if (!rewrite)
        return FAIL_MEMORY(err);
    rewrite->session = session;
    rewrite->request = *request;
    bool compacts = (*request)->kind_case == WIRE__REWRITE__KIND_COMPACT;
    int code = access_open(session, (*request)->name, compacts ? RIGHT_OWN : RIGHT_READ, NULL,
                           &rewrite->dataset, err);
    if (code == CODE_OK && pthread_create(&rewrite->thread, NULL, run, rewrite) != 0)
        code = FAIL(err, CODE_NO_MEMORY, "cannot start a thread");
    if (code != CODE_OK) {
        store_release(rewrite->dataset);
        free(rewrite);
        return code;
    }
    pthread_mutex_lock(&session->service->lock);
    session->rewrite = rewrite;
    pthread_mutex_unlock(&session->service->lock);
    *request = NULL;
    return handle_progress(session, err);
}

void rewrite_end(struct rewrite *rewrite) {
    if (!rewrite)
        return;
    rewrite->session->rewrite_progress.cancelled = true;
    if (!rewrite->joined)
        pthread_join(rewrite->thread, NULL);
    frame_free_message(rewrite->request);
    free(rewrite->report);
    free(rewrite);
}
