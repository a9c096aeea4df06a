#include "client/cli/report.h"

#include <string.h>

#define MAX_COLUMNS 16
#define LINE_WIDTH 80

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

static size_t characters(const char *text, size_t size) {
    size_t count = 0;
    while (size--)
        count += (text[size] & 0xc0) != 0x80;
    return count;
}

static size_t width_of(struct phrase phrase) {
    return characters(phrase.text, strlen(phrase.text));
}

void print_wrapped(const char *text, size_t indent) {
    for (size_t column = indent; *text;) {
        size_t size = 1 + strcspn(text + 1, " "); /* A word, with the space before it. */
        bool wraps = column > indent && column + characters(text, size) > LINE_WIDTH;
        if (wraps)
            printf("\n%*s", (int)indent, "");
        fwrite(text + wraps, 1, size - wraps, stdout);
        column = (wraps ? indent : column) + characters(text + wraps, size - wraps);
        text += size;
    }
    putchar('\n');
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

void print_table(const json_t *rows, size_t keys, const struct table_column *columns,
                 size_t count) {
    size_t widths[MAX_COLUMNS] = {0}, keys_width = 0;
    count = min_u64(count, MAX_COLUMNS);
    for (size_t i = 0; i < count; keys_width += i < keys ? widths[i] + 2 : 0, i++)
        for (size_t row = 0; row <= json_array_size(rows); row++)
            widths[i] = max_u64(widths[i], width_of(cell(rows, row, &columns[i])));
    for (size_t first = keys, last; first < count; first = last + 1) {
        size_t indent = keys_width;
        for (last = first;
             last + 1 < count && indent + widths[last] + 2 + widths[last + 1] <= LINE_WIDTH;)
            indent += widths[last++] + 2;
        fputs(first > keys ? "\n" : "", stdout);
        for (size_t row = 0; row <= json_array_size(rows); row++) {
            for (size_t i = 0; i < last; i = i + 1 == keys ? first : i + 1) {
                struct phrase text = cell(rows, row, &columns[i]);
                printf("%s%*s", text.text, (int)(widths[i] - width_of(text)) + 2, "");
            }
            print_wrapped(cell(rows, row, &columns[last]).text, indent);
        }
    }
}
