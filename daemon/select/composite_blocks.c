/* A composite's block source, which passes each read to the dataset that has it. */
#include "daemon/select/composite.h"

#include "daemon/segment/block_reader.h"

#include <stdlib.h>

#define MAX_LEAVES UINT16_MAX
#define LOCATED_AT_ONCE 64

static const struct leaf *leaf_of(const struct block_source *source, const struct extent *extent) {
    const struct composite *composite = (const struct composite *)source;
    /* After a damaged index, the last leaf finds that it has no such segment. */
    return &composite->leaves[composite->owners[min_u64(extent->segment, composite->segments - 1)]];
}

/* Turns a composite's extent into its leaf's, and gives that one's source. */
static struct block_source *resolve(const struct block_source *source, struct extent *extent) {
    const struct leaf *leaf = leaf_of(source, extent);
    extent->segment -= leaf->first_segment;
    return leaf->dataset->blocks;
}

static int read_extent(struct block_source *source, struct block_reader *reader,
                       const struct extent *extent, uint8_t *pages, const uint8_t **bytes,
                       struct error *err) {
    struct extent own = *extent;
    source = resolve(source, &own);
    return source->ops->read(source, reader, &own, pages, bytes, err);
}

static void prefetch(struct block_source *source, struct block_reader *reader,
                     const struct extent *extent) {
    struct extent own = *extent;
    source = resolve(source, &own);
    source->ops->prefetch(source, reader, &own);
}

static int map_extent(struct block_source *source, const struct extent *extent,
                      _Atomic int *patience, bool *unverified, struct error *err) {
    struct extent own = *extent;
    source = resolve(source, &own);
    return source->ops->map(source, &own, patience, unverified, err);
}

static int verify(struct block_source *source, const struct extent *extent, struct error *err) {
    struct extent own = *extent;
    source = resolve(source, &own);
    return source->ops->verify ? source->ops->verify(source, &own, err) : CODE_OK;
}

/* A join's field has one leaf, so its rows take one call. */
static void locate(struct block_source *source, const struct extent *extents, size_t count,
                   const uint8_t **addresses) {
    for (size_t first = 0, taken; first < count; first += taken) {
        const struct leaf *leaf = leaf_of(source, &extents[first]);
        struct extent own[LOCATED_AT_ONCE];
        for (taken = 0; taken < min_u64(count - first, LOCATED_AT_ONCE) &&
                        leaf_of(source, &extents[first + taken]) == leaf;
             taken++) {
            own[taken] = extents[first + taken];
            own[taken].segment -= leaf->first_segment;
        }
        leaf->dataset->blocks->ops->locate(leaf->dataset->blocks, own, taken, addresses + first);
    }
}

static int read_all(struct block_source *source, struct block_reader *reader,
                    const struct read_request *requests, size_t count, struct error *err) {
    const struct composite *composite = (const struct composite *)source;
    const struct leaf *end = composite->leaves + composite->leaf_count, *next;
    struct read_request *own = malloc((count + 1) * sizeof *own);
    int code = own ? CODE_OK : FAIL_MEMORY(err);
    for (const struct leaf *leaf = composite->leaves; code == CODE_OK && leaf < end; leaf = next) {
        const struct read_request *failed;
        size_t taken = 0;
        next = end;
        for (size_t i = 0; i < count; i++) {
            const struct leaf *owner = leaf_of(source, &requests[i].extent);
            next = owner > leaf && owner < next ? owner : next;
            if (owner != leaf)
                continue;
            own[taken] = requests[i];
            reader->source = resolve(source, &own[taken++].extent);
        }
        code = taken ? block_reader_run(reader, own, taken, NULL, 0, &failed, err) : CODE_OK;
    }
    reader->source = source;
    free(own);
    return code;
}

static int place(struct block_source *source, const struct extent *extent, struct stored_place *out,
                 struct error *err) {
    struct extent own = *extent;
    source = resolve(source, &own);
    *out = (struct stored_place){0};
    return source->read_bytes ? source->ops->place(source, &own, out, err) : CODE_OK;
}

static bool is_fetching(struct block_source *source) {
    const struct composite *composite = (const struct composite *)source;
    bool any = false;
    for (size_t i = 0; i < composite->leaf_count; i++) {
        struct block_source *each = composite->leaves[i].dataset->blocks;
        any |= each->read_bytes && each->ops->is_fetching(each);
    }
    return any;
}

static const struct segments *files(struct block_source *source, struct extent *extent) {
    source = resolve(source, extent);
    return source->ops->files ? source->ops->files(source, extent) : NULL;
}

static void begin_maps(struct block_source *source) {
    const struct composite *composite = (const struct composite *)source;
    for (size_t i = 0; i < composite->leaf_count; i++) {
        struct block_source *each = composite->leaves[i].dataset->blocks;
        each->ops->begin_maps(each);
    }
}

static void end_maps(struct block_source *source, uint64_t worth_keeping) {
    const struct composite *composite = (const struct composite *)source;
    for (size_t i = 0; i < composite->leaf_count; i++) {
        struct block_source *each = composite->leaves[i].dataset->blocks;
        each->ops->end_maps(each, worth_keeping);
    }
}

static int number_segments(struct composite *composite, size_t *leaves, struct error *err) {
    for (struct part *part = composite->parts; part < composite->parts + composite->count; part++) {
        uint64_t segments = max_u64(part->snapshot->version->next_segment, 1);
        *leaves += part->composite ? part->composite->leaf_count : 1;
        if (segments > MAX_SEGMENTS - composite->segments || *leaves > MAX_LEAVES)
            return FAIL(err, CODE_INVALID,
                        "a mixture or join reads at most %u datasets, with %u segments in all",
                        MAX_LEAVES, MAX_SEGMENTS);
        part->first_segment = composite->segments;
        composite->segments += (uint32_t)segments;
        composite->blocks.read_bytes =
            max_u64(composite->blocks.read_bytes, part->snapshot->origin.blocks->read_bytes);
    }
    return CODE_OK;
}

int composite_blocks_init(struct composite *composite, struct error *err) {
    static const struct block_source_ops ops = {read_extent, prefetch, map_extent, locate,
                                                begin_maps,  end_maps, read_all,   place,
                                                is_fetching, verify,   files};
    size_t count = 0;
    TRY(number_segments(composite, &count, err));
    composite->blocks.ops = &ops;
    composite->leaves = calloc(count + 1, sizeof *composite->leaves);
    composite->owners = calloc(composite->segments + 1, sizeof *composite->owners);
    if (!composite->leaves || !composite->owners)
        return FAIL_MEMORY(err);
    for (struct part *part = composite->parts; part < composite->parts + composite->count; part++) {
        const struct leaf alone = {part->dataset, 0};
        const struct leaf *leaves = part->composite ? part->composite->leaves : &alone;
        for (size_t i = 0; i < (part->composite ? part->composite->leaf_count : 1); i++)
            composite->leaves[composite->leaf_count++] =
                (struct leaf){leaves[i].dataset, part->first_segment + leaves[i].first_segment};
    }
    for (uint32_t segment = 0, leaf = 0; segment < composite->segments; segment++) {
        leaf += leaf + 1 < count && composite->leaves[leaf + 1].first_segment == segment;
        composite->owners[segment] = (uint16_t)leaf;
    }
    return CODE_OK;
}
