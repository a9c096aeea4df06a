#include "daemon/snapshot/storage_order.h"

#include <stdlib.h>

/* A sample that has no bytes counts as being in the first part. */
static const struct extent *first_extent(const struct snapshot *snapshot, uint64_t sample) {
    for (size_t field = 0; field < snapshot->schema->field_count; field++) {
        const struct column *column = &snapshot->columns[field];
        if (column->piece_starts[sample] < column->piece_starts[sample + 1])
            return &column->pieces[column->piece_starts[sample]].extent;
    }
    return NULL;
}

static int is_remote(const struct snapshot *snapshot, struct weighted_range range, bool *remote,
                     struct error *err) {
    struct block_source *blocks = snapshot->origin.blocks;
    struct stored_place place = {0};
    const struct extent *extent = NULL;
    for (uint64_t i = 0; i < range.count && !extent; i++)
        extent = first_extent(snapshot, range.first + i);
    if (extent)
        TRY(blocks->ops->place(blocks, extent, &place, err));
    *remote = place.is_remote;
    return CODE_OK;
}

static uint32_t part_of(const struct snapshot *snapshot, uint64_t sample, bool remote) {
    const struct extent *extent = remote ? first_extent(snapshot, sample) : NULL;
    return extent ? (uint32_t)min_u64(extent->segment, snapshot->version->next_segment) : 0;
}

static int sort_range(const struct snapshot *snapshot, struct weighted_range range, uint32_t *order,
                      struct error *err) {
    bool remote;
    TRY(is_remote(snapshot, range, &remote, err));
    size_t parts = (size_t)snapshot->version->next_segment + 1;
    uint32_t *starts = calloc(parts + 1, sizeof *starts);
    if (!starts)
        return FAIL_MEMORY(err);
    for (uint64_t i = range.first; i < range.first + range.count; i++)
        starts[part_of(snapshot, i, remote) + 1]++;
    for (size_t part = 1; part < parts; part++)
        starts[part] += starts[part - 1];
    for (uint64_t i = range.first; i < range.first + range.count; i++)
        order[range.first + starts[part_of(snapshot, i, remote)]++] = (uint32_t)i;
    free(starts);
    return CODE_OK;
}

int storage_order_samples(const struct snapshot *snapshot, uint32_t **order, struct error *err) {
    const struct snapshot_origin *origin = &snapshot->origin;
    struct weighted_range all = {.count = snapshot->samples};
    *order = NULL;
    if (!origin->blocks->read_bytes)
        return CODE_OK;
    if (snapshot->samples > UINT32_MAX)
        return FAIL(err, CODE_INVALID, "a remote dataset has at most %u samples", UINT32_MAX);
    if (!(*order = calloc(snapshot->samples + 1, sizeof **order)))
        return FAIL_MEMORY(err);
    int code = CODE_OK;
    for (size_t i = 0; code == CODE_OK && i < max_u64(origin->range_count, 1); i++)
        code = sort_range(snapshot, origin->range_count ? origin->ranges[i] : all, *order, err);
    if (code != CODE_OK) {
        free(*order);
        *order = NULL;
    }
    return code;
}
