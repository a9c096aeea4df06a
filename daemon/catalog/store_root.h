/* The store's own folder: making it, checking its file system and format, and locking it. */
#pragma once

#include "proto/error.h"

struct store_root {
    char *path; /* Absolute. */
    int folder;
    int datasets;
    int lock;
};

/* Call store_root_close() afterwards, even on failure. */
int store_root_open(struct store_root *root, const char *path, struct error *err);
void store_root_close(struct store_root *root);
