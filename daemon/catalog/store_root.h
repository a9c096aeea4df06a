/* The store's own folder: making it, checking its file system and format, and locking it. */
#pragma once

#include "proto/error.h"

struct home {
    char *path; /* Absolute. */
    int folder;
    int datasets;
    int lock;
};

/* Call home_close() afterwards, even on failure. */
int home_open(struct home *home, const char *path, struct error *err);
void home_close(struct home *home);
