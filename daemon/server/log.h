#pragma once

/* Writes one line to standard error. Put users' text through quote() first. */
__attribute__((format(printf, 1, 2))) void log_line(const char *format, ...);
