/* Packs one writer's payload into chunks, each field apart, and records where it went. */
#pragma once

#include "daemon/store/dataset.h"

struct packer;

int packer_new(struct dataset *dataset, struct packer **out, struct error *err);
void packer_free(struct packer *packer);

/* Announces the bytes that packer_write() will be given next. A row is split between chunks only
 * if it is larger than one. */
void packer_begin_field(struct packer *packer, size_t field, uint64_t bytes, uint64_t row_bytes);
int packer_write(struct packer *packer, const void *bytes, size_t size, struct error *err);

/* The number of extents so far. They are in the order in which their bytes came. */
size_t packer_extent_count(const struct packer *packer);
/* Makes all bytes so far durable. The extents stay valid until packer_reset(). */
int packer_sync(struct packer *packer, struct extent **extents, struct error *err);
void packer_reset(struct packer *packer);
