/* A growable array of bytes or of structs. All zeros is an empty buffer. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct buffer {
    void *data;
    size_t size;
    size_t capacity;
};

#define BUFFER_COUNT(buffer, type) ((buffer).size / sizeof(type))

/* These return false when out of memory, and leave the buffer as it was. */
bool buffer_reserve(struct buffer *buffer, size_t more);
bool buffer_append(struct buffer *buffer, const void *bytes, size_t size);

void buffer_free(struct buffer *buffer);
