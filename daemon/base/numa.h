/* The machine's NUMA nodes. With only one, or where the kernel will not say, all is on node 0 and
 * nothing is bound. */
#pragma once

#include <stddef.h>

#define MOST_NUMA_NODES 64

/* The node of the `index`-th thread. Threads are dealt to the nodes that this process may run on,
 * in turn. */
unsigned nodes_deal(unsigned index);
/* Keeps the calling thread to those of the process's CPUs that are on the node. */
void nodes_move_thread(unsigned node);

/* -1 if it is unknown, or there is only one. */
int nodes_find(int cpu);
/* The pages come from that node while it has room, and then from others. */
void nodes_prefer(void *memory, size_t size, int node);
