/* What the vector kernels of a gather share. Each step writes one whole cache line with
 * non-temporal stores, so the batch is neither read from memory first nor left in this core's
 * cache, and prefetches the line that a fixed number of steps later will read, which is usually in
 * the next row.
 *
 * The including file first defines KERNEL, INLINE and stream_line(), which makes the line at `out`
 * and returns false only if the cast cannot have made an infinity. */
#pragma once

#include "daemon/kernels/gather.h"

#define LINE 64
#define PREFETCH_BYTES 2048
#define LONG_ROW 65536 /* The processor's own prefetching does better than ours. */

INLINE void stream_lines(struct cast cast, uint8_t *out, const uint8_t *in, const uint8_t *ahead,
                         size_t lines, bool prefetch) {
    const size_t step = LINE / gather_width(cast.to) * gather_width(cast.from);
    for (; lines; lines--, out += LINE, in += step, ahead += step) {
        if (prefetch)
            __builtin_prefetch(ahead);
        if (prefetch && step > LINE)
            __builtin_prefetch(ahead + LINE);
        /* The portable code tells an overflow from an infinity that was stored. */
        if (__builtin_expect(stream_line(cast, out, in), 0))
            convert(cast, (uint16_t[LINE / 2]){0}, in, LINE / 2);
    }
}

INLINE void stream_rows(struct cast cast, const struct gather *gather, size_t elements) {
    const size_t in_width = gather_width(cast.from), out_width = gather_width(cast.to);
    const size_t per_line = LINE / out_width, in_bytes = elements * in_width;
    /* Short rows look whole rows ahead. Long ones look within themselves until near their end. */
    const size_t rows_ahead = (PREFETCH_BYTES + in_bytes - 1) / in_bytes;
    const size_t lines_ahead = PREFETCH_BYTES / (per_line * in_width);

    for (size_t i = 0; i < gather->count; i++) {
        uint8_t *out = gather->out + i * (elements * out_width + gather->gap);
        const uint8_t *in = gather->rows[i];
        const uint8_t *next = gather->rows[i + rows_ahead < gather->count ? i + rows_ahead : i];
        size_t head = (-(uintptr_t)out % LINE) / out_width;
        size_t lines = (elements - head) / per_line, tail = (elements - head) % per_line;
        size_t early = rows_ahead == 1 && lines > lines_ahead ? lines - lines_ahead : 0;
        size_t middle = head + early * per_line, end = head + lines * per_line;
        if (head)
            convert(cast, out, in, head);
        if (in_bytes >= LONG_ROW)
            stream_lines(cast, out + head * out_width, in + head * in_width, in, early, false);
        else
            stream_lines(cast, out + head * out_width, in + head * in_width,
                         early ? in + head * in_width + PREFETCH_BYTES : in, early, true);
        stream_lines(cast, out + middle * out_width, in + middle * in_width, next, lines - early,
                     true);
        if (tail)
            convert(cast, out + end * out_width, in + end * in_width, tail);
    }
}

#define CASE(source, target)                                                      \
    if (gather->cast.from == (source) && gather->cast.to == (target)) {           \
        stream_rows((struct cast){(source), (target)}, gather, gather->elements); \
        return true;                                                              \
    }

static KERNEL bool dispatch(const struct gather *gather) {
    if (gather->cast.from == gather->cast.to) {
        stream_rows((struct cast){DTYPE_U8, DTYPE_U8}, gather,
                    gather->elements * dtype_size(gather->cast.from));
        return true;
    }
    CASE(DTYPE_BF16, DTYPE_F32)
    CASE(DTYPE_BF16, DTYPE_F16)
    CASE(DTYPE_F16, DTYPE_F32)
    CASE(DTYPE_F16, DTYPE_BF16)
    CASE(DTYPE_F32, DTYPE_F16)
    CASE(DTYPE_F32, DTYPE_BF16)
    return false;
}
