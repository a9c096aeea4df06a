#include "client/lib/stream/slot.h"

#include "client/lib/dataset/dataset.h"
#include "proto/bounds.h"
#include "proto/dtype.h"

#include <stdlib.h>
#include <string.h>

static int impossible(struct error *err) {
    return FAIL(err, CODE_PROTOCOL, "the daemon's batches have an impossible shape");
}

static size_t first_with_offset(const Wire__Stream *plan, size_t index) {
    for (size_t i = 0; plan->columns[index]->role >= WIRE__STREAM__ROLE__LENGTHS && i < index; i++)
        if (plan->columns[i]->role == plan->columns[index]->role &&
            plan->columns[i]->offset == plan->columns[index]->offset)
            return i;
    return index;
}

int slot_format_init(struct slot_format *format, const Wire__Stream *plan, struct error *err) {
    *format = (struct slot_format){
        .plan = plan, .entries = calloc(plan->n_columns + 1, sizeof(struct slot_entry))};
    if (!format->entries)
        return FAIL_MEMORY(err);
    while (format->count < plan->n_columns) {
        const Wire__Stream__Column *column = plan->columns[format->count];
        struct slot_entry *entry = &format->entries[format->count];
        TRY(tensor_from_wire(&entry->tensor, column->field, err));
        uint32_t rank = entry->tensor.rank;
        entry->for_device = column->role == WIRE__STREAM__ROLE__FIELD ||
                            (column->role >= WIRE__STREAM__ROLE__LENGTHS && rank);
        entry->same_as = first_with_offset(plan, format->count++);
        if (column->absent && column->role != WIRE__STREAM__ROLE__FIELD)
            return impossible(err);
        if (column->shape_offset
                ? !span_fits(column->shape_offset, rank * sizeof(uint64_t), plan->slot_bytes)
                : rank != column->n_row_dims + 1)
            return impossible(err);
        format->dim_count += rank;
        format->field_count += column->role == WIRE__STREAM__ROLE__FIELD;
        format->has_keys |=
            column->role == WIRE__STREAM__ROLE__KEYS || column->role == WIRE__STREAM__ROLE__METAS;
    }
    return format->field_count ? CODE_OK : impossible(err);
}

void slot_format_destroy(struct slot_format *format) {
    for (size_t i = 0; i < format->count; i++)
        free((void *)format->entries[i].tensor.name);
    free(format->entries);
}

size_t slot_room(const struct slot_format *format, uint64_t rows) {
    return format->count * sizeof(latentd_tensor) + format->dim_count * sizeof(uint64_t) +
           (format->has_keys ? 2 * rows * sizeof(char *) : 0);
}

static bool copy_out(struct slot_view *view, bool all) {
    const struct slot_format *format = view->format;
    uint64_t total = SLOT_ALIGNMENT;
    for (size_t i = 0; i < format->count; i++)
        if (all || !format->entries[i].for_device)
            total += round_up(tensor_size(&view->tensors[i]), SLOT_ALIGNMENT);
    uint8_t *next = view->copy = aligned_alloc(SLOT_ALIGNMENT, total);
    for (size_t i = 0; next && i < format->count; i++) {
        latentd_tensor *tensor = &view->tensors[i];
        if (!all && format->entries[i].for_device)
            continue;
        tensor->data = tensor->data ? memcpy(next, tensor->data, tensor_size(tensor)) : next;
        next += round_up(tensor_size(tensor), SLOT_ALIGNMENT);
    }
    return next != NULL;
}

static bool split_text(const latentd_tensor *tensor, uint64_t count, bool empty_is_null,
                       const char **out) {
    const char *next = tensor->data, *end = next + tensor_size(tensor);
    for (uint64_t i = 0; i < count; i++) {
        const char *stop = memchr(next, '\0', (size_t)(end - next));
        if (!stop)
            return false;
        out[i] = empty_is_null && stop == next ? NULL : next;
        next = stop + 1;
    }
    return true;
}

