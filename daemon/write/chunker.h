/* Packs one writer's payload into chunks, each field apart, and records where it went. */
#pragma once

#include "daemon/dataset/dataset.h"

struct chunker;

int chunker_new(struct dataset *dataset, struct chunker **out, struct error *err);
/* `synced` says that nothing failed and all is durable, so another writer may fill the segment. */
void chunker_free(struct chunker *chunker, bool synced);

/* Announces the bytes that chunker_write() will be given next. A row is split between chunks only
 * if it is larger than one. */
void chunker_begin_field(struct chunker *chunker, size_t field, uint64_t bytes, uint64_t row_bytes);
int chunker_write(struct chunker *chunker, const void *bytes, size_t size, struct error *err);

/* The number of extents so far. They are in the order in which their bytes came. */
size_t chunker_extent_count(const struct chunker *chunker);

/* Payload that is in the page cache, and perhaps not on disk. All zeros is none. */
struct written {
    struct buffer extents;
    bool unsynced;
    int fd;
    const struct chunker *chunker; /* Only to know it by, with the segment that it goes on in. */
    uint32_t segment;
};

/* Writes out the open chunks and hands over the extents, after which their count starts at 0. */
int chunker_finish(struct chunker *chunker, struct written *written, struct error *err);

/* These need no chunker, so any thread may call them. */
int written_sync(const struct written *written, const struct dataset *dataset, struct error *err);
void written_free(struct written *written);
