#include "daemon/snapshot/stored.h"

#include "daemon/base/task.h"
#include "daemon/snapshot/mock.h"

static int scan(const struct snapshot *snapshot, sample_visitor *visit, void *context,
                struct error *err) {
    return samples_each(snapshot->origin.context, snapshot->version, visit, context, err);
}

/* A reference to the last one used, if that is of this version. */
static struct snapshot *take_last(struct dataset *dataset, uint64_t version, struct hash digest) {
    pthread_mutex_lock(&dataset->table_lock);
    struct snapshot *last = dataset->snapshot;
    bool fits = last && last->version->number == version && hash_equal(last->digest, digest) &&
                last->schema == dataset_schema(dataset);
    if (fits)
        last->references++;
    pthread_mutex_unlock(&dataset->table_lock);
    return fits ? last : NULL;
}

static int load(struct dataset *dataset, const Record__Version *version, struct snapshot **out,
                struct error *err) {
    struct snapshot_origin origin = {.name = dataset->name,
                                     .schema = dataset_schema(dataset),
                                     .blocks = dataset->blocks,
                                     .tables = &dataset->tables,
                                     .scan_records = scan,
                                     .context = dataset};
    TRY(snapshot_new(&origin, version, out, err));
    TRY(dataset->mock ? mock_describe(dataset, *out, err) : snapshot_load(*out, err));
    /* A table that was kept has not been compared with these totals, which size what comes next. */
    if ((*out)->samples != version->samples ||
        (version->samples &&
         min_u64(version->n_rows, version->n_bytes) < origin.schema->field_count))
        return FAIL(err, CODE_DAMAGED, "its totals do not fit its samples");
    (*out)->references++;
    pthread_mutex_lock(&dataset->table_lock);
    struct snapshot *last = dataset->snapshot;
    dataset->snapshot = *out;
    pthread_mutex_unlock(&dataset->table_lock);
    snapshot_release(last);
    return CODE_OK;
}

int stored_snapshot(struct dataset *dataset, const Record__Version *version, struct snapshot **out,
                    struct error *err) {
    struct hash digest = hash_load(version->digest.data, version->digest.len);
    if ((*out = take_last(dataset, version->number, digest)))
        return CODE_OK;
    struct task task = {.owner = dataset,
                        .recipe = digest,
                        .what = "listing the samples",
                        .dataset = dataset->name};
    TRY(task_begin(&task, err));
    /* Those who waited share it, which matters where the disk has no room to keep the table. */
    *out = take_last(dataset, version->number, digest);
    int code = *out ? CODE_OK : load(dataset, version, out, err);
    task_end(&task);
    if (code != CODE_OK) {
        error_prefix(err, "cannot read dataset %s", quote(dataset->name).text);
        snapshot_release(*out);
        *out = NULL;
    }
    return code;
}
