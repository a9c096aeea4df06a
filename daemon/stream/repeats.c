#include "daemon/stream/repeats.h"

#include "daemon/base/shared_memory.h"
#include "daemon/plan/portions.h"
#include "daemon/plan/schedule.h"

#include <inttypes.h>
#include <stdlib.h>

struct menu {
    const struct snapshot_origin *origin;
    bool in_turns;
    struct portion portions[MAX_MIXED];
    const struct run *runs[MAX_MIXED]; /* Each dataset's first. */
    struct serving serving;
    uint64_t helpings;
    struct table *table;
};

static int settle(struct menu *menu, struct source *source, struct error *err) {
    const struct snapshot_origin *origin = menu->origin;
    for (size_t i = 0; i < origin->range_count; i++)
        if ((menu->portions[i].weight = origin->ranges[i].weight) && !menu->portions[i].units)
            return FAIL(err, CODE_INVALID,
                        "dataset %s has no %s for its share of the mixture; leave it out, or give "
                        "it a weight of 0",
                        quote(origin->ranges[i].name).text, source->noun);
    if (!(menu->helpings = portions_settle(menu->portions, origin->range_count)))
        return FAIL(err, CODE_INVALID,
                    "an epoch serves every dataset whole, so these weights would repeat more than "
                    "%" PRIu64 " samples; `select` a part of the datasets that are large for their "
                    "weights",
                    PORTIONS_MAX_REPEATS);
    menu->serving.portions = menu->portions;
    menu->serving.count = origin->range_count;
    menu->serving.in_turns = menu->in_turns;
    for (size_t i = 0; i < origin->range_count; i++) {
        const uint64_t pair[] = {menu->portions[i].units, menu->portions[i].quota};
        if (!buffer_append(&source->portions, pair, sizeof pair))
            return FAIL_MEMORY(err);
    }
    return CODE_OK;
}

static uint64_t rows_of(const void *context, size_t portion, uint64_t item) {
    const struct run *run = ((const struct menu *)context)->runs[portion] + item;
    return run[1].start - run->start;
}

static int list_runs(void *context, struct error *err) {
    struct menu *menu = context;
    TRY(table_create(menu->table, menu->origin->tables, (menu->helpings + 1) * sizeof(struct run),
                     err));
    struct run *runs = menu->table->data;
    uint64_t count = 0, rows = 0;
    for (struct helping helping; portions_next(&menu->serving, &helping); rows += helping.units) {
        runs[count] = menu->runs[helping.portion][helping.item];
        runs[count++].start = rows;
    }
    runs[count] = (struct run){.start = rows};
    return table_resize(menu->table, (count + 1) * sizeof *runs, err);
}

int repeat_rows(struct source *source, const struct snapshot *snapshot, bool shuffled,
                struct hash picking, struct eligible *eligible, struct error *err) {
    const struct snapshot_origin *origin = &snapshot->origin;
    struct eligible repeated = {0};
    struct menu menu = {.origin = origin, .in_turns = !shuffled, .table = &repeated.table};
    menu.serving = (struct serving){.units_of = rows_of, .context = &menu};
    const struct run *run = eligible->runs, *end = run + eligible->run_count;
    for (size_t i = 0; i < origin->range_count; i++) {

        for (menu.runs[i] = run;
             run < end && run->sample < origin->ranges[i].first + origin->ranges[i].count;)
            run++;
        menu.portions[i] = (struct portion){.items = (uint64_t)(run - menu.runs[i]),
                                            .units = run->start - menu.runs[i]->start};
    }
    TRY(settle(&menu, source, err));
    int code = table_obtain(
        &repeated.table, origin->tables,
        snapshot_recipe(snapshot, shuffled ? "repeats" : "turns", &picking, sizeof picking),
        "repeating the rows", list_runs, &menu, err);
    eligible_close(eligible);
    *eligible = repeated;
    TRY(code);
    eligible->runs = eligible->table.data;
    eligible->run_count = eligible->table.size / sizeof(struct run) - 1;
    eligible->rows = eligible->runs[eligible->run_count].start;
    return CODE_OK;
}

int repeat_samples(struct source *source, const struct snapshot *snapshot, bool shuffled,
                   struct budget *budget, uint32_t **ids, uint32_t *count, struct receipt *receipt,
                   struct error *err) {
    const struct snapshot_origin *origin = &snapshot->origin;
    struct menu menu = {.origin = origin, .in_turns = !shuffled};
    uint64_t total = 0;
    for (size_t i = 0; i < origin->range_count; i++) {
        uint64_t samples = origin->ranges[i].count;
        menu.portions[i] = (struct portion){.items = samples, .units = samples};
    }
    TRY(settle(&menu, source, err));
    for (size_t i = 0; i < origin->range_count; i++)
        total += menu.portions[i].quota;
    if (total == 0 || total > SCHEDULE_MAX_SAMPLES)
        return FAIL(err, CODE_INVALID,
                    "an epoch of the mixture has %" PRIu64 " samples, and the limit is %" PRIu64,
                    total, SCHEDULE_MAX_SAMPLES);
    TRY(budget_charge(budget, total * sizeof **ids, "the mixture's list of samples", receipt, err));
    if (!(*ids = malloc(total * sizeof **ids)))
        return FAIL_MEMORY(err);
    *count = 0;
    for (struct helping helping; portions_next(&menu.serving, &helping);)
        (*ids)[(*count)++] = (uint32_t)(origin->ranges[helping.portion].first + helping.item);
    return CODE_OK;
}
