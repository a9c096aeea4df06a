/* Interleaves a few lines of elements, in blocks of 16 bytes where it can. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define TRANSPOSE_LINES 8

/* Element x of line i goes to `out + places[x] + i * size`. */
struct transposition {
    const uint8_t *lines[TRANSPOSE_LINES];
    size_t count, columns;
    size_t size; /* Of an element: 1, 2, 4 or 8. */
    const uint32_t *places;
    uint8_t *out;
    size_t ahead; /* The bytes this far after each line will be wanted soon. */
};

void transpose(const struct transposition *job);
