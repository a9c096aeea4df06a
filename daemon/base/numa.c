#include "daemon/base/numa.h"

#include <numa.h>
#include <numaif.h>
#include <pthread.h>
#include <sched.h>

static cpu_set_t cpus[MOST_NUMA_NODES];
static unsigned nodes[MOST_NUMA_NODES], node_count;

static void survey(void) {
    cpu_set_t allowed;
    if (numa_available() < 0 || sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        int node = CPU_ISSET(cpu, &allowed) ? numa_node_of_cpu(cpu) : -1;
        if (node < 0 || node >= MOST_NUMA_NODES)
            continue;
        if (CPU_COUNT(&cpus[node]) == 0)
            nodes[node_count++] = (unsigned)node;
        CPU_SET(cpu, &cpus[node]);
    }
}

static unsigned count_nodes(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, survey);
    return node_count;
}

unsigned nodes_deal(unsigned index) {
    return count_nodes() > 1 ? nodes[index % node_count] : 0;
}

void nodes_move_thread(unsigned node) {
    if (count_nodes() > 1)
        sched_setaffinity(0, sizeof cpus[node], &cpus[node]);
}

int nodes_find(int cpu) {
    for (unsigned i = 0; count_nodes() > 1 && cpu >= 0 && cpu < CPU_SETSIZE && i < node_count; i++)
        if (CPU_ISSET(cpu, &cpus[nodes[i]]))
            return (int)nodes[i];
    return -1;
}

void nodes_prefer(void *memory, size_t size, int node) {
    if (node >= 0)
        mbind(memory, size, MPOL_PREFERRED, &(unsigned long){1UL << node}, MOST_NUMA_NODES + 1, 0);
}
