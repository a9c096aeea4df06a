/* Mock datasets. The index holds only the recipe. The first reader has a block of values made from
 * it, which is then its block source. */
#pragma once

#include "daemon/index/totals.h"
#include "daemon/snapshot/snapshot.h"
#include "proto/wire.pb-c.h"

struct mock {
    struct block_source blocks;
    ProtobufCBinaryData recipe; /* Borrowed. */
    Wire__Mock *message;
    struct schema *schema;
    uint64_t dims[MAX_MOCK_FIELDS * MAX_AXES];
    struct cycle cycles[MAX_MOCK_FIELDS];
    uint64_t sizes[MAX_MOCK_FIELDS], size; /* Of each field's values, and of the block. */
    struct table values;
};

/* Checks a packed Wire__Mock. Free `*out` even on failure. */
int mock_load(ProtobufCBinaryData recipe, struct mock **out, struct error *err);
void mock_free(struct mock *mock);

/* The digest is the recipe's hash. */
void mock_count(const struct mock *mock, struct totals *totals);
/* As samples_get(). */
int mock_find(struct dataset *dataset, struct key key, Record__Sample **record, struct error *err);

/* Makes a new snapshot of it uniform. */
int mock_describe(struct dataset *dataset, struct snapshot *snapshot, struct error *err);
