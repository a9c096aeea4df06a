#include "daemon/segment/segments.h"

#include "daemon/segment/block_reader.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define PATIENCE_PER_WAIT 8

struct segment {
    const uint8_t *base;
    struct timespec modified;
    _Atomic uint64_t checked[SEGMENT_BYTES / CHUNK_PAGE / 64];
};

struct map_group {
    struct segment *_Atomic segments[SEGMENTS_PER_GROUP];
};

static struct segment *find(struct segments *segments, uint32_t id) {
    struct map_group *group = segments->groups[id / SEGMENTS_PER_GROUP];
    return group ? group->segments[id % SEGMENTS_PER_GROUP] : NULL;
}

static void each_mapped(struct segments *segments,
                        void (*visit)(struct segments *, uint32_t, struct segment *)) {
    for (uint32_t first = 0; first < MAX_SEGMENTS; first += SEGMENTS_PER_GROUP) {
        struct map_group *group = segments->groups[first / SEGMENTS_PER_GROUP];
        for (uint32_t i = 0; group && i < SEGMENTS_PER_GROUP; i++)
            if (group->segments[i])
                visit(segments, first + i, group->segments[i]);
    }
}

static void unmap(struct segments *segments, uint32_t id, struct segment *segment) {
    munmap((void *)segment->base, SEGMENT_BYTES);
    segments->groups[id / SEGMENTS_PER_GROUP]->segments[id % SEGMENTS_PER_GROUP] = NULL;
    segments->mapped--;
    free(segment);
}

void segments_destroy(struct segments *segments) {
    each_mapped(segments, unmap);
    for (size_t i = 0; i < COUNT_OF(segments->groups); i++)
        free(segments->groups[i]);
    pthread_mutex_destroy(&segments->lock);
}

static void forget_if_changed(struct segments *segments, uint32_t id, struct segment *segment) {
    struct stat file;
    if (fstatat(segments->folder, segment_name(id).text, &file, 0) != 0 ||
        (file.st_mtim.tv_sec == segment->modified.tv_sec &&
         file.st_mtim.tv_nsec == segment->modified.tv_nsec))
        return;
    segment->modified = file.st_mtim;
    for (size_t i = 0; i < COUNT_OF(segment->checked); i++)
        segment->checked[i] = 0;
}

/* Each user forgets the checks of files that were written since. */
static void begin_maps(struct block_source *source) {
    struct segments *segments = (struct segments *)source;
    pthread_mutex_lock(&segments->lock);
    segments->users++;
    each_mapped(segments, forget_if_changed);
    pthread_mutex_unlock(&segments->lock);
}

static void end_maps(struct block_source *source, uint64_t worth_keeping) {
    struct segments *segments = (struct segments *)source;
    pthread_mutex_lock(&segments->lock);
    if (--segments->users == 0 && segments->mapped > divide_up(worth_keeping, SEGMENT_BYTES) + 1)
        each_mapped(segments, unmap);
    pthread_mutex_unlock(&segments->lock);
}

static int open_segment(const struct segments *segments, uint32_t id, int *fd, struct error *err) {
    *fd = openat(segments->folder, segment_name(id).text, O_RDONLY | O_CLOEXEC);
    if (*fd < 0 && errno == ENOENT)
        return FAIL(err, CODE_DAMAGED, "%s is missing", segment_name(id).text);
    return *fd < 0 ? FAIL_ERRNO(err, "cannot open %s", segment_name(id).text) : CODE_OK;
}

int extent_check(const struct extent *extent, struct error *err) {
    if (extent->segment >= MAX_SEGMENTS ||
        !span_fits(extent->offset, extent->length, CHUNK_BYTES) ||
        !span_fits(extent_file_offset(extent), extent->length, SEGMENT_BYTES))
        return FAIL(err, CODE_DAMAGED, "the index points outside a segment");
    return CODE_OK;
}

