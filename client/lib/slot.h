/* Reads the tensors of a batch out of a ring's slot. */
#pragma once

#include "client/lib/public.h"
#include "proto/wire.pb-c.h"

/* All zeros is none. It borrows the plan. */
struct slot_format {
    const Wire__Stream *plan;
    latentd_tensor *tensors; /* For each column, without shape or data. */
    size_t count, field_count, dim_count;
    bool has_keys;
};

/* Destroy the format even on failure. */
int slot_format_init(struct slot_format *format, const Wire__Stream *plan, struct error *err);
void slot_format_destroy(struct slot_format *format);

struct slot_view {
    latentd_batch batch; /* First, so that a batch is its view. */
    const struct slot_format *format;
    latentd_keys keys;
    uint64_t field_bytes;
};

size_t slot_room(const struct slot_format *format, uint64_t rows);
/* Completes a view that has its counts, using slot_room() bytes of `room`. Unless `copy` is NULL,
 * the tensors move to memory that it points to, which is the caller's to free even on failure. */
int slot_read(struct slot_view *view, const struct slot_format *format, uint8_t *slot, void *room,
              void **copy, struct error *err);
