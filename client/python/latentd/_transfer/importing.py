"""Stores a source's pieces, and skips those that an earlier run stored.

Each sample is stamped, as by a fill, with the state of the files that it came from. So the daemon
knows what is done, and there is no record of progress that could disagree with it.
"""

from __future__ import annotations

import os
import sqlite3
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from latentd import _encoding
from latentd._errors import ConflictError, DataWarning, Error, InvalidError, NotFoundError
from latentd._ffi._arguments import Key
from latentd._fill._leases import Leases
from latentd._remote import is_location
from latentd._remote.storage import normalize
from latentd._tensors import _inputs
from latentd._transfer.formats import detect, exported
from latentd._transfer.listing import Listing, as_path
from latentd._transfer.reporting import LeftOut, SourceError, bar, blame, need
from latentd._transfer.selection import Fields, Selection, Squeeze
from latentd._transfer.source import FileSet, Piece, Samples, Source

if TYPE_CHECKING:
    from latentd._cache import Cache, Layout
    from latentd._dataset import Dataset
    from latentd._remote.writing import LocationWriter
    from latentd._writer import Writer

_REMOVALS = 8192


class _SeenKeys:
    """The keys that an import has met, on disk so that memory does not grow with them."""

    def __init__(self) -> None:
        # Without a name, it is a temporary file that is gone when the process is.
        self._base = sqlite3.connect("")
        self._base.execute("CREATE TABLE met (key PRIMARY KEY) WITHOUT ROWID")
        self.count = 0

    def add(self, keys: Sequence[Key]) -> None:
        self._base.executemany("INSERT INTO met VALUES (?)", [(key,) for key in keys])
        self.count += len(keys)

    def __contains__(self, key: Key) -> bool:
        return bool(self._base.execute("SELECT 1 FROM met WHERE key = ?", (key,)).fetchone())

    def close(self) -> None:
        self._base.close()


@dataclass(frozen=True)
class _Target:
    """A stored dataset or a location."""

    cache: Cache
    name: Any
    layout: Layout | None
    options: Mapping[str, Any] | None
    encoding: _encoding.Request

    def show(self) -> dict[str, Any] | None:
        try:
            return self.cache.show(self.name, storage_options=self.options)
        except NotFoundError:
            return None

    def has_samples(self, writer: Writer) -> bool:
        shown = self.show()
        return writer._has_staged() or bool(shown and (shown["samples"] or shown["uncommitted"]))

    def open(self, version: int) -> Dataset:
        return self.cache.dataset(self.name, version, storage_options=self.options)

    @contextmanager
    def writing(self, fingerprint: Any, is_new: bool) -> Iterator[Writer]:
        """After a bad file, commits what came before it. Leaves no new dataset that is empty."""
        writer = self.cache.writer(
            self.name,
            fingerprint,
            allow_nonfinite=True,
            layout=self.layout,
            storage_options=self.options,
        )
        try:
            with writer:
                if self.encoding:
                    writer._encode(self.encoding)
                try:
                    yield writer
                except SourceError as error:
                    writer.flush()
                    if self.has_samples(writer):
                        version = writer.commit()
                        error.args = (
                            f"{error}. What was imported is kept, as version {version} of "
                            f"{self.name!r}; run this again once the file is fixed",
                        )
                    raise
        except BaseException:
            with suppress(Error):
                if is_new and not self.has_samples(writer):
                    self.cache.remove(self.name, storage_options=self.options)
            raise


def _followed(pieces: Iterable[Piece], shown: Any) -> Iterator[Piece]:
    """Shows progress, and checks each set of files once it has been read."""
    fileset: FileSet | None = None
    done = shown.n
    for piece in pieces:
        if fileset is not None and piece.fileset is not fileset:
            fileset.check_unchanged()
            done += fileset.size
        fileset = piece.fileset
        yield piece
        shown.update(min(done + int(piece.share * fileset.size), shown.total) - shown.n)
    if fileset is not None:
        fileset.check_unchanged()
    shown.update(shown.total - shown.n)


def _store(writer: Writer, piece: Piece, keys: Sequence[Key]) -> None:
    path = piece.fileset.files[0]
    with blame(path):
        samples = piece.load()
    is_export = samples.stamps is not None
    try:
        prepared = _inputs.prepare(
            samples.fields,
            list(keys),
            samples.metas,
            samples.mask,
            batched=True,
            replace=not is_export,
        )
        # This is the hash that a fill makes of a stamp.
        stamp = need("xxhash").xxh3_128_digest(piece.fileset.stamp)
        prepared.samples.stamps = samples.stamps or stamp * len(keys)
        with blame(path):
            prepared = _encoding.as_encoded(prepared, samples.calibrations, samples.losses)
        with writer._settled() as address:
            writer._store(address, prepared, list(keys))
    except (InvalidError, ConflictError) as error:
        where = f"sample {keys[0]!r}" if len(keys) == 1 else f"samples {keys[0]!r} to {keys[-1]!r}"
        raise SourceError(path, f"{where}: {error}") from None


def _chosen(piece: Piece, selection: Selection, left_out: LeftOut) -> Samples:
    samples = piece.load()
    try:
        return selection.apply(samples, left_out)
    except ValueError as error:
        # A tar has many samples, which need not be alike.
        raise ValueError(
            f"sample {piece.keys[0]!r}: {error}" if len(piece.keys) == 1 else error
        ) from None