static int fail_checksum(uint32_t id, uint64_t offset, struct error *err) {
    return FAIL(err, CODE_DAMAGED, "%s fails its checksum at byte %" PRIu64, segment_name(id).text,
                offset);
}

static int fail_unreadable(uint32_t id, uint64_t offset, struct error *err) {
    return FAIL(err, CODE_DAMAGED, "%s is truncated or unreadable at byte %" PRIu64,
                segment_name(id).text, offset);
}

static int map_file(const struct segments *segments, uint32_t id, struct segment *segment,
                    struct error *err) {
    int fd;
    TRY(open_segment(segments, id, &fd, err));
    struct stat file;
    void *base =
        fstat(fd, &file) ? MAP_FAILED : mmap(NULL, SEGMENT_BYTES, PROT_READ, MAP_SHARED, fd, 0);
    int code =
        base == MAP_FAILED ? FAIL_ERRNO(err, "cannot map %s", segment_name(id).text) : CODE_OK;
    close(fd);
    TRY(code);
    /* The kernel's own read-ahead would bring in pages that nobody sees arriving, and so checks. */
    madvise(base, SEGMENT_BYTES, MADV_RANDOM);
    segment->base = base;
    segment->modified = file.st_mtim;
    return CODE_OK;
}

static int map_locked(struct segments *segments, uint32_t id, struct error *err) {
    struct map_group *_Atomic *group = &segments->groups[id / SEGMENTS_PER_GROUP];
    if (find(segments, id))
        return CODE_OK;
    if (!*group)
        *group = calloc(1, sizeof(struct map_group));
    struct segment *segment = *group ? calloc(1, sizeof *segment) : NULL;
    if (!segment)
        return FAIL_MEMORY(err);
    int code = map_file(segments, id, segment, err);
    if (code == CODE_OK)
        (*group)->segments[id % SEGMENTS_PER_GROUP] = segment;
    else
        free(segment);
    segments->mapped += code == CODE_OK;
    return code;
}

static uint64_t page_bit(uint64_t page) {
    return (uint64_t)1 << (page % 64);
}

static bool is_checked(struct segment *segment, uint64_t page) {
    return segment->checked[page / 64] & page_bit(page);
}

/* Call before anything else reads these bytes of a file, which may bring them in unchecked. */
static void forget_checks(struct segments *segments, uint32_t id, uint64_t start, uint64_t size) {
    if (!find(segments, id))
        return;
    pthread_mutex_lock(&segments->lock);
    struct segment *segment = find(segments, id);
    uint64_t end = min_u64(start + size, SEGMENT_BYTES) / CHUNK_PAGE;
    for (uint64_t page = start / CHUNK_PAGE; segment && page < end; page++)
        segment->checked[page / 64] &= ~page_bit(page);
    pthread_mutex_unlock(&segments->lock);
}

/* `end` or more if there is none. */
static uint64_t next_unchecked(struct segment *segment, uint64_t page, uint64_t end) {
    for (; page < end; page = (page | 63) + 1) {
        uint64_t unchecked = ~segment->checked[page / 64] >> (page % 64);
        if (unchecked)
            return page + (uint64_t)__builtin_ctzll(unchecked);
    }
    return page;
}

/* Clears the marks of pages that have left memory. This comes before anything reads them in, so a
 * thread that finds them resident again also finds them unchecked. Returns true if any had left. */
static bool forget_evicted(struct segment *segment, uint64_t start, uint64_t end,
                           size_t system_page) {
    unsigned char resident[CHUNK_BYTES / CHUNK_PAGE + 2];
    bool known = mincore((void *)(segment->base + start), end - start, resident) == 0, any = false;
    unsigned char all = known;
    for (uint64_t i = 0, count = divide_up(end - start, system_page); known && i < count; i++)
        all &= resident[i];
    for (uint64_t i = 0, at = start; !all && at < end; i++, at += system_page) {
        if (known && (resident[i] & 1))
            continue;
        any = true;
        for (uint64_t page = at / CHUNK_PAGE; page < (at + system_page) / CHUNK_PAGE; page++)
            segment->checked[page / 64] &= ~page_bit(page);
    }
    return any;
}

