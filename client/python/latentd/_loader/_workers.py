"""A loader under `DataLoader` workers.

The daemon already reads ahead on its own threads, so more workers would gain nothing. The first
worker serves every batch, in order, and the others none. A worker has only a copy of the loader, so
the two keep their position in shared memory.
"""

import ctypes
import json
import multiprocessing.context
import multiprocessing.sharedctypes
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import get_worker_info

from latentd._batch import Batch
from latentd._errors import DataWarning, UsageError
from latentd._loader._loader import Loader
from latentd._loader._stream import State

_STATE_BYTES = 32 << 10


class _Shared(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("epoch", "step", "sought", "by_worker", "tag")),
        # torchdata loads a state in the worker alone, and it may name another version of the data.
        ("state", ctypes.c_char * _STATE_BYTES),
    ]


class WorkerLoader(Loader):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._share()

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        if worker is None:
            return super().__iter__()
        if self._spec.converters.delivery is not None or self._stream.request.follows:
            raise UsageError(
                "a DataLoader's worker cannot use CUDA, replicas='broadcast' or follow=True; "
                "the loader reads ahead by itself, so pass num_workers=0"
            )
        return self._begin_in_worker() if worker.id == 0 else iter(())

    def state_dict(self, step: int | None = None) -> State:
        if self._is_behind_a_worker():
            if step is None:
                raise UsageError(
                    "DataLoader workers read ahead, so pass the batches of this epoch that were "
                    "trained on as state_dict(step=...), or use num_workers=0"
                )
            self._load_the_workers_state()
        return super().state_dict(step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        worker = get_worker_info()
        if worker is not None and worker.id != 0:
            return
        tag = self._stream.tag()
        super().load_state_dict(state)
        if worker is None:
            self._shared.state = b""
            return
        if self._stream.tag() != tag:
            text = json.dumps(dict(state)).encode()
            if len(text) > _STATE_BYTES:
                raise UsageError(
                    f"a state of {len(text)} bytes is too large to pass between DataLoader "
                    "workers; use num_workers=0"
                )
            self._shared.state = text
        self._publish(*super()._position(), sought=True, by_worker=True)

    def __reduce__(self) -> tuple[Any, ...]:
        kind, arguments, state = super().__reduce__()
        if multiprocessing.context.get_spawning_popen() is not None:
            state |= {"_memory": self._memory, "_owner": self._owner}
        return kind, arguments, state

    def _share(self) -> None:
        self._memory, self._owner = multiprocessing.sharedctypes.RawValue(_Shared), os.getpid()
        self._publish(*super()._position(), sought=self._sought, by_worker=False)

    @property
    def _shared(self) -> Any:
        """A child that is no worker goes its own way, and must not move its parent."""
        if self._owner != os.getpid() and get_worker_info() is None:
            self._share()
        return self._memory

    def _publish(self, epoch: int, step: int, *, sought: bool, by_worker: bool) -> None:
        shared = self._shared
        shared.epoch, shared.step, shared.sought = epoch, step, sought
        shared.by_worker, shared.tag = by_worker, self._stream.tag()

    def _is_behind_a_worker(self) -> bool:
        return bool(self._shared.by_worker) and get_worker_info() is None

    def _load_the_workers_state(self) -> None:
        shared = self._shared
        if shared.tag != self._stream.tag() and shared.state:
            position, sought, text = (shared.epoch, shared.step), bool(shared.sought), shared.state
            shared.by_worker = False
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DataWarning)
                Loader.load_state_dict(self, json.loads(text))
            self._publish(*position, sought=sought, by_worker=True)

    def _position(self) -> tuple[int, int]:
        if not self._is_behind_a_worker():
            return super()._position()
        self._load_the_workers_state()
        shared = self._shared
        self._sought = bool(shared.sought)
        return shared.epoch, shared.step

    def _move(self, epoch: int, step: int, *, sought: bool) -> None:
        super()._move(epoch, step, sought=sought)
        if get_worker_info() is None:
            self._publish(epoch, step, sought=sought, by_worker=False)

    def _begin_in_worker(self) -> Iterator[Batch]:
        """torchdata asks for the state before the first batch, so the pass begins at once."""
        self._load_the_workers_state()
        shared = self._shared
        if shared.tag != self._stream.tag():
            raise UsageError(
                "a state with another dataset version or batch size was loaded after the workers "
                "started; make a new DataLoader"
            )
        self._move(shared.epoch, shared.step, sought=bool(shared.sought))
        batches = super().__iter__()
        epoch, step = self._position()
        # torchdata may drop an empty pass unread, and the next one must not be empty too.
        self._publish(epoch, step, sought=self._sought and step < len(self), by_worker=True)
        return self._publishing(batches)

    def _publishing(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self._publish(batch.epoch, batch.step + 1, sought=False, by_worker=True)
            yield batch
