"""Whole samples, with their hashes, stamps and masks: from the daemon, or straight from objects."""

from __future__ import annotations

import math
import operator
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from latentd._encoding import Calibrations
from latentd._errors import DamagedError, InvalidError, NotFoundError
from latentd._ffi._library import lib
from latentd._remote import format, objects
from latentd._remote.format import Field, Manifest, Part, PartIndex
from latentd._remote.objects import Sample, Unpacker
from latentd._remote.storage import Storage
from latentd._tensors import _dtypes

if TYPE_CHECKING:
    from latentd._dataset import Dataset

_READ_BYTES = 16 << 20
_READERS = 16

Mark = tuple[bytes, bytes]
"""A sample's hash and stamp."""


def is_fresh(found: Mark | None, stamp: bytes) -> bool:
    return found is not None and stamp in (objects.NO_STAMP, found[1])


def find(dataset: Dataset, key: Any) -> Mark | None:
    with suppress(NotFoundError):
        sample = dataset._read(key, payload=False)
        return bytes(sample.struct.hash), bytes(sample.struct.stamp)
    return None


def download(storage: Storage, index: PartIndex, field: int) -> Unpacker:
    """One whole data object. Raises NotFoundError if it is missing."""
    name = format.data_name(index.objects[field])
    stored = objects.allocate(format.stored_size(int(index.sizes[field].sum())))

    def read(start: int) -> None:
        piece = stored[start : start + _READ_BYTES]
        piece[:] = storage.get(name, start, len(piece))

    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(read, range(0, len(stored), _READ_BYTES)))
    return Unpacker(index, field, stored, repr(f"{storage.location}/{name}"))


class PartReader:
    """Holds the objects of some fields of a part in memory."""

    def __init__(self, storage: Storage, index: PartIndex, fields: Iterable[int] | None = None):
        self.index = index
        self._places = {key: place for place, key in enumerate(index.keys.tolist())}
        numbers = range(len(index.fields)) if fields is None else fields
        with ThreadPoolExecutor(4) as pool:
            self._objects = list(pool.map(lambda field: download(storage, index, field), numbers))

    def payload(self, sample: Sample) -> list[memoryview]:
        return [data[self._places[sample.key]] for data in self._objects]


def live_parts(storage: Storage, manifest: Manifest) -> list[tuple[Part, list[bool]]]:
    """The kept parts, each with which of its samples the newest version has."""
    later: set[Any] = set()
    parts = []
    for part in reversed(list(format.read_indexes(storage, manifest, manifest.dropped))):
        keys = part.index.keys.tolist()
        parts.append((part, [key not in later for key in keys]))
        later.update(keys, part.index.removed.tolist())
    return parts[::-1]


class Reader:
    """Some fields of some samples of a version, as they are stored."""

    def __init__(
        self,
        name: str,
        stored: Sequence[Field],
        wanted: Sequence[str] | None,
        calibrations: Calibrations,
    ) -> None:
        names = [field.name for field in stored]
        if wanted is not None and not wanted:
            raise InvalidError("fields must name at least one field")
        if lacking := [field for field in wanted or () if field not in names]:
            raise NotFoundError(f"{name!r} has no field {lacking[0]!r}, only {reprlib.repr(names)}")
        self._name, self._stored = name, stored
        self._numbers = [n for n, field in enumerate(names) if wanted is None or field in wanted]
        self.fields = tuple(stored[number] for number in self._numbers)
        self.calibrations = {
            field.name: calibrations[field.name] for field in self.fields if field.calibration
        }
        self._loss_places = [
            2 * place + half
            for place, name in enumerate(field.name for field in stored if field.calibration)
            for half in range(2 * (name in self.calibrations))
        ]
        self.keys: list[Any] = []

    def samples(self) -> Iterator[Sample]:
        """With only some of the fields, they have no hash yet."""
        raise NotImplementedError

    def payload(self, sample: Sample) -> list[memoryview]:
        """It is quickest in the order of `samples`."""
        raise NotImplementedError

    def _choose(self, present: list[Any], wanted: Sequence[Any] | None) -> None:
        chosen = set(present if wanted is None else wanted)
        if lacking := chosen.difference(present):
            raise NotFoundError(
                f"{self._name!r} lacks {len(lacking)} of the keys, such as {next(iter(lacking))!r}"
            )
        self.keys = [key for key in present if key in chosen]

    @cached_property
    def _axes(self) -> list[slice]:
        ranks = [field.rank for field in self._stored]
        return [slice(sum(ranks[:n]), sum(ranks[: n + 1])) for n in self._numbers]

    @cached_property
    def _itemsizes(self) -> list[int]:
        return [field.itemsize for field in self.fields]

    def _narrowed(self, sample: Sample) -> Sample:
        shapes = [sample.dims[axes] for axes in self._axes]
        sample.size = sum(map(operator.mul, map(math.prod, shapes), self._itemsizes))
        if len(self.fields) < len(self._stored):
            sample.dims, sample.hash = [length for shape in shapes for length in shape], None
            sample.kept = sample.kept if sample.dims else ()
            sample.losses = sample.losses and [sample.losses[at] for at in self._loss_places]
        return sample


