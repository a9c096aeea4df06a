#include "proto/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* An error is copied whole into a client's ring, so it must keep nothing of what its memory held.
 */
static void clear_rest(struct error *err) {
    size_t used = strlen(err->message);
    memset(err->message + used, 0, sizeof err->message - used);
}

static void append_cause(struct error *err, const char *cause) {
    size_t used = strlen(err->message);
    snprintf(err->message + used, sizeof err->message - used, ": %s", cause);
    clear_rest(err);
}

void error_set(struct error *err, int code, const char *format, ...) {
    if (!err)
        return;
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    clear_rest(err);
    err->code = code;
}

void error_set_errno(struct error *err, int code, const char *format, ...) {
    if (!err)
        return;
    char text[128];
    const char *cause = strerror_r(errno, text, sizeof text);
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    append_cause(err, cause);
    err->code = code;
}

void error_prefix(struct error *err, const char *format, ...) {
    if (!err)
        return;
    struct error inner = *err;
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    append_cause(err, inner.message);
}
