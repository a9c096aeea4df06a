/* A list of samples with their shapes, and the block source that has their bytes. It never changes,
 * and it is all that loaders know of the data. Versions and views (stored.h), mocks (mock.h),
 * mixtures (mixture.h), joins (join.h) and followers' windows (log_slice.h) each make one.
 *
 * The list is flat arrays in a derived table, so it takes page cache and not the daemon's own
 * memory. A *uniform* snapshot has no arrays: its samples have one shape, and their keys and places
 * are arithmetic.
 *
 * A sample that a join pairs by odds has a *variant* for each partner. Variants are numbered after
 * the samples, and have keys, shapes and bytes as those do. The sample is its likeliest one. */
#pragma once

#include "daemon/dataset/samples.h"
#include "proto/pair.h"
#include "proto/wire.pb-c.h"

struct piece {
    uint64_t start; /* In its sample's field, in bytes. */
    struct extent extent;
};

/* More than a processor's cache, so that reading it costs as much. */
#define CYCLE_BYTES (64 * MIB)

/* Where a uniform snapshot's field lies. Each sample starts a step after the one before, and the
 * starts wrap around. A step is an odd number of cache lines, so that a start comes again only
 * after all have. */
struct cycle {
    uint32_t page, step;
};

static inline struct extent cycle_extent(struct cycle cycle, uint64_t sample, uint64_t offset,
                                         uint64_t length) {
    return (struct extent){0, cycle.page, (uint32_t)(sample * cycle.step % CYCLE_BYTES + offset),
                           (uint32_t)length};
}

/* One field. An array of starts has an entry for each sample, and one more for the end. */
struct column {
    uint64_t *dims;
    size_t dim_stride; /* From one sample's shape to the next. */
    uint64_t *piece_starts;
    struct piece *pieces;
    struct cycle cycle;           /* A uniform snapshot has this instead of pieces. */
    uint64_t *kept_starts, *kept; /* As in Record__Sample. */

    /* A join borrows those arrays from its sides. */
    const uint32_t *map;        /* Each sample's entry in them, or NO_SAMPLE. NULL if its own. */
    const uint64_t *empty_dims; /* The shape of NO_SAMPLE. */
    uint32_t first_segment;     /* To add to the pieces'. */
    bool is_drawn;              /* It may differ between a sample's variants. */
    bool is_remote;             /* It is of a join's remote side. */
};

struct snapshot;

/* Visits the same samples each time, and then their variants. */
typedef int sample_scan(const struct snapshot *snapshot, sample_visitor *visit, void *context,
                        struct error *err);

/* Consecutive samples that make up `weight` of each epoch. */
struct weighted_range {
    const char *name;
    uint64_t first, count, weight;
    uint64_t first_variant;
    const struct snapshot *snapshot; /* That they are from. */
    const size_t *fields;            /* For each field, its place in that one. */
};

/* What its maker tells of a snapshot. All that it points to must outlive the snapshot. */
struct snapshot_origin {
    const char *name;
    const struct schema *schema;
    struct block_source *blocks;
    struct table_folder *tables;         /* For the tables that are derived from it. */
    sample_scan *scan_records;           /* For their meta. NULL if they have none. */
    void *context;                       /* The scans'. */
    const struct weighted_range *ranges; /* None if an epoch has each sample once. */
    size_t range_count;
    uint64_t repeats;                /* Of the ranges' epoch; 0 is 1. */
    const Wire__Mock *pack_defaults; /* May be NULL. */
    uint64_t salt; /* What else than its digest and number decides how it is stored. */
};

struct snapshot {
    _Atomic unsigned references;
    struct snapshot_origin origin;
    Record__Version *version; /* Its totals. */
    struct hash digest;
    bool uniform;
    const struct schema *schema;
    uint64_t samples, variant_count;
    uint64_t *key_starts;
    uint8_t *keys;                         /* A key list. */
    const uint32_t *key_map;               /* As a column's map. */
    uint64_t *kept_starts, *kept;          /* Of its own table. Read them with snapshot_kept(). */
    const uint32_t *variant_starts, *odds; /* A join's, if it has variants. */
    struct table table;
    struct column columns[];
};

