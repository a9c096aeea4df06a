/* The mean, variance and mean norm of a field's eligible rows, from one pass. The result is a
 * derived table, and has the same bits however the rows are stored and however many threads read
 * them. */
#pragma once

#include "daemon/stream/rows/rows.h"

#define MOMENTS_MAX_ELEMENTS ((uint64_t)1 << 20)

struct moments {
    uint64_t count, elements;
    double mean_norm;
    double values[]; /* Each element's mean, then each one's variance. */
};

/* Of the first field of rows that are selected. The table holds the moments; close it even on
 * failure. */
int moments_open(struct table *table, const struct rows *rows, unsigned threads,
                 struct budget *budget, struct error *err);
