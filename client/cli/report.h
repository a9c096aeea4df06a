/* Prints a JSON array of objects as aligned columns. Text from the daemon is escaped. */
#pragma once

#include "proto/bounds.h"
#include "proto/text.h"

#include <jansson.h>
#include <stdio.h>

struct grid_column {
    const char *title;
    const char *key;
    /* Formats the value, and may look at the rest of the row. */
    struct phrase (*format)(const json_t *value, const json_t *row);
};

void grid_print(const json_t *rows, const struct grid_column *columns, size_t count);
#define GRID(rows, ...)                                            \
    do {                                                           \
        static const struct grid_column columns[] = {__VA_ARGS__}; \
        grid_print(rows, columns, COUNT_OF(columns));              \
    } while (0)

/* All of the text, however long. */
void grid_print_text(const char *text);

struct phrase grid_plain(const json_t *value, const json_t *row);
struct phrase grid_size(const json_t *value, const json_t *row);
struct phrase grid_text(const char *text);

static inline struct phrase plain(const json_t *object, const char *key) {
    return grid_plain(json_object_get(object, key), object);
}

static inline long long number(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

static inline void print_unlisted(long long count, const json_t *listed) {
    if (count > (long long)json_array_size(listed))
        printf("... and %lld more\n", count - (long long)json_array_size(listed));
}
