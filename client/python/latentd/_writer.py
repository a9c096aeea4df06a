"""Writing samples."""

from __future__ import annotations

import ctypes as c
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from latentd import _arguments, _inputs, _library
from latentd._arguments import Key
from latentd._errors import Error, UsageError
from latentd._handle import Handle
from latentd._library import lib

if TYPE_CHECKING:
    from latentd._cache import Cache

Fields = Mapping[str, Any]


class Writer:
    """Adds samples to a dataset. Make one with `Cache.writer`.

    As a context manager it commits on a clean exit. After an exception it only flushes, so that
    the work is kept for the next commit. A refused write changes nothing.
    """

    def __init__(self, handle: Handle, cache: Cache) -> None:
        self._handle = handle
        self._cache = cache
        self._pid = os.getpid()

    def add(
        self, fields: Fields, key: Key | None = None, meta: Any = None, *, mask: Any = None
    ) -> Key:
        """Copies one sample, and returns its key: without `key`, the next integer.

        A key that is there with the same bytes is left alone; with other bytes it takes `replace`.
        Rows where `mask` is false are not stored.
        """
        keys = None if key is None else [key]
        return self._write(fields, keys, [meta], mask, batched=False, replace=False)[0]

    def add_batch(
        self,
        fields: Fields,
        keys: Iterable[Key] | None = None,
        meta: Iterable[Any] | None = None,
        *,
        mask: Any = None,
        replace: bool = False,
    ) -> list[Key]:
        """Copies several samples, all or none, and returns their keys.

        Each field, and the mask, is a tensor whose first axis counts the samples, or a list with a
        tensor for each.
        """
        listed_keys = None if keys is None else _arguments.listed("keys", keys)
        metas = (
            None
            if meta is None
            else _arguments.listed("meta, with one entry for each sample,", meta)
        )
        return self._write(fields, listed_keys, metas, mask, batched=True, replace=bool(replace))

    def replace(self, fields: Fields, key: Key, meta: Any = None, *, mask: Any = None) -> None:
        """As `add`, but the key may have other bytes already. Committed versions keep those."""
        self._write(fields, [key], [meta], mask, batched=False, replace=True)

    def remove(self, key: Key | Iterable[Key]) -> None:
        """Leaves a sample, or several, out of the versions to come."""
        keys = _arguments.keys(_arguments.one_or_several("keys", key))
        with self._handle.exclusive() as writer:
            _library.call(lib.latentd_remove, writer, c.byref(keys))

    @property
    def next_key(self) -> int:
        """The next automatic key. It counts flushed samples, so a rerun can go on from here."""
        with self._handle.exclusive(nested=True) as writer:
            return int(lib.latentd_writer_next_key(writer))

    def flush(self) -> None:
        """Makes this writer's samples durable."""
        with self._handle.exclusive() as writer:
            _library.call(lib.latentd_flush, writer)

    def commit(self) -> int:
        """Flushes, publishes what all writers have flushed, and returns the newest version."""
        version = c.c_uint64()
        with self._handle.exclusive() as writer:
            _library.call(lib.latentd_commit, writer, c.byref(version))
        return version.value

    def close(self) -> None:
        """Flushes and closes, without committing. If the flush fails, the writer stays open."""
        if self._is_ours():
            self.flush()
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None and self._is_ours():
                self.commit()
            elif self._is_ours():
                with suppress(Error):
                    self.flush()
        finally:
            self._handle.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise UsageError(
            "a writer cannot go to another process; pass the cache, and open one there"
        )

    def _allow_nonfinite(self, allow: bool) -> None:
        with self._handle.exclusive() as writer:
            lib.latentd_writer_allow_nonfinite(writer, allow)

    def _is_ours(self) -> bool:
        return not self._handle.closed and self._pid == os.getpid()

    def _write(
        self,
        fields: Fields,
        keys: list[Any] | None,
        metas: list[Any] | None,
        mask: Any,
        *,
        batched: bool,
        replace: bool,
    ) -> list[Key]:
        prepared = _inputs.prepare(fields, keys, metas, mask, batched=batched, replace=replace)
        with self._handle.exclusive() as writer:
            _library.call(lib.latentd_write, writer, c.byref(prepared.samples))
            end = lib.latentd_writer_next_key(writer)
        return list(range(end - prepared.samples.count, end)) if keys is None else keys