/* Release `*out` even on failure. One of the next two then lists its samples. */
int snapshot_new(const struct snapshot_origin *origin, const Record__Version *version,
                 struct snapshot **out, struct error *err);
/* From `scan_records`, which must add up to its totals. The table is kept for the next time. */
int snapshot_load(struct snapshot *snapshot, struct error *err);
/* From a scan in any order, which also gives it its totals. Set `variant_count` first. */
int snapshot_list(struct snapshot *snapshot, sample_scan *scan, struct error *err);
void snapshot_release(struct snapshot *snapshot);

/* For table_obtain(): names a table that is derived from these samples. */
struct hash snapshot_recipe(const struct snapshot *snapshot, const char *kind, const void *details,
                            size_t size);

struct key_space {
    uint8_t bytes[INTEGER_KEY_BYTES];
};

struct key snapshot_key(const struct snapshot *snapshot, uint64_t sample, struct key_space *space);
/* Valid until the end of the enclosing block. */
#define SNAPSHOT_KEY(snapshot, sample) snapshot_key(snapshot, sample, &(struct key_space){{0}})
struct phrase snapshot_phrase(const struct snapshot *snapshot, uint64_t sample);
bool snapshot_find(const struct snapshot *snapshot, struct key key, uint64_t *sample);

/* NULL for a plain field. A mixture's samples differ in their calibrations. */
const struct encoding *snapshot_encoding(const struct snapshot *snapshot, size_t field,
                                         uint64_t sample);

/* If `code` is CODE_DAMAGED, names the sample and the way out in the error. Returns `code`. */
int snapshot_blame(const struct snapshot *snapshot, uint64_t sample, int code, struct error *err);

/* The (first, count) pairs of the rows that a sample's mask kept. Gives the number of words. */
size_t snapshot_kept(const struct snapshot *snapshot, size_t field, uint64_t sample,
                     uint64_t **kept);
bool snapshot_masks_agree(const struct snapshot *snapshot, size_t a, size_t b, uint64_t sample);

/* A sample that has none counts as its own only one. Each has odds of at least 1. */
struct variants {
    uint64_t first, count;
    const uint32_t *odds;
};

struct variants snapshot_variants(const struct snapshot *snapshot, uint64_t sample);
uint64_t variants_sum(struct variants variants);

/* Appends a field's shape and extents as a Record__Sample lists them. */
int snapshot_append_field(const struct snapshot *snapshot, size_t field, uint64_t sample,
                          struct buffer *dims, struct buffer *extents, struct error *err);

/* Adds up the rows and stored bytes of a field's samples. */
void snapshot_count_field(const struct snapshot *snapshot, size_t field, uint64_t *rows,
                          uint64_t *bytes);

static inline uint64_t column_entry(const struct column *column, uint64_t sample) {
    return column->map ? column->map[sample] : sample;
}

static inline bool column_lacks(const struct column *column, uint64_t sample) {
    return column->map && column->map[sample] == NO_SAMPLE;
}

static inline const uint64_t *snapshot_shape(const struct snapshot *snapshot, size_t field,
                                             uint64_t sample) {
    const struct column *column = &snapshot->columns[field];
    if (!column->dim_stride)
        return column->dims;
    return column_lacks(column, sample)
               ? column->empty_dims
               : column->dims + column_entry(column, sample) * column->dim_stride;
}

/* Gives the number of a sample's pieces. Their segments lack `first_segment`. */
static inline uint64_t column_pieces(const struct column *column, uint64_t sample,
                                     const struct piece **first) {
    *first = column->pieces;
    if (column_lacks(column, sample))
        return 0;
    const uint64_t *starts = column->piece_starts + column_entry(column, sample);
    *first += starts[0];
    return starts[1] - starts[0];
}

/* The piece that holds byte `offset` of a sample's field. */
static inline const struct piece *column_piece(const struct column *column, uint64_t sample,
                                               uint64_t offset) {
    const uint64_t *starts = column->piece_starts + column_entry(column, sample);
    const struct piece *piece = column->pieces + starts[0];
    uint64_t count = starts[1] - starts[0];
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
    extent.segment += column->first_segment;
    extent.offset += skipped;
    extent.length = (uint32_t)min_u64(extent.length - skipped, length);
    return extent;
}
