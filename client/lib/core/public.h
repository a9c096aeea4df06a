/* Where the public types meet the internal ones. */
#pragma once

#include "latentd.h"
#include "proto/buffer.h"
#include "proto/error.h"

#include <jansson.h>

/* The two structs have one layout, which public.c asserts. */
static inline struct error *internal(latentd_error *error) {
    return (struct error *)error;
}

/* Copies a caller's struct that starts with its size. Members that it lacks are zero; ones that we
 * lack must be. */
int public_copy_struct(void *ours, size_t our_size, const void *theirs, struct error *err);

uint32_t public_key_kind(const latentd_keys *keys);
/* Appends one key, or all of them as a key list, in their wire encoding. */
int public_encode_key(struct buffer *out, const latentd_keys *keys, size_t index,
                      struct error *err);
int public_encode_keys(struct buffer *out, const latentd_keys *keys, struct error *err);
latentd_keys public_single_key(const latentd_key *key);

/* UINT64_MAX if it overflows. */
uint64_t tensor_size(const latentd_tensor *tensor);

/* Gives text to free(), and frees `value`, which may be NULL for want of memory. */
int public_give_json(json_t *value, char **json, struct error *err);
