/* A batch size for each bucket, which the caller's function gives from the bucket's shapes. */
#pragma once

#include "client/lib/stream/stream.h"

/* Asks the daemon for the buckets of a request, and appends each one's global batch. */
int bucket_sizes_ask(const latentd_stream *stream, struct connection *conn,
                     Wire__OpenStream *request, struct buffer *sizes, struct error *err);

/* For saved states: as one string. NULL when out of memory. */
json_t *bucket_sizes_json(const Wire__Stream *plan);