static bool take_role(struct slot_view *view, Wire__Stream__Role role, const latentd_tensor *tensor,
                      const char **texts) {
    latentd_batch *batch = &view->batch;
    uint64_t size = tensor_size(tensor);
    bool strings = tensor->dtype == DTYPE_U8, one_each = size == batch->rows * sizeof(int64_t);
    if (!tensor->data && role != WIRE__STREAM__ROLE__FIELD)
        return false; /* Only fields are left to a replica. */
    switch (role) {
    case WIRE__STREAM__ROLE__FIELD:
        view->field_bytes += size;
        return true;
    case WIRE__STREAM__ROLE__SAMPLE_IDS:
        batch->sample_ids = tensor->data;
        return one_each;
    case WIRE__STREAM__ROLE__POSITIONS:
        batch->positions = tensor->data;
        return one_each;
    case WIRE__STREAM__ROLE__SERVINGS:
        batch->servings = tensor->data;
        return one_each;
    case WIRE__STREAM__ROLE__KEYS:
        view->keys =
            (latentd_keys){batch->rows, strings ? texts : NULL, strings ? NULL : tensor->data};
        batch->keys = &view->keys;
        return strings ? split_text(tensor, batch->rows, false, texts) : one_each;
    case WIRE__STREAM__ROLE__METAS:
        batch->metas = texts + batch->rows;
        return split_text(tensor, batch->rows, true, texts + batch->rows);
    case WIRE__STREAM__ROLE__GLOBAL_TOKENS:
        memcpy(&batch->global_tokens, tensor->data, min_u64(size, sizeof batch->global_tokens));
        return true;
    case WIRE__STREAM__ROLE__GLOBAL_MASK_SUM:
        memcpy(&batch->global_mask_sum, tensor->data, min_u64(size, sizeof batch->global_mask_sum));
        return true;
    default:
        return true;
    }
}

int slot_read(struct slot_view *view, const struct slot_format *format, uint8_t *slot, void *room,
              enum slot_copying copying, struct error *err) {
    Wire__Stream__Column *const *columns = format->plan->columns;
    latentd_tensor *tensors = view->tensors = room;
    view->format = format;
    uint64_t *dims = (uint64_t *)(tensors + format->count);
    for (size_t i = 0; i < format->count; dims += tensors[i++].rank) {
        tensors[i] = format->entries[i].tensor;
        tensors[i].shape = dims;
        if (columns[i]->shape_offset) {
            memcpy(dims, slot + columns[i]->shape_offset, tensors[i].rank * sizeof *dims);
        } else {
            dims[0] = view->batch.rows;
            for (size_t axis = 1; axis < tensors[i].rank; axis++)
                dims[axis] = columns[i]->row_dims[axis - 1];
        }
        bool absent = columns[i]->absent;
        if (!span_fits(columns[i]->offset, tensor_size(&tensors[i]),
                       absent ? format->plan->absent_bytes : format->plan->slot_bytes))
            return impossible(err);
        tensors[i].data = absent ? NULL : slot + columns[i]->offset;
    }
    if (copying != SLOT_LEND && !copy_out(view, copying == SLOT_COPY_ALL))
        return FAIL_MEMORY(err);
    view->batch.field_count = format->field_count;
    view->batch.fields = tensors;
    for (size_t i = 0; i < format->count; i++)
        if (!take_role(view, columns[i]->role, &tensors[i], (const char **)dims))
            return impossible(err);
    return CODE_OK;
}

const latentd_tensor *latentd_batch_layout(const latentd_batch *batch, size_t field,
                                           latentd_layout layout) {
    const struct slot_format *format = ((const struct slot_view *)batch)->format;
    for (size_t i = format->field_count; i < format->count; i++) {
        const Wire__Stream__Column *column = format->plan->columns[i];
        if (column->owner == field &&
            column->role == (uint64_t)WIRE__STREAM__ROLE__LENGTHS + layout)
            return &batch->fields[i];
    }
    return NULL;
}
