/* A list of samples with their shapes, and the block source that has their bytes. It never changes,
 * and it is all that loaders know of the data. Versions and views (stored.h), mocks (mock.h),
 * mixtures (mixture.h) and followers' windows (log_slice.h) each make one.
 *
 * The list is flat arrays in a derived table, so it takes page cache and not the daemon's own
 * memory. A *uniform* snapshot has no arrays: its samples have one shape, and their keys and places
 * are arithmetic. */
#pragma once

#include "daemon/dataset/samples.h"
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
    struct cycle cycle; /* A uniform snapshot has this instead of pieces. */
};

struct snapshot;

/* Visits the same samples each time. */
typedef int sample_scan(const struct snapshot *snapshot, sample_visitor *visit, void *context,
                        struct error *err);

/* Consecutive samples that make up `weight` of each epoch. */
struct weighted_range {
    const char *name;
    uint64_t first, count, weight;
    const struct encoding **encodings; /* For each field, if any is encoded. */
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
    const Wire__Mock *pack_defaults; /* May be NULL. */
};

struct snapshot {
    _Atomic unsigned references;
    struct snapshot_origin origin;
    Record__Version *version; /* Its totals. */
    struct hash digest;
    bool uniform;
    const struct schema *schema;
    uint64_t samples;
    uint64_t *key_starts;
    uint8_t *keys; /* A key list. */
    uint64_t *kept_starts;
    uint64_t *kept; /* As in Record__Sample. */
    struct table table;
    struct column columns[];
};

/* Release `*out` even on failure. One of the next two then lists its samples. */
int snapshot_new(const struct snapshot_origin *origin, const Record__Version *version,
                 struct snapshot **out, struct error *err);
/* From `scan_records`, which must add up to its totals. The table is kept for the next time. */
int snapshot_load(struct snapshot *snapshot, struct error *err);
/* From a scan in any order, which also gives it its totals. */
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
static inline size_t snapshot_kept(const struct snapshot *snapshot, uint64_t sample,
                                   uint64_t **kept) {
    const uint64_t *starts = snapshot->kept_starts;
    *kept = starts ? snapshot->kept + starts[sample] : NULL;
    return starts ? starts[sample + 1] - starts[sample] : 0;
}

static inline const uint64_t *snapshot_shape(const struct snapshot *snapshot, size_t field,
                                             uint64_t sample) {
    const struct column *column = &snapshot->columns[field];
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
