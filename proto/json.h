#pragma once

#include <jansson.h>
#include <stdlib.h>

/* As json_dumps(), which in Jansson 2.14 drops part of a key, and goes on, if its buffer cannot
 * grow. Gives text to free(), or NULL. */
static inline char *json_to_text(const json_t *value, size_t flags) {
    size_t size = json_dumpb(value, NULL, 0, flags);
    char *text = size ? calloc(size + 1, 1) : NULL;
    if (text && json_dumpb(value, text, size, flags) == size)
        return text;
    free(text);
    return NULL;
}
