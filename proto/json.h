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

/* Takes over both, and gives the longer list. NULL if either is, or when out of memory. */
static inline json_t *json_appended(json_t *list, json_t *item) {
    if (json_array_append_new(list, item) == 0)
        return list;
    json_decref(list);
    return NULL;
}
