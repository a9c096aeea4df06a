#include "daemon/store/metas.h"

#include "daemon/store/blend.h"
#include "daemon/store/task.h"

#include <string.h>

struct build {
    struct table *table;
    struct dataset *dataset;
    const Record__Version *version;
    uint64_t sample, used;
};

static int add_meta(struct key key, const Record__Sample *record, void *context,
                    struct error *err) {
    (void)key;
    struct build *build = context;
    struct table *table = build->table;
    if (build->sample == build->version->samples)
        return FAIL(err, CODE_DAMAGED, "the index lists more samples than were committed");
    if (build->used + record->meta.len > table->size)
        TRY(table_resize(table, 2 * (build->used + record->meta.len), err));
    if (record->meta.len)
        memcpy((uint8_t *)table->data + build->used, record->meta.data, record->meta.len);
    build->used += record->meta.len;
    ((uint64_t *)table->data)[++build->sample] = build->used;
    return task_advance(build->sample, build->version->samples, err);
}

static int build_table(void *context, struct error *err) {
    struct build *build = context;
    build->used = (build->version->samples + 1) * sizeof(uint64_t);
    TRY(table_create(build->table, build->dataset, build->used, err));
    *(uint64_t *)build->table->data = build->used;
    TRY(build->dataset->blend ? blend_each_meta(build->dataset->blend, add_meta, build, err)
                              : samples_each(build->dataset, build->version, add_meta, build, err));
    if (build->sample != build->version->samples)
        return FAIL(err, CODE_DAMAGED, "the index lists fewer samples than were committed");
    return table_resize(build->table, build->used, err);
}

int metas_open(struct metas *metas, struct dataset *dataset, const Record__Version *version,
               const struct manifest *manifest, struct error *err) {
    struct build build = {&metas->table, dataset, version, 0, 0};
    *metas = (struct metas){0};
    if (manifest->uniform)
        return CODE_OK;
    return table_obtain(&metas->table, dataset, manifest_recipe(manifest, "metas", "", 0),
                        "gathering the meta", build_table, &build, err);
}
