/* Interleaves a few lines of elements, in blocks of 16 bytes where it can. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Element x of line i goes to `out + places[x] + i * size`, where `size` is 1, 2, 4 or 8. The bytes
 * that lie `ahead` of each line are prefetched. */
void transpose(const uint8_t *const *lines, size_t count, size_t columns, size_t size,
               const uint32_t *places, uint8_t *out, size_t ahead);

#ifdef __x86_64__
/* The same for as many of the first lines as suit it and the processor. Gives their number. */
size_t transpose_avx512(const uint8_t *const *lines, size_t count, size_t columns, size_t size,
                        const uint32_t *places, uint8_t *out, size_t ahead);
#endif
