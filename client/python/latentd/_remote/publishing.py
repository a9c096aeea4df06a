"""Making a location, uploading parts, and publishing them.

A part's index is uploaded before its data, so that `gc` can tell an upload in progress. A version
is published by creating the next manifest, which only one writer can; the others look at what it
has added, and try the number after.
"""

from __future__ import annotations

import json
import os
import random
import reprlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from latentd._encoding import Calibration
from latentd._errors import ConflictError, DamagedError, InvalidError, NotFoundError
from latentd._ffi import _arguments
from latentd._remote import cursors, format, objects
from latentd._remote.format import Field, Manifest, PartIndex
from latentd._remote.objects import Packer
from latentd._remote.readers import PartReader
from latentd._remote.storage import Storage

if TYPE_CHECKING:
    from latentd._remote.staging import Staging

_MIN_SIZE_LIMIT = 32 << 20
_MAX_FINGERPRINT_BYTES = 1 << 20
_REQUESTS = 8


def existing(storage: Storage) -> Manifest:
    if (manifest := format.newest_manifest(storage)) is None:
        raise NotFoundError(f"there is no dataset at {storage.location!r}")
    return manifest


def _check_same(storage: Storage, manifest: Manifest, found: Manifest | None) -> None:
    if found is None or found.identity != manifest.identity:
        raise NotFoundError(f"the dataset at {storage.location!r} was removed")


def check_exists(storage: Storage, manifest: Manifest) -> None:
    _check_same(storage, manifest, format.read_manifest(storage, manifest.number))


def refreshed(storage: Storage, manifest: Manifest) -> Manifest:
    """The newest manifest of the same dataset."""
    newest = format.newest_manifest(storage, manifest) or manifest
    if newest is manifest:
        check_exists(storage, manifest)
    _check_same(storage, manifest, newest)
    return newest


def _create_next(storage: Storage, manifest: Manifest) -> Manifest | None:
    following = replace(manifest, number=manifest.number + 1, published_at=int(time.time()))
    created = storage.create(format.manifest_name(following.number), following.to_bytes())
    return following if created else None


def amend(storage: Storage, manifest: Manifest, change: Callable[[Manifest], Manifest]) -> Manifest:
    """Publishes a change that adds no part."""
    while (changed := change(manifest)) != manifest:
        if created := _create_next(storage, changed):
            return created
        manifest = refreshed(storage, manifest)
    return manifest


def _fingerprint_text(fingerprint: Any) -> str | None:
    if fingerprint is None:
        return None
    text = _arguments.json_text("the fingerprint", fingerprint)
    if not text.startswith(b"{") or len(text) > _MAX_FINGERPRINT_BYTES:
        raise InvalidError(
            f"the fingerprint must be a dict of at most 1 MiB, not {reprlib.repr(fingerprint)}"
        )
    return text.decode()


def _differences(stored: dict[str, Any], given: dict[str, Any]) -> str:
    def shown(values: dict[str, Any], name: str) -> str:
        return reprlib.repr(values[name]) if name in values else "not stated"

    return ", ".join(
        f"{name!r} is {shown(stored, name)} there and {shown(given, name)} here"
        for name in sorted(stored.keys() | given.keys())
        if stored.get(name, ...) != given.get(name, ...)
    )


def open_location(
    storage: Storage,
    fingerprint: Any = None,
    layout: str | None = None,
    size_limit: int | None = None,
    *,
    default: str = "rows",
) -> Manifest:
    """Makes the dataset if need be, and checks that it is the one that the writer means.

    `default` is a new dataset's layout."""
    if layout not in (None, *format.LAYOUTS):
        raise InvalidError(f'layout must be "rows" or "samples", not {reprlib.repr(layout)}')
    text = _fingerprint_text(fingerprint)
    limit = (
        0 if size_limit is None else _arguments.integer("size_limit", size_limit, _MIN_SIZE_LIMIT)
    )
    where = repr(storage.location)
    if (manifest := format.newest_manifest(storage)) is None:
        others = [name for name in storage.children() if name not in ("tmp/", "manifests/")]
        # Another writer may have made it, and uploaded, since we looked.
        if others and format.read_manifest(storage, 0) is None:
            raise ConflictError(
                f"{where} is no dataset and holds other things, such as {others[0]!r}; write to an "
                "empty or new folder"
            )
        first = Manifest(
            os.urandom(16), layout or default, text, limit, published_at=int(time.time())
        )
        created = storage.create(format.manifest_name(0), first.to_bytes())
        manifest = first if created else existing(storage)

    def agree(manifest: Manifest) -> Manifest:
        stored, given = json.loads(manifest.fingerprint or "{}"), json.loads(text or "{}")
        if text is not None and (differences := _differences(stored, given)):
            raise ConflictError(
                f"the dataset at {where} has another fingerprint: {differences}; write to another "
                "location, or remove this one"
            )
        if layout not in (None, manifest.layout):
            raise ConflictError(
                f"the dataset at {where} has the layout {manifest.layout!r}, not {layout!r}; leave "
                "`layout` out, or write to another location"
            )
        if limit and not manifest.size_limit and manifest.part_count:
            raise ConflictError(
                f"the dataset at {where} is not empty, so it cannot get a size limit"
            )
        return replace(manifest, size_limit=limit or manifest.size_limit)

    return amend(storage, manifest, agree)


