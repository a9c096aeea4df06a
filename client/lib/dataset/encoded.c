#include "client/lib/dataset/encoded.h"

#include "client/lib/dataset/dataset.h"
#include "proto/dtype.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

const latentd_encoding *encoded_find(const latentd_encoding *list, size_t count,
                                     const char *field) {
    for (size_t i = 0; field && i < count; i++)
        if (list[i].field && strcmp(list[i].field, field) == 0)
            return &list[i];
    return NULL;
}

int encoded_parse(const latentd_encoding *given, struct encoding **out, struct error *err) {
    int code = encoding_new(given->calibration, given->calibration ? given->calibration_size : 0,
                            out, err);
    if (code != CODE_OK)
        error_prefix(err, "the encoding of field %s cannot be used",
                     quote(given->field ? given->field : "").text);
    return code;
}

static int mark_fields(Wire__Put *put, const latentd_encoding *list, size_t count,
                       struct marking *marking, struct error *err) {
    size_t found = 0;
    for (size_t i = 0; i < put->n_fields; i++) {
        Wire__Field *field = put->fields[i];
        /* wire_field() has left the name's NUL in place. */
        const latentd_encoding *given = encoded_find(list, count, (const char *)field->name.data);
        if (!given)
            continue;
        if (field->dtype != DTYPE_U8 || field->rank != 2)
            return FAIL(err, CODE_INVALID, "field %s is encoded already, so it must be uint8 rows",
                        quote(given->field).text);
        TRY(encoded_parse(given, &marking->encodings[i], err));
        const struct encoding *encoding = marking->encodings[i];
        field->dtype = encoding->head.dtype;
        field->rank = encoding->head.row_rank + 1;
        field->bits = encoding->head.bits;
        field->encoding_id = wire_bytes(&encoding->id, sizeof encoding->id);
        field->calibration = wire_bytes(encoding->calibration, encoding->calibration_size);
        marking->id = hash_add(marking->id, encoding->id);
        found++;
    }
    return found == count
               ? CODE_OK
               : FAIL(err, CODE_INVALID, "the samples lack a field that has an encoding");
}

static int mark_entry(const Wire__Put *put, const struct marking *marking, Wire__Put__Entry *entry,
                      uint64_t *dims, struct error *err) {
    const uint64_t *given = entry->dims;
    entry->dims = dims;
    for (size_t i = 0; i < put->n_fields; dims += put->fields[i++]->rank) {
        const struct encoding *encoding = marking->encodings[i];
        if (encoding && given[1] != encoding->row_bytes)
            return FAIL(
                err, CODE_INVALID, "an encoded row of field %s has %" PRIu64 " bytes, not %" PRIu64,
                quote((const char *)put->fields[i]->name.data).text, encoding->row_bytes, given[1]);
        for (size_t axis = 0; axis < put->fields[i]->rank; axis++)
            dims[axis] = encoding && axis ? encoding->row_dims[axis - 1] : given[axis];
        given += encoding ? 2 : put->fields[i]->rank;
    }
    entry->n_dims = (size_t)(dims - entry->dims);
    return CODE_OK;
}

int encoded_mark(Wire__Put *put, const latentd_encoding *list, size_t count, const double *losses,
                 struct marking *marking, struct error *err) {
    if (count == 0)
        return CODE_OK;
    if (!(marking->encodings = calloc(put->n_fields + 1, sizeof(struct encoding *))))
        return FAIL_MEMORY(err);
    marking->field_count = put->n_fields;
    TRY(mark_fields(put, list, count, marking, err));
    size_t dim_count = 0;
    for (size_t i = 0; i < put->n_fields; i++)
        dim_count += put->fields[i]->rank;
    if (!(marking->dims = calloc(put->n_entries * dim_count + 1, sizeof(uint64_t))))
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < put->n_entries; i++) {
        TRY(mark_entry(put, marking, put->entries[i], marking->dims + i * dim_count, err));
        put->entries[i]->n_losses = losses ? 2 * count : 0;
        put->entries[i]->losses = losses ? (double *)losses + 2 * count * i : NULL;
    }
    return CODE_OK;
}

void encoded_omit_calibrations(Wire__Put *put) {
    for (size_t i = 0; i < put->n_fields; i++)
        put->fields[i]->calibration.len = 0;
}

void marking_destroy(struct marking *marking) {
    for (size_t i = 0; i < marking->field_count; i++)
        encoding_release(marking->encodings[i]);
    free(marking->encodings);
    free(marking->dims);
}

/* One block holds the list, and then each name and calibration. */
static latentd_encoding *copy_list(const Wire__Dataset *message, size_t *count) {
    size_t size = (message->n_fields + 1) * sizeof(latentd_encoding), at = size;
    for (size_t i = 0; i < message->n_fields; i++)
        size += message->fields[i]->name.len + 1 + message->fields[i]->calibration.len;
    latentd_encoding *list = calloc(1, size);
    *count = 0;
    for (size_t i = 0; list && i < message->n_fields; i++) {
        const Wire__Field *field = message->fields[i];
        if (!field->calibration.len || !field->name.len)
            continue;
        char *name = memcpy((char *)list + at, field->name.data, field->name.len);
        list[(*count)++] = (latentd_encoding){
            name, field->bits,
            memcpy(name + field->name.len + 1, field->calibration.data, field->calibration.len),
            field->calibration.len};
        at += field->name.len + 1 + field->calibration.len;
    }
    return list;
}

static int ask_for_list(latentd_client *client, Wire__DatasetRef request, latentd_encoding **list,
                        size_t *count, bool *has_fields, struct error *err) {
    Wire__Reply *reply;
    TRY(client_call(client, &WIRE_REQUEST(LIST_ENCODINGS, list_encodings, &request),
                    WIRE__REPLY__BODY_DATASET, &reply, err));
    *has_fields = reply->dataset->n_fields > 0;
    *list = copy_list(reply->dataset, count);
    frame_free_message(reply);
    return *list ? CODE_OK : FAIL_MEMORY(err);
}

int encoded_list(latentd_client *client, const char *name, latentd_encoding **list, size_t *count,
                 bool *has_fields, struct error *err) {
    Wire__DatasetRef request = WIRE__DATASET_REF__INIT;
    request.name = wire_text(name);
    return ask_for_list(client, request, list, count, has_fields, err);
}

latentd_status latentd_dataset_encodings(latentd_dataset *dataset, latentd_encoding **list,
                                         size_t *count, latentd_error *error) {
    bool has_fields;
    TRY(dataset_check_single(dataset, internal(error)));
    return ask_for_list(dataset->client, dataset->reference, list, count, &has_fields,
                        internal(error));
}

latentd_status latentd_list_encodings(latentd_client *client, const char *name,
                                      latentd_encoding **list, size_t *count,
                                      latentd_error *error) {
    return encoded_list(client, name, list, count, &(bool){false}, internal(error));
}

latentd_status latentd_decode(const latentd_encoding *given, const void *rows, uint64_t count,
                              void *out, latentd_error *error) {
    struct encoding *encoding;
    TRY(encoded_parse(given, &encoding, internal(error)));
    size_t out_bytes = encoding->width * dtype_size(encoding->head.dtype);
    for (uint64_t row = 0; row < count; row++)
        encoding_decode(encoding, (const uint8_t *)rows + row * encoding->row_bytes, 0,
                        encoding->width, (uint8_t *)out + row * out_bytes);
    encoding_release(encoding);
    return CODE_OK;
}
