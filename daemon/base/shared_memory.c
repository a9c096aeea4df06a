#include "daemon/base/shared_memory.h"

#include "proto/ring.h"
#include "proto/text.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

int shared_memory_create(struct shared_memory *shared, struct budget *budget, uint64_t size,
                         const char *purpose, struct error *err) {
    struct receipt receipt;
    TRY(budget_charge(budget, size, purpose, &receipt, err));
    int fd = memfd_create("latentd-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    void *base = MAP_FAILED;
    if (fd >= 0 && ftruncate(fd, (off_t)size) == 0 &&
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        base = ring_map(fd, size);
    if (base == MAP_FAILED) {
        int code = FAIL_ERRNO(err, "cannot make %s of shared memory", phrase_size(size).text);
        if (fd >= 0)
            close(fd);
        budget_refund(&receipt);
        return code;
    }
    madvise(base, size, MADV_DONTDUMP);
    *shared = (struct shared_memory){base, size, fd, receipt};
    return CODE_OK;
}

/* One huge page costs less than its 512 small ones. Few systems give shared memory any unless it is
 * collapsed, which takes Linux 6.1 and a page that is already there. */
void shared_memory_populate(const struct shared_memory *shared, size_t offset) {
    size_t size = min_u64(shared->size - offset, HUGE_PAGE);
    if (size == HUGE_PAGE && madvise(shared->base + offset, 1, MADV_POPULATE_WRITE) == 0)
        madvise(shared->base + offset, size, MADV_COLLAPSE);
    madvise(shared->base + offset, size, MADV_POPULATE_WRITE);
}

void shared_memory_destroy(struct shared_memory *shared) {
    if (!shared->base)
        return;
    munmap(shared->base, shared->size);
    close(shared->fd);
    budget_refund(&shared->receipt);
    *shared = (struct shared_memory){0};
}
