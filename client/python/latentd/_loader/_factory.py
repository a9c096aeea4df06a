"""Makes a loader of any kind from its arguments."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, get_args

from latentd import _mesh
from latentd._dist import _rendezvous
from latentd._errors import InvalidError, warn
from latentd._ffi import _arguments
from latentd._loader import _delivery
from latentd._loader._loader import Loader, Output
from latentd._loader._placement import Meet, StreamOpener
from latentd._loader._request import Options, Replicas, Request, choice
from latentd._loader._stream import Stream
from latentd._tensors import _outputs

if TYPE_CHECKING:
    from latentd._source import Source


def _check_dtensor(request: Request, place: _mesh.Place) -> None:
    if place.as_dtensor is None or request.KIND == "rows":
        return
    if request.KIND == "packs" or place.mesh.context[1] > 1:
        raise InvalidError(
            "packs and context chunks are not equal slices of one tensor, so they cannot be "
            "DTensors; leave out `dtensor`"
        )


def _check_sharding(request: Request, options: Options) -> None:
    if options.sharding is None:
        return
    if options.framework != "jax":
        raise InvalidError('`sharding` needs framework="jax"; PyTorch has `mesh` and `dtensor`')
    if request.KIND == "packs" or (request.KIND == "samples" and options.partitioned):
        raise InvalidError(
            "packs, and the samples of different partitions, are not equal slices of one array; "
            "leave out `sharding`, and each process gets arrays of its own"
        )


def _peers(options: Options, timeout: float) -> tuple[list[int], Meet]:
    """The ranks that make the loader together, and how they compare notes."""
    if options.framework == "jax" and _outputs.is_installed("jax"):
        from latentd._dist import _sharding

        if processes := _sharding.members(options.mesh, options.sharding):
            return processes, _sharding.meet
    ranks = _mesh.members(options.mesh)
    return ranks, functools.partial(_rendezvous.meet, ranks, timeout)


def _mesh_of(options: Options) -> Any:
    if options.framework != "jax":
        return options.mesh
    from latentd._dist import _sharding

    return _sharding.choose_mesh(options.mesh, options.sharding, options.device)


def _for_output(request: Request, output: Output, place: _mesh.Place) -> Request:
    """Whatever is sent on, to a device or a replica, is widened only afterwards."""
    torch = _outputs.torch_for(output.framework)
    if torch is None:
        misplaced = output.framework == "numpy" and output.device not in (None, "cpu")
        if misplaced or place.as_dtensor or place.replicas:
            raise InvalidError(
                '`device`, `dtensor` and replicas="broadcast" need framework="torch"; with '
                'framework="jax", there are `device` and `sharding`'
            )
        return request
    role = "reads"
    if place.replicas is not None:
        role = "sends" if place.replicas.reader == torch.distributed.get_rank() else "receives"
    travels = role != "reads" or _delivery.target_of(torch, output.device).type != "cpu"
    return dataclasses.replace(
        request, keep_narrow=travels, replica_role=_delivery.ROLES.index(role)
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
        size = first.get("global_batch_size", plan["global_batch_size"])
        return (
            f"{plan['unserved_buckets']} of the {plan['bucket_count']} buckets of dataset {name!r} "
            f"have fewer samples than a global batch of {size}, so their "
            f"{plan['unserved_samples']} samples are never served. One has the shapes "
            f"{first['shapes']} and the key {first['first_key']!r}; loader.plan() lists them. Pass "
            "drop_last=False, `pad` the fields whose lengths differ, or use a smaller batch"
        )
    return None


def _poor_mixing(name: str, info: Any) -> str | None:
    if not info.poor_mixing:
        return None
    ways = {"window": info.better_window, "block": info.better_block}
    settings = [f"{option}={size}" for option, size in ways.items() if size]
    return (
        f"a batch of dataset {name!r} draws on only {info.poor_mixing:.2f} of the samples that a "
        f"uniform shuffle's would; {' or '.join(settings) or 'a larger window'} would mix well, "
        "though in another order"
    )


def make(dataset: Source, options: Options) -> Loader:
    """Makes a loader on every rank of the mesh, or raises on every rank."""
    mesh = options.mesh
    output = Output(
        options.framework,
        options.device,
        options.dtensor,
        options.with_info,
        options.progress,
        options.sharding,
    )
    found: dict[str, Any] = {}

    def check() -> tuple[Request, _mesh.Place]:
        broadcast = choice("replicas", options.replicas, get_args(Replicas)) == "broadcast"
        _outputs.require(options.framework)
        place = _mesh.locate(_mesh_of(options), options.mesh_axes, output.dtensor, broadcast)
        found["place"] = place
        request = options.request()
        _check_dtensor(request, place)
        _check_sharding(request, options)
        if options.partitioned and (request.follows or hasattr(dataset, "datasets")):
            raise InvalidError(
                "partitioned=True is for one version of one dataset, so it takes no mixture and no "
                "follow=True, and cannot be repeated"
            )
        return _for_output(request, output, place), place

    def finish(stream: Stream) -> None:
        found["converters"] = output.converters(stream, found["place"], timeout)

    timeout = _arguments.seconds("timeout", options.timeout)
    opener = StreamOpener(dataset, *_peers(options, timeout), bool(options.partitioned))
    stream = opener.run(check, finish)
    loader_type: type[Loader] = Loader
    if output.framework == "torch":
        from latentd._loader._torch_loader import TorchLoader

        loader_type = TorchLoader
    loader = loader_type(
        stream, output, found["place"].mesh, opener.partitions, found["converters"]
    )
    loader._assumes_no_world = mesh is None and _mesh.process_group() is None
    if stream.request.KIND != "rows" and (message := _omissions(dataset.name, loader.plan())):
        warn(message)
    if message := _poor_mixing(dataset.name, stream.info()):
        warn(message)
    if message := dataset._cost_warning(stream.request):
        warn(message, RuntimeWarning)
    follows_here = stream.request.follows and stream.follower is None
    if follows_here and not any(map(loader.plan().get, ("finished", "writers"))):
        message = (
            f"dataset {dataset.name!r} has no writer and is not finished, so this loader will wait "
            "for one; a writer's finish() tells followers that no more will come"
        )
        warn(message)
    if (reason := stream.path_reason()) and "cuda" in str(output.device):
        warn(f"copies to the GPU will be slow: {reason}", RuntimeWarning)
    return loader
