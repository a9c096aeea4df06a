#pragma once

#include "proto/bounds.h"
#include "proto/wire.pb-c.h"

/* A few bytes can describe a valid mock of terabytes. Reading that is slow by right, so the targets
 * leave out those between small and refused. */
static inline bool mock_is_heavy(const Wire__Mock *mock) {
    if (!mock || mock->samples > MAX_MOCK_SAMPLES)
        return false;
    bool heavy = mock->samples > 256;
    for (size_t i = 0; i < mock->n_parts; i++) {
        double values = 1;
        for (size_t axis = 0; axis < mock->parts[i]->n_dims; axis++)
            values *= (double)mock->parts[i]->dims[axis];
        heavy |= values > 4096 && values <= (double)MAX_MOCK_FIELD_BYTES;
    }
    return heavy;
}
