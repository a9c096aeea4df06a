"""Attaches a location to this node's daemon: a read-only dataset there gets the whole index, with
the same versions, and asks this user's fetcher for the payload."""

from __future__ import annotations

import ctypes as c
import hashlib
import os
import re
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from latentd import _encoding
from latentd._errors import ConflictError, InvalidError, NotFoundError
from latentd._ffi import _arguments, _structs
from latentd._ffi._library import lib
from latentd._remote import credentials, format, hold
from latentd._remote.format import KeyArray, Manifest, Part, Texts
from latentd._remote.storage import Storage, normalize
from latentd._tensors import _dtypes

if TYPE_CHECKING:
    from latentd._cache import Cache

_KEEP_CACHE_SIZE = 2**64 - 1
# With one more index of the largest size, this stays within the 48 MiB of a call.
_BATCH_BYTES = 8 << 20
_STALLED_SECONDS = 10.0


@dataclass(frozen=True)
class Origin:
    """What never changes about a location."""

    location: str
    identity: bytes
    layout: str
    size_limit: int

    @property
    def local_name(self) -> str:
        """Each user has their own, so nobody gets bytes that another's credentials fetched."""
        digest = hashlib.sha256(repr((os.geteuid(), self.location, self.identity)).encode())
        readable = re.sub(r"[^\w.=-]+", ":", self.location, flags=re.ASCII).strip(":")
        return f"{readable[-180:].lstrip('.-')}@{digest.hexdigest()[:16]}"


class Attachment:
    """A cache's use of an attached location. It holds the fetcher until the cache is closed."""

    def __init__(self, cache: Cache, origin: Origin, options: Mapping[str, Any]) -> None:
        self.cache, self.origin, self.options = cache, origin, options
        self.name = origin.local_name
        self._storage: Storage | None = None
        self._manifest: Manifest | None = None
        self._hold: hold.Hold | None = None
        self._calibrations: _encoding.Calibrations = {}

    @classmethod
    def of(cls, cache: Cache, origin: Origin, options: Mapping[str, Any]) -> Attachment:
        attachment = cache._attachments.setdefault(origin.local_name, cls(cache, origin, options))
        cache._adopt(attachment)
        return attachment

    @property
    def storage(self) -> Storage:
        if self._storage is None:
            self._storage = Storage(self.origin.location, self.options, self.cache._timeout)
        return self._storage

    def hold_fetcher(self) -> None:
        store = self.cache._store
        socket = self.cache._socket or os.environ.get("LATENTD_SOCKET")
        # With the store's socket, the fetcher never starts a daemon that nobody needs.
        socket = os.path.join(store, "latentd.sock") if store else socket
        greeting = {
            "socket": socket and os.path.abspath(socket),
            "name": self.name,
            "location": self.origin.location,
            "size_limit": self.origin.size_limit,
            "options": self.options,
            "environment": credentials.environment(),
            "timeout": self.cache._timeout,
            "proven": self._manifest is not None,
        }
        old = self._hold
        if old is None or old.process != os.getpid() or old.greeting != greeting:
            self._hold = hold.Hold(greeting, replaces=old)
            weakref.finalize(self, self._hold.close)

    def close(self) -> None:
        if self._hold is not None:
            self._hold.close()

    def refresh(self) -> Manifest:
        """Attaches what has been published since. If that is nothing, it takes one request."""
        known = self._manifest
        manifest = format.newest_manifest(self.storage, known)
        if manifest is None or manifest.identity != self.origin.identity:
            raise ConflictError(
                f"the dataset at {self.origin.location} was removed after it was opened"
            )
        if manifest is not known:
            self._catch_up(manifest, _KEEP_CACHE_SIZE)
            self._manifest = manifest
        return manifest

    def dropped_version(self, manifest: Manifest) -> int:
        """The last version of which a size limit has deleted anything, or 0."""
        if not manifest.dropped:
            return 0
        parts = format.read_listed(self.storage, manifest, manifest.dropped - 1)
        return next(part.version for part in parts if part.version)

    def _count_parts(self, manifest: Manifest, cache_size: int) -> int:
        """Makes the local dataset if need be."""
        options = _structs.AttachOptions(
            c.sizeof(_structs.AttachOptions),
            self.origin.location.encode(),
            manifest.identity,
            None if manifest.fingerprint is None else manifest.fingerprint.encode(),
            cache_size,
        )
        parts = c.c_uint64()
        self.cache._handle.call(
            lib.latentd_attach, self.name.encode(), c.byref(options), c.byref(parts)
        )
        return parts.value

    def _catch_up(self, manifest: Manifest, cache_size: int) -> None:
        if self._count_parts(manifest, cache_size) >= manifest.part_count:
            return
        with self._turn(manifest) as known, ThreadPoolExecutor(1) as daemon:
            if known >= manifest.part_count:
                return
            adding = None
            for parts in _batches(format.read_indexes(self.storage, manifest, known)):
                if adding is not None:
                    adding.result()
                adding = daemon.submit(self._add, parts)
            if adding is not None:
                adding.result()

    @contextmanager
    def _turn(self, manifest: Manifest) -> Iterator[int]:
        """Lets one of a node's ranks fetch the indexes for all, and gives the parts that are there.

        Racing is safe, so nobody waits for a process that makes no progress.
        """
        address = hold.address_of("indexes", self.cache._socket, self.cache._store, self.name)
        known, deadline = -1, 0.0
        while True:
            with hold.bound(address) or nullcontext() as turn:
                if known < (known := self._count_parts(manifest, _KEEP_CACHE_SIZE)):
                    deadline = time.monotonic() + _STALLED_SECONDS
                if turn or known >= manifest.part_count or time.monotonic() > deadline:
                    yield known
                    return
            time.sleep(0.05)

    def _add(self, parts: list[Part]) -> None:
        buffers: list[Any] = []
        fields = next((part.index.fields for part in parts if part.index.count), ())
        tensors = [_structs.Tensor(f.name.encode(), _dtypes.CODES[f.dtype], f.rank) for f in fields]
        schema = _arguments.array(_structs.Tensor, tensors)
        structs = [_part_struct(part, c.addressof(schema), buffers) for part in parts]
        self._calibrations = self._calibrations or format.read_calibrations(self.storage, fields)
        encodings = _encoding.structs(self._calibrations)
        for struct in structs:
            struct.encodings, struct.encoding_count = c.addressof(encodings), len(encodings)
        pointers = _arguments.array(c.c_void_p, list(map(c.addressof, structs)))
        self.cache._handle.call(
            lib.latentd_add_parts, self.name.encode(), pointers, len(parts), c.byref(c.c_uint64())
        )


