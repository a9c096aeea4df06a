"""Iterating over a stream: epochs, positions and saved states."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from latentd import _errors, _mesh, _native
from latentd._batch import BY_KIND, Batch, BatchSpec
from latentd._errors import ConflictError, EndlessError, InvalidError, UsageError, warn
from latentd._ffi import _arguments, _library
from latentd._loader import _delivery
from latentd._loader._placement import Partitions
from latentd._loader._stream import State, Stream
from latentd._tensors import _outputs

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclasses.dataclass(frozen=True)
class Output:
    """The options that shape batches but not the order."""

    framework: str
    device: Any
    dtensor: bool
    with_info: bool
    progress: bool
    sharding: Any = None

    def converters(self, stream: Stream, place: _mesh.Place, timeout: float) -> _outputs.Converters:
        served = stream.request.served(stream.dataset)
        info = BY_KIND[stream.request.KIND]._INFO
        if self.with_info and (taken := [name for name in info if f"_{name}" in served]):
            raise InvalidError(
                f"with_info would overwrite the field '_{taken[0]}'; leave it out with `fields`"
            )
        if self.framework == "jax":
            return _delivery.jax_converters(stream, self.device, self.sharding, place.mesh)
        return _delivery.converters(self.framework, stream, self.device, place, timeout)


def _source_ends(stream: Stream) -> tuple[int, ...]:
    return tuple(itertools.accumulate(map(len, getattr(stream.dataset, "datasets", ()))))


def _other_data(stream: Stream, partitions: Partitions | None) -> str | None:
    """What to say of a state that was just loaded, if it is not of the loader's own data."""
    info, own, saved = stream.info(), stream.own_dataset, stream.saved_dataset
    if saved is not own and (info.keys_added or info.keys_removed):
        found = (
            f"it has {len(saved)} samples, and this loader's data has {len(own)}. So "
            f"{info.keys_added} new samples will never be served, and {info.keys_removed} that are "
            "gone will be served again"
        )
    elif saved is not own:
        found = "it has the keys that this loader serves, but samples may have been replaced since"
    elif partitions is not None and (changed := partitions.count_changed()):
        found = f"{changed} of the {len(partitions.own)} partitions have changed, on other nodes"
    else:
        return None
    return (
        f"this loader goes back to the data of {own.name!r} that the state was saved on, for all "
        f'later epochs too: {found}. Make the loader with on_new_data="next_epoch" to take up its '
        'own data once the saved epoch is over, or with on_new_data="keep" to stay without this '
        "warning"
    )


def _spec(
    stream: Stream, converters: _outputs.Converters, partitions: Partitions | None
) -> BatchSpec:
    request = stream.request
    plan = stream.plan() if request.KIND != "rows" else {}
    absent, global_valid = {}, None
    if request.KIND != "rows":
        absent["positions"] = "only rows() gives it; sequences have `position_ids`"
    if not getattr(request, "mask", None):
        absent["global_mask_sum"] = "name the field to add up with the loader's `mask`"
    if partitions is not None and request.KIND == "packs":
        reason = "with partitioned=True no node knows the others' packs, so use an all-reduce"
        absent |= {f"global_{name}": reason for name in ("valid", "samples", "tokens", "mask_sum")}
    elif partitions is not None:
        global_valid = partitions.total(request.SIZE)
    patch: Any = plan.get("patch")
    if isinstance(patch, dict):
        patch = {name: tuple(sizes) for name, sizes in patch.items()}
    elif patch:
        patch = tuple(patch)
    names = tuple(request.served(stream.dataset))
    ends = _source_ends(stream)
    if not ends:
        absent["sources"] = "only a mixture's batches have it"
    return BatchSpec(
        converters, names, request.seed, patch, plan.get("by"), global_valid, ends, absent
    )


