/* A caller's samples, made ready for one Put: fields sorted, masks applied, keys encoded. It
 * borrows the caller's memory, and copies no payload until it is told where to. */
#pragma once

#include "client/lib/dataset/encoded.h"
#include "proto/frame.h"
#include "proto/hash.h"

/* Destroy a request even if making it fails. It must not move. */
struct put_request {
    Wire__Put put;
    Wire__Payload payload;
    uint64_t bytes; /* Of all its payload. */

    const latentd_column **columns;
    Wire__Field *fields;
    Wire__Put__Entry *entries;
    struct hash *hashes;
    uint64_t *dims;
    struct marking marking;
    struct buffer keys, kept, spans;
    size_t span;        /* Copying has reached this span... */
    uint64_t span_done; /* ...and this far into it. */
};

/* The checks that making a request starts with, and those of one tensor, whose bytes it gives. */
int put_check_samples(const latentd_samples *samples, struct error *err);
int put_check_tensor(const latentd_samples *samples, const latentd_column *column, size_t index,
                     uint64_t *bytes, struct error *err);

int put_request_of_samples(struct put_request *request, const latentd_samples *samples,
                           struct error *err);
int put_request_of_removals(struct put_request *request, const latentd_keys *keys,
                            struct error *err);
void put_request_destroy(struct put_request *request);

/* Gives automatic keys their numbers from `next_key` on, and checks and hashes every sample. */
int put_request_seal(struct put_request *request, int64_t next_key, bool allow_nonfinite,
                     struct error *err);

void put_request_rewind(struct put_request *request);
/* Copies the next `size` bytes of payload. */
void put_request_copy(struct put_request *request, uint8_t *out, uint64_t size);
