#include "proto/slurm.h"

#include "proto/bounds.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

/* 0 if it is not a number. */
static uint64_t count_in(const char *variable) {
    const char *text = getenv(variable);
    char *end;
    uint64_t count = text && isdigit((unsigned char)*text) ? strtoull(text, &end, 10) : 0;
    return count && !*end && count <= UINT32_MAX ? count : 0;
}

uint64_t slurm_cpu_count(void) {
    uint64_t count = count_in("SLURM_CPUS_ON_NODE");
    return count ? count : UINT64_MAX;
}

uint64_t slurm_memory(void) {
    uint64_t mib = count_in("SLURM_MEM_PER_NODE");
    if (!mib)
        mib = count_in("SLURM_MEM_PER_CPU") * count_in("SLURM_CPUS_ON_NODE");
    if (!mib)
        mib = count_in("SLURM_MEM_PER_GPU") * count_in("SLURM_GPUS_ON_NODE");
    return mib && mib < UINT64_MAX / MIB ? mib * MIB : UINT64_MAX;
}

/* The list has a mask for each task, as in "0x03,0x0C". */
void slurm_add_bound_cpus(cpu_set_t *cpus, size_t size) {
    const char *list = getenv("SLURM_CPU_BIND_LIST"), *type = getenv("SLURM_CPU_BIND_TYPE");
    if (!list || strncmp(list, "0x", 2) != 0 || !type || strncmp(type, "mask_cpu", 8) != 0)
        return;
    for (size_t at = strlen(list), first = 0; at-- > 0; first = list[at] == ',' ? 0 : first + 4) {
        unsigned long digit = strtoul((char[]){list[at], '\0'}, NULL, 16);
        for (size_t bit = 0; bit < 4; bit++)
            if (digit >> bit & 1)
                CPU_SET_S(first + bit, size, cpus);
    }
}
