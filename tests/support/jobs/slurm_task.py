"""slurm_task.py STORE GATE: writes a sample, takes a batch, waits for the file GATE, and reads on.

It prints a line of JSON before the wait, and one at its end.
"""

import json
import os
import sys
from pathlib import Path

from support import ids, wait_until, write_numbered

import latentd


def say(**report):
    os.write(1, f"{json.dumps(report)}\n".encode())


store, gate = sys.argv[1:]
rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
with latentd.connect(store=store) as cache:
    dataset = write_numbered(cache, f"task-{os.environ['SLURM_JOB_ID']}-{rank}", range(600))
    options = {"mesh": latentd.Mesh(data=(rank, size)), "framework": "numpy"}
    expected = ids(dataset.rows(10, **options))
    batches = iter(dataset.rows(10, **options))
    seen = ids([next(batches)])
    status = cache.status()
    say(
        daemon=status["pid"],
        threads=status["threads"],
        budget=status["memory"]["budget_bytes"],
        daemon_cpus=sorted(os.sched_getaffinity(status["pid"])),
        cpus=sorted(os.sched_getaffinity(0)),
    )
    wait_until(Path(gate).exists, 120, pause=0.1)
    assert seen + ids(batches) == expected
    say(daemon=cache.status()["pid"])
