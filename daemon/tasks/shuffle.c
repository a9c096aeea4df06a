/* A record is a row's new place and then its bytes of each new field. */
#include "daemon/tasks/shuffle.h"

#include "daemon/base/shared_memory.h"
#include "daemon/dataset/versions.h"
#include "daemon/index/totals.h"
#include "daemon/snapshot/stored.h"
#include "daemon/stream/rows/rows.h"
#include "daemon/tasks/sorter.h"
#include "daemon/write/builder.h"
#include "proto/dtype.h"
#include "proto/frame.h"
#include "proto/json.h"

#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define SOURCE_KEY "source_key"
#define SOURCE_POSITION "source_position"
#define MOST_ROWS 1024 /* In a new sample, which also takes at most SAMPLE_BYTES. */
#define SAMPLE_BYTES (4 * MIB)
#define RECORDS_HELD MIB

struct new_field {
    const char *name;
    enum { COPIED, KEYS, POSITIONS } kind;
    size_t index; /* Among the served ones, if it is copied. */
    uint32_t dtype, rank;
    const uint64_t *row_dims;
    uint64_t row_bytes, offset;
};

struct shuffle {
    struct dataset *dataset;
    const struct shuffling *shuffling;
    struct rows *rows;
    struct new_field fields[MAX_FIELDS + 2];
    size_t field_count;
    uint64_t longest_key;

    struct sorting sorting;
    struct sorter *sorter;
    struct receipt receipt;
    struct block_load load;
    uint8_t *records, *column; /* Each has room for a unit of records. */

    struct dataset *made;
    struct builder builder;
    struct hasher *hasher;
    struct totals totals;
    uint64_t *dims;
    double losses[2 * MAX_FIELDS];
};

static int compare_fields(const void *a, const void *b) {
    return strcmp(((const struct new_field *)a)->name, ((const struct new_field *)b)->name);
}

/* Rows that were shuffled before keep their first source. */
static int choose_fields(struct shuffle *shuffle, struct error *err) {
    const struct rows *rows = shuffle->rows;
    const struct snapshot *snapshot = rows->snapshot;
    unsigned taken = 0;
    for (size_t i = 0; i < rows->field_count; i++) {
        const struct field *field = &snapshot->schema->fields[rows->fields[i].field];
        taken += strcmp(field->name, SOURCE_KEY) == 0 || strcmp(field->name, SOURCE_POSITION) == 0;
        shuffle->fields[shuffle->field_count++] = (struct new_field){field->name,
                                                                     COPIED,
                                                                     i,
                                                                     field->dtype,
                                                                     field->rank ? field->rank : 1,
                                                                     rows->fields[i].row_dims,
                                                                     rows->fields[i].in_bytes,
                                                                     0};
    }
    if (taken == 1 || (!taken && rows->field_count + 2 > MAX_FIELDS))
        return FAIL(err, CODE_INVALID,
                    "a shuffle adds the fields '" SOURCE_KEY "' and '" SOURCE_POSITION
                    "', but %s; leave %s out with --fields",
                    taken ? "the dataset has one of that name" : "that would make too many",
                    taken ? "it" : "two");
    bool strings = snapshot->schema->key_kind == KEY_STRING;
    for (uint64_t sample = 0; strings && sample < snapshot->samples; sample++)
        shuffle->longest_key = max_u64(shuffle->longest_key, SNAPSHOT_KEY(snapshot, sample).size);
    if (!taken) {
        shuffle->fields[shuffle->field_count++] =
            strings
                ? (struct new_field){SOURCE_KEY,
                                     KEYS,
                                     0,
                                     DTYPE_U8,
                                     2,
                                     &shuffle->longest_key,
                                     shuffle->longest_key,
                                     0}
                : (struct new_field){SOURCE_KEY, KEYS, 0, DTYPE_I64, 1, NULL, sizeof(int64_t), 0};
        shuffle->fields[shuffle->field_count++] = (struct new_field){
            SOURCE_POSITION, POSITIONS, 0, DTYPE_I64, 1, NULL, sizeof(int64_t), 0};
    }
    qsort(shuffle->fields, shuffle->field_count, sizeof *shuffle->fields, compare_fields);
    shuffle->sorting.record_bytes = sizeof(uint64_t);
    for (size_t i = 0; i < shuffle->field_count; i++) {
        shuffle->fields[i].offset = shuffle->sorting.record_bytes;
        shuffle->sorting.record_bytes += shuffle->fields[i].row_bytes;
    }
    return CODE_OK;
}

