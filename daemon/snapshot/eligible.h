/* The index of eligible rows: what is left of a version after `keys`, `ignore` and
 * `skip_first`, as runs of consecutive rows. It is a derived table, built once for each version and
 * filter. */
#pragma once

#include "daemon/snapshot/subset.h"
#include "proto/wire.pb-c.h"

struct run {
    uint64_t start; /* The number of eligible rows before it. */
    uint64_t sample;
    uint64_t row;      /* Among the sample's stored rows. */
    uint64_t position; /* Among its rows before any mask. */
};

struct ignore {
    size_t field;
    int64_t *values; /* Sorted and distinct. */
    size_t count;
};

/* All zeros is no filter. */
struct filter {
    struct ignore *ignores; /* In field order. */
    size_t count;
    uint64_t skip_first;
    struct hash hash;
};

/* Sorts the request's values in place and borrows them. Destroy the filter even on failure. */
int filter_init(struct filter *filter, const struct schema *schema,
                const Wire__OpenStream__Rows *request, struct error *err);
void filter_destroy(struct filter *filter);

struct eligible {
    const struct run *runs; /* With one more at the end, which starts at `rows`. */
    uint64_t run_count;
    uint64_t rows;
    uint64_t stride; /* If not 0, there are no runs: all of a mock's samples have this many rows. */
    struct table table;
    struct hash recipe;
};

/* `field` gives each sample's rows. The filter's fields must have as many, with one value each.
 * With `as_stored`, a remote snapshot's samples come in their storage order. */
int eligible_open(struct eligible *eligible, const struct snapshot *snapshot, size_t field,
                  const struct subset *subset, const struct filter *filter, bool as_stored,
                  struct error *err);
/* Points it at the runs in its table. */
void eligible_take_runs(struct eligible *eligible);
void eligible_close(struct eligible *eligible);

/* The run among `count` from `run` on that holds an eligible row. */
static inline const struct run *run_holding(const struct run *run, uint64_t count, uint64_t row) {
    do {
        uint64_t half = count / 2;
        run += run[half].start <= row ? half : 0;
        count -= half;
    } while (count > 1);
    return run;
}
