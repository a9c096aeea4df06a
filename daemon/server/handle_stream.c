#include "daemon/server/handlers.h"
#include "daemon/server/report.h"
#include "daemon/server/view.h"
#include "daemon/stream/mixing.h"
#include "daemon/stream/samples.h"

#include <stdlib.h>

struct column_message {
    Wire__Stream__Column column;
    Wire__Field field;
};

static Wire__Stream__Column *make_column(struct column_message *message,
                                         const struct slot_column *column, bool receives) {
    wire__stream__column__init(&message->column);
    message->field = wire_field(column->name, column->dtype, column->rank);
    message->column.field = &message->field;
    message->column.n_row_dims = column->row_dims ? column->rank - 1 : 0;
    message->column.row_dims = (uint64_t *)column->row_dims;
    message->column.offset = column->offset;
    message->column.shape_offset = column->shape_offset;
    message->column.absent = receives && column->role == WIRE__STREAM__ROLE__FIELD;
    message->column.role = column->role;
    message->column.owner = column->owner;
    return &message->column;
}

static int reply_stream(struct session *session, const struct view *view,
                        const struct source *source, const char *details, struct error *err) {
    struct description description;
    view_describe(view, &description);
    struct stream_report report = stream_report(session->role.stream);
    Wire__Stream message = source->plan;
    message.dataset = &description.message;
    message.slots = report.slots;
    message.slot_bytes = report.slot_bytes;
    message.steps = report.steps;
    message.report = wire_text(details);
    message.window_need = supply_need(source->supply);
    message.n_columns = BUFFER_COUNT(source->columns, struct slot_column);
    message.columns = calloc(message.n_columns, sizeof(Wire__Stream__Column *));
    struct column_message *messages = calloc(message.n_columns, sizeof *messages);
    int code = messages && message.columns ? CODE_OK : FAIL_MEMORY(err);
    if (code == CODE_OK) {
        for (size_t i = 0; i < message.n_columns; i++)
            message.columns[i] = make_column(
                &messages[i], (struct slot_column *)source->columns.data + i, source->receives);
        session_attach(session, report.ring_fd);
        session_attach(session, session->client_bell);
        code = session_reply(session, &WIRE_REPLY(STREAM, stream, &message), err);
    }
    free(message.columns);
    free(messages);
    return code;
}

static int make_bell(struct session *session, struct error *err) {
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair) != 0)
        return FAIL_ERRNO(err, "cannot make a socket pair");
    session->bell = pair[0];
    session->client_bell = pair[1];
    return CODE_OK;
}

/* `*details` is JSON to free(), or stays NULL. */
static int open_source(struct session *session, const struct view *view, Wire__OpenStream *request,
                       struct source **source, char **details, struct error *err) {
    struct rows *rows;
    struct samples *samples;
    switch (request->kind_case) {
    case WIRE__OPEN_STREAM__KIND_ROWS:
        TRY(rows_open(view->dataset, view->version, request, session->budget,
                      session->service->threads, &rows, err));
        *source = &rows->source;
        return CODE_OK;
    case WIRE__OPEN_STREAM__KIND_SAMPLES:
    case WIRE__OPEN_STREAM__KIND_PACKS:
        TRY(samples_open(view->dataset, view->version, request, session->budget,
                         session->service->threads, &samples, err));
        *source = &samples->source;
        if ((*details = report_plan(samples)))
            return CODE_OK;
        samples->source.free(&samples->source);
        return FAIL_MEMORY(err);
    default:
        return FAIL(err, CODE_PROTOCOL,
                    "this latentd does not know the kind of stream; upgrade it");
    }
}

static int start_stream(struct session *session, struct view *view, Wire__OpenStream *request,
                        char **details, struct error *err) {
    struct service *service = session->service;
    struct role role = {.dataset = view->dataset,
                        .version = view->version->number,
                        .data_rank = request->data_rank,
                        .data_size = request->data_size,
                        .replica_role = request->replica_role};
    struct source *source;
    TRY(make_bell(session, err));
    TRY(open_source(session, view, request, &source, details, err));
    TRY(stream_open(service->pump, source, session->budget, session->bell, &role.stream, err));
    role.dataset->streams++;
    TRY(session_set_role(session, &role, err));
    int code = reply_stream(session, view, source, *details, err);
    view->dataset = NULL;
    return code;
}

int handle_open_stream(struct session *session, Wire__OpenStream *request, struct error *err) {
    TRY(session_check_no_role(session, err));
    if (session->bell >= 0)
        return FAIL(err, CODE_PROTOCOL, "a connection may ask for one stream");
    struct view view;
    char *details = NULL;
    int code = view_open(&view, session, request->dataset, err);
    if (code == CODE_OK)
        code = start_stream(session, &view, request, &details, err);
    view_close(&view);
    free(details);
    return code;
}

static int measure_mixing(struct session *session, const struct view *view,
                          Wire__OpenStream *request, struct mixing *mixing, struct error *err) {
    struct rows *rows;
    if (request->kind_case != WIRE__OPEN_STREAM__KIND_ROWS)
        return FAIL(err, CODE_PROTOCOL, "only rows have a preview");
    TRY(rows_open(view->dataset, view->version, request, session->budget, 1, &rows, err));
    int code = mixing_measure(rows, mixing, err);
    rows->source.free(&rows->source);
    return code;
}

int handle_preview(struct session *session, Wire__OpenStream *request, struct error *err) {
    struct view view;
    struct mixing mixing;
    int code = view_open(&view, session, request->dataset, err);
    if (code == CODE_OK)
        code = measure_mixing(session, &view, request, &mixing, err);
    view_close(&view);
    TRY(code);
    return report_reply(session,
                        json_pack("{sf sf sf}", "documents", mixing.ours, "documents_if_uniform",
                                  mixing.uniform, "mixing", mixing.ours / mixing.uniform),
                        err);
}

int handle_seek(struct session *session, const Wire__Seek *request, struct error *err) {
    if (!session->role.stream)
        return FAIL(err, CODE_PROTOCOL, "this connection has no stream");
    uint64_t ticket;
    TRY(stream_seek(session->role.stream, request->epoch, request->step, &ticket, err));
    return session_reply(session, &WIRE_REPLY(FIRST_TICKET, first_ticket, ticket), err);
}
