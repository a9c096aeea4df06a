/* Work that grows with the data, such as building a derived table. It holds no lock, so only those
 * who need the very same result wait for it. It goes on for as long as any of them is there, and
 * tells them how far it is. */
#pragma once

#include "proto/error.h"
#include "proto/hash.h"

#include <stdbool.h>
#include <stdint.h>

struct task_report {
    const char *what, *dataset; /* The dataset's name may be empty. */
    uint64_t done, total;       /* The total is 0 if it is not known. */
    uint64_t started_at;
    uint32_t uid; /* Who began it. */
    unsigned clients;
};

typedef void task_visitor(const struct task_report *report, void *context);

/* The client that a thread works for. */
struct requester {
    const _Atomic bool *gone;
    uint32_t uid;
    task_visitor *tell; /* If set, it is called on that thread now and then during a long wait. */
    void *context;
};

/* Until the next call, which may give NULL. A thread without a requester is never stopped. */
void task_work_for(const struct requester *requester);

/* Lives on the stack of the thread that does the work. */
struct task {
    const void *owner; /* This and the recipe say which result it makes. */
    struct hash recipe;
    const char *what;    /* A literal, such as "listing the samples". */
    const char *dataset; /* Or NULL. */

    struct task *next, *outer;
    const struct requester *requester;
    uint64_t started_at;
    _Atomic uint64_t done, total;
    _Atomic unsigned waiters;
};

/* Set the first four members. Waits until no other thread is making the same result, so look for
 * that result afterwards. Fails with CODE_INTERRUPTED, and then needs no end, if nobody wants it.
 */
int task_begin(struct task *task, struct error *err);
void task_end(struct task *task);

/* Says how far this thread's task is, if it has one. Fails with CODE_INTERRUPTED once nobody waits
 * for it. It is cheap enough to call for each sample. */
int task_advance(uint64_t done, uint64_t total, struct error *err);

/* Fails likewise once nobody waits for this thread's task, or else for its requester's reply. */
int task_check_wanted(struct error *err);

/* `visit` must not wait. */
void tasks_each(task_visitor *visit, void *context);
