#include "proto/buffer.h"

#include "proto/bounds.h"

#include <stdlib.h>
#include <string.h>

bool buffer_reserve(struct buffer *buffer, size_t more) {
    if (buffer->data && more <= buffer->capacity - buffer->size)
        return true;
    size_t capacity = max_u64(max_u64(buffer->size + more, 64), 2 * buffer->capacity);
    void *data = realloc(buffer->data, capacity);
    if (!data)
        return false;
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

bool buffer_append(struct buffer *buffer, const void *bytes, size_t size) {
    if (!buffer_reserve(buffer, size))
        return false;
    if (size)
        memcpy((uint8_t *)buffer->data + buffer->size, bytes, size);
    buffer->size += size;
    return true;
}

void buffer_free(struct buffer *buffer) {
    free(buffer->data);
    *buffer = (struct buffer){0};
}
