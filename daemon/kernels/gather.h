/* The one copy on the host: scattered rows into a contiguous batch, cast on the way. */
#pragma once

#include "proto/convert.h"
#include "proto/dtype.h"

struct gather {
    struct cast cast;
    uint8_t *out;
    const uint8_t *const *rows;
    size_t count;
    size_t elements; /* In each row. */
    size_t gap;      /* Bytes of `out` that are left alone after each row. */
};

/* Uses the fastest kernel that this processor has. All kernels give the same bits. */
void gather_rows(const struct gather *gather);
/* Call before another thread is told that the rows are there. */
void gather_finish(void);

/* ---- Kernels --------------------------------------------------------------------------------- */

#define GATHER_SHORTEST_ROW 256 /* In bytes of output, for any but the portable kernel. */

void gather_portable(const struct gather *gather);

/* Returns false, having done nothing, for a cast that it does not have. */
typedef bool gather_kernel(const struct gather *gather);

/* NULL if this processor cannot run it. */
gather_kernel *gather_avx2(void);
gather_kernel *gather_avx512(void);
gather_kernel *gather_neon(void);

/* Of the dtypes that those have, where DTYPE_U8 stands for a plain copy. */
static inline size_t gather_width(uint32_t dtype) {
    return dtype == DTYPE_U8 ? 1 : dtype == DTYPE_F32 ? 4 : 2;
}

/* Into the second-level cache, which can wait for more lines at once than the first. */
static inline void gather_prefetch(const void *address) {
    __builtin_prefetch(address, 0, 1);
}

static inline bool gather_may_overflow(struct cast cast) {
    return gather_width(cast.to) == 2 && cast.from != cast.to && cast.from != DTYPE_F16;
}

static inline int16_t gather_largest_finite(uint32_t dtype) {
    return dtype == DTYPE_F16 ? 0x7bff : 0x7f7f;
}

#ifdef __x86_64__
/* With F16C. */
bool processor_has_avx2(void);

static inline bool processor_has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
}
#endif