def _own_keys(piece: Piece, seen: _SeenKeys, listing: Listing) -> Sequence[Key]:
    """Tars often start their keys again, so one that is taken gets its file's name in front."""
    keys, path = piece.keys, piece.fileset.files[0]
    with blame(path):
        if isinstance(key := keys[0], str) and key in seen:
            keys = [f"{listing.stem(path).removesuffix('.tar')}/{key}"]
            if keys[0] in seen:
                raise ValueError(f"it has the key {key!r} several times")
        seen.add(keys)
    return keys


def _drop_others(writer: Writer, dataset: Dataset, seen: _SeenKeys) -> None:
    others = [key for key in dataset.keys() if key not in seen]
    for first in range(0, len(others), _REMOVALS):
        writer.remove(others[first : first + _REMOVALS])
    warnings.warn(
        f"the source no longer has {len(others)} keys, such as {others[0]!r}, so the new version "
        f"of {dataset.name!r} leaves them out; the older versions still have them",
        DataWarning,
        stacklevel=2,
    )


def _import_source(
    target: _Target, listing: Listing, source: Source, selection: Selection, progress: bool
) -> int:
    path = os.fsencode(listing.path).decode(errors="backslashreplace")
    fingerprint = {"format": source.format, "imported_from": path} | source.fingerprint
    fingerprint |= selection.fingerprint
    name, before = target.name, target.show()
    unmet = before["samples"] + before["uncommitted"] if before else 0
    size = sum(os.path.getsize(file) for file in source.files if os.path.exists(file))
    with target.writing(fingerprint, before is None) as writer, closing(_SeenKeys()) as seen:
        with bar(f"importing {name!r}", size, "B", progress) as shown:
            for piece in _followed(source.pieces, shown):
                keys = _own_keys(piece, seen, listing)
                # Asking makes the daemon and us take turns, so it ends with the stored samples.
                if is_location(name):
                    stamp = piece.fileset.stamp
                    if all(cast("LocationWriter", writer)._has_fresh(key, stamp) for key in keys):
                        continue
                elif unmet > 0:
                    with Leases(writer, dict.fromkeys(keys, piece.fileset.stamp), 1) as leases:
                        unmet -= leases.done
                        if leases.done == len(keys):
                            continue
                load = partial(_chosen, piece, selection, listing.left_out)
                _store(writer, replace(piece, load=load), keys)
        if not seen.count:
            raise InvalidError(f"cannot import {str(listing.path)!r}: it has no samples of tensors")
        dataset = target.open(writer.commit())
        if len(dataset) > seen.count:
            _drop_others(writer, dataset, seen)
        return writer.commit()


def _import_export(target: _Target, export: exported.Export, progress: bool) -> int:
    """These samples bring their own stamps. They are stored in order, so an earlier run has left
    the first few, whose digest the export can tell."""
    name, before = target.name, target.show()
    taken = ConflictError(
        f"dataset {name!r} holds something other than the start of {str(export.path.parent)!r}; "
        "import under another name, or remove the dataset first"
    )
    if before and before["fingerprint"] and not export.fingerprint:
        raise taken
    with target.writing(export.fingerprint, before is None) as writer:
        stored = 0
        if before and target.has_samples(writer):
            stored = len(dataset := target.open(writer.commit()))
            if export.digest_of_first(stored) != dataset.digest:
                raise taken
        done = export.bytes_of_first(stored)
        with bar(f"importing {name!r}", export.size, "B", progress, done) as shown:
            for piece in _followed(export.pieces(stored), shown):
                _store(writer, piece, piece.keys)
        dataset = target.open(writer.commit())
    if dataset.digest != export.digest:
        raise ConflictError(
            f"dataset {name!r} has the digest {dataset.digest}, and the export {export.digest}; "
            "another writer has changed it, so import under another name"
        )
    return dataset.version


def import_path(
    cache: Cache,
    path: str | os.PathLike[str],
    name: str | os.PathLike[str],
    *,
    format: str | None = None,
    fields: Fields = None,
    squeeze: Squeeze = False,
    keep_masked: bool = False,
    encoding: _encoding.Option = None,
    calibration: Mapping[str, Any] | None = None,
    progress: bool = True,
    left_out: LeftOut | None = None,
    layout: Layout | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Makes a dataset from a file or a folder, or brings it up to date with them."""
    name = normalize(name) if is_location(name) else name
    target = _Target(
        cache, name, layout, storage_options, _encoding.requested(encoding, calibration)
    )
    selection = Selection(fields, squeeze)
    listing = Listing(as_path("path", path), left_out or LeftOut())
    need("xxhash")
    if export := None if format else exported.recognise(listing):
        listing.leave_out_all_but([export.path, *(listing.find(f.name) for f in export.files)])
        source = export.as_source()
    else:
        before = ((target.show() or {}).get("fingerprint") or {}).get("format")
        source = detect.recognise(listing, bool(keep_masked), format and str(format), str(before))
    # What is known already is said before the long wait, and the rest even after a bad file.
    listing.left_out.warn()
    try:
        if export and not selection.fingerprint and not target.encoding:
            version = _import_export(target, export, progress)
        else:
            version = _import_source(target, listing, source, selection, progress)
    finally:
        listing.left_out.warn()
    return target.open(version)
