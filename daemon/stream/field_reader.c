#include "daemon/stream/field_reader.h"

#include "daemon/kernels/decode.h"
#include "daemon/kernels/gather.h"
#include "proto/dtype.h"

/* Admitting and copying take turns, so that the copy finds what was verified in the cache. */
#define VALUES_AT_ONCE ((uint64_t)1 << 17)
#define ROWS_AT_ONCE 128

static const struct field *field_of(const struct field_reader *reader) {
    return &reader->snapshot->schema->fields[reader->field];
}

int field_reader_admit(const struct field_reader *reader, uint64_t first, uint64_t count,
                       struct error *err) {
    const struct encoding *encoding = field_of(reader)->encoding;
    struct block_source *blocks = reader->snapshot->origin.blocks;
    uint64_t unit = encoding ? encoding->width : 1;
    uint64_t size = encoding ? encoding->row_bytes : dtype_size(field_of(reader)->dtype);
    uint64_t offset = first / unit * size, end = divide_up(first + count, unit) * size;
    while (!reader->whole && !reader->pieces && offset < end) {
        struct extent extent = column_extent(&reader->snapshot->columns[reader->field],
                                             reader->sample, offset, end - offset);
        TRY(blocks->ops->map(blocks, &extent, reader->patience, NULL, err));
        offset += extent.length;
    }
    return CODE_OK;
}

static int find_bytes(const void *reader, uint64_t offset, uint64_t size, struct key *bytes,
                      UNUSED struct error *err) {
    *bytes = field_reader_bytes(reader, offset, size);
    return CODE_OK;
}

static void decode(const struct field_reader *reader, struct value_range range) {
    range.encoding = snapshot_encoding(reader->snapshot, reader->field, reader->sample);
    range.find = find_bytes;
    range.context = reader;
    decode_range(&range, NULL);
}

void field_reader_decode(const struct field_reader *reader, uint64_t first, uint64_t count,
                         uint8_t *out) {
    decode(reader,
           (struct value_range){
               .first = first, .count = count, .dtype = field_of(reader)->dtype, .out = out});
}

void field_reader_copy(const struct field_reader *reader, struct cast cast, uint64_t first,
                       uint64_t count, uint8_t *out) {
    if (field_of(reader)->encoding) {
        decode(reader,
               (struct value_range){
                   .first = first, .count = count, .dtype = cast.to, .out = out, .is_batch = true});
        return;
    }
    size_t in_size = dtype_size(cast.from), out_size = dtype_size(cast.to);
    for (uint64_t done = 0; done < count;) {
        struct key in =
            field_reader_bytes(reader, (first + done) * in_size, (count - done) * in_size);
        gather_rows(
            &(struct gather){cast, out + done * out_size, &in.bytes, 1, in.size / in_size, 0});
        done += in.size / in_size;
    }
}

/* Gives how many it has copied, which is at least one. */
static uint64_t spread_some(const struct field_reader *reader, struct cast cast, uint64_t first,
                            uint64_t count, uint64_t width, uint8_t *out, size_t gap) {
    const uint8_t *rows[ROWS_AT_ONCE];
    uint64_t size = width * dtype_size(cast.from);
    struct key in =
        field_of(reader)->encoding
            ? (struct key){0}
            : field_reader_bytes(reader, first * size, min_u64(count, ROWS_AT_ONCE) * size);
    size_t whole = in.size / size;
    for (size_t i = 0; i < whole; i++)
        rows[i] = in.bytes + i * size;
    if (whole)
        gather_rows(&(struct gather){cast, out, rows, whole, width, gap});
    else
        field_reader_copy(reader, cast, first * width, width, out);
    return max_u64(whole, 1);
}

int field_reader_spread_rows(const struct field_reader *reader, struct cast cast, uint64_t first,
                             uint64_t count, uint64_t width, uint8_t *out, size_t gap,
                             struct error *err) {
    const uint64_t stride = width * dtype_size(cast.to) + gap;
    for (uint64_t done = 0; done < count;) {
        uint64_t end = min_u64(count, done + divide_up(VALUES_AT_ONCE, width));
        TRY(field_reader_admit(reader, (first + done) * width, (end - done) * width, err));
        while (done < end)
            done += spread_some(reader, cast, first + done, end - done, width, out + done * stride,
                                gap);
    }
    return CODE_OK;
}

int field_reader_admit_and_copy(const struct field_reader *reader, struct cast cast, uint64_t first,
                                uint64_t count, uint8_t *out, struct error *err) {
    for (uint64_t done = 0; done < count; done += VALUES_AT_ONCE) {
        uint64_t some = min_u64(count - done, VALUES_AT_ONCE);
        TRY(field_reader_admit(reader, first + done, some, err));
        field_reader_copy(reader, cast, first + done, some, out + done * dtype_size(cast.to));
    }
    return CODE_OK;
}
