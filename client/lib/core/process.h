/* What keeps a forked child from harming its parent. A child that kept our sockets could garble a
 * conversation, and would keep the daemon from noticing that the parent had died. So fork() closes
 * them in the child, and shared memory is not inherited at all. */
#pragma once

#include "proto/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A descriptor that a child does not inherit. All zeros is closed. It must not move while open. */
struct owned_fd {
    bool open;
    int fd;
    struct owned_fd *next, **previous;
};

void owned_fd_adopt(struct owned_fd *owned, int fd);
void owned_fd_close(struct owned_fd *owned);

/* Differs from what it was in every ancestor. */
unsigned process_generation(void);

/* The daemon's shared memory. All zeros is none. */
struct mapping {
    uint8_t *base;
    size_t size;
    unsigned generation;
};

/* Closes `fd`, even on failure. */
int mapping_open(struct mapping *mapping, int fd, struct error *err);
/* False for none, and in a child of the process that mapped it. */
bool mapping_is_live(const struct mapping *mapping);
void mapping_close(struct mapping *mapping);
