/* How far a long job is, for another thread to watch and to stop. */
#pragma once

#include "proto/error.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

struct progress {
    _Atomic uint64_t done, total; /* In bytes. */
    _Atomic bool cancelled;
};

static inline int progress_add(struct progress *progress, uint64_t bytes, struct error *err) {
    progress->done += bytes;
    return progress->cancelled ? FAIL(err, CODE_INTERRUPTED, "it was stopped") : CODE_OK;
}
