#include "proto/text.h"

#include "proto/bounds.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* Decodes one character and returns its length, or 0 if it is malformed. */
static size_t decode(const uint8_t *at, size_t left, uint32_t *point) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    *point = at[0];
    if (at[0] < 0x80)
        return 1;
    size_t length = at[0] >= 0xf8   ? 0
                    : at[0] >= 0xf0 ? 4
                    : at[0] >= 0xe0 ? 3
                    : at[0] >= 0xc0 ? 2
                                    : 0;
    if (length == 0 || length > left)
        return 0;
    *point &= 0xffU >> (length + 1);
    for (size_t i = 1; i < length; i++) {
        if ((at[i] & 0xc0) != 0x80)
            return 0;
        *point = *point << 6 | (at[i] & 0x3fU);
    }
    bool surrogate = *point >= 0xd800 && *point <= 0xdfff;
    return *point < smallest[length] || *point > 0x10ffff || surrogate ? 0 : length;
}

/* C0 and C1 controls, line separators, and the marks that reorder a terminal's text. */
static bool is_control(uint32_t point) {
    return point < 0x20 || (point >= 0x7f && point < 0xa0) ||
           (point >= 0x2028 && point <= 0x202e) || (point >= 0x2066 && point <= 0x2069);
}

static bool is_text(const uint8_t *bytes, size_t size, bool allow_controls) {
    for (size_t at = 0; at < size;) {
        uint32_t point;
        size_t length = decode(bytes + at, size - at, &point);
        if (length == 0 || point == 0 || (!allow_controls && is_control(point)))
            return false;
        at += length;
    }
    return true;
}

bool text_is_utf8(const void *bytes, size_t size) {
    return is_text(bytes, size, true);
}

size_t text_escape(char *out, size_t capacity, const void *bytes, size_t size) {
    const uint8_t *in = bytes;
    size_t at = 0, used = 0;
    while (at < size && used + 5 <= capacity) {
        uint32_t point;
        size_t length = decode(in + at, size - at, &point);
        if (length == 0 || is_control(point)) {
            used += (size_t)snprintf(out + used, 5, "\\x%02x", in[at++]);
        } else {
            memcpy(out + used, in + at, length);
            used += length;
            at += length;
        }
    }
    out[used] = '\0';
    return at;
}

struct phrase quote_bytes(const void *bytes, size_t size) {
    struct phrase out;
    char escaped[sizeof out.text - 8];
    size_t taken = text_escape(escaped, sizeof escaped, bytes, size);
    snprintf(out.text, sizeof out.text, "'%s%s'", escaped, taken < size ? "..." : "");
    return out;
}

struct phrase quote(const char *text) {
    return quote_bytes(text, strlen(text));
}

void phrase_list_add(struct phrase *list, const char *item) {
    size_t used = strlen(list->text), room = sizeof list->text - used;
    if (used >= 3 && strcmp(list->text + used - 3, "...") == 0)
        return;
    snprintf(list->text + used, room, "%s%s", used ? ", " : "",
             strlen(item) + 8 < room ? item : "...");
}

struct phrase phrase_size(uint64_t bytes) {
    static const char *const units[] = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    struct phrase out;
    double value = (double)bytes / 1024;
    size_t unit = 0;
    for (; value >= 1024 && unit + 1 < COUNT_OF(units); unit++)
        value /= 1024;
    if (bytes < 1024)
        snprintf(out.text, sizeof out.text, "%" PRIu64 " B", bytes);
    else
        snprintf(out.text, sizeof out.text, "%.1f %s", value, units[unit]);
    return out;
}

struct phrase phrase_shape(const uint64_t *dims, size_t rank) {
    struct phrase list = {""}, out;
    for (size_t i = 0; i < rank; i++) {
        char number[24];
        snprintf(number, sizeof number, "%" PRIu64, dims[i]);
        phrase_list_add(&list, number);
    }
    snprintf(out.text, sizeof out.text, "[%.317s]", list.text);
    return out;
}

struct phrase phrase_hex(const uint8_t *bytes, size_t size) {
    struct phrase out = {""};
    for (size_t i = 0; i < size && 2 * i + 2 < sizeof out.text; i++)
        snprintf(out.text + 2 * i, 3, "%02x", bytes[i]);
    return out;
}

bool text_parse_size(const char *text, uint64_t *bytes) {
    static const char units[] = "kmgtp";
    text += strspn(text, " \t");
    size_t digits = strspn(text, "0123456789.");
    char *end;
    double value = strtod(text, &end);
    if (digits == 0 || end != text + digits)
        return false;
    end += strspn(end, " \t");
    const char *unit = *end ? strchr(units, tolower((unsigned char)*end)) : NULL;
    if (unit) {
        value *= (double)((uint64_t)1 << (10 * (unit - units + 1)));
        end += tolower((unsigned char)end[1]) == 'i' ? 2 : 1;
    }
    if ((*end && strcasecmp(end, "b") != 0) || value >= 0x1p63)
        return false;
    *bytes = (uint64_t)value;
    return true;
}

int text_check_dataset_name(const void *bytes, size_t size, struct error *err) {
    if (size == 0 || size > MAX_DATASET_NAME || !is_text(bytes, size, false) ||
        *(const char *)bytes == '.' || memchr(bytes, '/', size))
        return FAIL(err, CODE_INVALID,
                    "%s cannot name a dataset: use 1 to %d bytes of UTF-8 without '/', control "
                    "characters or a leading '.'",
                    quote_bytes(bytes, size).text, MAX_DATASET_NAME);
    return CODE_OK;
}

int text_check_field_name(const void *bytes, size_t size, struct error *err) {
    if (size == 0 || size > MAX_FIELD_NAME || !is_text(bytes, size, false))
        return FAIL(err, CODE_INVALID,
                    "%s cannot name a field: use 1 to %d bytes of UTF-8 without control characters",
                    quote_bytes(bytes, size).text, MAX_FIELD_NAME);
    return CODE_OK;
}
