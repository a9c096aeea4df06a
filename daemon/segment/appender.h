/* Writes chunks to a new segment. Use each appender from one thread at a time. */
#pragma once

#include "daemon/segment/chunk.h"

struct appender;

/* `capacity` is at most SEGMENT_BYTES. The folder must outlive the appender. */
int appender_create(int folder, uint32_t segment, uint64_t dataset_seed, uint64_t capacity,
                    struct appender **out, struct error *err);
void appender_close(struct appender *appender);

uint32_t appender_segment(const struct appender *appender);
uint64_t appender_size(const struct appender *appender);
bool appender_has_room(const struct appender *appender);
/* False if its file has been deleted, replaced or cut, so that what it wrote would be lost. */
bool appender_is_in_place(const struct appender *appender);
/* Stores 1 to CHUNK_BYTES bytes as a chunk, and sets the extent's segment and page. */
int appender_append(struct appender *appender, const void *bytes, size_t size, struct extent *where,
                    struct error *err);
/* Makes every chunk so far durable. After any failure, only close the appender. */
int appender_sync(struct appender *appender, struct error *err);
/* A descriptor for syncing from another thread, or -1. It is no dup(): the kernel reports a failed
 * write once to each opening of a file, and both threads must hear of it. */
int appender_reopen(const struct appender *appender);
