"""A loader that stands in for a `DataLoader`.

It is no subclass of one: frameworks rebuild those from their dataset and sampler, which would shard
and batch the data again. Instead it has the parts that they use, as a `DataLoader` whose sampler is
already distributed, and it passes for one only where it is then kept as it is. It is also an
`IterableDataset`, for `DataLoader(loader, batch_size=None)`.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch.utils import _pytree
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    default_collate,
)

from latentd import _batch, _mesh
from latentd._batch import Batch
from latentd._dist import _rendezvous
from latentd._errors import UsageError
from latentd._frameworks import _callers, _lightning
from latentd._loader._placement import StreamOpener
from latentd._loader._stream import State, Stream
from latentd._loader._workers import WorkerLoader

if TYPE_CHECKING:
    from latentd._frameworks._accelerate import Preparation

_KEEPERS = ("accelerate.accelerator", "lightning.fabric.fabric")
"""The modules that set up only a `DataLoader`, and can be made to keep it."""


def _flatten_with_keys(batch: Batch) -> tuple[list[tuple[Any, Any]], Any]:
    return [(_pytree.MappingKey(name), value) for name, value in batch.items()], batch._source


for _kind in _batch.BY_KIND.values():
    _pytree.register_pytree_node(
        _kind, _batch.flatten, _batch.unflatten, flatten_with_keys_fn=_flatten_with_keys
    )


class TorchLoader(WorkerLoader, IterableDataset[Batch]):
    num_workers = 0
    prefetch_factor = None
    pin_memory = False
    use_stateful_dataloader = True
    """Accelerate's `save_state` and `load_state` include a prepared loader."""
    _preparation: Preparation | None = None
    _ended: tuple[int, int] | None = None
    """The position of a state from an epoch's end, from which a prepared loader has moved on."""
    _state_ends_epoch = False
    """The position is that of a follower's state which says so, since it has no length."""
    _fetch: Callable[[], Batch] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return DataLoader if _callers.module_of(sys._getframe(1)) in _KEEPERS else type(self)

    @property
    def batch_size(self) -> int | None:
        """This rank's rows or samples in a full batch. None if they have no one size."""
        if self._stream.request.KIND == "packs" or getattr(self._stream.request, "sizer", None):
            return None
        return self.global_batch_size // self.mesh.data[1]

    @property
    def total_batch_size(self) -> int:
        """Accelerate's name for `global_batch_size`."""
        return self.global_batch_size

    @property
    def drop_last(self) -> bool:
        return self._stream.request.drop_last

    @property
    def sampler(self) -> _Sampler:
        """Lightning, like many training loops, announces each epoch with `sampler.set_epoch`."""
        self._meet_lightning()
        if not self._stream.request.shuffle:
            return _OrderedSampler(self)
        connector = "lightning.pytorch.trainer.connectors.data_connector"
        if _callers.find(connector, "_resolve_overfit_batches"):
            raise UsageError(
                "overfit_batches needs the same batches in every epoch; make the loader with "
                "shuffle=False"
            )
        return _Sampler(self)

    @property
    def batch_sampler(self) -> _BatchSampler:
        return _BatchSampler(self)

    def collate_fn(self, samples: list[Any]) -> Batch:
        """The batch that `batch_sampler` is at."""
        if samples or self._fetch is None:
            raise UsageError(
                "a loader's collate_fn works only with its batch_sampler; iterate over the loader "
                "itself, or over DataLoader(loader, batch_size=None)"
            )
        return self._fetch()

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this first when it prepares a `DataLoader`, and keeps one that is."""
        frame = _callers.find("accelerate.accelerator", "Accelerator.prepare_data_loader")
        if frame is not None:
            from latentd._frameworks import _accelerate

            accelerator = frame.f_locals["self"]
            self._join_world()
            _accelerate.check_mesh(self, accelerator)
            if self._preparation is None:
                placement = frame.f_locals["device_placement"]
                self._preparation = _accelerate.Preparation(accelerator, placement)
                self._leave_ended_epoch()
        return self._preparation is not None

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, prepared: bool) -> None:
        """Accelerate only confirms what it was told."""

    @property
    def step(self) -> int:
        """How many batches of this epoch have been taken or skipped."""
        trained = self._trained()
        return super().step if trained is None else trained

    def __iter__(self) -> Iterator[Batch]:
        self._refuse_wrappers()
        self._meet_lightning()
        self._ended = None
        preparation = self._preparation
        if preparation is None:
            batches = super().__iter__()
            if self._repeats and _lightning.is_evaluating():  # As after the sanity check.
                self._repeats = 0
            return batches
        if self._was_left_in_order():
            self._move(self.epoch, 0, sought=False)
        ahead, trained = preparation.ahead, preparation.trained
        batches = super().__iter__()
        if ahead is not None:
            preparation.ahead, preparation.trained = ahead, trained
        return preparation.serve(self, batches)

    def set_epoch(self, epoch: int) -> None:
        if self._ended is not None and epoch == self._ended[0]:
            self._move(*self._ended, sought=True)
        super().set_epoch(epoch)

    def state_dict(self, step: int | None = None) -> State:
        preparation = self._preparation
        if step is None and preparation and preparation.trained and preparation.ahead is None:
            return super().state_dict(preparation.trained) | {"ends_epoch": True}
        if step is None:
            step = self._trained() or _lightning.trained_batches(self)
            saving = _callers.find("accelerate.checkpointing", "save_accelerator_state")
            if saving and self._was_left_in_order():
                step = 0
        return super().state_dict(step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._state_ends_epoch = "ends_epoch" in state
        if self._stream.request.KIND == "packs":
            _lightning.count_packs_again(self)
        if self._preparation is not None:
            self._leave_ended_epoch()

    def _trained(self) -> int | None:
        return None if self._preparation is None else self._preparation.trained

    def _was_left_in_order(self) -> bool:
        """After a `break` from a prepared loader that does not shuffle, as in a short validation,
        the next pass is meant to start again."""
        request, preparation = self._stream.request, self._preparation
        if preparation is None or preparation.is_serving or request.shuffle or request.follows:
            return False
        return not self._sought and 0 < self.step < len(self)

    def _move(self, epoch: int, step: int, *, sought: bool) -> None:
        super()._move(epoch, step, sought=sought)
        self._ended, self._state_ends_epoch = None, False
        if self._preparation is not None:
            self._preparation.ahead = self._preparation.trained = None

    def _leave_ended_epoch(self) -> None:
        """Accelerate's loops work out the epoch from the step, so they expect no empty pass."""
        follows, (epoch, step) = self._stream.request.follows, self._position()
        if self._sought and (self._state_ends_epoch if follows else step == len(self)):
            self.set_epoch(epoch + 1)
            self._ended = epoch, step

    def _meet_lightning(self) -> None:
        if (strategy := _lightning.strategy_for(self)) is not None:
            self._join_world()
            _lightning.check_mesh(self, strategy)

    def _join_world(self) -> None:
        """A framework shards a `DataLoader` that was made before its ranks had met."""
        request, epoch = self._stream.request, self.epoch
        is_alone = self._assumes_no_world and _mesh.world_size() > 1
        if not is_alone or request.follows or self._partitions is not None or self._sought:
            return
        place, timeout, converters = _mesh.locate(None, None, False, False), 600.0, []

        def finish(stream: Stream) -> None:
            converters.append(self._output.converters(stream, place, timeout))

        ranks = _mesh.members(None)
        meet = functools.partial(_rendezvous.meet, ranks, timeout)
        opener = StreamOpener(self.dataset, ranks, meet, False)
        stream = opener.run(lambda: (request, place), finish)
        self._stream.close()
        WorkerLoader.__init__(self, stream, self._output, place.mesh, None, converters[-1])
        self.set_epoch(epoch)

    def _refuse_wrappers(self) -> None:
        """Neither wrapper offers a way to ask, and both would silently train on the wrong rows."""
        fetcher = _callers.find("torch.utils.data._utils.fetch", "_IterableDatasetFetcher.__init__")
        wrapping = {} if fetcher is None else fetcher.f_locals
        is_batched = wrapping.get("dataset") is self and wrapping["auto_collation"]
        is_sharded = self.mesh.data[1] > 1 and _callers.find(
            "accelerate.data_loader", "IterableDatasetShard.", "DataLoaderDispatcher."
        )
        if not is_batched and not is_sharded:
            return
        collator = getattr(wrapping.get("collate_fn"), "__module__", None) or ""
        if _callers.find("transformers.trainer", "Trainer.") or collator.startswith(
            "transformers."
        ):
            raise UsageError(
                "this loader already gives each rank its batches, and Transformers' Trainer would "
                "batch and shard it again. Call latentd.hf.attach(trainer, train_loader, "
                "eval_loader), or use latentd.hf.Trainer"
            )
        if is_sharded:
            raise UsageError(
                "this loader already gives each rank its slice, and Accelerate would shard it "
                "again. Prepare the loader itself, and not a DataLoader around it"
            )
        # With batch_size=1, a collate_fn of the user's own is a way to transform each batch.
        size = _batch_size_around(self)
        if wrapping["collate_fn"] is default_collate or size not in (None, 1):
            raise UsageError(
                "this loader yields whole batches, and the DataLoader around it would batch them "
                "again. Iterate over the loader itself, or use DataLoader(loader, batch_size=None)"
            )


