#pragma once

#include "proto/error.h"

/* Starts an embedded daemon, and returns once it listens or has found that another one holds the
 * store. `program` may be NULL. */
int spawn_daemon(const char *program, const char *store, struct error *err);
