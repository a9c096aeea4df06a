/* Reads payload from segment files, and verifies every page each time. It maps nothing and has one
 * file open, so it costs the same on a dataset of any size. Use each from one thread at a time. */
#pragma once

#include "daemon/store/segments.h"

/* Bytes to fetch, and where to put them. `owner` is the caller's. */
struct errand {
    struct extent extent;
    uint8_t *to;
    uint64_t owner;
};

struct disk {
    struct segments *segments;
    bool bypass;         /* Long reads go past the page cache. */
    uint64_t bytes_read; /* Of payload pages. */
    bool unreadable;     /* The last pages could not be read, so no checksum has judged them. */

    int fd;
    struct route file; /* That `fd` is of. */
    bool is_direct;
    uint8_t *spare;
    struct extent last; /* With a length once `sums` are its chunk's. */
    bool foreseen;      /* The rest of that chunk has been asked for. */
    uint64_t sums[CHUNK_BYTES / CHUNK_PAGE];
};

/* All zeros is closed too. Opening again keeps the buffer, which only disk_close() frees. */
void disk_open(struct disk *disk, struct segments *segments, bool bypass);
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