def _batch_size_around(loader: TorchLoader) -> int | None:
    """That of the `DataLoader` which is starting, unless this is a spawned worker."""
    frame = _callers.find(
        "torch.utils.data.dataloader", "DataLoader._get_iterator"
    ) or _callers.find(
        "torchdata.stateful_dataloader.stateful_dataloader", "StatefulDataLoader._get_iterator"
    )
    return None if frame is None else frame.f_locals["self"].batch_size


class _Sampler(DistributedSampler[int]):
    """Frameworks leave a `DataLoader` that has one of these unsharded."""

    def __init__(self, loader: TorchLoader) -> None:
        self._loader = loader
        self.rank, self.num_replicas = loader.mesh.data
        self.shuffle = loader._stream.request.shuffle

    def __len__(self) -> int:
        return len(self._loader) * (self._loader.batch_size or 1)

    def __iter__(self) -> Iterator[int]:
        raise UsageError("a loader's sampler has only set_epoch; batches have `sample_ids`")

    def set_epoch(self, epoch: int) -> None:
        _lightning.begin_epoch(self._loader, epoch)


class _OrderedSampler(_Sampler, SequentialSampler):
    pass


class _BatchSampler:
    """Counts an epoch's steps, for a `DataLoader` that is rebuilt to skip some of them.

    It names no samples. The loader's `collate_fn` seeks to the step, so skipping reads nothing.
    """

    even_batches = True

    def __init__(self, loader: TorchLoader) -> None:
        if _callers.find("accelerate.data_loader", "prepare_data_loader"):
            raise UsageError(
                "this loader already gives each rank its slice, and prepare_data_loader() would "
                "shard it again; use accelerator.prepare(loader)"
            )
        self._loader = loader
        self.batch_size, self.drop_last = loader.batch_size, loader.drop_last

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        loader, step = self._loader, 0
        batches: Iterator[Batch] | None = None

        def fetch() -> Batch:
            nonlocal batches
            if batches is None:
                if loader._ended is not None and step == loader._ended[1]:
                    raise StopIteration
                # A loaded state that is further on knows better than the user's arithmetic.
                if step > loader.step or not (loader._sought or loader._stream.request.follows):
                    if not loader._stream.request.follows and loader.step == len(loader):
                        loader.set_epoch(loader.epoch + 1)
                    loader.seek(step)
                batches = iter(loader)
            return next(batches)

        length = 0 if loader._stream.request.follows else len(self)
        loader._fetch = fetch
        try:
            while loader._stream.request.follows or step < length:
                yield []
                step += 1
            if batches is not None:
                next(batches, None)
            elif loader._ended is None:
                loader.set_epoch(loader.epoch + 1)
        finally:
            if loader._fetch is fetch:
                loader._fetch = None
