#include "daemon/kernels/gather.h"

#include "proto/bounds.h"
#include "proto/dtype.h"

#include <string.h>

#define CACHE_LINE 64
#define PREFETCH_BYTES 1024

static inline void copy_small(const struct gather *gather, size_t size) {
    for (size_t i = 0; i < gather->count; i++)
        memcpy(gather->out + i * (size + gather->gap), gather->rows[i], size);
}

void gather_portable(const struct gather *gather) {
    size_t in_bytes = gather->elements * dtype_size(gather->cast.from);
    size_t out_bytes = gather->elements * dtype_size(gather->cast.to) + gather->gap;
    bool same = gather->cast.from == gather->cast.to;
    if (same && in_bytes == 8) {
        copy_small(gather, 8);
        return;
    }
    if (same && in_bytes == 4) {
        copy_small(gather, 4);
        return;
    }
    size_t fetched = min_u64(in_bytes, PREFETCH_BYTES);
    size_t ahead = PREFETCH_BYTES / max_u64(fetched, CACHE_LINE);
    for (size_t i = 0; i < gather->count; i++) {
        for (size_t at = 0; i + ahead < gather->count && at < fetched; at += CACHE_LINE)
            __builtin_prefetch(gather->rows[i + ahead] + at);
        convert(gather->cast, gather->out + i * out_bytes, gather->rows[i], gather->elements);
    }
}

static gather_kernel *fastest;

__attribute__((constructor)) static void choose_kernel(void) {
#ifdef __x86_64__
    __builtin_cpu_init();
#endif
    fastest = gather_avx512() ? gather_avx512() : gather_avx2() ? gather_avx2() : gather_neon();
}

void gather_rows(const struct gather *gather) {
    bool is_long = gather->elements * dtype_size(gather->cast.to) >= GATHER_SHORTEST_ROW;
    if (gather->count && !(fastest && is_long && fastest(gather)))
        gather_portable(gather);
}

void gather_finish(void) {
#ifdef __x86_64__
    __builtin_ia32_sfence(); /* Non-temporal stores are not ordered by a release. */
#endif
}
