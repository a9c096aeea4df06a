/* The unit of the depot: one field of a block of rows or small samples, or one stored piece of a
 * large sample. */
#pragma once

#include "proto/error.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define SUPPLY_MAX_PARTS 64

struct supply;

struct crate {
    const uint8_t *bytes; /* Once it is ready. */
    _Atomic enum { CRATE_WANTED, CRATE_LOADING, CRATE_READY, CRATE_FAILED } state;
    uint32_t piece;
    uint64_t number;

    /* The rest is the depot's. */
    struct stock *stock;
    uint8_t *frame;
    uint64_t room;
    struct error *failure;
    struct crate *chain, *older, *newer;
    const struct supply *queued_by, *hurried_by;
    uint32_t holds, entries; /* By streams; and in queues or being read. */
    bool listed, awaited;
};

struct wish {
    uint32_t index; /* Of the field, among the terms'. */
    uint32_t piece;
    uint64_t number;
    uint64_t room; /* From loading_room(); or 0 to take only a crate that is there. */
};

/* What a crate of this room takes from the budget. */
uint64_t crate_cost(uint64_t room);
