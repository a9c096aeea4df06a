"""replicas.py OUTPUT SOCKET... broadcasts on four ranks, each with its socket."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from job import attempt, write_results
from torch.distributed.device_mesh import init_device_mesh

import latentd

sys.path.append(str(Path(__file__).parents[1]))
import gpu_double

dist.init_process_group("gloo")
rank = dist.get_rank()
cache = latentd.connect(sys.argv[2 + rank])
intact = latentd.connect(sys.argv[2])
DEVICES = [None] + ["cuda"] * bool(
    gpu_double.VARIABLE in os.environ and (double := gpu_double.install())
)


def mesh_of(*names):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def plain(loader):
    def local(tensor):
        return tensor.to_local() if hasattr(tensor, "to_local") else tensor

    return [
        [
            {name: [str(value.dtype), local(value).tolist()] for name, value in batch.items()},
            batch.sample_ids.tolist(),
        ]
        for batch in loader
    ]


def both_ways(name, kind, mesh, **options):
    """What this rank receives, and what it would have read."""
    loader = getattr(cache.dataset(name), kind)(mesh=mesh, replicas="broadcast", **options)
    expected = getattr(intact.dataset(name), kind)(mesh=mesh, **options)
    (status,) = [
        s
        for s in cache.status()["streams"]
        if s["pid"] == os.getpid() and s["replica_role"] != "reads"
    ]
    with loader, expected:
        same = [plain(loader), plain(loader)] == [plain(expected), plain(expected)]
        return [
            same and len(loader) > 1,
            loader.stats()["replica_role"],
            status["replica_role"],
            status["path"],
        ]


results, mesh, chain = {}, mesh_of("dp", "tp"), mesh_of("sweep", "tp")
for device in DEVICES:
    results[f"{device}"] = [
        both_ways(
            "numbers", "rows", mesh, batch_size=33, drop_last=False, dtensor=True, device=device
        ),
        both_ways(
            "clips", "samples", mesh, batch_size=2, pad=["text"], dtype=torch.float32, device=device
        ),
        both_ways("clips", "packs", mesh, max_tokens=40, patch=(1, 2, 2), device=device),
        both_ways(
            "clips", "packs", mesh_of("cp", "tp"), max_tokens=40, patch=(1, 2, 2), device=device
        ),
        both_ways("numbers", "rows", chain, batch_size=50, device=device),
    ]
    with cache.dataset("numbers").rows(
        50, mesh=mesh, replicas="broadcast", device=device
    ) as loader:
        loader.set_epoch(int(rank == 3))
        results[f"{device} astray"] = attempt(lambda loader=loader: len(list(loader)))

numbers = cache.dataset("numbers")
results["stages"] = (
    intact.dataset("numbers")
    .rows(5, mesh=mesh_of("pp", "tp"), replicas="broadcast")
    .stats()["replica_role"]
)
results["fields"] = attempt(
    lambda: numbers.rows(
        5, mesh=mesh, replicas="broadcast", fields=["x", "id"][:: 1 - 2 * (rank % 2)]
    )
)
results["followers"] = attempt(lambda: numbers.rows(5, follow=True))
damaged = numbers.rows(5, mesh=mesh_of("tp", "dp"), replicas="broadcast")
results["damaged"] = [attempt(lambda: next(iter(damaged)).step), damaged.step]

# Rank 1 stalls, and rank 2 dies. With any code but 0, torchrun would end the others too.
batches = iter(numbers.rows(5, mesh=mesh, replicas="broadcast", timeout=3))
next(batches)
write_results(sys.argv[1], results)
if rank in (0, 3):
    results["lost"] = [attempt(lambda: next(batches)), attempt(lambda: next(batches))]
    write_results(sys.argv[1], results)
    (Path(sys.argv[1]) / f"ended{rank}").touch()
while rank == 1 and not (Path(sys.argv[1]) / "ended0").exists():
    time.sleep(0.05)
os._exit(0)
