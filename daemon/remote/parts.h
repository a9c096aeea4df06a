/* Enters a location's parts into the index of the dataset that is attached to it. */
#pragma once

#include "daemon/dataset/dataset.h"
#include "proto/wire.pb-c.h"

/* All or none, passing over those that it has. Gives the number that it has then. */
int parts_add(struct dataset *dataset, Wire__Part *const *parts, size_t count, uint64_t *known,
              struct error *err);
