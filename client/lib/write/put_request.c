#include "client/lib/write/put_request.h"

#include "proto/bounds.h"
#include "proto/dtype.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define CHECK_STEP (64 * KIB)

/* Payload in the caller's memory. None is empty, and none crosses the end of a field. */
struct span {
    const uint8_t *bytes;
    uint64_t size;
};

static int check_count(size_t count, const latentd_keys *keys, struct error *err) {
    if (count > MAX_SAMPLES_PER_PUT)
        return FAIL(err, CODE_INVALID, "one call takes at most %d samples, not %zu; split it",
                    MAX_SAMPLES_PER_PUT, count);
    if (keys && keys->count != count)
        return FAIL(err, CODE_INVALID, "there are %zu keys for %zu samples", keys->count, count);
    return CODE_OK;
}

static int begin(struct put_request *request, size_t count, const latentd_keys *keys,
                 struct error *err) {
    *request = (struct put_request){.put = WIRE__PUT__INIT, .payload = WIRE__PAYLOAD__INIT};
    TRY(check_count(count, keys, err));
    request->entries = calloc(count + 1, sizeof *request->entries);
    request->hashes = calloc(count + 1, sizeof *request->hashes);
    request->put.entries = calloc(count + 1, sizeof(Wire__Put__Entry *));
    if (!request->entries || !request->hashes || !request->put.entries)
        return FAIL_MEMORY(err);
    request->put.n_entries = count;
    request->put.payload = &request->payload;
    request->put.key_kind = keys ? public_key_kind(keys) : KEY_INTEGER;
    request->put.automatic_keys = !keys;

    const latentd_keys placeholder = {1, NULL, &(int64_t){0}};
    for (size_t i = 0; i < count; i++) {
        size_t before = request->keys.size;
        TRY(public_encode_key(&request->keys, keys ? keys : &placeholder, keys ? i : 0, err));
        wire__put__entry__init(&request->entries[i]);
        request->entries[i].key.len = request->keys.size - before;
        request->put.entries[i] = &request->entries[i];
    }
    for (size_t i = 0, at = 0; i < count; at += request->entries[i++].key.len)
        request->entries[i].key.data = (uint8_t *)request->keys.data + at;
    return CODE_OK;
}

int put_request_of_removals(struct put_request *request, const latentd_keys *keys,
                            struct error *err) {
    TRY(begin(request, keys->count, keys, err));
    request->put.mode = WIRE__PUT__MODE__REMOVE;
    return CODE_OK;
}

static int compare_columns(const void *a, const void *b) {
    return strcmp((*(const latentd_column *const *)a)->name,
                  (*(const latentd_column *const *)b)->name);
}

static int check_column(const latentd_column *column, struct error *err) {
    const char *name = column->name ? column->name : "";
    TRY(text_check_field_name(name, strlen(name), err));
    if (dtype_size(column->dtype) == 0)
        return FAIL(err, CODE_INVALID, "field %s has the unknown dtype %u", quote(name).text,
                    column->dtype);
    if (column->rank > MAX_AXES)
        return FAIL(err, CODE_INVALID, "field %s has %u axes; the limit is %d", quote(name).text,
                    column->rank, MAX_AXES);
    if (!column->data || (column->rank && !column->shapes))
        return FAIL(err, CODE_INVALID, "field %s has no data or no shape", quote(name).text);
    return CODE_OK;
}

int put_check_samples(const latentd_samples *samples, struct error *err) {
    TRY(check_count(samples->count, samples->keys, err));
    if (samples->replace && !samples->keys)
        return FAIL(err, CODE_INVALID, "replacing needs the keys of the samples");
    if (samples->masks && !samples->mask_lengths)
        return FAIL(err, CODE_INVALID, "masks need their lengths");
    if (samples->column_count == 0 || samples->column_count > MAX_FIELDS)
        return FAIL(err, CODE_INVALID, "a sample has 1 to %d fields, not %zu", MAX_FIELDS,
                    samples->column_count);
    for (size_t i = 0; i < samples->column_count; i++)
        TRY(check_column(&samples->columns[i], err));
    return CODE_OK;
}

int put_check_tensor(const latentd_samples *samples, const latentd_column *column, size_t index,
                     uint64_t *bytes, struct error *err) {
    const uint64_t *dims = column->rank ? column->shapes + index * column->rank : NULL;
    if (!tensor_bytes(column->dtype, dims, column->rank, bytes))
        return FAIL(err, CODE_INVALID, "field %s of shape %s is past the limit of %s a sample",
                    quote(column->name).text, phrase_shape(dims, column->rank).text,
                    phrase_size(MAX_SAMPLE_BYTES).text);
    if (*bytes && !column->data[index])
        return FAIL(err, CODE_INVALID, "field %s has no data", quote(column->name).text);
    if (dims && samples->masks && samples->masks[index] && dims[0] != samples->mask_lengths[index])
        return FAIL(err, CODE_INVALID, "the mask has %" PRIu64 " rows but field %s has %" PRIu64,
                    samples->mask_lengths[index], quote(column->name).text, dims[0]);
    return CODE_OK;
}

