"""A writer's unpublished work, which is durable on this node.

Samples are written to a stored dataset, a **stage**. A full stage is uploaded as a part while the
next one fills, and then deleted. A further dataset, the **journal**, records which parts have been
uploaded and which keys are to be removed. Whoever is a journal's only writer owns it and its
stages, so a writer that has died leaves them to the next.
"""

from __future__ import annotations

import copy
import hashlib
import json
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from latentd._errors import (
    BusyError,
    ConflictError,
    DamagedError,
    Error,
    InvalidError,
    NotFoundError,
    UsageError,
)
from latentd._ffi._library import lib
from latentd._remote import STAGING, format, hold, objects, publishing, readers
from latentd._remote.attach import attach
from latentd._remote.format import Field, Manifest
from latentd._remote.objects import Packer, Sample
from latentd._remote.publishing import Pending
from latentd._remote.readers import DatasetReader, Mark
from latentd._remote.storage import Storage

if TYPE_CHECKING:
    from latentd._cache import Cache
    from latentd._dataset import Dataset
    from latentd._tensors._inputs import Prepared
    from latentd._writer import Writer


class Published:
    """The keys of one manifest. The location is attached only once one must be looked up."""

    def __init__(
        self, cache: Cache, storage: Storage, options: Mapping[str, Any] | None, manifest: Manifest
    ) -> None:
        self._cache, self._storage, self._options = cache, storage, options
        self.manifest = manifest

    @cached_property
    def dataset(self) -> Dataset:
        """It has no fetcher, so it gives all but payload."""
        cache, storage, manifest = self._cache, self._storage, self.manifest
        name = attach(
            cache,
            storage.location,
            self._options,
            fetcher=False,
            storage=storage,
            manifest=manifest,
        )
        return cache._open(name, manifest.version)

    def find(self, key: Any) -> Mark | None:
        if self.manifest.key_kind != objects.key_kind([key]):
            return None
        if isinstance(key, int) and self.manifest.next_key <= key < 2**63 - 1:
            return None
        return readers.find(self.dataset, key)

    def check_open_to(self, keys: Iterable[Any]) -> None:
        for key in keys if self.manifest.finished else ():
            if self.find(key) is None:
                raise ConflictError(
                    f"the dataset at {self._storage.location!r} is finished, so its followers "
                    f"would never get the new key {key!r}; write it to another location"
                )


def prefix_of(location: str, manifest: Manifest) -> str:
    """Of the names of a location's journals and stages."""
    return f"{STAGING}{hashlib.sha256(location.encode() + manifest.identity).hexdigest()[:12]}:"


class _Journal:
    """JSON values by name, which change durably."""

    def __init__(self, cache: Cache, name: str, location: str) -> None:
        self._cache, self.name = cache, name
        # A daemon that has restarted counts no writers, and this address holds in one container.
        if (claim := hold.bound(hold.address_of(name))) is None:
            raise BusyError(f"dataset {name!r} has another writer")
        with ExitStack() as undo:
            self._claim = undo.enter_context(claim)
            self._writer = cache.writer(name, {"unpublished_at": location})
            undo.callback(self._writer._handle.close)
            shown = cache.show(name)
            if shown["writers"] > 1:
                raise BusyError(f"dataset {name!r} has another writer")
            undo.pop_all()
        self.owner: int = shown["owner"]
        self.values: dict[str, Any] = {}
        if shown["samples"] or shown["uncommitted"]:
            stored = cache.dataset(name, self._writer.commit())
            self.values = {
                str(key): json.loads(stored.read(key, "numpy")["json"].tobytes()) for key in stored
            }

    def change(self, values: Mapping[str, Any], removed: Sequence[str] = ()) -> None:
        for name, value in values.items():
            self._writer.replace(
                {"json": np.frombuffer(json.dumps(value).encode(), np.uint8)}, name
            )
            self.values[name] = value
        for name in removed:
            self._writer.remove(name)
            del self.values[name]
        self._writer.flush()

    def close(self, *, delete: bool) -> None:
        self._writer._handle.close()
        if delete:
            with suppress(Error):
                self._cache.remove(self.name)
        self._claim.close()