def _batches(parts: Iterable[Part]) -> Iterator[list[Part]]:
    batch: list[Part] = []
    size = 0
    for part in parts:
        index = part.index
        texts = (index.keys, index.removed, index.metas)
        size += 256 + 320 * len(index.fields) + 64 * index.count + index.dims.nbytes
        size += index.kept.nbytes + len(index.losses)
        size += sum(len(each.content) if isinstance(each, Texts) else each.nbytes for each in texts)
        batch.append(part)
        if size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _part_struct(part: Part, schema: int, buffers: list[Any]) -> _structs.Part:
    """It points into the index, and into what it adds to `buffers`."""
    index = part.index

    def address(array: Any) -> int | None:
        """Arrays lie anywhere in an index, and C needs them aligned."""
        if not len(array):
            return None
        buffers.append(array if array.flags.aligned else array.copy())
        return int(buffers[-1].ctypes.data)

    def keys(listed: KeyArray) -> int | None:
        if not len(listed):
            return None
        struct = _structs.Keys(len(listed))
        if isinstance(listed, Texts):
            struct.strings = c.cast(address(listed.pointers()) or 0, c.POINTER(c.c_char_p))
        else:
            struct.integers = c.cast(address(listed) or 0, c.POINTER(c.c_int64))
        buffers.append(struct)
        return c.addressof(struct)

    buffers.append(blocks := _arguments.array(c.c_uint64, list(index.block_bytes)))
    return _structs.Part(
        struct_size=c.sizeof(_structs.Part),
        extents=index.extents,
        number=part.number,
        ends_version=part.ends_version,
        finishes=part.finishes,
        field_count=len(index.fields),
        fields=schema,
        objects=b"".join(index.objects),
        block_bytes=c.addressof(blocks),
        keys=keys(index.keys),
        hashes=index.hashes,
        stamps=index.stamps or None,
        dims=address(index.dims),
        metas=address(index.metas.pointers(empty_is_null=True)) if index.metas.content else None,
        kept_runs=address(index.kept_runs),
        kept=address(index.kept),
        removed=keys(index.removed),
        losses=address(np.frombuffer(index.losses)),
    )


def _absent(storage: Storage) -> Exception:
    others = [name for name in storage.children() if name != "tmp/"]
    if not others or others == ["manifests/"]:
        return NotFoundError(f"there is no dataset at {storage.location}")
    return InvalidError(
        f"{storage.location} holds no dataset of latentd but other things, such as "
        f"{', '.join(map(repr, others[:3]))}; name the dataset's own folder, or see `import_`"
    )


def attach(
    cache: Cache,
    location: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None = None,
    *,
    cache_size: int | None = None,
    fetcher: bool = True,
    storage: Storage | None = None,
    manifest: Manifest | None = None,
) -> str:
    """Brings the local dataset of a location up to date, and gives its name.

    Without a `fetcher` it has everything but payload. A caller that has the `storage` and its
    newest `manifest` saves the requests for them.
    """
    options = credentials.plain(storage_options)
    size = _KEEP_CACHE_SIZE if cache_size is None else _arguments.integer("cache_size", cache_size)
    storage = storage or Storage(normalize(location), options, cache._timeout)
    if (manifest := manifest or format.newest_manifest(storage)) is None:
        absent = _absent(storage)
        # A writer may have made the dataset between the two requests.
        if (manifest := format.newest_manifest(storage)) is None:
            raise absent
    origin = Origin(storage.location, manifest.identity, manifest.layout, manifest.size_limit)
    attachment = Attachment.of(cache, origin, options)
    attachment._storage = storage
    attachment._catch_up(manifest, size)
    attachment._manifest = manifest
    if fetcher:
        attachment.origin, attachment.options = origin, options
        attachment.hold_fetcher()
    return attachment.name
