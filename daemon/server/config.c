/* inih splits the lines, which we hand to it one by one. So we know each line's number, and an
 * indented key does not continue the value above it. */
#include "daemon/server/config.h"

#include "proto/bounds.h"
#include "proto/text.h"

#include <ctype.h>
#include <ini.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define SECTION "latentd"
#define BLANKS " \t"
#define NO_BREAK_SPACE "\xc2\xa0"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static const struct setting {
    const char *key;
    enum { PATH, SIZE, COUNT } kind;
    bool may_be_zero;
    size_t offset;
    uint64_t least, most;
    const char *expected;
} settings[] = {
    {"store", PATH, false, offsetof(struct config, store), 1, PATH_MAX - 1,
     "a folder, in 1 to 4095 bytes"},
    {"socket", PATH, false, offsetof(struct config, socket), 1, PATH_MAX - 1,
     "a path of 1 to 4095 bytes"},
    {"memory", SIZE, false, offsetof(struct config, memory), 4 * MIB, UINT64_MAX,
     "a size of 4M or more, such as 8G"},
    {"page-cache", SIZE, true, offsetof(struct config, page_cache), 0, UINT64_MAX,
     "a size, such as 64G or 0"},
    {"threads", COUNT, false, offsetof(struct config, threads), 1, 1024, "1 to 1024"},
    {"user-memory", SIZE, true, offsetof(struct config, user_memory), MIB, UINT64_MAX,
     "0 or a size of 1M or more, such as 8G"},
    {"user-connections", COUNT, true, offsetof(struct config, user_connections), 0, 4096,
     "0 to 4096"},
};

/* Page_Cache, "page cache" and --page-cache all name page-cache. */
static bool is_spelling_of(const char *typed, const char *key) {
    for (;; typed++, key++) {
        typed += strspn(typed, "-_" BLANKS);
        key += *key == '-';
        if (tolower((unsigned char)*typed) != *key)
            return false;
        if (!*key)
            return true;
    }
}

static int find_setting(const char *key, const struct setting **out, struct error *err) {
    struct phrase known = {""};
    for (*out = settings; *out < settings + COUNT_OF(settings); ++*out) {
        if (is_spelling_of(key, (*out)->key))
            return CODE_OK;
        phrase_list_add(&known, (*out)->key);
    }
    return FAIL(err, CODE_INVALID, "%s is not a setting; there are %s", quote(key).text,
                known.text);
}

static bool read_number(const struct setting *setting, const char *value, uint64_t *number) {
    if (setting->kind == SIZE)
        return text_parse_size(value, number);
    char *end;
    *number = setting->kind == PATH ? strlen(value) : strtoull(value, &end, 10);
    return setting->kind == PATH || (isdigit((unsigned char)*value) && !*end);
}

int config_set(struct config *config, const char *key, const char *value, struct error *err) {
    const struct setting *setting;
    TRY(find_setting(key, &setting, err));
    uint64_t number;
    if (!read_number(setting, value, &number) || number > setting->most ||
        (number < setting->least && (number || !setting->may_be_zero)))
        return FAIL(err, CODE_INVALID, "%s takes %s, not %s", setting->key, setting->expected,
                    quote(value).text);
    char *member = (char *)config + setting->offset;
    if (setting->kind == PATH)
        memcpy(member, value, number + 1);
    else
        memcpy(member, &number, sizeof number);
    return CODE_OK;
}

struct parse {
    struct config *config;
    const char *next, *end;
    int line, set_on[COUNT_OF(settings)];
    struct error failure;
};

/* Drops quotes, and a comment after the value. inih has dropped one that begins with ';'. */
static int unwrap(char **value, struct error *err) {
    char *text = *value;
    if (*text == '"' || *text == '\'') {
        char *close = strchr(text + 1, *text);
        if (!close || !strchr("#;", close[1 + strspn(close + 1, BLANKS)]))
            return FAIL(err, CODE_INVALID, "the value %s must end with its closing quote",
                        quote(text).text);
        *close = '\0';
        ++*value;
        return CODE_OK;
    }
    size_t size = 0;
    for (size_t i = 0; text[i] && !(text[i] == '#' && (i == 0 || size < i)); i++)
        size = isblank((unsigned char)text[i]) ? size : i + 1;
    text[size] = '\0';
    return CODE_OK;
}

/* A service has no working folder that a relative path could usefully mean. */
static int set_path(struct config *config, const char *key, const char *value, struct error *err) {
    const char *root = getenv("HOME");
    bool in_home = strncmp(value, "~/", 2) == 0 && root && *root == '/';
    if (*value != '/' && !in_home)
        return FAIL(err, CODE_INVALID, "%s takes a path that begins with / or ~/, not %s", key,
                    quote(value).text);
    char path[PATH_MAX + 1];
    snprintf(path, sizeof path, "%s%s", in_home ? root : "", value + in_home);
    return config_set(config, key, path, err);
}

static int take_pair(struct parse *parse, const char *section, const char *key, char *value) {
    struct error *err = &parse->failure;
    const struct setting *setting;
    if (*section && !is_spelling_of(section, SECTION))
        return FAIL(err, CODE_INVALID, "%s is in the section %s; the only one is [" SECTION "]",
                    quote(key).text, quote(section).text);
    TRY(find_setting(key, &setting, err));
    int *set_on = &parse->set_on[setting - settings];
    if (*set_on)
        return FAIL(err, CODE_INVALID, "%s is already set on line %d; keep one of the two",
                    setting->key, *set_on);
    *set_on = parse->line;
    TRY(unwrap(&value, err));
    return (setting->kind == PATH ? set_path : config_set)(parse->config, setting->key, value, err);
}

