#include "proto/cgroup.h"

#include "proto/bounds.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static uint64_t read_limit(const char *root, const char *controller, const char *group,
                           const char *name) {
    char path[2 * PATH_MAX], text[32] = "";
    snprintf(path, sizeof path, "%s%s%s/%s", root, controller, group, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return UINT64_MAX;
    uint64_t limit = fgets(text, sizeof text, file) ? strtoull(text, NULL, 10) : 0;
    fclose(file);
    return limit ? limit : UINT64_MAX; /* No limit reads "max". */
}

/* A container may see its own group as the top, and then lacks the folders of the path. */
static uint64_t lowest_limit(const char *root, const char *controllers, char *group) {
    uint64_t limit = UINT64_MAX;
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        *end = '\0';
        if (!*controllers)
            limit = min_u64(min_u64(limit, read_limit(root, "", group, "memory.max")),
                            read_limit(root, "", group, "memory.high"));
        else if (strstr(controllers, "memory"))
            limit = min_u64(limit, read_limit(root, "/memory", group, "memory.limit_in_bytes"));
    }
    return limit;
}

uint64_t cgroup_memory_limit(const char *membership, const char *root) {
    uint64_t limit = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)getpagesize();
    char line[PATH_MAX];
    FILE *file = fopen(membership, "re");
    while (file && fgets(line, sizeof line, file)) {
        line[strcspn(line, "\n")] = '\0';
        char *group = line;
        strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        if (group)
            limit = min_u64(limit, lowest_limit(root, controllers, group));
    }
    if (file)
        fclose(file);
    return limit;
}

uint64_t cgroup_own_memory_limit(void) {
    return cgroup_memory_limit("/proc/self/cgroup", "/sys/fs/cgroup");
}
