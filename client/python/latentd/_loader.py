"""Iterating over a stream: epochs, positions and saved states."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self

from latentd import _arguments, _errors, _library, _mesh, _native, _outputs
from latentd._batch import INFO, Batch
from latentd._errors import ConflictError, InvalidError, UsageError
from latentd._placement import Opening, Partitions
from latentd._rows import RowsRequest
from latentd._stream import State, Stream

if TYPE_CHECKING:
    from latentd._dataset import Dataset


@dataclasses.dataclass(frozen=True)
class Output:
    """The options that shape batches but not the order."""

    framework: str
    device: Any
    dtensor: bool
    with_info: bool
    progress: bool

    def makers(self, stream: Stream, as_dtensor: _outputs.Maker | None) -> _outputs.Makers:
        served = stream.request.served(stream.dataset)
        if self.with_info and (taken := [name for name in INFO if f"_{name}" in served]):
            raise InvalidError(
                f"with_info would overwrite the field '_{taken[0]}'; leave it out with `fields`"
            )
        return _outputs.makers(self.framework, list(served.values()), self.device, as_dtensor)


class Loader:
    """Batches of one version of a dataset. Make one with `Dataset.rows`.

    A new iterator starts the current epoch afresh, except right after `load_state_dict` or `seek`.
    A finished pass moves to the next epoch.
    """

    def __init__(
        self,
        stream: Stream,
        output: Output,
        mesh: _mesh.Mesh,
        partitions: Partitions | None,
        makers: _outputs.Makers | None = None,
    ) -> None:
        self.mesh = mesh
        """This rank's place."""
        self._stream = stream
        self._output = output
        self._partitions = partitions
        self._makers = makers or output.makers(stream, None)
        self._sought = False
        """The next pass goes on from the position, instead of starting its epoch."""
        self._pass: object = None
        self._finished_epoch: int | None = None
        self._assumes_no_world = False
        stream.dataset._cache._adopt(stream)

    @property
    def dataset(self) -> Dataset:
        """The version being served, whose keys `sample_ids` index. A loaded state may change it."""
        return self._stream.dataset

    @property
    def epoch(self) -> int:
        return self._position()[0]

    @property
    def step(self) -> int:
        """How many batches of this epoch have been taken or skipped."""
        return self._position()[1]

    @property
    def global_batch_size(self) -> int:
        return self._total("global_batch_size")

    @property
    def dropped(self) -> int:
        """The eligible rows that each epoch leaves out, over all ranks. Each epoch drops others."""
        return max(0, self._total("eligible") - len(self) * self.global_batch_size)

    def __len__(self) -> int:
        """The steps of an epoch, which are the same on every rank."""
        return int(self._stream.info().steps)

    def stats(self) -> dict[str, Any]:
        """This loader's position, what it leaves out, and what it has taken and waited for."""
        info = self._stream.info()
        return {
            "epoch": self.epoch,
            "step": self.step,
            "steps": info.steps,
            "eligible": self._total("eligible"),
            "dropped": self.dropped,
            "dropped_here": info.dropped,
            "batches": info.batches,
            "bytes": info.bytes,
            "copies": info.copies,
            "waited_seconds": info.waited_ns / 1e9,
            "reconnections": info.reconnections,
        }

    def set_epoch(self, epoch: int) -> None:
        """Moves to the start of an epoch. Naming that of a state just loaded keeps its step."""
        epoch = _arguments.integer("epoch", epoch)
        if epoch != self.epoch or not self._sought:
            self._move(epoch, 0, sought=False)

    def seek(self, step: int) -> None:
        """Makes `step` of the current epoch the next batch."""
        self._move(self.epoch, _arguments.integer("step", step), sought=True)

    def state_dict(self, step: int | None = None) -> State:
        """The position and settings as a small dict of JSON data, the same on every rank.

        It counts the batches that were taken from the iterator. If a wrapper reads ahead, pass the
        number of the epoch's batches that were trained on as `step`.
        """
        state = self._stream.save(step)
        epoch, taken = self._position()
        # The wrapper may already have read past the end of the epoch that is being trained on.
        behind = step is not None and step > taken and self._finished_epoch == epoch - 1
        state["epoch"] = epoch - behind
        return state if self._partitions is None else self._partitions.widen(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved state, on any number of ranks, with the version that it names."""
        if self._partitions is not None:
            self._partitions.load(self._stream, state)
        elif isinstance(state, Mapping) and "partitions" in state:
            raise ConflictError(
                "the state was saved with partitioned=True, and this loader lacks it"
            )
        else:
            self._stream.load(state)
        info = self._stream.info()
        self._move(info.epoch, info.step, sought=True)

    def close(self) -> None:
        """Frees the loader's memory in the daemon. Batches stay valid."""
        self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Batch]:
        if self._assumes_no_world and (size := _mesh.world_size()) > 1:
            raise UsageError(
                f"this loader was made before torch.distributed started, so all {size} ranks would "
                "get the same rows; make it afterwards, or pass mesh=latentd.Mesh() on purpose"
            )
        epoch, step = self._position()
        if not self._sought:
            if step == len(self):
                self._finished_epoch, epoch = epoch, epoch + 1
            step = 0
        self._move(epoch, step, sought=self._sought)
        self._pass = object()
        batches: Iterator[Batch] = _Pass(self)
        if self._output.progress:
            batches = _with_progress(batches, epoch, step, len(self))
        return batches

    def __reduce__(self) -> tuple[Any, ...]:
        if self._output.dtensor:
            raise UsageError("a loader of DTensors cannot go to another process")
        state = {"_sought": self._sought, "_assumes_no_world": self._assumes_no_world}
        return type(self), (self._stream, self._output, self.mesh, self._partitions), state

    def _total(self, name: str) -> int:
        if self._partitions is not None:
            return self._partitions.total(name)
        return int(getattr(self._stream.info(), name))

    def _position(self) -> tuple[int, int]:
        info = self._stream.info()
        return info.epoch, info.step

    def _move(self, epoch: int, step: int, *, sought: bool) -> None:
        self._stream.seek(epoch, step)
        self._sought = sought
        if sought:
            self._finished_epoch = None


