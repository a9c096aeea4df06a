/* A listening Unix socket, and the file that names it. */
#pragma once

#include "proto/error.h"

#include <sys/types.h>

/* All zeros is none. */
struct listener {
    char *name; /* In `folder`. */
    int folder; /* -1 if the file is not ours, and `name` is its whole path. */
    int fd;
    ino_t inode;
};

/* Replaces a socket that nobody listens on, but nothing else. `umask_bits` limits who may connect.
 */
int listener_open(struct listener *listener, const char *path, mode_t umask_bits,
                  struct error *err);
/* Takes over a socket that systemd has passed. */
int listener_adopt(struct listener *listener, int fd, struct error *err);
/* Removes the file too, if it is still ours. */
void listener_close(struct listener *listener);
