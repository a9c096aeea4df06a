#include "proto/hash.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>
#ifdef HAVE_XXH_DISPATCH
#include <xxh_x86dispatch.h> /* Swaps the calls below for ones that pick AVX2 at run time. */
#endif

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are stored little-endian");

static struct hash canonical(XXH128_hash_t value) {
    XXH128_canonical_t form;
    XXH128_canonicalFromHash(&form, value);
    return hash_load(form.digest, sizeof form.digest);
}

uint64_t hash_checksum(const void *bytes, size_t size, uint64_t seed) {
    /* XXH3's own seeding derives a 192-byte secret on every call, which a 4 KiB page notices. */
    return XXH3_64bits(bytes, size) ^ seed;
}

uint64_t hash_seeded(const void *bytes, size_t size, uint64_t seed) {
    return XXH3_64bits_withSeed(bytes, size, seed);
}

struct hash hash_bytes(const void *bytes, size_t size) {
    return canonical(XXH3_128bits(bytes, size));
}

bool hash_equal(struct hash a, struct hash b) {
    return memcmp(a.bytes, b.bytes, HASH_BYTES) == 0;
}

static struct hash add_with_carry(struct hash a, struct hash b, unsigned invert, unsigned carry) {
    for (size_t i = HASH_BYTES; i-- > 0; carry >>= 8) {
        carry += a.bytes[i] + (b.bytes[i] ^ invert);
        a.bytes[i] = (uint8_t)carry;
    }
    return a;
}

struct hash hash_add(struct hash a, struct hash b) {
    return add_with_carry(a, b, 0, 0);
}

struct hash hash_subtract(struct hash a, struct hash b) {
    return add_with_carry(a, b, 0xff, 1);
}

struct hash hash_load(const uint8_t *bytes, size_t size) {
    struct hash hash = {{0}};
    if (size == HASH_BYTES)
        memcpy(hash.bytes, bytes, size);
    return hash;
}

struct hasher *hasher_new(void) {
    return (struct hasher *)XXH3_createState();
}

void hasher_free(struct hasher *hasher) {
    XXH3_freeState((XXH3_state_t *)hasher);
}

void hasher_update(struct hasher *hasher, const void *bytes, size_t size) {
    if (size)
        XXH3_128bits_update((XXH3_state_t *)hasher, bytes, size);
}

static void update_number(struct hasher *hasher, uint64_t number) {
    hasher_update(hasher, &number, sizeof number);
}

static void update_text(struct hasher *hasher, const void *bytes, size_t size) {
    update_number(hasher, size);
    hasher_update(hasher, bytes, size);
}

void hasher_begin_sample(struct hasher *hasher, uint32_t key_kind, struct key key, const void *meta,
                         size_t meta_size) {
    XXH3_128bits_reset((XXH3_state_t *)hasher);
    update_number(hasher, key_kind);
    update_text(hasher, key.bytes, key.size);
    update_text(hasher, meta, meta_size);
}

void hasher_begin_field(struct hasher *hasher, const char *name, uint32_t dtype,
                        const uint64_t *dims, size_t rank) {
    update_text(hasher, name, strlen(name));
    update_number(hasher, dtype);
    update_text(hasher, dims, rank * sizeof *dims);
}

struct hash hasher_finish(struct hasher *hasher) {
    return canonical(XXH3_128bits_digest((XXH3_state_t *)hasher));
}

bool hash_parse(const char *text, struct hash *hash) {
    if (!text || strlen(text) != 2 * sizeof hash->bytes || text[strspn(text, "0123456789abcdef")])
        return false;
    for (size_t i = 0; i < HASH_BYTES; i++)
        hash->bytes[i] = (uint8_t)strtoul((char[]){text[2 * i], text[2 * i + 1], '\0'}, NULL, 16);
    return true;
}
