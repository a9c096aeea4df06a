/* Each command makes a JSON report, and can print it for people. Text from the daemon is escaped.
 */
#pragma once

#include "client/cli/command_line.h"
#include "client/lib/core/public.h"
#include "proto/text.h"

#include <jansson.h>
#include <stdio.h>

/* Gives the report as text to free(). */
typedef int command_runner(latentd_client *client, struct invocation *call, char **json,
                           struct error *err);
typedef void report_printer(const json_t *report);

/* Frees `report`, which may be NULL for want of memory. */
int encode_report(json_t *report, char **json, struct error *err);

struct table_column {
    const char *title;
    const char *key;
    /* Formats the value, and may look at the rest of the row. */
    struct phrase (*format)(const json_t *value, const json_t *row);
};

void print_table(const json_t *rows, const struct table_column *columns, size_t count);
#define TABLE(rows, ...)                                            \
    do {                                                            \
        static const struct table_column columns[] = {__VA_ARGS__}; \
        print_table(rows, columns, COUNT_OF(columns));              \
    } while (0)

/* All of the text, however long. */
void print_escaped(const char *text);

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
