#include "daemon/snapshot/storage_order.h"

#include "daemon/dataset/versions.h"

#include <stdlib.h>

/* A join goes by its largest remote field. Else it is the count of fields. */
static size_t leading_field(const struct snapshot *snapshot) {
    size_t none = snapshot->schema->field_count, best = none;
    for (size_t i = 0; i < none; i++)
        if (snapshot->columns[i].is_remote && !snapshot->columns[i].is_drawn &&
            (best == none || version_field_bytes(snapshot->version, i) >
                                 version_field_bytes(snapshot->version, best)))
            best = i;
    return best;
}

/* Of that field, or else of the first that has bytes. Its length is 0 if there is none. */
static struct extent first_extent(const struct snapshot *snapshot, size_t leader, uint64_t sample) {
    const struct piece *piece;
    size_t count = snapshot->schema->field_count;
    for (size_t field = leader % count; field < (leader < count ? leader + 1 : count); field++)
        if (column_pieces(&snapshot->columns[field], sample, &piece))
            return column_extent(&snapshot->columns[field], sample, 0, LONGEST_EXTENT);
    return (struct extent){0};
}

static int is_remote(const struct snapshot *snapshot, struct weighted_range range, bool *remote,
                     struct error *err) {
    struct block_source *blocks = snapshot->origin.blocks;
    struct stored_place place = {0};
    struct extent extent = {0};
    size_t leader = leading_field(snapshot);
    for (uint64_t i = 0; i < range.count && !extent.length; i++)
        extent = first_extent(snapshot, leader, range.first + i);
    if (extent.length)
        TRY(blocks->ops->place(blocks, &extent, &place, err));
    *remote = place.is_remote;
    return CODE_OK;
}

/* A sample that has no bytes counts as being in the first part. */
static uint32_t part_of(const struct snapshot *snapshot, size_t leader, uint64_t sample,
                        bool remote) {
    uint32_t segment = remote ? first_extent(snapshot, leader, sample).segment : 0;
    return (uint32_t)min_u64(segment, snapshot->version->next_segment);
}

static int sort_range(const struct snapshot *snapshot, struct weighted_range range, uint32_t *order,
                      struct error *err) {
    bool remote;
    TRY(is_remote(snapshot, range, &remote, err));
    size_t parts = (size_t)snapshot->version->next_segment + 1, leader = leading_field(snapshot);
    uint32_t *starts = calloc(parts + 1, sizeof *starts);
    if (!starts)
        return FAIL_MEMORY(err);
    for (uint64_t i = range.first; i < range.first + range.count; i++)
        starts[part_of(snapshot, leader, i, remote) + 1]++;
    for (size_t part = 1; part < parts; part++)
        starts[part] += starts[part - 1];
    for (uint64_t i = range.first; i < range.first + range.count; i++)
        order[range.first + starts[part_of(snapshot, leader, i, remote)]++] = (uint32_t)i;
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
