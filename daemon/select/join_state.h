/* A join in memory, which the files that make and read one share. */
#pragma once

#include "daemon/select/composite.h"
#include "daemon/select/pairing.h"

/* Where one of a join's fields is from. */
struct joined_field {
    size_t side, field;
    char name[MAX_FIELD_NAME + 1];
    uint64_t empty_dims[MAX_AXES];
};

struct join {
    struct composite composite;
    struct part parts[2];
    const Record__Join *record; /* Only while it is being made. */
    struct hash lineage[3];     /* As in Wire__Dataset, like the next two. */
    struct hash sides_id;
    bool is_scattered;
    unsigned depth;
    struct phrase name;
    struct schema *schema;
    struct joined_field *fields;
    const uint32_t *sides[2]; /* As in pairing_arrays, and NULL where a sample is its own. */
};

static inline const struct join *join_of(const struct composite *composite) {
    return (const struct join *)composite;
}

static inline uint64_t join_side_sample(const struct join *join, size_t side, uint64_t sample) {
    return join->sides[side] ? join->sides[side][sample] : sample;
}
