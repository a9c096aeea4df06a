"""Makes a loader of any kind from its arguments."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from latentd import _arguments, _mesh, _outputs
from latentd._errors import DataWarning, InvalidError
from latentd._loader import Loader, Output
from latentd._placement import Opening
from latentd._request import Given, Request
from latentd._stream import Stream

if TYPE_CHECKING:
    from latentd._dataset import Dataset


def _check_dtensor(request: Request, place: _mesh.Place) -> None:
    if place.as_dtensor is None or request.KIND == "rows":
        return
    if request.KIND == "packs" or place.mesh.context[1] > 1:
        raise InvalidError(
            "packs and context chunks are no equal slices of one tensor, so they cannot be "
            "DTensors; leave out `dtensor`"
        )


def _omissions(name: str, plan: dict[str, Any]) -> str | None:
    if plan["skipped"]:
        keys = ", ".join(map(repr, plan["skipped_keys"][:5]))
        return (
            f"{plan['skipped']} samples of dataset {name!r} have more than {plan['max_tokens']} "
            f"tokens and are skipped, such as {keys}; loader.plan() lists them"
        )
    if plan.get("unserved_buckets"):
        first = plan["buckets"][0]
        return (
            f"{plan['unserved_buckets']} of the {plan['bucket_count']} buckets of dataset {name!r} "
            f"have fewer samples than a global batch of {plan['global_batch_size']}, so their "
            f"{plan['unserved_samples']} samples are never served. One has the shapes "
            f"{first['shapes']} and the key {first['first_key']!r}; loader.plan() lists them. Pass "
            "drop_last=False, `pad` the fields whose lengths differ, or use a smaller batch"
        )
    return None


def make(dataset: Dataset, kind: type[Request], given: Given) -> Loader:
    """Makes a loader on every rank of the mesh, or raises on every rank."""
    mesh = given["mesh"]
    output = Output(
        *(given[name] for name in ("framework", "device", "dtensor", "with_info", "progress"))
    )
    found: dict[str, Any] = {}

    def check() -> tuple[Request, _mesh.Place]:
        _outputs.torch_for(output.framework)
        found["place"] = place = _mesh.locate(mesh, given["mesh_axes"], output.dtensor)
        request = kind.checked(given)
        _check_dtensor(request, place)
        return request, place

    def finish(stream: Stream) -> None:
        found["makers"] = output.makers(stream, found["place"].as_dtensor)

    timeout = _arguments.seconds("timeout", given["timeout"])
    opening = Opening(dataset, _mesh.members(mesh), timeout, bool(given["partitioned"]))
    stream = opening.run(check, finish)
    loader_type: type[Loader] = Loader
    if output.framework == "torch":
        from latentd._torch_loader import TorchLoader

        loader_type = TorchLoader
    loader = loader_type(stream, output, found["place"].mesh, opening.partitions, found["makers"])
    loader._assumes_no_world = mesh is None and _mesh.process_group() is None
    if message := _omissions(dataset.name, loader.plan()):
        warnings.warn(message, DataWarning, stacklevel=3)
    return loader
