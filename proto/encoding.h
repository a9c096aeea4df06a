/* The stored form of an encoded field. docs/encodings.md describes it for other programs.
 *
 * A row is cut into groups of 32 channels, of which the last may be shorter. A group is a bfloat16
 * step and then an unsigned code for each channel. A value is
 *
 *     (code - 2^(bits - 1)) * step * scale[channel] + mean[channel]
 *
 * rounded to float32 and then to the field's dtype. Each factor has at most 8 significant bits, so
 * the product is exact, and a fused multiply-add gives the same bits as two operations. */
#pragma once

#include "proto/bounds.h"
#include "proto/error.h"
#include "proto/hash.h"

#define GROUP_VALUES 32
#define STEP_BYTES 2

/* A calibration is this, the row's dims as uint64, and then the means and the scales as float32. */
struct calibration_head {
    uint32_t bits, dtype, row_rank;
    float expected_loss; /* The unexplained variance of the rows that it was made from. */
};

/* It never changes, and any thread may use it. */
struct encoding {
    _Atomic unsigned references;
    struct calibration_head head;
    uint64_t row_dims[MAX_AXES - 1];
    uint64_t width, row_bytes;
    const float *means, *scales;
    struct hash id; /* Of the calibration. */
    const uint8_t *calibration;
    size_t calibration_size;
};

/* Checks and copies a calibration. */
int encoding_new(const void *calibration, size_t size, struct encoding **out, struct error *err);
/* Both take NULL. */
struct encoding *encoding_retain(struct encoding *encoding);
void encoding_release(struct encoding *encoding);

static inline bool encoding_has_bits(uint32_t bits) {
    return bits == 8 || bits == 6 || bits == 4;
}

bool encoding_takes_dtype(uint32_t dtype);
/* "int8", say; or "plain" for 0 bits. */
const char *encoding_name(uint32_t bits);

static inline uint32_t encoding_bits(const struct encoding *encoding) {
    return encoding ? encoding->head.bits : 0;
}

/* Codes of 8 bits are a byte each. Of others, byte i has the low four bits of code i and, above
 * them, of the code half a group later. For 6 bits, further bytes likewise have the top two bits of
 * the codes that are a quarter of a group apart. */
static inline size_t group_bytes(uint32_t bits, size_t values) {
    return STEP_BYTES +
           (bits == 8 ? values : (values + 1) / 2 + (bits == 6 ? (values + 3) / 4 : 0));
}

/* Of a row's first `values`. */
static inline uint64_t encoded_bytes(uint32_t bits, uint64_t values) {
    size_t rest = values % GROUP_VALUES;
    return values / GROUP_VALUES * group_bytes(bits, GROUP_VALUES) +
           (rest ? group_bytes(bits, rest) : 0);
}

/* Starts a field in a sample's hash. It counts as uint8 of [rows, bytes], after the id. */
void encoding_begin_hash(const struct encoding *encoding, const char *name, uint64_t rows,
                         struct hasher *hasher);

/* Decodes whole groups of a row into the field's dtype. `in` is the group of channel `first`. */
void encoding_decode(const struct encoding *encoding, const uint8_t *in, size_t first, size_t count,
                     void *out);
