#include "daemon/store/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Checksums and narrow fields share their pages with other reads, so the kernel may keep them. */
#define SHORTEST_DIRECT_READ (32 * KIB)
#define GROUPS_FORESEEN 64

void disk_open(struct disk *disk, struct segments *segments, bool bypass) {
    disk_close_file(disk);
    disk->segments = segments;
    disk->bypass = bypass;
    disk->bytes_read = 0;
    disk->fd = -1;
}

void disk_close_file(struct disk *disk) {
    if (disk->segments && disk->fd >= 0)
        close(disk->fd);
    disk->fd = -1;
    disk->last = (struct extent){0};
}

void disk_close(struct disk *disk) {
    disk_close_file(disk);
    free(disk->spare);
    disk->spare = NULL;
}

static bool same_chunk(const struct extent *a, const struct extent *b) {
    return a->segment == b->segment && a->page == b->page;
}

static uint64_t pages_start(const struct extent *extent) {
    return extent_file_offset(extent) / CHUNK_PAGE * CHUNK_PAGE;
}

static uint64_t pages_size(const struct extent *extent) {
    return round_up(extent->offset % CHUNK_PAGE + extent->length, CHUNK_PAGE);
}

static bool goes_direct(const struct disk *disk, uint64_t size) {
    return disk->bypass && size >= SHORTEST_DIRECT_READ;
}

static int open_file(struct disk *disk, const struct extent *extent, struct error *err) {
    TRY(extent_check(extent, err));
    if (disk->fd >= 0 && disk->last.segment == extent->segment)
        return CODE_OK;
    disk_close_file(disk);
    disk->file = segments_route(disk->segments, extent->segment);
    TRY(segments_open_file(disk->file.segments, disk->file.id, &disk->fd, err));
    posix_fadvise(disk->fd, 0, 0, POSIX_FADV_RANDOM);
    disk->is_direct = false;
    disk->last.segment = extent->segment;
    return CODE_OK;
}

static int read_file(struct disk *disk, void *out, uint64_t size, uint64_t offset,
                     struct error *err) {
    for (uint64_t done = 0; done < size;) {
        bool direct = goes_direct(disk, size);
        if (direct != disk->is_direct && fcntl(disk->fd, F_SETFL, direct ? O_DIRECT : 0) == 0)
            disk->is_direct = direct;
        ssize_t got = pread(disk->fd, (uint8_t *)out + done, size - done, (off_t)(offset + done));
        if (got > 0)
            done += (uint64_t)got;
        else if (got < 0 && errno == EINVAL && direct)
            disk->bypass = false; /* The file system wants another alignment. */
        else if (got == 0 || errno == EIO)
            return segments_fail_unreadable(disk->file.id, offset + done, err);
        else if (errno != EINTR)
            return FAIL_ERRNO(err, "cannot read %s", segment_name(disk->file.id).text);
    }
    return CODE_OK;
}

/* Reads the pages that an extent touches. */
static int read_pages(struct disk *disk, const struct extent *extent, uint8_t *pages,
                      struct error *err) {
    TRY(extent_check(extent, err));
    disk->unreadable = true;
    TRY(open_file(disk, extent, err));
    if (!disk->last.length || !same_chunk(&disk->last, extent)) {
        disk->last.length = 0;
        disk->foreseen = false;
        TRY(read_file(disk, disk->sums, sizeof disk->sums,
                      extent->page * CHUNK_PAGE + CHUNK_SUMS_OFFSET, err));
    }
    disk->last = *extent;
    uint64_t start = pages_start(extent), size = pages_size(extent);
    disk->bytes_read += size;
    segments_forget(disk->file.segments, disk->file.id, start, size);
    TRY(read_file(disk, pages, size, start, err));
    disk->unreadable = false;
    for (uint64_t at = 0, page = extent->offset / CHUNK_PAGE; at < size; at += CHUNK_PAGE, page++)
        if (disk->sums[page] !=
            chunk_page_sum(pages + at, disk->file.segments->seed, disk->file.id, page))
            return segments_fail_checksum(disk->file.id, start + at, err);
    return CODE_OK;
}

