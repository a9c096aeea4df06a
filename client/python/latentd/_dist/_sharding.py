"""JAX's processes: which slice of a batch each needs, global arrays, and comparing notes."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from latentd._dist import _rendezvous
from latentd._errors import InvalidError, warn
from latentd._mesh import Mesh
from latentd._tensors import _jax

_set_mesh = getattr(jax, "set_mesh", None) or vars(jax.sharding)["use_mesh"]


def _cut(sharding: NamedSharding, axes: int) -> NamedSharding:
    """For only the first axes of an array."""
    spec = PartitionSpec(*tuple(sharding.spec)[:axes])
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def count_shards(sharding: NamedSharding) -> int:
    """Along a batch's first axis."""
    axes = next(iter(sharding.spec), None) or ()
    names = axes if isinstance(axes, tuple) else (axes,)
    return int(math.prod(sharding.mesh.shape[name] for name in names))


def count_ranks(shards: int, needs: list[set[int]]) -> int:
    """The most equal slices of the shards, such that each process needs those of only one."""
    return max(
        ranks
        for ranks in range(1, shards + 1)
        if shards % ranks == 0
        and all(min(own) * ranks // shards == max(own) * ranks // shards for own in needs)
    )


def _is_usable(sharding: Any) -> bool:
    return isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh)


def _mesh_of(sharding: Any) -> Mesh:
    if not _is_usable(sharding):
        raise InvalidError(
            "`sharding` must be a jax.sharding.NamedSharding over devices, such as "
            f'NamedSharding(mesh, PartitionSpec("data")), not a {type(sharding).__name__}'
        )
    shards, needs = count_shards(sharding), defaultdict(set)
    indices: Mapping[Any, Any] = _cut(sharding, 1).devices_indices_map((shards,))
    for device, (rows,) in indices.items():
        needs[device.process_index].add(rows.start or 0)
    if not (own := needs.get(jax.process_index())):
        raise InvalidError(f"process {jax.process_index()} has no device in the mesh of `sharding`")
    ranks = count_ranks(shards, list(needs.values()))
    if len(own) < shards // ranks:
        warn(
            f"this process has {len(own)} of the {shards} shards of a batch, but must read "
            f"{shards // ranks}, because the processes' shards are interleaved or unequal; order "
            "the mesh's devices by process to read less",
            RuntimeWarning,
        )
    return Mesh(data=(min(own) * ranks // shards, ranks))


def choose_mesh(mesh: Any, sharding: Any, device: Any) -> Any:
    """What stands for a loader's `mesh`. By default, each process is a data rank."""
    if sharding is not None:
        if mesh is not None or device is not None:
            raise InvalidError("`sharding` says where batches go, so leave out `mesh` and `device`")
        return _mesh_of(sharding)
    if mesh is None and jax.process_count() > 1:
        return Mesh(data=(jax.process_index(), jax.process_count()))
    return mesh


@dataclass(frozen=True)
class Sharder:
    """Makes a global array of each data rank's slice, with no traffic between the processes."""

    sharding: NamedSharding
    mesh: Mesh

    def require_even(self, global_batch_size: int) -> None:
        if global_batch_size % (shards := count_shards(self.sharding)):
            raise InvalidError(
                f"`sharding` cuts a batch into {shards} shards, so the global batch size must be a "
                f"multiple of {shards}, not {global_batch_size}"
            )

    def for_layouts(self) -> "Sharder":
        return Sharder(_cut(self.sharding, 1), self.mesh)

    def __call__(self, label: str, array: Any) -> Any:
        rank, ranks = self.mesh.data
        local = _jax.narrowed(array, label)
        # Only a lone data rank's last batch can be short.
        if lacking := -len(local) % (count_shards(self.sharding) // ranks):
            local = np.concatenate([local, np.zeros((lacking, *local.shape[1:]), local.dtype)])
        shape, first = (len(local) * ranks, *local.shape[1:]), len(local) * rank
        sharding = _cut(self.sharding, local.ndim)
        try:
            sharding.shard_shape(shape)
        except ValueError:
            raise InvalidError(
                f"{label} is {list(shape)}, which {sharding.spec} cannot cut evenly over "
                f"{dict(sharding.mesh.shape)}; shard only the first axis"
            ) from None

        def shard(index: Any) -> Any:
            start, stop, _ = index[0].indices(shape[0])
            own = (slice(start - first, stop - first), *index[1:])
            return local[own]

        return jax.make_array_from_callback(shape, sharding, shard)


def members(mesh: Any, sharding: Any) -> list[int]:
    """The processes that make a loader together. JAX can gather only from all of them."""
    devices = sharding.mesh.devices.flat if _is_usable(sharding) else jax.devices()
    processes = sorted({device.process_index for device in devices})
    return processes if mesh is None and len(processes) == jax.process_count() > 1 else []


def _identity(array: Any) -> Any:
    return array


def _gather_rows(row: Any) -> Any:
    """Each process's row, through one device of each. With several, JAX's own process_allgather
    returns while some are still at work, and on the CPU the next call's messages mix with them."""
    devices = {device.process_index: device for device in jax.devices()}
    mesh = jax.sharding.Mesh(np.array([devices[each] for each in sorted(devices)]), "process")
    shape, by_process = (len(devices), len(row)), NamedSharding(mesh, PartitionSpec("process"))
    rows = jax.make_array_from_callback(shape, by_process, lambda index: row[None])
    with _set_mesh(mesh):  # The program may have set its own.
        gathered = jax.jit(_identity, out_shardings=NamedSharding(mesh, PartitionSpec()))(rows)
    return np.asarray(gathered.addressable_data(0))


def _gather(note: Any) -> _rendezvous.Notes:
    text = json.dumps(note).encode()
    longest = int(_gather_rows(np.array([len(text)], np.int32)).max())
    texts = _gather_rows(np.frombuffer(text.ljust(longest), np.uint8))
    return {process: json.loads(each.tobytes()) for process, each in enumerate(texts)}


def meet(prepare: Callable[[], Any], decide: Callable[[_rendezvous.Notes], Any]) -> Any:
    """As `_rendezvous.meet`, through a collective of all processes."""
    return _rendezvous.settle(prepare, lambda note: _rendezvous.judge(_gather(note), decide))
