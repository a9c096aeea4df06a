#include "proto/dtype.h"

#include "proto/bounds.h"

static const struct {
    const char *name;
    size_t size;
} dtypes[DTYPE_COUNT] = {
    [DTYPE_NONE] = {"unknown", 0},
    [DTYPE_BOOL] = {"bool", 1},
    [DTYPE_U8] = {"uint8", 1},
    [DTYPE_I8] = {"int8", 1},
    [DTYPE_U16] = {"uint16", 2},
    [DTYPE_I16] = {"int16", 2},
    [DTYPE_U32] = {"uint32", 4},
    [DTYPE_I32] = {"int32", 4},
    [DTYPE_U64] = {"uint64", 8},
    [DTYPE_I64] = {"int64", 8},
    [DTYPE_F16] = {"float16", 2},
    [DTYPE_BF16] = {"bfloat16", 2},
    [DTYPE_F32] = {"float32", 4},
    [DTYPE_F64] = {"float64", 8},
    [DTYPE_F8_E4M3] = {"float8_e4m3fn", 1},
    [DTYPE_F8_E5M2] = {"float8_e5m2", 1},
};

size_t dtype_size(uint32_t dtype) {
    return dtypes[dtype < DTYPE_COUNT ? dtype : DTYPE_NONE].size;
}

const char *dtype_name(uint32_t dtype) {
    return dtypes[dtype < DTYPE_COUNT ? dtype : DTYPE_NONE].name;
}

bool tensor_bytes(uint32_t dtype, const uint64_t *dims, size_t rank, uint64_t *bytes) {
    uint64_t total = dtype_size(dtype);
    bool empty = false;
    for (size_t i = 0; i < rank; i++) {
        empty |= dims[i] == 0;
        if (__builtin_mul_overflow(total, max_u64(dims[i], 1), &total) || total > MAX_SAMPLE_BYTES)
            return false;
    }
    *bytes = empty ? 0 : total;
    return true;
}
