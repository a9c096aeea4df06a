/* Shares out the keys that need writing, so that each is made once. A lease lasts while its writer
 * makes the sample; from the put to the flush, its key is pending instead. Leases live only
 * in memory: losing one can cost repeated work, but never a sample. */
#pragma once

#include "daemon/dataset/dataset.h"
#include "proto/wire.pb-c.h"

/* `held` is one writer's list, empty at first. Appends a Wire__Leased__State byte for each key that
 * it looks at, and gives the number of all writers' leases. */
int leases_renew(struct dataset *dataset, struct buffer *held, const Wire__Lease *request,
                 struct buffer *states, uint64_t *leases, struct error *err);
void leases_end(struct dataset *dataset, struct buffer *held);
