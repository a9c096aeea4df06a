#include "daemon/log/commit_log.h"
#include "daemon/log/retention.h"
#include "daemon/reports/report.h"
#include "daemon/requests/handlers.h"
#include "daemon/session/stream_input.h"
#include "daemon/stream/follow/follow.h"
#include "daemon/stream/rows/rows.h"
#include "daemon/stream/samples/samples.h"
#include "daemon/tasks/shuffle_quality.h"
#include "proto/json.h"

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

static int reply_stream(struct session *session, struct description *description,
                        const struct batch_source *source, const char *details, struct error *err) {
    struct stream_report report = stream_report(session->role.stream);
    Wire__Stream message = source->plan;
    message.dataset = &description->message;
    message.slots = report.slots;
    message.slot_bytes = report.slot_bytes;
    message.steps = report.steps;
    message.report = wire_text(details);
    message.n_portions = BUFFER_COUNT(source->portions, uint64_t);
    message.portions = source->portions.data;
    message.window_need = cache_client_need(source->cache_client);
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

static int open_follower(struct session *session, struct dataset *dataset,
                         const Wire__OpenStream *request, struct batch_source **source,
                         json_t **details, struct error *err) {
    bool finished;
    TRY(commit_log_is_finished(dataset, &finished, err));
    TRY(follow_open(dataset, session->peer.uid, request, session->budget, session->service->threads,
                    source, err));
    *details = json_pack("{sb si sI sI sI}", "finished", finished, "writers", (int)dataset->writers,
                         "size_limit", report_count(dataset->retention.size_limit), "first_sample",
                         report_count((*source)->plan.log_start), "window_rows",
                         report_count((*source)->plan.window_rows));
    return CODE_OK;
}

/* `*details` is JSON to free(), or stays NULL. */
static int open_source(struct session *session, const struct stream_input *input,
                       Wire__OpenStream *request, struct batch_source **source, char **details,
                       struct error *err) {
    unsigned threads = session->service->threads;
    struct rows *rows;
    struct samples *samples;
    json_t *report;
    switch (request->kind_case) {
    case WIRE__OPEN_STREAM__KIND_ROWS:
        if (request->rows->following) {
            TRY(open_follower(session, input->ref.dataset, request, source, &report, err));
            *details = report ? json_to_text(report, JSON_COMPACT) : NULL;
            json_decref(report);
            break;
        }
        TRY(rows_open(input->snapshot, request, session->budget, threads, &rows, err));
        *source = &rows->source;
        if (request->shuffle && request->data_rank == 0)
            shuffle_quality_advise(rows, request->rows->window_bytes);
        return CODE_OK;
    case WIRE__OPEN_STREAM__KIND_SAMPLES:
    case WIRE__OPEN_STREAM__KIND_PACKS:
        TRY(samples_open(input->snapshot, request, session->budget, threads, &samples, err));
        *source = &samples->source;
        *details = report_plan(samples);
        break;
    default:
        return FAIL(err, CODE_PROTOCOL,
                    "this latentd does not know the kind of stream; upgrade it");
    }
    if (*details)
        return CODE_OK;
    batch_source_free(*source);
    return FAIL_MEMORY(err);
}

/* Without the launcher's word, all of the job's ranks may be on this node. */
static uint32_t node_ranks(const Wire__OpenStream *request) {
    uint64_t context = request->shaping ? max_u64(request->shaping->context_size, 1) : 1;
    uint64_t ranks = request->node_ranks ? request->node_ranks : request->data_size * context;
    return (uint32_t)min_u64(ranks, 64);
}

static int start_stream(struct session *session, struct stream_input *input,
                        Wire__OpenStream *request, char **details, struct error *err) {
    struct description description;
    stream_input_describe(input, &description);
    struct composite **composite = input->mixture ? &input->mixture : &input->ref.join;
    struct role role = {.dataset = input->ref.dataset,
                        .composite = *composite,
                        .version = input->ref.version->number,
                        .data_rank = request->data_rank,
                        .data_size = request->data_size,
                        .replica_role = request->replica_role};
    bool follows = request->kind_case == WIRE__OPEN_STREAM__KIND_ROWS && request->rows->following;
    struct batch_source *source;
    if (!follows)
        TRY(retention_check_still(role.dataset, "other loaders", err));
    TRY(make_bell(session, err));
    TRY(open_source(session, input, request, &source, details, err));
    source->node_ranks = node_ranks(request);
    source->trainer_cpu = (int)min_u64(request->cpu, INT32_MAX) - 1;

    TRY(stream_open(session->service->scheduler, source, session->budget, session->bell,
                    &role.stream, err));
    if (follows)
        follow_confirm(source);
    role.dataset->streams++;
    composite_count_streams(role.composite, 1);
    *composite = NULL;
    TRY(session_set_role(session, &role, err));
    int code = reply_stream(session, &description, source, *details, err);
    dataset_ref_hand_over(&input->ref);
    return code;
}

int handle_open_stream(struct session *session, Wire__OpenStream *request, struct error *err) {
    TRY(session_check_no_role(session, err));
    if (session->bell >= 0)
        return FAIL(err, CODE_PROTOCOL, "a connection may ask for one stream");
    struct stream_input input;
    char *details = NULL;
    int code = stream_input_open(&input, session, request, err);
    if (code == CODE_OK)
        code = start_stream(session, &input, request, &details, err);
    stream_input_close(&input);
    free(details);
    return code;
}

int handle_release(struct session *session, struct error *err) {
    if (!session->role.stream)
        return FAIL(err, CODE_PROTOCOL, "this connection has no stream");
    return follow_release(stream_source(session->role.stream), err);
}

int handle_seek(struct session *session, const Wire__Seek *request, struct error *err) {
    if (!session->role.stream)
        return FAIL(err, CODE_PROTOCOL, "this connection has no stream");
    uint64_t ticket;
    TRY(stream_seek(session->role.stream, request->epoch, request->step, &ticket, err));
    return session_reply(session, &WIRE_REPLY(FIRST_TICKET, first_ticket, ticket), err);
}
