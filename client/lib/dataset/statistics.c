#include "client/lib/dataset/dataset.h"
#include "client/lib/dataset/request_builder.h"

#include <stdlib.h>
#include <string.h>

/* One block holds the struct, the shape and the values. */
static int copy_stats(const Wire__Statistics *message, latentd_stats **out, struct error *err) {
    size_t shape_bytes = message->n_row_dims * sizeof(uint64_t),
           size = message->n_mean * sizeof(double);
    latentd_tensor row = {"mean", LATENTD_F64, (uint32_t)message->n_row_dims, message->row_dims,
                          NULL};
    if (size == 0 || message->n_variance != message->n_mean || tensor_size(&row) != size)
        return FAIL(err, CODE_PROTOCOL, "the daemon's statistics have an impossible shape");
    latentd_stats *stats = malloc(sizeof *stats + shape_bytes + 2 * size);
    if (!stats)
        return FAIL_MEMORY(err);
    uint8_t *values = (uint8_t *)(stats + 1) + shape_bytes;
    row.shape = shape_bytes ? memcpy(stats + 1, message->row_dims, shape_bytes) : NULL;
    *stats = (latentd_stats){message->count, row, row, message->mean_norm};
    stats->mean.data = memcpy(values, message->mean, size);
    stats->variance.name = "variance";
    stats->variance.data = memcpy(values + size, message->variance, size);
    *out = stats;
    return CODE_OK;
}

latentd_status latentd_dataset_stats(latentd_dataset *dataset, const latentd_stats_options *given,
                                     latentd_stats **out, latentd_error *error) {
    struct error *err = internal(error);
    latentd_stats_options options;
    TRY(public_copy_struct(&options, sizeof options, given, err));
    struct request_builder builder = {.request = WIRE__OPEN_STREAM__INIT};
    Wire__OpenStream__Rows rows = WIRE__OPEN_STREAM__ROWS__INIT;
    Wire__DatasetRef reference = dataset_current(dataset);
    ProtobufCBinaryData field = wire_text(options.field);
    Wire__OpenStream *request = &builder.request;
    request->dataset = dataset->mixture ? NULL : &reference;
    request->mixture = dataset->mixture;
    request->n_fields = 1;
    request->fields = &field;
    request->shuffle = true;
    request->data_size = 1;
    request->kind_case = WIRE__OPEN_STREAM__KIND_ROWS;
    request->rows = &rows;
    rows.skip_first = options.skip_first;
    builder_take_ignores(&builder, options.ignore, options.ignore_count);
    Wire__Reply *reply = NULL;
    int code = builder.out_of_memory
                   ? FAIL_MEMORY(err)
                   : client_call(dataset->client, &WIRE_REQUEST(STATISTICS, statistics, request),
                                 WIRE__REPLY__BODY_STATISTICS, &reply, err);
    if (code == CODE_OK)
        code = copy_stats(reply->statistics, out, err);
    frame_free_message(reply);
    builder_destroy(&builder);
    return code;
}
