"""One rank's stream of batches."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from latentd import _arguments, _dtypes, _library, _structs
from latentd._errors import InvalidError
from latentd._library import lib
from latentd._request import Request

if TYPE_CHECKING:
    from latentd._source import Source

State = dict[str, Any]


class Stream:
    """The library's stream, with what is needed to open it again."""

    def __init__(self, dataset: Source, request: Request) -> None:
        self.dataset = dataset
        self.request = request
        self.handle = request.open(dataset)
        self.fallback: str | None = None
        """Why its batches are copied with a blocking call, if they are."""
        self._bottleneck = "trainer"
        self._info = lib.latentd_stream_describe(self.handle.address).contents
        self._last_info = _structs.StreamInfo.from_buffer_copy(self._info)

    def info(self) -> _structs.StreamInfo:
        """A copy of the position and counters. After `close`, the last ones."""
        with self.handle.lock:
            if not self.handle.closed:
                self._last_info = _structs.StreamInfo.from_buffer_copy(self._info)
            return self._last_info

    def path_reason(self) -> str | None:
        with self.handle.lock:
            reason = None if self.handle.closed else self._info.path_reason
        return self.fallback or (reason.decode(errors="replace") if reason else None)

    def bottleneck(self) -> str:
        """After `close`, the last one."""
        with self.handle.lock:
            if not self.handle.closed:
                self._bottleneck = lib.latentd_stream_bottleneck(self.handle.address).decode()
            return self._bottleneck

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
            digest = self._info.digest.decode()
        info = self.info()
        if digest != self.dataset.digest and not self.request.follows:
            self.dataset = self.dataset._as_of(state)
        # A state may also have set these, and another process must open the same stream.
        if self.request.max_steps:
            self.request = dataclasses.replace(
                self.request, max_steps=info.steps // info.batches_per_step
            )
        if self.request.KIND == "packs" and not self.request.batch_size:
            self.request = dataclasses.replace(
                self.request, global_batch_size=info.global_batch_size
            )

    def plan(self) -> dict[str, Any]:
        with self.handle.exclusive(nested=True) as stream:
            return dict(json.loads(_library.call_for_text(lib.latentd_stream_plan_json, stream)))

    def fields(self) -> dict[str, str]:
        return {
            name: _dtypes.NAMES[code]
            for name, code in sorted(self.request.served(self.dataset).items())
        }

    def release_cursor(self) -> None:
        with self.handle.exclusive() as stream:
            _library.call(lib.latentd_stream_release_cursor, stream)

    def close(self) -> None:
        self.info()
        self.bottleneck()
        self.handle.close()

    def __reduce__(self) -> tuple[Any, ...]:
        info = self.info()
        return Stream, (self.dataset, self.request), (info.epoch, info.step)

    def __setstate__(self, position: tuple[int, int]) -> None:
        self.seek(*position)
