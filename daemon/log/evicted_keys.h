/* The keys that a size limit has dropped, so that they are not written again. Integers are kept as
 * ranges, so a run that counts upwards takes one record however long it is. */
#pragma once

#include "daemon/dataset/dataset.h"

int evicted_keys_has(struct txn *txn, struct dataset *dataset, struct key key, bool *evicted,
                     struct error *err);
int evicted_keys_add(struct txn *txn, struct dataset *dataset, struct key key, struct error *err);