/* Text to free(), or NULL. */
static char *make_fingerprint(const struct shuffle *shuffle) {
    const struct dataset *dataset = shuffle->dataset;
    ProtobufCBinaryData old = dataset->record->fingerprint;
    char seed[24];
    snprintf(seed, sizeof seed, "%llu", (unsigned long long)shuffle->shuffling->request->seed);
    json_t *fingerprint = json_pack(
        "{ss ss ss so}", "shuffle_of", dataset->name, "digest",
        phrase_hex(shuffle->rows->snapshot->digest.bytes, HASH_BYTES).text, "seed", seed, "source",
        old.len ? json_loadb((const char *)old.data, old.len, 0, NULL) : json_null());
    char *text = fingerprint ? json_to_text(fingerprint, JSON_COMPACT | JSON_SORT_KEYS) : NULL;
    json_decref(fingerprint);
    return text;
}

static const struct field *source_field(const struct shuffle *shuffle,
                                        const struct new_field *field) {
    return &shuffle->rows->snapshot->schema->fields[shuffle->rows->fields[field->index].field];
}

/* Each row takes an equal share of the source's. */
static void share_losses(const struct shuffle *shuffle, uint64_t rows, double *losses) {
    const Record__Version *source = shuffle->rows->snapshot->version;
    double share = (double)rows / (double)shuffle->sorting.count;
    for (size_t i = 0; i < shuffle->field_count; i++) {
        if (!dataset_schema(shuffle->made)->fields[i].encoding)
            continue;
        size_t first = source_field(shuffle, &shuffle->fields[i])->first_loss;
        for (size_t at = first; at < first + 2; at++)
            *losses++ = at < source->n_losses ? fmax(source->losses[at], 0) * share : 0;
    }
}

static int begin_dataset(struct shuffle *shuffle, struct error *err) {
    char *fingerprint = make_fingerprint(shuffle);
    struct dataset_spec spec = {.fingerprint = fingerprint,
                                .creator_uid = shuffle->shuffling->creator_uid};
    int code = fingerprint ? store_begin(shuffle->dataset->store, &spec, &shuffle->made, err)
                           : FAIL_MEMORY(err);
    free(fingerprint);
    TRY(code);
    struct schema *schema = schema_new(KEY_INTEGER, shuffle->field_count);
    code = schema ? CODE_OK : FAIL_MEMORY(err);
    for (size_t i = 0; code == CODE_OK && i < shuffle->field_count; i++) {
        const struct new_field *field = &shuffle->fields[i];
        code = schema_add(schema, field->name, strlen(field->name), field->dtype, field->rank, err);
        if (code == CODE_OK && field->kind == COPIED)
            code = schema_share_encoding(schema, source_field(shuffle, field)->encoding, err);
    }
    if (code != CODE_OK || (code = dataset_set_schema(shuffle->made, schema, err)) != CODE_OK) {
        schema_free(schema);
        return code;
    }
    Record__Version first = RECORD__VERSION__INIT;
    first.number = 1;
    totals_init(&shuffle->totals, schema, &first);
    shuffle->builder.dataset = shuffle->made;
    shuffle->hasher = hasher_new();
    shuffle->dims = calloc(schema->dim_count, sizeof *shuffle->dims);
    return shuffle->hasher && shuffle->dims ? CODE_OK : FAIL_MEMORY(err);
}

