"""Listing, verifying, cleaning and removing locations."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from latentd._errors import (
    AccessError,
    BusyError,
    ConflictError,
    DamagedError,
    Error,
    InvalidError,
    NotFoundError,
)
from latentd._ffi._library import lib
from latentd._remote import cursors, format, objects, publishing, readers, staging
from latentd._remote.attach import Origin
from latentd._remote.format import Manifest, Part
from latentd._remote.objects import Packer, Sample
from latentd._remote.publishing import Pending
from latentd._remote.readers import PartReader
from latentd._remote.storage import Storage
from latentd._remote.stores import Entry

if TYPE_CHECKING:
    from latentd._cache import Cache

_FOLDERS = ("data", "indexes", "lists", "calibrations", "tmp", "omissions", "cursors", "manifests")
_OURS = re.compile(
    r"(data|indexes|lists|calibrations|tmp|omissions)/[0-9a-f]{32}|manifests/[0-9]{20}"
)
_DELETED_TOGETHER = 1000
_DAMAGE_LISTED = 10_000


def _ours(storage: Storage, folder: str) -> list[Entry]:
    pattern = cursors.NAME if folder == "cursors" else _OURS
    return [entry for entry in storage.list(folder) if pattern.fullmatch(entry.name)]


def _summary(storage: Storage) -> dict[str, Any] | None:
    try:
        if (manifest := format.newest_manifest(storage)) is None:
            return None
        kept = format.read_listed(storage, manifest, manifest.dropped)
    except Error as error:
        return {"name": storage.location, "error": str(error)}
    return {
        "name": storage.location,
        "version": manifest.version,
        "layout": manifest.layout,
        "parts": len(kept),
        "stored_bytes": sum(part.size for part in kept),
        "committed_at": manifest.published_at,
    }


def listing(storage: Storage, options: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    """The dataset at a location, or else those directly under it."""
    children = [name for name in storage.children() if name.endswith("/") and name.isprintable()]
    if "manifests/" in children and (own := _summary(storage)):
        return [own]
    places = [Storage(f"{storage.location}/{name}", options, storage.timeout) for name in children]
    with ThreadPoolExecutor(8) as pool:
        return [found for found in pool.map(_summary, places) if found]


class _Audit:
    """Reads every kept part, and checks its pages and its samples' hashes."""

    def __init__(self, storage: Storage, manifest: Manifest, repair: bool, drop_unreadable: bool):
        self._storage, self._manifest = storage, manifest
        self._repair, self._drop_unreadable = repair, drop_unreadable
        self.samples = self.bytes = self.count = self.old = self.unreadable = 0
        self.listed: list[dict[str, Any]] = []
        self.dropped: list[Any] = []
        self.rewritten: list[format.PartIndex] = []
        self.useless: list[str] = []

    def check(self, part: Part, live: list[bool], version: int) -> None:
        index = part.index
        samples = objects.samples_of(index)
        self.samples += len(samples)
        self.bytes += sum(sample.size for sample in samples)
        reader = None
        try:
            reader = PartReader(self._storage, index)
            causes = [self._cause(reader, sample) for sample in samples]
        except (NotFoundError, DamagedError) as error:
            causes = [str(error)] * len(samples)
        if not any(causes):
            return
        current = [
            pair for pair, kept in zip(zip(samples, causes, strict=True), live, strict=True) if kept
        ]
        damaged = [(sample.key, cause) for sample, cause in current if cause]
        self.count += len(damaged)
        self.old += sum(map(bool, causes)) - len(damaged)
        self.unreadable += len(damaged) if reader is None else 0
        for key, cause in damaged[: _DAMAGE_LISTED - len(self.listed)]:
            self.listed.append({"key": key, "version": version, "error": cause})
        if not self._repair or (reader is None and not self._drop_unreadable):
            return
        self.dropped += [key for key, _ in damaged]
        # Loaders fetch whole extents, so the intact samples must leave the damaged object too.
        if reader is not None and (intact := [sample for sample, cause in current if not cause]):
            with publishing.Uploader(self._storage) as uploader:
                packer = Packer(index.fields, intact, reader.payload, self._manifest.layout)
                self.rewritten.append(uploader.start(packer))
        elif all(causes):
            # The same samples would get the same names again, and be taken for uploaded.
            self.useless += index.data_names

    @staticmethod
    def _cause(reader: PartReader, sample: Sample) -> str | None:
        try:
            found = objects.sample_hash(sample, reader.index.fields, reader.payload(sample))
        except DamagedError as error:
            return str(error)
        return None if found == sample.hash else "its bytes do not have the hash in its index"


