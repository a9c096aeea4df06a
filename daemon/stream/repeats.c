#include "daemon/stream/repeats.h"

#include "daemon/base/shared_memory.h"
#include "daemon/plan/portions.h"
#include "daemon/plan/schedule.h"

#include <inttypes.h>
#include <stdlib.h>

struct repeats {
    const struct snapshot_origin *origin;

    struct portion portions[MAX_MIXED];
    const struct run *runs[MAX_MIXED]; /* Each dataset's first. */
    struct portion_walk serving;
    uint64_t most_items;
    struct table *table;
};

static int settle(struct repeats *repeats, struct batch_source *source, struct error *err) {
    const struct snapshot_origin *origin = repeats->origin;
    for (size_t i = 0; i < origin->range_count; i++)
        if ((repeats->portions[i].weight = origin->ranges[i].weight) && !repeats->portions[i].units)
            return FAIL(err, CODE_INVALID,
                        "dataset %s has no %s for its share of the mixture; leave it out, or give "
                        "it a weight of 0",
                        quote(origin->ranges[i].name).text, source->noun);
    if (!(repeats->most_items = portions_settle(repeats->portions, origin->range_count,
                                                (uint32_t)max_u64(origin->repeats, 1))))
        return FAIL(err, CODE_INVALID,
                    "an epoch serves every dataset whole, so these weights would repeat more than "
                    "%" PRIu64 " samples; `select` a part of the datasets that are large for their "
                    "weights%s",
                    PORTIONS_MAX_REPEATS, origin->repeats > 1 ? ", or `repeat` less often" : "");
    repeats->serving.portions = repeats->portions;
    repeats->serving.count = origin->range_count;
    repeats->serving.in_turns = source->in_turns;
    for (size_t i = 0; i < origin->range_count; i++) {
        const uint64_t pair[] = {repeats->portions[i].units, repeats->portions[i].quota};
        if (!buffer_append(&source->portions, pair, sizeof pair))
            return FAIL_MEMORY(err);
    }
    return CODE_OK;
}

static uint64_t rows_of(const void *context, size_t portion, uint64_t item) {
    const struct run *run = ((const struct repeats *)context)->runs[portion] + item;
    return run[1].start - run->start;
}

static int list_runs(void *context, struct error *err) {
    struct repeats *repeats = context;
    TRY(table_create(repeats->table, repeats->origin->tables,
                     (repeats->most_items + 1) * sizeof(struct run), err));
    struct run *runs = repeats->table->data;
    uint64_t count = 0, rows = 0;
    for (struct portion_item item; portions_next(&repeats->serving, &item); rows += item.units) {
        runs[count] = repeats->runs[item.portion][item.item];
        runs[count++].start = rows;
    }
    runs[count] = (struct run){.start = rows};
    return table_resize(repeats->table, (count + 1) * sizeof *runs, err);
}

int repeat_rows(struct batch_source *source, const struct snapshot *snapshot, bool shuffled,
                struct hash picking, struct eligible *eligible, struct error *err) {
    const struct snapshot_origin *origin = &snapshot->origin;
    source->in_turns = !shuffled;
    struct eligible repeated = {0};
    struct repeats repeats = {.origin = origin, .table = &repeated.table};
    repeats.serving = (struct portion_walk){.units_of = rows_of, .context = &repeats};
    const struct run *run = eligible->runs, *end = run + eligible->run_count;
    for (size_t i = 0; i < origin->range_count; i++) {

        for (repeats.runs[i] = run;
             run < end && run->sample < origin->ranges[i].first + origin->ranges[i].count;)
            run++;
        repeats.portions[i] = (struct portion){.items = (uint64_t)(run - repeats.runs[i]),
                                               .units = run->start - repeats.runs[i]->start};
    }
    TRY(settle(&repeats, source, err));
    repeated.recipe =
        snapshot_recipe(snapshot, shuffled ? "repeats" : "turns", &picking, sizeof picking);
    int code = table_obtain(&repeated.table, origin->tables, repeated.recipe, "repeating the rows",
                            list_runs, &repeats, err);
    eligible_close(eligible);
    *eligible = repeated;
    TRY(code);
    eligible_take_runs(eligible);
    return CODE_OK;
}

int repeat_samples(struct batch_source *source, const struct snapshot *snapshot, bool shuffled,
                   struct budget *budget, uint32_t **ids, uint32_t *count, struct receipt *receipt,
                   struct error *err) {
    const struct snapshot_origin *origin = &snapshot->origin;
    source->in_turns = !shuffled;
    struct repeats repeats = {.origin = origin};
    uint64_t total = 0;
    for (size_t i = 0; i < origin->range_count; i++) {
        uint64_t samples = origin->ranges[i].count;
        repeats.portions[i] = (struct portion){.items = samples, .units = samples};
    }
    TRY(settle(&repeats, source, err));
    for (size_t i = 0; i < origin->range_count; i++)
        total += repeats.portions[i].quota;
    if (total == 0 || total > SCHEDULE_MAX_SAMPLES)
        return FAIL(err, CODE_INVALID,
                    "an epoch of the mixture has %" PRIu64 " samples, and the limit is %" PRIu64,
                    total, SCHEDULE_MAX_SAMPLES);
    TRY(budget_charge(budget, total * sizeof **ids, "the mixture's list of samples", receipt, err));
    if (!(*ids = malloc(total * sizeof **ids)))
        return FAIL_MEMORY(err);
    *count = 0;
    for (struct portion_item item; portions_next(&repeats.serving, &item);)
        (*ids)[(*count)++] = (uint32_t)(origin->ranges[item.portion].first + item.item);
    return CODE_OK;
}
