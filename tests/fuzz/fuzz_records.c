/* An input picks an act and changes its dataset's files before the daemon opens them.
 *
 * It either replaces one record of the index, with a checksum that fits, and then the act may give
 * anything but a crash or a hang. Or it changes a derived table as it lies on disk, and then the
 * act must give the right data. */
#include "daemon/dataset/dataset.h"
#include "daemon/log/commit_log.h"
#include "proto/frame.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/weight.h"
#include "tests/support/c/acts.h"
#include "tests/support/c/check.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#define MOST_RECORDS 32
#define TABLE_CHANGE 255

/* The record's new message follows. For a table: which, where, and the bytes or none to cut it. */
struct head {
    uint8_t act, record;
};

struct record {
    enum table_id table;
    const ProtobufCMessageDescriptor *type;
    struct buffer key, message;
};

static struct catalogue {
    size_t count;
    struct record records[MOST_RECORDS];
} catalogues[COUNT_OF(act_datasets)];

static struct catalogue *catalogue_of(const struct act *act) {
    size_t i = 0;
    while (i + 1 < COUNT_OF(act_datasets) && strcmp(act_datasets[i], act->dataset) != 0)
        i++;
    return &catalogues[i];
}

static void in_index(const char *name, bool writes, txn_body *body, void *context) {
    struct error err;
    struct index *index;
    int folder = stage_folder(name);
    MUST(index_open(folder, &index, &err));
    MUST((writes ? index_write : index_read)(index, body, context, &err));
    index_close(index);
    close(folder);
}

static const ProtobufCMessageDescriptor *type_of(enum table_id table, struct key key) {
    if (table == TABLE_LOG)
        return *key.bytes == LOG_HEAD         ? &record__log_head__descriptor
               : *key.bytes == LOG_SEGMENT    ? &record__segment_use__descriptor
               : *key.bytes == LOG_SEEK_POINT ? &record__seek_point__descriptor
               : *key.bytes == LOG_CURSOR     ? &record__cursor__descriptor
                                              : &record__listed__descriptor;
    if (table == TABLE_SAMPLES || table == TABLE_WRITERS)
        return table == TABLE_SAMPLES ? &record__sample__descriptor : &record__writer__descriptor;
    return key_compare(key, DATASET_RECORD_KEY) == 0 ? &record__dataset__descriptor
                                                     : &record__version__descriptor;
}

static int list_records(struct txn *txn, void *context, struct error *err) {
    struct catalogue *catalogue = context;
    for (enum table_id table = 0; table < TABLE_COUNT; table++) {
        struct raw_entry entry;
        TRY(txn_seek(txn, table, (struct key){0}, &entry, err));
        while (entry.key.bytes) {
            CHECK(catalogue->count < MOST_RECORDS);
            struct record *record = &catalogue->records[catalogue->count++];
            record->table = table;
            record->type = type_of(table, entry.key);
            append(&record->key, entry.key.bytes, entry.key.size);
            append(&record->message, entry.value.bytes + 8, entry.value.size - 8);
            TRY(txn_next(txn, table, &entry, err));
        }
    }
    return CODE_OK;
}

void fuzz_set_up(void) {
    stage_start(MIB / 2);
    atexit(stage_stop);
    acts_prepare();
    for (size_t i = 0; i < COUNT_OF(act_datasets); i++) {
        stage_restore(act_datasets[i]);
        in_index(act_datasets[i], false, list_records, &catalogues[i]);
    }
    stage_clear();
}

static const struct record *record_of(struct head head) {
    const struct catalogue *catalogue = catalogue_of(&acts[head.act % act_count]);
    return head.record == TABLE_CHANGE ? NULL : &catalogue->records[head.record % catalogue->count];
}

/* A field that comes again takes the place of the first, or adds to a list. */
static void take_record(seed_taker *take, struct head head, const void *more, size_t size) {
    struct buffer seed = {0};
    append(&seed, &head, sizeof head);
    if (record_of(head))
        append(&seed, record_of(head)->message.data, record_of(head)->message.size);
    append(&seed, more, size);
    take(seed.data, seed.size);
    buffer_free(&seed);
}

static struct head first_record(const char *title, enum table_id table) {
    struct head head = {0};
    while (strcmp(acts[head.act].title, title) != 0)
        CHECK(++head.act < act_count);
    while (record_of(head)->table != table)
        head.record++;
    return head;
}

static void *unpack_record(struct head head) {
    const struct record *record = record_of(head);
    void *message = frame_unpack(record->type, record->message.data, record->message.size);
    CHECK(message);
    return message;
}

static void take_message(seed_taker *take, struct head head, ProtobufCMessage *message) {
    struct buffer seed = {0};
    append(&seed, &head, sizeof head);
    append_message(&seed, message);
    take(seed.data, seed.size);
    buffer_free(&seed);
    frame_free_message(message);
}

