/* The real server on a thread of this process, with a scratch store. So coverage, sanitizers and
 * injected faults see both sides. The client is the shared library. */
#pragma once

#include "latentd.h"

#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition)                                                            \
    do {                                                                            \
        if (!(condition)) {                                                         \
            fprintf(stderr, "%s:%d: not so: %s\n", __FILE__, __LINE__, #condition); \
            abort();                                                                \
        }                                                                           \
    } while (0)

/* For calls that fill a variable named `err`. */
#define MUST(call)                                                                      \
    do {                                                                                \
        if ((call) != 0) {                                                              \
            fprintf(stderr, "%s:%d: %s: %s\n", __FILE__, __LINE__, #call, err.message); \
            abort();                                                                    \
        }                                                                               \
    } while (0)

extern char stage_socket[4200];

void stage_start(uint64_t page_cache);
void stage_stop(void);
latentd_status stage_connect(latentd_client **client, latentd_error *err);

/* Keeps a copy of a dataset's files, and puts it back for the daemon to open afresh. */
void stage_save(const char *name);
void stage_restore(const char *name);
/* Has the daemon forget all that it holds of a dataset, whose files stay as they are. */
void stage_reopen(const char *name);
/* Removes every dataset. */
void stage_clear(void);
/* A descriptor of a dataset's folder, to close. */
int stage_folder(const char *name);

/* Waits until the daemon has no other client, and checks that its whole budget is free. */
void stage_check_idle(void);
