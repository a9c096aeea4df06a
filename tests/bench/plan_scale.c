/* Plans an order of 10^12 rows, seeks to 90% of an epoch and finds that batch's rows. Prints the
 * seconds that took and the peak resident bytes. */
#include "proto/clock.h"
#include "tests/support/c/order_rows.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH = 4096, ROW_BYTES = 8192 };

/* getrusage() would report the peak of the process that started this one. */
static long peak_bytes(void) {
    char line[128];
    long bytes = -1;
    FILE *status = fopen("/proc/self/status", "re");
    while (status && fgets(line, sizeof line, status))
        if (strncmp(line, "VmHWM:", 6) == 0)
            bytes = strtol(line + 6, NULL, 10) * 1024;
    if (status)
        fclose(status);
    return bytes;
}

int main(void) {
    static uint64_t rows[BATCH];
    struct order order;
    struct epoch epoch;
    uint64_t start = clock_now();
    order_init(&order, &(struct order_settings){.rows = 1000000000000,
                                                .batch = BATCH,
                                                .block_rows = ORDER_BLOCK_BYTES / ROW_BYTES,
                                                .window_rows = ((uint64_t)4 << 30) / ROW_BYTES,
                                                .shuffle = true,
                                                .drop_last = true});
    epoch_init(&epoch, &order, 0);
    uint64_t step = order.steps / 10 * 9;
    bool good = order_rows(&epoch, step, order_slice(&order, step, 0, 1), rows);
    printf("%g %ld\n", (double)(clock_now() - start) / (double)SECOND, peak_bytes());
    return good ? EXIT_SUCCESS : EXIT_FAILURE;
}
