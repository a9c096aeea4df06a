/* One thread's direct reads of segment files through io_uring, many at a time.
 *
 * It is only a faster way to succeed. What it cannot read, or finds damaged, goes to a block
 * reader, which says why. */
#pragma once

#include "daemon/segment/block_reader.h"

#define URING_BUFFERS 256 /* Kernels before 6.12 take quadratic time to register more. */
#define URING_MOST_GROUPS 40

struct uring;

/* One read of the disk, with its checksums. */
struct uring_group {
    struct uring_read *read;
    struct read_group group;
    const struct segments *segments;
    uint32_t segment;
    uint8_t *pages;
    uint64_t *sums;
};

/* As the arguments of block_reader_run(). It starts as zeros, and may be used again. */
struct uring_read {
    struct block_source *source;
    const struct read_request *requests;
    size_t count;
    uint8_t *frame;
    uint64_t room;
    int buffer; /* The registered one that has the frame, or -1. */

    bool failed;
    uint64_t bytes_read;

    unsigned pending, group_count;
    struct uring_group groups[URING_MOST_GROUPS];
    uint8_t *spare; /* For the checksums, and groups that cannot land in the frame. */
    uint64_t spare_bytes;
};

/* False if the kernel is too old, or forbids it. */
bool uring_is_allowed(void);

/* It keeps up to `files` segments open, with two descriptors each. NULL on failure. Only the
 * calling thread may use it. */
struct uring *uring_open(unsigned files);
/* No read may be running. */
void uring_close(struct uring *uring);
void uring_close_files(struct uring *uring);

/* Locks memory for the disk, which saves doing so for each read; or with NULL, lets it go. False if
 * the limit on locked memory does not allow it. */
bool uring_register(struct uring *uring, unsigned buffer, void *base, size_t size);

bool uring_has_room(const struct uring *uring);
/* False if the requests are too scattered, or cannot be read this way. */
bool uring_start(struct uring *uring, struct uring_read *read);
/* Waits until at least `least` reads have ended, and lists all that have, verified. */
size_t uring_wait(struct uring *uring, size_t least, struct uring_read **ended);

void uring_read_destroy(struct uring_read *read);
