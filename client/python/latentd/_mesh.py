"""Which slice of each global batch is this process's."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from latentd import _arguments
from latentd._errors import InvalidError
from latentd._outputs import Maker

ROLES = {
    "data": ("data", "dp", "dp_replicate", "dp_shard", "fsdp"),
    "replica": ("model", "tp", "pp", "sweep"),
    "context": ("cp", "context"),
}
_USUAL = {name: role for role, names in ROLES.items() for name in names}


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
    as_dtensor: Maker | None = None
    replicas: Replicas | None = None


def _roles(mesh: Any, given: Mapping[str | int, str]) -> list[str]:
    axes: list[str | int] = list(mesh.mesh_dim_names or range(mesh.ndim))
    for axis, role in given.items():
        if axis not in axes or role not in ROLES:
            raise InvalidError(
                f"mesh_axes gives {axis!r} the role {role!r}, but the axes are {axes} and "
                f"the roles are {list(ROLES)}"
            )
    meanings: dict[str | int, str] = {**dict(_USUAL.items()), **given}
    if unknown := [axis for axis in axes if axis not in meanings]:
        raise InvalidError(
            f"latentd does not know what mesh axis {unknown[0]!r} means. Pass "
            f'mesh_axes={{{unknown[0]!r}: "data"}} if its ranks need different rows, or '
            f'"replica" if they need the same. The usual names are {", ".join(_USUAL)}'
        )
    return [meanings[axis] for axis in axes]


def _dtensor_maker(mesh: Any, roles: list[str]) -> Maker:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    placements = [Shard(0) if role == "data" else Replicate() for role in roles]
    return lambda tensor: DTensor.from_local(tensor, mesh, placements, run_check=False)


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


def locate(
    mesh: Any, axes: Mapping[str | int, str] | None, dtensor: bool, broadcast: bool
) -> Place:
    if _is_device_mesh(mesh):
        roles = _roles(mesh, axes or {})
        coordinates = mesh.get_coordinate()
        combined = dict.fromkeys(ROLES, (0, 1))
        # The first axis varies slowest, as it does in a DTensor that is sharded over several.
        for role, index, length in zip(roles, coordinates, mesh.shape, strict=True):
            rank, size = combined[role]
            combined[role] = (rank * length + index, size * length)
        replica = tuple(
            index for role, index in zip(roles, coordinates, strict=True) if role != "data"
        )
        maker = _dtensor_maker(mesh, roles) if dtensor else None
        replicas = _replicas(mesh, roles) if broadcast else None
        return Place(Mesh(combined["data"], combined["context"]), replica, maker, replicas)
    check_type(mesh)
    if dtensor or axes or broadcast:
        raise InvalidError(
            '`dtensor`, `mesh_axes` and replicas="broadcast" need a DeviceMesh as `mesh`'
        )
    if mesh is None:
        distributed = process_group()
        mesh = Mesh() if distributed is None else Mesh(data=(distributed.get_rank(), world_size()))
    return Place(mesh)
