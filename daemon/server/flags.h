/* The daemon's command line, over its configuration file, over the defaults. */
#pragma once

#include "daemon/server/config.h"

#include <stdbool.h>

struct flags {
    struct config config;
    const char *default_socket; /* Unless a socket is set or passed. May be NULL. */
    bool embedded, personal, check;
};

/* Returns CODE_END after printing the help, the version or the settings. */
int flags_parse(struct flags *flags, int argc, char **argv, struct error *err);