static int on_pair(void *context, const char *section, const char *key, const char *value) {
    struct parse *parse = context;
    char *copy = strdup(value);
    int code = copy ? take_pair(parse, section, key, copy) : FAIL_MEMORY(&parse->failure);
    free(copy);
    return code == CODE_OK;
}

static int check_line(const char *line, size_t size, size_t room, struct error *err) {
    if (!text_is_utf8(line, size))
        return FAIL(err, CODE_INVALID, "%s is not UTF-8 text; save the file as UTF-8",
                    quote_bytes(line, min_u64(size, 24)).text);
    if (size >= room)
        return FAIL(err, CODE_INVALID, "the line has %zu bytes, and the limit is %zu", size,
                    room - 1);
    return CODE_OK;
}

/* Text that was pasted from a page has them for blanks. Quotes keep one that is meant. */
static void replace_no_break_spaces(char *line) {
    for (char *at = line, *close; *at; at++) {
        if ((*at == '"' || *at == '\'') && (close = strchr(at + 1, *at))) {
            at = close;
        } else if (strncmp(at, NO_BREAK_SPACE, 2) == 0) {
            memmove(at, at + 1, strlen(at));
            *at = ' ';
        }
    }
}

/* Comments pass as empty lines, so that neither their length nor their encoding matters. */
static char *next_line(char *out, int room, void *context) {
    struct parse *parse = context;
    const char *start = parse->next, *end = parse->end;
    if (start == end || parse->failure.code != CODE_OK)
        return NULL;
    parse->line++;
    while (start < end && (isblank((unsigned char)*start) ||
                           (end - start > 1 && memcmp(start, NO_BREAK_SPACE, 2) == 0)))
        start += isblank((unsigned char)*start) ? 1 : 2;
    const char *stop = start;
    while (stop < end && *stop != '\n' && *stop != '\r')
        stop++;
    parse->next = stop + (stop < end) + (end - stop > 1 && stop[0] == '\r' && stop[1] == '\n');
    size_t size = start < stop && *start != '#' && *start != ';' ? (size_t)(stop - start) : 0;
    if (check_line(start, size, (size_t)room - 2, &parse->failure) != CODE_OK)
        return NULL;
    snprintf(out, (size_t)room, "%.*s\n", (int)size, start);
    replace_no_break_spaces(out);
    return out;
}

int config_parse(struct config *config, const char *text, size_t size, struct error *err) {
    if (size == 0)
        return CODE_OK;
    if (size > CONFIG_MAX_BYTES)
        return FAIL(err, CODE_INVALID, "it is larger than %s, so it is no configuration",
                    phrase_size(CONFIG_MAX_BYTES).text);
#ifdef HAVE_INI_MAX_LINE
    ini_max_line = 2 * PATH_MAX; /* Debian's inih has this setting. Others stop at 200. */
#endif
    struct parse parse = {.config = config, .next = text, .end = text + size};
    if (size >= 3 && memcmp(text, BYTE_ORDER_MARK, 3) == 0)
        parse.next += 3;
    /* inih goes on after a line that it cannot split, and returns the first line at fault. */
    int line = ini_parse_stream(next_line, &parse, on_pair, &parse);
    if (line < 0)
        return FAIL_MEMORY(err);
    if (line > 0 && (line < parse.line || parse.failure.code == CODE_OK))
        return FAIL(err, CODE_INVALID,
                    "line %d: expected `key = value`, [" SECTION "] or a comment after #", line);
    if (parse.failure.code != CODE_OK)
        return FAIL(err, parse.failure.code, "line %d: %s", parse.line, parse.failure.message);
    return CODE_OK;
}

int config_load(struct config *config, const char *path, struct error *err) {
    char *text = malloc(CONFIG_MAX_BYTES + 1);
    if (!text)
        return FAIL_MEMORY(err);
    FILE *file = fopen(path, "re");
    size_t size = file ? fread(text, 1, CONFIG_MAX_BYTES + 1, file) : 0;
    int code = !file || ferror(file) ? FAIL_ERRNO(err, "cannot read it")
                                     : config_parse(config, text, size, err);
    if (code != CODE_OK)
        error_prefix(err, "the configuration %s", quote(path).text);
    if (file)
        fclose(file);
    free(text);
    return code;
}

void config_print(const struct config *config, FILE *out) {
    for (const struct setting *setting = settings; setting < settings + COUNT_OF(settings);
         setting++) {
        const char *member = (const char *)config + setting->offset;
        uint64_t number;
        memcpy(&number, member, sizeof number);
        if (setting->kind == PATH && *member) {
            char escaped[4 * PATH_MAX + 1];
            text_escape(escaped, sizeof escaped, member, strlen(member));
            fprintf(out, "%s = \"%s\"\n", setting->key, escaped);
        } else if (setting->kind == SIZE) {
            fprintf(out, "%s = %" PRIu64 "  # %s\n", setting->key, number,
                    phrase_size(number).text);
        } else if (setting->kind == COUNT) {
            fprintf(out, "%s = %" PRIu64 "\n", setting->key, number);
        }
    }
}
