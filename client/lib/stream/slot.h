/* Reads the tensors of a batch out of a ring's slot. */
#pragma once

#include "client/lib/core/public.h"
#include "proto/wire.pb-c.h"

#define SLOT_ALIGNMENT 256

struct slot_entry {
    latentd_tensor tensor; /* Without shape or data. */
    bool for_device;
    size_t same_as; /* The first column that has these bytes. */
};

/* All zeros is none. It borrows the plan. */
struct slot_format {
    const Wire__Stream *plan;
    struct slot_entry *entries; /* For each column. */
    size_t count, field_count, dim_count;
    bool has_keys;
};

/* Destroy the format even on failure. */
int slot_format_init(struct slot_format *format, const Wire__Stream *plan, struct error *err);
void slot_format_destroy(struct slot_format *format);

struct slot_view {
    latentd_batch batch; /* First, so that a batch is its view. */
    const struct slot_format *format;
    latentd_tensor *tensors; /* For each column. */
    void *copy;              /* What was copied out, to free(). */
    latentd_keys keys;
    uint64_t field_bytes;
};

enum slot_copying {
    SLOT_LEND,
    SLOT_COPY_ALL,    /* Absent fields get memory that is not filled. */
    SLOT_COPY_LABELS, /* All that is not for the device. Absent fields have no data. */
};

size_t slot_room(const struct slot_format *format, uint64_t rows);
/* Completes a view that has its counts, using slot_room() bytes of `room`. Free its `copy` even on
 * failure. */
int slot_read(struct slot_view *view, const struct slot_format *format, uint8_t *slot, void *room,
              enum slot_copying copying, struct error *err);