static int add_sample(struct shuffle *shuffle, const uint8_t *records, uint64_t count,
                      struct error *err) {
    const struct schema *schema = dataset_schema(shuffle->made);
    Record__Version *version = &shuffle->totals.version;
    uint8_t key[INTEGER_KEY_BYTES], *out = shuffle->column;
    key_encode_integer(version->next_key++, key);
    hasher_begin_sample(shuffle->hasher, KEY_INTEGER, (struct key){key, sizeof key}, NULL, 0);
    for (size_t i = 0; i < shuffle->field_count; i++) {
        const struct new_field *field = &shuffle->fields[i];
        uint64_t *dims = shuffle->dims + schema->fields[i].first_dim;
        dims[0] = count;
        for (uint32_t axis = 1; axis < field->rank; axis++)
            dims[axis] = field->row_dims[axis - 1];
        for (uint64_t row = 0; row < count; row++)
            memcpy(out + row * field->row_bytes,
                   records + row * shuffle->sorting.record_bytes + field->offset, field->row_bytes);
        field_begin_hash(&schema->fields[i], shuffle->dims, shuffle->hasher);
        hasher_update(shuffle->hasher, out, count * field->row_bytes);
        out += count * field->row_bytes;
    }
    struct hash hash = hasher_finish(shuffle->hasher);
    Record__Sample record = RECORD__SAMPLE__INIT;
    record.hash = wire_bytes(&hash, sizeof hash);
    record.n_dims = schema->dim_count;
    record.dims = shuffle->dims;
    record.n_losses = schema->loss_count;
    record.losses = shuffle->losses;
    share_losses(shuffle, count, shuffle->losses);
    totals_count(&shuffle->totals, &record, 1);
    version->changes++;
    TRY(builder_add(&shuffle->builder, (struct key){key, sizeof key}, 1, &record, err));
    TRY(builder_feed(&shuffle->builder, shuffle->column, (size_t)(out - shuffle->column), err));
    return shuffle->builder.held_bytes > RECORDS_HELD ? builder_flush(&shuffle->builder, err)
                                                      : CODE_OK;
}

static int take_sorted(void *context, const uint8_t *records, uint64_t count, struct error *err) {
    struct shuffle *shuffle = context;
    const struct sorting *sorting = &shuffle->sorting;
    for (uint64_t done = 0, rows; done < count; done += rows) {
        rows = min_u64(count - done, sorting->unit);
        TRY(add_sample(shuffle, records + done * sorting->record_bytes, rows, err));
        TRY(progress_add(sorting->progress, rows * sorting->record_bytes, err));
    }
    return CODE_OK;
}

static void write_sources(const struct shuffle *shuffle, const struct new_field *field,
                          uint64_t first, uint64_t count) {
    const struct rows *rows = shuffle->rows;
    const struct run *run = run_holding(rows->eligible.runs, rows->eligible.run_count, first);
    uint8_t *out = shuffle->records + field->offset;
    for (uint64_t row = first; row < first + count; row++, out += shuffle->sorting.record_bytes) {
        run += row == run[1].start;
        struct key key = SNAPSHOT_KEY(rows->snapshot, run->sample);
        if (field->dtype == DTYPE_U8) {
            memset(out, 0, field->row_bytes);
            memcpy(out, key.bytes, key.size);
            continue;
        }
        int64_t value = field->kind == KEYS ? key_decode_integer(key.bytes)
                                            : (int64_t)(run->position + row - run->start);
        memcpy(out, &value, sizeof value);
    }
}

static int make_records(struct shuffle *shuffle, uint64_t first, uint64_t count,
                        struct error *err) {
    for (size_t i = 0; i < shuffle->field_count; i++) {
        const struct new_field *field = &shuffle->fields[i];
        if (field->kind != COPIED) {
            write_sources(shuffle, field, first, count);
            continue;
        }
        block_load_begin(&shuffle->load, shuffle->column,
                         block_load_room(count * field->row_bytes, BLOCK_LOAD_ANY_SKEW));
        TRY(rows_load(shuffle->rows, field->index, first, first + count, &shuffle->load, err));
        for (uint64_t row = 0; row < count; row++)
            memcpy(shuffle->records + row * shuffle->sorting.record_bytes + field->offset,
                   shuffle->load.bytes + row * field->row_bytes, field->row_bytes);
    }
    return CODE_OK;
}

static int deal_rows(struct shuffle *shuffle, struct error *err) {
    const struct sorting *sorting = &shuffle->sorting;
    struct permutation places;
    permutation_init(&places, sorting->count, seed_derive(shuffle->shuffling->request->seed, 0));
    for (uint64_t first = 0, count; first < sorting->count; first += count) {
        uint64_t to[MOST_ROWS];
        count = min_u64(sorting->count - first, sorting->unit);
        TRY(make_records(shuffle, first, count, err));
        permutation_range(&places, first, count, to);
        for (uint64_t row = 0; row < count; row++) {
            uint8_t *record = shuffle->records + row * sorting->record_bytes;
            memcpy(record, &to[row], sizeof *to);
            TRY(sorter_add(shuffle->sorter, record, err));
        }
        TRY(progress_add(sorting->progress, count * sorting->record_bytes, err));
    }
    return CODE_OK;
}

