#include "daemon/segment/block_reader.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define GROUPS_PREFETCHED 64

void disk_open(struct disk *disk, struct block_source *source, bool bypass) {
    disk_close_file(disk);
    disk->source = source;
    disk->bypass = bypass;
    disk->bytes_read = 0;
    disk->last = (struct extent){0};
}

void disk_close_file(struct disk *disk) {
    if (disk->file.source)
        close(disk->file.fd);
    disk->file.source = NULL;
}

void disk_close(struct disk *disk) {
    disk_close_file(disk);
    free(disk->spare);
    disk->spare = NULL;
}

static bool same_chunk(const struct extent *a, const struct extent *b) {
    return a->segment == b->segment && a->page == b->page;
}

static int read_into(struct disk *disk, const struct extent *extent, uint8_t *frame,
                     const uint8_t **bytes, struct error *err) {
    if (!frame && !disk->spare && !(disk->spare = aligned_alloc(CHUNK_PAGE, CHUNK_BYTES)))
        return FAIL_MEMORY(err);
    disk->prefetched &= same_chunk(&disk->last, extent);
    disk->last = *extent;
    return disk->source->ops->read(disk->source, disk, extent, frame ? frame : disk->spare, bytes,
                                   err);
}

int disk_view(struct disk *disk, const struct extent *extent, const uint8_t **bytes,
              struct error *err) {
    const struct extent *last = &disk->last;
    if (last->length && same_chunk(last, extent) && last->offset + last->length == extent->offset &&
        extent->offset < CHUNK_BYTES && !disk->prefetched &&
        !disk_goes_direct(disk, extent->length)) {
        struct extent rest = *extent;
        rest.length = (uint32_t)(CHUNK_BYTES - extent->offset);
        disk->source->ops->prefetch(disk->source, disk, &rest);
        disk->prefetched = true;
    }
    return read_into(disk, extent, NULL, bytes, err);
}

/* Errands that one read serves. */
struct group {
    struct extent extent;
    size_t count;
    bool seamless; /* They have no gaps, on disk or where they go. */
};

static struct group find_group(const struct errand *errands, size_t count) {
    struct group group = {errands->extent, 1, true};
    for (; group.count < count; group.count++) {
        const struct errand *next = &errands[group.count];
        uint64_t end = (uint64_t)group.extent.offset + group.extent.length;
        if (!same_chunk(&group.extent, &next->extent) || next->extent.offset < end ||
            next->extent.offset - end >= CHUNK_PAGE ||
            !span_fits(next->extent.offset, next->extent.length, CHUNK_BYTES))
            break;
        group.seamless &=
            next->extent.offset == end && next->to == errands->to + group.extent.length;
        group.extent.length = next->extent.offset + next->extent.length - group.extent.offset;
    }
    return group;
}

/* `frame` may be NULL. Bytes that land where they belong are not copied. */
static int run_group(struct disk *disk, const struct errand *errands, struct group group,
                     uint8_t *frame, struct error *err) {
    const uint8_t *bytes;
    TRY(read_into(disk, &group.extent, frame, &bytes, err));
    for (size_t i = 0; i < group.count && bytes != errands->to; i++)
        memcpy(errands[i].to, bytes + (errands[i].extent.offset - group.extent.offset),
               errands[i].extent.length);
    return CODE_OK;
}

/* Scattered reads would else wait for the disk one by one. Gives the errands that it covered. */
static size_t prefetch_groups(struct disk *disk, const struct errand *errands, size_t count) {
    size_t done = 0;
    for (unsigned i = 0; i < GROUPS_PREFETCHED && done < count; i++) {
        struct group group = find_group(errands + done, count - done);
        if (!disk_goes_direct(disk, extent_pages_size(&group.extent)))
            disk->source->ops->prefetch(disk->source, disk, &group.extent);
        done += group.count;
    }
    return done;
}

int disk_run(struct disk *disk, const struct errand *errands, size_t count, uint8_t *frame,
             uint64_t room, const struct errand **failed, struct error *err) {
    for (size_t done = 0, groups = 0, prefetched = 0; done < count; groups++) {
        if (groups >= 2 && done >= prefetched)
            prefetched = done + prefetch_groups(disk, errands + done, count - done);
        struct group group = find_group(errands + done, count - done);
        bool in_place = done == 0 && frame && group.seamless &&
                        errands->to == frame + group.extent.offset % CHUNK_PAGE &&
                        extent_pages_size(&group.extent) <= room;
        int code = run_group(disk, errands + done, group, in_place ? frame : NULL, err);
        /* After a failure, go again one by one to find the errand at fault. */
        for (size_t i = 0; code != CODE_OK && i < group.count; i++) {
            *failed = &errands[done + i];
            TRY(run_group(disk, *failed, find_group(*failed, 1), NULL, err));
        }
        done += group.count;
    }
    return CODE_OK;
}

int errand_compare(const void *a, const void *b) {
    const struct extent *x = &((const struct errand *)a)->extent,
                        *y = &((const struct errand *)b)->extent;
    if (x->segment != y->segment)
        return x->segment < y->segment ? -1 : 1;
    return (extent_file_offset(x) > extent_file_offset(y)) -
           (extent_file_offset(x) < extent_file_offset(y));
}
