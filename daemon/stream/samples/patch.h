/* Turns a [C, F, H, W] field into tokens in Wan's order. With patches of (t, h, w), element
 * [c, i*t + a, j*h + b, k*w + e] goes to token (i * H/h + j) * W/w + k, at ((a*h + b)*w + e)*C + c.
 */
#pragma once

#include "daemon/stream/field_reader.h"

/* Writes `count` tokens from `first` on, with a gap of so many bytes after each. The sample must
 * have passed collation_check(). */
int patch_copy(const struct field_reader *reader, const uint32_t patch[3], struct cast cast,
               uint64_t first, uint64_t count, uint8_t *out, size_t gap, struct error *err);
