/* A version's record, while samples are counted into it. */
#pragma once

#include "daemon/index/records.pb-c.h"
#include "daemon/index/schema.h"

/* It must not move: `version` points into it. */
struct totals {
    const struct schema *schema;
    Record__Version version;
    struct hash digest;
    uint64_t rows[MAX_FIELDS], bytes[MAX_FIELDS];
    double losses[2 * MAX_FIELDS];
};

void totals_init(struct totals *totals, const struct schema *schema, const Record__Version *from);
/* `times` is taken modulo 2^64, and for the digest and losses only its sign counts: UINT64_MAX
 * takes a sample out. */
void totals_count(struct totals *totals, const Record__Sample *record, uint64_t times);