static int take_columns(struct put_request *request, const latentd_samples *samples,
                        size_t *dim_count, struct error *err) {
    size_t count = samples->column_count;
    request->columns = calloc(count, sizeof(latentd_column *));
    request->fields = calloc(count, sizeof *request->fields);
    request->put.fields = calloc(count, sizeof(Wire__Field *));
    if (!request->columns || !request->fields || !request->put.fields)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < count; i++) {
        request->columns[i] = &samples->columns[i];
        *dim_count += samples->columns[i].rank;
    }
    qsort(request->columns, count, sizeof(latentd_column *), compare_columns);
    for (size_t i = 0; i < count; i++) {
        const latentd_column *column = request->columns[i];
        request->fields[i] = wire_field(column->name, column->dtype, column->rank);
        request->put.fields[i] = &request->fields[i];
    }
    request->put.n_fields = count;
    return CODE_OK;
}

/* Appends the (first, count) of each run that the mask keeps. */
static bool find_runs(struct buffer *kept, const uint8_t *mask, uint64_t length) {
    for (uint64_t first = 0, end = 0; first < length; first = ++end) {
        while (end < length && mask[end])
            end++;
        if (end > first &&
            !buffer_append(kept, (uint64_t[]){first, end - first}, 2 * sizeof(uint64_t)))
            return false;
    }
    return true;
}

static bool add_span(struct put_request *request, const uint8_t *data, uint64_t offset,
                     uint64_t size) {
    request->bytes += size;
    return size == 0 ||
           buffer_append(&request->spans, &(struct span){data + offset, size}, sizeof(struct span));
}

struct mask {
    bool present;
    uint64_t length;
    const uint64_t *runs;
    size_t words;
};

static int take_field(struct put_request *request, const latentd_samples *samples,
                      const latentd_column *column, size_t sample, const struct mask *mask,
                      uint64_t *dims, struct error *err) {
    uint64_t bytes;
    TRY(put_check_tensor(samples, column, sample, &bytes, err));
    for (size_t axis = 0; axis < column->rank; axis++)
        dims[axis] = column->shapes[sample * column->rank + axis];
    const uint8_t *data = column->data[sample];
    if (!mask->present || column->rank == 0)
        return add_span(request, data, 0, bytes) ? CODE_OK : FAIL_MEMORY(err);
    uint64_t row_bytes = bytes / max_u64(dims[0], 1);
    dims[0] = 0;
    for (size_t i = 0; i < mask->words; i += 2) {
        dims[0] += mask->runs[i + 1];
        if (!add_span(request, data, mask->runs[i] * row_bytes, mask->runs[i + 1] * row_bytes))
            return FAIL_MEMORY(err);
    }
    return CODE_OK;
}

static int take_sample(struct put_request *request, const latentd_samples *samples, size_t index,
                       struct error *err) {
    Wire__Put__Entry *entry = &request->entries[index];
    struct mask mask = {.present = samples->masks && samples->masks[index]};
    size_t before = request->kept.size;
    if (mask.present) {
        mask.length = samples->mask_lengths[index];
        if (!buffer_reserve(&request->kept, 0) ||
            !find_runs(&request->kept, samples->masks[index], mask.length))
            return FAIL_MEMORY(err);
        mask.runs = (uint64_t *)request->kept.data + before / sizeof(uint64_t);
        mask.words = (request->kept.size - before) / sizeof(uint64_t);
    }
    uint64_t *dims = entry->dims;
    for (size_t i = 0; i < request->put.n_fields; dims += request->columns[i++]->rank)
        TRY(take_field(request, samples, request->columns[i], index, &mask, dims, err));
    /* A mask that only cuts the end leaves every position as it was. */
    if (mask.words == 2 && mask.runs[0] == 0)
        request->kept.size = before;
    entry->n_kept = (request->kept.size - before) / sizeof(uint64_t);
    entry->meta = wire_text(samples->metas ? samples->metas[index] : NULL);
    entry->hash = wire_bytes(&request->hashes[index], sizeof(struct hash));
    return CODE_OK;
}

int put_request_of_samples(struct put_request *request, const latentd_samples *samples,
                           struct error *err) {
    size_t dim_count = 0;
    TRY(begin(request, samples->count, samples->keys, err));
    if (samples->count == 0)
        return CODE_OK;
    TRY(put_check_samples(samples, err));
    TRY(take_columns(request, samples, &dim_count, err));
    request->put.mode = samples->replace ? WIRE__PUT__MODE__REPLACE : WIRE__PUT__MODE__ADD;
    request->dims = calloc(samples->count * dim_count + 1, sizeof(uint64_t));
    if (!request->dims)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < samples->count; i++) {
        request->entries[i].n_dims = dim_count;
        request->entries[i].dims = request->dims + i * dim_count;
        TRY(take_sample(request, samples, i, err));
    }
    for (size_t i = 0, at = 0; request->kept.size && i < samples->count;
         at += request->entries[i++].n_kept)
        request->entries[i].kept = (uint64_t *)request->kept.data + at;
    return encoded_mark(&request->put, samples->encodings, samples->encoding_count, samples->losses,
                        &request->marking, err);
}

