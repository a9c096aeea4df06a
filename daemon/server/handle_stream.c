#include "daemon/server/handlers.h"
#include "daemon/server/view.h"
#include "daemon/stream/rows.h"
#include "proto/dtype.h"

#include <stdlib.h>

struct column_message {
    Wire__Stream__Column column;
    Wire__Field field;
};

static Wire__Stream__Column *make_column(struct column_message *message, Wire__Field field,
                                         const uint64_t *row_dims, uint64_t offset) {
    wire__stream__column__init(&message->column);
    message->field = field;
    message->column.field = &message->field;
    message->column.n_row_dims = field.rank - 1;
    message->column.row_dims = (uint64_t *)row_dims;
    message->column.offset = offset;
    return &message->column;
}

static void describe_columns(const struct rows *rows, struct column_message *messages,
                             Wire__Stream__Column **columns) {
    size_t i = 0;
    for (; i < rows->field_count; i++) {
        const struct row_field *served = &rows->fields[i];
        const struct field *stored = &rows->manifest->schema->fields[served->field];
        Wire__Field field =
            wire_field(stored->name, served->cast.to, stored->rank ? stored->rank : 1);
        columns[i] = make_column(&messages[i], field, served->row_dims, served->offset);
    }
    columns[i] =
        make_column(&messages[i], wire_field("sample_ids", DTYPE_I64, 1), NULL, rows->ids_offset);
    i++;
    columns[i] = make_column(&messages[i], wire_field("positions", DTYPE_I64, 1), NULL,
                             rows->positions_offset);
}

static int reply_stream(struct session *session, const struct view *view, const struct rows *rows,
                        struct error *err) {
    struct description description;
    struct column_message messages[MAX_FIELDS + 2];
    Wire__Stream__Column *columns[MAX_FIELDS + 2];
    view_describe(view, &description);
    describe_columns(rows, messages, columns);

    const struct order_settings *settings = &rows->order.settings;
    struct stream_report report = stream_report(session->role.stream);
    Wire__Stream message = WIRE__STREAM__INIT;
    message.dataset = &description.message;
    message.slots = report.slots;
    message.slot_bytes = report.slot_bytes;
    message.n_columns = rows->field_count + 2;
    message.columns = columns;
    message.steps = report.steps;
    message.eligible = settings->rows;
    message.dropped = settings->drop_last ? rows->order.tail : 0;
    message.order_version = ORDER_VERSION;
    message.block_rows = settings->block_rows;
    message.window_rows = settings->window_rows;
    message.keys_hash = wire_bytes(&rows->keys_hash, rows->has_keys ? HASH_BYTES : 0);
    message.ignore_hash = wire_bytes(&rows->ignore_hash, rows->has_ignore ? HASH_BYTES : 0);
    session_attach(session, report.ring_fd);
    session_attach(session, session->client_bell);
    return session_reply(session, &WIRE_REPLY(STREAM, stream, &message), err);
}

static int make_bell(struct session *session, struct error *err) {
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair) != 0)
        return FAIL_ERRNO(err, "cannot make a socket pair");
    session->bell = pair[0];
    session->client_bell = pair[1];
    return CODE_OK;
}

static int open_rows(struct session *session, struct view *view, Wire__OpenStream *request,
                     struct error *err) {
    struct service *service = session->service;
    struct role role = {.dataset = view->dataset,
                        .version = view->version->number,
                        .data_rank = request->data_rank,
                        .data_size = request->data_size};
    struct rows *rows;
    TRY(make_bell(session, err));
    TRY(rows_open(view->dataset, view->version, request, &service->budget, service->threads, &rows,
                  err));
    TRY(stream_open(service->pump, &rows->source, &service->budget, session->bell, &role.stream,
                    err));
    role.dataset->streams++;
    TRY(session_set_role(session, &role, err));
    int code = reply_stream(session, view, rows, err);
    view->dataset = NULL;
    return code;
}

int handle_open_stream(struct session *session, Wire__OpenStream *request, struct error *err) {
    TRY(session_check_no_role(session, err));
    if (session->bell >= 0)
        return FAIL(err, CODE_PROTOCOL, "a connection may ask for one stream");
    if (request->kind_case != WIRE__OPEN_STREAM__KIND_ROWS)
        return FAIL(err, CODE_PROTOCOL,
                    "this latentd does not know the kind of stream; upgrade it");
    struct view view;
    int code = view_open(&view, session->service->store, request->dataset, err);
    if (code == CODE_OK)
        code = open_rows(session, &view, request, err);
    view_close(&view);
    return code;
}

int handle_seek(struct session *session, const Wire__Seek *request, struct error *err) {
    if (!session->role.stream)
        return FAIL(err, CODE_PROTOCOL, "this connection has no stream");
    uint64_t ticket;
    TRY(stream_seek(session->role.stream, request->epoch, request->step, &ticket, err));
    return session_reply(session, &WIRE_REPLY(FIRST_TICKET, first_ticket, ticket), err);
}
