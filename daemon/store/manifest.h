/* A version's samples as flat arrays in key order: all that planning needs, without LMDB or any
 * payload. It is a derived table, so it takes page cache and not the daemon's own memory.
 *
 * A mock's has no arrays at all: its samples have one shape, and keys and places are arithmetic. */
#pragma once

#include "daemon/store/cycle.h"
#include "daemon/store/samples.h"
#include "daemon/store/table.h"

struct piece {
    uint64_t start; /* In its sample's field, in bytes. */
    struct extent extent;
};

/* One field. An array of starts has an entry for each sample, and one more for the end. */
struct column {
    uint64_t *dims;
    size_t dim_stride; /* From one sample's shape to the next. */
    uint64_t *piece_starts;
    struct piece *pieces;
    struct cycle cycle; /* A mock has this instead of pieces. */
};

struct manifest {
    _Atomic unsigned references;
    uint64_t version;
    struct hash digest;
    bool is_view;
    bool uniform; /* It is a mock's. */
    const struct schema *schema;
    uint64_t samples;
    uint64_t *key_starts;
    uint8_t *keys; /* A key list. */
    uint64_t *kept_starts;
    uint64_t *kept; /* As in Record__Sample. */
    struct table table;
    struct column columns[];
};

int manifest_acquire(struct dataset *dataset, const Record__Version *version, struct manifest **out,
                     struct error *err);
void manifest_release(struct manifest *manifest);

/* Visits the same samples each time. */
typedef int sample_scan(void *source, sample_visitor *visit, void *context, struct error *err);
/* Gives a stand-in the manifest of its version 1. Its samples need not be in key order. */
int manifest_make(struct dataset *dataset, struct hash digest, sample_scan *scan, void *source,
                  struct error *err);

/* For table_obtain(): names a table that is derived from these samples. */
struct hash manifest_recipe(const struct manifest *manifest, const char *kind, const void *details,
                            size_t size);

struct key_space {
    uint8_t bytes[INTEGER_KEY_BYTES];
};

struct key manifest_key(const struct manifest *manifest, uint64_t sample, struct key_space *space);
/* Valid until the end of the enclosing block. */
#define MANIFEST_KEY(manifest, sample) manifest_key(manifest, sample, &(struct key_space){{0}})
struct phrase manifest_phrase(const struct manifest *manifest, uint64_t sample);
bool manifest_find(const struct manifest *manifest, struct key key, uint64_t *sample);

static inline const uint64_t *manifest_shape(const struct manifest *manifest, size_t field,
                                             uint64_t sample) {
    const struct column *column = &manifest->columns[field];
    return column->dim_stride ? column->dims + sample * column->dim_stride : column->dims;
}

/* The piece that holds byte `offset` of a sample's field. */
static inline const struct piece *column_piece(const struct column *column, uint64_t sample,
                                               uint64_t offset) {
    const struct piece *piece = column->pieces + column->piece_starts[sample];
    uint64_t count = column->piece_starts[sample + 1] - column->piece_starts[sample];
    do { /* One piece and two take the same path, which spares a mispredicted branch a row. */
        uint64_t half = count / 2;
        piece += piece[half].start <= offset ? half : 0;
        count -= half;
    } while (count > 1);
    return piece;
}

/* As much of `length` bytes from `offset` of a sample's field as lie in one piece. */
static inline struct extent column_extent(const struct column *column, uint64_t sample,
                                          uint64_t offset, uint64_t length) {
    if (column->cycle.step)
        return cycle_extent(column->cycle, sample, offset, length);
    const struct piece *piece = column_piece(column, sample, offset);
    struct extent extent = piece->extent;
    uint32_t skipped = (uint32_t)(offset - piece->start);
    extent.offset += skipped;
    extent.length = (uint32_t)min_u64(extent.length - skipped, length);
    return extent;
}
