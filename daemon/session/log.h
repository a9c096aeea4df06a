/* The log, on standard error. Put users' text through quote() first.
 *
 * Lines with one format are of a kind, and only so many of a kind are written in a minute. The rest
 * are counted. So a flood of one kind neither fills the disk nor hides the others. */
#pragma once

#include <stdbool.h>
#include <systemd/sd-daemon.h>

__attribute__((format(printf, 2, 3))) void log_at(const char *priority, const char *format, ...);
/* What happened in the ordinary course. */
#define log_line(...) log_at(SD_INFO, __VA_ARGS__)
/* A client was refused or dropped. */
#define log_warning(...) log_at(SD_WARNING, __VA_ARGS__)
/* The operator has to act. */
#define log_error(...) log_at(SD_ERR, __VA_ARGS__)
/* Why the program ends, for whoever started it. */
void log_fatal(const char *message);

/* Writes the counts of the minutes that are over, or of all. */
void log_flush(bool all);
