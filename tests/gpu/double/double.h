/* A test double of the CUDA driver and of NCCL. It shows that calls come in a safe order, and says
 * nothing of a real GPU's behaviour or speed.
 *
 * It has two devices, each with a context and a default stream. Their memory is host memory. Each
 * stream is a queue whose work runs as late as it may: when a wait needs it, or when a query finds
 * that a copy's delay has passed. A misuse prints "double:
 * ..." and ends the process. */
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stddef.h>

struct double_controls {
    bool refuses_to_pin;
    bool loses_peer; /* NCCL reports an error. */
    /* Stands for a long kernel: its work does not run, and the host may not wait for it. */
    CUstream held;
    unsigned copy_delay_ms;

    size_t pinned_copies, pageable_copies, registrations, allocations;
};

extern struct double_controls double_controls;

/* Ends the process unless all has been freed. It also runs at exit. */
void double_require_no_leaks(void);

/* For NCCL. `run` returns false while it cannot go on, and frees `context` once it has. */
void double_enqueue(CUstream stream, bool (*run)(void *context), void *context);
__attribute__((noreturn)) void double_fail(const char *message);
