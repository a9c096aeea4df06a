/* XXH3 hashes, and the sample hash that digests are summed from.
 *
 * A sample's hash covers its key and meta, then each field's name, dtype, shape and bytes, with
 * fields in the byte order of their names. Numbers are 8 little-endian bytes, and text follows
 * its length. encoding.h says how an encoded field differs. Changing any of this changes every
 * digest. */
#pragma once

#include "proto/key.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define HASH_BYTES 16

/* A 128-bit number, most significant byte first. */
struct hash {
    uint8_t bytes[HASH_BYTES];
};

uint64_t hash_checksum(const void *bytes, size_t size, uint64_t seed);
/* XXH3-64 with its own seeding, as other programs compute it. */
uint64_t hash_seeded(const void *bytes, size_t size, uint64_t seed);
struct hash hash_bytes(const void *bytes, size_t size);
bool hash_equal(struct hash a, struct hash b);
/* Sum and difference modulo 2^128. */
struct hash hash_add(struct hash a, struct hash b);
struct hash hash_subtract(struct hash a, struct hash b);
/* All zeros unless `size` is HASH_BYTES. */
struct hash hash_load(const uint8_t *bytes, size_t size);

/* False unless `text` is 32 hexadecimal digits in lower case. */
bool hash_parse(const char *text, struct hash *hash);

struct hasher;
struct hasher *hasher_new(void);
void hasher_free(struct hasher *hasher);
void hasher_begin_sample(struct hasher *hasher, uint32_t key_kind, struct key key, const void *meta,
                         size_t meta_size);
void hasher_begin_field(struct hasher *hasher, const char *name, uint32_t dtype,
                        const uint64_t *dims, size_t rank);
void hasher_update(struct hasher *hasher, const void *bytes, size_t size);
struct hash hasher_finish(struct hasher *hasher);