static int take_memory(struct shuffle *shuffle, struct error *err) {
    struct sorting *sorting = &shuffle->sorting;
    sorting->count = shuffle->rows->eligible.rows;
    sorting->unit = min_u64(max_u64(SAMPLE_BYTES / sorting->record_bytes, 1), MOST_ROWS);
    uint64_t unit_bytes = round_up(sorting->unit * sorting->record_bytes, CHUNK_PAGE) + CHUNK_PAGE;
    uint64_t all = sorting->count * sorting->record_bytes;
    sorting->memory =
        max_u64(min_u64(shuffle->shuffling->memory, all + unit_bytes), 2 * unit_bytes);
    sorting->progress->total = 2 * all;
    TRY(files_check_room(shuffle->dataset->folder, all + min_u64(all, sorting->memory),
                         "a shuffled copy", err));
    TRY(budget_charge(shuffle->shuffling->budget,
                      sorting->memory + sorter_extra_bytes(sorting) + 2 * unit_bytes, "a shuffle",
                      &shuffle->receipt, err));
    shuffle->records = malloc(unit_bytes);
    shuffle->column = aligned_alloc(CHUNK_PAGE, unit_bytes);
    return shuffle->records && shuffle->column ? CODE_OK : FAIL_MEMORY(err);
}

static int commit(struct txn *txn, void *context, struct error *err) {
    uint64_t number;
    TRY(versions_put_draft(txn, context, err));
    return versions_commit(txn, &number, err);
}

static int make(struct shuffle *shuffle, const Record__Version *version, struct dataset *dataset,
                struct error *err) {
    const Wire__Rewrite__Shuffle *request = shuffle->shuffling->request;
    Wire__OpenStream__Rows kind = WIRE__OPEN_STREAM__ROWS__INIT;
    Wire__OpenStream all = WIRE__OPEN_STREAM__INIT;
    kind.global_batch = kind.window_bytes = all.data_size = 1;
    all.rows = &kind;
    all.n_fields = request->n_fields;
    all.fields = request->fields;
    struct snapshot *snapshot;
    TRY(stored_snapshot(dataset, version, &snapshot, err));
    int code = rows_open(snapshot, &all, shuffle->shuffling->budget, 1, &shuffle->rows, err);
    snapshot_release(snapshot);
    TRY(code);
    TRY(choose_fields(shuffle, err));
    TRY(take_memory(shuffle, err));
    TRY(begin_dataset(shuffle, err));
    shuffle->sorting.folder = shuffle->made->folder;
    TRY(sorter_new(&shuffle->sorting, &shuffle->sorter, err));
    TRY(deal_rows(shuffle, err));
    TRY(sorter_finish(shuffle->sorter, err));
    TRY(builder_flush(&shuffle->builder, err));
    shuffle->totals.version.next_segment = shuffle->made->next_segment;
    return index_write(shuffle->made->index, commit, &shuffle->totals.version, err);
}

int shuffle_run(struct dataset *dataset, const Record__Version *version,
                const struct shuffling *shuffling, struct error *err) {
    ProtobufCBinaryData name = shuffling->request->new_name;
    if (dataset->mock)
        return FAIL(err, CODE_INVALID, "%s is a mock, whose rows are random already",
                    quote(dataset->name).text);
    TRY(dataset_check_stored(dataset, "shuffled", err));
    TRY(store_check_free(dataset->store, name.data, name.len, err));
    struct shuffle *shuffle = calloc(1, sizeof *shuffle);
    if (!shuffle)
        return FAIL_MEMORY(err);
    shuffle->shuffling = shuffling;
    shuffle->dataset = dataset;
    shuffle->sorting =
        (struct sorting){.progress = shuffling->progress, .take = take_sorted, .context = shuffle};
    block_reader_open(&shuffle->load.reader, dataset->blocks, true);
    int code = make(shuffle, version, dataset, err);

    builder_destroy(&shuffle->builder);
    sorter_free(shuffle->sorter);
    if (code == CODE_OK)
        code = store_publish(shuffle->made, name.data, name.len, err);
    else
        store_abandon(shuffle->made);
    if (shuffle->rows)
        shuffle->rows->source.free(&shuffle->rows->source);
    block_load_destroy(&shuffle->load);
    hasher_free(shuffle->hasher);
    budget_refund(&shuffle->receipt);
    free(shuffle->records);
    free(shuffle->column);
    free(shuffle->dims);
    free(shuffle);
    return code;
}
