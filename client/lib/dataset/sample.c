/* Reading one sample: its payload comes through the channel's ring, a piece at a time. */
#include "client/lib/dataset/dataset.h"
#include "proto/bounds.h"
#include "proto/dtype.h"
#include "proto/encoding.h"

#include <stdlib.h>
#include <string.h>

#define ALIGNMENT 64

struct reading {
    latentd_dataset *dataset;
    Wire__ReadSample request;
    latentd_sample *sample; /* One block, with all that it points to. */
    uint64_t total;
    size_t count;
    uint16_t fields[MAX_FIELDS]; /* The places of those that are read, among the dataset's. */
};

static uint64_t bytes_of(const latentd_tensor *tensor) {
    uint64_t bytes = 0;
    tensor_bytes(tensor->dtype, tensor->shape, tensor->rank, &bytes);
    return bytes;
}

static void *place(uint8_t **next, const void *bytes, size_t size) {
    void *start = *next;
    if (bytes && size)
        memcpy(start, bytes, size);
    *next += round_up(size, ALIGNMENT);
    return start;
}

/* An encoded field's shape is put in `space` if it is read as it is stored. */
static latentd_tensor field_as_read(const struct reading *reading, size_t index,
                                    const uint64_t *dims, uint64_t space[2]) {
    index = reading->fields[index];
    latentd_tensor field = reading->dataset->fields[index];
    uint32_t bits = reading->dataset->reply->dataset->fields[index]->bits;
    field.shape = dims;
    if (!reading->request.encoded || !encoding_has_bits(bits) || field.rank < 2 || !dims)
        return field;
    uint64_t width = 0;
    tensor_bytes(DTYPE_U8, dims + 1, field.rank - 1, &width);
    space[0] = dims[0];
    space[1] = encoded_bytes(bits, width);
    return (latentd_tensor){field.name, DTYPE_U8, 2, space, NULL};
}

static int allocate(struct reading *reading, const Wire__Sample *message, struct error *err) {
    Wire__Field *const *stored = reading->dataset->reply->dataset->fields;
    size_t count = reading->count, axes = 0, losses = 0;
    for (size_t i = 0; i < count; i++) {
        axes += stored[reading->fields[i]]->rank;
        losses += stored[reading->fields[i]]->bits ? 2 : 0;
    }
    if (message->n_dims != axes)
        return FAIL(err, CODE_PROTOCOL, "the daemon's sample does not fit the dataset's fields");
    uint64_t size = sizeof(latentd_sample) + count * sizeof(latentd_tensor) +
                    (message->n_dims + message->n_kept + message->n_losses) * sizeof(uint64_t) +
                    message->meta.len + (uint64_t)7 * ALIGNMENT;
    for (size_t i = 0, dim = 0; i < count; dim += stored[reading->fields[i++]]->rank) {
        uint64_t space[2];
        latentd_tensor field = field_as_read(reading, i, axes ? message->dims + dim : NULL, space);
        reading->total += reading->request.payload ? bytes_of(&field) : 0;
        size += strlen(field.name) + (uint64_t)2 * ALIGNMENT;
    }
    uint8_t *next = aligned_alloc(ALIGNMENT, round_up(size + reading->total, ALIGNMENT));
    if (!next)
        return FAIL_MEMORY(err);
    latentd_sample *sample = reading->sample = place(&next, NULL, sizeof *sample);
    latentd_tensor *fields = place(&next, NULL, count * sizeof *fields);
    uint64_t *dims = place(&next, message->dims, message->n_dims * sizeof *dims);
    char *meta = place(&next, NULL, message->meta.len + 1);
    if (message->meta.len)
        memcpy(meta, message->meta.data, message->meta.len);
    meta[message->meta.len] = '\0';
    for (size_t i = 0; i < count; dims += stored[reading->fields[i++]]->rank) {
        fields[i] = field_as_read(reading, i, dims, dims);
        fields[i].name = place(&next, fields[i].name, strlen(fields[i].name) + 1);
        fields[i].data = reading->request.payload ? place(&next, NULL, bytes_of(&fields[i])) : NULL;
    }
    *sample = (latentd_sample){.field_count = count,
                               .fields = fields,
                               .meta = message->meta.len ? meta : NULL,
                               .kept_runs = message->n_kept / 2,
                               .kept = place(&next, message->kept, message->n_kept * sizeof *dims)};
    if (message->n_losses && message->n_losses == losses)
        sample->losses = place(&next, message->losses, message->n_losses * sizeof(double));
    memcpy(sample->hash, hash_load(message->hash.data, message->hash.len).bytes, HASH_BYTES);
    memcpy(sample->stamp, hash_load(message->stamp.data, message->stamp.len).bytes, HASH_BYTES);
    return CODE_OK;
}

