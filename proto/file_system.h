/* Which file systems can hold a store. */
#pragma once

#include <stddef.h>

/* The name of the network file system with this statfs() type. NULL for a local one, and if the
 * user has vouched for it. */
const char *file_system_network_name(unsigned long type);

/* Writes what to use in place of the store `path`, which is on a network file system. */
void file_system_advise(const char *path, char *out, size_t capacity);
