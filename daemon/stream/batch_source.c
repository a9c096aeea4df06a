#include "daemon/stream/batch_source.h"

#include "proto/bounds.h"

#define SMALLEST_PART (256 * KIB)
#define PARTS_PER_THREAD 4

void batch_source_free(struct batch_source *source) {

    buffer_free(&source->portions);
    source->free(source);
}

void batch_source_wake(struct batch_source *source) {
    void *stream = source->stream;
    if (stream)
        source->wake_stream(stream);
}

static uint64_t reserve(uint64_t *used, uint64_t count, uint64_t size) {
    const uint64_t most = (uint64_t)1 << 56;
    uint64_t offset = *used, bytes;
    if (__builtin_mul_overflow(count, size, &bytes))
        bytes = most;
    *used = min_u64(offset + round_up(min_u64(bytes, most), 256), most);
    return offset;
}

uint64_t batch_source_reserve(struct batch_source *source, uint64_t count, uint64_t size) {
    return reserve(&source->slot_bytes, count, size);
}

uint64_t batch_source_reserve_field(struct batch_source *source, uint64_t count, uint64_t size) {
    if (!source->receives)
        return batch_source_reserve(source, count, size);
    reserve(&source->plan.absent_bytes, count, size);
    return 0;
}

int batch_source_add_column(struct batch_source *source, struct slot_column column,
                            struct error *err) {
    return buffer_append(&source->columns, &column, sizeof column) ? CODE_OK : FAIL_MEMORY(err);
}

void batch_source_divide(struct batch_source *source, uint64_t bytes, unsigned threads,
                         unsigned most) {
    uint64_t parts = min_u64(min_u64(bytes, source->slot_bytes) / SMALLEST_PART,
                             (uint64_t)threads * PARTS_PER_THREAD);
    source->parts = (unsigned)max_u64(min_u64(parts, most), 1);
}
