"""Writes a version of a dataset as the files that exported.py describes."""

from __future__ import annotations

import base64
import ctypes
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latentd._errors import ConflictError, Error, InvalidError, ProtocolError, StorageError
from latentd._tensors import _dtypes
from latentd._transfer.formats import exported
from latentd._transfer.listing import as_path, is_hidden
from latentd._transfer.reporting import bar, need

if TYPE_CHECKING:
    from latentd._cache import Cache
    from latentd._dataset import Dataset, _Sample

FILE_BYTES = 128 << 20
HEADER_BYTES = 4 << 20
"""Far below the library's limit, since a header takes many times its size in memory."""


def _entry(key: Any, sample: _Sample) -> dict[str, Any]:
    struct = sample.struct
    entry = {"key": key, "hash": bytes(struct.hash).hex()}
    if struct.meta:
        entry["meta"] = struct.meta.decode()
    if any(struct.stamp):
        entry["stamp"] = bytes(struct.stamp).hex()
    if struct.kept_runs:
        entry["kept"] = struct.kept[: 2 * struct.kept_runs]
    return entry


def _plain_hash(key: Any, sample: _Sample, parts: dict[str, Any]) -> str:
    """The one that a decoded sample has in a plain dataset."""
    from latentd._remote.format import Field
    from latentd._remote.objects import Sample, sample_hash

    fields = [Field(name, _dtypes.NAMES[part[2]], len(part[1])) for name, part in parts.items()]
    dims = [length for part in parts.values() for length in part[1]]
    described = Sample(key, dims, 0, meta=sample.struct.meta or b"")
    return sample_hash(described, fields, [part[0] for part in parts.values()]).hex()


def _groups(dataset: Dataset, decode: bool) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """The entries and tensors of each file."""
    entries: list[Any] = []
    parts: dict[str, Any] = {}
    size = header = 0
    for key in dataset.keys():
        sample = dataset._read(key, payload=True, encoded=not decode)
        own = {field: sample.parts(index) for index, field in enumerate(dataset.fields)}
        for field, part in own.items():
            parts[f"{len(entries)}/{field}"] = part
            size += len(part[0])
            header += len(field) + 100
        entries.append(_entry(key, sample))
        if decode:
            entries[-1]["hash"] = _plain_hash(key, sample, own)
        elif losses := sample.losses(len(dataset._calibrations)):
            entries[-1]["losses"] = losses
        header += len(str(entries[-1]))
        if size >= FILE_BYTES or header >= HEADER_BYTES:
            yield entries, parts
            entries.clear()
            parts.clear()
            size = header = 0
    if entries:
        yield entries, parts


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_file(path: Path, entries: list[Any], parts: dict[str, Any]) -> exported.File:
    library = need("safetensors")
    specs = {
        name: library.TensorSpec(
            dtype=_dtypes.NAMES[dtype],
            shape=shape,
            data_ptr=ctypes.addressof(buffer),
            data_len=len(buffer),
        )
        for name, (buffer, shape, dtype) in parts.items()
    }
    # The library puts a file that only its owner may read in the place of this one.
    path.touch()
    mode = path.stat().st_mode
    try:
        library.serialize_file(specs, path, {"samples": json.dumps(entries)})
    except library.SafetensorError as error:
        raise StorageError(f"cannot write {str(path)!r}: {error}") from None
    path.chmod(mode)
    _sync(path)
    digest = exported.sum_of(entry["hash"] for entry in entries)
    size = path.stat().st_size
    return exported.File(path.name, size, exported.checksum(path), len(entries), digest)


def _prepare(folder: Path, digest: str) -> None:
    """Only what an unfinished export of the same samples left may be written over."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in sorted(os.listdir(folder)):
        ours = exported.FILE_NAME.fullmatch(name)
        if not is_hidden(name) and not (ours and ours["digest"] == digest[:12]):
            raise ConflictError(
                f"cannot export to {str(folder)!r}, which holds {name!r}; name an empty folder"
            )


def _write(dataset: Dataset, folder: Path, decode: bool, progress: bool) -> dict[str, Any]:
    _prepare(folder, dataset.digest)
    files: list[exported.File] = []
    with bar(f"exporting {dataset.name!r}", len(dataset), "sample", progress) as shown:
        for entries, parts in _groups(dataset, decode):
            path = folder / exported.file_name(dataset.digest, len(files))
            files.append(_write_file(path, entries, parts))
            shown.update(len(entries))
    digest = exported.sum_of(file.digest for file in files)
    if digest != dataset.digest and not decode:
        raise ProtocolError("this daemon is too old to export; upgrade it")
    index = {
        "format": exported.FORMAT,
        "name": dataset.name,
        "version": dataset.version,
        "digest": digest,
        "fingerprint": dataset.fingerprint,
        "samples": len(dataset),
        "fields": dataset.fields,
        "files": [dataclasses.asdict(file) for file in files],
    }
    if dataset._calibrations and not decode:
        index["format"] = exported.ENCODED_FORMAT
        index["calibrations"] = {
            name: base64.b64encode(each.content).decode()
            for name, each in dataset._calibrations.items()
        }
    draft = folder / f".{exported.INDEX}"
    draft.write_text(json.dumps(index, indent=1) + "\n")
    _sync(draft)
    draft.replace(folder / exported.INDEX)
    _sync(folder)
    return index


def export(
    cache: Cache,
    name: str,
    folder: str | os.PathLike[str],
    *,
    version: int | None = None,
    decode: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Writes a version, by default the newest, into a new or empty folder. Gives its index."""
    target = as_path("folder", folder)
    need("xxhash")
    dataset = cache.dataset(name, version)
    if cache.show(name)["mock"]:
        raise InvalidError(
            f"dataset {name!r} is a mock, which stores nothing; make it again where it is needed"
        )
    try:
        return _write(dataset, target, bool(decode and dataset._calibrations), progress)
    except OSError as error:
        if isinstance(error, Error):
            raise
        raise StorageError(f"cannot export to {str(target)!r}: {error.strerror}") from error