class _Pass(_native.Pass):
    """One pass over an epoch. Any other use of the stream brings it back to `_next_slowly`."""

    def __init__(self, loader: Loader) -> None:
        names, makers = tuple(loader._stream.request.served(loader.dataset)), loader._makers
        super().__init__(Batch, names, makers.fields, makers.capsules, makers)
        self._loader = loader
        self._token = loader._pass

    def _next_slowly(self) -> Batch:
        loader, handle = self._loader, self._loader._stream.handle
        if self._token is _FINISHED:
            raise StopIteration
        if self._token is not loader._pass:
            raise UsageError("a newer iterator has taken over; make two loaders to read twice")
        with handle.lock:
            with handle.exclusive() as stream:
                batch = self.wait(stream)
            if isinstance(batch, tuple):
                self._stop(*batch)
            loader._sought = False
            if loader._output.with_info:
                batch.update({f"_{name}": getattr(batch, name) for name in INFO})
            else:
                handle.lend(self)
        return batch

    def _missed(self, step: int) -> None:
        """The user never saw that batch, so it must come again."""
        with self._loader._stream.handle.exclusive(nested=True) as stream:
            _library.call(
                _library.lib.latentd_seek, stream, self._loader._stream.info().epoch, step
            )

    def _stop(self, status: int, message: bytes) -> NoReturn:
        if status != _errors.END:
            _library.fail(status, message)
        self._token = _FINISHED
        epoch = self._loader._stream.info().epoch
        self._loader._move(epoch, 0, sought=False)
        self._loader._finished_epoch = epoch - 1
        raise StopIteration


_FINISHED = object()


def _with_progress(batches: Iterator[Batch], epoch: int, step: int, steps: int) -> Iterator[Batch]:
    from tqdm.auto import tqdm

    with tqdm(total=steps, initial=step, desc=f"epoch {epoch}", unit="batch") as bar:
        for batch in batches:
            bar.update()
            yield batch


def make(
    dataset: Dataset,
    request: Callable[[], RowsRequest],
    output: Output,
    mesh: Any,
    axes: Mapping[str | int, str] | None,
    partitioned: bool,
    timeout: float,
) -> Loader:
    """Makes a loader on every rank of the mesh, or raises on every rank."""
    found: dict[str, Any] = {}

    def check() -> tuple[RowsRequest, _mesh.Place]:
        _outputs.torch_for(output.framework)
        found["place"] = _mesh.locate(mesh, axes, output.dtensor)
        return request(), found["place"]

    def finish(stream: Stream) -> None:
        found["makers"] = output.makers(stream, found["place"].as_dtensor)

    opening = Opening(
        dataset, _mesh.members(mesh), _arguments.seconds("timeout", timeout), bool(partitioned)
    )
    stream = opening.run(check, finish)
    kind: type[Loader] = Loader
    if output.framework == "torch":
        from latentd._torch_loader import TorchLoader

        kind = TorchLoader
    loader = kind(stream, output, found["place"].mesh, opening.partitions, found["makers"])
    loader._assumes_no_world = mesh is None and _mesh.process_group() is None
    return loader
