"""jax_processes.py OUTPUT PORT LOCATION, as one of two processes that have two CPU devices each."""

import os
import sys
import warnings

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from job import attempt, write_results

import latentd

folder, port, location = sys.argv[1:]
rank, address = int(os.environ["RANK"]), f"127.0.0.1:{port}"
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
grid = np.array(jax.devices()).reshape(2, 2)
cache = latentd.connect()
numbers = cache.dataset("numbers")


def named(devices, axes, *spec):
    return NamedSharding(Mesh(devices, axes), PartitionSpec(*spec))


def identity(array):
    return array


def whole(array):
    everywhere = NamedSharding(array.sharding.mesh, PartitionSpec())
    gathered = jax.jit(identity, out_shardings=everywhere)(array).block_until_ready()
    return gathered.addressable_data(0).tolist()


def epoch(loader):
    batches = [{name: whole(array) for name, array in batch.items()} for batch in loader]
    return {"data": loader.mesh.data, "batches": batches}


def rows(dataset=numbers, **options):
    return dataset.rows(**{"global_batch_size": 200, "seed": 3, "framework": "jax"} | options)


flat = named(grid.flatten(), "data", "data")
shardings = {
    "data": flat,
    "data, model": named(grid, ("data", "model"), "data", "model"),
    "model, data": named(grid, ("model", "data"), "data"),
    "two axes": named(grid, ("a", "b"), ("a", "b")),
    "interleaved": named(grid.T.flatten(), "data", "data"),
    "replicated": named(grid, ("a", "b")),
}
results = {}
for name, sharding in shardings.items():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = rows(sharding=sharding)
    warned = any("interleaved" in str(each.message) for each in caught)
    results[name] = epoch(loader) | {"warned": warned}

results["local"] = [batch["id"].tolist() for batch in rows()]
results["location"] = epoch(rows(cache.dataset(location), sharding=flat))
results["seeds differ"] = attempt(lambda: rows(sharding=flat, seed=rank))
results["one fails"] = attempt(lambda: rows(sharding=flat, fields=["id", "lacking"][: rank + 1]))

loader = rows(sharding=flat)
results["sum"] = int(
    jax.jit(lambda batch: batch["id"].sum())(next(iter(loader))).block_until_ready()
)
results["state"] = loader.state_dict()

options = {"pad": ["tokens"], "drop_last": False, "framework": "jax", "sharding": flat}
results["samples"] = [
    [whole(batch["tokens"]), whole(batch.lengths["tokens"]), whole(batch.loss_mask["tokens"])]
    for batch in cache.dataset("texts").samples(global_batch_size=4, **options)
]
if hasattr(jax, "set_mesh"):
    jax.set_mesh(jax.make_mesh((4,), ("data",)))
explicit = NamedSharding(jax.make_mesh((4,), ("data",)), PartitionSpec("data"))
results["within a mesh"] = epoch(rows(sharding=explicit))
results["imports torch"] = "torch" in sys.modules
write_results(folder, results)
