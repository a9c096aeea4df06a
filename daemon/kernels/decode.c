#include "daemon/kernels/decode.h"

#include "daemon/kernels/gather.h"
#include "proto/dtype.h"

#include <pthread.h>
#include <string.h>

#define CACHE_LINE 64
#define PREFETCH_BYTES 4096
#define TILE_VALUES 2048 /* They stay in the first-level cache. */

static decode_kernel *fastest;

static void decode_portable(const struct group_run *run) {
    encoding_decode(run->encoding, run->in, run->first, run->groups * GROUP_VALUES, run->out);
}

static void choose_kernel(void) {
    fastest = decode_avx512() ? decode_avx512()
              : decode_avx2() ? decode_avx2()
              : decode_neon() ? decode_neon()
                              : decode_portable;
}

static void need_kernel(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose_kernel);
}

/* `count` ends with a group. */
static void decode_own(struct group_run run, size_t count) {
    const struct calibration_head *head = &run.encoding->head;
    size_t rest = count % GROUP_VALUES, full = count - rest;
    run.groups = count / GROUP_VALUES;
    fastest(&run);
    if (rest)
        encoding_decode(run.encoding, run.in + encoded_bytes(head->bits, full), run.first + full,
                        rest, run.out + full * dtype_size(head->dtype));
}

static void cast_tile(struct cast cast, const uint8_t *tile, size_t count, uint8_t *out,
                      bool streams) {
    if (streams)
        gather_rows(&(struct gather){cast, out, &tile, 1, count, 0});
    else
        convert(cast, out, tile, count);
}

/* Here `streams` is only a wish, which a row that starts within a cache line gets through a tile.
 */
static void decode_groups(struct group_run run, size_t count, uint32_t dtype) {
    const struct cast cast = {run.encoding->head.dtype, dtype};
    if (cast.from == cast.to && (!run.streams || (uintptr_t)run.out % CACHE_LINE == 0)) {
        decode_own(run, count);
        return;
    }
    _Alignas(CACHE_LINE) uint8_t tile[TILE_VALUES * sizeof(float)];
    for (size_t done = 0; done < count; done += TILE_VALUES) {
        size_t some = min_u64(count - done, TILE_VALUES);
        size_t skipped = encoded_bytes(run.encoding->head.bits, done);
        decode_own((struct group_run){run.encoding, run.in + skipped, run.ahead + skipped,
                                      run.first + done, 0, tile, false},
                   some);
        cast_tile(cast, tile, some, run.out + done * dtype_size(dtype), run.streams);
    }
}

void decode_rows(const struct decoding *decoding) {
    if (decoding->count == 0)
        return;
    need_kernel();
    const uint64_t width = decoding->encodings[0]->width;
    const size_t out_bytes = width * dtype_size(decoding->dtype) + decoding->gap;
    const size_t rows_ahead = divide_up(PREFETCH_BYTES, decoding->encodings[0]->row_bytes);
    for (size_t i = 0; i < decoding->count; i++) {
        const uint8_t *ahead =
            decoding->rows[i + rows_ahead < decoding->count ? i + rows_ahead : i];
        decode_groups((struct group_run){decoding->encodings[i], decoding->rows[i], ahead, 0, 0,
                                         decoding->out + i * out_bytes, true},
                      width, decoding->dtype);
    }
}

/* The piece that was found last, and the end of all that is needed. */
struct cursor {
    const struct value_range *range;
    uint64_t start, end;
    struct key piece;
};

static int seek(struct cursor *cursor, uint64_t offset, struct key *bytes, struct error *err) {
    if (offset - cursor->start >= cursor->piece.size) {
        cursor->start = offset;
        TRY(cursor->range->find(cursor->range->context, offset, cursor->end - offset,
                                &cursor->piece, err));
    }
    *bytes = (struct key){cursor->piece.bytes + (offset - cursor->start),
                          cursor->piece.size - (offset - cursor->start)};
    return CODE_OK;
}

/* For a group that lies in two pieces, or of which only some values are wanted. */
static int decode_alone(struct cursor *cursor, uint64_t offset, size_t first, size_t count,
                        void *out, struct error *err) {
    const struct encoding *encoding = cursor->range->encoding;
    uint8_t group[STEP_BYTES + GROUP_VALUES] = {0};
    for (size_t done = 0, size = group_bytes(encoding->head.bits, count); done < size;) {
        struct key bytes;
        TRY(seek(cursor, offset + done, &bytes, err));
        memcpy(group + done, bytes.bytes, min_u64(bytes.size, size - done));
        done += bytes.size;
    }
    decode_own((struct group_run){encoding, group, group, first, 0, out, false}, count);
    return CODE_OK;
}

/* Of the end of the group that has the value before `value`. */
static uint64_t offset_up(const struct encoding *encoding, uint64_t value) {
    uint64_t channel = min_u64(round_up(value % encoding->width, GROUP_VALUES), encoding->width);
    return value / encoding->width * encoding->row_bytes +
           encoded_bytes(encoding->head.bits, channel);
}

int decode_range(const struct value_range *range, struct error *err) {
    const struct encoding *encoding = range->encoding;
    const struct cast cast = {encoding->head.dtype, range->dtype};
    const uint32_t bits = encoding->head.bits;
    const uint64_t end = range->first + range->count, width = encoding->width;
    struct cursor cursor = {.range = range, .end = offset_up(encoding, end)};
    need_kernel();
    for (uint64_t value = range->first, count; value < end; value += count) {
        uint64_t channel = value % width, skip = channel % GROUP_VALUES, first = channel - skip;
        uint64_t offset = offset_up(encoding, value - skip);
        uint8_t *out = range->out + (value - range->first) * dtype_size(cast.to);
        struct key bytes;
        TRY(seek(&cursor, offset, &bytes, err));
        count = min_u64(end - value, width - channel);
        if (channel + count < width || encoded_bytes(bits, count) > bytes.size)
            count = GROUP_VALUES *
                    min_u64(count / GROUP_VALUES, bytes.size / group_bytes(bits, GROUP_VALUES));
        if (count && !skip) {
            size_t lead = min_u64(bytes.size - encoded_bytes(bits, count), PREFETCH_BYTES);
            decode_groups((struct group_run){encoding, bytes.bytes, bytes.bytes + lead, first, 0,
                                             out, range->is_batch},
                          count, cast.to);
            continue;
        }
        float values[GROUP_VALUES];
        size_t in_group = min_u64(width - first, GROUP_VALUES);
        TRY(decode_alone(&cursor, offset, first, in_group, values, err));
        count = min_u64(end - value, in_group - skip);
        convert(cast, out, (uint8_t *)values + skip * dtype_size(cast.from), count);
    }
    return CODE_OK;
}