static int verify(struct block_source *source, const struct extent *extent, struct error *err) {
    struct segments *segments = (struct segments *)source;
    struct segment *segment = find(segments, extent->segment);
    uint64_t end = divide_up(extent_file_offset(extent) + extent->length, CHUNK_PAGE);
    uint64_t first = next_unchecked(segment, extent_file_offset(extent) / CHUNK_PAGE, end);
    const uint8_t *sums = segment->base + extent->page * CHUNK_PAGE + CHUNK_SUMS_OFFSET;
    /* Threads share the marks, so each word of them is written once. */
    for (uint64_t page = first, checked = 0; page < end; page++) {
        uint64_t in_chunk = page - extent->page - 1, sum;
        memcpy(&sum, sums + in_chunk * sizeof sum, sizeof sum);
        if (!is_checked(segment, page) &&
            sum != chunk_page_sum(segment->base + page * CHUNK_PAGE, segments->seed,
                                  extent->segment, in_chunk))
            return fail_checksum(extent->segment, page * CHUNK_PAGE, err);
        checked |= page_bit(page);
        if (page % 64 == 63 || page + 1 == end) {
            segment->checked[page / 64] |= checked;
            checked = 0;
        }
    }
    return CODE_OK;
}

static int map_extent(struct block_source *source, const struct extent *extent,
                      _Atomic int *patience, bool *unverified, struct error *err) {
    uint64_t offset = extent_file_offset(extent);
    struct segments *segments = (struct segments *)source;
    TRY(extent_check(extent, err));
    if (!find(segments, extent->segment)) {
        pthread_mutex_lock(&segments->lock);
        int code = map_locked(segments, extent->segment, err);
        pthread_mutex_unlock(&segments->lock);
        TRY(code);
    }
    struct segment *segment = find(segments, extent->segment);

    size_t system_page = (size_t)getpagesize();
    uint64_t start = offset & ~(system_page - 1), stop = offset + extent->length;
    void *address = (void *)(segment->base + start);
    if (forget_evicted(segment, start, stop, system_page)) {
        if (atomic_fetch_sub(patience, PATIENCE_PER_WAIT) <= 0)
            return CODE_NOT_CACHED;
        madvise(address, stop - start, MADV_WILLNEED);
    } else if (*patience < FULL_PATIENCE) {
        ++*patience;
    }

    uint64_t end = divide_up(stop, CHUNK_PAGE);
    if (next_unchecked(segment, offset / CHUNK_PAGE, end) >= end)
        return CODE_OK;
    /* One call instead of a fault per page. Kernels before 5.14 lack it, and rely on the guard. */
    if (madvise(address, stop - start, MADV_POPULATE_READ) != 0 && errno != EINVAL)
        return fail_unreadable(extent->segment, offset, err);
    if (!unverified)
        return verify(source, extent, err);
    *unverified = true;
    return CODE_OK;
}

static void locate(struct block_source *source, const struct extent *extents, size_t count,
                   const uint8_t **addresses) {
    for (size_t i = 0; i < count; i++)
        addresses[i] = find((struct segments *)source, extents[i].segment)->base +
                       extent_file_offset(&extents[i]);
}

/* ---- Reading --------------------------------------------------------------------------------- */

static int open_file(struct segments *segments, struct block_reader *reader,
                     const struct extent *extent, struct error *err) {
    struct open_segment *file = &reader->file;
    if (file->source == &segments->source && file->id == extent->segment)
        return CODE_OK;
    block_reader_close_file(reader);
    TRY(open_segment(segments, extent->segment, &file->fd, err));
    posix_fadvise(file->fd, 0, 0, POSIX_FADV_RANDOM);
    file->source = &segments->source;
    file->id = extent->segment;
    file->is_direct = false;
    file->sums_page = file->prefetched_page = UINT32_MAX;
    return CODE_OK;
}

