"""Copying between stored datasets and locations, in any direction.

A copy keeps no record of its progress. Parts are cut in the same way every time and are named by
their content, so a second run finds those that the first has uploaded.
"""

from __future__ import annotations

import json
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from latentd import _encoding
from latentd._dataset import Dataset
from latentd._errors import ConflictError, DamagedError, InvalidError, NotFoundError
from latentd._ffi import _arguments
from latentd._remote import format, objects, publishing, readers, recoding
from latentd._remote.dataset import RemoteDataset, options_for
from latentd._remote.format import Field
from latentd._remote.objects import Packer, Sample
from latentd._remote.readers import DatasetReader, LocationReader, Mark, Reader
from latentd._remote.staging import Published
from latentd._remote.storage import Storage, is_location
from latentd._source import Source
from latentd._tensors import _inputs
from latentd._transfer.reporting import bar

if TYPE_CHECKING:
    from latentd._cache import Cache
    from latentd._writer import Writer

_WRITE_BYTES = 4 << 20


def _needed(
    reader: Reader, find: Callable[[Any], Mark | None], target: str, shown: Any
) -> Iterator[Sample]:
    for sample in reader.samples():
        if (found := find(sample.key)) is not None:
            if sample.hash is None:
                sample.hash = objects.sample_hash(sample, reader.fields, reader.payload(sample))
            if found[0] != sample.hash:
                raise ConflictError(
                    f"{target!r} already has key {sample.key!r} with other bytes or meta; copy to "
                    "a new dataset, or remove the key there first"
                )
        if readers.is_fresh(found, sample.stamp):
            shown.update()
        else:
            yield sample


def _to_location(
    reader: Reader, published: Published, storage: Storage, shown: Any
) -> tuple[int, int]:
    manifest = published.manifest
    if manifest.size_limit:
        raise InvalidError(f"{storage.location!r} has a size limit, so only a writer can add to it")
    if reader.calibrations:
        manifest = publishing.fix_encodings(storage, manifest, reader.fields, reader.calibrations)
    publishing.check_fit(storage.location, manifest, reader.fields, objects.key_kind(reader.keys))
    pending, count, base = [], 0, published.manifest.part_count
    with publishing.Uploader(storage) as uploader:
        needed = _needed(reader, published.find, storage.location, shown)
        for samples in objects.split(needed, objects.part_bytes()):
            published.check_open_to(sample.key for sample in samples)
            index = uploader.start(Packer(reader.fields, samples, reader.payload, manifest.layout))
            pending.append(publishing.Pending(index, base))
            count += len(samples)
            shown.update(len(samples))
    return publishing.publish(storage, manifest, pending).version, count


def _tensors(
    fields: Sequence[Field], sample: Sample, payload: Iterable[memoryview]
) -> tuple[list[Any], Any]:
    """A sample as it was written: with zeros for the rows that its mask left out, and that mask."""
    tensors = list(objects.tensors_of(fields, sample, payload).values())
    if not sample.kept:
        return tensors, None
    runs = list(zip(sample.kept[::2], sample.kept[1::2], strict=True))
    mask = np.zeros(sum(runs[-1]), np.bool_)
    for first, count in runs:
        mask[first : first + count] = True
    for number, tensor in enumerate(tensors):
        if tensor.ndim:
            tensors[number] = np.zeros((len(mask), *tensor.shape[1:]), tensor.dtype)
            tensors[number][mask] = tensor
    return tensors, mask


def _write(writer: Writer, reader: Reader, samples: Sequence[Sample]) -> None:
    written = []
    for sample in samples:
        payload = reader.payload(sample)
        try:
            written.append(_tensors(reader.fields, sample, payload))
        except (ValueError, MemoryError) as error:
            raise DamagedError(f"the shape or mask of {sample.key!r} is damaged: {error}") from None
    keys = [sample.key for sample in samples]
    prepared = _inputs.prepare(
        {field.name: [own[n] for own, _ in written] for n, field in enumerate(reader.fields)},
        keys,
        [_arguments.JsonText(sample.meta) if sample.meta else None for sample in samples],
        [mask for _, mask in written] if samples[0].kept else None,
        batched=True,
        replace=False,
    )
    prepared.samples.stamps = b"".join(sample.stamp for sample in samples)
    losses = [sample.losses for sample in samples]
    prepared = _encoding.as_encoded(prepared, reader.calibrations, losses)
    with writer._settled() as address:
        writer._store(address, prepared, keys)


