/* Attaching a location, telling the daemon of its parts, and fetching for it. */
#include "client/lib/dataset/encoded.h"
#include "client/lib/dataset/request_builder.h"
#include "proto/bounds.h"
#include "proto/hash.h"
#include "proto/key.h"

#include <stdlib.h>
#include <string.h>

static int call_for_parts(latentd_client *client, const Wire__Request *request, uint64_t *parts,
                          struct error *err) {
    Wire__Reply *reply;
    TRY(client_call(client, request, WIRE__REPLY__BODY_PARTS, &reply, err));
    *parts = reply->parts;
    frame_free_message(reply);
    return CODE_OK;
}

latentd_status latentd_attach(latentd_client *client, const char *name,
                              const latentd_attach_options *given, uint64_t *parts,
                              latentd_error *error) {
    latentd_attach_options options;
    TRY(public_copy_struct(&options, sizeof options, given, internal(error)));
    Wire__Attach request = WIRE__ATTACH__INIT;
    request.name = wire_text(name);
    request.location = wire_text(options.location);
    request.identity = wire_bytes(options.identity, options.identity ? DATASET_ID_BYTES : 0);
    request.fingerprint = wire_text(options.fingerprint);
    request.cache_size = options.cache_size;
    request.keeps_cache_size = options.cache_size == LATENTD_KEEP_CACHE_SIZE;
    return call_for_parts(client, &WIRE_REQUEST(ATTACH, attach, &request), parts, internal(error));
}

/* An entry for each key. The builder owns it all. */
static int list_keys(struct request_builder *builder, const latentd_keys *keys,
                     Wire__Put__Mode mode, Wire__Put **out, struct error *err) {
    Wire__Put *put = *out = builder_array(builder, 1, sizeof *put);
    Wire__Put__Entry *entries = builder_array(builder, keys->count, sizeof *entries);
    Wire__Put__Entry **pointers = builder_array(builder, keys->count, sizeof(Wire__Put__Entry *));
    uint8_t *integers = builder_array(builder, keys->strings ? 1 : keys->count, INTEGER_KEY_BYTES);
    if (builder->out_of_memory)
        return FAIL_MEMORY(err);
    wire__put__init(put);
    put->mode = mode;
    put->key_kind = public_key_kind(keys);
    put->n_entries = keys->count;
    put->entries = pointers;
    for (size_t i = 0; i < keys->count; i++) {
        wire__put__entry__init(pointers[i] = &entries[i]);
        if (keys->strings) {
            entries[i].key = wire_text(keys->strings[i]);
        } else {
            key_encode_integer(keys->integers[i], integers + i * INTEGER_KEY_BYTES);
            entries[i].key = wire_bytes(integers + i * INTEGER_KEY_BYTES, INTEGER_KEY_BYTES);
        }
    }
    return CODE_OK;
}

static int describe_samples(struct request_builder *builder, const latentd_part *part,
                            Wire__Put *put, struct error *err) {
    Wire__Field *fields = builder_array(builder, part->field_count, sizeof *fields);
    put->fields = builder_array(builder, part->field_count, sizeof(Wire__Field *));
    if (builder->out_of_memory)
        return FAIL_MEMORY(err);
    size_t dims = 0;
    for (put->n_fields = 0; put->n_fields < part->field_count; put->n_fields++) {
        const latentd_tensor *field = &part->fields[put->n_fields];
        fields[put->n_fields] = wire_field(field->name, field->dtype, field->rank);
        put->fields[put->n_fields] = &fields[put->n_fields];
        dims += field->rank;
    }
    static const uint8_t no_stamp[HASH_BYTES];
    for (size_t i = 0, kept = 0; i < put->n_entries; kept += put->entries[i++]->n_kept) {
        Wire__Put__Entry *entry = put->entries[i];
        entry->hash = wire_bytes(part->hashes + i * HASH_BYTES, HASH_BYTES);
        if (part->stamps && memcmp(part->stamps + i * HASH_BYTES, no_stamp, HASH_BYTES) != 0)
            entry->stamp = wire_bytes(part->stamps + i * HASH_BYTES, HASH_BYTES);
        entry->meta = wire_text(part->metas ? part->metas[i] : NULL);
        entry->n_dims = dims;
        entry->dims = dims ? (uint64_t *)part->dims + i * dims : NULL;
        entry->n_kept = part->kept_runs ? 2 * part->kept_runs[i] : 0;
        entry->kept = entry->n_kept ? (uint64_t *)part->kept + kept : NULL;
    }
    return CODE_OK;
}

