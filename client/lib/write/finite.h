#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* False if any of these elements is a NaN or an infinity. They need not be aligned. */
bool all_finite(uint32_t dtype, const uint8_t *bytes, size_t size);
