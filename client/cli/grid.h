/* Prints a JSON array of objects as aligned columns. Text from the daemon is escaped. */
#pragma once

#include "proto/text.h"

#include <jansson.h>

struct grid_column {
    const char *title;
    const char *key;
    /* Formats the value, and may look at the rest of the row. */
    struct phrase (*format)(const json_t *value, const json_t *row);
};

void grid_print(const json_t *rows, const struct grid_column *columns, size_t count);
/* All of the text, however long. */
void grid_print_text(const char *text);

struct phrase grid_plain(const json_t *value, const json_t *row);
struct phrase grid_size(const json_t *value, const json_t *row);
