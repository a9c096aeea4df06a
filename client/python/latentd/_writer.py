"""Writing samples."""

from __future__ import annotations

import ctypes as c
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from latentd import _encoding
from latentd._errors import (
    AccessError,
    ConflictError,
    Error,
    InvalidError,
    NotFoundError,
    UsageError,
)
from latentd._ffi import _arguments, _library
from latentd._ffi._arguments import Key, KeyLike
from latentd._ffi._handle import Handle
from latentd._ffi._library import lib
from latentd._tensors import _download, _inputs

if TYPE_CHECKING:
    from typing_extensions import Self

    from latentd._cache import Cache

Fields = Mapping[str, Any]

_holding: dict[int, object] = {}
"""What a writer's last flush needs. In a cycle, the collector would otherwise free that first."""


class Writer:
    """Adds samples to a dataset. Make one with `Cache.writer`.

    As a context manager it commits on a clean exit. After an exception it only flushes, so that
    the work is kept for the next commit. A refused write changes nothing.

    A call with GPU tensors only starts their download, and the next call of any kind stores them.
    If they are refused, that call raises, and does nothing else.
    """

    def __init__(self, handle: Handle, cache: Cache, name: str) -> None:
        self._handle, self._name = handle, name
        self._cache = cache
        self._pid = os.getpid()
        self._held: list[Callable[[Writer], None]] = []
        """The write whose download is under way, if there is one."""

    def add(
        self, fields: Fields, key: KeyLike | None = None, meta: Any = None, *, mask: Any = None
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
        keys: Iterable[KeyLike] | None = None,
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

    def replace(self, fields: Fields, key: KeyLike, meta: Any = None, *, mask: Any = None) -> None:
        """As `add`, but the key may have other bytes already. Committed versions keep those."""
        self._write(fields, [key], [meta], mask, batched=False, replace=True)

    def remove(self, key: KeyLike | Iterable[KeyLike]) -> None:
        """Leaves a sample, or several, out of the versions to come."""
        keys = _arguments.keys(_arguments.one_or_several("keys", key))
        with self._settled() as writer:
            _library.call(lib.latentd_remove, writer, c.byref(keys))

    @property
    def next_key(self) -> int:
        """The next automatic key. It counts flushed samples, so a rerun can go on from here."""
        with self._settled(nested=True) as writer:
            return self._next_key(writer)

    def flush(self) -> None:
        """Makes this writer's samples durable."""
        with self._settled() as writer:
            _library.call(lib.latentd_flush, writer)

    def commit(self) -> int:
        """Flushes, publishes what all writers have flushed, and returns the newest version."""
        version = c.c_uint64()
        with self._settled() as writer:
            _library.call(lib.latentd_commit, writer, c.byref(version))
        return version.value

    def finish(self) -> int:
        """Commits, and tells followers that no more will come. New keys are refused afterwards."""
        version = c.c_uint64()
        with self._settled() as writer:
            _library.call(lib.latentd_finish, writer, c.byref(version))
        return version.value

    def close(self) -> None:
        """Flushes and closes, without committing. If the flush fails, the writer stays open,
        unless its dataset was removed or is no longer this user's to write."""
        try:
            if self._is_ours():
                self.flush()
        except (AccessError, NotFoundError):
            self._handle.close()
            raise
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

    def __del__(self) -> None:
        # The library flushes a writer that is dropped, so it must have every sample by then.
        try:
            if self._held and self._is_ours():
                self.flush()
        finally:
            _holding.pop(id(self), None)

    def __repr__(self) -> str:
        return f"<latentd.Writer of {self._name!r}{', closed' * self._handle.closed}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise UsageError(
            "a writer cannot be pickled for another process; pass the cache, and open one there"
        )

    def _allow_nonfinite(self, allow: bool) -> None:
        with self._handle.exclusive() as writer:
            lib.latentd_writer_allow_nonfinite(writer, allow)

    def _encode(self, request: _encoding.Request | _encoding.Calibrations) -> None:
        listed = _encoding.structs(request)
        with self._handle.exclusive() as writer:
            _library.call(lib.latentd_writer_encode, writer, listed, len(listed))

    def _calibrations(self) -> _encoding.Calibrations:
        """Those that the dataset has by now."""
        return _encoding.stored_in(self._cache, self._name)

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
        keys = keys and [_arguments.without_path(key) for key in keys]
        if not _download.has_gpu_tensors([fields, mask]):
            prepared = _inputs.prepare(fields, keys, metas, mask, batched=batched, replace=replace)
            with self._settled() as writer:
                return self._store(writer, prepared, keys)

        count = _inputs.count_samples(fields, keys, batched=batched)
        frozen = None if metas is None else [_download.frozen_meta(meta) for meta in metas]
        download = _download.Download([fields, mask])
        with self._settled() as writer:
            first = self._next_key(writer)
            promised = list(range(first, first + count) if keys is None else keys)

            def store(owner: Writer) -> None:
                arrived, kept = download.wait()
                given = None if keys is None else promised
                try:
                    ready = _inputs.prepare(
                        arrived, given, frozen, kept, batched=batched, replace=replace
                    )
                    stored = owner._store(writer, ready, given)
                except (InvalidError, ConflictError) as error:
                    raise type(error)(
                        f"the write of keys {reprlib.repr(promised)} from the GPU is refused, and "
                        f"this call has done nothing: {error}"
                    ) from None
                if stored != promised:
                    raise ConflictError(
                        f"another writer took the automatic keys {reprlib.repr(promised)}, so "
                        f"their samples have the keys {reprlib.repr(stored)}"
                    )

            self._held.append(store)
            _holding[id(self)] = self._handle, self._held
        return list(promised)

    @contextmanager
    def _settled(self, *, nested: bool = False) -> Iterator[int]:
        """The library's writer, once it has any held write. Only a refusal drops that."""
        with self._handle.exclusive(nested=nested) as writer:
            if self._held and self._handle.users == 1 and self._is_ours():
                try:
                    self._held[0](self)
                except (InvalidError, ConflictError):
                    self._held.clear()
                    raise
                self._held.clear()
            yield writer

    def _has_staged(self) -> bool:
        """Whether it holds samples that `Cache.show` does not count."""
        return False

    def _next_key(self, writer: int) -> int:
        return int(lib.latentd_writer_next_key(writer))

    def _store(self, writer: int, prepared: _inputs.Prepared, keys: list[Any] | None) -> list[Key]:
        _library.call(lib.latentd_write, writer, c.byref(prepared.samples))
        _encoding.pass_on_warning(lib.latentd_writer_take_warning(writer))
        end = self._next_key(writer)
        return list(range(end - prepared.samples.count, end)) if keys is None else keys
