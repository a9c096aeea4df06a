/* Reading one sample, or some of its fields. */
#include "daemon/dataset/reader.h"
#include "daemon/requests/handlers.h"
#include "daemon/select/join_meta.h"
#include "daemon/session/dataset_ref.h"
#include "daemon/snapshot/mock.h"

#define READ_RING_BYTES (2 * MIB)

/* The record of a sample that has just the wanted fields. */
struct narrowed {
    bool wanted[MAX_FIELDS];
    struct schema *schema;
    Record__Sample record;
    struct buffer dims, extents, losses, meta;
};

static int choose_fields(struct narrowed *narrowed, const struct schema *schema,
                         const Wire__ReadSample *request, struct error *err) {
    size_t field;
    if (request->n_fields > MAX_FIELDS)
        return FAIL(err, CODE_INVALID, "`fields` names more than %d fields", MAX_FIELDS);
    for (size_t i = 0; i < request->n_fields; i++) {
        TRY(schema_find(schema, request->fields[i].data, request->fields[i].len, &field, err));
        narrowed->wanted[field] = true;
    }
    if (!(narrowed->schema = schema_new(schema->key_kind, schema->field_count)))
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < schema->field_count; i++)
        if ((narrowed->wanted[i] |= !request->n_fields))
            TRY(schema_add_like(narrowed->schema, &schema->fields[i], err));
    return CODE_OK;
}

static bool append(struct buffer *buffer, const void *items, size_t first, size_t count,
                   size_t size) {
    return !count || buffer_append(buffer, (const uint8_t *)items + first * size, count * size);
}

static int narrow_record(struct narrowed *narrowed, const struct schema *schema,
                         const Record__Sample *record, struct error *err) {
    const struct extent *extents = sample_extents(record);
    for (size_t i = 0, end = 0; i < schema->field_count; i++) {
        const struct field *field = &schema->fields[i];
        size_t first = end, losses = field->encoding && record->n_losses ? 2 : 0;
        for (uint64_t left = field_bytes(field, record->dims); left;)
            left -= extents[end++].length;
        if (narrowed->wanted[i] &&
            !(append(&narrowed->dims, record->dims, field->first_dim, field->rank,
                     sizeof(uint64_t)) &&
              append(&narrowed->extents, extents, first, end - first, sizeof *extents) &&
              append(&narrowed->losses, record->losses, field->first_loss, losses, sizeof(double))))
            return FAIL_MEMORY(err);
    }
    narrowed->record.meta = record->meta;
    narrowed->record.stamp = record->stamp;
    narrowed->record.n_kept = narrowed->schema->dim_count ? record->n_kept : 0;
    narrowed->record.kept = record->kept;
    return CODE_OK;
}

/* It has a mask only if all its fields with rows have that one. */
static int narrow_joined(struct narrowed *narrowed, const struct composite *join, uint64_t sample,
                         struct error *err) {
    const struct snapshot *snapshot = join->snapshot;
    size_t none = snapshot->schema->field_count, masked = none;
    bool agree = true;
    for (size_t i = 0; i < none; i++) {
        const struct field *field = &snapshot->schema->fields[i];
        double losses[2];
        if (!narrowed->wanted[i])
            continue;
        TRY(snapshot_append_field(snapshot, i, sample, &narrowed->dims, &narrowed->extents, err));
        if (field->encoding)
            TRY(join_read_losses(join_of(join), i, sample, losses, err));
        if (field->encoding && !buffer_append(&narrowed->losses, losses, sizeof losses))
            return FAIL_MEMORY(err);
        masked = field->rank && masked == none ? i : masked;
        agree &= !field->rank || snapshot_masks_agree(snapshot, masked, i, sample);
    }
    if (masked < none && agree)
        narrowed->record.n_kept = snapshot_kept(snapshot, masked, sample, &narrowed->record.kept);
    TRY(join_read_meta(join_of(join), sample, &narrowed->meta, err));
    narrowed->record.meta = wire_bytes(narrowed->meta.data, narrowed->meta.size);
    return CODE_OK;
}

static int find_in_view(const struct dataset_ref *ref, uint32_t key_kind, struct key key,
                        uint64_t *sample, struct error *err) {
    struct snapshot *snapshot;
    TRY(key_check(key_kind, key, err));
    TRY(dataset_ref_snapshot(ref, &snapshot, err));
    bool found = key_kind == snapshot->schema->key_kind && snapshot_find(snapshot, key, sample);
    snapshot_release(snapshot);
    return found
               ? CODE_OK
               : reader_no_key(ref->dataset->name, ref->version->number, true, key_kind, key, err);
}

