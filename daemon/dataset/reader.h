/* Reading whole samples. Every byte is checked against its checksum on every read. */
#pragma once

#include "daemon/dataset/samples.h"
#include "daemon/segment/block_reader.h"

/* Fails with CODE_NOT_FOUND if the version has no such key. */
int reader_find(struct dataset *dataset, uint32_t key_kind, struct key key, uint64_t version,
                Record__Sample **record, struct error *err);

/* That failure, for a version or a view of it. */
int reader_no_key(const char *name, uint64_t version, bool is_view, uint32_t key_kind,
                  struct key key, struct error *err);

/* All that reading a sample's payload takes. */
struct payload {
    struct block_source *blocks;
    const struct schema *schema;
    const Record__Sample *record;
};

/* Copies the payload from `offset` on, until it ends or `*size` bytes are copied. Sets `*size`. */
int reader_copy(const struct payload *payload, uint64_t offset, void *out, uint64_t *size,
                struct error *err);

/* The same, of the payload as it is once its encoded fields are decoded. */
int reader_decode(const struct payload *payload, uint64_t offset, void *out, uint64_t *size,
                  struct error *err);

/* Checks the payload's checksums and the sample's hash. `reader` may be NULL. */
int reader_verify(struct dataset *dataset, struct block_reader *reader, struct key key,
                  const Record__Sample *record, struct error *err);

/* If `code` is CODE_DAMAGED, names the sample and the way out in the error. Returns `code`. */
int reader_blame(const char *name, const struct schema *schema, struct key key, int code,
                 struct error *err);
