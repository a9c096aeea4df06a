#include "daemon/stream/source.h"

#include "proto/bounds.h"

#define SMALLEST_PART (256 * KIB)
#define PARTS_PER_THREAD 4

uint64_t source_reserve(struct source *source, uint64_t count, uint64_t size) {
    const uint64_t most = (uint64_t)1 << 56;
    uint64_t offset = source->slot_bytes, bytes;
    if (__builtin_mul_overflow(count, size, &bytes))
        bytes = most;
    source->slot_bytes = min_u64(offset + round_up(min_u64(bytes, most), 256), most);
    return offset;
}

int source_add_column(struct source *source, struct slot_column column, struct error *err) {
    return buffer_append(&source->columns, &column, sizeof column) ? CODE_OK : FAIL_MEMORY(err);
}

void source_divide(struct source *source, uint64_t bytes, unsigned threads, unsigned most) {
    uint64_t parts = min_u64(bytes / SMALLEST_PART, (uint64_t)threads * PARTS_PER_THREAD);
    source->parts = (unsigned)max_u64(min_u64(parts, most), 1);
}
