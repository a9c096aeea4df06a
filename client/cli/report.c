#include "client/cli/report.h"

#include "proto/json.h"

#include <string.h>

#define MAX_COLUMNS 16

struct phrase format_plain(const json_t *value, const json_t *row) {
    (void)row;
    struct phrase out = {"-"};
    if (json_is_string(value))
        text_escape(out.text, sizeof out.text, json_string_value(value), json_string_length(value));
    else if (json_is_integer(value))
        snprintf(out.text, sizeof out.text, "%lld", (long long)json_integer_value(value));
    return out;
}

struct phrase format_size(const json_t *value, const json_t *row) {
    return json_is_number(value) ? phrase_size((uint64_t)json_number_value(value))
                                 : format_plain(value, row);
}

struct phrase format_text(const char *text) {
    struct phrase out;
    text_escape(out.text, sizeof out.text, text, strlen(text));
    return out;
}

void print_escaped(const char *text) {
    for (size_t left = strlen(text); left;) {
        char escaped[512];
        size_t taken = text_escape(escaped, sizeof escaped, text, left);
        fputs(escaped, stdout);
        text += taken;
        left -= taken;
    }
}

static size_t characters(const char *text) {
    size_t count = 0;
    for (; *text; text++)
        count += (*text & 0xc0) != 0x80;
    return count;
}

/* Row 0 is the titles. */
static struct phrase cell(const json_t *rows, size_t row, const struct table_column *column) {
    struct phrase title;
    const json_t *object = json_array_get(rows, row - 1);
    if (row)
        return column->format(json_object_get(object, column->key), object);
    snprintf(title.text, sizeof title.text, "%s", column->title);
    return title;
}

void print_table(const json_t *rows, const struct table_column *columns, size_t count) {
    size_t widths[MAX_COLUMNS] = {0};
    count = min_u64(count, MAX_COLUMNS);
    for (size_t row = 0; row <= json_array_size(rows); row++)
        for (size_t i = 0; i < count; i++)
            widths[i] = max_u64(widths[i], characters(cell(rows, row, &columns[i]).text));
    for (size_t row = 0; row <= json_array_size(rows); row++) {
        for (size_t i = 0; i < count; i++) {
            struct phrase text = cell(rows, row, &columns[i]);
            printf("%s%*s", text.text,
                   i + 1 < count ? (int)(widths[i] - characters(text.text)) + 2 : 0, "");
        }
        putchar('\n');
    }
}

int encode_report(json_t *report, char **json, struct error *err) {
    *json = report ? json_to_text(report, JSON_COMPACT) : NULL;
    json_decref(report);
    return *json ? CODE_OK : FAIL_MEMORY(err);
}
