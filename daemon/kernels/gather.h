/* The one copy on the host: scattered rows into a contiguous batch, cast on the way. */
#pragma once

#include "proto/convert.h"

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

void gather_portable(const struct gather *gather);
/* Returns false, having done nothing, if the processor or the request does not suit it. */
bool gather_avx2(const struct gather *gather);
/* With F16C. It is defined only on x86-64. */
bool processor_has_avx2(void);
