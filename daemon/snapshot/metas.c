#include "daemon/snapshot/metas.h"

#include "daemon/base/task.h"

#include <string.h>

struct build {
    struct table *table;
    const struct snapshot *snapshot;
    uint64_t count, sample, used;
};

static int add_meta(struct key key, const Record__Sample *record, void *context,
                    struct error *err) {
    (void)key;
    struct build *build = context;
    struct table *table = build->table;
    if (build->sample == build->count)
        return FAIL(err, CODE_DAMAGED, "the index lists more samples than were committed");
    if (build->used + record->meta.len > table->size)
        TRY(table_resize(table, 2 * (build->used + record->meta.len), err));
    if (record->meta.len)
        memcpy((uint8_t *)table->data + build->used, record->meta.data, record->meta.len);
    build->used += record->meta.len;
    ((uint64_t *)table->data)[++build->sample] = build->used;
    return task_advance(build->sample, build->count, err);
}

static int build_table(void *context, struct error *err) {
    struct build *build = context;
    build->used = (build->count + 1) * sizeof(uint64_t);
    TRY(table_create(build->table, build->snapshot->origin.tables, build->used, err));
    *(uint64_t *)build->table->data = build->used;
    TRY(build->snapshot->origin.scan_records(build->snapshot, add_meta, build, err));
    if (build->sample != build->count)
        return FAIL(err, CODE_DAMAGED, "the index lists fewer samples than were committed");
    return table_resize(build->table, build->used, err);
}

int metas_open(struct metas *metas, const struct snapshot *snapshot, struct error *err) {
    struct build build = {&metas->table, snapshot, snapshot->samples + snapshot->variant_count, 0,
                          0};
    *metas = (struct metas){0};
    if (!snapshot->origin.scan_records)
        return CODE_OK;
    return table_obtain(&metas->table, snapshot->origin.tables,
                        snapshot_recipe(snapshot, "metas", "", 0), "gathering the meta",
                        build_table, &build, err);
}
