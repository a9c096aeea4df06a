/* Turns a caller's samples into ones whose chosen fields are encoded. */
#include "client/lib/write/encoder.h"

#include "client/lib/dataset/encoded.h"
#include "client/lib/write/calibrate.h"
#include "client/lib/write/put_request.h"
#include "client/lib/write/quantize.h"
#include "proto/dtype.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define JUDGED_ROWS 1024
#define MUCH_WORSE 8
#define USUAL_LOSS 3.5e-5 /* In 8 bits. Each bit less makes it four times as much. */

struct encoded_field {
    char name[MAX_FIELD_NAME + 1];
    uint32_t bits;
    bool was_given, has_warned;
    struct quantizer quantizer; /* It has no encoding until it is calibrated. */
    double spread;              /* Of all rows so far. */
};

struct latentd_encoder {
    struct buffer fields; /* In the order of their names. */
    uint32_t all_bits;    /* If not 0, the first samples decide which fields there are. */
    bool has_encoded;
    struct error warning;
    latentd_samples result;
    struct buffer columns, encodings, shapes, addresses, losses, payload; /* The result's. */
};

#define FIELD_COUNT(encoder) BUFFER_COUNT((encoder)->fields, struct encoded_field)

static struct encoded_field *field_at(const latentd_encoder *encoder, size_t index) {
    return (struct encoded_field *)encoder->fields.data + index;
}

static int compare_fields(const void *a, const void *b) {
    return strcmp(((const struct encoded_field *)a)->name, ((const struct encoded_field *)b)->name);
}

static int add_field(latentd_encoder *encoder, const latentd_encoding *given, struct error *err) {
    struct encoded_field field = {.bits = given->bits, .was_given = given->calibration != NULL};
    TRY(text_check_field_name(given->field, strlen(given->field), err));
    snprintf(field.name, sizeof field.name, "%s", given->field);
    for (size_t i = 0; i < FIELD_COUNT(encoder); i++)
        if (compare_fields(field_at(encoder, i), &field) == 0)
            return FAIL(err, CODE_INVALID, "field %s has two encodings", quote(field.name).text);
    if (!buffer_append(&encoder->fields, &field, sizeof field))
        return FAIL_MEMORY(err);
    if (field.was_given) {
        struct encoding *encoding;
        TRY(encoded_parse(given, &encoding, err));
        TRY(quantizer_init(&field_at(encoder, FIELD_COUNT(encoder) - 1)->quantizer, encoding, err));
        if (encoding->head.bits != given->bits)
            return FAIL(err, CODE_INVALID, "the calibration of field %s is for %s, not for %s",
                        quote(field.name).text, encoding_name(encoding->head.bits),
                        encoding_name(given->bits));
    }
    qsort(encoder->fields.data, FIELD_COUNT(encoder), sizeof field, compare_fields);
    return CODE_OK;
}

static int take_encodings(latentd_encoder *encoder, const latentd_encoding *list, size_t count,
                          struct error *err) {
    if (count == 0 || count > MAX_FIELDS)
        return FAIL(err, CODE_INVALID, "an encoder takes 1 to %d fields, not %zu", MAX_FIELDS,
                    count);
    for (size_t i = 0; i < count; i++) {
        if (!encoding_has_bits(list[i].bits))
            return FAIL(err, CODE_INVALID, "an encoding has 8, 6 or 4 bits, not %u", list[i].bits);
        if (!list[i].field && (count > 1 || list[i].calibration))
            return FAIL(err, CODE_INVALID,
                        "an encoding for all fields must be the only one, and have no calibration");
        if (list[i].field)
            TRY(add_field(encoder, &list[i], err));
        else
            encoder->all_bits = list[i].bits;
    }
    return CODE_OK;
}

latentd_status latentd_encoder_open(const latentd_encoding *list, size_t count,
                                    latentd_encoder **out, latentd_error *error) {
    latentd_encoder *encoder = calloc(1, sizeof *encoder);
    int code = encoder ? take_encodings(encoder, list, count, internal(error))
                       : FAIL_MEMORY(internal(error));
    if (code == CODE_OK)
        *out = encoder;
    else
        latentd_encoder_close(encoder);
    return code;
}

void encoder_forget(latentd_encoder *encoder) {
    for (size_t i = 0; i < FIELD_COUNT(encoder); i++) {
        struct encoded_field *field = field_at(encoder, i);
        if (field->was_given)
            continue;
        quantizer_destroy(&field->quantizer);
        field->spread = 0;
    }
    encoder->fields.size = encoder->all_bits ? 0 : encoder->fields.size;
    encoder->has_encoded = false;
    encoder->warning.code = CODE_OK;
}

