/* Packs one writer's payload into chunks, each field apart, and records where it went. */
#pragma once

#include "daemon/dataset/dataset.h"

struct packer;

int packer_new(struct dataset *dataset, struct packer **out, struct error *err);
/* `synced` says that nothing failed and all is durable, so another writer may fill the segment. */
void packer_free(struct packer *packer, bool synced);

/* Announces the bytes that packer_write() will be given next. A row is split between chunks only
 * if it is larger than one. */
void packer_begin_field(struct packer *packer, size_t field, uint64_t bytes, uint64_t row_bytes);
int packer_write(struct packer *packer, const void *bytes, size_t size, struct error *err);

/* The number of extents so far. They are in the order in which their bytes came. */
size_t packer_extent_count(const struct packer *packer);

/* Payload that is in the page cache, and perhaps not on disk. All zeros is none. */
struct written {
    struct buffer extents;
    bool unsynced;
    int fd;
    const struct packer *packer; /* Only to know it by, with the segment that it goes on in. */
    uint32_t segment;
};

/* Writes out the open chunks and hands over the extents, after which their count starts at 0. */
int packer_finish(struct packer *packer, struct written *written, struct error *err);

/* These need no packer, so any thread may call them. */
int written_sync(const struct written *written, const struct dataset *dataset, struct error *err);
void written_free(struct written *written);
