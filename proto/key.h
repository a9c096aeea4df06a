/* Sample keys, encoded so that comparing bytes gives key order: an integer is 8 big-endian bytes
 * with its sign bit flipped, and a string is its UTF-8. A key list is the keys one after another,
 * each string followed by a NUL. */
#pragma once

#include "proto/error.h"
#include "proto/text.h"

#include <stddef.h>
#include <stdint.h>

enum key_kind { KEY_NONE = 0, KEY_INTEGER = 1, KEY_STRING = 2 };

#define INTEGER_KEY_BYTES 8

struct key {
    const uint8_t *bytes;
    size_t size;
};

void key_encode_integer(int64_t value, uint8_t bytes[INTEGER_KEY_BYTES]);
int64_t key_decode_integer(const uint8_t bytes[INTEGER_KEY_BYTES]);
/* The next automatic key, once the integer `key` is taken too. */
int64_t key_after(int64_t next, struct key key);
int key_compare(struct key a, struct key b);
/* The same, for qsort() and tsearch(), of structs that start with a key. */
int key_order(const void *a, const void *b);
int key_check(uint32_t kind, struct key key, struct error *err);
struct phrase key_phrase(uint32_t kind, struct key key);
const char *key_kind_name(uint32_t kind);

/* Takes the first key off a list. False if the list is empty or ends in half a key. */
bool key_list_pop(uint32_t kind, struct key *list, struct key *key);
