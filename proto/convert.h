/* Portable conversion between floating-point dtypes, rounding to nearest even as PyTorch does. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Equal dtypes, of any kind, copy. */
struct cast {
    uint32_t from, to;
};

/* Any floating-point dtype converts to these: all but the 8-bit ones. */
bool convert_can_make(uint32_t dtype);
void convert(struct cast cast, void *out, const void *in, size_t count);
/* True if a finite value has become an infinity on this thread since the last call. */
bool convert_take_overflow(void);