def _to_dataset(
    reader: Reader, cache: Cache, name: str, fingerprint: Any, shown: Any
) -> tuple[int, int]:
    with cache.writer(name, fingerprint, allow_nonfinite=True) as writer:
        before, count = cache.show(name), 0
        find: Callable[[Any], Mark | None] = {}.get
        if before["samples"] or before["uncommitted"]:
            find = partial(readers.find, cache.dataset(name, writer.commit()))
        for samples in objects.split(_needed(reader, find, name, shown), _WRITE_BYTES, check=False):
            for masked in (False, True):
                if alike := [sample for sample in samples if bool(sample.kept) == masked]:
                    _write(writer, reader, alike)
            count += len(samples)
            shown.update(len(samples))
        return writer.commit(), count


def _encodings_at(cache: Cache, target: Any, options: Any) -> _encoding.Calibrations | None:
    """None unless the target has its fields already."""
    if is_location(target):
        storage = cache._storage(target, options)
        fields = getattr(format.newest_manifest(storage), "fields", ())
        return format.read_calibrations(storage, fields) if fields else None
    with suppress(NotFoundError):
        return _encoding.stored_in(cache, target) if cache.show(target)["fields"] else None
    return None


def _fingerprint(dataset: Dataset) -> Any:
    each = [side.fingerprint for side in dataset._sides()]
    return {"join": each} if len(each) > 1 and any(each) else each[0]


def _layout(dataset: Dataset) -> str:
    left = dataset._sides()[0]
    return left._attachment.origin.layout if isinstance(left, RemoteDataset) else "rows"


def copy(
    cache: Cache,
    source: Any,
    target: Any,
    *,
    fields: Iterable[str] | None = None,
    keys: Iterable[Any] | None = None,
    encoding: _encoding.Option = None,
    calibration: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    layout: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Gives the target's name and version, and how many samples it lacked; or an estimate."""
    request = _encoding.requested(encoding, calibration, may_be_plain=True)
    names = None if fields is None else _arguments.listed("fields", fields)
    if keys is not None:
        keys = [_arguments.plain_key(key) for key in _arguments.listed("keys", keys)]
    if layout is not None and not is_location(target):
        raise InvalidError(f"only a location has a layout, and {reprlib.repr(target)} is a name")
    reader: Reader
    if isinstance(source, Source) and not isinstance(source, Dataset):
        raise InvalidError(
            "a mixture, or a repeated dataset, is only a way of serving; copy each of its datasets"
        )
    if not isinstance(source, Dataset) and is_location(source):
        origin = cache._storage(source, storage_options)
        manifest = publishing.existing(origin)
        if not manifest.version:
            raise NotFoundError(f"nothing is published at {origin.location!r} yet")
        reader = LocationReader(origin, manifest, names, keys)
        fingerprint, its_layout = json.loads(manifest.fingerprint or "null"), manifest.layout
        if request or dry_run:
            given = options_for(cache, source, storage_options)
            dataset = cache.dataset(source, manifest.version, storage_options=given)
    else:
        dataset = source if isinstance(source, Dataset) else cache.dataset(source)
        source = dataset.name
        if dataset._cache.show(dataset._local_name)["mock"]:
            raise InvalidError(
                f"dataset {source!r} is a mock, which stores nothing; make it again instead"
            )
        reader = DatasetReader(dataset, names, keys)
        fingerprint, its_layout = _fingerprint(dataset), _layout(dataset)
    calibrations = _encodings_at(cache, target, storage_options)
    if calibrations is not None:
        _encoding.check_agrees(request, calibrations, str(target))
    else:
        calibrations = recoding.choose(reader, dataset, request) if request else reader.calibrations
    if dry_run:
        return recoding.estimate(reader, dataset, calibrations)
    if calibrations != reader.calibrations:
        reader = recoding.RecodingReader(reader, calibrations)
    with bar(f"copying {str(source)!r}", len(reader.keys), "sample", progress) as shown:
        if is_location(target):
            storage = cache._storage(target, storage_options)
            manifest = publishing.open_location(storage, fingerprint, layout, default=its_layout)
            published = Published(
                cache, storage, options_for(cache, target, storage_options), manifest
            )
            target = storage.location
            version, count = _to_location(reader, published, storage, shown)
        else:
            version, count = _to_dataset(reader, cache, target, fingerprint, shown)
    return {"name": target, "version": version, "samples": len(reader.keys), "copied": count}
