"""One rank's stream of batches."""

from __future__ import annotations

import ctypes as c
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from latentd._errors import InvalidError
from latentd._ffi import _arguments, _library, _structs
from latentd._ffi._library import lib
from latentd._loader._request import Request
from latentd._tensors import _dtypes

if TYPE_CHECKING:
    from latentd._source import Source

State = dict[str, Any]
_NEVER = 2**64 - 1


class Stream:
    """The library's stream, with what is needed to open it again."""

    def __init__(self, dataset: Source, request: Request) -> None:
        self.own_dataset = dataset
        """What it was opened on."""
        self.saved_dataset = dataset
        """What the last state that it loaded was saved on."""
        self.switch_epoch: int | None = None
        """The first epoch that serves its own dataset again, if there is one."""
        self._loaded: State | None = None
        self.request = request
        self.follower = dataset._follower(request) if request.follows else None
        """At a location, what brings in new versions."""
        try:
            self.handle = request.open(dataset)
        except BaseException:
            if self.follower is not None:
                self.follower.close()
            raise
        self.fallback: str | None = None
        """Why its batches are copied with a blocking call, if they are."""
        self._bottleneck = "trainer"
        self._info = lib.latentd_stream_describe(self.handle.address).contents
        self._last_info = _structs.StreamInfo.from_buffer_copy(self._info)

    @property
    def dataset(self) -> Source:
        """That of the current epoch."""
        switched = self.switch_epoch is not None and self.has_switched(self.info().epoch)
        return self.own_dataset if switched else self.saved_dataset

    def has_switched(self, epoch: int) -> bool:
        return self.switch_epoch is not None and epoch >= self.switch_epoch

    def tag(self) -> int:
        """Equal in two copies of a stream if they serve the same batches in every epoch."""
        digest = int(self.saved_dataset.digest[:15], 16)
        switch = -1 if self.switch_epoch is None else self.switch_epoch
        return hash((digest, int(self.info().global_batch_size), switch))

    def info(self) -> _structs.StreamInfo:
        """A copy of the position and counters. After `close`, the last ones."""
        with self.handle.lock:
            if not self.handle.closed:
                self._last_info = _structs.StreamInfo.from_buffer_copy(self._info)
            return self._last_info

    def step_unlocked(self) -> int:
        """For the follower's thread, which has stopped before the stream is closed."""
        return int(self._info.step)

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
        with self.handle.exclusive() as stream, self.request.opening():
            _library.call(lib.latentd_seek, stream, epoch, step)
        if self.follower is not None:
            self.follower.moved(self)

    def save(self, step: int | None = None) -> State:
        at = _library.CURRENT_STEP if step is None else _arguments.integer("step", step)
        with self.handle.exclusive(nested=True) as stream:
            return dict(json.loads(_library.call_for_text(lib.latentd_stream_save, stream, at)))

    def save_before_switch(self, step: int) -> State:
        """A state on the loaded state's data, which the stream has left."""
        assert self._loaded is not None
        state = {name: self._loaded.get(name, value) for name, value in self.save().items()}
        parts = self.info().batches_per_step
        if step > (steps := state["steps"] * parts):
            raise InvalidError(f"there is no step {step} in an epoch of {steps}")
        state["step"], part = divmod(step, parts)
        return state | {"part": part, "parts": parts if part else 0} if "part" in state else state

    def load(self, state: Mapping[str, Any], *, any_selection: bool = False) -> None:
        if not isinstance(state, Mapping):
            raise InvalidError(
                f"a state is the dict from state_dict(), not a {type(state).__name__}"
            )
        text = _arguments.json_text("the state", dict(state))
        options = _structs.LoadOptions(
            c.sizeof(_structs.LoadOptions), self.request.on_new_data == "next_epoch", any_selection
        )
        with self.handle.exclusive() as stream, self.request.opening():
            _library.call(lib.latentd_stream_load_with, stream, text, c.byref(options))
        self._loaded = json.loads(text)
        switch = self.info().own_data_epoch
        self.switch_epoch = None if switch == _NEVER else switch
        if self.request.follows or state["digest"] == self.own_dataset.digest:
            self.saved_dataset = self.own_dataset
        elif state["digest"] != self.saved_dataset.digest:
            self.saved_dataset = self.own_dataset._as_of(state)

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
        if self.follower is not None:
            self.follower.release()

    def close(self) -> None:
        self.info()
        self.bottleneck()
        if self.follower is not None:
            self.follower.close()
        self.handle.close()

    def __reduce__(self) -> tuple[Any, ...]:
        info = self.info()
        return Stream, (self.own_dataset, self.request), (self._loaded, info.epoch, info.step)

    def __setstate__(self, saved: tuple[Any, ...]) -> None:
        *loaded, epoch, step = saved
        for state in filter(None, loaded):
            self.load(state, any_selection=True)  # The original has checked it.
        self.seek(epoch, step)
