/* What the vector kernels of a gather share. Each step writes one whole cache line with
 * non-temporal stores, so the batch is neither read from memory first nor left in this core's
 * cache. Several rows are copied in turns, a line at a time, because memory serves several streams
 * faster than one.
 *
 * The including file first defines KERNEL, INLINE and stream_line(), which makes the line at `out`
 * and returns false only if the cast cannot have made an infinity. */
#pragma once

#include "daemon/kernels/gather.h"
#include "proto/bounds.h"

#define LINE 64
#define PREFETCH_BYTES 1024
#define MOST_WAYS 8
#define WIDE_ROW 4096  /* Beyond it, half as many ways do best... */
#define LONG_ROW 65536 /* ...and from here on, the two halves of one row. */

/* Rows that are copied in turns. */
struct ways {
    size_t count, stride;
    uint8_t *out;
    const uint8_t *in[MOST_WAYS], *ahead[MOST_WAYS];
};

/* Copies the lines [first, end), and prefetches as many from `ahead` on. */
INLINE void stream_lines(struct cast cast, struct ways *ways, size_t first, size_t end) {
    const size_t step = LINE / gather_width(cast.to) * gather_width(cast.from);
    const size_t count = ways->count, stride = ways->stride;
    uint8_t *const out = ways->out;
    for (size_t line = first; line < end; line++) {
        for (size_t i = 0; i < count; i++) {
            const uint8_t *in = ways->in[i] + line * step;
            const uint8_t *ahead = ways->ahead[i] + (line - first) * step;
            gather_prefetch(ahead);
            if (step > LINE)
                gather_prefetch(ahead + LINE);
            /* The portable code tells an overflow from an infinity that was stored. */
            if (__builtin_expect(stream_line(cast, out + i * stride + line * LINE, in), 0))
                convert(cast, (uint16_t[LINE / 2]){0}, in, LINE / 2);
        }
    }
}

/* Rows look ahead within themselves until near their end, and then into those of `next`. */
INLINE void stream_ways(struct cast cast, struct ways *ways, size_t lines,
                        const uint8_t *const *next) {
    const size_t step = LINE / gather_width(cast.to) * gather_width(cast.from);
    const size_t early = lines - min_u64(lines, PREFETCH_BYTES / step);
    for (size_t part = !early; part < 2; part++) {
        for (size_t i = 0; i < ways->count; i++)
            ways->ahead[i] = part ? next[i] : ways->in[i] + PREFETCH_BYTES;
        stream_lines(cast, ways, part ? early : 0, part ? lines : early);
    }
}

INLINE void stream_rows(struct cast cast, const struct gather *gather, size_t elements) {
    const size_t in_width = gather_width(cast.from), out_width = gather_width(cast.to);
    const size_t per_line = LINE / out_width, in_bytes = elements * in_width;
    const size_t stride = elements * out_width + gather->gap;
    const bool halves = in_bytes >= LONG_ROW;
    /* Rows can only take turns if they start at the same place in a line. */
    const size_t most = halves || stride % LINE ? 1
                        : in_bytes > WIDE_ROW   ? MOST_WAYS / 2
                                                : MOST_WAYS;
    const size_t rows_ahead = max_u64(most, PREFETCH_BYTES / in_bytes);

    for (size_t first = 0; first < gather->count; first += most) {
        uint8_t *out = gather->out + first * stride;
        const size_t count = min_u64(gather->count - first, most);
        const size_t head = (-(uintptr_t)out % LINE) / out_width;
        const size_t lines = (elements - head) / per_line >> halves;
        const size_t end = head + (lines << halves) * per_line;
        const uint8_t *next[MOST_WAYS];
        struct ways ways;
        ways.count = count << halves;
        ways.stride = halves ? lines * LINE : stride;
        ways.out = out + head * out_width;
        for (size_t i = 0, row = first; i < count; i++, row++) {
            const uint8_t *in = gather->rows[row];
            ways.in[i] = in + head * in_width;
            next[i] = gather->rows[row + rows_ahead < gather->count ? row + rows_ahead : row];
            if (head)
                convert(cast, out + i * stride, in, head);
        }
        if (halves)
            next[1] = ways.in[1] = ways.in[0] + lines * per_line * in_width;
        stream_ways(cast, &ways, lines, next);
        for (size_t i = 0; end < elements && i < count; i++)
            convert(cast, out + i * stride + end * out_width,
                    gather->rows[first + i] + end * in_width, elements - end);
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
