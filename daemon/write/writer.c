#include "daemon/write/writer.h"
#include "daemon/log/retention.h"

#include "daemon/base/watchdog.h"
#include "daemon/write/leases.h"
#include "daemon/write/write_batch.h"

#include <stdlib.h>
#include <string.h>

/* Clients flush well before these; they bound what a faulty one can make us hold. */
#define MAX_HELD_CHANGES 131072
#define MAX_HELD_PUT_BYTES (32 * MIB)
/* Hash and copy in steps that stay in the cache. */
#define FEED_STEP (128 * KIB)

struct writer {
    struct dataset *dataset;
    uint8_t id[WRITER_ID_BYTES];
    struct chunker *chunker;
    struct hasher *hasher;
    struct error failure;
    struct buffer leases;

    /* While the flusher thread waits for the disk with one write batch, the next one fills. */
    struct write_batch open, flushing;
    pthread_t flusher;
    bool has_flusher;
    struct error flusher_failure;
    uint64_t accepted_sequence, durable_sequence;

    /* Payload goes to this field of the first change that is not yet whole. */
    size_t field;
    uint64_t field_left, payload_left;
};

int writer_open(struct dataset *dataset, const uint8_t id[WRITER_ID_BYTES], struct writer **out,
                struct writer_state *state, struct error *err) {
    struct writer *writer = calloc(1, sizeof *writer);
    if (!writer)
        return FAIL_MEMORY(err);
    writer->dataset = dataset;
    memcpy(writer->id, id, sizeof writer->id);
    writer->open =
        (struct write_batch){.dataset = dataset, .writer_id = {writer->id, sizeof writer->id}};
    writer->hasher = hasher_new();
    pthread_mutex_lock(&dataset->write_lock);
    dataset->writers++;
    *state = (struct writer_state){.next_key = dataset->next_key};
    int code = dataset_check_not_frozen(dataset, err);
    pthread_mutex_unlock(&dataset->write_lock);
    if (code == CODE_OK)
        code = writer->hasher
                   ? write_batch_durable_sequence(&writer->open, &writer->durable_sequence, err)
                   : FAIL_MEMORY(err);
    if (code != CODE_OK) {
        writer_close(writer, NULL);
        return code;
    }
    state->durable_sequence = writer->open.sequence = writer->durable_sequence;
    *out = writer;
    return CODE_OK;
}

static int check_health(const struct writer *writer, struct error *err) {
    if (writer->failure.code != CODE_OK && err)
        *err = writer->failure;
    return writer->failure.code;
}

/* Ends a step that wrote its error into `writer->failure`. */
static int settle(struct writer *writer, int code, struct error *err) {
    writer->failure.code = code;
    if (code != CODE_OK)
        write_batch_clear(&writer->open);
    return check_health(writer, err);
}

static void *flush_behind(void *context) {
    struct writer *writer = context;
    struct error *failure = &writer->flusher_failure;
    watchdog_begin("flushes a writer");
    failure->code = write_batch_flush(&writer->flushing, &(struct flush_extras){0}, failure);
    watchdog_end();
    return NULL;
}

static int join_flusher(struct writer *writer, struct error *err) {
    if (!writer->has_flusher)
        return CODE_OK;
    pthread_join(writer->flusher, NULL);
    writer->has_flusher = false;
    if (writer->flusher_failure.code == CODE_OK)
        writer->durable_sequence = writer->flushing.sequence;
    else
        *err = writer->flusher_failure;
    return writer->flusher_failure.code;
}

static int flush(struct writer *writer, bool background, struct flush_extras *extras,
                 struct error *err) {
    struct write_batch *open = &writer->open;
    TRY(join_flusher(writer, err));
    if (writer->chunker)
        TRY(chunker_finish(writer->chunker, &open->written, err));
    struct write_batch *flushing = &writer->flushing;
    *flushing = *open;
    *open = (struct write_batch){
        .dataset = open->dataset, .writer_id = open->writer_id, .sequence = open->sequence};
    writer->has_flusher =
        background && pthread_create(&writer->flusher, NULL, flush_behind, writer) == 0;
    if (writer->has_flusher)
        return CODE_OK;
    TRY(write_batch_flush(flushing, extras, err));
    writer->durable_sequence = flushing->sequence;
    return CODE_OK;
}

static int check_between_puts(const struct writer *writer, struct error *err) {
    TRY(check_health(writer, err));
    return writer->payload_left ? FAIL(err, CODE_PROTOCOL, "the last put still lacks payload")
                                : CODE_OK;
}

int writer_flush(struct writer *writer, const Wire__Flush *request, struct writer_state *state,
                 struct error *err) {
    TRY(check_between_puts(writer, err));
    struct flush_extras extras = {request->commit, request->commit && request->finish,
                                  request->last, 0};
    bool background = request->background && !request->commit && !request->last;
    int code = flush(writer, background, &extras, &writer->failure);
    *state = (struct writer_state){.durable_sequence = writer->durable_sequence,
                                   .version = extras.version};
    return settle(writer, code, err);
}

