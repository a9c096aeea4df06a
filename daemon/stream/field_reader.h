/* One field of one sample, counted in elements. Make these calls under guard_run(). */
#pragma once

#include "daemon/cache/cache_client.h"
#include "proto/convert.h"

/* The bytes are in `whole`, or in a cached block for each of the sample's pieces, or else in the
 * maps. */
struct field_reader {
    const struct snapshot *snapshot;
    size_t field;
    uint64_t sample;
    _Atomic int *patience;
    const uint8_t *whole;
    struct cached_block *const *pieces;
};

/* As many of the bytes from `offset` on as lie together. They must have been admitted. */
static inline struct key field_reader_bytes(const struct field_reader *reader, uint64_t offset,
                                            uint64_t size) {
    const struct column *column = &reader->snapshot->columns[reader->field];
    if (reader->whole)
        return (struct key){reader->whole + offset, size};
    if (reader->pieces) {
        const struct piece *piece = column_piece(column, reader->sample, offset);
        const struct piece *first;
        column_pieces(column, reader->sample, &first);
        size_t index = (size_t)(piece - first);
        offset -= piece->start;
        return (struct key){reader->pieces[index]->bytes + offset,
                            min_u64(size, piece->extent.length - offset)};
    }
    struct extent extent = column_extent(column, reader->sample, offset, size);
    return (struct key){block_source_address(reader->snapshot->origin.blocks, &extent),
                        extent.length};
}

/* Brings elements into memory and verifies them, if they are in the maps. */
int field_reader_admit(const struct field_reader *reader, uint64_t first, uint64_t count,
                       struct error *err);
/* Casts or decodes admitted elements into a batch. */
void field_reader_copy(const struct field_reader *reader, struct cast cast, uint64_t first,
                       uint64_t count, uint8_t *out);
int field_reader_admit_and_copy(const struct field_reader *reader, struct cast cast, uint64_t first,
                                uint64_t count, uint8_t *out, struct error *err);
/* The same for `count` rows of `width` elements, with a gap of so many bytes after each. */
int field_reader_spread_rows(const struct field_reader *reader, struct cast cast, uint64_t first,
                             uint64_t count, uint64_t width, uint8_t *out, size_t gap,
                             struct error *err);
/* Decodes admitted elements of an encoded field into its own dtype, for use at once. */
void field_reader_decode(const struct field_reader *reader, uint64_t first, uint64_t count,
                         uint8_t *out);
