import sys

import torch.distributed as dist
from job import attempt, epoch_of, write_results
from torch.distributed.device_mesh import init_device_mesh

import latentd

dist.init_process_group("gloo")
rank = dist.get_rank()
cache = latentd.connect()
part = cache.dataset("part")
loader = part.rows(global_batch_size=40, partitioned=True)
results = {
    "daemon": cache.status()["pid"],
    "same": epoch_of(cache.dataset("numbers").rows(global_batch_size=132)),
    "different": attempt(lambda: part.rows(10)),
    "epochs": [epoch_of(loader), epoch_of(loader)],
    "stats": loader.stats(),
    "tail": attempt(lambda: part.rows(10, partitioned=True, drop_last=False)),
    "divide": attempt(lambda: part.rows(global_batch_size=10, partitioned=True)),
    "too big": attempt(lambda: part.rows(200, partitioned=True)),
}
for names in [("dp", "tp"), ("tp", "dp")]:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    results[" ".join(names)] = attempt(
        lambda mesh=mesh: epoch_of(part.rows(10, mesh=mesh, partitioned=True))
    )

loader.set_epoch(1)
state = results["state"] = loader.state_dict(step=6)
if rank % 2 == 0:
    with cache.writer("part") as writer:
        writer.add_batch(
            {name: value.expand(20, *value.shape) for name, value in part[part.keys()[0]].items()},
            range(1000, 1020),
        )
dist.barrier()
resumed = cache.dataset("part").rows(10, partitioned=True)
results["grown steps"] = len(resumed)
resumed.load_state_dict(state)
results["state again"] = resumed.state_dict()
results["resumed"] = epoch_of(resumed)
results["wrong placement"] = attempt(
    lambda: cache.dataset("numbers").rows(10).load_state_dict(state)
)
write_results(sys.argv[1], results)
dist.destroy_process_group()