class DatasetReader(Reader):
    def __init__(
        self,
        dataset: Dataset,
        fields: Sequence[str] | None = None,
        keys: Sequence[Any] | None = None,
    ) -> None:
        self._dataset = dataset
        info = lib.latentd_dataset_describe(dataset._handle.address).contents
        stored = [
            Field(field.name.decode(), _dtypes.NAMES[field.dtype], field.rank)
            for field in info.fields[: info.field_count]
        ]
        calibrations = dataset._calibrations
        for place, field in enumerate(stored):
            if field.name in calibrations:
                stored[place] = format.encoded_field(field.name, calibrations[field.name].content)
        super().__init__(dataset.name, stored, fields, calibrations)
        self._choose(dataset.keys(), keys)
        self._is_join = info.is_join
        if drawn := [field.name for field in self.fields if field.name in dataset._drawn]:
            raise InvalidError(
                f"each sample of this join has several variants of field {drawn[0]!r}, and a copy "
                "holds one; copy each side, and join the copies with the same `on`"
            )

    def samples(self) -> Iterator[Sample]:
        for key in self.keys:
            found = self._dataset._read(key, payload=False, encoded=True)
            struct = found.struct
            tensors = struct.fields[: struct.field_count]
            kept = struct.kept[: 2 * struct.kept_runs]
            if self._is_join and any(t.rank and t.shape[0] != sum(kept[1::2]) for t in tensors):
                kept = []  # A stored sample's mask is for all its fields.
            yield self._narrowed(
                Sample(
                    key,
                    [length for tensor in tensors for length in tensor.shape[: tensor.rank]],
                    0,
                    None if self._is_join else bytes(struct.hash),
                    bytes(struct.stamp),
                    struct.meta or b"",
                    kept,
                    found.losses(len(self._dataset._calibrations)),
                )
            )

    def payload(self, sample: Sample) -> list[memoryview]:
        names = [field.name for field in self.fields]
        found = self._dataset._read(sample.key, payload=True, encoded=True, fields=names).by_name()
        return [memoryview(found[name][0]).cast("B") for name in names]


class LocationReader(Reader):
    def __init__(
        self,
        storage: Storage,
        manifest: Manifest,
        fields: Sequence[str] | None = None,
        keys: Sequence[Any] | None = None,
    ) -> None:
        calibrations = format.read_calibrations(storage, manifest.fields)
        super().__init__(storage.location, manifest.fields, fields, calibrations)
        self._storage = storage
        self._homes = {
            key: part.index
            for part, live in live_parts(storage, manifest)
            for key, is_live in zip(part.index.keys.tolist(), live, strict=True)
            if is_live
        }
        self._choose(list(self._homes), keys)
        self._homes = {key: self._homes[key] for key in self.keys}
        self._open: PartReader | None = None

    def samples(self) -> Iterator[Sample]:
        for index in dict.fromkeys(self._homes.values()):
            for sample in objects.samples_of(index):
                if self._homes.get(sample.key) is index:
                    yield self._narrowed(sample)

    def payload(self, sample: Sample) -> list[memoryview]:
        index = self._homes[sample.key]
        if self._open is None or self._open.index is not index:
            self._open = None  # So that two parts are never in memory.
            try:
                self._open = PartReader(self._storage, index, self._numbers)
            except NotFoundError as error:
                raise DamagedError(f"sample {sample.key!r} is lost: {error}") from None
        return self._open.payload(sample)
