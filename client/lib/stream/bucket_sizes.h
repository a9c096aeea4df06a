/* A batch size for each bucket, which the caller's function gives from the bucket's shapes. */
#pragma once

#include "client/lib/core/client.h"
#include "proto/json.h"

struct bucket_sizer {
    latentd_bucket_sizer *call;
    void *context;
    bool per_rank;
};

/* Asks the daemon for the buckets of a request, and appends each one's global batch. */
int bucket_sizes_ask(struct bucket_sizer sizer, struct connection *conn, Wire__OpenStream *request,
                     struct buffer *sizes, struct error *err);

/* For saved states: as one string. NULL when out of memory. */
json_t *bucket_sizes_json(const Wire__Stream *plan);