void latentd_encoder_close(latentd_encoder *encoder) {
    if (!encoder)
        return;
    for (size_t i = 0; i < FIELD_COUNT(encoder); i++)
        quantizer_destroy(&field_at(encoder, i)->quantizer);
    struct buffer *buffers[] = {&encoder->fields,   &encoder->columns, &encoder->encodings,
                                &encoder->shapes,   &encoder->losses,  &encoder->payload,
                                &encoder->addresses};
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        buffer_free(buffers[i]);
    free(encoder);
}

const char *latentd_encoder_take_warning(latentd_encoder *encoder) {
    bool has_one = encoder && encoder->warning.code != CODE_OK;
    if (has_one)
        encoder->warning.code = CODE_OK;
    return has_one ? encoder->warning.message : NULL;
}

/* ---- Checking and calibrating ---------------------------------------------------------------- */

static int choose_all(latentd_encoder *encoder, const latentd_samples *samples, struct error *err) {
    for (const latentd_column *column = samples->columns;
         column < samples->columns + samples->column_count; column++)
        if (encoding_takes_dtype(column->dtype) && column->rank > 1)
            TRY(add_field(encoder, &(latentd_encoding){column->name, encoder->all_bits, NULL, 0},
                          err));
    if (FIELD_COUNT(encoder))
        return CODE_OK;
    return FAIL(err, CODE_INVALID,
                "no field can be stored as %s, which needs float16, bfloat16 or float32 with at "
                "least two axes; leave `encoding` out",
                encoding_name(encoder->all_bits));
}

static int find_column(const struct encoded_field *field, const latentd_samples *samples,
                       size_t *index, struct error *err) {
    struct phrase names = {""};
    for (*index = 0; *index < samples->column_count; ++*index)
        if (strcmp(samples->columns[*index].name, field->name) == 0)
            return CODE_OK;
    for (size_t i = 0; i < samples->column_count; i++)
        phrase_list_add(&names, quote(samples->columns[i].name).text);
    return FAIL(err, CODE_INVALID, "field %s is to be stored as %s, but the fields are %s",
                quote(field->name).text, encoding_name(field->bits), names.text);
}

static int check_kind(const struct encoded_field *field, const latentd_column *column,
                      struct error *err) {
    const struct encoding *encoding = field->quantizer.encoding;
    if (!encoding_takes_dtype(column->dtype))
        return FAIL(err, CODE_INVALID,
                    "field %s is %s, and only float16, bfloat16 and float32 can be encoded; %s",
                    quote(field->name).text, dtype_name(column->dtype),
                    column->dtype == DTYPE_F64 ? "cast it first" : "leave it out of `encoding`");
    if (column->rank < 2)
        return FAIL(err, CODE_INVALID, "field %s %s, which an encoding would only make larger; %s",
                    quote(field->name).text,
                    column->rank ? "has a scalar in each row" : "is a scalar",
                    column->rank ? "if it is one vector, give it a first axis of 1"
                                 : "leave it out of `encoding`");
    if (encoding && encoding->head.dtype != column->dtype)
        return FAIL(err, CODE_INVALID, "field %s was calibrated as %s, not as %s; cast it first",
                    quote(field->name).text, dtype_name(encoding->head.dtype),
                    dtype_name(column->dtype));
    return CODE_OK;
}

static struct phrase sample_phrase(const latentd_samples *samples, size_t index) {
    struct phrase phrase;
    const latentd_keys *keys = samples->keys;
    if (keys && keys->strings)
        return quote(keys->strings[index] ? keys->strings[index] : "");
    snprintf(phrase.text, sizeof phrase.text,
             keys ? "%" PRId64 : "number %" PRId64 " of this write",
             keys ? keys->integers[index] : (int64_t)index);
    return phrase;
}

/* `*row_dims` are those that all rows must have. If it is NULL, the first rows set it. */
static int check_shapes(const latentd_samples *samples, const latentd_column *column,
                        const uint64_t **row_dims, uint32_t row_rank, struct error *err) {
    for (size_t i = 0; i < samples->count; i++) {
        const uint64_t *shape = column->shapes + i * column->rank;
        uint64_t bytes;
        TRY(put_check_tensor(samples, column, i, &bytes, err));
        if (shape[0] == 0)
            continue;
        *row_dims = *row_dims ? *row_dims : shape + 1;
        if (column->rank != row_rank + 1 ||
            memcmp(shape + 1, *row_dims, row_rank * sizeof *shape) != 0)
            return FAIL(err, CODE_INVALID,
                        "field %s of sample %s is %s, and its encoding is for rows of %s; each "
                        "channel has a scale of its own, so all rows must have one shape",
                        quote(column->name).text, sample_phrase(samples, i).text,
                        phrase_shape(shape, column->rank).text,
                        phrase_shape(*row_dims, row_rank).text);
    }
    return CODE_OK;
}