@dataclass
class _Stage:
    number: int
    base: int
    """Its keys were checked against so many published parts."""
    removed: set[Any] = field(default_factory=set)
    keys: set[Any] = field(default_factory=set)
    writer: Writer | None = None
    reader: DatasetReader | None = None
    samples: list[Sample] = field(default_factory=list)
    """Once it is full, those that change anything."""


class Staging:
    """With `eager`, each part is published as soon as it is uploaded."""

    def __init__(
        self,
        cache: Cache,
        storage: Storage,
        options: Mapping[str, Any] | None,
        manifest: Manifest,
        journal: _Journal,
        for_fill: bool,
    ) -> None:
        self._cache, self.storage, self.options = cache, storage, options
        self._manifest, self._journal, self._for_fill = manifest, journal, for_fill
        self.eager = for_fill or bool(manifest.size_limit)
        self.allow_nonfinite = False
        self._pid, self._closing = os.getpid(), threading.Event()
        self._upload: Future[None] | None = None
        self._thread: threading.Thread | None = None
        self._full: list[_Stage] = []
        self._pending: dict[str, list[Pending]] = {}
        """By their names in the journal."""
        self._owns_cache = False
        self.next_key = 0
        self.fields: tuple[Field, ...] = ()
        self.key_kind: str | None = None
        with self._explaining_loss():
            self._recover()

    @classmethod
    def open(
        cls,
        cache: Cache,
        storage: Storage,
        options: Mapping[str, Any] | None,
        manifest: Manifest,
        *,
        for_fill: bool,
    ) -> Staging:
        """Takes over what a writer has left on this node, if there is any."""
        cache = copy.copy(cache)  # A connection of its own, which is closed after all else.
        journal = None
        while journal is None:
            name = prefix_of(storage.location, manifest) + os.urandom(4).hex()
            with suppress(BusyError):
                journal = _Journal(cache, name, storage.location)
        staging = cls(cache, storage, options, manifest, journal, for_fill)
        try:
            if (left := next(staging._abandoned(), None)) is not None:
                staging.close()
                staging = left
        except BaseException:
            staging.close()
            raise
        staging._owns_cache = True
        return staging

    def _names(self, prefix: str) -> list[str]:
        """The rest of the names of our datasets that start so."""
        return [
            entry["name"].removeprefix(prefix)
            for entry in self._cache._report(lib.latentd_list_json)
            if entry["name"].startswith(prefix) and entry.get("owner") == self._journal.owner
        ]

    def _abandoned(self) -> Iterator[Staging]:
        location = self.storage.location
        prefix = prefix_of(location, self._manifest)
        for name in self._names(prefix):
            if ":" in name or prefix + name == self._journal.name:
                continue
            try:
                journal = _Journal(self._cache, prefix + name, location)
            except (BusyError, NotFoundError):
                continue
            try:
                # Its writer may have seen more parts than we have.
                manifest = publishing.refreshed(self.storage, self._manifest)
                other = Staging(
                    self._cache, self.storage, self.options, manifest, journal, self._for_fill
                )
            except BaseException:
                journal.close(delete=False)
                raise
            if other.is_empty:
                other.close()
            else:
                yield other

    @contextmanager
    def _explaining_loss(self) -> Iterator[None]:
        try:
            yield
        except DamagedError as error:
            raise DamagedError(
                f"{error}. To give up what this node has not published, run `latentctl rm "
                f"{self._journal.name}`, and the same for the names that start so"
            ) from None

    def _stage_name(self, stage: _Stage) -> str:
        return f"{self._journal.name}:{stage.number}"

    def _recover(self) -> None:
        values = self._journal.values
        staged = {int(name) for name in self._names(f"{self._journal.name}:")}
        numbers = sorted(staged | {int(name.split("/")[0]) for name in values})
        for name in [f"{number}/parts" for number in numbers if f"{number}/parts" in values]:
            self._pending[name] = [
                Pending(format.read_index(self.storage, bytes.fromhex(identifier)), base)
                for identifier, base in values[name]
            ]
        self._look_at(self._manifest)
        for number in numbers:
            stage = _Stage(number, self._manifest.part_count)
            if f"{number}/parts" in values:
                self._forget(stage, is_stored=number in staged)
                continue
            stage.removed = {key for name in self._removals(stage) for key in values[name]}
            if number in staged:
                stage.writer = self._cache.writer(self._stage_name(stage))
            self._close_stage(stage)
        self._stage = _Stage(max(numbers, default=0) + 1, self._manifest.part_count)

    def _look_at(self, manifest: Manifest) -> None:
        """From here on, keys are checked against this manifest and what is pending."""
        self.published = Published(self._cache, self.storage, self.options, manifest)
        self._changes: dict[Any, Mark | None] = {}
        self._note(manifest.fields, manifest.key_kind, manifest.next_key)
        for part in self._parts():
            if (index := part.index) is not None:
                self._note_part(index.fields, objects.samples_of(index), index.removed.tolist())

    def _note(self, fields: tuple[Field, ...], key_kind: str | None, next_key: int) -> None:
        self.fields, self.key_kind = self.fields or fields, self.key_kind or key_kind
        self.next_key = min(max(self.next_key, next_key), 2**63 - 1)

    def fix_encodings(self, fields: tuple[Field, ...], calibrations: Mapping[str, Any]) -> None:
        found = publishing.fix_encodings(self.storage, self._manifest, fields, calibrations)
        self._note(found.fields, None, 0)

    def look_for_fields(self) -> None:
        """Another writer may have given a new dataset its own."""
        if not self.fields:
            self._note(publishing.refreshed(self.storage, self._manifest).fields, None, 0)

    def _note_keys(self, fields: tuple[Field, ...], keys: Sequence[Any]) -> None:
        kind = objects.key_kind(keys)
        self._note(fields, kind, max(keys) + 1 if kind == "integer" else 0)

    def _note_part(
        self, fields: tuple[Field, ...], samples: Sequence[Sample], removed: Iterable[Any]
    ) -> None:
        self._changes |= dict.fromkeys(removed)
        self._changes |= {sample.key: (sample.hash or b"", sample.stamp) for sample in samples}
        self._note_keys(fields, [sample.key for sample in samples])

    def _parts(self) -> list[Pending]:
        return [part for parts in self._pending.values() for part in parts]

    def _removals(self, stage: _Stage) -> list[str]:
        return [
            name for name in self._journal.values if name.startswith(f"{stage.number}/removed/")
        ]

    @property
    def is_empty(self) -> bool:
        return not (self._full or self._journal.values or self._stage.keys)

    def _before(self, key: Any) -> Mark | None:
        return self._changes[key] if key in self._changes else self.published.find(key)

    def is_staged(self, key: Any) -> bool:
        return key in self._stage.keys

    def find(self, key: Any) -> Mark | None:
        """A key that is not in the current stage."""
        return None if key in self._stage.removed else self._before(key)

    def write(self, prepared: Prepared, fields: tuple[Field, ...], keys: Sequence[Any]) -> None:
        stage = self._stage
        if stage.writer is None:
            stage.writer = self._cache.writer(
                self._stage_name(stage), {"base": stage.base}, allow_nonfinite=self.allow_nonfinite
            )
        try:
            with stage.writer._settled() as address:
                stage.writer._store(address, prepared, list(keys))
        except (ConflictError, InvalidError) as error:
            message = str(error).replace(self._stage_name(stage), self.storage.location)
            raise type(error)(message) from None
        stage.keys.update(keys)
        self._note_keys(fields, keys)

    def remove(self, keys: Sequence[Any]) -> None:
        self._wait()
        stage = self._stage
        if elsewhere := [key for key in keys if self.find(key) is not None]:
            self._journal.change({f"{stage.number}/removed/{len(stage.removed)}": elsewhere})
            stage.removed.update(elsewhere)
        if stage.writer is not None and (staged := stage.keys.intersection(keys)):
            stage.writer.remove(staged)
            stage.keys -= staged

    def flush(self) -> None:
        if self._stage.writer is not None:
            self._stage.writer.flush()

    def _close_stage(self, stage: _Stage) -> None:
        """Lists the changes of a stage, and queues it."""
        samples, fields = [], self.fields
        if stage.writer is not None:
            dataset = self._cache.dataset(self._stage_name(stage), stage.writer.commit())
            stage.base = (dataset.fingerprint or {}).get("base", stage.base)
            stage.reader = DatasetReader(dataset)
            samples, fields = list(stage.reader.samples()), stage.reader.fields
        stage.samples = [
            sample
            for sample in samples
            if not readers.is_fresh(found := self._before(sample.key), sample.stamp)
            or (found and found[0]) != sample.hash
        ]
        stage.removed -= {sample.key for sample in samples}
        if stage.writer is not None:
            stage.writer.close()
        self._note_part(fields, stage.samples, stage.removed)
        self._full.append(stage)

    def _turn(self) -> None:
        """Starts the next stage, once only this one is left on disk."""
        self._wait()
        self._drain()
        if self._stage.writer is not None or self._stage.removed:
            if self.eager:
                self._look_at(self._manifest)
            self._close_stage(self._stage)
            self._stage = _Stage(self._stage.number + 1, self.published.manifest.part_count)

    def seal(self) -> None:
        """Has the current stage uploaded in the background."""
        self._turn()
        upload = self._upload = Future()

        def run() -> None:
            try:
                self._drain()
                upload.set_result(None)
            except BaseException as error:
                upload.set_exception(error)

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def _wait(self) -> None:
        if (upload := self._upload) is not None:
            upload.exception()
            self._upload = None
            upload.result()

    def _pause(self) -> None:
        if self._closing.wait(0.25):
            raise UsageError("the writer is closed")

    def _drain(self) -> None:
        while self._full:
            self._upload_stage(self._full[0])
            del self._full[0]
        if self.eager and self._pending:
            self._publish(finish=False)

    def _upload_stage(self, stage: _Stage) -> None:
        name = f"{stage.number}/parts"
        if name not in self._pending:
            publishing.check_exists(self.storage, self._manifest)
            if self._manifest.size_limit and stage.samples:
                size = format.stored_size(sum(sample.size for sample in stage.samples))
                publishing.make_room(self.storage, self._manifest, size, self._pause)
            indexes = objects.removals(stage.removed)
            for index in indexes:
                publishing.put_index(self.storage, index)
            if (reader := stage.reader) is not None:
                with publishing.Uploader(self.storage) as uploader:
                    for samples in objects.split(stage.samples, objects.part_bytes()):
                        packer = Packer(
                            reader.fields, samples, reader.payload, self._manifest.layout
                        )
                        indexes.append(uploader.start(packer))
            self._journal.change({name: [[index.id.hex(), stage.base] for index in indexes]})
            self._pending[name] = [Pending(index, stage.base) for index in indexes]
        self._forget(stage, is_stored=stage.reader is not None)

    def _forget(self, stage: _Stage, *, is_stored: bool) -> None:
        if is_stored:
            with suppress(NotFoundError):
                self._cache.remove(self._stage_name(stage), force=True)
        self._journal.change({}, self._removals(stage))

    def _publish(self, *, finish: bool) -> None:
        try:
            with self._explaining_loss():
                self._manifest = publishing.publish(
                    self.storage,
                    self._manifest,
                    self._parts(),
                    finish=finish,
                    first_stands=self._for_fill,
                )
        except ConflictError:
            self._journal.change(
                {
                    name: [[part.index.id.hex(), part.base] for part in parts if part.index]
                    for name, parts in self._pending.items()
                }
            )
            raise
        self._journal.change({}, list(self._pending))
        self._pending.clear()

    def publish(self, *, finish: bool = False, even_if_empty: bool = True) -> int:
        """Publishes this writer's work, and what writers that are gone have left on this node."""
        try:
            self._turn()
            self._drain()
            for other in self._abandoned():
                try:
                    other._drain()
                    if other._parts():
                        other._publish(finish=False)
                finally:
                    other.close()
            if self._pending or finish or (even_if_empty and not self._manifest.version):
                self._publish(finish=finish)
        except ConflictError:
            self.refresh()
            raise
        self.refresh()
        return self._manifest.version

    def refresh(self) -> None:
        if not self._full and self._stage.writer is None:
            self._manifest = publishing.refreshed(self.storage, self._manifest)
            self._look_at(self._manifest)
            self._stage.base = self._manifest.part_count

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        self._closing.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
        if self._stage.writer is not None:
            self._stage.writer._handle.close()
            if self.is_empty:
                with suppress(Error):
                    self._cache.remove(self._stage_name(self._stage))
        self._journal.close(delete=self.is_empty)
        if self._owns_cache:
            self._cache.close()
