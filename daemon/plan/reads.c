#include "daemon/plan/reads.h"

#include "proto/bounds.h"

#include <stdlib.h>

/* A read that lacks less than this fraction takes the whole block, which other orders can share. */
#define NEARLY_WHOLE 64

#define STRETCHES 1024 /* Of an epoch, in which reads_most_held() counts. */

struct open_read {
    struct read read;
    uint32_t uses; /* 0 for none. */
};

struct planner {
    const struct reading *reading;
    struct reads *reads;
    struct open_read *open; /* For each block. */
};

static bool close_read(struct planner *planner, struct open_read *open) {
    struct reads *reads = planner->reads;
    struct read read = open->read;
    const uint32_t *bounds = planner->reading->blocks->starts + read.block;
    uint64_t uses = open->uses, length = read.end - read.first, size = bounds[1] - bounds[0];
    open->uses = 0;
    if (uses < 2 || (length - min_u64(length, uses)) * REQUESTS_IN_BLOCK > (uses - 1) * size)
        return true;
    if (size - length <= size / NEARLY_WHOLE) {
        read.first = bounds[0];
        read.end = bounds[1];
    }
    if (reads->count == reads->room) {
        size_t room = max_u64(2 * reads->room, 64);
        struct read *list = realloc(reads->list, room * sizeof *list);
        if (!list)
            return false;
        reads->list = list;
        reads->room = room;
    }
    reads->list[reads->count++] = read;
    return true;
}

static bool use(struct planner *planner, uint32_t sample, uint32_t step) {
    uint32_t block = blocks_find(planner->reading->blocks, sample);
    struct open_read *open = &planner->open[block];
    if (open->uses && step - open->read.last_step > planner->reading->reach &&
        !close_read(planner, open))
        return false;
    if (open->uses++ == 0)
        open->read = (struct read){block, sample, sample + 1, step, step};
    open->read.first = (uint32_t)min_u64(open->read.first, sample);
    open->read.end = (uint32_t)max_u64(open->read.end, sample + 1);
    open->read.last_step = step;
    return true;
}

static bool use_step(struct planner *planner, const struct schedule *schedule, uint64_t step) {
    const struct reading *reading = planner->reading;
    uint64_t slots =
        reading->bucketing ? step_batch(reading->bucketing, schedule, step) : reading->slots;
    uint64_t width = slots / reading->lanes, share = slots / reading->ranks;
    uint64_t first = reading->rank * share / width * width;
    uint64_t end = round_up((reading->rank + 1) * share, width);
    const uint32_t *starts = schedule->starts + step * (reading->packs ? reading->slots : 1);
    bool good = true;
    if (reading->packs) {
        for (uint32_t i = starts[first]; good && i < starts[end]; i++)
            good = use(planner, schedule->samples[i], (uint32_t)step);
        return good;
    }
    /* A short batch goes round again. */
    uint32_t size = starts[1] - starts[0];
    for (uint64_t slot = first; good && slot < min_u64(end, first + size); slot++)
        good = use(planner, schedule->samples[starts[0] + slot % size], (uint32_t)step);
    return good;
}

static uint64_t sort_key(const struct read *read) {
    return (uint64_t)read->block << 32 | read->first_step;
}

static int compare_reads(const void *a, const void *b) {
    return (sort_key(a) > sort_key(b)) - (sort_key(a) < sort_key(b));
}

bool reads_plan(struct reads *reads, const struct reading *reading,
                const struct schedule *schedule) {
    struct planner planner = {reading, reads,
                              calloc(reading->blocks->count, sizeof(struct open_read))};
    bool good = planner.open != NULL;
    reads->count = 0;
    for (uint64_t step = 0; good && step < reading->steps; step++)
        good = use_step(&planner, schedule, step);
    for (uint32_t block = 0; good && block < reading->blocks->count; block++)
        good = !planner.open[block].uses || close_read(&planner, &planner.open[block]);
    free(planner.open);
    if (reads->count)
        qsort(reads->list, reads->count, sizeof *reads->list, compare_reads);
    return good;
}

void reads_destroy(struct reads *reads) {
    free(reads->list);
    *reads = (struct reads){0};
}

uint64_t reads_most_held(const struct reads *reads, uint64_t steps, uint64_t lead) {
    uint64_t stretches = min_u64(steps, STRETCHES), most = 0;
    uint64_t changes[2 * STRETCHES + 1] = {0}, held[STRETCHES] = {0};
    /* Over two epochs, since the first reads of one are made in the one before. */
    for (const struct read *read = reads->list; read < reads->list + reads->count; read++) {
        uint64_t from = steps + read->first_step - min_u64(lead, steps);
        changes[from * stretches / steps] += read->end - read->first;
        changes[(steps + read->last_step) * stretches / steps + 1] -= read->end - read->first;
    }
    for (uint64_t i = 0, sum = 0; i < 2 * stretches; i++) {
        sum += changes[i];
        most = max_u64(most, held[i % stretches] += sum);
    }
    return most;
}

const struct read *reads_find(const struct reads *reads, const struct blocks *blocks,
                              uint32_t sample, uint64_t step) {
    if (reads->count == 0)
        return NULL;
    uint64_t key = (uint64_t)blocks_find(blocks, sample) << 32 | step;
    const struct read *read = reads->list;
    for (size_t count = reads->count; count > 1; count -= count / 2)
        read += sort_key(read + count / 2) <= key ? count / 2 : 0;
    bool covers = read->first <= sample && sample < read->end && read->first_step <= step &&
                  step <= read->last_step;
    return covers ? read : NULL;
}
