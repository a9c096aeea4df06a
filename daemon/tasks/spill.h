/* Buckets of bytes in one unnamed file, for work that does not fit in memory. They are written side
 * by side, and then read one by one, in pages that each take one long write and one read. */
#pragma once

#include "proto/error.h"

#include <stddef.h>
#include <stdint.h>

struct spill;

/* While it is written it takes a page for each bucket, and while it is read one. Free it even on
 * failure. */
int spill_new(int folder, size_t buckets, size_t page_bytes, struct spill **out, struct error *err);
void spill_free(struct spill *spill);

int spill_write(struct spill *spill, size_t bucket, const void *bytes, size_t size,
                struct error *err);
int spill_end_writing(struct spill *spill, struct error *err);

/* Turns to a bucket's start, and gives its size. Read each only once: its disk is freed behind. */
uint64_t spill_open(struct spill *spill, size_t bucket);
int spill_read(struct spill *spill, void *bytes, size_t size, struct error *err);