static int find_record(const struct dataset_ref *ref, uint32_t key_kind, struct key key,
                       Record__Sample **record, struct error *err) {
    uint64_t sample;
    if (ref->dataset->mock && key_kind == KEY_INTEGER && key.size == INTEGER_KEY_BYTES)
        TRY(mock_find(ref->dataset, key, record, err));
    if (!*record)
        TRY(reader_find(ref->dataset, key_kind, key, ref->version->number, record, err));
    return ref->version->picked.len ? find_in_view(ref, key_kind, key, &sample, err) : CODE_OK;
}

/* `*stored` is to be freed, even on failure. */
static int find_payload(const struct dataset_ref *ref, const Wire__ReadSample *request,
                        Record__Sample **stored, struct narrowed *narrowed, struct payload *payload,
                        struct error *err) {
    const struct schema *schema = dataset_ref_schema(ref);
    struct key key = {request->key.data, request->key.len};
    uint64_t sample = 0;
    TRY(ref->join ? find_in_view(ref, request->key_kind, key, &sample, err)
                  : find_record(ref, request->key_kind, key, stored, err));
    *payload =
        (struct payload){ref->join ? &ref->join->blocks : ref->dataset->blocks, schema, *stored};
    if (!ref->join && !request->n_fields)
        return CODE_OK;
    TRY(choose_fields(narrowed, schema, request, err));
    TRY(ref->join ? narrow_joined(narrowed, ref->join, sample, err)
                  : narrow_record(narrowed, schema, *stored, err));
    Record__Sample *record = &narrowed->record;
    record->n_dims = BUFFER_COUNT(narrowed->dims, uint64_t);
    record->dims = narrowed->dims.data;
    record->n_extents = BUFFER_COUNT(narrowed->extents, uint32_t);
    record->extents = narrowed->extents.data;
    record->n_losses = BUFFER_COUNT(narrowed->losses, double);
    record->losses = narrowed->losses.data;
    payload->schema = narrowed->schema;
    payload->record = record;
    return CODE_OK;
}

static int copy_payload(struct session *session, const struct payload *payload,
                        const Wire__ReadSample *request, uint64_t *length, struct error *err) {
    if (session->role.dataset)
        return session_check_no_role(session, err);
    bool fresh = !session->ring.base;
    if (fresh) {
        TRY(shared_memory_create(&session->ring, session->budget, READ_RING_BYTES,
                                 "reading a sample", err));
        session_attach(session, session->ring.fd);
    }
    *length = session->ring.size;
    int code = (request->encoded ? reader_copy : reader_decode)(payload, request->offset,
                                                                session->ring.base, length, err);
    if (code != CODE_OK && fresh)
        shared_memory_destroy(&session->ring);
    return code;
}

static int reply_sample(struct session *session, const struct payload *payload,
                        const Wire__ReadSample *request, struct error *err) {
    const Record__Sample *record = payload->record;
    Wire__Sample sample = WIRE__SAMPLE__INIT;
    if (request->payload)
        TRY(copy_payload(session, payload, request, &sample.length, err));
    if (request->offset == 0) {
        sample.meta = record->meta;
        sample.hash = record->hash;
        sample.stamp = record->stamp;
        sample.n_kept = record->n_kept;
        sample.kept = record->kept;
        sample.n_losses = record->n_losses;
        sample.losses = record->losses;
    }
    sample.n_dims = record->n_dims;
    sample.dims = record->dims;
    return session_reply(session, &WIRE_REPLY(SAMPLE, sample, &sample), err);
}

int handle_read_sample(struct session *session, const Wire__ReadSample *request,
                       struct error *err) {
    struct dataset_ref ref;
    struct narrowed narrowed = {.record = RECORD__SAMPLE__INIT};
    struct payload payload;
    Record__Sample *stored = NULL;
    int code = dataset_ref_open(&ref, session, request->dataset, err);
    if (code == CODE_OK) {
        code = find_payload(&ref, request, &stored, &narrowed, &payload, err);
        if (code == CODE_OK)
            code = reply_sample(session, &payload, request, err);
        reader_blame(ref.join ? ref.join->snapshot->origin.name : ref.dataset->name,
                     dataset_ref_schema(&ref), (struct key){request->key.data, request->key.len},
                     code, err);
    }
    struct buffer *buffers[] = {&narrowed.dims, &narrowed.extents, &narrowed.losses,
                                &narrowed.meta};
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        buffer_free(buffers[i]);
    schema_free(narrowed.schema);
    record_free(stored);
    dataset_ref_close(&ref);
    return code;
}
