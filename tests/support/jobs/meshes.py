import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from job import attempt, epoch_of, write_results
from torch.distributed.device_mesh import init_device_mesh

import latentd

OPTIONS = {
    "global_batch_size": 132,
    "ignore": {"id": [3, 500]},
    "window": 10_000,
    "drop_last": False,
}


def on_mesh(names, **options):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    loader = dataset.rows(mesh=mesh, **OPTIONS, **options)
    whole = [
        {
            "ids": batch["id"].full_tensor()[: batch.global_valid].tolist(),
            "placements": [p.is_shard() for p in batch["x"].placements],
        }
        for batch in dataset.rows(mesh=mesh, dtensor=True, **OPTIONS, **options)
    ]
    return {"local": epoch_of(loader), "dtensor": whole}


def no_collectives(loader):
    """Rank 0 takes all its steps while the others wait, which any collective would block."""
    batches = epoch_of(loader) if rank == 0 else None
    dist.barrier()
    return batches or epoch_of(loader)


dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
cache = latentd.connect()
dataset = cache.dataset("numbers")
loader = dataset.rows(**OPTIONS)
results = {"steps": len(loader), "epochs": [no_collectives(loader), epoch_of(loader)]}

loader.seek(3)
dcp.save({"loader": loader}, checkpoint_id=sys.argv[1] + "/checkpoint")
results["state"] = loader.state_dict()

if size == 4:
    for names in [("dp", "tp"), ("tp", "dp"), ("dp_replicate", "dp_shard"), ("cp", "fsdp")]:
        results[" ".join(names)] = on_mesh(names)
    results["expert dp"] = on_mesh(("expert", "dp"), mesh_axes={"expert": "replica"})
    results["unknown"] = attempt(lambda: on_mesh(("expert", "dp")))
    results["unnamed"] = attempt(lambda: dataset.rows(8, mesh=init_device_mesh("cpu", (4,))))

    stages = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    results["stages"] = list(
        next(iter(dataset.rows(8, mesh=stages, fields=["x" if rank < 2 else "id"])))
    )
    if rank >= 2:
        results["submesh"] = epoch_of(dataset.rows(mesh=stages["dp"], **OPTIONS))
    if rank == 1:
        results["alone"] = len(dataset.rows(100, mesh=latentd.Mesh()))

    replicas = {
        "mesh": init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")),
        "replicas": "broadcast",
    }
    results["mixed"] = epoch_of(
        latentd.mix([(dataset, 1), (cache.dataset("other"), 2)]).rows(**OPTIONS)
    )
    results["followed"] = epoch_of(
        cache.dataset("other").rows(follow=True, cursor="job", **replicas, **OPTIONS)
    )

    results["refusals"] = {
        "weights": attempt(lambda: latentd.mix([(dataset, 1), (dataset, 1 + rank // 3)]).rows(8)),
        "follow": attempt(lambda: cache.dataset("other").rows(8, follow=rank == 1)),
        "seed": attempt(lambda: dataset.rows(8, seed=7 if rank == 2 else 0)),
        "size": attempt(lambda: dataset.rows(8 + (rank == 3))),
        "data": attempt(lambda: cache.dataset("other" if rank == 1 else "numbers").rows(8)),
        "ignore": attempt(lambda: dataset.rows(8, ignore={"id": [rank // 2]})),
        "dtype": attempt(lambda: dataset.rows(8, dtype=torch.float16 if rank == 0 else None)),
        "field": attempt(lambda: dataset.rows(8, fields=["y" if rank == 3 else "x"])),
        "argument": attempt(lambda: dataset.rows(-1 if rank == 0 else 8)),
        "divide": attempt(lambda: dataset.rows(global_batch_size=10)),
    }
    results["afterwards"] = len(dataset.rows(50))
    if rank in (0, 1, 3):
        results["absent"] = attempt(lambda: dataset.rows(8, timeout=1))
    dist.barrier()
    if rank == 2:
        results["absent"] = attempt(lambda: dataset.rows(8, timeout=1))
    if rank != 0:
        results["absent leader"] = attempt(lambda: dataset.rows(8, timeout=1))
    dist.barrier()

write_results(sys.argv[1], results)
dist.destroy_process_group()
