/* copy_limit FILE BATCH_BYTES THREADS prints the best rate, in bytes a second, at which the threads
 * copy a mapped file in order into batches: by memcpy or by non-temporal stores with or without
 * prefetching, into one reused batch or a ring of them, on huge pages. */
#include "proto/bounds.h"
#include "proto/clock.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { RING_SLOTS = 6, MAX_THREADS = 256, METHODS = 3, PASSES = 2 };

struct share {
    const uint8_t *in;
    uint8_t *out;
    size_t batches, batch_bytes, size, slots;
    int method;
};

#ifdef __x86_64__
__attribute__((target("avx2"))) static void stream(uint8_t *out, const uint8_t *in, size_t size,
                                                   bool prefetch) {
    for (size_t at = 0; at < size; at += 64) {
        if (prefetch)
            __builtin_prefetch(in + at + 2048);
        _mm256_stream_si256((__m256i *)(out + at), _mm256_loadu_si256((const __m256i *)(in + at)));
        _mm256_stream_si256((__m256i *)(out + at) + 1,
                            _mm256_loadu_si256((const __m256i *)(in + at) + 1));
    }
    _mm_sfence();
}
#endif

static void *copy_share(void *context) {
    const struct share *share = context;
    for (size_t batch = 0; batch < share->batches; batch++) {
        uint8_t *out = share->out + batch % share->slots * share->batch_bytes;
        const uint8_t *in = share->in + batch * share->batch_bytes;
#ifdef __x86_64__
        if (share->method && __builtin_cpu_supports("avx2")) {
            stream(out, in, share->size, share->method == 2);
            continue;
        }
#endif
        memcpy(out, in, share->size);
    }
    return NULL;
}

static double measure(struct share whole, size_t threads) {
    pthread_t ids[MAX_THREADS];
    struct share shares[MAX_THREADS];
    whole.size = whole.batch_bytes / threads / 64 * 64;
    uint64_t start = clock_now();
    for (size_t i = 0; i < threads; i++) {
        shares[i] = whole;
        shares[i].in += i * whole.size;
        shares[i].out += i * whole.size;
        if (pthread_create(&ids[i], NULL, copy_share, &shares[i]) != 0)
            exit(EXIT_FAILURE);
    }
    for (size_t i = 0; i < threads; i++)
        pthread_join(ids[i], NULL);
    return (double)(whole.batches * whole.size * threads) * (double)SECOND /
           (double)(clock_now() - start);
}

int main(int argc, char **argv) {
    struct stat file;
    int fd = argc == 4 ? open(argv[1], O_RDONLY) : -1;
    if (fd < 0 || fstat(fd, &file) != 0)
        return EXIT_FAILURE;
    size_t batch_bytes = max_u64(strtoull(argv[2], NULL, 10), 64);
    size_t threads = min_u64(max_u64(strtoull(argv[3], NULL, 10), 1), MAX_THREADS);
    uint8_t *in = mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_SHARED | MAP_POPULATE, fd, 0);
    uint8_t *out = mmap(NULL, RING_SLOTS * batch_bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (in == MAP_FAILED || out == MAP_FAILED)
        return EXIT_FAILURE;
    madvise(out, RING_SLOTS * batch_bytes, MADV_HUGEPAGE);
    memset(out, 1, RING_SLOTS * batch_bytes);
    double best = 0;
    for (int trial = 0; trial < 2 * METHODS * PASSES; trial++) {
        double rate =
            measure((struct share){in, out, (size_t)file.st_size / batch_bytes, batch_bytes, 0,
                                   trial % 2 ? RING_SLOTS : 1, trial / 2 % METHODS},
                    threads);
        best = rate > best ? rate : best;
    }
    printf("%.0f\n", best);
    return EXIT_SUCCESS;
}
