/* Element types and tensor sizes. */
#pragma once

#include <assert.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* These numbers are stored, hashed, and equal the public latentd_dtype. Only append. */
enum dtype {
    DTYPE_NONE = 0,
    DTYPE_BOOL,
    DTYPE_U8,
    DTYPE_I8,
    DTYPE_U16,
    DTYPE_I16,
    DTYPE_U32,
    DTYPE_I32,
    DTYPE_U64,
    DTYPE_I64,
    DTYPE_F16,
    DTYPE_BF16,
    DTYPE_F32,
    DTYPE_F64,
    DTYPE_F8_E4M3,
    DTYPE_F8_E5M2,
    DTYPE_COUNT,
};

/* 0 for an unknown dtype. */
size_t dtype_size(uint32_t dtype);
/* The name that NumPy and PyTorch share, or "unknown". */
const char *dtype_name(uint32_t dtype);

static inline bool dtype_is_float(uint32_t dtype) {
    return dtype >= DTYPE_F16 && dtype <= DTYPE_F8_E5M2;
}

static inline bool dtype_is_signed_integer(uint32_t dtype) {
    return dtype == DTYPE_I8 || dtype == DTYPE_I16 || dtype == DTYPE_I32 || dtype == DTYPE_I64;
}

/* `size` is the dtype's. A uint64 keeps its bits. */
static inline int64_t dtype_load_integer(uint32_t dtype, const uint8_t *bytes, size_t size) {
    assert(size > 0);
    uint64_t value = 0, sign = dtype_is_signed_integer(dtype) ? (uint64_t)1 << (8 * size - 1) : 0;
    memcpy(&value, bytes, size);
    return (int64_t)((value ^ sign) - sign);
}

/* False if the tensor, or an empty one's other axes, would exceed MAX_SAMPLE_BYTES. */
bool tensor_bytes(uint32_t dtype, const uint64_t *dims, size_t rank, uint64_t *bytes);

/* A scalar counts as one row. */
static inline uint64_t tensor_rows(const uint64_t *dims, size_t rank) {
    return rank ? dims[0] : 1;
}