def check_fit(
    location: str, known: Manifest | Staging, fields: Sequence[Field], key_kind: str | None
) -> None:
    def listed(fields: Sequence[Field]) -> str:
        return ", ".join(
            f"{f.name!r} (encoded, with calibration {f.calibration.hex()[:8]})"
            if f.calibration
            else f"{f.name!r} ({f.dtype}, {f.rank} axes)"
            for f in fields
        )

    if fields and known.fields and tuple(fields) != known.fields:
        raise ConflictError(
            f"the dataset at {location!r} has the fields {listed(known.fields)}, and these samples "
            f"{listed(fields)}; write them to another location"
        )
    if key_kind and known.key_kind and key_kind != known.key_kind:
        raise ConflictError(
            f"the dataset at {location!r} has {known.key_kind} keys, not {key_kind} keys"
        )


def fix_encodings(
    storage: Storage,
    manifest: Manifest,
    fields: tuple[Field, ...],
    calibrations: Mapping[str, Calibration],
) -> Manifest:
    """Gives a new dataset its fields before any part, so that all its writers encode alike. The
    manifest that it gives has another writer's, if that one was the first."""
    for each in () if manifest.fields else calibrations.values():
        storage.put(format.calibration_name(format.content_id(each.content)), each.content)
    return amend(storage, manifest, lambda found: replace(found, fields=found.fields or fields))


def _absent(storage: Storage, names: Iterable[str]) -> list[str]:
    listed = list(names)
    with ThreadPoolExecutor(8 * _REQUESTS) as pool:
        entries = pool.map(storage.stat, listed)
        return [name for name, entry in zip(listed, entries, strict=True) if entry is None]


