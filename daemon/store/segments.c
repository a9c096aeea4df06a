#include "daemon/store/segments.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define PATIENCE_PER_WAIT 8

void segments_init(struct segments *segments, int folder, uint64_t seed) {
    segments->folder = folder;
    segments->seed = seed;
    pthread_mutex_init(&segments->lock, NULL);
}

static struct segment *find(struct segments *segments, uint32_t id) {
    struct shelf *shelf = segments->shelves[id / SEGMENTS_PER_SHELF];
    return shelf ? shelf->segments[id % SEGMENTS_PER_SHELF] : NULL;
}

static void each_mapped(struct segments *segments,
                        void (*visit)(struct segments *, uint32_t, struct segment *)) {
    for (uint32_t first = 0; first < MAX_SEGMENTS; first += SEGMENTS_PER_SHELF) {
        struct shelf *shelf = segments->shelves[first / SEGMENTS_PER_SHELF];
        for (uint32_t i = 0; shelf && i < SEGMENTS_PER_SHELF; i++)
            if (shelf->segments[i])
                visit(segments, first + i, shelf->segments[i]);
    }
}

static void unmap(struct segments *segments, uint32_t id, struct segment *segment) {
    if (!segments->borrowed)
        munmap((void *)segment->base, SEGMENT_BYTES);
    segments->shelves[id / SEGMENTS_PER_SHELF]->segments[id % SEGMENTS_PER_SHELF] = NULL;
    segments->mapped--;
    free(segment);
}

