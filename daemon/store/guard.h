/* Turns the SIGBUS of a truncated or unreadable mapped file into an error. */
#pragma once

#include "proto/error.h"

/* Runs `body`, which may be abandoned at any read of a segment: it must hold no lock there, and
 * own nothing that its caller cannot free. */
int guard_run(int (*body)(void *context, struct error *err), void *context, struct error *err);