static bool is_kept(const latentd_samples *samples, size_t index, uint64_t row) {
    return !samples->masks || !samples->masks[index] || samples->masks[index][row];
}

static bool list_rows(const latentd_samples *samples, const latentd_column *column,
                      uint64_t row_bytes, struct buffer *rows) {
    bool listed = true;
    for (size_t i = 0; i < samples->count; i++) {
        for (uint64_t row = 0; listed && row < column->shapes[i * column->rank]; row++) {
            const uint8_t *address = (const uint8_t *)column->data[i] + row * row_bytes;
            listed = !is_kept(samples, i, row) || buffer_append(rows, &address, sizeof address);
        }
    }
    return listed;
}

static int calibrate_field(latentd_encoder *encoder, struct encoded_field *field,
                           const latentd_samples *samples, const latentd_column *column,
                           const uint64_t *row_dims, struct error *err) {
    uint64_t row_bytes = 0;
    if (row_dims && (!tensor_bytes(column->dtype, row_dims, column->rank - 1, &row_bytes) ||
                     row_bytes == 0 || row_bytes > MAX_ENCODED_WIDTH * dtype_size(column->dtype)))
        return FAIL(err, CODE_INVALID,
                    "field %s has rows of %s, and an encoded row has 1 to %" PRIu64 " values",
                    quote(field->name).text, phrase_shape(row_dims, column->rank - 1).text,
                    MAX_ENCODED_WIDTH);
    struct buffer rows = {0};
    struct encoding *encoding = NULL;
    int code = list_rows(samples, column, row_bytes, &rows) ? CODE_OK : FAIL_MEMORY(err);
    size_t count = BUFFER_COUNT(rows, const uint8_t *);
    if (code == CODE_OK)
        code = count ? calibrate((struct calibration_head){field->bits, column->dtype,
                                                           column->rank - 1, 0},
                                 row_dims, rows.data, count, &encoding, err)
                     : FAIL(err, CODE_INVALID,
                            "field %s has no rows to calibrate its encoding on; start with a "
                            "sample that has some, or give `calibration`",
                            quote(field->name).text);
    buffer_free(&rows);
    TRY(code);
    if (count < FEW_CALIBRATION_ROWS)
        error_set(&encoder->warning, CODE_INVALID,
                  "the encoding of field %s is calibrated on only %zu row%s, so it loses more than "
                  "it need; give `calibration` a few hundred",
                  quote(field->name).text, count, count == 1 ? "" : "s");
    return quantizer_init(&field->quantizer, encoding, err);
}

/* Gives the bytes that the field's rows will take. */
static int prepare_field(latentd_encoder *encoder, struct encoded_field *field,
                         const latentd_samples *samples, uint64_t *bytes, struct error *err) {
    size_t index;
    TRY(find_column(field, samples, &index, err));
    const latentd_column *column = &samples->columns[index];
    const struct encoding *encoding = field->quantizer.encoding;
    const uint64_t *row_dims = encoding ? encoding->row_dims : NULL;
    TRY(check_kind(field, column, err));
    TRY(check_shapes(samples, column, &row_dims,
                     encoding ? encoding->head.row_rank : column->rank - 1, err));
    if (!encoding)
        TRY(calibrate_field(encoder, field, samples, column, row_dims, err));
    for (size_t i = 0; i < samples->count; i++)
        *bytes += column->shapes[i * column->rank] * field->quantizer.encoding->row_bytes;
    return CODE_OK;
}

/* ---- Encoding -------------------------------------------------------------------------------- */

static void judge_fit(latentd_encoder *encoder, struct encoded_field *field) {
    const struct quantizer *quantizer = &field->quantizer;
    if (quantizer->recent.rows < JUDGED_ROWS)
        return;
    double spread = loss_sums_spread(&quantizer->recent, quantizer->encoding->width);
    double loss = spread > 0 ? quantizer->recent.squared_error / spread : 0;
    double first = quantizer->encoding->head.expected_loss;
    if (loss > MUCH_WORSE * fmax(first, ldexp(USUAL_LOSS, 2 * (8 - (int)field->bits))) &&
        !field->has_warned && encoder->warning.code == CODE_OK) {
        error_set(&encoder->warning, CODE_INVALID,
                  "the last %" PRIu64 " rows of field %s fit its calibration badly: %s leaves %.1e "
                  "of their variance unexplained, and left %.1e at first. They are stored; to lose "
                  "less, write a new dataset with `calibration` from all kinds of its data",
                  quantizer->recent.rows, quote(field->name).text, encoding_name(field->bits), loss,
                  first);
        field->has_warned = true;
    }
    quantizer_clear_recent(&field->quantizer);
}

