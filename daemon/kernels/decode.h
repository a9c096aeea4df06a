/* The one copy for encoded fields: their rows are decoded on the way into a batch. A value is first
 * rounded to the field's own dtype, so a cast gives what it would for the decoded field. */
#pragma once

#include "proto/encoding.h"

struct decoding {
    uint32_t dtype; /* Of `out`. */
    uint8_t *out;
    const uint8_t *const *rows;
    const struct encoding *const *encodings; /* One for each row. They differ only in numbers. */
    size_t count;
    size_t gap; /* As a gather's. */
};

/* Call gather_finish() before another thread is told that the rows are there. */
void decode_rows(const struct decoding *decoding);

/* Values of one sample's field, from any to any, whose bytes may lie in several pieces. */
struct value_range {
    const struct encoding *encoding;
    uint64_t first, count;
    uint32_t dtype;
    uint8_t *out;
    bool is_batch; /* So `out` should bypass the cache, as above. */
    /* Gives the first one or more of `size` bytes from `offset` on, until it is called again. */
    int (*find)(const void *context, uint64_t offset, uint64_t size, struct key *bytes,
                struct error *err);
    const void *context;
};

int decode_range(const struct value_range *range, struct error *err);

/* ---- Kernels, which all give the bits of encoding_decode() ----------------------------------- */

struct group_run {
    const struct encoding *encoding;
    const uint8_t *in, *ahead; /* As many bytes are prefetched from `ahead` as are read. */
    size_t first, groups;      /* The first channel, and the number of full groups. */
    uint8_t *out;
    bool streams; /* `out` starts a cache line, and is written with non-temporal stores. */
};

typedef void decode_kernel(const struct group_run *run);

/* NULL if this processor cannot run it. */
decode_kernel *decode_avx2(void);
decode_kernel *decode_avx512(void);
decode_kernel *decode_neon(void);

/* Calls `body(bits, dtype, streams, run)` with constants, so that each case is compiled apart. */
#define DECODE_SPECIALISED(body, run)             \
    do {                                          \
        if ((run)->encoding->head.bits == 8)      \
            DECODE_BY_DTYPE(body, 8, run);        \
        else if ((run)->encoding->head.bits == 6) \
            DECODE_BY_DTYPE(body, 6, run);        \
        else                                      \
            DECODE_BY_DTYPE(body, 4, run);        \
    } while (0)
#define DECODE_BY_DTYPE(body, bits, run)                                                       \
    ((run)->encoding->head.dtype == DTYPE_BF16  ? DECODE_BY_STORE(body, bits, DTYPE_BF16, run) \
     : (run)->encoding->head.dtype == DTYPE_F16 ? DECODE_BY_STORE(body, bits, DTYPE_F16, run)  \
                                                : DECODE_BY_STORE(body, bits, DTYPE_F32, run))
#define DECODE_BY_STORE(body, bits, dtype, run) \
    ((run)->streams ? body(bits, dtype, true, run) : body(bits, dtype, false, run))
