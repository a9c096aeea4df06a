"""A double of libnuma makes each CPU a node. That shows the calls, and nothing of their speed."""

import os
from pathlib import Path

import pytest
from support import ids, preloading, write_numbered

NODES = """
#include <stdio.h>
int numa_available(void) { return 0; }
int numa_node_of_cpu(int cpu) { return cpu % 2; }
long mbind(void *memory, unsigned long size, int mode, const unsigned long *nodes) {
    return fprintf(stderr, "mbind mode %d nodes %lu\\n", mode, *nodes) < 0;
}
"""


def test_rings_and_fill_threads_go_to_the_trainers_node(start_daemon, tmp_path, numbers):
    allowed = os.sched_getaffinity(0)
    by_node = [{cpu for cpu in allowed if cpu % 2 == node} for node in (0, 1)]
    if not all(by_node):
        pytest.skip("it takes two CPUs to act as two NUMA nodes")
    daemon = start_daemon("--threads=4", name="numa", prefix=preloading(tmp_path, NODES))
    with daemon.connect() as cache:
        dataset = write_numbered(cache)
        for node, cpus in enumerate(by_node):
            os.sched_setaffinity(0, cpus)
            try:
                loader = dataset.rows(10)
            finally:
                os.sched_setaffinity(0, allowed)
            assert ids(loader) == ids(numbers.rows(10))
            assert daemon.log.read_text().count(f"mbind mode 1 nodes {1 << node}\n") == 1
    threads = Path(f"/proc/{daemon.process.pid}/task").iterdir()
    fills = [int(each.name) for each in threads if (each / "comm").read_text() == "latentd-fill\n"]
    placed = [os.sched_getaffinity(thread) for thread in fills]
    assert [placed.count(cpus) for cpus in by_node] == [2, 2]
