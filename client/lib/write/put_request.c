#include "client/lib/write/put_request.h"

#include "client/lib/write/finite.h"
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

static int begin(struct parcel *parcel, size_t count, const latentd_keys *keys, struct error *err) {
    *parcel = (struct parcel){.put = WIRE__PUT__INIT, .payload = WIRE__PAYLOAD__INIT};
    if (count > MAX_SAMPLES_PER_PUT)
        return FAIL(err, CODE_INVALID, "one call takes at most %d samples, not %zu; split it",
                    MAX_SAMPLES_PER_PUT, count);
    if (keys && keys->count != count)
        return FAIL(err, CODE_INVALID, "there are %zu keys for %zu samples", keys->count, count);
    parcel->entries = calloc(count + 1, sizeof *parcel->entries);
    parcel->hashes = calloc(count + 1, sizeof *parcel->hashes);
    parcel->put.entries = calloc(count + 1, sizeof(Wire__Put__Entry *));
    if (!parcel->entries || !parcel->hashes || !parcel->put.entries)
        return FAIL_MEMORY(err);
    parcel->put.n_entries = count;
    parcel->put.payload = &parcel->payload;
    parcel->put.key_kind = keys ? public_key_kind(keys) : KEY_INTEGER;
    parcel->put.automatic_keys = !keys;

    const latentd_keys placeholder = {1, NULL, &(int64_t){0}};
    for (size_t i = 0; i < count; i++) {
        size_t before = parcel->keys.size;
        TRY(public_encode_key(&parcel->keys, keys ? keys : &placeholder, keys ? i : 0, err));
        wire__put__entry__init(&parcel->entries[i]);
        parcel->entries[i].key.len = parcel->keys.size - before;
        parcel->put.entries[i] = &parcel->entries[i];
    }
    for (size_t i = 0, at = 0; i < count; at += parcel->entries[i++].key.len)
        parcel->entries[i].key.data = (uint8_t *)parcel->keys.data + at;
    return CODE_OK;
}

int parcel_of_removals(struct parcel *parcel, const latentd_keys *keys, struct error *err) {
    TRY(begin(parcel, keys->count, keys, err));
    parcel->put.mode = WIRE__PUT__MODE__REMOVE;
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

static int take_columns(struct parcel *parcel, const latentd_samples *samples, size_t *dim_count,
                        struct error *err) {
    size_t count = samples->column_count;
    if (count == 0 || count > MAX_FIELDS)
        return FAIL(err, CODE_INVALID, "a sample has 1 to %d fields, not %zu", MAX_FIELDS, count);
    parcel->columns = calloc(count, sizeof(latentd_column *));
    parcel->fields = calloc(count, sizeof *parcel->fields);
    parcel->put.fields = calloc(count, sizeof(Wire__Field *));
    if (!parcel->columns || !parcel->fields || !parcel->put.fields)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < count; i++) {
        TRY(check_column(&samples->columns[i], err));
        parcel->columns[i] = &samples->columns[i];
        *dim_count += samples->columns[i].rank;
    }
    qsort(parcel->columns, count, sizeof(latentd_column *), compare_columns);
    for (size_t i = 0; i < count; i++) {
        const latentd_column *column = parcel->columns[i];
        parcel->fields[i] = wire_field(column->name, column->dtype, column->rank);
        parcel->put.fields[i] = &parcel->fields[i];
    }
    parcel->put.n_fields = count;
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

static bool add_span(struct parcel *parcel, const uint8_t *data, uint64_t offset, uint64_t size) {
    parcel->bytes += size;
    return size == 0 ||
           buffer_append(&parcel->spans, &(struct span){data + offset, size}, sizeof(struct span));
}

struct mask {
    bool present;
    uint64_t length;
    const uint64_t *runs;
    size_t words;
};

static int take_field(struct parcel *parcel, const latentd_column *column, size_t sample,
                      const struct mask *mask, uint64_t *dims, struct error *err) {
    uint64_t bytes;
    for (size_t axis = 0; axis < column->rank; axis++)
        dims[axis] = column->shapes[sample * column->rank + axis];
    if (!tensor_bytes(column->dtype, dims, column->rank, &bytes))
        return FAIL(err, CODE_INVALID, "field %s of shape %s is past the limit of %s a sample",
                    quote(column->name).text, phrase_shape(dims, column->rank).text,
                    phrase_size(MAX_SAMPLE_BYTES).text);
    const uint8_t *data = column->data[sample];
    if (bytes && !data)
        return FAIL(err, CODE_INVALID, "field %s has no data", quote(column->name).text);
    if (!mask->present || column->rank == 0)
        return add_span(parcel, data, 0, bytes) ? CODE_OK : FAIL_MEMORY(err);
    if (dims[0] != mask->length)
        return FAIL(err, CODE_INVALID, "the mask has %" PRIu64 " rows but field %s has %" PRIu64,
                    mask->length, quote(column->name).text, dims[0]);
    uint64_t row_bytes = bytes / max_u64(dims[0], 1);
    dims[0] = 0;
    for (size_t i = 0; i < mask->words; i += 2) {
        dims[0] += mask->runs[i + 1];
        if (!add_span(parcel, data, mask->runs[i] * row_bytes, mask->runs[i + 1] * row_bytes))
            return FAIL_MEMORY(err);
    }
    return CODE_OK;
}

static int take_sample(struct parcel *parcel, const latentd_samples *samples, size_t index,
                       struct error *err) {
    Wire__Put__Entry *entry = &parcel->entries[index];
    struct mask mask = {.present = samples->masks && samples->masks[index]};
    size_t before = parcel->kept.size;
    if (mask.present) {
        mask.length = samples->mask_lengths[index];
        if (!buffer_reserve(&parcel->kept, 0) ||
            !find_runs(&parcel->kept, samples->masks[index], mask.length))
            return FAIL_MEMORY(err);
        mask.runs = (uint64_t *)parcel->kept.data + before / sizeof(uint64_t);
        mask.words = (parcel->kept.size - before) / sizeof(uint64_t);
    }
    uint64_t *dims = entry->dims;
    for (size_t i = 0; i < parcel->put.n_fields; dims += parcel->columns[i++]->rank)
        TRY(take_field(parcel, parcel->columns[i], index, &mask, dims, err));
    /* A mask that only cuts the end leaves every position as it was. */
    if (mask.words == 2 && mask.runs[0] == 0)
        parcel->kept.size = before;
    entry->n_kept = (parcel->kept.size - before) / sizeof(uint64_t);
    entry->meta = wire_text(samples->metas ? samples->metas[index] : NULL);
    entry->hash = wire_bytes(&parcel->hashes[index], sizeof(struct hash));
    return CODE_OK;
}

int parcel_of_samples(struct parcel *parcel, const latentd_samples *samples, struct error *err) {
    size_t dim_count = 0;
    TRY(begin(parcel, samples->count, samples->keys, err));
    if (samples->count == 0)
        return CODE_OK;
    if (samples->replace && !samples->keys)
        return FAIL(err, CODE_INVALID, "replacing needs the keys of the samples");
    if (samples->masks && !samples->mask_lengths)
        return FAIL(err, CODE_INVALID, "masks need their lengths");
    TRY(take_columns(parcel, samples, &dim_count, err));
    parcel->put.mode = samples->replace ? WIRE__PUT__MODE__REPLACE : WIRE__PUT__MODE__ADD;
    parcel->dims = calloc(samples->count * dim_count + 1, sizeof(uint64_t));
    if (!parcel->dims)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < samples->count; i++) {
        parcel->entries[i].n_dims = dim_count;
        parcel->entries[i].dims = parcel->dims + i * dim_count;
        TRY(take_sample(parcel, samples, i, err));
    }
    for (size_t i = 0, at = 0; parcel->kept.size && i < samples->count;
         at += parcel->entries[i++].n_kept)
        parcel->entries[i].kept = (uint64_t *)parcel->kept.data + at;
    return CODE_OK;
}

