/* The limits that daemon and client both enforce. docs/reference.md lists them for users. */
#pragma once

#include <assert.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define HUGE_PAGE (2 * MIB)
#define GIB ((uint64_t)1 << 30)

#define MAX_FRAME_BYTES (64 * MIB)
#define MAX_DATASET_NAME 200
#define MAX_FIELD_NAME 255
#define MAX_KEY_BYTES 4096
#define MAX_FIELDS 1024
#define MAX_AXES 16
#define MAX_META_BYTES MIB
#define MAX_SAMPLE_BYTES (1024 * GIB)
#define MAX_SAMPLES_PER_PUT 262144
#define MAX_BATCH_ROWS ((uint64_t)1 << 31)
#define MAX_IGNORED_VALUES ((size_t)1 << 20)
#define MAX_PATCH 256
#define MAX_KEYS_PER_LEASE 4096
#define MAX_GRANTS 256
#define MAX_MIXED 256
#define MAX_JOIN_DEPTH 128
#define MAX_PAIRS 5000000
#define MAX_SIZED_BUCKETS 4096
#define MAX_OMISSION_MESSAGE 1024
#define MAX_OMISSIONS_AT_ONCE 4096
#define MAX_ENCODED_WIDTH ((uint64_t)1 << 19)
#define MAX_ALL_ENCODED_WIDTHS ((uint64_t)1 << 21)
#define MAX_MOCK_FIELDS 8
#define MAX_MOCK_FIELD_BYTES GIB
#define MAX_MOCK_SAMPLES ((uint64_t)1 << 32)

#define DATASET_ID_BYTES 16
#define WRITER_ID_BYTES 16

#define UNUSED __attribute__((unused))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

static inline uint64_t min_u64(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static inline uint64_t divide_up(uint64_t value, uint64_t unit) {
    assert(unit > 0);
    return (value + unit - 1) / unit;
}

static inline uint64_t round_up(uint64_t value, uint64_t unit) {
    return divide_up(value, unit) * unit;
}

static inline uint64_t gcd_u64(uint64_t a, uint64_t b) {
    for (uint64_t rest; b; a = b, b = rest)
        rest = a % b;
    return a;
}

static inline bool span_fits(uint64_t offset, uint64_t length, uint64_t size) {
    return offset <= size && length <= size - offset;
}
