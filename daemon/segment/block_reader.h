/* One thread's reads from a block source. It joins neighbouring extents into one read, and has one
 * file open, so it costs the same on a dataset of any size. */
#pragma once

#include "daemon/segment/block_source.h"
#include "proto/buffer.h"

/* Bytes to fetch, and where to put them. `owner` is the caller's. */
struct read_request {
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

/* What remote.c does. */
struct scanned_bytes {
    const void *object;
    uint64_t offset;
    struct buffer bytes;
};

struct block_reader {
    const _Atomic bool *cancelled; /* If set, a wait for the network ends once this is true. */
    struct block_source *source;
    bool bypass;         /* Long reads go past the page cache. */
    uint64_t bytes_read; /* Of payload pages. */
    bool unreadable;     /* The last pages could not be read, so no checksum has judged them. */

    uint8_t *spare;
    struct extent last;
    bool prefetched; /* The rest of its chunk has been asked for. */
    struct open_segment file;
    struct scanned_bytes scanned;
};

/* Checksums and narrow fields share their pages with other reads, so the kernel may keep them. */
#define SHORTEST_DIRECT_READ (32 * KIB)

static inline bool block_reader_goes_direct(const struct block_reader *reader, uint64_t size) {
    return reader->bypass && size >= SHORTEST_DIRECT_READ;
}

/* All zeros is closed too. Opening again keeps the buffer, which only block_reader_close() frees.
 */
void block_reader_open(struct block_reader *reader, struct block_source *source, bool bypass);
void block_reader_close_file(struct block_reader *reader);
void block_reader_close(struct block_reader *reader);
int block_reader_need_spare(struct block_reader *reader, struct error *err);

/* `*bytes` is valid until the next call. Reading neighbours in turn makes it read ahead. */
int block_reader_get(struct block_reader *reader, const struct extent *extent,
                     const uint8_t **bytes, struct error *err);

/* Runs the requests in order, each group of neighbours as one read. After a failure, `*failed` is
 * the one at fault, if that is known.
 *
 * `frame`, unless NULL, is aligned memory of `room` bytes that may all be overwritten. If the first
 * request goes to `frame` plus its offset in a page, the disk writes its group there directly. */
int block_reader_run(struct block_reader *reader, const struct read_request *requests, size_t count,
                     uint8_t *frame, uint64_t room, const struct read_request **failed,
                     struct error *err);

/* Requests that one read serves. */
struct read_group {
    struct extent extent;
    size_t count;
    bool seamless; /* They have no gaps, on disk or where they go. */
};

/* The one that starts with the first request. */
struct read_group read_group_find(const struct read_request *requests, size_t count);
/* Copies the group's bytes to where its requests want them, unless they are there. */
void read_group_place(struct read_group group, const struct read_request *requests,
                      const uint8_t *bytes);

/* For qsort(): puts requests in their order on disk. */
int read_request_compare(const void *a, const void *b);
