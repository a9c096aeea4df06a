#include "daemon/session/log.h"

#include "proto/clock.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define PERIOD (60 * SECOND)
#define LINES_IN_PERIOD 50
#define KINDS 64 /* Any more share the last. */
#define LINE_BYTES 2048

static struct kind {
    const char *format, *priority;
    uint64_t since, lines;
    char last[LINE_BYTES];
} kinds[KINDS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* The variable alone does not tell, because children inherit it and may log elsewhere. */
static bool goes_to_journal(void) {
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat file;
    char ours[48];
    if (!stream || fstat(STDERR_FILENO, &file) != 0)
        return false;
    snprintf(ours, sizeof ours, "%ju:%ju", (uintmax_t)file.st_dev, (uintmax_t)file.st_ino);
    return strcmp(stream, ours) == 0;
}

/* The journal takes a priority from the start of a line, and keeps the time itself. */
static void write_line(const char *priority, const char *opening, const char *message) {
    char stamp[32] = "";
    time_t now = time(NULL);
    struct tm parts;
    if (gmtime_r(&now, &parts))
        strftime(stamp, sizeof stamp, "%FT%TZ ", &parts);
    fprintf(stderr, "%s%s%s\n", goes_to_journal() ? priority : stamp, opening, message);
}

static void end_period(struct kind *kind) {
    if (kind->lines > LINES_IN_PERIOD) {
        char opening[80];
        snprintf(opening, sizeof opening,
                 "suppressed %" PRIu64 " lines of one kind; the last was: ",
                 kind->lines - LINES_IN_PERIOD);
        write_line(kind->priority, opening, kind->last);
    }
    kind->lines = 0;
}

void log_at(const char *priority, const char *format, ...) {
    pthread_mutex_lock(&lock);
    uint64_t now = clock_now();
    struct kind *kind = kinds;
    while (kind->format && kind->format != format && kind < kinds + KINDS - 1)
        kind++;
    if (now - kind->since >= PERIOD)
        end_period(kind);
    if (kind->lines++ == 0)
        kind->since = now;
    kind->format = format;
    kind->priority = priority;
    va_list args;
    va_start(args, format);
    vsnprintf(kind->last, sizeof kind->last, format, args);
    va_end(args);
    /* Should a line break get this far, it must not begin a line with a priority of its own. */
    for (char *at = kind->last; (at = strpbrk(at, "\r\n"));)
        *at = ' ';
    if (kind->lines <= LINES_IN_PERIOD)
        write_line(priority, "", kind->last);
    pthread_mutex_unlock(&lock);
}

void log_fatal(const char *message) {
    fprintf(stderr, "%s%s\n", goes_to_journal() ? SD_CRIT : "latentd: ", message);
}

void log_flush(bool all) {
    pthread_mutex_lock(&lock);
    uint64_t now = clock_now();
    for (struct kind *kind = kinds; kind < kinds + KINDS && kind->format; kind++)
        if (all || now - kind->since >= PERIOD)
            end_period(kind);
    pthread_mutex_unlock(&lock);
}
