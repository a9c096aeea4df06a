/* disk_limit METHOD ORDER BLOCK_BYTES THREADS WINDOW_BYTES FILE... reads the files once, and prints
 * the bytes a second and its CPU seconds for each GB. ORDER is `sequential` or `shuffled`. METHOD
 * is `direct`, `buffered`, or `mapped`, which asks for blocks ahead and then maps them. The first
 * two go round a window, or without one reuse a buffer for each thread. */
#include "daemon/plan/permutation.h"
#include "daemon/segment/chunk.h"
#include "proto/clock.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { MAX_THREADS = 256, MAX_FILES = 1024, BLOCKS_AHEAD = 64, FIRST_FILE = 6 };

struct file {
    int fd;
    uint8_t *map;
    uint64_t blocks;
};

struct run {
    struct file files[MAX_FILES];
    bool shuffled, mapped;
    uint8_t *window;
    uint64_t block_bytes, window_blocks;
    struct permutation blocks;
    _Atomic uint64_t next, threads;
};

static void check(bool fine) {
    if (!fine)
        exit(EXIT_FAILURE);
}

static const struct file *locate(const struct run *run, uint64_t index, uint64_t *offset) {
    const struct file *file = run->files;
    uint64_t block = run->shuffled ? permutation_at(&run->blocks, index) : index;
    for (; block >= file->blocks; file++)
        block -= file->blocks;
    *offset = block * run->block_bytes;
    return file;
}

static void advise(const struct run *run, uint64_t index, int advice) {
    uint64_t offset;
    uint8_t *map = index < run->blocks.size ? locate(run, index, &offset)->map : NULL;
    check(!map || madvise(map + offset, run->block_bytes, advice) == 0);
}

static void *read_blocks(void *context) {
    struct run *run = context;
    for (uint64_t own = run->threads++, i, offset; (i = run->next++) < run->blocks.size;) {
        if (run->mapped) {
            advise(run, i + BLOCKS_AHEAD, MADV_WILLNEED);
            advise(run, i, MADV_POPULATE_READ);
            continue;
        }
        int fd = locate(run, i, &offset)->fd;
        uint64_t place = run->window_blocks ? i % run->window_blocks : own;
        check(pread(fd, run->window + place * run->block_bytes, run->block_bytes, (off_t)offset) >
              0);
    }
    return NULL;
}

static uint64_t open_file(const struct run *run, const char *path, bool direct, struct file *file) {
    struct stat status;
    file->fd = open(path, O_RDONLY | (direct ? O_DIRECT : 0));
    check(file->fd >= 0 && fstat(file->fd, &status) == 0);
    if (run->mapped) {
        file->map = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, file->fd, 0);
        check(file->map != MAP_FAILED &&
              madvise(file->map, (size_t)status.st_size, MADV_RANDOM) == 0);
    }
    return file->blocks = (uint64_t)status.st_size / run->block_bytes;
}

int main(int argc, char **argv) {
    static struct run run;
    check(argc > FIRST_FILE && argc - FIRST_FILE <= MAX_FILES);
    run.mapped = strcmp(argv[1], "mapped") == 0;
    run.shuffled = strcmp(argv[2], "shuffled") == 0;
    run.block_bytes = max_u64(strtoull(argv[3], NULL, 10), CHUNK_PAGE);
    run.window_blocks = strtoull(argv[5], NULL, 10) / run.block_bytes;
    uint64_t threads = min_u64(strtoull(argv[4], NULL, 10), MAX_THREADS), blocks = 0;
    for (int i = FIRST_FILE; i < argc; i++)
        blocks +=
            open_file(&run, argv[i], strcmp(argv[1], "direct") == 0, &run.files[i - FIRST_FILE]);
    size_t room = round_up(max_u64(run.window_blocks, threads) * run.block_bytes, 2 * MIB);
    check((run.window = aligned_alloc(2 * MIB, room)) != NULL);
    madvise(run.window, room, MADV_HUGEPAGE);
    memset(run.window, 1, room);

    uint64_t start = clock_now();
    clock_t cpu = clock();
    permutation_init(&run.blocks, blocks, start);
    pthread_t ids[MAX_THREADS];
    for (size_t i = 0; i < threads; i++)
        check(pthread_create(&ids[i], NULL, read_blocks, &run) == 0);
    for (size_t i = 0; i < threads; i++)
        pthread_join(ids[i], NULL);
    double bytes = (double)(blocks * run.block_bytes);
    printf("%.0f %f\n", bytes * (double)SECOND / (double)(clock_now() - start),
           (double)(clock() - cpu) / CLOCKS_PER_SEC / (bytes / 1e9));
    return EXIT_SUCCESS;
}
