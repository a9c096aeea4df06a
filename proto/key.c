#include "proto/key.h"

#include "proto/bounds.h"

#include <endian.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define SIGN_BIT ((uint64_t)1 << 63)

void key_encode_integer(int64_t value, uint8_t bytes[INTEGER_KEY_BYTES]) {
    uint64_t word = htobe64((uint64_t)value ^ SIGN_BIT);
    memcpy(bytes, &word, sizeof word);
}

int64_t key_decode_integer(const uint8_t bytes[INTEGER_KEY_BYTES]) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return (int64_t)(be64toh(word) ^ SIGN_BIT);
}

int64_t key_after(int64_t next, struct key key) {
    int64_t taken = key_decode_integer(key.bytes);
    return taken < next ? next : taken + (taken < INT64_MAX);
}

int key_compare(struct key a, struct key b) {
    size_t common = min_u64(a.size, b.size);
    int order = common ? memcmp(a.bytes, b.bytes, common) : 0;
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

int key_order(const void *a, const void *b) {
    return key_compare(*(const struct key *)a, *(const struct key *)b);
}

int key_check(uint32_t kind, struct key key, struct error *err) {
    if (kind == KEY_INTEGER && key.size == INTEGER_KEY_BYTES)
        return CODE_OK;
    if (kind != KEY_STRING)
        return FAIL(err, CODE_INVALID, "a key must be a 64-bit integer or a string");
    if (key.size > MAX_KEY_BYTES)
        return FAIL(err, CODE_INVALID, "key %s has %zu bytes; the limit is %d",
                    key_phrase(kind, key).text, key.size, MAX_KEY_BYTES);
    if (!text_is_utf8(key.bytes, key.size))
        return FAIL(err, CODE_INVALID, "key %s must be UTF-8 without NUL",
                    key_phrase(kind, key).text);
    return CODE_OK;
}

struct phrase key_phrase(uint32_t kind, struct key key) {
    if (kind != KEY_INTEGER || key.size != INTEGER_KEY_BYTES)
        return quote_bytes(key.bytes, key.size);
    struct phrase out;
    snprintf(out.text, sizeof out.text, "%" PRId64, key_decode_integer(key.bytes));
    return out;
}

const char *key_kind_name(uint32_t kind) {
    return kind == KEY_INTEGER ? "integer" : "string";
}

bool key_list_pop(uint32_t kind, struct key *list, struct key *key) {
    if (list->size == 0)
        return false;
    size_t size =
        kind == KEY_INTEGER ? INTEGER_KEY_BYTES : strnlen((const char *)list->bytes, list->size);
    size_t taken = size + (kind != KEY_INTEGER);
    if (taken > list->size)
        return false;
    *key = (struct key){list->bytes, size};
    *list = (struct key){list->bytes + taken, list->size - taken};
    return true;
}