class Loader:
    """Batches of one version of a dataset. Make one with `Dataset.rows`, `samples` or `packs`.

    A new iterator starts the current epoch afresh, except right after `load_state_dict` or `seek`.
    A follower's goes on where the last one stopped. A finished pass moves to the next epoch.
    Lengths and steps count this rank's batches, of which a loader of packs may have several for
    each optimiser step.
    """

    def __init__(
        self,
        stream: Stream,
        output: Output,
        mesh: _mesh.Mesh,
        partitions: Partitions | None,
        converters: _outputs.Converters | None = None,
    ) -> None:
        self.mesh = mesh
        """This rank's place."""
        self._stream = stream
        self._output = output
        self._partitions = partitions
        self._spec = _spec(
            stream, converters or output.converters(stream, _mesh.Place(mesh), 0), partitions
        )
        self._sought = False
        """The next pass goes on from the position, instead of starting its epoch."""
        self._repeats = 0
        """The batches of this epoch that the next pass serves again, though nobody asked for it."""
        self._resumed_epoch: int | None = None
        self._pass: object = None
        self._finished_epoch: int | None = None
        self._assumes_no_world = False
        stream.dataset._cache._adopt(stream)

    @property
    def dataset(self) -> Any:
        """The version or mixture whose keys `sample_ids` index. A loaded state may change it."""
        return self._current().dataset

    @property
    def epoch(self) -> int:
        return self._position()[0]

    @property
    def step(self) -> int:
        """How many batches of this epoch have been taken or skipped."""
        return self._position()[1]

    @property
    def global_batch_size(self) -> int:
        """The rows, samples or packs of a step, over all ranks: the most of any bucket."""
        if self._partitions is not None:
            return self._partitions.total(self._stream.request.SIZE)
        return int(self._stream.info().global_batch_size)

    @property
    def accumulation_steps(self) -> int:
        """This rank's batches in each step: more than 1 only for packs."""
        return int(self._stream.info().batches_per_step)

    @property
    def max_tokens(self) -> int | None:
        """The budget of a pack, as it was given or derived."""
        return int(self._current().info().max_tokens) or None

    @property
    def dropped(self) -> int:
        """The eligible rows or samples that each epoch leaves out, over all ranks."""
        if self._partitions is None or self._stream.request.KIND == "packs":
            return self._total("dropped")
        return self._total("eligible") - len(self) * self.global_batch_size

    def __len__(self) -> int:
        """The batches of an epoch, which are as many on every rank. Only other data changes it."""
        if self._stream.request.follows:
            raise EndlessError("a loader with follow=True has no length; it ends with its dataset")
        return int(self._current().info().steps)

    def __repr__(self) -> str:
        stream, (epoch, step) = self._stream, self._position()
        steps = "" if stream.request.follows else f" of {stream.info().steps}"
        most = "up to " if getattr(stream.request, "sizer", None) else ""
        return (
            f"<latentd.Loader of {stream.dataset.name!r}: {most}{self.global_batch_size} "
            f"{stream.request.KIND} a step, fields {list(self._spec.names)}, data rank "
            f"{self.mesh.data[0]} of {self.mesh.data[1]}, epoch {epoch}, step {step}{steps}"
            f"{', closed' * stream.handle.closed}>"
        )

    def __bool__(self) -> bool:
        return True

    def plan(self) -> dict[str, Any]:
        """What `latentctl plan --json` prints: steps, buckets, fill, and what is left out."""
        return self._current().plan()

    def stats(self) -> dict[str, Any]:
        """This loader's position, what it leaves out, and what it has taken and waited for."""
        info, follows = self._current().info(), self._stream.request.follows
        return {
            "epoch": self.epoch,
            "step": self.step,
            "steps": None if follows else info.steps,
            "eligible": None if follows else self._total("eligible"),
            "dropped": self.dropped,
            "dropped_here": info.dropped,
            "skipped": info.skipped,
            "batches": info.batches,
            "bytes": info.bytes,
            "copies": info.copies,
            "waited_seconds": info.waited_ns / 1e9,
            "bottleneck": self._stream.bottleneck(),
            "reconnections": info.reconnections,
            "path": _delivery.PATHS[info.path],
            "path_reason": self._stream.path_reason(),
            "replica_role": _delivery.ROLES[self._stream.request.replica_role],
        }

    def set_epoch(self, epoch: int) -> None:
        """Moves to the start of an epoch. Naming that of a state just loaded keeps its step."""
        epoch = _arguments.integer("epoch", epoch)
        if epoch != self.epoch or not (self._sought or self._stream.request.follows):
            # Loops name each epoch, also after a look at one batch has used up a loaded position.
            current, step = self._position()
            undoes_resume = epoch == current == self._resumed_epoch and step < len(self)
            repeats = (step or self._repeats) if undoes_resume else 0
            self._move(epoch, 0, sought=False)
            self._repeats = repeats
            if not repeats:
                self._resumed_epoch = None

    def seek(self, step: int) -> None:
        """Makes `step` of the current epoch the next batch."""
        self._move(self.epoch, _arguments.integer("step", step), sought=True)
        self._repeats, self._resumed_epoch = 0, None

    def state_dict(self, step: int | None = None) -> State:
        """The position and settings as a small dict of JSON data, the same on every rank.

        It counts the batches that were taken from the iterator. If a wrapper reads ahead, pass the
        number of the epoch's batches that were trained on as `step`.
        """
        stream, (epoch, taken) = self._current(), self._position()
        step = None if step is None else _arguments.integer("step", step)
        # The wrapper may already have read past the end of the epoch that is being trained on.
        behind = step is not None and step > taken and self._finished_epoch == epoch - 1
        if step is not None and behind and epoch == stream.switch_epoch:
            state = stream.save_before_switch(step)
        else:
            state = stream.save(step)
        state["epoch"] = epoch - behind
        if self._partitions is None:
            return state
        return self._partitions.widen(state, switched=stream.has_switched(state["epoch"]))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved state, on any number of ranks, with the data that it names. If that
        is not the loader's own, its `on_new_data` says what happens."""
        stream = self._stream
        if self._partitions is not None:
            self._partitions.load(stream, state)
        elif isinstance(state, Mapping) and "partitions" in state:
            raise ConflictError(
                "the state was saved with partitioned=True, and this loader lacks it"
            )
        else:
            stream.load(state)
        info = stream.info()
        self._move(info.epoch, info.step, sought=True)
        self._repeats, self._resumed_epoch = 0, info.epoch if info.step else None
        if stream.request.on_new_data == "warn" and (text := _other_data(stream, self._partitions)):
            warn(text)

    def release_cursor(self) -> None:
        """Lets samples be dropped without waiting for this follower, which is not coming back."""
        self._stream.release_cursor()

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
        follows = self._stream.request.follows
        if not self._sought and not follows:
            if step == len(self):
                self._finished_epoch, epoch = epoch, epoch + 1
            elif step:
                self._repeats = step
            step = 0
        self._move(epoch, step, sought=self._sought)
        self._pass = object()
        batches: Iterator[Batch] = _Pass(self)
        if self._output.progress:
            batches = _with_progress(
                batches, epoch, step, None if follows else self._stream.info().steps
            )
        return batches

    def __reduce__(self) -> tuple[Any, ...]:
        request = self._stream.request
        is_placed = self._output.dtensor or self._output.sharding is not None
        if is_placed or request.replica_role or request.follows:
            raise UsageError(
                'a loader with `sharding`, dtensor=True, replicas="broadcast" or follow=True '
                "cannot be pickled for another process; make it there"
            )
        state = {"_sought": self._sought, "_assumes_no_world": self._assumes_no_world}
        return type(self), (self._stream, self._output, self.mesh, self._partitions), state

    def _total(self, name: str) -> int:
        if self._partitions is not None:
            return self._partitions.total(name, switched=self._stream.has_switched(self.epoch))
        return int(getattr(self._current().info(), name))

    def _current(self) -> Stream:
        """The stream, on the current epoch's data even if a worker's copy has done the reading."""
        stream = self._stream
        if stream.switch_epoch is not None:
            epoch, step = self._position()
            if stream.has_switched(epoch) != stream.has_switched(stream.info().epoch):
                stream.seek(epoch, step)
        return stream

    def _current_origin(self) -> BatchSpec:
        if self._spec.source_ends not in ((), ends := _source_ends(self._stream)):
            self._spec = dataclasses.replace(self._spec, source_ends=ends)
        return self._spec

    def _warn_of_repeats(self) -> None:
        repeats, self._repeats, self._resumed_epoch = self._repeats, 0, None
        warn(
            f"this pass starts epoch {self.epoch} again, so it repeats the first {repeats} "
            "batches: an earlier iterator stopped there, as next(iter(loader)) or a `break` does. "
            "After that, call loader.seek(loader.step) to go on instead, loader.set_epoch() for "
            "another epoch, or loader.seek(0) to start again on purpose"
        )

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
        self._loader = loader
        self._token = loader._pass
        self._dataset: object = None
        """What its spec describes."""
        self._use(loader._spec)

    def _use(self, spec: BatchSpec) -> None:
        # A batch's `__init__` is for frameworks that rebuild it, and would slow every batch.
        make = functools.partial(dict.__new__, BY_KIND[self._loader._stream.request.KIND])
        super().__init__(make, spec.names, spec.converters.fields, spec.converters.field_form, spec)

    def _next_slowly(self) -> Batch:
        loader, handle = self._loader, self._loader._stream.handle
        if self._token is _FINISHED:
            raise StopIteration
        if self._token is not loader._pass:
            raise UsageError("a newer iterator has taken over; make two loaders to read twice")
        if loader._repeats:
            loader._warn_of_repeats()
        if (dataset := loader._stream.dataset) is not self._dataset:
            self._use(loader._current_origin())
            self._dataset = dataset
        delivery = loader._spec.converters.delivery
        with handle.lock:
            batch = self._take(0) if delivery is None else self._deliver(delivery)
            loader._sought = False
            if loader._output.with_info:
                batch.update({f"_{name}": value for name, value in batch._info().items()})
            elif delivery is None:
                handle.lend(self)
        return batch

    def _take(self, consumer: int) -> Batch:
        with self._loader._stream.handle.exclusive() as stream:
            batch = self.wait(stream, consumer)
        if isinstance(batch, tuple):
            self._stop(*batch)
        return batch

    def _deliver(self, delivery: _delivery.Delivery) -> Batch:
        position = self._loader._stream.info()
        if position.step == position.steps:
            delivery.end_epoch()
        try:
            batch = self._take(delivery.consumer())
        except StopIteration:
            delivery.end_epoch()  # A follower learns of its end only now.
            raise
        except _errors.Error as error:
            delivery.fail(position.epoch, position.step, error)
            raise
        try:
            # A batch ahead that found no memory is tried again in its turn, but Ctrl-C counts now.
            with suppress(Exception):
                _native.raise_pending()
            delivery.finish(batch)
        except BaseException:
            self._missed(position.step)
            raise
        return batch

    def _overflowed(self) -> None:
        stream = self._loader._stream
        stored = stream.request.stored(stream.dataset)
        cast = {name: dtype for name, dtype in stream.fields().items() if dtype != stored[name]}
        warn(
            f"the cast to {' or '.join(sorted(set(cast.values())))} turned values of "
            f"{' or '.join(map(repr, cast))} in dataset {stream.dataset.name!r} into infinity; "
            "pass a `dtype` with more range, or none"
        )

    def _missed(self, step: int) -> None:
        """The user never saw that batch, so it must come again."""
        with self._loader._stream.handle.exclusive(nested=True) as stream:
            _library.call(
                _library.lib.latentd_seek, stream, self._loader._stream.info().epoch, step
            )

    def _stop(self, status: int, message: bytes) -> NoReturn:
        if status != _errors.END:
            _native.raise_pending()
            _library.fail(status, message)
        self._token = _FINISHED
        epoch = self._loader._stream.info().epoch
        self._loader._move(epoch, 0, sought=False)
        self._loader._finished_epoch = epoch - 1
        raise StopIteration


_FINISHED = object()


def _with_progress(
    batches: Iterator[Batch], epoch: int, step: int, steps: int | None
) -> Iterator[Batch]:
    from tqdm.auto import tqdm

    with tqdm(total=steps, initial=step, desc=f"epoch {epoch}", unit="batch") as bar:
        for batch in batches:
            bar.update()
            yield batch
