/* The log, on standard error. Put users' text through quote() first.
 *
 * Lines with one format are of a kind, and only so many of a kind are written in a minute. The rest
 * are counted. So a flood of one kind neither fills the disk nor hides the others. */
#pragma once

#include <stdbool.h>

/* What happened in the ordinary course. */
__attribute__((format(printf, 1, 2))) void log_line(const char *format, ...);
/* A client was refused or dropped. */
__attribute__((format(printf, 1, 2))) void log_warning(const char *format, ...);
/* The operator has to act. */
__attribute__((format(printf, 1, 2))) void log_error(const char *format, ...);
/* Why the program ends, for whoever started it. */
void log_fatal(const char *message);

/* Writes the counts of the minutes that are over, or of all. */
void log_flush(bool all);