def verify(storage: Storage, repair: bool, drop_unreadable: bool) -> dict[str, Any]:
    manifest = publishing.existing(storage)
    if repair and manifest.size_limit:
        raise InvalidError(f"{storage.location!r} has a size limit, so it cannot be repaired")
    format.read_calibrations(storage, manifest.fields)
    audit = _Audit(storage, manifest, repair, drop_unreadable)
    parts = readers.live_parts(storage, manifest)
    version = manifest.version + 1 - sum(part.ends_version for part, _ in parts)
    for part, live in parts:
        audit.check(part, live, version)
        version += part.ends_version
    if changes := [*objects.removals(audit.dropped), *audit.rewritten]:
        if publishing.refreshed(storage, manifest).version != manifest.version:
            raise ConflictError(
                f"a writer has published at {storage.location!r} meanwhile; repair it again"
            )
        for index in changes:
            publishing.put_index(storage, index)
        pending = [Pending(index, manifest.part_count) for index in changes]
        manifest = publishing.publish(storage, manifest, pending)
        publishing.delete_all(storage, audit.useless)
    return {
        "name": storage.location,
        "ok": audit.count == len(audit.dropped),
        "repaired": bool(changes),
        "unreadable_count": audit.unreadable,
        "dropped_count": len(audit.dropped),
        "version": manifest.version,
        "samples": audit.samples,
        "bytes": audit.bytes,
        "digest_ok": True,
        "damaged_count": audit.count,
        "damaged_in_old_versions": audit.old,
        "damaged": audit.listed,
    }


class _Needed:
    """The objects that kept versions and uploads in progress name."""

    def __init__(self, storage: Storage, grace: float) -> None:
        self._storage, self._manifest = storage, publishing.existing(storage)
        self.since = time.time() - grace
        self.published: set[str] = set()
        self.uploading: set[str] = set()
        self._parts = 0

    def update(self) -> None:
        """An index is stored before its data and before its manifest, so look in that order."""
        storage = self._storage
        recent = [entry.name for entry in _ours(storage, "indexes") if entry.modified > self.since]
        manifest = self._manifest = publishing.refreshed(storage, self._manifest)
        listed = format.read_listed(storage, manifest)
        gone = len(publishing.passed(storage, listed[: manifest.dropped]))
        self.published.update(format.list_name(identifier) for identifier in manifest.lists)
        self.published.update(
            format.calibration_name(field.calibration)
            for field in manifest.fields
            if field.calibration
        )
        self.published.update(format.index_name(part.index_id) for part in listed)
        for part in format.read_indexes(storage, manifest, max(gone, self._parts)):
            self.published.update(part.index.data_names)
        self._parts = manifest.part_count
        for name in set(recent) - self.published - self.uploading:
            self.uploading.add(name)
            with suppress(DamagedError):
                index = format.read_index(storage, bytes.fromhex(name.partition("/")[2]))
                self.uploading.update(index.data_names)

    def spares(self, entry: Entry) -> bool:
        is_recent = entry.modified > self.since and not entry.name.startswith("data/")
        return entry.name not in self.published and (is_recent or entry.name in self.uploading)

    def is_garbage(self, entry: Entry) -> bool:
        return entry.name not in self.published and not self.spares(entry)


def gc(storage: Storage, grace: float) -> dict[str, Any]:
    if isinstance(grace, bool) or not isinstance(grace, int | float) or not grace >= 0:
        raise InvalidError(f"grace must be a number of seconds, not {grace!r}")
    needed = _Needed(storage, grace)
    entries = [entry for folder in _FOLDERS[:-3] for entry in _ours(storage, folder)]
    left, removed = entries, list[Entry]()
    while left:
        # A writer that has started since may count on an object that was garbage until then.
        needed.update()
        garbage = [entry for entry in left if needed.is_garbage(entry)]
        now, left = garbage[:_DELETED_TOGETHER], garbage[_DELETED_TOGETHER:]
        publishing.delete_all(storage, [entry.name for entry in now])
        removed += now
    publishing.delete_all(storage, cursors.expired(storage))
    return {
        "name": storage.location,
        "removed_objects": len(removed),
        "removed_bytes": sum(entry.size for entry in removed),
        "spared_bytes": sum(entry.size for entry in entries if needed.spares(entry)),
    }


def _remove_local(cache: Cache, location: str, manifest: Manifest, force: bool) -> None:
    """This node's index of the location, and what its writers have staged."""
    attached = Origin(location, manifest.identity, manifest.layout, manifest.size_limit).local_name
    prefix = staging.prefix_of(location, manifest)
    entries = [
        entry
        for entry in cache._report(lib.latentd_list_json)
        if entry["name"] == attached or entry["name"].startswith(prefix)
    ]
    if not force and any(entry.get("writers") or entry.get("streams") for entry in entries):
        raise BusyError(
            f"the dataset at {location!r} has loaders or writers on this node; close them, or "
            "force the removal"
        )
    for entry in entries:
        with suppress(NotFoundError, AccessError):
            cache.remove(entry["name"], force=True)
    if attachment := cache._attachments.pop(attached, None):
        attachment.close()


def remove(cache: Cache | None, storage: Storage, force: bool) -> None:
    """The first manifest goes last, so that a removal which was cut short can be run again."""
    if (first := format.read_manifest(storage, 0)) is None:
        raise NotFoundError(f"there is no dataset at {storage.location!r}")
    if cache is not None:
        _remove_local(cache, storage.location, first, force)
    last = format.manifest_name(0)
    for folder in reversed(_FOLDERS):
        names = [entry.name for entry in _ours(storage, folder) if entry.name != last]
        publishing.delete_all(storage, reversed(names))
    storage.delete(last)
    for folder in (*_FOLDERS, "") if storage.location.startswith("/") else ():
        with suppress(OSError):
            os.rmdir(os.path.join(storage.location, folder))
