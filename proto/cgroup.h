/* How much memory this process may use. */
#pragma once

#include <stdint.h>

/* The machine's, or the lowest limit of the process's cgroup and those above it, of version 1 or 2.
 * libuv looks only at the top of version 1. `membership` is /proc/self/cgroup, and `root` is where
 * cgroups are mounted. */
uint64_t cgroup_memory_limit(const char *membership, const char *root);
uint64_t cgroup_own_memory_limit(void);
