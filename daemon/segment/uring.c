/* A chunk's checksums serve eight blocks, at different times. So they come through the page cache,
 * on a second descriptor, and the disk is asked for them once while there is room to keep them. */
#include "daemon/segment/uring.h"

#include "daemon/segment/segments.h"

#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ENTRIES 512
#define SHORTEST_AVERAGE (16 * KIB) /* Shorter reads share pages, so the page cache helps them. */
#define IS_SUMS 1                   /* Added to a group's address, in a completion. */

struct open_file {
    const struct segments *segments; /* NULL for none. */
    uint32_t id;
    int direct, buffered; /* -1 if it could not be opened. */
};

struct uring {
    struct io_uring ring;
    unsigned pending;
    bool has_buffers;
    unsigned file_count;
    struct open_file files[];
};

bool uring_is_allowed(void) {
    struct io_uring ring;
    if (io_uring_queue_init(1, &ring, 0) != 0)
        return false;
    io_uring_prep_nop(io_uring_get_sqe(&ring));
    /* Linux 5.7 brought this feature, and has all that is needed. */
    bool allowed = ring.features & IORING_FEAT_FAST_POLL && io_uring_submit(&ring) == 1;
    io_uring_queue_exit(&ring);
    return allowed;
}

struct uring *uring_open(unsigned files) {
    struct uring *uring = calloc(1, sizeof *uring + files * sizeof *uring->files);
    /* From Linux 6.1, completions need not interrupt the thread one by one. */
    const unsigned deferred = IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN;
    if (!uring || (io_uring_queue_init(ENTRIES, &uring->ring, deferred) != 0 &&
                   io_uring_queue_init(ENTRIES, &uring->ring, 0) != 0)) {
        free(uring);
        return NULL;
    }
    uring->has_buffers = io_uring_register_buffers_sparse(&uring->ring, URING_BUFFERS) == 0;
    uring->file_count = files;
    return uring;
}

static void submit(struct uring *uring, unsigned awaited) {
    for (int result; (result = io_uring_submit_and_wait(&uring->ring, awaited)) < 0 ||
                     io_uring_sq_ready(&uring->ring);)
        if (result < 0 && result != -EINTR)
            usleep(1000); /* The kernel is short of memory. */
}

/* A read that has been submitted keeps its file. */
static void close_file(struct uring *uring, struct open_file *file) {
    if (file->segments && io_uring_sq_ready(&uring->ring))
        submit(uring, 0);
    if (file->segments && file->direct >= 0)
        close(file->direct);
    if (file->segments && file->buffered >= 0)
        close(file->buffered);
    file->segments = NULL;
}

void uring_close_files(struct uring *uring) {
    for (unsigned i = 0; i < uring->file_count; i++)
        close_file(uring, &uring->files[i]);
}

void uring_close(struct uring *uring) {
    uring_close_files(uring);
    io_uring_queue_exit(&uring->ring);
    free(uring);
}

/* NULL if it cannot be read directly. */
static const struct open_file *open_file(struct uring *uring, const struct segments *segments,
                                         uint32_t id) {
    struct open_file *file = &uring->files[(segments->seed + id) % uring->file_count];
    if (file->segments != segments || file->id != id) {
        struct path name = segment_name(id);
        close_file(uring, file);
        *file = (struct open_file){
            segments, id, openat(segments->folder, name.text, O_RDONLY | O_CLOEXEC | O_DIRECT),
            openat(segments->folder, name.text, O_RDONLY | O_CLOEXEC)};
        if (file->buffered >= 0)
            posix_fadvise(file->buffered, 0, 0, POSIX_FADV_RANDOM);
    }
    return file->direct >= 0 && file->buffered >= 0 ? file : NULL;
}

bool uring_register(struct uring *uring, unsigned buffer, void *base, size_t size) {
    struct iovec memory = {base, base ? size : 0};
    __u64 tag = 0;
    return uring->has_buffers &&
           io_uring_register_buffers_update_tag(&uring->ring, buffer, &memory, &tag, 1) == 1;
}

bool uring_has_room(const struct uring *uring) {
    return uring->pending + 2 * URING_MOST_GROUPS <= ENTRIES;
}

static uint64_t sums_size(const struct extent *extent) {
    return extent_pages_size(extent) / CHUNK_PAGE * sizeof(uint64_t);
}

/* A group lands in the frame if its bytes then lie where they belong, and its pages are its own.
 * The others are copied in once all have come. Gives the room that those need, or UINT64_MAX. */
static uint64_t find_groups(struct uring_read *read) {
    uint64_t spare = 0, taken = 0;
    read->group_count = 0;
    read->bytes_read = 0;
    for (size_t done = 0; done < read->count;) {
        if (read->group_count == URING_MOST_GROUPS)
            return UINT64_MAX;
        struct read_group group = read_group_find(read->requests + done, read->count - done);
        struct extent own = group.extent;
        const struct block_source_ops *ops = read->source->ops;
        const struct segments *segments = ops->files ? ops->files(read->source, &own) : NULL;
        if (!segments || extent_check(&own, NULL) != CODE_OK)
            return UINT64_MAX;
        uint64_t at = (uint64_t)(read->requests[done].to - read->frame);
        uint64_t start = at - at % CHUNK_PAGE, size = extent_pages_size(&own);
        bool in_place = group.seamless && at % CHUNK_PAGE == own.offset % CHUNK_PAGE &&
                        start >= taken && start + size <= read->room;
        read->groups[read->group_count++] = (struct uring_group){
            read, group, segments, own.segment, in_place ? read->frame + start : NULL, NULL};
        taken = in_place ? start + size : taken;
        spare += in_place ? 0 : size;
        read->bytes_read += size;
        done += group.count;
    }
    bool is_worth_it = read->group_count && read->bytes_read <= 2 * read->room &&
                       read->bytes_read / read->group_count >= SHORTEST_AVERAGE;
    return is_worth_it ? spare : UINT64_MAX;
}

