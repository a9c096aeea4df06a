"""A loader that is also a PyTorch `IterableDataset`, and behaves under `DataLoader` workers.

The daemon already reads ahead on its own threads, so more workers would gain nothing. The first
worker serves every batch, in order, and the others none. A worker has only a copy of the loader, so
the two keep their position in a few words of shared memory.
"""

from __future__ import annotations

import inspect
import multiprocessing.context
import multiprocessing.sharedctypes
import os
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from latentd._batch import Batch
from latentd._errors import UsageError
from latentd._loader import Loader
from latentd._stream import State


def _is_sharded_again() -> bool:
    """True under one of Accelerate's wrappers that split a dataset over the ranks. They offer no
    way to ask, and would silently train on a fraction of the rows."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_code.co_qualname.partition(".")[0]
        if frame.f_globals.get("__name__") == "accelerate.data_loader" and owner in (
            "IterableDatasetShard",
            "DataLoaderDispatcher",
        ):
            return True
        frame = frame.f_back
    return False


class _EpochSetter:
    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch


class TorchLoader(Loader, IterableDataset[Batch]):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._share()

    @property
    def sampler(self) -> _EpochSetter:
        """Lightning, like many training loops, announces each epoch with `sampler.set_epoch`."""
        return _EpochSetter(self)

    def __iter__(self) -> Iterator[Batch]:
        if self.mesh.data[1] > 1 and _is_sharded_again():
            raise UsageError(
                "this loader already gives each rank its slice, and Accelerate would shard it "
                "again. Iterate over the loader itself, not a prepared DataLoader; with "
                "Transformers, use latentd.hf.Trainer"
            )
        worker = get_worker_info()
        if worker is None:
            return super().__iter__()
        if self._origin.makers.delivery is not None or self._stream.request.follows:
            raise UsageError(
                "a DataLoader's worker can neither use CUDA nor broadcast or follow for its rank; "
                "the loader reads ahead by itself, so pass num_workers=0"
            )
        return self._serve_in_worker() if worker.id == 0 else iter(())

    def state_dict(self, step: int | None = None) -> State:
        if step is None and self._read_by_worker() and get_worker_info() is None:
            raise UsageError(
                "DataLoader workers read ahead, so pass the batches of this epoch that were "
                "trained on as state_dict(step=...), or use num_workers=0"
            )
        return super().state_dict(step)

    def __reduce__(self) -> tuple[Any, ...]:
        kind, arguments, state = super().__reduce__()
        spawning = multiprocessing.context.get_spawning_popen() is not None
        return (
            kind,
            arguments,
            state | {"_words": self._words, "_owner": self._owner} if spawning else state,
        )

    def _share(self) -> None:
        self._words, self._owner = multiprocessing.sharedctypes.RawArray("q", 5), os.getpid()
        self._publish(*super()._position(), sought=self._sought, by_worker=False)

    @property
    def _shared(self) -> Any:
        """A child that is no worker goes its own way, and must not move its parent."""
        if self._owner != os.getpid() and get_worker_info() is None:
            self._share()
        return self._words

    def _publish(self, epoch: int, step: int, *, sought: bool, by_worker: bool) -> None:
        self._shared[:] = [epoch, step, sought, by_worker, self._data_tag()]

    def _data_tag(self) -> int:
        return self._stream.tag()

    def _read_by_worker(self) -> bool:
        return bool(self._shared[3])

    def _position(self) -> tuple[int, int]:
        if not self._read_by_worker():
            return super()._position()
        epoch, step, sought, _, _ = self._shared
        self._sought = bool(sought)
        return epoch, step

    def _move(self, epoch: int, step: int, *, sought: bool) -> None:
        super()._move(epoch, step, sought=sought)
        if get_worker_info() is None:
            self._publish(epoch, step, sought=sought, by_worker=False)

    def _serve_in_worker(self) -> Iterator[Batch]:
        epoch, step, sought, _, tag = self._shared
        if tag != self._data_tag():
            raise UsageError(
                "a state of another version or size of step was loaded after the workers started; "
                "make a new DataLoader"
            )
        self._publish(epoch, step, sought=bool(sought), by_worker=True)
        epoch += step == len(self) and not sought
        for batch in super().__iter__():
            self._publish(batch.epoch, batch.step + 1, sought=False, by_worker=True)
            yield batch
        self._publish(epoch, len(self), sought=False, by_worker=True)
