/* Each command makes a JSON report, and can print it for people. Text from the daemon is escaped.
 */
#pragma once

#include "client/lib/core/public.h"
#include "proto/bounds.h"
#include "proto/text.h"

#include <stdio.h>

typedef void report_printer(const json_t *report);

struct table_column {
    const char *title;
    const char *key;
    /* Formats the value, and may look at the rest of the row. */
    struct phrase (*format)(const json_t *value, const json_t *row);
};

/* Prints an array of objects. Columns past the 80th character go on in another table below, which
 * repeats the first `keys` of them. */
void print_table(const json_t *rows, size_t keys, const struct table_column *columns, size_t count);
#define TABLE(rows, keys, ...)                                      \
    do {                                                            \
        static const struct table_column columns[] = {__VA_ARGS__}; \
        print_table(rows, keys, columns, COUNT_OF(columns));        \
    } while (0)

/* All of the text, however long. */
void print_escaped(const char *text);
/* Ends a line that has reached `indent`. Words past the 80th character go on below, at `indent`. */
void print_wrapped(const char *text, size_t indent);

struct phrase format_plain(const json_t *value, const json_t *row);
struct phrase format_size(const json_t *value, const json_t *row);
struct phrase format_text(const char *text);

static inline struct phrase plain(const json_t *object, const char *key) {
    return format_plain(json_object_get(object, key), object);
}

static inline long long number(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

static inline double real(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

static inline struct phrase sized(const json_t *object, const char *key) {
    return format_size(json_object_get(object, key), object);
}

static inline void print_unlisted(long long count, const json_t *listed) {
    if (count > (long long)json_array_size(listed))
        printf("... and %lld more\n", count - (long long)json_array_size(listed));
}
