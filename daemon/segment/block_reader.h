/* One thread's reads from a block source. It joins neighbouring extents into one read, and has one
 * file open, so it costs the same on a dataset of any size. */
#pragma once

#include "daemon/segment/block_source.h"

/* Bytes to fetch, and where to put them. `owner` is the caller's. */
struct errand {
    struct extent extent;
    uint8_t *to;
    uint64_t owner;
};

/* What segments.c keeps between reads. */
struct open_segment {
    const struct block_source *source; /* NULL for none. */
    uint32_t id;
    int fd;
    bool is_direct;
    uint32_t sums_page, prefetched_page; /* Of chunks. */
    uint64_t sums[CHUNK_BYTES / CHUNK_PAGE];
};

struct disk {
    struct block_source *source;
    bool bypass;         /* Long reads go past the page cache. */
    uint64_t bytes_read; /* Of payload pages. */
    bool unreadable;     /* The last pages could not be read, so no checksum has judged them. */

    uint8_t *spare;
    struct extent last;
    bool prefetched; /* The rest of its chunk has been asked for. */
    struct open_segment file;
};

/* Checksums and narrow fields share their pages with other reads, so the kernel may keep them. */
static inline bool disk_goes_direct(const struct disk *disk, uint64_t size) {
    return disk->bypass && size >= 32 * KIB;
}

/* All zeros is closed too. Opening again keeps the buffer, which only disk_close() frees. */
void disk_open(struct disk *disk, struct block_source *source, bool bypass);
void disk_close_file(struct disk *disk);
void disk_close(struct disk *disk);

/* `*bytes` is valid until the next call. Reading neighbours in turn makes it read ahead. */
int disk_view(struct disk *disk, const struct extent *extent, const uint8_t **bytes,
              struct error *err);

/* Runs the errands in order, each group of neighbours as one read. After a failure, `*failed` is
 * the one at fault.
 *
 * `frame`, unless NULL, is aligned memory of `room` bytes that may all be overwritten. If the first
 * errand goes to `frame` plus its offset in a page, the disk writes its group there directly. */
int disk_run(struct disk *disk, const struct errand *errands, size_t count, uint8_t *frame,
             uint64_t room, const struct errand **failed, struct error *err);

/* For qsort(): puts errands in their order on disk. */
int errand_compare(const void *a, const void *b);
