#include "daemon/dataset/dataset.h"

#include "proto/frame.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int put_record(struct txn *txn, void *record, struct error *err) {
    return txn_put(txn, TABLE_INFO, DATASET_RECORD_KEY, record, err);
}

uint32_t dataset_record_format(const Record__Dataset *record) {
    bool encoded = false;
    for (size_t i = 0; i < record->n_fields; i++)
        encoded |= record->fields[i]->calibration.len > 0;
    return record->location.len ? ATTACHED_FORMAT : encoded ? ENCODED_FORMAT : STORE_FORMAT;
}

const struct schema *dataset_schema(struct dataset *dataset) {
    static const struct schema none;
    const struct schema *schema = dataset->schema;
    return schema ? schema : &none;
}

int dataset_set_schema(struct dataset *dataset, struct schema *schema, struct error *err) {
    Record__Field fields[MAX_FIELDS], *pointers[MAX_FIELDS];
    for (size_t i = 0; i < schema->field_count; i++) {
        record__field__init(&fields[i]);
        fields[i].name = wire_text(schema->fields[i].name);
        fields[i].dtype = schema->fields[i].dtype;
        fields[i].rank = schema->fields[i].rank;
        const struct encoding *encoding = schema->fields[i].encoding;
        if (encoding)
            fields[i].calibration = wire_bytes(encoding->calibration, encoding->calibration_size);
        pointers[i] = &fields[i];
    }
    Record__Dataset record = *dataset->record;
    record.key_kind = schema->key_kind;
    record.n_fields = schema->field_count;
    record.fields = pointers;
    record.format = dataset_record_format(&record);
    TRY(index_write(dataset->index, put_record, &record, err));
    dataset->schema = schema;
    return CODE_OK;
}

int dataset_check_not_frozen(const struct dataset *dataset, struct error *err) {
    return dataset->frozen
               ? FAIL(err, CODE_BUSY,
                      "dataset %s is being compacted or repaired; wait for that to end, or stop it",
                      quote(dataset->name).text)
               : CODE_OK;
}

/* A rewritten index would lose its commit log. */
static int check_rewrite(struct dataset *dataset, struct error *err) {
    if (dataset->retention.size_limit)
        return FAIL(err, CODE_INVALID,
                    "dataset %s has a size limit, so its samples only ever leave in the order in "
                    "which they came; to change it otherwise, export it and import it again",
                    quote(dataset->name).text);
    pthread_mutex_lock(&dataset->retention.lock);
    bool followed = dataset->retention.followers != NULL;
    pthread_mutex_unlock(&dataset->retention.lock);
    return followed
               ? FAIL(err, CODE_BUSY,
                      "dataset %s has loaders with follow=True; close them first, or see whose "
                      "they are with `latentctl status`",
                      quote(dataset->name).text)
               : CODE_OK;
}

int dataset_check_stored(const struct dataset *dataset, const char *what, struct error *err) {
    ProtobufCBinaryData location = dataset->record->location;
    return dataset->remote
               ? FAIL(err, CODE_INVALID,
                      "dataset %s is this node's list of what %s holds, so it cannot be %s; name "
                      "the location itself, or copy it into the store first",
                      quote(dataset->name).text, quote_bytes(location.data, location.len).text,
                      what)
               : CODE_OK;
}

int dataset_freeze(struct dataset *dataset, struct error *err) {
    TRY(dataset_check_stored(dataset, "compacted or repaired", err));
    pthread_mutex_lock(&dataset->write_lock);
    int code = dataset_check_not_frozen(dataset, err);
    if (code == CODE_OK && dataset->writers)
        code = FAIL(err, CODE_BUSY,
                    "dataset %s is in use (writers: %u); close them first, or see whose they are "
                    "with `latentctl status`",
                    quote(dataset->name).text, dataset->writers);
    if (code == CODE_OK)
        code = check_rewrite(dataset, err);
    if (code == CODE_OK)
        dataset->frozen = true;
    pthread_mutex_unlock(&dataset->write_lock);
    return code;
}
