#include "daemon/store/standin.h"

#include <stdlib.h>

static void count_totals(struct standin *standin, struct hash digest) {
    const struct manifest *manifest = standin->dataset.manifest;
    const struct schema *schema = manifest->schema;
    struct totals *totals = &standin->totals;
    totals_init(totals, schema, &(Record__Version)RECORD__VERSION__INIT);
    totals->digest = digest;
    totals->version.number = manifest->version;
    totals->version.samples = manifest->samples;
    for (size_t i = 0; i < schema->field_count; i++) {
        struct field field = schema->fields[i];
        field.first_dim = 0;
        for (uint64_t sample = 0; sample < manifest->samples; sample++) {
            totals->rows[i] += field_rows(&field, manifest_shape(manifest, i, sample));
            totals->bytes[i] += field_bytes(&field, manifest_shape(manifest, i, sample));
        }
    }
}

int standin_open(const struct standin_recipe *recipe, struct standin **out, struct error *err) {
    struct standin *standin = calloc(1, sizeof *standin);
    if (!standin)
        return FAIL_MEMORY(err);
    struct dataset *dataset = &standin->dataset;
    snprintf(dataset->name, sizeof dataset->name, "%s", recipe->name);
    dataset->schema = recipe->schema;
    dataset->folder = recipe->tables;
    segments_init(&dataset->segments, recipe->folder, recipe->seed);
    pthread_mutex_init(&dataset->table_lock, NULL);
    pthread_mutex_init(&dataset->survey_lock, NULL);
    int code = manifest_make(dataset, recipe->digest, recipe->scan, recipe->context, err);
    if (code != CODE_OK) {
        standin_close(standin);
        return code;
    }
    count_totals(standin, recipe->digest);
    *out = standin;
    return CODE_OK;
}

void standin_close(struct standin *standin) {
    if (!standin)
        return;
    manifest_release(standin->dataset.manifest);
    segments_destroy(&standin->dataset.segments);
    pthread_mutex_destroy(&standin->dataset.table_lock);
    pthread_mutex_destroy(&standin->dataset.survey_lock);
    free(standin);
}
