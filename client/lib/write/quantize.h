/* Encodes rows as proto/encoding.h describes, and measures what that loses. The bytes and the sums
 * are the same on every processor. */
#pragma once

#include "proto/encoding.h"

/* Below this, sums of squares cannot overflow. */
#define LARGEST_ENCODED 0x1p50F

/* Of some rows. Deviations are from the calibration's means. */
struct loss_sums {
    uint64_t rows;
    double squared_error, squared_deviation;
    double *deviations; /* For each channel. */
};

/* The squared deviations from the rows' own means. */
double loss_sums_spread(const struct loss_sums *sums, size_t width);

struct quantizer {
    struct encoding *encoding;
    float *inverse_scales, *deviations;
    uint64_t pending_rows; /* That `deviations` has. */
    /* `recent` may be cleared between calls. */
    struct loss_sums all, recent;
};

/* Takes over the encoding. Destroy it even on failure. */
int quantizer_init(struct quantizer *quantizer, struct encoding *encoding, struct error *err);
void quantizer_destroy(struct quantizer *quantizer);
void quantizer_clear_recent(struct quantizer *quantizer);

/* False if a value is not finite or too large. The row is then not counted. */
bool quantize_row(struct quantizer *quantizer, const void *row, uint8_t *out);
/* Call before the sums are read. */
void quantizer_settle(struct quantizer *quantizer);
