"""Which slice of each global batch is this process's."""

import importlib
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from latentd._errors import InvalidError, warn
from latentd._ffi import _arguments
from latentd._tensors._outputs import Converter

_SHARDING = ("fsdp", "ep", "efsdp", "edp_shard")
"""Axes that shard weights, over data ranks unless a framework has folded others into them."""
ROLES = {
    "data": (
        *("data", "dp", "data_parallel", "batch", "dp_replicate", "dp_shard"),
        *("dp_shard_mod_ep", "dp_shard_in_ep", *_SHARDING),
    ),
    # Models cut their own inputs along `sp`, `ring` and `ulysses`.
    "replica": ("model", "tp", "tensor_parallel", "etp", "pp", "sweep", "sp", "ring", "ulysses"),
    "context": ("cp", "context"),
}
_USUAL: dict[str | int, str] = {name: role for role, names in ROLES.items() for name in names}
_MIXED = "mixed"
"""The role of an axis that may hold both data ranks and their replicas."""

_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


@dataclass(frozen=True)
class Mesh:
    """This process's `(rank, size)` on each axis. `Mesh()` is one rank alone.

    It needs no process group, so nothing checks that the other ranks have the same data.
    """

    data: tuple[int, int] = (0, 1)
    context: tuple[int, int] = (0, 1)

    def __post_init__(self) -> None:
        for axis in ("data", "context"):
            pair = getattr(self, axis)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise InvalidError(f"the {axis} axis must be (rank, size), not {pair!r}")
            size = _arguments.integer(f"the size of the {axis} axis", pair[1], 1, 2**31)
            rank = _arguments.integer(
                f"the rank on a {axis} axis of size {size}", pair[0], 0, size - 1
            )
            object.__setattr__(self, axis, (rank, size))


def process_group() -> ModuleType | None:
    """torch.distributed, if it is running. This never imports PyTorch."""
    distributed = sys.modules.get("torch.distributed")
    running = (
        distributed is not None and distributed.is_available() and distributed.is_initialized()
    )
    return distributed if running else None


def world_size() -> int:
    distributed = process_group()
    return 1 if distributed is None else int(distributed.get_world_size())


def _is_device_mesh(mesh: Any) -> bool:
    module = sys.modules.get("torch.distributed.device_mesh")
    return module is not None and isinstance(mesh, module.DeviceMesh)


def check_type(mesh: Any) -> None:
    if mesh is not None and not isinstance(mesh, Mesh) and not _is_device_mesh(mesh):
        raise InvalidError(
            f"mesh must be a DeviceMesh or a latentd.Mesh, not a {type(mesh).__name__}"
        )


def members(mesh: Any) -> list[int]:
    """The world's ranks that make a loader or fill together; none for a process on its own."""
    if _is_device_mesh(mesh):
        if mesh.get_coordinate() is None:
            raise InvalidError("this rank is not in the mesh")
        return sorted(mesh.mesh.flatten().tolist())
    return list(range(world_size())) if mesh is None else []


@dataclass(frozen=True)
class Replicas:
    """The ranks that get this rank's batches from one reader, along one mesh axis after another."""

    reader: int
    groups: list[Any]
    hops: list[tuple[Any, int]]
    """The broadcasts that this rank takes part in: each one's group and source."""


@dataclass(frozen=True)
class Place:
    mesh: Mesh
    replica: tuple[int, ...] = ()
    """Coordinates on the axes that are not data axes."""
    as_dtensor: Converter | None = None
    replicas: Replicas | None = None


def _ranks_along(mesh: Any, axes: list[int]) -> list[int]:
    """Those that differ from this rank only on these axes. The first axis varies slowest."""
    here = [slice(None) if axis in axes else at for axis, at in enumerate(mesh.get_coordinate())]
    return list(mesh.mesh[tuple(here)].flatten().tolist())