static void take_findings(seed_taker *take) {
    /* A removed sample with extents; and 2^40 samples, which would size the table of metas. */
    take_record(take, first_record("compact", TABLE_SAMPLES), "\x08\x01", 2);
    take_record(take, first_record("samples", TABLE_VERSIONS), "\x18\x80\x80\x80\x80\x80\x20", 7);
    /* 2^56 samples, which would size the client's selection. */
    take_record(take, first_record("view", TABLE_VERSIONS),
                "\x18\x80\x80\x80\x80\x80\x80\x80\x80\x01", 10);
    /* A mask that keeps more rows than there are; and an empty extent. */
    take_record(take, first_record("rows", TABLE_SAMPLES), "\x32\x02\x00\x7f", 4);
    take_record(take, first_record("read", TABLE_SAMPLES), "\x3a\x04\0\0\0\0", 6);

    /* A version without the totals of its fields. */
    struct head head = first_record("samples", TABLE_VERSIONS);
    Record__Version *version = unpack_record(head);
    version->n_rows = version->n_bytes = 0;
    take_message(take, head, &version->base);

    /* Other axes than a kept table was laid out for. */
    head = first_record("mixed rows", TABLE_INFO);
    Record__Dataset *dataset = unpack_record(head);
    dataset->fields[2]->rank = MAX_AXES;
    take_message(take, head, &dataset->base);

    /* A calibration of other bits than the rows have, and one that is cut short. */
    head = first_record("mixed encoded rows", TABLE_INFO);
    dataset = unpack_record(head);
    dataset->fields[2]->calibration.data[0] = 8;
    take_message(take, head, &dataset->base);
    dataset = unpack_record(head);
    dataset->fields[2]->calibration.len -= 4;
    take_message(take, head, &dataset->base);
    /* One loss too many; and rows of another width than the calibration's. */
    head = first_record("shuffle encoded", TABLE_SAMPLES);
    take_record(take, head, "\x49\0\0\0\0\0\0\xf0\x3f", 9);
    Record__Sample *sample = unpack_record(head);
    sample->dims[2] = 1000;
    take_message(take, head, &sample->base);
}

void fuzz_seeds(seed_taker *take) {
    take_findings(take);
    for (size_t act = 0; act < act_count; act++) {
        take_record(take, (struct head){(uint8_t)act, (uint8_t)act}, "", 0);
        if (acts[act].streams)
            take_record(take, (struct head){(uint8_t)act, TABLE_CHANGE}, "\1\110\0changed", 10);
    }
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t room, unsigned number) {
    uint64_t seed = number + ((uint64_t)1 << 32), how = random_below(&seed, 10);
    struct head head;
    struct buffer made = {0};
    if (size < sizeof head || bytes[1] == TABLE_CHANGE)
        return LLVMFuzzerMutate(bytes, size, room);
    if (how < 2) {
        const char *dataset = acts[bytes[0] % act_count].dataset;
        do
            bytes[0] = (uint8_t)random_below(&seed, act_count);
        while (strcmp(acts[bytes[0]].dataset, dataset) != 0);
        return size;
    }
    head = (struct head){bytes[0], how < 6 ? (uint8_t)random_below(&seed, 200) : bytes[1]};
    const struct record *record = record_of(head);
    append(&made, &head, sizeof head);
    if (how < 6)
        mutate_message(record->type, record->message.data, record->message.size, &seed, &made);
    else
        mutate_message(record->type, bytes + sizeof head, size - sizeof head, &seed, &made);
    return mutate_finish(&made, bytes, size, room);
}

struct change {
    const struct record *record;
    ProtobufCMessage *message;
};

static int put_record(struct txn *txn, void *context, struct error *err) {
    const struct change *change = context;
    const struct buffer *key = &change->record->key;
    return txn_put(txn, change->record->table, (struct key){key->data, key->size}, change->message,
                   err);
}

static bool is_heavy(const ProtobufCMessage *message) {
    if (message->descriptor != &record__dataset__descriptor)
        return false;
    ProtobufCBinaryData recipe = ((const Record__Dataset *)message)->mock;
    Wire__Mock *mock = frame_unpack(&wire__mock__descriptor, recipe.data, recipe.len);
    bool heavy = mock_is_heavy(mock);
    frame_free_message(mock);
    return heavy;
}

struct table_change {
    unsigned turn;
    const uint8_t *bytes;
    size_t size;
};

/* Of the tables, those whose bit is set in the first byte. */
static int change_table(int folder, const char *name, void *context) {
    struct table_change *change = context;
    if (strncmp(name, "table-", 6) != 0 || !(change->bytes[0] >> change->turn++ % 8 & 1))
        return CODE_OK;
    int fd = openat(folder, name, O_WRONLY | O_CLOEXEC);
    off_t at = change->bytes[1] | change->bytes[2] << 8;
    CHECK(change->size == 3 ? ftruncate(fd, at) == 0
                            : pwrite(fd, change->bytes + 3, change->size - 3, at) > 0);
    close(fd);
    return CODE_OK;
}

static void play_with_tables(const struct act *act, struct table_change change) {
    struct scene first, second;
    stage_restore(act->dataset);
    CHECK(act_play(act, &first) == LATENTD_OK);
    stage_check_idle();
    stage_reopen(act->dataset);
    int folder = stage_folder(act->dataset);
    CHECK(files_each(folder, change_table, &change, NULL) == CODE_OK && close(folder) == 0);
    CHECK(act_play(act, &second) == LATENTD_OK && second.sum == first.sum);
}

void fuzz_one(const uint8_t *bytes, size_t size) {
    struct scene scene;
    if (size < sizeof(struct head))
        return;
    const struct act *act = &acts[bytes[0] % act_count];
    struct change change = {record_of((struct head){bytes[0], bytes[1]}), NULL};
    bytes += sizeof(struct head);
    size -= sizeof(struct head);
    if (!change.record && size >= 3)
        play_with_tables(act, (struct table_change){0, bytes, size});
    if (change.record)
        change.message = frame_unpack(change.record->type, bytes, size);
    if (change.message && !is_heavy(change.message)) {
        stage_restore(act->dataset);
        in_index(act->dataset, true, put_record, &change);
        /* Only the stage's limit on files would give this, and it stands for a full machine. */
        if (act_play(act, &scene) != LATENTD_OK)
            CHECK(!strstr(scene.err.message, "room for a table"));
    }
    frame_free_message(change.message);
    stage_check_idle();
    stage_clear();
}
