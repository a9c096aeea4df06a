"""fill_location.py OUTPUT SOCKET... fills locations in OUTPUT, on a rank for each socket."""

import os
import sys
import time

import numpy as np
import torch.distributed as dist
from job import attempt, write_results

import latentd

dist.init_process_group("gloo")
rank = dist.get_rank()
cache = latentd.connect(sys.argv[2 + rank])


def fill(name, count, fail=None, dies=None, **options):
    encoded = []

    def encode(keys):
        time.sleep(0.02)
        if rank == dies and encoded:
            os._exit(0)  # With any other code, torchrun would end the other ranks too.
        if fail in keys:
            raise OSError("unreadable")
        encoded.extend(keys)
        return [{"x": np.full((1 + key % 4, 300), key)} for key in keys]

    def run():
        keys = range(count)[:: -1 if rank else 1]
        place = f"{sys.argv[1]}/{name}"
        return cache.fill(place, keys, encode, batch_size=2, progress=False, **options).digest

    return {"result": attempt(run), "encoded": encoded}


results = {"failed": fill("all", 60, fail=31), "rerun": fill("all", 60)}
results["pruned"] = fill("all", 50, prune=True)
write_results(sys.argv[1], results)
write_results(sys.argv[1], results | {"lost": fill("lost", 60, dies=2, timeout=3)})
os._exit(0)
