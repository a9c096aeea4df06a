/* One field of one sample, counted in elements. Make these calls under guard_run(). */
#pragma once

#include "daemon/cache/cache_client.h"
#include "proto/convert.h"

/* The bytes are in `whole`, or in a crate for each of the sample's pieces, or else in the maps. */
struct reading {

    const struct snapshot *snapshot;
    size_t field;
    uint64_t sample;
    _Atomic int *patience;
    const uint8_t *whole;
    struct crate *const *pieces;
};

/* As many of the bytes from `offset` on as lie together. They must have been admitted. */
static inline struct key reading_bytes(const struct reading *reading, uint64_t offset,
                                       uint64_t size) {
    const struct column *column = &reading->snapshot->columns[reading->field];
    if (reading->whole)
        return (struct key){reading->whole + offset, size};
    if (reading->pieces) {
        const struct piece *piece = column_piece(column, reading->sample, offset);
        size_t index = (size_t)(piece - column->pieces) - column->piece_starts[reading->sample];
        offset -= piece->start;
        return (struct key){reading->pieces[index]->bytes + offset,
                            min_u64(size, piece->extent.length - offset)};
    }
    struct extent extent = column_extent(column, reading->sample, offset, size);
    return (struct key){block_source_address(reading->snapshot->origin.blocks, &extent),
                        extent.length};
}

/* Admits elements if they are in the maps, then casts them to `out` unless that is NULL. */
int reading_copy(const struct reading *reading, struct cast cast, uint64_t first, uint64_t count,
                 uint8_t *out, struct error *err);