def _root_of(mesh: Any) -> Any:
    """The mesh that this one was sliced, flattened or unflattened from."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    resources = sys.modules["torch.distributed.device_mesh"]._mesh_resources
    return resources.get_root_mesh(mesh) if hasattr(resources, "get_root_mesh") else mesh


def _axis_groups(registry: Any) -> dict[str, list[int]]:
    """This rank's group along each axis that has been made, by the axis's name. An axis that spans
    the world may have none."""
    distributed = sys.modules["torch.distributed"]
    groups = registry.values() if registry else distributed.distributed_c10d._world.pg_map
    return {
        group.group_desc.removeprefix("mesh_"): distributed.get_process_group_ranks(group)
        for group in groups
        if group.group_desc.startswith("mesh_")
    }


def _derived_axes(mesh: Any) -> tuple[list[str], list[int]]:
    """The axes that a framework made out of others, whose names do not say which of their ranks
    share a batch; and the ranks, this one among them, that each get a slice of their own."""
    names, root = list(mesh.mesh_dim_names or ()), _root_of(mesh)
    root_names, world = root.mesh_dim_names or (), list(range(world_size()))
    if root_names == ("world",):
        # torchtitan lays several meshes over one world, and loads data along `batch` or `dp`.
        groups = _axis_groups(getattr(root, "_pg_registry", None))
        if "batch" in groups and "efsdp" in groups:
            return names, groups["batch"]
        if "edp_shard" in groups:
            return names, groups.get("dp", world)
    if root_names == ("pp", "dp_replicate", "efsdp", "ep"):
        # Transformers' mesh for experts, whose last two axes are its dense mesh's `fsdp` and `tp`.
        return ["efsdp", "ep"], _axis_groups(None).get("fsdp", world)
    if root_names and all(name in _USUAL for name in root_names):
        data = [axis for axis, name in enumerate(root_names) if _USUAL[name] == "data"]
        return [name for name in names if name not in root_names], _ranks_along(root, data)
    return [], world


def _roles(mesh: Any, given: Mapping[str | int, str], derived: list[str]) -> list[str]:
    axes: list[str | int] = list(mesh.mesh_dim_names or range(mesh.ndim))
    for axis, role in given.items():
        # Frameworks leave out the axes of size 1, so a usual name may be absent.
        if (axis not in axes and axis not in _USUAL) or role not in ROLES:
            raise InvalidError(
                f"mesh_axes gives {axis!r} the role {role!r}, but the axes are {axes} and "
                f"the roles are {list(ROLES)}"
            )
    roles = []
    for axis, length in zip(axes, mesh.shape, strict=True):
        usual = _USUAL.get(axis, "replica" if length == 1 else None)
        if axis in derived and (usual is None or axis in _SHARDING):
            usual = _MIXED
        if (meaning := given.get(axis, usual)) is None:
            raise InvalidError(
                f"latentd does not know what mesh axis {axis!r} means. Pass "
                f'mesh_axes={{{axis!r}: "data"}} if its ranks need different rows, or '
                f'"replica" if they need the same. The usual names are '
                f"{', '.join(map(str, _USUAL))}"
            )
        roles.append(meaning)
    return roles


def _dtensor_maker(mesh: Any, roles: list[str]) -> Converter:
    module = importlib.import_module("torch.distributed.tensor")
    if not hasattr(module, "DTensor"):  # It is private in PyTorch 2.4.
        module = importlib.import_module("torch.distributed._tensor")
    placements = [module.Shard(0) if role == "data" else module.Replicate() for role in roles]
    return lambda tensor: module.DTensor.from_local(tensor, mesh, placements, run_check=False)


def _replicas(mesh: Any, roles: list[str]) -> Replicas | None:
    """Pipeline stages take their batches at different times, so each reads its own."""
    names, here = mesh.mesh_dim_names or [None] * mesh.ndim, list(mesh.get_coordinate())
    axes = [
        axis
        for axis, role in enumerate(roles)
        if role == "replica" and names[axis] != "pp" and mesh.shape[axis] > 1
    ]

    def rank_at_start(*zeroed: int) -> int:
        return int(mesh.mesh[tuple(0 if axis in zeroed else at for axis, at in enumerate(here))])

    hops = [
        (mesh.get_group(axis), rank_at_start(axis))
        for turn, axis in enumerate(axes)
        if not any(here[later] for later in axes[turn + 1 :])
    ]
    return (
        Replicas(rank_at_start(*axes), [mesh.get_group(axis) for axis in axes], hops)
        if axes
        else None
    )


def _place_in(mesh: Any, given: Mapping[str | int, str], dtensor: bool, broadcast: bool) -> Place:
    rank = sys.modules["torch.distributed"].get_rank()
    derived, slices = _derived_axes(mesh)
    roles = _roles(mesh, given, derived)

    def along(*wanted: str) -> list[int]:
        return _ranks_along(mesh, [axis for axis, role in enumerate(roles) if role in wanted])

    coordinates = zip(roles, mesh.get_coordinate(), strict=True)
    replica = tuple(at for role, at in coordinates if role not in ("data", _MIXED))
    mixed, context = along(_MIXED), along("context")
    distinct = sorted(set(mixed) & set(slices), key=mixed.index)
    if len(distinct) == len(mixed):
        roles = ["data" if role == _MIXED else role for role in roles]
        # The first axis varies slowest, as it does in a DTensor that is sharded over several.
        data = along("data").index(rank), len(along("data"))
    elif dtensor or broadcast:
        names = [mesh.mesh_dim_names[axis] for axis, role in enumerate(roles) if role == _MIXED]
        raise InvalidError(
            f"some ranks along the mesh axes {names} get the same batch, so `dtensor` and "
            'replicas="broadcast" need a mesh that has its data axes apart from the others, such '
            'as torchtitan\'s get_mesh(["batch", "tp"])'
        )
    else:
        outer = along("data")
        data = outer.index(rank) * len(distinct) + distinct.index(rank), len(outer) * len(distinct)
        replica += (mixed.index(distinct[0]),)
    return Place(
        Mesh(data, (context.index(rank), len(context))),
        replica,
        _dtensor_maker(mesh, roles) if dtensor else None,
        _replicas(mesh, roles) if broadcast else None,
    )


def _warn_of_other_tasks() -> None:
    """They may be the ranks of one job, or a sweep in which each wants all the data."""
    for rank, size in _LAUNCHERS:
        if not (os.environ.get(rank, "").isdecimal() and os.environ.get(size, "").isdecimal()):
            continue
        # A batch script is task 0 of the job's many, even if it starts no others.
        is_script = size == "SLURM_NTASKS" and int(os.environ[rank]) == 0
        if int(os.environ[size]) > 1 and not is_script:
            warn(
                f"this process is one of {os.environ[size]} ({size}), but torch.distributed has "
                "not started, so each of them gets all the data. Call init_process_group first, "
                'or jax.distributed.initialize for framework="jax", or '
                f'pass mesh=latentd.Mesh(data=(int(os.environ["{rank}"]), {os.environ[size]})). If '
                "each should get all the data, pass mesh=latentd.Mesh()"
            )
        return


def locate(
    mesh: Any, axes: Mapping[str | int, str] | None, dtensor: bool, broadcast: bool
) -> Place:
    if _is_device_mesh(mesh):
        return _place_in(mesh, axes or {}, dtensor, broadcast)
    check_type(mesh)
    if dtensor or axes or broadcast:
        raise InvalidError(
            '`dtensor`, `mesh_axes` and replicas="broadcast" need a DeviceMesh as `mesh`'
        )
    if mesh is None:
        if (distributed := process_group()) is None:
            _warn_of_other_tasks()
        mesh = Mesh() if distributed is None else Mesh(data=(distributed.get_rank(), world_size()))
    return Place(mesh)
