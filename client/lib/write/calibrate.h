/* Chooses each channel's mean and scale. The same rows give the same bytes on every processor. */
#pragma once

#include "proto/encoding.h"

/* With fewer rows, the result is much worse than it could be. */
#define FEW_CALIBRATION_ROWS 64

/* It takes an even sample of many rows, and reorders `rows`. */
int calibrate(struct calibration_head head, const uint64_t *row_dims, const uint8_t **rows,
              size_t count, struct encoding **out, struct error *err);
