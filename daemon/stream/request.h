/* The checks that every kind of stream makes of its request. */
#pragma once

#include "daemon/snapshot/snapshot.h"
#include "proto/convert.h"
#include "proto/ring.h"
#include "proto/wire.pb-c.h"

int request_check_settings(const Wire__OpenStream *request, uint64_t window_bytes,
                           struct error *err);
/* The same, and that the version has samples. */
int request_check(const Wire__OpenStream *request, const struct snapshot *snapshot,
                  uint64_t window_bytes, struct error *err);

/* `what` completes "... of 8 cannot be divided among 3 data ranks". */
int request_check_batch(const Wire__OpenStream *request, const char *what, uint64_t batch,
                        uint64_t most, struct error *err);

#define MIN_BLOCK_BYTES (4 * KIB)
#define MAX_BLOCK_BYTES (4 * MIB)

uint64_t request_block_bytes(const Wire__OpenStream *request);
int request_check_block(const Wire__OpenStream *request, const struct block_source *blocks,
                        struct error *err);
int request_check_dtype(uint32_t dtype, struct error *err);
/* To `dtype`, unless that is 0 or the field is to stay as it is. */
struct cast request_cast(const Wire__OpenStream *request, const struct field *field,
                         uint32_t dtype);