/* Has the kernel start on pages that will be read through its cache. */
static void foresee(struct disk *disk, uint64_t start, uint64_t size) {
    segments_forget(disk->file.segments, disk->file.id, start, size);
    posix_fadvise(disk->fd, (off_t)start, (off_t)size, POSIX_FADV_WILLNEED);
}

static bool is_in_memory(const struct disk *disk, const struct extent *extent) {
    return segments_route(disk->segments, extent->segment).segments->borrowed;
}

static int view_pages(struct disk *disk, const struct extent *extent, const uint8_t **bytes,
                      struct error *err) {
    if (is_in_memory(disk, extent)) {
        *bytes = segments_bytes(disk->segments, extent);
        return CODE_OK;
    }
    if (!disk->spare && !(disk->spare = aligned_alloc(CHUNK_PAGE, CHUNK_BYTES)))
        return FAIL_MEMORY(err);
    *bytes = disk->spare + extent->offset % CHUNK_PAGE;
    return read_pages(disk, extent, disk->spare, err);
}

int disk_view(struct disk *disk, const struct extent *extent, const uint8_t **bytes,
              struct error *err) {
    const struct extent *last = &disk->last;
    if (last->length && same_chunk(last, extent) && last->offset + last->length == extent->offset &&
        extent->offset < CHUNK_BYTES && !disk->foreseen && !goes_direct(disk, extent->length)) {
        foresee(disk, pages_start(extent), CHUNK_BYTES - extent->offset);
        disk->foreseen = true;
    }
    return view_pages(disk, extent, bytes, err);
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

static int run_group(struct disk *disk, const struct errand *errands, struct group group,
                     struct error *err) {
    const uint8_t *bytes;
    TRY(view_pages(disk, &group.extent, &bytes, err));
    for (size_t i = 0; i < group.count; i++)
        memcpy(errands[i].to, bytes + (errands[i].extent.offset - group.extent.offset),
               errands[i].extent.length);
    return CODE_OK;
}

/* Scattered reads would else wait for the disk one by one. Gives the errands that it covered. */
static size_t foresee_groups(struct disk *disk, const struct errand *errands, size_t count) {
    size_t done = 0;
    for (unsigned i = 0; i < GROUPS_FORESEEN && done < count; i++) {
        struct group group = find_group(errands + done, count - done);
        uint64_t size = pages_size(&group.extent);
        if (!goes_direct(disk, size) && !is_in_memory(disk, &group.extent) &&
            open_file(disk, &group.extent, NULL) == CODE_OK) {
            if (!done || !same_chunk(&errands[done - 1].extent, &group.extent))
                foresee(disk, group.extent.page * CHUNK_PAGE, CHUNK_PAGE);
            foresee(disk, pages_start(&group.extent), size);
        }
        done += group.count;
    }
    return done;
}

int disk_run(struct disk *disk, const struct errand *errands, size_t count, uint8_t *frame,
             uint64_t room, const struct errand **failed, struct error *err) {
    for (size_t done = 0, groups = 0, foreseen = 0; done < count; groups++) {
        if (groups >= 2 && done >= foreseen)
            foreseen = done + foresee_groups(disk, errands + done, count - done);
        struct group group = find_group(errands + done, count - done);
        bool in_place = done == 0 && frame && group.seamless &&
                        !is_in_memory(disk, &group.extent) &&
                        errands->to == frame + group.extent.offset % CHUNK_PAGE &&
                        pages_size(&group.extent) <= room;
        int code = in_place ? read_pages(disk, &group.extent, frame, err)
                            : run_group(disk, errands + done, group, err);
        /* After a failure, go again one by one to find the errand at fault. */
        for (size_t i = 0; code != CODE_OK && i < group.count; i++) {
            *failed = &errands[done + i];
            TRY(run_group(disk, *failed, find_group(*failed, 1), err));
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
