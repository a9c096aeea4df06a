"""Makes a stream's batches the user's: on the device, at the replicas, wider, and as DTensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

from latentd import _native
from latentd._errors import Error, InvalidError
from latentd._ffi._library import lib
from latentd._loader._stream import Stream
from latentd._mesh import Mesh, Place
from latentd._tensors import _cuda, _dtypes, _outputs
from latentd._tensors._outputs import Converter, Converters
from latentd._tensors._upload import MOST_QUEUED, Uploader

if TYPE_CHECKING:
    from latentd._batch import Batch
    from latentd._dist._broadcast import Broadcast

PATHS = ("host", "pinned", "pageable", "blocking")
ROLES = ("reads", "sends", "receives")
"""In the order of latentd_path and latentd_replica_role."""


def _chain(steps: Sequence[Converter | None]) -> Converter:
    def then(first: Converter, second: Converter) -> Converter:
        return lambda raw: second(first(raw))

    return functools.reduce(then, [step for step in steps if step is not None] or [lambda raw: raw])


def target_of(torch: ModuleType, device: Any) -> Any:
    try:
        # PyTorch would take a number for an index on whichever accelerator it has.
        return (
            torch.device("cuda", device)
            if isinstance(device, int)
            else torch.device(device or "cpu")
        )
    except (RuntimeError, TypeError) as error:
        raise InvalidError(f"device {device!r} cannot be used: {error}") from None


@dataclass(frozen=True)
class Delivery:
    """What is left to do in Python for each batch, when the converters cannot do it all."""

    uploader: Uploader | None
    broadcast: Broadcast | None
    finishers: tuple[Converter, ...]

    def consumer(self) -> int:
        """The stream that is to wait for the next batch, once the GPU has room for that."""
        if self.uploader is None:
            return 0
        if self.broadcast is not None:
            self.broadcast.settle(MOST_QUEUED - 1)  # Unlike the wait below, it sees a dead replica.
        self.uploader.wait_for_room()
        return self.uploader.device.current_stream()

    def finish(self, batch: Batch) -> None:
        if self.uploader is not None:
            batch._placed = self.uploader.claim(batch._lease.address())
            batch.update({name: batch._placed.pop(address) for name, address in batch.items()})
        if self.broadcast is not None:
            self.broadcast.share(batch.epoch, batch.step, batch.values())
        for (name, tensor), finisher in zip(list(batch.items()), self.finishers, strict=True):
            batch[name] = finisher(tensor)

    def fail(self, epoch: int, step: int, error: Error) -> None:
        if self.broadcast is not None:
            self.broadcast.share_failure(epoch, step, error)

    def end_epoch(self) -> None:
        if self.broadcast is not None:
            self.broadcast.settle()


def _reach(torch: ModuleType, stream: Stream, target: Any) -> tuple[Any, Uploader | None]:
    """The device with its index, and the uploader if there can be one."""
    if target.type == "cpu":
        return target, None
    if target.type == "cuda":
        device = _cuda.Device(target)
        try:
            return device.target, Uploader(device, stream.handle)
        except InvalidError as error:
            target, stream.fallback = device.target, str(error)
    else:
        try:
            torch.empty(0, device=target)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InvalidError(f"device {str(target)!r} cannot be used: {error}") from None
        stream.fallback = f"only copies to CUDA devices run ahead, and this is {str(target)!r}"
    with stream.handle.exclusive() as address:
        lib.latentd_stream_set_path(address, PATHS.index("blocking"))
    return target, None


def jax_converters(stream: Stream, device: Any, sharding: Any, mesh: Mesh) -> Converters:
    from latentd._dist._sharding import Sharder
    from latentd._tensors import _jax

    place: Callable[[str, Any], Any]
    place_layout: Callable[[str, Any], Any]
    if sharding is None:
        place = place_layout = functools.partial(_jax.array_on, _jax.device_of(device))
    else:
        place = sharder = Sharder(sharding, mesh)
        place_layout = sharder.for_layouts()
        buckets = stream.plan()["buckets"] if stream.request.KIND == "samples" else ()
        for size in (stream.info().global_batch_size, *(b["global_batch_size"] for b in buckets)):
            sharder.require_even(size)
    array = _outputs.leased_array
    fields = tuple(
        _chain([array, functools.partial(place, f"field {name!r}")])
        for name in stream.request.served(stream.dataset)
    )
    layout = _chain([array, functools.partial(place_layout, "a layout")])
    offsets = None if sharding is None else array
    return Converters(_native.PARTS, fields, _native.PARTS, array, layout, None, offsets)


def converters(
    framework: str, stream: Stream, device: Any, place: Place, timeout: float
) -> Converters:
    torch, request = _outputs.torch_for(framework), stream.request
    wanted, sent = request.served(stream.dataset), request.sent(stream.dataset)
    if torch is None:
        array = _outputs.leased_array
        return Converters(_native.PARTS, (array,) * len(wanted), _native.PARTS, array, array, None)

    def converter(method: str, code: int) -> Converter:
        dtype = getattr(torch, _dtypes.NAMES[code])
        return lambda tensor: getattr(tensor, method)(dtype)

    target, uploader = _reach(torch, stream, target_of(torch, device))
    # The public function wraps this one in Python, which costs more than all the rest of next().
    plain: Converter = getattr(torch._C, "_from_dlpack", torch.from_dlpack)
    move: Converter | None = None if target.type == "cpu" else lambda tensor: tensor.to(target)
    starts = [
        [plain, converter("view", code) if "float8" in _dtypes.NAMES[code] else None, move]
        for code in sent.values()
    ]
    ends = [
        [converter("to", code) if code != sent[name] else None, place.as_dtensor]
        for name, code in wanted.items()
    ]
    layout = _chain([plain, move])
    if uploader is None and place.replicas is None:
        whole = tuple(_chain(start + end) for start, end in zip(starts, ends, strict=True))
        return Converters(_native.CAPSULE, whole, _native.CAPSULE, plain, layout, None)

    broadcast = None
    if place.replicas is not None:
        from latentd._dist._broadcast import Broadcast

        broadcast = Broadcast(
            place.replicas, target, uploader.device if uploader else None, timeout
        )
    delivery = Delivery(uploader, broadcast, tuple(map(_chain, ends)))
    if uploader is not None:
        return Converters(
            _native.ADDRESS, (int,) * len(wanted), _native.CAPSULE, plain, layout, delivery
        )
    return Converters(
        _native.CAPSULE, tuple(map(_chain, starts)), _native.CAPSULE, plain, layout, delivery
    )
