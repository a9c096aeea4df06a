/* Requests that look at what a stream would serve, without opening one. */
#include "daemon/tasks/statistics.h"
#include "daemon/reports/report.h"
#include "daemon/requests/handlers.h"
#include "daemon/session/stream_input.h"
#include "daemon/stream/request.h"
#include "daemon/stream/samples/samples.h"
#include "daemon/tasks/shuffle_quality.h"

int handle_describe_mixture(struct session *session, const Wire__Mixture *request,
                            struct error *err) {
    struct stream_input input;
    int code = stream_input_open_mixture(&input, session, request, err);
    if (code == CODE_OK) {
        struct description description;
        stream_input_describe(&input, &description);
        code = session_reply(session, &WIRE_REPLY(DATASET, dataset, &description.message), err);
    }
    stream_input_close(&input);
    return code;
}

static int reply_buckets(struct session *session, const struct samples *samples, uint32_t count,
                         struct error *err) {
    if (count > MAX_SIZED_BUCKETS)
        return FAIL(err, CODE_INVALID,
                    "there are %u buckets, and at most %d can each have a batch size; `pad` the "
                    "fields whose lengths differ",
                    count, MAX_SIZED_BUCKETS);
    const struct pick *picks = samples->picks.list;
    Wire__Field fields[MAX_FIELDS], *pointers[MAX_FIELDS];
    Wire__Buckets message = WIRE__BUCKETS__INIT;
    struct buffer dims = {0};
    bool kept = true;
    for (uint32_t bucket = 0; bucket < count; bucket++) {
        message.n_fields = 0;
        for (size_t i = 0; i < samples->picks.count;
             i += pick_width(&picks[i]), message.n_fields++) {
            struct shape shape = samples_bucket_shape(samples, bucket, i);
            pointers[message.n_fields] = &fields[message.n_fields];
            fields[message.n_fields] = wire_field(picks[i].name, picks[i].cast.from, shape.rank);
            kept &=
                !shape.rank || buffer_append(&dims, shape.dims, shape.rank * sizeof *shape.dims);
        }
    }
    message.count = count;
    message.fields = pointers;
    message.n_dims = BUFFER_COUNT(dims, uint64_t);
    message.dims = dims.data;
    int code = kept ? session_reply(session, &WIRE_REPLY(BUCKETS, buckets, &message), err)
                    : FAIL_MEMORY(err);
    buffer_free(&dims);
    return code;
}

int handle_list_buckets(struct session *session, Wire__OpenStream *request, struct error *err) {
    if (request->kind_case != WIRE__OPEN_STREAM__KIND_SAMPLES)
        return FAIL(err, CODE_PROTOCOL, "only samples have buckets");
    struct stream_input input;
    struct samples *samples = NULL;
    uint32_t count;
    int code = stream_input_open(&input, session, request, err);
    if (code == CODE_OK)
        code =
            samples_open_buckets(input.snapshot, request, session->budget, &samples, &count, err);
    if (code == CODE_OK) {
        code = reply_buckets(session, samples, count, err);
        batch_source_free(&samples->source);
    }
    stream_input_close(&input);
    return code;
}

static int preview(struct session *session, struct snapshot *snapshot, Wire__OpenStream *request,
                   struct error *err) {
    struct rows *rows;
    struct shuffle_quality mixing;
    TRY(rows_open(snapshot, request, session->budget, 1, &rows, err));
    int code = shuffle_quality_measure(rows, &mixing, err);
    json_t *served = code == CODE_OK ? report_served_rows(rows) : NULL;
    batch_source_free(&rows->source);
    TRY(code);
    return report_reply(session,
                        json_pack("{sf sf sf so*}", "documents", mixing.ours,
                                  "documents_if_uniform", mixing.uniform, "mixing",
                                  mixing.ours / mixing.uniform, "served_by_dataset", served),
                        err);
}

static int reply_moments(struct session *session, const struct rows *rows,
                         const struct table *table, struct error *err) {
    const struct moments *moments = table->data;
    uint32_t rank = rows->snapshot->schema->fields[rows->fields[0].field].rank;
    uint64_t elements = rows->fields[0].elements;
    if (table->size != sizeof *moments + 2 * elements * sizeof(double))
        return FAIL(err, CODE_DAMAGED, "the stored statistics do not fit the field");
    Wire__Statistics message = WIRE__STATISTICS__INIT;
    message.count = moments->count;
    message.n_row_dims = rank ? rank - 1 : 0;
    message.row_dims = (uint64_t *)rows->fields[0].row_dims;
    message.n_mean = elements;
    message.mean = (double *)moments->values;
    message.n_variance = elements;
    message.variance = message.mean + elements;
    message.mean_norm = moments->mean_norm;
    return session_reply(session, &WIRE_REPLY(STATISTICS, statistics, &message), err);
}

static int gather_statistics(struct session *session, struct snapshot *snapshot,
                             Wire__OpenStream *request, struct error *err) {
    struct rows *rows;
    struct table table;
    TRY(request_check(request, snapshot, 1, err));
    request->shuffle = snapshot->origin.blocks->read_bytes > 0; /* So it is read as it is stored. */
    TRY(rows_select(snapshot, request, &rows, err));
    int code = moments_open(&table, rows, session->service->threads, session->budget, err);
    if (code == CODE_OK)
        code = reply_moments(session, rows, &table, err);
    table_close(&table);
    batch_source_free(&rows->source);
    return code;
}

static int answer_from_rows(struct session *session, Wire__OpenStream *request,
                            int (*survey)(struct session *, struct snapshot *, Wire__OpenStream *,
                                          struct error *),
                            struct error *err) {
    if (request->kind_case != WIRE__OPEN_STREAM__KIND_ROWS || request->rows->following)
        return FAIL(err, CODE_PROTOCOL, "only rows have a preview and statistics");

    struct stream_input input;
    int code = stream_input_open(&input, session, request, err);
    if (code == CODE_OK)
        code = survey(session, input.snapshot, request, err);
    stream_input_close(&input);
    return code;
}

int handle_preview(struct session *session, Wire__OpenStream *request, struct error *err) {
    return answer_from_rows(session, request, preview, err);
}

int handle_statistics(struct session *session, Wire__OpenStream *request, struct error *err) {
    return answer_from_rows(session, request, gather_statistics, err);
}
