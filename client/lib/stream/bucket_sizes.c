#include "client/lib/stream/bucket_sizes.h"

#include "client/lib/dataset/dataset.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static int call_for_each(struct bucket_sizer sizer, uint32_t ranks, const Wire__Buckets *buckets,
                         latentd_tensor *fields, struct buffer *sizes, struct error *err) {
    size_t axes = 0;
    for (size_t i = 0; i < buckets->n_fields; axes += fields[i++].rank)
        TRY(tensor_from_wire(&fields[i], buckets->fields[i], err));
    if (buckets->count > MAX_SIZED_BUCKETS || buckets->n_dims != axes * buckets->count)
        return FAIL(err, CODE_PROTOCOL, "the daemon's buckets do not fit their fields");
    for (size_t bucket = 0, dim = 0; bucket < buckets->count; bucket++) {
        for (size_t i = 0; i < buckets->n_fields; dim += fields[i++].rank)
            fields[i].shape = fields[i].rank ? buckets->dims + dim : NULL;
        uint64_t size = sizer.call(sizer.context, fields, buckets->n_fields);
        if (size == 0)
            return FAIL(err, CODE_INVALID, "the function gave no batch size for a bucket");
        if (sizer.per_rank && __builtin_mul_overflow(size, ranks, &size))
            size = UINT64_MAX;
        if (!buffer_append(sizes, &size, sizeof size))
            return FAIL_MEMORY(err);
    }
    return CODE_OK;
}

int bucket_sizes_ask(struct bucket_sizer sizer, struct connection *conn, Wire__OpenStream *request,
                     struct buffer *sizes, struct error *err) {
    Wire__Reply *reply;
    TRY(connection_call(conn, &WIRE_REQUEST(LIST_BUCKETS, list_buckets, request),
                        WIRE__REPLY__BODY_BUCKETS, &reply, err));
    latentd_tensor *fields = calloc(reply->buckets->n_fields + 1, sizeof *fields);
    int code = fields ? call_for_each(sizer, request->data_size, reply->buckets, fields, sizes, err)
                      : FAIL_MEMORY(err);
    for (size_t i = 0; fields && i < reply->buckets->n_fields; i++)
        free((void *)fields[i].name);
    free(fields);
    frame_free_message(reply);
    return code;
}

json_t *bucket_sizes_json(const Wire__Stream *plan) {
    const size_t most = sizeof ",18446744073709551615";
    char *text = calloc(plan->n_bucket_batches + 1, most), *end = text;
    for (size_t i = 0; text && i < plan->n_bucket_batches; i++)
        end += snprintf(end, most, "%s%" PRIu64, i ? "," : "", plan->bucket_batches[i]);
    json_t *json = text ? json_string(text) : NULL;
    free(text);
    return json;
}
