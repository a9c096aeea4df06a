/* The block source of a dataset that is attached from a location. Its index lists the samples as
 * any other does, and each segment is a part, whose fields lie one after another. */
#pragma once

#include "daemon/dataset/dataset.h"
#include "daemon/remote/transfer.h"

#define REMOTE_READ_BYTES (8 * MIB)
#define PARTS_PER_GROUP 1024

struct remote {
    struct block_source blocks;
    struct dataset *dataset;
    struct fetcher fetcher;
    struct local_cache cache;
    pthread_mutex_t lock; /* Held to add to the next, which is read from the index on first use. */
    struct part *_Atomic *_Atomic groups[MAX_SEGMENTS / PARTS_PER_GROUP];
};

/* Call while the dataset is opened. Sets its `remote` and `blocks`. */
int remote_open(struct dataset *dataset, struct txn *txn, struct error *err);
void remote_close(struct remote *remote);
int remote_set_cache_size(struct remote *remote, uint64_t size, struct error *err);

int remote_put_part(struct txn *txn, uint32_t number, const Record__Part *part, struct error *err);

/* Where a part's field starts, if the one before starts at `address` and has this size. */
static inline uint64_t part_next_address(uint64_t address, uint64_t size) {
    return round_up(address + size, CHUNK_PAGE);
}

static inline struct extent part_extent(uint32_t part, uint64_t address, uint64_t length) {
    return (struct extent){part, (uint32_t)(address / CHUNK_PAGE), (uint32_t)(address % CHUNK_PAGE),
                           (uint32_t)length};
}

struct remote_report {
    char location[256]; /* Empty if the dataset is not remote. */
    uint64_t fetched_bytes, requests, fetch_ns, cache_bytes, cache_size, cache_read_bytes;
    bool has_fetcher;
};

void remote_report(struct remote *remote, struct remote_report *report);
