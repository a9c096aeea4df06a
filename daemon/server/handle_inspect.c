#include "daemon/server/handlers.h"
#include "daemon/server/report.h"

#include <stdlib.h>

static int make_report(struct session *session, const Wire__Inspect *request, json_t **out,
                       struct error *err) {
    struct store *store = session->service->store;
    if (request->topic == WIRE__INSPECT__TOPIC__STATUS)
        return report_status(session->service, out, err);
    if (request->topic == WIRE__INSPECT__TOPIC__LIST)
        return report_list(store, out, err);
    if (request->topic != WIRE__INSPECT__TOPIC__SHOW &&
        request->topic != WIRE__INSPECT__TOPIC__VERIFY)
        return FAIL(err, CODE_PROTOCOL, "this latentd does not know the report; upgrade it");
    struct dataset *dataset;
    TRY(store_acquire(store, request->name.data, request->name.len, NULL, &dataset, err));
    int code = request->topic == WIRE__INSPECT__TOPIC__SHOW
                   ? report_show(dataset, out, err)
                   : report_verify(dataset, &session->cancelled, out, err);
    store_release(dataset);
    return code;
}

int report_reply(struct session *session, json_t *report, struct error *err) {
    char *text = json_dumps(report, JSON_COMPACT);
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
