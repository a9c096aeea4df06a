/* What every sample of a dataset shares: the kind of key, and each field's dtype and rank. */
#pragma once

#include "proto/bounds.h"
#include "proto/error.h"
#include "proto/hash.h"
#include "proto/text.h"

struct field {
    char name[MAX_FIELD_NAME + 1];
    uint32_t dtype;
    uint32_t rank;
    size_t first_dim; /* Where its shape starts in a sample's list of dims. */
};

struct schema {
    uint32_t key_kind;
    size_t dim_count;
    size_t field_count;
    struct field fields[]; /* In the order of their names. */
};

/* Free with free(). Add exactly `field_count` fields before use. */
struct schema *schema_new(uint32_t key_kind, size_t field_count);
int schema_add(struct schema *schema, const void *name, size_t name_size, uint32_t dtype,
               uint32_t rank, struct error *err);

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
/* For dims that passed that check. */
uint64_t field_bytes(const struct field *field, const uint64_t *sample_dims);
uint64_t field_rows(const struct field *field, const uint64_t *sample_dims);
void field_begin_hash(const struct field *field, const uint64_t *sample_dims,
                      struct hasher *hasher);
