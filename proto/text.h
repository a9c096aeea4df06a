/* Checking users' text, and putting it and other values into messages. */
#pragma once

#include "proto/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Returned by value, so that `quote(name).text` can stand in an argument list. */
struct phrase {
    char text[320];
};

/* True for well-formed UTF-8 without NUL. */
bool text_is_utf8(const void *bytes, size_t size);

/* Copies as much of `bytes` as fits, spelling control characters and malformed UTF-8 as \xNN so
 * that the result is inert in a log or a terminal. Returns the input bytes consumed. */
size_t text_escape(char *out, size_t capacity, const void *bytes, size_t size);

/* Escaped, in single quotes, and cut with "..." when long. */
struct phrase quote(const char *text);
struct phrase quote_bytes(const void *bytes, size_t size);

/* Appends to a comma-separated list, which ends in "..." once it is full. */
void phrase_list_add(struct phrase *list, const char *item);

struct phrase phrase_size(uint64_t bytes);
struct phrase phrase_shape(const uint64_t *dims, size_t rank);
struct phrase phrase_hex(const uint8_t *bytes, size_t size);

/* Reads "8G", "8GiB", "1.5 gb" or a plain byte count. Units are powers of 1,024. */
bool text_parse_size(const char *text, uint64_t *bytes);

int text_check_dataset_name(const void *bytes, size_t size, struct error *err);
int text_check_field_name(const void *bytes, size_t size, struct error *err);
