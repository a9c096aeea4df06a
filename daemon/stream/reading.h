/* One field of one sample, counted in elements. Make these calls under guard_run(). */
#pragma once

#include "daemon/store/manifest.h"
#include "proto/convert.h"

struct reading {
    struct dataset *dataset;
    const struct manifest *manifest;
    size_t field;
    uint64_t sample;
};

/* As many of the bytes from `offset` on as lie together. They must have been admitted. */
static inline struct key reading_bytes(const struct reading *reading, uint64_t offset,
                                       uint64_t size) {
    struct extent extent =
        column_extent(&reading->manifest->columns[reading->field], reading->sample, offset, size);
    return (struct key){segments_bytes(&reading->dataset->segments, &extent), extent.length};
}

/* Brings elements into memory and verifies them, then casts them to `out` unless that is NULL. */
int reading_copy(const struct reading *reading, struct cast cast, uint64_t first, uint64_t count,
                 uint8_t *out, struct error *err);