void segments_destroy(struct segments *segments) {
    each_mapped(segments, unmap);
    for (size_t i = 0; i < COUNT_OF(segments->shelves); i++)
        free(segments->shelves[i]);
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

static void begin_use(struct segments *segments) {
    pthread_mutex_lock(&segments->lock);
    segments->users++;
    each_mapped(segments, forget_if_changed);
    pthread_mutex_unlock(&segments->lock);
}

static void end_use(struct segments *segments, uint64_t worth_keeping) {
    pthread_mutex_lock(&segments->lock);
    if (--segments->users == 0 && segments->mapped > divide_up(worth_keeping, SEGMENT_BYTES) + 1)
        each_mapped(segments, unmap);
    pthread_mutex_unlock(&segments->lock);
}

void segments_set_routes(struct segments *segments, const struct route *routes, uint32_t count) {
    segments->routes = routes;
    segments->route_count = count;
}

void segments_begin_use(struct segments *segments) {
    begin_use(segments);
    for (uint32_t i = 0; i < segments->route_count; i++)
        if (segments->routes[i].id == 0)
            begin_use(segments->routes[i].segments);
}

void segments_end_use(struct segments *segments, uint64_t worth_keeping) {
    end_use(segments, worth_keeping);
    for (uint32_t i = 0; i < segments->route_count; i++)
        if (segments->routes[i].id == 0)
            end_use(segments->routes[i].segments, worth_keeping);
}

int segments_open_file(const struct segments *segments, uint32_t id, int *fd, struct error *err) {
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

int segments_fail_checksum(uint32_t id, uint64_t offset, struct error *err) {
    return FAIL(err, CODE_DAMAGED, "%s fails its checksum at byte %" PRIu64, segment_name(id).text,
                offset);
}

int segments_fail_unreadable(uint32_t id, uint64_t offset, struct error *err) {
    return FAIL(err, CODE_DAMAGED, "%s is truncated or unreadable at byte %" PRIu64,
                segment_name(id).text, offset);
}

static int map_file(const struct segments *segments, uint32_t id, struct segment *segment,
                    struct error *err) {
    int fd;
    TRY(segments_open_file(segments, id, &fd, err));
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

static int map_locked(struct segments *segments, uint32_t id, const void *memory,
                      struct error *err) {
    struct shelf *_Atomic *shelf = &segments->shelves[id / SEGMENTS_PER_SHELF];
    if (find(segments, id))
        return CODE_OK;
    if (!*shelf)
        *shelf = calloc(1, sizeof(struct shelf));
    struct segment *segment = *shelf ? calloc(1, sizeof *segment) : NULL;
    if (!segment)
        return FAIL_MEMORY(err);
    segment->base = memory;
    int code = memory ? CODE_OK : map_file(segments, id, segment, err);
    if (code == CODE_OK)
        (*shelf)->segments[id % SEGMENTS_PER_SHELF] = segment;
    else
        free(segment);
    segments->mapped += code == CODE_OK;
    return code;
}

int segments_borrow(struct segments *segments, const void *memory, struct error *err) {
    pthread_mutex_lock(&segments->lock);
    segments->borrowed = true;
    int code = map_locked(segments, 0, memory, err);
    pthread_mutex_unlock(&segments->lock);
    return code;
}

static uint64_t page_bit(uint64_t page) {
    return (uint64_t)1 << (page % 64);
}

static bool is_checked(struct segment *segment, uint64_t page) {
    return segment->checked[page / 64] & page_bit(page);
}

void segments_forget(struct segments *segments, uint32_t id, uint64_t start, uint64_t size) {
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

static int check_pages(struct segments *segments, struct segment *segment,
                       const struct extent *extent, uint64_t first, uint64_t end,
                       struct error *err) {
    const uint8_t *sums = segment->base + extent->page * CHUNK_PAGE + CHUNK_SUMS_OFFSET;
    for (uint64_t page = first; page < end; page++) {
        if (is_checked(segment, page))
            continue;
        uint64_t in_chunk = page - extent->page - 1, sum;
        memcpy(&sum, sums + in_chunk * sizeof sum, sizeof sum);
        if (sum != chunk_page_sum(segment->base + page * CHUNK_PAGE, segments->seed,
                                  extent->segment, in_chunk))
            return segments_fail_checksum(extent->segment, page * CHUNK_PAGE, err);
        segment->checked[page / 64] |= page_bit(page);
    }
    return CODE_OK;
}

static int admit(struct segments *segments, const struct extent *extent, _Atomic int *patience,
                 struct error *err) {
    uint64_t offset = extent_file_offset(extent);
    if (segments->borrowed)
        return CODE_OK;
    TRY(extent_check(extent, err));
    if (!find(segments, extent->segment)) {
        pthread_mutex_lock(&segments->lock);
        int code = map_locked(segments, extent->segment, NULL, err);
        pthread_mutex_unlock(&segments->lock);
        TRY(code);
    }
    struct segment *segment = find(segments, extent->segment);

    size_t system_page = (size_t)getpagesize();
    uint64_t start = offset & ~(system_page - 1), stop = offset + extent->length;
    void *address = (void *)(segment->base + start);
    if (forget_evicted(segment, start, stop, system_page)) {
        if (atomic_fetch_sub(patience, PATIENCE_PER_WAIT) <= 0)
            return FAIL(err, CODE_BUSY, "it is not in memory");
        madvise(address, stop - start, MADV_WILLNEED);
    } else if (*patience < FULL_PATIENCE) {
        ++*patience;
    }

    uint64_t end = divide_up(stop, CHUNK_PAGE);
    uint64_t first = next_unchecked(segment, offset / CHUNK_PAGE, end);
    if (first >= end)
        return CODE_OK;
    /* One call instead of a fault per page. Kernels before 5.14 lack it, and rely on the guard. */
    if (madvise(address, stop - start, MADV_POPULATE_READ) != 0 && errno != EINVAL)
        return segments_fail_unreadable(extent->segment, offset, err);
    return check_pages(segments, segment, extent, first, end, err);
}

int segments_admit(struct segments *segments, const struct extent *extent, _Atomic int *patience,
                   struct error *err) {
    struct route route = segments_route(segments, extent->segment);
    struct extent real = *extent;
    real.segment = route.id;
    return admit(route.segments, &real, patience, err);
}
