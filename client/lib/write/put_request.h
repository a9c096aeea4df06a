/* A caller's samples, made ready for one Put: fields sorted, masks applied, keys encoded. It
 * borrows the caller's memory, and copies no payload until it is told where to. */
#pragma once

#include "client/lib/core/public.h"
#include "proto/frame.h"
#include "proto/hash.h"

/* Destroy a parcel even if making it fails. It must not move. */
struct parcel {
    Wire__Put put;
    Wire__Payload payload;
    uint64_t bytes; /* Of all its payload. */

    const latentd_column **columns;
    Wire__Field *fields;
    Wire__Put__Entry *entries;
    struct hash *hashes;
    uint64_t *dims;
    struct buffer keys, kept, spans;
    size_t span;        /* Copying has reached this span... */
    uint64_t span_done; /* ...and this far into it. */
};

int parcel_of_samples(struct parcel *parcel, const latentd_samples *samples, struct error *err);
int parcel_of_removals(struct parcel *parcel, const latentd_keys *keys, struct error *err);
void parcel_destroy(struct parcel *parcel);

/* Gives automatic keys their numbers from `next_key` on, and checks and hashes every sample. */
int parcel_seal(struct parcel *parcel, int64_t next_key, bool allow_nonfinite, struct error *err);

void parcel_rewind(struct parcel *parcel);
/* Copies the next `size` bytes of payload. */
void parcel_copy(struct parcel *parcel, uint8_t *out, uint64_t size);
