/* Several snapshots as one: each one's samples in turn, with the fields that all have alike. */
#pragma once

#include "daemon/select/composite.h"

/* Takes over the parts, even on failure. An epoch has their shares `repeats` times. */
int mixture_acquire(struct part *parts, size_t count, uint32_t repeats, struct composite **out,
                    struct error *err);

/* The fields that some datasets lack, or have with another dtype, rank or encoding. */
const char *mixture_unshared(const struct composite *mixture);