static bool need_spare(struct uring_read *read, uint64_t bytes) {
    if (bytes > read->spare_bytes) {
        free(read->spare);
        read->spare_bytes = round_up(bytes, 64 * KIB);
        if (!(read->spare = aligned_alloc(CHUNK_PAGE, read->spare_bytes)))
            read->spare_bytes = 0;
    }
    return read->spare != NULL;
}

static void queue_group(struct uring *uring, const struct open_file *file,
                        struct uring_group *group, int buffer) {
    const struct extent *extent = &group->group.extent;
    struct io_uring_sqe *entry = io_uring_get_sqe(&uring->ring);
    io_uring_prep_read(entry, file->buffered, group->sums, (unsigned)sums_size(extent),
                       extent->page * CHUNK_PAGE + CHUNK_SUMS_OFFSET +
                           extent->offset / CHUNK_PAGE * sizeof(uint64_t));
    io_uring_sqe_set_data(entry, (char *)group + IS_SUMS);
    entry = io_uring_get_sqe(&uring->ring);
    unsigned size = (unsigned)extent_pages_size(extent);
    if (buffer >= 0)
        io_uring_prep_read_fixed(entry, file->direct, group->pages, size,
                                 extent_pages_start(extent), buffer);
    else
        io_uring_prep_read(entry, file->direct, group->pages, size, extent_pages_start(extent));
    io_uring_sqe_set_data(entry, group);
    group->read->pending += 2;
    uring->pending += 2;
}

bool uring_start(struct uring *uring, struct uring_read *read) {
    uint64_t spare = find_groups(read);
    if (spare == UINT64_MAX ||
        !need_spare(read, spare + read->bytes_read / CHUNK_PAGE * sizeof(uint64_t)))
        return false;
    uint8_t *pages = read->spare;
    uint64_t *sums = (uint64_t *)(read->spare + spare);
    read->failed = false;
    for (unsigned i = 0; i < read->group_count && !read->failed; i++) {
        struct uring_group *group = &read->groups[i];
        const struct open_file *file = open_file(uring, group->segments, group->segment);
        uint64_t size = extent_pages_size(&group->group.extent);
        int buffer = group->pages ? read->buffer : -1;
        if (!group->pages) {
            group->pages = pages;
            pages += size;
        }
        group->sums = sums;
        sums += size / CHUNK_PAGE;
        if (file)
            queue_group(uring, file, group, buffer);
        read->failed = !file;
    }
    return read->pending > 0;
}

static bool is_intact(const struct uring_group *group) {
    const struct extent *extent = &group->group.extent;
    for (uint64_t i = 0; i < extent_pages_size(extent) / CHUNK_PAGE; i++)
        if (group->sums[i] != chunk_page_sum(group->pages + i * CHUNK_PAGE, group->segments->seed,
                                             group->segment, extent->offset / CHUNK_PAGE + i))
            return false;
    return true;
}

/* A copy may cover the margins of another group's pages, so all are verified first. */
static void finish(struct uring_read *read) {
    for (unsigned i = 0; i < read->group_count && !read->failed; i++)
        read->failed = !is_intact(&read->groups[i]);
    const struct read_request *requests = read->requests;
    for (unsigned i = 0; i < read->group_count && !read->failed; i++) {
        const struct uring_group *group = &read->groups[i];
        read_group_place(group->group, requests,
                         group->pages + group->group.extent.offset % CHUNK_PAGE);
        requests += group->group.count;
    }
}

static struct uring_read *take_completion(const struct io_uring_cqe *completion) {
    char *tag = io_uring_cqe_get_data(completion);
    bool is_sums = (uintptr_t)tag & IS_SUMS;
    const struct uring_group *group = (const struct uring_group *)(tag - is_sums);
    const struct extent *extent = &group->group.extent;
    group->read->failed |=
        completion->res != (int)(is_sums ? sums_size(extent) : extent_pages_size(extent));
    return --group->read->pending ? NULL : group->read;
}

size_t uring_wait(struct uring *uring, size_t least, struct uring_read **ended) {
    size_t count = 0;
    while (count < least) {
        submit(uring, (unsigned)(least - count));
        for (struct io_uring_cqe *completion;
             io_uring_cq_ready(&uring->ring) && io_uring_peek_cqe(&uring->ring, &completion) == 0;
             uring->pending--) {
            struct uring_read *read = take_completion(completion);
            io_uring_cqe_seen(&uring->ring, completion);
            if (read)
                finish(ended[count++] = read);
        }
    }
    return count;
}

void uring_read_destroy(struct uring_read *read) {
    free(read->spare);
}
