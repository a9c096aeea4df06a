/* pack_speed FILE BUDGET PACKS_PER_STEP PARITY PADDED packs a file of 32-bit lengths. It prints the
 * steps, the seconds to find them, the median seconds to plan an epoch, and the mean cost of a pack
 * over the mean cost of each step's dearest. */
#include "daemon/plan/packs.h"
#include "proto/clock.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum { EPOCHS = 5 };

static uint32_t number(const char *text) {
    return (uint32_t)strtoul(text, NULL, 10);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    struct stat file;
    int fd = argc == 6 ? open(argv[1], O_RDONLY) : -1;
    if (fd < 0 || fstat(fd, &file) != 0)
        return EXIT_FAILURE;
    struct packing packing = {
        .sequence = {(uint32_t)(file.st_size / 4), 1, UINT32_MAX, 0, true},
        .lengths = mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, fd, 0),
        .budget = number(argv[2]),
        .max_samples = UINT32_MAX,
        .packs_per_step = number(argv[3]),
        .parity = number(argv[4]),
        .padded = number(argv[5]),
    };
    uint64_t start = clock_now();
    if (packing.lengths == MAP_FAILED || !packing_settle(&packing))
        return EXIT_FAILURE;
    double settling = (double)(clock_now() - start) / (double)SECOND, times[EPOCHS], evenness = 0;
    for (int epoch = 0; epoch < EPOCHS; epoch++) {
        struct schedule schedule;
        start = clock_now();
        if (!packing_schedule(&packing, (uint64_t)epoch, &schedule))
            return EXIT_FAILURE;
        times[epoch] = (double)(clock_now() - start) / (double)SECOND;
        evenness += packing_evenness(&packing, &schedule) / EPOCHS;
        schedule_destroy(&schedule);
    }
    qsort(times, EPOCHS, sizeof *times, ascending);
    printf("%llu %f %f %f\n", (unsigned long long)packing.steps, settling, times[EPOCHS / 2],
           evenness);
    return EXIT_SUCCESS;
}