static int read_file(struct block_reader *reader, void *out, uint64_t size, uint64_t offset,
                     struct error *err) {
    struct open_segment *file = &reader->file;
    for (uint64_t done = 0; done < size;) {
        bool direct = block_reader_goes_direct(reader, size);
        if (direct != file->is_direct && fcntl(file->fd, F_SETFL, direct ? O_DIRECT : 0) == 0)
            file->is_direct = direct;
        ssize_t got = pread(file->fd, (uint8_t *)out + done, size - done, (off_t)(offset + done));
        if (got > 0)
            done += (uint64_t)got;
        else if (got < 0 && errno == EINVAL && direct)
            reader->bypass = false; /* The file system wants another alignment. */
        else if (got == 0 || errno == EIO)
            return fail_unreadable(file->id, offset + done, err);
        else if (errno != EINTR)
            return FAIL_ERRNO(err, "cannot read %s", segment_name(file->id).text);
    }
    return CODE_OK;
}

static int read_extent(struct block_source *source, struct block_reader *reader,
                       const struct extent *extent, uint8_t *pages, const uint8_t **bytes,
                       struct error *err) {
    struct segments *segments = (struct segments *)source;
    struct open_segment *file = &reader->file;
    TRY(extent_check(extent, err));
    reader->unreadable = true;
    TRY(open_file(segments, reader, extent, err));
    if (file->sums_page != extent->page) {
        file->sums_page = UINT32_MAX;
        TRY(read_file(reader, file->sums, sizeof file->sums,
                      extent->page * CHUNK_PAGE + CHUNK_SUMS_OFFSET, err));
        file->sums_page = extent->page;
    }
    uint64_t start = extent_pages_start(extent), size = extent_pages_size(extent);
    reader->bytes_read += size;
    forget_checks(segments, file->id, start, size);
    TRY(read_file(reader, pages, size, start, err));
    reader->unreadable = false;
    for (uint64_t at = 0, page = extent->offset / CHUNK_PAGE; at < size; at += CHUNK_PAGE, page++)
        if (file->sums[page] != chunk_page_sum(pages + at, segments->seed, file->id, page))
            return fail_checksum(file->id, start + at, err);
    *bytes = pages + extent->offset % CHUNK_PAGE;
    return CODE_OK;
}

static void advise(struct segments *segments, const struct open_segment *file, uint64_t start,
                   uint64_t size) {
    forget_checks(segments, file->id, start, size);
    posix_fadvise(file->fd, (off_t)start, (off_t)size, POSIX_FADV_WILLNEED);
}

static void prefetch(struct block_source *source, struct block_reader *reader,
                     const struct extent *extent) {
    struct segments *segments = (struct segments *)source;
    struct open_segment *file = &reader->file;
    if (extent_check(extent, NULL) != CODE_OK ||
        open_file(segments, reader, extent, NULL) != CODE_OK)
        return;
    if (extent->page != file->prefetched_page && extent->page != file->sums_page)
        advise(segments, file, extent->page * CHUNK_PAGE, CHUNK_PAGE);
    file->prefetched_page = extent->page;
    advise(segments, file, extent_pages_start(extent), extent_pages_size(extent));
}

static const struct segments *files(struct block_source *source, UNUSED struct extent *extent) {
    return (const struct segments *)source;
}

void segments_init(struct segments *segments, int folder, uint64_t seed) {
    static const struct block_source_ops ops = {.read = read_extent,
                                                .prefetch = prefetch,
                                                .map = map_extent,
                                                .locate = locate,
                                                .begin_maps = begin_maps,
                                                .end_maps = end_maps,
                                                .verify = verify,
                                                .files = files};
    segments->source.ops = &ops;
    segments->folder = folder;
    segments->seed = seed;
    pthread_mutex_init(&segments->lock, NULL);
}
