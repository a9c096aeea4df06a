"""One rank's stream of batches."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from latentd import _arguments, _dtypes, _library
from latentd._errors import InvalidError
from latentd._library import lib
from latentd._rows import RowsRequest

if TYPE_CHECKING:
    from latentd._dataset import Dataset

State = dict[str, Any]


class Stream:
    """The library's stream, with what is needed to open it again."""

    def __init__(self, dataset: Dataset, request: RowsRequest) -> None:
        self.dataset = dataset
        self.request = request
        self.handle = request.open(dataset)
        self._info = lib.latentd_stream_describe(self.handle.address).contents
        self._last_info = _library.StreamInfo.from_buffer_copy(self._info)

    def info(self) -> _library.StreamInfo:
        """A copy of the position and counters. After `close`, the last ones."""
        with self.handle.lock:
            if not self.handle.closed:
                self._last_info = _library.StreamInfo.from_buffer_copy(self._info)
            return self._last_info

    def seek(self, epoch: int, step: int) -> None:
        with self.handle.exclusive() as stream:
            _library.call(lib.latentd_seek, stream, epoch, step)

    def save(self, step: int | None = None) -> State:
        at = _library.CURRENT_STEP if step is None else _arguments.integer("step", step)
        with self.handle.exclusive(nested=True) as stream:
            return dict(json.loads(_library.call_for_text(lib.latentd_stream_save, stream, at)))

    def load(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise InvalidError(
                f"a state is the dict from state_dict(), not a {type(state).__name__}"
            )
        text = _arguments.json_text("the state", dict(state))
        with self.handle.exclusive() as stream:
            _library.call(lib.latentd_stream_load, stream, text)
        if (version := self.info().version) != self.dataset.version:
            self.dataset = self.dataset._cache.dataset(self.dataset.name, version)
        if self.request.max_steps:
            self.request = dataclasses.replace(self.request, max_steps=self.info().steps)

    def fields(self) -> dict[str, str]:
        return {
            name: _dtypes.NAMES[code]
            for name, code in sorted(self.request.served(self.dataset).items())
        }

    def close(self) -> None:
        self.info()
        self.handle.close()

    def __reduce__(self) -> tuple[Any, ...]:
        info = self.info()
        return Stream, (self.dataset, self.request), (info.epoch, info.step)

    def __setstate__(self, position: tuple[int, int]) -> None:
        self.seek(*position)