class Uploader:
    """Uploads each part while the caller packs the next, so two are in memory at most."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._pool = ThreadPoolExecutor(_REQUESTS)
        self._running: list[Future[None]] = []

    def __enter__(self) -> Uploader:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None:
                self._wait()
        finally:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def start(self, packer: Packer) -> PartIndex:
        """Objects that an earlier run has stored are not packed or sent again."""
        put_index(self._storage, packer.index)
        if absent := _absent(self._storage, packer.index.data_names):
            packed = packer.objects()
            started = [self._pool.submit(self._storage.put, name, packed[name]) for name in absent]
            self._wait()
            self._running = started
        return packer.index

    def _wait(self) -> None:
        running, self._running = self._running, []
        for upload in running:
            upload.result()


def put_index(storage: Storage, index: PartIndex) -> None:
    storage.put(format.index_name(index.id), index.to_bytes())


def _without(storage: Storage, index: PartIndex, keys: set[Any], layout: str) -> PartIndex | None:
    """Uploads a part again, without some samples."""
    if not (kept := [sample for sample in objects.samples_of(index) if sample.key not in keys]):
        return None
    with Uploader(storage) as uploader:
        return uploader.start(
            Packer(index.fields, kept, PartReader(storage, index).payload, layout)
        )


@dataclass
class Pending:
    """A part that is uploaded and not published."""

    index: PartIndex | None
    """None once nothing of it is left to publish."""
    base: int
    """Its samples have been checked against so many of the published parts."""


def _hashes(index: PartIndex) -> Iterable[tuple[Any, bytes | None]]:
    yield from ((key, None) for key in index.removed.tolist())
    yield from (
        (key, index.hashes[16 * i : 16 * i + 16]) for i, key in enumerate(index.keys.tolist())
    )


def merge(storage: Storage, manifest: Manifest, pending: Sequence[Pending]) -> list[Any]:
    """Takes out of `pending` the keys that others have published since it was checked. Gives those
    of them whose bytes differ."""
    live = [(part, part.index) for part in pending if part.index is not None]
    for _, index in live:
        check_fit(storage.location, manifest, index.fields, index.key_kind)
    first = min((part.base for part, _ in live), default=manifest.part_count)
    if first >= manifest.part_count:
        return []
    ours = {key: (part.base, value) for part, index in live for key, value in _hashes(index)}
    theirs: dict[Any, bytes | None] = {}
    published = {}
    for other in format.read_indexes(storage, manifest, first):
        published[other.index.id] = other.number
        for key, value in _hashes(other.index):
            if key in ours and other.number >= ours[key][0]:
                theirs[key] = value
    taken = {key for key, value in theirs.items() if value and ours[key][1]}
    changed: list[PartIndex | None] = []
    for part, index in live:
        if published.get(index.id, -1) >= part.base:
            changed.append(None)
        elif taken.isdisjoint(index.keys.tolist()):
            changed.append(index)
        else:
            changed.append(_without(storage, index, taken, manifest.layout))
    for (part, _), left in zip(live, changed, strict=True):
        part.index, part.base = left, manifest.part_count
    return sorted(key for key in taken if theirs[key] != ours[key][1])


def conflict(location: str, keys: Sequence[Any]) -> ConflictError:
    return ConflictError(
        f"another writer has published the keys {reprlib.repr(keys)} at {location!r} with other "
        "bytes. Its samples stand, and this writer's others are published by the next commit. Give "
        "each writer keys of its own, or use `replace`"
    )


def publish(
    storage: Storage,
    manifest: Manifest,
    pending: Sequence[Pending],
    *,
    finish: bool = False,
    first_stands: bool = False,
) -> Manifest:
    """Makes one version of the parts, if that changes anything, and gives the newest manifest.

    Keys that others have published meanwhile are taken out of `pending`. If their bytes differ,
    that is a ConflictError, unless `first_stands`."""
    checked: set[bytes] = set()
    opened, pause = manifest, 0.02
    while True:
        manifest = refreshed(storage, manifest)
        if manifest.finished and not opened.finished and any(p.index for p in pending):
            raise ConflictError(
                f"another writer has finished the dataset at {storage.location!r}, so its "
                "followers will not get these samples, which the next commit publishes for other "
                "loaders. Call finish only once all writers have committed"
            )
        if (keys := merge(storage, manifest, pending)) and not first_stands:
            raise conflict(storage.location, keys)
        parts = [part.index for part in pending if part.index is not None]
        if not parts and manifest.version and (manifest.finished or not finish):
            return manifest
        if not parts:
            parts = [objects.removal()]
            put_index(storage, parts[0])
        _check_stored(storage, [part for part in parts if part.id not in checked])
        checked.update(part.id for part in parts)
        following, lists = manifest.with_version(parts)
        for name, content in lists.items():
            storage.put(name, content)
        if finish and not manifest.finished:
            following = replace(following, finished=following.version)
        if created := _create_next(storage, following):
            return created
        time.sleep(random.SystemRandom().uniform(0, pause))
        pause = min(2 * pause, 2.0)


def _check_stored(storage: Storage, parts: Sequence[PartIndex]) -> None:
    names = [name for part in parts for name in (format.index_name(part.id), *part.data_names)]
    if absent := _absent(storage, names):
        raise DamagedError(
            f"cannot publish at {storage.location!r}: {absent[0]!r} was uploaded and is gone, as "
            "after a `gc` with too short a grace"
        )


def make_room(storage: Storage, manifest: Manifest, size: int, pause: Callable[[], None]) -> None:
    """Returns once `size` more bytes fit the size limit, or nothing is left to drop."""
    while True:
        manifest = refreshed(storage, manifest)
        first = manifest.dropped
        kept = format.read_listed(storage, manifest, first)
        excess = sum(part.size for part in kept) + size - manifest.size_limit
        if excess <= 0 or not kept:
            return
        needed, count = cursors.oldest_needed(storage), 0
        for number, part in enumerate(kept, 1):
            if part.version >= needed:
                break
            excess -= part.size
            count = number if part.version else count
            if part.version and excess <= 0:
                break
        if not count:
            pause()
        elif _create_next(storage, replace(manifest, dropped=first + count)):
            for part in passed(storage, kept[:count]):
                delete_all(storage, format.read_index(storage, part.index_id).data_names)


def passed(storage: Storage, dropped: Sequence[format.Listed]) -> Sequence[format.Listed]:
    """The dropped parts that may be deleted. A follower may have come as they were dropped."""
    needed = cursors.oldest_needed(storage) if dropped else 0
    ends = [number for number, part in enumerate(dropped, 1) if 0 < part.version < needed]
    return dropped[: max(ends, default=0)]


def delete_all(storage: Storage, names: Iterable[str]) -> None:
    with ThreadPoolExecutor(8 * _REQUESTS) as pool:
        list(pool.map(storage.delete, names))