void put_request_destroy(struct put_request *request) {
    free(request->put.entries);
    free(request->put.fields);
    free(request->columns);
    free(request->fields);
    free(request->entries);
    free(request->hashes);
    free(request->dims);
    marking_destroy(&request->marking);
    buffer_free(&request->keys);
    buffer_free(&request->kept);
    buffer_free(&request->spans);
}

/* An element is not finite if all of some bits are set. Adding the lowest of those bits then
 * carries into its sign, so whole words of any floating-point dtype are tested alike. */
static bool all_finite(uint32_t dtype, const uint8_t *bytes, size_t size) {
    static const uint64_t patterns[DTYPE_COUNT] = {
        [DTYPE_F16] = 0x7c007c007c007c00,     [DTYPE_BF16] = 0x7f807f807f807f80,
        [DTYPE_F32] = 0x7f8000007f800000,     [DTYPE_F64] = 0x7ff0000000000000,
        [DTYPE_F8_E4M3] = 0x7f7f7f7f7f7f7f7f, [DTYPE_F8_E5M2] = 0x7c7c7c7c7c7c7c7c,
    };
    if (!dtype_is_float(dtype))
        return true;
    const uint64_t bits = patterns[dtype], lowest = bits & ~(bits << 1);
    uint64_t sums = 0, word;
    size_t at = 0;
    for (; at + sizeof word <= size; at += sizeof word) {
        memcpy(&word, bytes + at, sizeof word);
        sums |= (word & bits) + lowest;
    }
    word = 0;
    memcpy(&word, bytes + at, size - at);
    return ((sums | ((word & bits) + lowest)) & ~bits) == 0;
}

/* Both read each step while it is in the cache. False if it has a NaN or an infinity. */
static bool hash_span(struct hasher *hasher, const struct span *span, uint32_t checked_dtype) {
    for (uint64_t done = 0; done < span->size; done += CHECK_STEP) {
        size_t size = min_u64(span->size - done, CHECK_STEP);
        hasher_update(hasher, span->bytes + done, size);
        if (!all_finite(checked_dtype, span->bytes + done, size))
            return false;
    }
    return true;
}

static int hash_samples(struct put_request *request, struct hasher *hasher, bool allow_nonfinite,
                        struct error *err) {
    const Wire__Put *put = &request->put;
    const struct span *span = request->spans.data;
    for (size_t i = 0; i < put->n_entries; i++) {
        const Wire__Put__Entry *entry = &request->entries[i];
        const uint64_t *dims = entry->dims;
        struct key key = {entry->key.data, entry->key.len};
        hasher_begin_sample(hasher, put->key_kind, key, entry->meta.data, entry->meta.len);
        for (size_t field = 0; field < put->n_fields; dims += put->fields[field++]->rank) {
            const latentd_column *column = request->columns[field];
            const struct encoding *encoding =
                request->marking.encodings ? request->marking.encodings[field] : NULL;
            uint64_t left = 0;
            if (encoding) {
                left = dims[0] * encoding->row_bytes;
                encoding_begin_hash(encoding, column->name, dims[0], hasher);
            } else {
                tensor_bytes(column->dtype, dims, column->rank, &left);
                hasher_begin_field(hasher, column->name, column->dtype, dims, column->rank);
            }
            for (; left; left -= span++->size)
                if (!hash_span(hasher, span, allow_nonfinite ? DTYPE_NONE : column->dtype))
                    return FAIL(err, CODE_INVALID,
                                "field %s of sample %s holds NaN or infinity; fix the code that "
                                "made it, or write with allow_nonfinite",
                                quote(column->name).text, key_phrase(put->key_kind, key).text);
        }
        request->hashes[i] = hasher_finish(hasher);
    }
    return CODE_OK;
}

int put_request_seal(struct put_request *request, int64_t next_key, bool allow_nonfinite,
                     struct error *err) {
    const Wire__Put *put = &request->put;
    if (put->mode == WIRE__PUT__MODE__REMOVE)
        return CODE_OK;
    if (put->automatic_keys && next_key > INT64_MAX - (int64_t)put->n_entries)
        return FAIL(err, CODE_INVALID, "there are no integers left for automatic keys");
    struct hasher *hasher = hasher_new();
    if (!hasher)
        return FAIL_MEMORY(err);
    for (size_t i = 0; put->automatic_keys && i < put->n_entries; i++)
        key_encode_integer(next_key + (int64_t)i, request->entries[i].key.data);
    int code = hash_samples(request, hasher, allow_nonfinite, err);
    hasher_free(hasher);
    return code;
}

void put_request_rewind(struct put_request *request) {
    request->span = request->span_done = 0;
}

void put_request_copy(struct put_request *request, uint8_t *out, uint64_t size) {
    while (size) {
        const struct span *span = (struct span *)request->spans.data + request->span;
        uint64_t taken = min_u64(span->size - request->span_done, size);
        memcpy(out, span->bytes + request->span_done, taken);
        out += taken;
        size -= taken;
        request->span_done += taken;
        if (request->span_done == span->size) {
            request->span++;
            request->span_done = 0;
        }
    }
}
