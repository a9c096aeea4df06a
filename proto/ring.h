/* The layout of a stream's ring: this header, then equal slots that each hold one batch.
 *
 * The daemon fills a slot whose `ticket` is 0 and numbers it. The client takes tickets in order,
 * marks the slot as leased, and sets it back to 0 when its last view of the batch is gone. Slots
 * come back in any order.
 *
 * Neither side spins. One that is about to sleep sets its flag, looks once more, and then waits on
 * the bell, a socket pair; the other rings only if it finds that flag set. All of this memory is
 * the client's to write, so the daemon keeps its own state and only reads hints from here. */
#pragma once

#include "proto/bounds.h"
#include "proto/error.h"

#include <assert.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#define RING_MAX_SLOTS 32
#define RING_HEADER_BYTES 65536
#define RING_LEASED UINT64_MAX

/* These equal the public latentd_path and latentd_replica_role. Only append. */
enum path_kind { PATH_HOST, PATH_PINNED, PATH_PAGEABLE, PATH_BLOCKING };
enum replica_role { REPLICA_READS, REPLICA_SENDS, REPLICA_RECEIVES };

static inline const char *path_name(uint64_t path) {
    static const char *const names[] = {"host", "pinned", "pageable", "blocking"};
    return path <= PATH_BLOCKING ? names[path] : "unknown";
}

static inline const char *replica_role_name(uint32_t role) {
    return role == REPLICA_SENDS ? "sends" : role == REPLICA_RECEIVES ? "receives" : "reads";
}

/* What keeps a stream from going faster. Only append. */
enum bottleneck {
    BOTTLENECK_TRAINER,
    BOTTLENECK_THREADS,
    BOTTLENECK_DISK,
    BOTTLENECK_MEMORY,
    BOTTLENECK_PRODUCER,
    BOTTLENECK_NETWORK
};

static inline const char *bottleneck_name(uint64_t bottleneck) {
    static const char *const names[] = {"trainer", "threads",  "disk",
                                        "memory",  "producer", "network"};
    return bottleneck <= BOTTLENECK_NETWORK ? names[bottleneck] : "unknown";
}

struct ring_slot {
    _Atomic uint64_t ticket; /* Counts from 1 and never repeats, even after a seek. */
    uint64_t epoch;
    uint64_t step;
    uint64_t rows;
    uint64_t valid;
    uint64_t global_valid;
    uint64_t overflowed; /* 1 if a cast made an infinity of a finite value. */
    uint64_t reserved;
};

struct ring_header {
    _Atomic uint32_t client_sleeps;
    uint32_t reserved_a[15];
    _Atomic uint32_t daemon_sleeps;
    uint32_t reserved_b[15];

    /* The client's progress, for `latentctl status`. */
    _Atomic uint64_t epoch;
    _Atomic uint64_t step;
    _Atomic uint64_t batches;
    _Atomic uint64_t waited_ns;
    _Atomic uint64_t path;
    uint64_t reserved_c[3];

    _Atomic uint64_t bottleneck; /* As the daemon saw it at its last batch. */
    _Atomic uint64_t awaited;    /* 1 more than the step that waits for a producer, or 0. */
    uint64_t reserved_d[6];

    struct ring_slot slots[RING_MAX_SLOTS];
    /* A slot whose error has a code holds no batch. */
    struct error errors[RING_MAX_SLOTS];
};

/* As mmap(), but at an address where the kernel can map huge pages whole. */
static inline void *ring_map(int fd, size_t size) {
    char *area = mmap(NULL, size + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (area == MAP_FAILED)
        return MAP_FAILED;
    size_t before = -(uintptr_t)area % HUGE_PAGE;
    size_t end = before + round_up(size, (size_t)getpagesize());
    void *base = mmap(area + before, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0);
    if (base == MAP_FAILED) {
        munmap(area, size + HUGE_PAGE);
        return MAP_FAILED;
    }
    if (before)
        munmap(area, before);
    munmap(area + end, HUGE_PAGE - before);
    return base;
}

static_assert(sizeof(struct ring_slot) == 64, "the ring layout is part of the protocol");
static_assert(offsetof(struct ring_header, slots) == 256,
              "the ring layout is part of the protocol");
static_assert(sizeof(struct error) == 1024, "the ring layout is part of the protocol");
static_assert(sizeof(struct ring_header) <= RING_HEADER_BYTES, "slots follow the header");
