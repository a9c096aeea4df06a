#include "daemon/stream/request.h"

#include "daemon/plan/order.h"
#include "proto/dtype.h"

#include <inttypes.h>

int request_check_dtype(uint32_t dtype, struct error *err) {
    if (dtype != DTYPE_NONE && !convert_can_make(dtype))
        return FAIL(err, CODE_INVALID,
                    "floating-point fields can be cast to float16, bfloat16, float32 or float64, "
                    "not to %s",
                    dtype_name(dtype));
    return CODE_OK;
}

int request_check_settings(const Wire__OpenStream *request, uint64_t window_bytes,
                           struct error *err) {
    if (request->data_rank >= request->data_size)
        return FAIL(err, CODE_INVALID, "data rank %u is not among %u ranks", request->data_rank,
                    request->data_size);
    if (request->replica_role > REPLICA_RECEIVES)
        return FAIL(err, CODE_INVALID, "there is no replica role %u", request->replica_role);
    if (window_bytes == 0)
        return FAIL(err, CODE_INVALID, "the window must be at least 1 byte");
    if (request->block && (request->block < MIN_BLOCK_BYTES || request->block > MAX_BLOCK_BYTES))
        return FAIL(err, CODE_INVALID,
                    "a block must be %" PRIu64 " to %" PRIu64
                    " bytes (4 KiB to 4 MiB), not %" PRIu64,
                    MIN_BLOCK_BYTES, MAX_BLOCK_BYTES, request->block);
    if (request->max_steps && !request->drop_last)
        return FAIL(err, CODE_INVALID, "a limit on steps leaves data out, so it needs drop_last");
    return request_check_dtype(request->dtype, err);
}

int request_check_block(const Wire__OpenStream *request, const struct block_source *blocks,
                        struct error *err) {
    if (request->block && blocks->read_bytes)
        return FAIL(err, CODE_INVALID,
                    "a location is read in the blocks that it was written in, so it takes no "
                    "`block`; leave that out, and use a larger `window` to mix better");
    return CODE_OK;
}

uint64_t request_block_bytes(const Wire__OpenStream *request) {
    return request->block ? request->block : ORDER_BLOCK_BYTES;
}

int request_check(const Wire__OpenStream *request, const struct snapshot *snapshot,
                  uint64_t window_bytes, struct error *err) {
    const Record__Version *version = snapshot->version;
    TRY(request_check_settings(request, window_bytes, err));
    TRY(request_check_block(request, snapshot->origin.blocks, err));
    if (version->samples == 0)
        return FAIL(err, CODE_INVALID, "%sversion %" PRIu64 " of dataset %s has no samples",
                    version->picked.len ? "this view of " : "", version->number,
                    quote(snapshot->origin.name).text);
    return CODE_OK;
}

int request_check_batch(const Wire__OpenStream *request, const char *what, uint64_t batch,
                        uint64_t most, struct error *err) {
    uint64_t size = request->data_size;
    if (batch == 0 || batch > most)
        return FAIL(err, CODE_INVALID, "%s must be 1 to %" PRIu64 ", not %" PRIu64, what, most,
                    batch);
    if (batch < size)
        return FAIL(err, CODE_INVALID,
                    "%s of %" PRIu64 " cannot be divided among %" PRIu64
                    " data ranks; the nearest size that works is %" PRIu64,
                    what, batch, size, size);
    if (batch % size)
        return FAIL(err, CODE_INVALID,
                    "%s of %" PRIu64 " cannot be divided among %" PRIu64
                    " data ranks; the nearest sizes that work are %" PRIu64 " and %" PRIu64,
                    what, batch, size, batch / size * size, round_up(batch, size));
    return CODE_OK;
}

struct cast request_cast(const Wire__OpenStream *request, const struct field *field,
                         uint32_t dtype) {
    bool casts = dtype && dtype_is_float(field->dtype) &&
                 !(request->keep_narrow && dtype_size(dtype) > dtype_size(field->dtype));
    return (struct cast){field->dtype, casts ? dtype : field->dtype};
}
