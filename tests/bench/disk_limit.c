/* disk_limit FILE METHOD ORDER BLOCK_BYTES THREADS SECONDS reads a file once, or for that long, and
 * prints the bytes a second and its CPU seconds for each GB. ORDER is `sequential` or `shuffled`.
 * METHOD is `direct`, `buffered`, or `mapped`, which asks for blocks ahead and then maps them. */
#include "daemon/plan/permutation.h"
#include "daemon/store/chunk.h"
#include "proto/clock.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { MAX_THREADS = 256, BLOCKS_AHEAD = 64 };

struct run {
    int fd;
    uint8_t *map;
    bool shuffled;
    uint64_t block_bytes, deadline;
    struct permutation blocks;
    _Atomic uint64_t next, done;
};

static uint64_t offset_of(const struct run *run, uint64_t index) {
    return (run->shuffled ? permutation_at(&run->blocks, index) : index) * run->block_bytes;
}

static bool map_block(const struct run *run, uint64_t index) {
    if (index + BLOCKS_AHEAD < run->blocks.size)
        madvise(run->map + offset_of(run, index + BLOCKS_AHEAD), run->block_bytes, MADV_WILLNEED);
    uint8_t *block = run->map + offset_of(run, index);
    if (index < BLOCKS_AHEAD)
        madvise(block, run->block_bytes, MADV_WILLNEED);
    return madvise(block, run->block_bytes, MADV_POPULATE_READ) == 0;
}

static void *read_blocks(void *context) {
    struct run *run = context;
    size_t room = round_up(run->block_bytes, 2 * MIB);
    uint8_t *buffer = aligned_alloc(2 * MIB, room);
    if (!buffer)
        exit(EXIT_FAILURE);
    madvise(buffer, room, MADV_HUGEPAGE);
    for (uint64_t i; clock_now() < run->deadline && (i = run->next++) < run->blocks.size;) {
        if (run->map ? !map_block(run, i)
                     : pread(run->fd, buffer, run->block_bytes, (off_t)offset_of(run, i)) < 0)
            exit(EXIT_FAILURE);
        run->done++;
    }
    free(buffer);
    return NULL;
}

int main(int argc, char **argv) {
    struct stat file;
    if (argc != 7)
        return EXIT_FAILURE;
    struct run run = {.fd = open(argv[1], O_RDONLY | (strcmp(argv[2], "direct") ? 0 : O_DIRECT)),
                      .shuffled = strcmp(argv[3], "shuffled") == 0,
                      .block_bytes = max_u64(strtoull(argv[4], NULL, 10), CHUNK_PAGE)};
    if (run.fd < 0 || fstat(run.fd, &file) != 0)
        return EXIT_FAILURE;
    size_t size = (size_t)file.st_size, threads = min_u64(strtoull(argv[5], NULL, 10), MAX_THREADS);
    if (strcmp(argv[2], "mapped") == 0) {
        run.map = mmap(NULL, size, PROT_READ, MAP_SHARED, run.fd, 0);
        if (run.map == MAP_FAILED || madvise(run.map, size, MADV_RANDOM) != 0)
            return EXIT_FAILURE;
    }
    uint64_t start = clock_now();
    permutation_init(&run.blocks, size / run.block_bytes, start);
    run.deadline = start + (uint64_t)(strtod(argv[6], NULL) * (double)SECOND);
    pthread_t ids[MAX_THREADS];
    for (size_t i = 0; i < threads; i++)
        if (pthread_create(&ids[i], NULL, read_blocks, &run) != 0)
            return EXIT_FAILURE;
    for (size_t i = 0; i < threads; i++)
        pthread_join(ids[i], NULL);
    double bytes = (double)(run.done * run.block_bytes);
    printf("%.0f %f\n", bytes * (double)SECOND / (double)(clock_now() - start),
           (double)clock() / CLOCKS_PER_SEC / (bytes / 1e9));
    return EXIT_SUCCESS;
}