int writer_lease(struct writer *writer, const Wire__Lease *request, struct buffer *states,
                 uint64_t *leases, struct error *err) {
    TRY(check_between_puts(writer, err));
    return leases_renew(writer->dataset, &writer->leases, request, states, leases, err);
}

int writer_close(struct writer *writer, struct error *err) {
    int code = CODE_OK;
    if (writer->failure.code == CODE_OK)
        code =
            settle(writer, flush(writer, false, &(struct flush_extras){0}, &writer->failure), err);
    join_flusher(writer, &writer->failure);
    leases_end(writer->dataset, &writer->leases);
    writer->dataset->writers--;
    chunker_free(writer->chunker, writer->failure.code == CODE_OK);
    hasher_free(writer->hasher);
    free(writer);
    return code;
}

static struct change *current(const struct writer *writer) {
    return (struct change *)writer->open.changes.data + writer->open.whole;
}

static void begin_field(struct writer *writer, const struct schema *schema) {
    struct change *change = current(writer);
    const Wire__Put__Entry *entry = change->entry;
    const struct field *field = &schema->fields[writer->field];
    writer->field_left = field_bytes(field, entry->dims);
    if (!change->needed)
        return;
    if (writer->field == 0) {
        change->first_extent = chunker_extent_count(writer->chunker);
        hasher_begin_sample(writer->hasher, schema->key_kind, change_key(change), entry->meta.data,
                            entry->meta.len);
    }
    field_begin_hash(field, entry->dims, writer->hasher);
    chunker_begin_field(writer->chunker, writer->field, writer->field_left,
                        writer->field_left / max_u64(field_rows(field, entry->dims), 1));
}

static int end_sample(struct writer *writer, const struct schema *schema, struct error *err) {
    struct change *change = current(writer);
    ProtobufCBinaryData promised = change->entry->hash;
    if (change->needed &&
        !hash_equal(hasher_finish(writer->hasher), hash_load(promised.data, promised.len)))
        return FAIL(err, CODE_DAMAGED, "sample %s changed on its way to the daemon",
                    key_phrase(schema->key_kind, change_key(change)).text);
    change->extent_count = chunker_extent_count(writer->chunker) - change->first_extent;
    writer->open.whole++;
    writer->field = 0;
    return CODE_OK;
}

/* Moves past every field that needs no more bytes. */
static int advance(struct writer *writer, struct error *err) {
    const struct schema *schema = dataset_schema(writer->dataset);
    while (writer->field_left == 0) {
        if (++writer->field == schema->field_count)
            TRY(end_sample(writer, schema, err));
        if (writer->open.whole == write_batch_count(&writer->open)) {
            writer->open.sequence = writer->accepted_sequence;
            break;
        }
        begin_field(writer, schema);
    }
    return CODE_OK;
}

static uint64_t payload_bytes(const struct schema *schema, const Wire__Put *put) {
    uint64_t bytes = 0;
    for (size_t i = 0; put->mode != WIRE__PUT__MODE__REMOVE && i < put->n_entries; i++)
        for (size_t field = 0; field < schema->field_count; field++)
            bytes += field_bytes(&schema->fields[field], put->entries[i]->dims);
    return bytes;
}

static int begin_payload(struct writer *writer, const Wire__Put *put, struct error *err) {
    const struct schema *schema = dataset_schema(writer->dataset);
    writer->accepted_sequence = put->sequence;
    if (!writer->chunker)
        TRY(chunker_new(writer->dataset, &writer->chunker, err));
    if (put->mode == WIRE__PUT__MODE__REMOVE) {
        writer->open.whole = write_batch_count(&writer->open);
        writer->open.sequence = put->sequence;
        return CODE_OK;
    }
    writer->payload_left = payload_bytes(schema, put);
    writer->field = 0;
    begin_field(writer, schema);
    return advance(writer, err);
}

/* Takes over `*offered` if it becomes the dataset's schema. */
static int decide(struct writer *writer, const Wire__Put *put, struct schema **offered,
                  struct change *changes, struct writer_state *state, struct error *err) {
    struct dataset *dataset = writer->dataset;
    const struct schema *schema = dataset_schema(dataset);
    if (put->automatic_keys && schema->key_kind == KEY_STRING)
        return FAIL(err, CODE_INVALID, "dataset %s has string keys, so each sample needs its key",
                    quote(dataset->name).text);
    if (put->automatic_keys && dataset->writers > 1)
        return FAIL(err, CODE_CONFLICT,
                    "automatic keys need the only writer, and dataset %s has %u; give each sample "
                    "its key",
                    quote(dataset->name).text, dataset->writers);
    if (put->mode == WIRE__PUT__MODE__REMOVE)
        TRY(schema_check_key_kind(schema, put->key_kind, err));
    else if (schema->field_count)
        TRY(schema_match(schema, *offered, err));
    state->stale_keys = put->automatic_keys && put->key_kind == KEY_INTEGER &&
                        key_decode_integer(put->entries[0]->key.data) != dataset->next_key;
    if (state->stale_keys)
        return CODE_OK;
    TRY(pending_keys_decide(dataset, writer, put, changes, err));
    state->unchanged = true;
    for (size_t i = 0; i < put->n_entries; i++)
        state->unchanged &= !changes[i].needed;
    /* Without a chunker, a writer has flushed all that it has, and left its segment. */
    int code = state->unchanged
                   ? CODE_OK
                   : retention_admit(dataset, *offered, payload_bytes(*offered, put),
                                     put->n_entries, !writer->chunker, &writer->open.promised, err);
    if ((state->no_room = code == CODE_NO_ROOM))
        return CODE_OK;
    TRY(code);
    if (schema->field_count == 0) {
        TRY(dataset_set_schema(dataset, *offered, err));
        *offered = NULL;
    }
    return CODE_OK;
}