static int encode_tensor(struct encoded_field *field, const latentd_samples *samples,
                         const latentd_column *column, size_t index, uint8_t *out, double *losses,
                         struct error *err) {
    struct quantizer *quantizer = &field->quantizer;
    const struct encoding *encoding = quantizer->encoding;
    const uint64_t in_bytes = encoding->width * dtype_size(column->dtype);
    const double error = quantizer->all.squared_error, spread = field->spread;
    for (uint64_t row = 0; row < column->shapes[index * column->rank]; row++)
        if (is_kept(samples, index, row) &&
            !quantize_row(quantizer, (const uint8_t *)column->data[index] + row * in_bytes,
                          out + row * encoding->row_bytes))
            return FAIL(err, CODE_INVALID,
                        "row %" PRIu64 " of field %s of sample %s holds NaN, infinity or a value "
                        "beyond %.0e, which cannot be encoded; fix the code that made it, or leave "
                        "the field out of `encoding`",
                        row, quote(field->name).text, sample_phrase(samples, index).text,
                        (double)LARGEST_ENCODED);
    quantizer_settle(quantizer);
    field->spread = fmax(loss_sums_spread(&quantizer->all, encoding->width), spread);
    losses[0] = quantizer->all.squared_error - error;
    losses[1] = field->spread - spread;
    return CODE_OK;
}

static int encode_field(latentd_encoder *encoder, size_t number, const latentd_samples *samples,
                        struct error *err) {
    struct encoded_field *field = field_at(encoder, number);
    const struct encoding *encoding = field->quantizer.encoding;
    uint64_t *shapes = (uint64_t *)encoder->shapes.data + 2 * number * samples->count;
    const void **addresses = (const void **)encoder->addresses.data + number * samples->count;
    size_t index;
    TRY(find_column(field, samples, &index, err));
    const latentd_column *column = &samples->columns[index];
    for (size_t i = 0; i < samples->count; i++) {
        uint8_t *out = (uint8_t *)encoder->payload.data + encoder->payload.size;
        TRY(encode_tensor(field, samples, column, i, out,
                          (double *)encoder->losses.data + 2 * (i * FIELD_COUNT(encoder) + number),
                          err));
        addresses[i] = out;
        shapes[2 * i] = column->shapes[i * column->rank];
        shapes[2 * i + 1] = encoding->row_bytes;
        encoder->payload.size += shapes[2 * i] * encoding->row_bytes;
    }
    judge_fit(encoder, field);
    ((latentd_column *)encoder->columns.data)[index] =
        (latentd_column){column->name, LATENTD_U8, 2, shapes, addresses};
    ((latentd_encoding *)encoder->encodings.data)[number] = (latentd_encoding){
        field->name, field->bits, encoding->calibration, encoding->calibration_size};
    return CODE_OK;
}

static int encode(latentd_encoder *encoder, const latentd_samples *samples, struct error *err) {
    TRY(put_check_samples(samples, err));
    if (samples->count == 0 || samples->encoding_count)
        return FAIL(err, CODE_INVALID, "there are no samples, or they are encoded already");
    if (FIELD_COUNT(encoder) == 0)
        TRY(choose_all(encoder, samples, err));
    const size_t count = FIELD_COUNT(encoder), tensors = count * samples->count;
    uint64_t bytes = 1;
    for (size_t i = 0; i < count; i++)
        TRY(prepare_field(encoder, field_at(encoder, i), samples, &bytes, err));
    encoder->payload.size = encoder->columns.size = 0;
    if (!buffer_append(&encoder->columns, samples->columns,
                       samples->column_count * sizeof(latentd_column)) ||
        !buffer_reserve(&encoder->encodings, count * sizeof(latentd_encoding)) ||
        !buffer_reserve(&encoder->shapes, 2 * tensors * sizeof(uint64_t)) ||
        !buffer_reserve(&encoder->addresses, tensors * sizeof(void *)) ||
        !buffer_reserve(&encoder->losses, 2 * tensors * sizeof(double)) ||
        !buffer_reserve(&encoder->payload, bytes))
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < count; i++)
        TRY(encode_field(encoder, i, samples, err));
    encoder->result = *samples;
    encoder->result.struct_size = sizeof encoder->result;
    encoder->result.columns = encoder->columns.data;
    encoder->result.encodings = encoder->encodings.data;
    encoder->result.encoding_count = count;
    encoder->result.losses = encoder->losses.data;
    return CODE_OK;
}

latentd_status latentd_encode(latentd_encoder *encoder, const latentd_samples *given,
                              const latentd_samples **encoded, latentd_error *error) {
    latentd_samples samples;
    TRY(public_copy_struct(&samples, sizeof samples, given, internal(error)));
    int code = encode(encoder, &samples, internal(error));
    if (code != CODE_OK && !encoder->has_encoded)
        encoder_forget(encoder);
    TRY(code);
    encoder->has_encoded = true;
    *encoded = &encoder->result;
    return CODE_OK;
}