static void scatter(const latentd_sample *sample, uint64_t offset, const uint8_t *bytes,
                    uint64_t size) {
    for (size_t i = 0; i < sample->field_count && size; i++) {
        uint64_t field = bytes_of(&sample->fields[i]), skipped = min_u64(offset, field);
        uint64_t taken = min_u64(field - skipped, size);
        if (sample->fields[i].data)
            memcpy((uint8_t *)sample->fields[i].data + skipped, bytes, taken);
        offset -= skipped;
        bytes += taken;
        size -= taken;
    }
}

static int take_piece(struct reading *reading, struct channel *channel, const Wire__Sample *message,
                      struct error *err) {
    int fd = connection_take_fd(&channel->conn);
    if (fd >= 0) {
        int code = mapping_open(&channel->ring, fd, err);
        if (code != CODE_OK)
            connection_close(&channel->conn); /* The daemon sends a connection's ring only once. */
        TRY(code);
    }
    if (!reading->sample)
        TRY(allocate(reading, message, err));
    if (reading->request.offset == reading->total)
        return CODE_OK;
    if (message->length == 0 || message->length > channel->ring.size)
        return FAIL(err, CODE_PROTOCOL, "the daemon's sample is cut short");
    scatter(reading->sample, reading->request.offset, channel->ring.base, message->length);
    reading->request.offset += message->length;
    return CODE_OK;
}

static int read_pieces(struct channel *channel, void *context, struct error *err) {
    struct reading *reading = context;
    do {
        Wire__Reply *reply;
        TRY(connection_call(&channel->conn,
                            &WIRE_REQUEST(READ_SAMPLE, read_sample, &reading->request),
                            WIRE__REPLY__BODY_SAMPLE, &reply, err));
        int code = take_piece(reading, channel, reply->sample, err);
        frame_free_message(reply);
        TRY(code);
    } while (reading->request.offset < reading->total);
    return CODE_OK;
}

/* The daemon refuses names that it does not know. */
static int choose_fields(struct reading *reading, const latentd_read_options *options,
                         ProtobufCBinaryData *names, struct error *err) {
    const latentd_dataset_info *info = &reading->dataset->info;
    if (max_u64(options->field_count, info->field_count) > MAX_FIELDS)
        return FAIL(err, CODE_INVALID, "`fields` names more than %d fields", MAX_FIELDS);
    for (size_t i = 0; i < options->field_count; i++)
        names[i] = wire_text(options->fields[i]);
    reading->request.n_fields = options->field_count;
    reading->request.fields = names;
    for (size_t field = 0; field < info->field_count; field++) {
        bool wanted = options->field_count == 0;
        for (size_t i = 0; !wanted && i < options->field_count; i++)
            wanted =
                options->fields[i] && strcmp(options->fields[i], info->fields[field].name) == 0;
        if (wanted)
            reading->fields[reading->count++] = (uint16_t)field;
    }
    return CODE_OK;
}

static int read_sample(latentd_dataset *dataset, const latentd_key *key,
                       latentd_read_options options, latentd_sample **sample,
                       latentd_error *error) {
    ProtobufCBinaryData names[MAX_FIELDS];
    latentd_keys keys = public_single_key(key);
    struct buffer encoded = {0};
    struct reading reading = {.dataset = dataset, .request = WIRE__READ_SAMPLE__INIT};
    Wire__DatasetRef reference = dataset_current(dataset);
    TRY(dataset_check_single(dataset, internal(error)));
    TRY(choose_fields(&reading, &options, names, internal(error)));
    int code = public_encode_key(&encoded, &keys, 0, internal(error));
    reading.request.dataset = &reference;
    reading.request.key_kind = public_key_kind(&keys);
    reading.request.key = wire_bytes(encoded.data, encoded.size);
    reading.request.payload = !options.no_payload;
    reading.request.encoded = options.encoded;
    if (code == CODE_OK)
        code = client_use_channel(dataset->client, read_pieces, &reading, internal(error));
    buffer_free(&encoded);
    if (code == CODE_OK)
        *sample = reading.sample;
    else
        free(reading.sample);
    return code;
}

latentd_status latentd_dataset_read(latentd_dataset *dataset, const latentd_key *key, bool payload,
                                    latentd_sample **sample, latentd_error *error) {
    return read_sample(dataset, key, (latentd_read_options){.no_payload = !payload}, sample, error);
}

latentd_status latentd_dataset_read_with(latentd_dataset *dataset, const latentd_key *key,
                                         const latentd_read_options *given, latentd_sample **sample,
                                         latentd_error *error) {
    latentd_read_options options;
    TRY(public_copy_struct(&options, sizeof options, given, internal(error)));
    return read_sample(dataset, key, options, sample, error);
}

latentd_status latentd_dataset_read_encoded(latentd_dataset *dataset, const latentd_key *key,
                                            bool payload, latentd_sample **sample,
                                            latentd_error *error) {
    return read_sample(dataset, key,
                       (latentd_read_options){.no_payload = !payload, .encoded = true}, sample,
                       error);
}
