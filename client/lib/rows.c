/* Turns the options of a row stream into its request. */
#include "client/lib/dataset.h"
#include "client/lib/stream.h"
#include "proto/bounds.h"

#include <stdlib.h>

#define DEFAULT_WINDOW (4 * GIB)

/* The request's arrays, which borrow from the options. */
struct lists {
    ProtobufCBinaryData *fields;
    Wire__OpenStream__Ignore *ignores, **ignore_pointers;
    struct buffer keys;
};

static int take_lists(struct lists *lists, const latentd_rows_options *options, struct error *err) {
    lists->fields = calloc(options->field_count + 1, sizeof *lists->fields);
    lists->ignores = calloc(options->ignore_count + 1, sizeof *lists->ignores);
    lists->ignore_pointers = calloc(options->ignore_count + 1, sizeof(Wire__OpenStream__Ignore *));
    if (!lists->fields || !lists->ignores || !lists->ignore_pointers)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < options->field_count; i++)
        lists->fields[i] = wire_text(options->fields[i]);
    for (size_t i = 0; i < options->ignore_count; i++) {
        Wire__OpenStream__Ignore *ignore = lists->ignore_pointers[i] = &lists->ignores[i];
        wire__open_stream__ignore__init(ignore);
        ignore->field = wire_text(options->ignore[i].field);
        ignore->n_values = options->ignore[i].count;
        ignore->values = (int64_t *)options->ignore[i].values;
    }
    return options->keys ? public_encode_keys(&lists->keys, options->keys, err) : CODE_OK;
}

/* The stream keeps a copy that owns all its parts, made by packing the request and unpacking it. */
static int keep_request(latentd_stream *stream, latentd_dataset *dataset,
                        const latentd_rows_options *options, const struct lists *lists,
                        struct error *err) {
    Wire__OpenStream__Rows rows = WIRE__OPEN_STREAM__ROWS__INIT;
    rows.global_batch = stream->info.global_batch_size;
    rows.window_bytes = options->window ? min_u64(options->window, INT64_MAX) : DEFAULT_WINDOW;
    rows.n_ignore = options->ignore_count;
    rows.ignore = lists->ignore_pointers;

    Wire__OpenStream request = WIRE__OPEN_STREAM__INIT;
    request.dataset = &dataset->reference;
    request.n_fields = options->field_count;
    request.fields = lists->fields;
    request.key_kind = !options->keys ? KEY_NONE : public_key_kind(options->keys);
    request.keys = wire_bytes(lists->keys.data, lists->keys.size);
    request.dtype = options->dtype;
    request.seed = options->seed;
    request.shuffle = !options->in_order;
    request.drop_last = !options->keep_last;
    request.data_rank = options->data_rank;
    request.data_size = options->data_size;
    request.max_steps = options->max_steps;
    request.kind_case = WIRE__OPEN_STREAM__KIND_ROWS;
    request.rows = &rows;

    struct buffer frame = {0};
    int code = frame_pack(&request.base, &frame, err);
    if (code == CODE_OK)
        stream->request = wire__open_stream__unpack(NULL, frame.size - FRAME_HEADER_BYTES,
                                                    (uint8_t *)frame.data + FRAME_HEADER_BYTES);
    buffer_free(&frame);
    return code == CODE_OK && !stream->request ? FAIL_MEMORY(err) : code;
}

latentd_status latentd_rows_open(latentd_dataset *dataset, const latentd_rows_options *given,
                                 latentd_stream **out, latentd_error *error) {
    struct error *err = internal(error);
    latentd_rows_options options;
    TRY(public_copy_struct(&options, sizeof options, given, err));
    if (!options.batch_size == !options.global_batch_size)
        return FAIL(err, CODE_INVALID, "give exactly one of batch_size and global_batch_size");
    options.data_size = options.data_size ? options.data_size : 1;
    latentd_stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return FAIL_MEMORY(err);
    stream->client = client_retain(dataset->client);
    stream->sized_per_rank = options.batch_size != 0;
    if (__builtin_mul_overflow(options.batch_size, options.data_size,
                               &stream->info.global_batch_size))
        stream->info.global_batch_size = UINT64_MAX;
    stream->info.global_batch_size += options.global_batch_size;

    struct lists lists = {0};
    int code = take_lists(&lists, &options, err);
    if (code == CODE_OK)
        code = keep_request(stream, dataset, &options, &lists, err);
    free(lists.fields);
    free(lists.ignores);
    free(lists.ignore_pointers);
    buffer_free(&lists.keys);
    if (code == CODE_OK)
        code = client_persist(stream->client, stream_attach, stream, err);
    if (code == CODE_OK)
        *out = stream;
    else
        latentd_stream_close(stream);
    return code;
}
