#include "proto/file_system.h"

#include "proto/bounds.h"
#include "proto/text.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>

#define LOCAL_VARIABLE "LATENTD_STORE_IS_LOCAL"

/* FUSE passes: it hides what is behind it, and rootless containers use it for local disks. gVisor
 * shows local disks as 9P, which only the user can tell from the real thing. */
const char *file_system_network_name(unsigned long type) {
    static const struct {
        uint32_t type;
        const char *name;
    } known[] = {
        {0x6969, "NFS"},        {0x517b, "SMB"},        {0xff534d42, "CIFS"},
        {0xfe534d42, "SMB2"},   {0x0bd00bd0, "Lustre"}, {0x47504653, "GPFS"},
        {0x19830326, "BeeGFS"}, {0x00c36400, "CephFS"}, {0x5346414f, "AFS"},
        {0x6b414653, "AFS"},    {0x01021997, "9P"},     {0xaad7aaea, "PanFS"},
        {0x18031977, "WekaFS"}, {0x01161970, "GFS2"},   {0x7461636f, "OCFS2"},
    };
    const char *vouched = getenv(LOCAL_VARIABLE);
    if (vouched && strcmp(vouched, "1") == 0)
        return NULL;
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (known[i].type == (uint32_t)type)
            return known[i].name;
    return NULL;
}

static const char *local_scratch(void) {
    const char *const folders[] = {getenv("SLURM_TMPDIR"), getenv("TMPDIR")};
    struct statfs disk;
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        if (folders[i] && statfs(folders[i], &disk) == 0 &&
            !file_system_network_name((unsigned long)disk.f_type))
            return folders[i];
    return "/tmp";
}

void file_system_advise(const char *path, char *out, size_t capacity) {
    char store[PATH_MAX], location[PATH_MAX];
    snprintf(store, sizeof store, "%s/latentd", local_scratch());
    snprintf(location, sizeof location, "%s/NAME", path);
    snprintf(out, capacity,
             "use a local disk for the store, such as %s, and give the location %s in place of a "
             "dataset's name, which every node can read. If this is a local disk that a sandbox "
             "such as gVisor shows this way, set " LOCAL_VARIABLE "=1",
             quote(store).text, quote(location).text);
}
