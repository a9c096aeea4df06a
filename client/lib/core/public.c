#include "client/lib/core/public.h"

#include "proto/bounds.h"
#include "proto/dtype.h"
#include "proto/json.h"
#include "proto/key.h"
#include "proto/ring.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

static_assert(sizeof(latentd_error) == sizeof(struct error), "error layouts differ");
static_assert(offsetof(latentd_error, message) == offsetof(struct error, message),
              "error layouts differ");
static_assert((int)LATENTD_QUOTA == (int)CODE_QUOTA, "status numbers differ");
static_assert((int)LATENTD_F8_E5M2 == (int)DTYPE_F8_E5M2, "dtype numbers differ");
static_assert((int)LATENTD_PATH_BLOCKING == (int)PATH_BLOCKING, "path numbers differ");
static_assert((int)LATENTD_REPLICA_RECEIVES == (int)REPLICA_RECEIVES, "role numbers differ");

/* These stand in arrays or have no size member, so they can never change. */
static_assert(sizeof(latentd_tensor) == 32 && sizeof(latentd_column) == 32, "ABI changed");
static_assert(sizeof(latentd_key) == 16 && sizeof(latentd_keys) == 24, "ABI changed");
static_assert(sizeof(latentd_ignore) == 24 && sizeof(latentd_error) == 1024, "ABI changed");
static_assert(sizeof(latentd_pad_value) == 16 && sizeof(latentd_grant) == 16, "ABI changed");
static_assert(sizeof(latentd_combination) == 24 && sizeof(latentd_omission) == 24, "ABI changed");
static_assert(sizeof(latentd_field_options) == 32, "ABI changed");
/* These only grow. */
static_assert(offsetof(latentd_options, context) == 40, "ABI changed");
static_assert(offsetof(latentd_samples, mask_lengths) == 56, "ABI changed");
static_assert(offsetof(latentd_rows_options, replica_role) == 100, "ABI changed");
static_assert(offsetof(latentd_samples_options, replica_role) == 116, "ABI changed");
static_assert(offsetof(latentd_packs_options, replica_role) == 156, "ABI changed");
static_assert(offsetof(latentd_cuda_options, root) == 80, "ABI changed");
static_assert(offsetof(latentd_shaping, pad_value_count) == 40, "ABI changed");
static_assert(offsetof(latentd_fill_options, stamps) == 16, "ABI changed");
static_assert(offsetof(latentd_fill_info, missing) == 16, "ABI changed");
static_assert(offsetof(latentd_mock_options, text_tokens) == 88, "ABI changed");
static_assert(offsetof(latentd_wan_model, name) == 24, "ABI changed");
static_assert(offsetof(latentd_batch, global_mask_sum) == 112, "ABI changed");
static_assert(offsetof(latentd_dataset_info, is_view) == 72, "ABI changed");
static_assert(offsetof(latentd_stream_info, path_reason) == 144, "ABI changed");

const char *latentd_version(void) {
    return LATENTD_VERSION;
}

const char *latentd_dtype_name(latentd_dtype dtype) {
    return dtype_name(dtype);
}

size_t latentd_dtype_size(latentd_dtype dtype) {
    return dtype_size(dtype);
}

void latentd_free(void *memory) {
    free(memory);
}

int public_copy_struct(void *ours, size_t our_size, const void *theirs, struct error *err) {
    uint32_t size = 0;
    if (theirs)
        memcpy(&size, theirs, sizeof size);
    memset(ours, 0, our_size);
    if (size < 8 || size > 4096)
        return FAIL(err, CODE_INVALID, "struct_size is %u; set it to the sizeof its struct", size);
    for (size_t i = our_size; i < size; i++)
        if (((const uint8_t *)theirs)[i])
            return FAIL(err, CODE_PROTOCOL, "an option is newer than liblatentd %s; upgrade it",
                        LATENTD_VERSION);
    memcpy(ours, theirs, min_u64(size, our_size));
    return CODE_OK;
}

uint32_t public_key_kind(const latentd_keys *keys) {
    return keys->strings ? KEY_STRING : KEY_INTEGER;
}

int public_encode_key(struct buffer *out, const latentd_keys *keys, size_t index,
                      struct error *err) {
    uint8_t integer[INTEGER_KEY_BYTES];
    struct key key = {integer, sizeof integer};
    if (keys->strings ? !keys->strings[index] : !keys->integers)
        return FAIL(err, CODE_INVALID, "key number %zu is NULL", index);
    if (keys->strings)
        key = (struct key){(const uint8_t *)keys->strings[index], strlen(keys->strings[index])};
    else
        key_encode_integer(keys->integers[index], integer);
    TRY(key_check(public_key_kind(keys), key, err));
    return buffer_append(out, key.bytes, key.size) ? CODE_OK : FAIL_MEMORY(err);
}

int public_encode_keys(struct buffer *out, const latentd_keys *keys, struct error *err) {
    for (size_t i = 0; i < keys->count; i++) {
        TRY(public_encode_key(out, keys, i, err));
        if (keys->strings && !buffer_append(out, "", 1))
            return FAIL_MEMORY(err);
    }
    return CODE_OK;
}

latentd_keys public_single_key(const latentd_key *key) {
    return (latentd_keys){1, key->string ? &key->string : NULL, &key->integer};
}

uint64_t tensor_size(const latentd_tensor *tensor) {
    uint64_t size = dtype_size(tensor->dtype);
    bool overflows = false;
    for (size_t axis = 0; axis < tensor->rank; axis++)
        overflows |= __builtin_mul_overflow(size, tensor->shape[axis], &size);
    return overflows ? UINT64_MAX : size;
}

int public_give_json(json_t *value, char **json, struct error *err) {
    char *text = value ? json_to_text(value, JSON_COMPACT) : NULL;
    json_decref(value);
    if (!text)
        return FAIL_MEMORY(err);
    *json = text;
    return CODE_OK;
}
