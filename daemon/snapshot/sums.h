/* A derived table with the sum of a field's values in each sample, as doubles. */
#pragma once

#include "daemon/snapshot/snapshot.h"
#include "proto/wire.pb-c.h"

/* The first use reads that field once. Close the table even on failure. */
int sums_open(struct table *table, const struct snapshot *snapshot, ProtobufCBinaryData name,
              struct error *err);
