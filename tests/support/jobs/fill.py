"""fill.py OUTPUT SOCKET... runs fills on a rank for each socket, some of which are the same."""

import os
import sys
import time

import numpy as np
import torch.distributed as dist
from job import attempt, write_results
from torch.distributed.device_mesh import init_device_mesh

import latentd
from latentd._fill import _exchange

dist.init_process_group("gloo")
rank = dist.get_rank()
cache = latentd.connect(sys.argv[2 + rank])
_exchange.CHUNK_BYTES = 2000
node_mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("node", "dp"))["dp"]


def sample(key):
    """Shapes differ, and some fields are empty."""
    fields = {
        "tokens": np.full(1 + key % 9, key),
        "x": np.full((key % 4, 50), key, np.float16),
        "key": key,
    }
    return fields, {"é": key} if key % 2 else None


def fill(name, keys, fail=None, dies=None, unwanted=None, **options):
    encoded = []

    def encode(keys):
        time.sleep(0.01)
        if rank == dies and encoded:
            os._exit(0)  # With any other code, torchrun would end the other ranks too.
        if fail in keys:
            raise OSError("unreadable")
        encoded.extend(keys)
        return [None if key == unwanted else sample(key) for key in keys]

    def run():
        dataset = cache.fill(name, keys, encode, batch_size=2, progress=False, **options)
        return {"digest": dataset.digest, "keys": dataset.keys(), "failed": list(dataset.failed)}

    return {"result": attempt(run), "encoded": encoded}


def fill_encoded(name, keys, **options):
    encoded = []

    def encode(keys):
        encoded.extend(keys)
        return [
            {"x": np.random.default_rng(key).normal(key, 1, (40, 33)).astype("f2")} for key in keys
        ]

    digest = cache.fill(name, keys, encode, progress=False, **options).digest
    return {"digest": digest, "encoded": encoded, "field": cache.show(name)["fields"][0]}


def epoch(loader):
    return [[batch.sample_keys, getattr(batch, "global_valid", None)] for batch in loader]


keys, skipping = list(range(60)), {"fail": 31, "unwanted": 8, "on_error": "skip"}
results = {
    "alone": fill(f"alone-{rank}", keys, mesh=latentd.Mesh()),
    "node failed": fill(f"node-{rank // 2}", keys, fail=31, mesh=node_mesh) if rank < 2 else None,
    "node": fill("node-0", keys, mesh=node_mesh) if rank < 2 else None,
    "failed": fill("all", keys, fail=31),
    "all": fill("all", keys[::-1] if rank % 2 else keys),
    "stamped": fill("all", keys, stamps=[key == 7 or None for key in keys], prune=True),
    "joined": fill("node-0", keys[10:]),
    "split": fill("node-0", keys, partitioned=True),
    "parts": fill("parts", keys, partitioned=True),
    "int6 alone": fill_encoded(f"int6-{rank}", keys, encoding="int6", mesh=latentd.Mesh()),
    "int6": fill_encoded("int6", keys[:: 1 - rank % 2 * 2], encoding="int6", batch_size=3),
    "int6 spreads": fill_encoded("int6-3", [*keys, *range(60, 70)]),
    "skips": fill("skips", keys, **skipping),
    "skips again": fill("skips", keys, **skipping | {"fail": None, "unwanted": None}),
    "skips in parts": fill("skips in parts", keys, partitioned=True, prune=True, **skipping),
    "skips at a location": fill(f"{sys.argv[1]}/location", keys, **skipping),
    "retries": fill("skips", keys, on_error="skip", retry_failed=True),
    "other fingerprint": fill("vae", keys, fingerprint={"vae": rank // 3}),
    "other keys": fill("all", keys[: 59 + (rank != 3)]),
}
with cache.writer("clash") as writer:
    writer.add({"x": sys.argv[2:].index(sys.argv[2 + rank])}, 0)
results["clash"] = fill("clash", [0])

whole = cache.dataset("all")
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
results["context"] = [
    [pack.sample_keys, pack.position_ids["tokens"].tolist()]
    for pack in whole.packs(30, by="tokens", mesh=mesh)
]
results["budgets"] = attempt(lambda: whole.packs(30 + (rank == 2), by="tokens"))
results["sizes"] = attempt(lambda: whole.samples(lambda _: 1 + (rank == 2), fields=["key"]))
results["kinds"] = attempt(
    lambda: whole.samples(1, fields=["key"]) if rank else whole.packs(30, by="tokens")
)
results["dtensor"] = attempt(lambda: whole.packs(30, by="tokens", mesh=mesh, dtensor=True))
flat_mesh = init_device_mesh("cpu", (4,), mesh_dim_names=("dp",))
stacked = next(iter(whole.samples(2, pad=["tokens", "x"], mesh=flat_mesh, dtensor=True)))
results["stacked"] = [stacked.sample_keys, stacked["key"].full_tensor().tolist()]

part = cache.dataset("node-0").select(results["split"]["result"]["keys"][: 20 - 2 * (rank > 1)])
for kind, make in {
    "samples": lambda: part.samples(2, pad=["tokens", "x"], partitioned=True),
    "packs": lambda: part.packs(12, by="tokens", partitioned=True),
}.items():
    loader, resumed = make(), make()
    resumed.load_state_dict(loader.state_dict(step=1))
    results[kind] = {
        "size": len(part),
        "dropped": loader.dropped,
        "epochs": [epoch(loader), epoch(loader)],
        "resumed": epoch(resumed),
    }
write_results(sys.argv[1], results)

dist.barrier()
results["node lost"] = fill("node lost", keys, dies=3, timeout=4)
write_results(sys.argv[1], results)
if rank < 2:
    results["rank lost"] = fill("rank lost", keys, dies=1, mesh=node_mesh)
    results["absent"] = fill("all", keys, timeout=0.5, mesh=node_mesh)
    write_results(sys.argv[1], results)
os._exit(0)
