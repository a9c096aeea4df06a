/* The daemon's command line. */
#pragma once

#include "daemon/server/server.h"

struct flags {
    const char *store;
    const char *socket; /* NULL for only the store's own. */
    bool embedded;
    struct server_options server;
};

/* Returns CODE_END after printing the help or the version. */
int flags_parse(struct flags *flags, int argc, char **argv, struct error *err);