static int describe_part(struct request_builder *builder, const latentd_part *given,
                         Wire__Part *message, struct marking *marking, struct error *err) {
    latentd_part part;
    TRY(public_copy_struct(&part, sizeof part, given, err));
    wire__part__init(message);
    message->number = part.number;
    message->ends_version = part.ends_version;
    message->finishes = part.finishes;
    if (part.removed && part.removed->count)
        TRY(list_keys(builder, part.removed, WIRE__PUT__MODE__REMOVE, &message->removed, err));
    if (!part.keys || !part.keys->count)
        return CODE_OK;
    message->objects = wire_bytes(part.objects, part.field_count * HASH_BYTES);
    message->n_block_bytes = part.field_count;
    message->block_bytes = (uint64_t *)part.block_bytes;
    message->extents = part.extents;
    TRY(list_keys(builder, part.keys, WIRE__PUT__MODE__REPLACE, &message->added, err));
    TRY(describe_samples(builder, &part, message->added, err));
    return encoded_mark(message->added, part.encodings, part.encoding_count, part.losses, marking,
                        err);
}

latentd_status latentd_add_parts(latentd_client *client, const char *name,
                                 const latentd_part *const *parts, size_t count, uint64_t *known,
                                 latentd_error *error) {
    struct request_builder builder = {0};
    Wire__AddParts request = WIRE__ADD_PARTS__INIT;
    Wire__Part *messages = builder_array(&builder, count, sizeof *messages);
    request.name = wire_text(name);
    request.parts = builder_array(&builder, count, sizeof(Wire__Part *));
    struct marking *markings = builder_array(&builder, count, sizeof *markings);
    int code = builder.out_of_memory ? FAIL_MEMORY(internal(error)) : CODE_OK;
    bool has_fields = false;
    for (size_t i = 0; code == CODE_OK && i < count; request.n_parts = ++i) {
        code = describe_part(&builder, parts[i], request.parts[i] = &messages[i], &markings[i],
                             internal(error));
        if (code == CODE_OK && messages[i].added && has_fields)
            encoded_omit_calibrations(messages[i].added);
        has_fields |= code == CODE_OK && messages[i].added;
    }
    if (code == CODE_OK)
        code = call_for_parts(client, &WIRE_REQUEST(ADD_PARTS, add_parts, &request), known,
                              internal(error));
    for (size_t i = 0; i < request.n_parts; i++)
        marking_destroy(&markings[i]);
    builder_destroy(&builder);
    return code;
}

struct latentd_fetcher {
    latentd_client *client;
    const char *name; /* Only while it is opened. */
    struct connection conn;
    struct owned_fd socket;
};

static int open_fetcher(void *context, struct error *err) {
    latentd_fetcher *fetcher = context;
    Wire__OpenFetcher request = WIRE__OPEN_FETCHER__INIT;
    request.name = wire_text(fetcher->name);
    TRY(client_dial(fetcher->client, &fetcher->conn, err));
    TRY(connection_call(&fetcher->conn, &WIRE_REQUEST(OPEN_FETCHER, open_fetcher, &request),
                        WIRE__REPLY__BODY__NOT_SET, NULL, err));
    int socket = connection_take_fd(&fetcher->conn);
    if (socket < 0)
        return FAIL(err, CODE_PROTOCOL, "the daemon has sent no socket to fetch for");
    owned_fd_adopt(&fetcher->socket, socket);
    return CODE_OK;
}

latentd_status latentd_fetcher_open(latentd_client *client, const char *name, latentd_fetcher **out,
                                    latentd_error *error) {
    latentd_fetcher *fetcher = calloc(1, sizeof *fetcher);
    if (!fetcher)
        return FAIL_MEMORY(internal(error));
    fetcher->client = client_retain(client);
    fetcher->name = name;
    int code = client_retry(client, open_fetcher, fetcher, internal(error));
    if (code == CODE_OK)
        *out = fetcher;
    else
        latentd_fetcher_close(fetcher);
    return code;
}

int latentd_fetcher_socket(const latentd_fetcher *fetcher) {
    return fetcher->socket.open ? fetcher->socket.fd : -1;
}

void latentd_fetcher_close(latentd_fetcher *fetcher) {
    if (!fetcher)
        return;
    owned_fd_close(&fetcher->socket);
    connection_hang_up(&fetcher->conn);
    client_release(fetcher->client);
    free(fetcher);
}
