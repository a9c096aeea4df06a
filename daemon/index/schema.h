/* What every sample of a dataset shares: the kind of key, and each field's dtype, rank and
 * encoding. */
#pragma once

#include "proto/bounds.h"
#include "proto/encoding.h"
#include "proto/error.h"
#include "proto/hash.h"
#include "proto/text.h"

struct field {
    char name[MAX_FIELD_NAME + 1];
    uint32_t dtype;
    uint32_t rank;
    size_t first_dim;          /* Where its shape starts in a sample's list of dims. */
    struct encoding *encoding; /* NULL if its values are stored as they are. */
    size_t first_loss;         /* Where its two numbers are in a sample's losses, if it has one. */
};

struct schema {
    uint32_t key_kind;
    size_t dim_count, loss_count;
    uint64_t encoded_widths;
    size_t field_count;
    struct field fields[]; /* In the order of their names. */
};

/* Add exactly `field_count` fields before use. */
struct schema *schema_new(uint32_t key_kind, size_t field_count);
void schema_free(struct schema *schema);
int schema_add(struct schema *schema, const void *name, size_t name_size, uint32_t dtype,
               uint32_t rank, struct error *err);
/* Adds another schema's field, and shares its encoding. */
int schema_add_like(struct schema *schema, const struct field *field, struct error *err);
/* These give the field that was added last an encoding, unless they are given none. */
int schema_share_encoding(struct schema *schema, struct encoding *encoding, struct error *err);
int schema_take_calibration(struct schema *schema, const void *calibration, size_t size,
                            struct error *err);

/* Says how a sample's `offered` schema differs from a dataset's. */
int schema_match(const struct schema *schema, const struct schema *offered, struct error *err);
int schema_check_key_kind(const struct schema *schema, uint32_t key_kind, struct error *err);
int schema_find(const struct schema *schema, const void *name, size_t size, size_t *field,
                struct error *err);

/* Checks a sample's dims against the limits, and adds up its payload. */
int schema_sample_bytes(const struct schema *schema, const uint64_t *dims, size_t dim_count,
                        uint64_t *bytes, struct error *err);
/* Of all that decides how samples are laid out. */
uint64_t schema_checksum(const struct schema *schema);
/* `kept` is as in Record__Sample, and `dims` have passed the call above. */
bool schema_fits_mask(const struct schema *schema, const uint64_t *dims, const uint64_t *kept,
                      size_t kept_count);
bool schema_fits_losses(const struct schema *schema, const double *losses, size_t count);
/* Of a tensor of this shape, as it is stored. */
uint64_t field_shape_bytes(const struct field *field, const uint64_t *shape);
/* For dims that passed that check. */
uint64_t field_bytes(const struct field *field, const uint64_t *sample_dims);
uint64_t field_rows(const struct field *field, const uint64_t *sample_dims);
void field_begin_hash(const struct field *field, const uint64_t *sample_dims,
                      struct hasher *hasher);