void parcel_destroy(struct parcel *parcel) {
    free(parcel->put.entries);
    free(parcel->put.fields);
    free(parcel->columns);
    free(parcel->fields);
    free(parcel->entries);
    free(parcel->hashes);
    free(parcel->dims);
    buffer_free(&parcel->keys);
    buffer_free(&parcel->kept);
    buffer_free(&parcel->spans);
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

static int hash_samples(struct parcel *parcel, struct hasher *hasher, bool allow_nonfinite,
                        struct error *err) {
    const Wire__Put *put = &parcel->put;
    const struct span *span = parcel->spans.data;
    for (size_t i = 0; i < put->n_entries; i++) {
        const Wire__Put__Entry *entry = &parcel->entries[i];
        const uint64_t *dims = entry->dims;
        struct key key = {entry->key.data, entry->key.len};
        hasher_begin_sample(hasher, put->key_kind, key, entry->meta.data, entry->meta.len);
        for (size_t field = 0; field < put->n_fields; dims += parcel->columns[field++]->rank) {
            const latentd_column *column = parcel->columns[field];
            uint64_t left = 0;
            tensor_bytes(column->dtype, dims, column->rank, &left);
            hasher_begin_field(hasher, column->name, column->dtype, dims, column->rank);
            for (; left; left -= span++->size)
                if (!hash_span(hasher, span, allow_nonfinite ? DTYPE_NONE : column->dtype))
                    return FAIL(
                        err, CODE_INVALID,
                        "field %s of sample %s holds NaN or infinity; mend what made it, or "
                        "write with allow_nonfinite",
                        quote(column->name).text, key_phrase(put->key_kind, key).text);
        }
        parcel->hashes[i] = hasher_finish(hasher);
    }
    return CODE_OK;
}

int parcel_seal(struct parcel *parcel, int64_t next_key, bool allow_nonfinite, struct error *err) {
    const Wire__Put *put = &parcel->put;
    if (put->mode == WIRE__PUT__MODE__REMOVE)
        return CODE_OK;
    if (put->automatic_keys && next_key > INT64_MAX - (int64_t)put->n_entries)
        return FAIL(err, CODE_INVALID, "there are no integers left for automatic keys");
    struct hasher *hasher = hasher_new();
    if (!hasher)
        return FAIL_MEMORY(err);
    for (size_t i = 0; put->automatic_keys && i < put->n_entries; i++)
        key_encode_integer(next_key + (int64_t)i, parcel->entries[i].key.data);
    int code = hash_samples(parcel, hasher, allow_nonfinite, err);
    hasher_free(hasher);
    return code;
}

void parcel_rewind(struct parcel *parcel) {
    parcel->span = parcel->span_done = 0;
}

void parcel_copy(struct parcel *parcel, uint8_t *out, uint64_t size) {
    while (size) {
        const struct span *span = (struct span *)parcel->spans.data + parcel->span;
        uint64_t taken = min_u64(span->size - parcel->span_done, size);
        memcpy(out, span->bytes + parcel->span_done, taken);
        out += taken;
        size -= taken;
        parcel->span_done += taken;
        if (parcel->span_done == span->size) {
            parcel->span++;
            parcel->span_done = 0;
        }
    }
}
