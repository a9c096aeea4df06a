/* An input is a configuration file. It must be refused with a line's number and a message that is
 * safe to print, or give settings within their limits that survive being printed and read again. */
#include "daemon/server/config.h"
#include "proto/bounds.h"
#include "proto/text.h"
#include "tests/fuzz/fuzz.h"

#include <string.h>

void fuzz_set_up(void) {
    CHECK(setenv("HOME", "/home/someone", 1) == 0);
}

void fuzz_seeds(seed_taker *take) {
    static const char *const texts[] = {
        "[latentd]\nstore = /srv/latentd\nsocket = ~/sock # ours\nmemory = 8G\nthreads = 4\n",
        "\xef\xbb\xbfPage_Cache: 1.5 GiB\r\nuser-memory = 0\r\n; note\r\nuser connections=9\r\n",
        "store = \"/a # b\" ; why\n\xc2\xa0memory\xc2\xa0= '512MB'\n",
        "[other]\nmemory = 1\nmemory\n",
    };
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        take(texts[i], strlen(texts[i]));
}

static bool is_plain(const char *path) {
    for (; *path; path++)
        if (*path < ' ' || *path > '~' || strchr("\"'\\;", *path))
            return false;
    return true;
}

static void check_printing(const struct config *config) {
    static struct config again;
    struct error err;
    char *text;
    size_t size;
    FILE *file = open_memstream(&text, &size);
    CHECK(file);
    config_print(config, file);
    CHECK(fclose(file) == 0);
    if (is_plain(config->store) && is_plain(config->socket)) {
        again = (struct config){0};
        MUST(config_parse(&again, text, size, &err));
        CHECK(memcmp(&again, config, sizeof again) == 0);
    }
    free(text);
}

void fuzz_one(const uint8_t *bytes, size_t size) {
    static struct config config;
    struct error err;
    config = (struct config){.memory = GIB, .threads = 1};
    if (config_parse(&config, (const char *)bytes, size, &err) != CODE_OK) {
        CHECK(strncmp(err.message, "line ", 5) == 0 || size > CONFIG_MAX_BYTES);
        CHECK(text_is_utf8(err.message, strlen(err.message)));
        for (const char *at = err.message; *at; at++)
            CHECK((uint8_t)*at >= ' ' && *at != 127);
        return;
    }
    CHECK(config.memory >= 4 * MIB && config.threads >= 1 && config.threads <= 1024);
    CHECK((!*config.store || *config.store == '/') && (!*config.socket || *config.socket == '/'));
    check_printing(&config);
}
