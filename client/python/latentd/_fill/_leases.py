"""The library's fill: which keys are done, and which are this process's to make."""

from __future__ import annotations

import ctypes as c
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from latentd import _encoding, _errors
from latentd._ffi import _arguments, _library, _structs
from latentd._ffi._arguments import Key
from latentd._ffi._handle import Handle
from latentd._ffi._library import lib
from latentd._fill._failures import Omissions
from latentd._tensors import _inputs
from latentd._writer import Writer

if TYPE_CHECKING:
    from typing_extensions import Self

    from latentd._dataset import Dataset

Stamps = dict[Key, bytes | None]
"""The keys of a fill, in order, with their stamps."""

_WAIT_MS = 200


class Leases:
    def __init__(
        self,
        writer: Writer,
        stamps: Stamps,
        patience: float,
        *,
        skip_unwanted: bool = False,
        skip_failed: bool = False,
    ) -> None:
        self.writer = writer
        self.keys = list(stamps)
        options = _structs.FillOptions(
            c.sizeof(_structs.FillOptions),
            _arguments.milliseconds(patience),
            c.pointer(_arguments.keys(self.keys)),
            _arguments.array(c.c_char_p, list(stamps.values())),
            skip_unwanted,
            skip_failed,
        )
        with writer._handle.exclusive() as address:
            fill = _library.call_for_address(lib.latentd_fill_open, address, c.byref(options))
        self._handle = Handle(fill, lib.latentd_fill_close, "fill")
        self._info = lib.latentd_fill_describe(fill).contents
        self.missing = np.frombuffer(c.string_at(self._info.missing, len(self.keys)), np.bool_)
        """For each key, whether this node needed it at the start."""
        self.omitted = np.frombuffer(c.string_at(self._info.omitted, len(self.keys)), np.bool_)
        """Whether it was left out by then."""

    @property
    def done(self) -> int:
        return int(self._info.done)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._handle.close()

    def take(self, most: int) -> list[Key] | None:
        """Some keys to encode, none if others hold them all for now, or None at the end."""
        most = max(1, min(most, len(self.keys)))
        places, count, failure = (c.c_size_t * most)(), c.c_size_t(), _structs.Error()
        with self.writer._handle.exclusive():
            status = lib.latentd_fill_next(
                self._handle.address, most, _WAIT_MS, places, c.byref(count), c.byref(failure)
            )
        if status == _errors.END:
            return None
        if status:
            _library.fail(status, failure.message)
        return [self.keys[place] for place in places[: count.value]]

    def take_more(self, most: int) -> list[Key]:
        """It keeps the last ones too, and never waits."""
        most = max(1, min(most, len(self.keys)))
        places, count = (c.c_size_t * most)(), c.c_size_t()
        self._ask(lib.latentd_fill_more, most, places, c.byref(count))
        return [self.keys[place] for place in places[: count.value]]

    def write_prepared(self, prepared: _inputs.Prepared) -> None:
        with self.writer._handle.exclusive() as writer:
            _library.call(lib.latentd_fill_write, self._handle.address, c.byref(prepared.samples))
            _encoding.pass_on_warning(lib.latentd_writer_take_warning(writer))

    def omit(self, omissions: Omissions) -> None:
        messages = [message and message.encode() for message in omissions.values()]
        texts = _arguments.array(c.c_char_p, messages)
        self._ask(lib.latentd_fill_omit, self._places_of(omissions), texts, len(texts))

    def forget(self, keys: Iterable[Key]) -> None:
        places = self._places_of(keys)
        self._ask(lib.latentd_fill_forget, places, len(places))

    def finish(self, prune: bool) -> Dataset:
        address = c.c_void_p()
        self._ask(lib.latentd_fill_finish, prune, c.byref(address))
        return self.writer._cache._dataset_at(address.value or 0)

    @cached_property
    def _places(self) -> dict[Key, int]:
        return {key: place for place, key in enumerate(self.keys)}

    def _places_of(self, keys: Iterable[Key]) -> Any:
        return _arguments.array(c.c_size_t, [self._places[key] for key in keys])

    def _ask(self, function: Any, *arguments: Any) -> None:
        with self.writer._handle.exclusive():
            _library.call(function, self._handle.address, *arguments)
