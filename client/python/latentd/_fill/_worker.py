"""One process's part in a fill: taking keys, encoding them, and writing the results."""

from __future__ import annotations

import ctypes as c
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from latentd import _encoding, _errors
from latentd._errors import EncodeError, Error, InvalidError
from latentd._ffi import _arguments, _library, _structs
from latentd._ffi._arguments import Key
from latentd._ffi._handle import Handle
from latentd._ffi._library import lib
from latentd._tensors import _download, _inputs
from latentd._writer import Fields, Writer

if TYPE_CHECKING:
    from latentd._dataset import Dataset

Encoder = Callable[[list[Any]], Iterable[Fields | tuple[Fields, Any]]]
Stamps = dict[Key, bytes | None]
"""The keys of a fill, in order, with their stamps."""

_WAIT_MS = 200


def _encoded(encode: Encoder, keys: list[Key]) -> list[Any]:
    named = f"key {keys[0]!r}" if len(keys) == 1 else "keys " + ", ".join(map(repr, keys[:64]))
    named += f" and {len(keys) - 64} more" if len(keys) > 64 else ""
    try:
        given = encode(list(keys))
        listable = isinstance(given, Iterable) and not isinstance(given, Mapping)
        results = list(given) if listable else None
    except Exception as cause:
        error = EncodeError(f"encode raised {cause!r} for {named}; all that was finished is kept")
        error.keys = keys
        raise error from cause
    # With one missing, the others could be stored under the wrong keys.
    if results is None or len(results) != len(keys):
        found = f"a {type(given).__name__}" if results is None else f"{len(results)} samples"
        raise InvalidError(
            f"encode gave {found} for {named}; it must give a list with a dict for each key"
        )
    return results


def with_metas(encode: Encoder, keys: list[Key]) -> list[tuple[Any, Any]]:
    return [
        result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        for result in _encoded(encode, keys)
    ]


class Encoding:
    """Calls `encode`, and writes its results."""

    def __init__(self) -> None:
        self._held: tuple[list[Key], list[Any], _download.Download] | None = None
        """The keys, meta and fields of the last call, while they come from the GPU."""

    def write(self, key: Key, fields: Fields, meta: Any) -> None:
        raise NotImplementedError

    def encode(self, encode: Encoder, keys: list[Key]) -> None:
        """Results on a GPU are stored after the next call, which their download overlaps."""
        pairs = with_metas(encode, keys)
        samples, metas = [fields for fields, _ in pairs], [meta for _, meta in pairs]
        if not _download.has_gpu_tensors(samples):
            self._store_held()
            self.store(keys, metas, samples)
            return
        held = keys, [_download.frozen_meta(meta) for meta in metas], _download.Download(samples)
        try:
            self._store_held()
        finally:
            self._held = held

    def _store_held(self) -> None:
        if self._held is not None:
            (keys, metas, download), self._held = self._held, None
            self.store(keys, metas, download.wait())

    def store(self, keys: list[Key], metas: list[Any], samples: list[Any]) -> None:
        """A sample that is refused does not cost the others of its call."""
        refusals: list[Error] = []
        for key, fields, meta in zip(keys, samples, metas, strict=True):
            try:
                self.write(key, fields, meta)
            except InvalidError as error:
                refusals.append(InvalidError(f"key {key!r} is refused: {error}"))
        if refusals:
            raise refusals[0]


class Work(Encoding):
    """The library's fill."""

    def __init__(self, writer: Writer, stamps: Stamps, patience: float) -> None:
        super().__init__()
        self.writer = writer
        self.keys = list(stamps)
        options = _structs.FillOptions(
            c.sizeof(_structs.FillOptions),
            _arguments.milliseconds(patience),
            c.pointer(_arguments.keys(self.keys)),
            _arguments.array(c.c_char_p, list(stamps.values())),
        )
        with writer._handle.exclusive() as address:
            fill = _library.call_for_address(lib.latentd_fill_open, address, c.byref(options))
        self._handle = Handle(fill, lib.latentd_fill_close, "fill")
        self._info = lib.latentd_fill_describe(fill).contents
        self.missing = np.frombuffer(c.string_at(self._info.missing, len(self.keys)), np.bool_)
        """For each key, whether this node needed it at the start."""

    @property
    def done(self) -> int:
        return int(self._info.done)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with closing(self._handle), suppress(*([] if kind is None else [Error])):
            self._store_held()

    def take(self, most: int) -> list[Key] | None:
        """Some keys to encode, none if others hold them all for now, or None at the end."""
        most = max(1, min(most, len(self.keys)))
        places, count, failure = (c.c_size_t * most)(), c.c_size_t(), _structs.Error()
        if self._held is not None:
            with self.writer._handle.exclusive():
                _library.call(
                    lib.latentd_fill_more, self._handle.address, most, places, c.byref(count)
                )
            if count.value:
                return [self.keys[place] for place in places[: count.value]]
            self._store_held()
        with self.writer._handle.exclusive():
            status = lib.latentd_fill_next(
                self._handle.address, most, _WAIT_MS, places, c.byref(count), c.byref(failure)
            )
        if status == _errors.END:
            return None
        if status:
            _library.fail(status, failure.message)
        return [self.keys[place] for place in places[: count.value]]

    def write(self, key: Key, fields: Fields, meta: Any) -> None:
        self.write_prepared(
            _inputs.prepare(fields, [key], [meta], None, batched=False, replace=True)
        )

    def write_prepared(self, prepared: _inputs.Prepared) -> None:
        with self.writer._handle.exclusive() as writer:
            _library.call(lib.latentd_fill_write, self._handle.address, c.byref(prepared.samples))
            _encoding.pass_on_warning(lib.latentd_writer_take_warning(writer))

    def finish(self, prune: bool) -> Dataset:
        with self.writer._handle.exclusive():
            address = _library.call_for_address(
                lib.latentd_fill_finish, self._handle.address, prune
            )
        return self.writer._cache._dataset_at(address)
