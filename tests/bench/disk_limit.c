/* disk_limit METHOD BLOCK_BYTES THREADS FILE... reads the files once in sequence, into one buffer
 * for each thread, and prints the bytes a second. METHOD is `direct` or `buffered`. */
#include "proto/bounds.h"
#include "proto/clock.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_THREADS = 256, MAX_FILES = 1024, FIRST_FILE = 4 };

struct file {
    int fd;
    uint64_t blocks;
};

struct run {
    struct file files[MAX_FILES];
    uint8_t *buffers;
    uint64_t block_bytes, blocks;
    _Atomic uint64_t next, threads;
};

static void check(bool fine) {
    if (!fine)
        exit(EXIT_FAILURE);
}

static void *read_blocks(void *context) {
    struct run *run = context;
    uint8_t *buffer = run->buffers + run->threads++ * run->block_bytes;
    for (uint64_t block; (block = run->next++) < run->blocks;) {
        const struct file *file = run->files;
        for (; block >= file->blocks; file++)
            block -= file->blocks;
        check(pread(file->fd, buffer, run->block_bytes, (off_t)(block * run->block_bytes)) > 0);
    }
    return NULL;
}

static uint64_t open_file(const struct run *run, const char *path, bool direct, struct file *file) {
    struct stat status;
    file->fd = open(path, O_RDONLY | (direct ? O_DIRECT : 0));
    check(file->fd >= 0 && fstat(file->fd, &status) == 0);
    return file->blocks = (uint64_t)status.st_size / run->block_bytes;
}

int main(int argc, char **argv) {
    static struct run run;
    check(argc > FIRST_FILE && argc - FIRST_FILE <= MAX_FILES);
    run.block_bytes = max_u64(strtoull(argv[2], NULL, 10), 4 * KIB);
    uint64_t threads = min_u64(strtoull(argv[3], NULL, 10), MAX_THREADS);
    for (int i = FIRST_FILE; i < argc; i++)
        run.blocks +=
            open_file(&run, argv[i], strcmp(argv[1], "direct") == 0, &run.files[i - FIRST_FILE]);
    size_t room = round_up(threads * run.block_bytes, HUGE_PAGE);
    check((run.buffers = aligned_alloc(HUGE_PAGE, room)) != NULL);
    madvise(run.buffers, room, MADV_HUGEPAGE);
    memset(run.buffers, 1, room);

    uint64_t start = clock_now();
    pthread_t ids[MAX_THREADS];
    for (size_t i = 0; i < threads; i++)
        check(pthread_create(&ids[i], NULL, read_blocks, &run) == 0);
    for (size_t i = 0; i < threads; i++)
        pthread_join(ids[i], NULL);
    double bytes = (double)(run.blocks * run.block_bytes);
    printf("%.0f\n", bytes * (double)SECOND / (double)(clock_now() - start));
    return EXIT_SUCCESS;
}