static int add_pending(struct writer *writer, const Wire__Put *put, struct change *changes,
                       struct error *err) {
    struct dataset *dataset = writer->dataset;
    writer->open.changes.size += put->n_entries * sizeof *changes;
    for (size_t i = 0; i < put->n_entries; i++) {
        if (changes[i].needed)
            TRY(pending_keys_take(dataset, writer, &changes[i], err));
        if (put->key_kind == KEY_INTEGER)
            dataset->next_key = key_after(dataset->next_key, change_key(&changes[i]));
    }
    return CODE_OK;
}

static int accept_checked(struct writer *writer, Wire__Put **owned, struct schema **offered,
                          struct writer_state *state, struct error *err) {
    const Wire__Put *put = *owned;
    if (!buffer_reserve(&writer->open.changes, put->n_entries * sizeof(struct change)) ||
        !buffer_reserve(&writer->open.puts, sizeof(Wire__Put *)))
        return FAIL_MEMORY(err);
    struct change *changes =
        (struct change *)writer->open.changes.data + write_batch_count(&writer->open);
    TRY(pending_keys_prepare(writer->dataset, put, changes, err));

    pthread_mutex_lock(&writer->dataset->write_lock);
    int code = decide(writer, put, offered, changes, state, err);
    bool taken = code == CODE_OK && !state->stale_keys && !state->unchanged && !state->no_room;
    if (taken)
        code = add_pending(writer, put, changes, &writer->failure);
    state->next_key = writer->dataset->next_key;
    pthread_mutex_unlock(&writer->dataset->write_lock);
    if (!taken)
        return code;

    buffer_append(&writer->open.puts, owned, sizeof(Wire__Put *));
    *owned = NULL;
    writer->open.put_bytes += wire__put__get_packed_size(put);
    return settle(writer, code == CODE_OK ? begin_payload(writer, put, &writer->failure) : code,
                  err);
}

/* Followers need this writer's samples to move on, and its segment cannot go while it is open. */
static int stand_aside(struct writer *writer, struct error *err) {
    if (!writer->chunker)
        return CODE_OK;
    TRY(settle(writer, flush(writer, false, &(struct flush_extras){0}, &writer->failure), err));
    chunker_free(writer->chunker, true);
    writer->chunker = NULL;
    return CODE_OK;
}

int writer_accept(struct writer *writer, Wire__Put **put, struct writer_state *state,
                  struct error *err) {
    TRY(check_between_puts(writer, err));
    if (write_batch_count(&writer->open) >= MAX_HELD_CHANGES ||
        writer->open.put_bytes >= MAX_HELD_PUT_BYTES)
        TRY(writer_flush(writer, &(Wire__Flush)WIRE__FLUSH__INIT, state, err));
    *state = (struct writer_state){0};
    struct schema *offered = NULL;
    int code = put_check(*put, dataset_schema(writer->dataset), &offered, err);
    if (code == CODE_OK)
        code = accept_checked(writer, put, &offered, state, err);
    schema_free(offered);
    return code == CODE_OK && state->no_room ? stand_aside(writer, err) : code;
}

int writer_expects(const struct writer *writer, uint64_t size, struct error *err) {
    TRY(check_health(writer, err));
    return size <= writer->payload_left
               ? CODE_OK
               : FAIL(err, CODE_PROTOCOL, "there is more payload than the put's shapes need");
}

static int feed(struct writer *writer, const uint8_t *bytes, size_t size, struct error *err) {
    while (size) {
        size_t taken = min_u64(min_u64(size, writer->field_left), FEED_STEP);
        if (current(writer)->needed) {
            TRY(chunker_write(writer->chunker, bytes, taken, err));
            hasher_update(writer->hasher, bytes, taken);
        }
        bytes += taken;
        size -= taken;
        writer->field_left -= taken;
        writer->payload_left -= taken;
        TRY(advance(writer, err));
    }
    return CODE_OK;
}

void writer_feed(struct writer *writer, const void *bytes, size_t size) {
    settle(writer, feed(writer, bytes, size, &writer->failure), NULL);
}
