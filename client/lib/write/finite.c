/* An element is not finite if all of some bits are set. Adding the lowest of those bits then
 * carries into its sign, so whole words of any floating-point dtype are tested alike. */
#include "client/lib/write/finite.h"

#include "proto/dtype.h"

#include <string.h>

bool all_finite(uint32_t dtype, const uint8_t *bytes, size_t size) {
    static const uint64_t patterns[DTYPE_COUNT] = {
        [DTYPE_F16] = 0x7c007c007c007c00,     [DTYPE_BF16] = 0x7f807f807f807f80,
        [DTYPE_F32] = 0x7f8000007f800000,     [DTYPE_F64] = 0x7ff0000000000000,
        [DTYPE_F8_E4M3] = 0x7f7f7f7f7f7f7f7f, [DTYPE_F8_E5M2] = 0x7c7c7c7c7c7c7c7c,
    };
    if (!dtype_is_float(dtype))
        return true;
    const uint64_t bits = patterns[dtype], lowest = bits & ~(bits << 1);
    uint64_t sums = 0, word;
    size_t at = 0;
    for (; at + sizeof word <= size; at += sizeof word) {
        memcpy(&word, bytes + at, sizeof word);
        sums |= (word & bits) + lowest;
    }
    word = 0;
    memcpy(&word, bytes + at, size - at);
    return ((sums | ((word & bits) + lowest)) & ~bits) == 0;
}
