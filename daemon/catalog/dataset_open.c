#include "daemon/catalog/dataset_open.h"

#include "daemon/dataset/versions.h"
#include "daemon/log/commit_log.h"
#include "daemon/log/cursors.h"
#include "daemon/log/retention.h"
#include "daemon/remote/remote.h"
#include "daemon/segment/appender.h"
#include "daemon/snapshot/mock.h"
#include "daemon/snapshot/snapshot.h"
#include "proto/frame.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct first_records {
    Record__Dataset *dataset;
    const struct mock *mock;
};

static int put_first_records(struct txn *txn, void *context, struct error *err) {
    const struct first_records *first = context;
    Record__Version draft = RECORD__VERSION__INIT;
    draft.number = 1;
    TRY(txn_put(txn, TABLE_INFO, DATASET_RECORD_KEY, &first->dataset->base, err));
    if (!first->mock)
        return versions_put_draft(txn, &draft, err);
    struct totals totals;
    totals_init(&totals, first->mock->schema, &draft);
    mock_count(first->mock, &totals);
    TRY(versions_put_draft(txn, &totals.version, err));
    return versions_commit(txn, &draft.number, err);
}

int dataset_format(int folder, const struct dataset_spec *spec, struct error *err) {
    uint8_t id[DATASET_ID_BYTES];
    TRY(files_random(id, sizeof id, err));
    Record__Dataset record = RECORD__DATASET__INIT;
    record.id = wire_bytes(id, sizeof id);
    record.fingerprint = wire_text(spec->fingerprint);
    record.creator_uid = spec->creator_uid;
    if (spec->location.len) {
        record.location = spec->location;
        record.id = wire_bytes(spec->id, sizeof id);
    }
    if (spec->mock)
        record.mock = spec->mock->recipe;
    if (spec->copy_of) {
        record = *spec->copy_of;
        record.n_fields = 0;
    }
    record.format = dataset_record_format(&record);

    struct index *index;
    TRY(index_open(folder, &index, err));
    int code =
        index_write(index, put_first_records, &(struct first_records){&record, spec->mock}, err);
    index_close(index);
    return code == CODE_OK ? files_sync(folder, err) : code;
}

static int load_schema(struct dataset *dataset, struct error *err) {
    const Record__Dataset *record = dataset->record;
    if (record->mock.len) {
        TRY(mock_load(record->mock, &dataset->mock, err));
        dataset->schema = dataset->mock->schema;
        dataset->blocks = &dataset->mock->blocks;
        return CODE_OK;
    }
    if (record->n_fields == 0)
        return CODE_OK;
    dataset->schema = schema_new(record->key_kind, record->n_fields);
    if (!dataset->schema)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < record->n_fields; i++) {
        const Record__Field *field = record->fields[i];
        TRY(schema_add(dataset->schema, field->name.data, field->name.len, field->dtype,
                       field->rank, err));
        TRY(schema_take_calibration(dataset->schema, field->calibration.data,
                                    field->calibration.len, err));
    }
    return CODE_OK;
}

/* Numbers continue past every file, even one that a crash left before the index named it. */
static int note_segment(int folder, const char *name, void *next_segment) {
    (void)folder;
    uint32_t *next = next_segment;
    size_t prefix = strlen(SEGMENT_PREFIX);
    if (strncmp(name, SEGMENT_PREFIX, prefix) == 0)
        *next =
            (uint32_t)max_u64(*next, min_u64(strtoul(name + prefix, NULL, 10), MAX_SEGMENTS) + 1);
    return CODE_OK;
}

static int load_retention(struct dataset *dataset, struct txn *txn, struct error *err) {
    struct commit_log_head head;
    TRY(commit_log_get_head(txn, &head, err));
    dataset->retention.size_limit = head.size_limit;
    dataset->retention.dropped_samples = head.dropped_samples;
    dataset->retention.was_followed = head.dropped_version > 0;
    dataset->segment_bytes = retention_segment_bytes(head.size_limit);
    return cursors_load(dataset, txn, err);
}

static int load_records(struct txn *txn, void *context, struct error *err) {
    struct dataset *dataset = context;
    Record__Dataset *record;
    TRY(txn_get(txn, TABLE_INFO, DATASET_RECORD_KEY, &record__dataset__descriptor, &record, err));
    dataset->record = record;
    if (!dataset->record || dataset->record->id.len != DATASET_ID_BYTES)
        return FAIL(err, CODE_DAMAGED, "the index does not describe a dataset");
    if (record->format != dataset_record_format(record))
        return FAIL(err, CODE_PROTOCOL,
                    "it has format %u, and this latentd reads 1 to %d; upgrade latentd",
                    record->format, ENCODED_FORMAT);
    memcpy(dataset->id, dataset->record->id.data, sizeof dataset->id);
    memcpy(&dataset->seed, dataset->id, sizeof dataset->seed);

    Record__Version *draft;
    TRY(versions_get_draft(txn, &draft, err));
    dataset->next_key = draft->next_key;
    dataset->next_segment = draft->next_segment;
    record_free(draft);
    TRY(files_each(dataset->folder, note_segment, &dataset->next_segment, err));
    TRY(load_retention(dataset, txn, err));
    if (record->location.len && !record->mock.len)
        TRY(remote_open(dataset, txn, err));
    return load_schema(dataset, err);
}

int dataset_open(int folder, const char *name, struct dataset **out, struct error *err) {
    struct dataset *dataset = calloc(1, sizeof *dataset);
    if (!dataset) {
        close(folder);
        return FAIL_MEMORY(err);
    }
    snprintf(dataset->name, sizeof dataset->name, "%s", name);
    dataset->folder = folder;
    dataset->blocks = &dataset->files.source;

    pthread_mutex_init(&dataset->write_lock, NULL);
    pthread_mutex_init(&dataset->table_lock, NULL);
    pthread_mutex_init(&dataset->retention.lock, NULL);

    int code = index_open(folder, &dataset->index, err);
    if (code == CODE_OK)
        code = index_read(dataset->index, load_records, dataset, err);
    segments_init(&dataset->files, folder, dataset->seed);
    dataset->tables = (struct table_folder){folder, dataset->seed, dataset->name, 0};
    if (code != CODE_OK) {
        dataset_close(dataset);
        error_prefix(err, "cannot open dataset %s", quote(name).text);
        return code;
    }
    *out = dataset;
    return CODE_OK;
}

void dataset_close(struct dataset *dataset) {
    struct appender **spares = dataset->spare_appenders.data;
    for (size_t i = 0; i < BUFFER_COUNT(dataset->spare_appenders, struct appender *); i++)
        appender_close(spares[i]);
    buffer_free(&dataset->spare_appenders);
    snapshot_release(dataset->snapshot);
    remote_close(dataset->remote);
    segments_destroy(&dataset->files);
    if (!dataset->mock)
        schema_free(dataset->schema);
    mock_free(dataset->mock);
    index_close(dataset->index);
    record_free(dataset->record);
    for (size_t i = 0; i < BUFFER_COUNT(dataset->old_records, Record__Dataset *); i++)
        record_free(((Record__Dataset **)dataset->old_records.data)[i]);
    buffer_free(&dataset->old_records);

    pthread_mutex_destroy(&dataset->write_lock);
    pthread_mutex_destroy(&dataset->table_lock);
    cursors_free(dataset);
    buffer_free(&dataset->retention.writing);
    pthread_mutex_destroy(&dataset->retention.lock);
    close(dataset->folder);
    free(dataset);
}
