/* Stands in for the calls that can run out or fail: allocations, mappings, threads, syncs and LMDB
 * commits. The stand-ins are found first by all code in the process, libraries included. */
#pragma once

#include <stdint.h>

/* Has one call fail: the `nth` from now, on whichever thread. */
void faults_arm(uint64_t nth);
/* Or the next from a place in the code where none has failed yet. */
void faults_arm_new_place(void);
/* Gives the name of the call that failed, or NULL. */
const char *faults_disarm(void);
