/* Streams of shuffled rows. rows_open.c checks a request and plans it; rows_fill.c serves it. */
#pragma once

#include "daemon/stream/budget.h"
#include "daemon/stream/eligible.h"
#include "daemon/stream/source.h"
#include "proto/convert.h"

struct row_field {
    size_t field;
    struct cast cast;
    const uint64_t *row_dims;               /* The field's rank less one. */
    uint64_t elements, in_bytes, out_bytes; /* Of a row. */
    uint64_t offset;                        /* In a slot. */
};

/* A block of a lane's window. `runs` is 0 until its bytes have been admitted. */
struct block {
    uint64_t row;
    uint64_t run : 44;
    uint64_t runs : 20;
};

struct lane {
    struct epoch epoch;
    struct window window; /* No steps at first. */
    struct block *blocks;
    uint64_t block_count;
};

struct rows {
    struct source source;
    struct dataset *dataset;
    struct manifest *manifest;
    struct eligible eligible;
    struct order order;
    uint32_t data_rank, data_size;
    struct hash keys_hash, ignore_hash;

    struct row_field *fields;
    size_t field_count;
    uint64_t ids_offset, positions_offset;

    /* The lanes that this rank's slots touch. */
    struct lane *lanes;
    unsigned first_lane, lane_count;
    struct receipt receipt;
};

/* The dataset must outlive the stream. Free it through its source. */
int rows_open(struct dataset *dataset, const Record__Version *version, Wire__OpenStream *request,
              struct budget *budget, unsigned threads, struct rows **out, struct error *err);

int rows_fill(struct source *source, unsigned part, uint64_t epoch, uint64_t step, uint8_t *slot,
              struct error *err);
