#include "daemon/log/retention.h"
#include "daemon/reports/report.h"
#include "daemon/requests/handlers.h"
#include "daemon/session/access.h"
#include "proto/json.h"

#include <stdlib.h>

static void log_audit(struct session *session, const char *name, const json_t *report) {
    long long damaged = json_integer_value(json_object_get(report, "damaged_count"));
    if (json_is_true(json_object_get(report, "repaired")))
        SESSION_LOG(log_line, session, "repaired %s: version %lld is without %lld damaged samples",
                    quote(name).text,
                    (long long)json_integer_value(json_object_get(report, "version")),
                    (long long)json_integer_value(json_object_get(report, "dropped_count")));
    if (json_is_true(json_object_get(report, "ok")))
        return;
    session->service->counters.failures[CODE_DAMAGED]++;
    SESSION_LOG(log_error, session, "verified %s, and found damage in %lld samples",
                quote(name).text, damaged);
}

static int make_report(struct session *session, const Wire__Inspect *request, json_t **out,
                       struct error *err) {
    if (request->topic == WIRE__INSPECT__TOPIC__STATUS)
        return report_status(session, out, err);
    if (request->topic == WIRE__INSPECT__TOPIC__LIST)
        return report_list(session, out, err);
    bool shows = request->topic == WIRE__INSPECT__TOPIC__SHOW;
    bool repairs = request->topic == WIRE__INSPECT__TOPIC__REPAIR;
    if (!shows && !repairs && request->topic != WIRE__INSPECT__TOPIC__VERIFY)
        return FAIL(err, CODE_PROTOCOL, "this latentd does not know the report; upgrade it");
    struct dataset *dataset;
    TRY(access_open(session, request->name, repairs ? RIGHT_WRITE : RIGHT_READ, NULL, &dataset,
                    err));
    retention_pin(dataset);
    int code = shows ? report_show(dataset, out, err)
                     : report_verify(dataset, repairs, request->drop_unreadable,
                                     &session->cancelled, out, err);
    retention_unpin(dataset);
    if (code == CODE_OK && !shows)
        log_audit(session, dataset->name, *out);
    store_release(dataset);
    return code;
}

int report_reply(struct session *session, json_t *report, struct error *err) {
    char *text = json_to_text(report, JSON_COMPACT);
    json_decref(report);
    int code = text ? session_reply(session, &WIRE_REPLY(JSON, json, wire_text(text)), err)
                    : FAIL_MEMORY(err);
    free(text);
    return code;
}

int handle_inspect(struct session *session, const Wire__Inspect *request, struct error *err) {
    json_t *report = NULL;
    int code = make_report(session, request, &report, err);
    if (code == CODE_OK)
        return report_reply(session, report, err);
    json_decref(report);
    return code;
}
