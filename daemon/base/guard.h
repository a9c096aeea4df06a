/* Turns the faults of a truncated, unreadable or damaged mapped file into errors. */
#pragma once

#include "proto/error.h"

#include <stdbool.h>

typedef int guarded(void *context, struct error *err);

/* Runs `body`, which may be abandoned at any read of a segment: it must hold no lock there, and
 * own nothing that its caller cannot free. */
int guard_run(guarded *body, void *context, struct error *err);

/* The same for a body that follows pointers in the file, and so may fault in any way. It is given
 * no `err`. */
bool guard_survives(guarded *body, void *context, int *result);
/* Abandons the body that is running on this thread. Returns if there is none. */
void guard_escape(void);
