"""A writer of a location. It makes the checks that need more keys than the current stage has."""

from __future__ import annotations

import ctypes as c
import math
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from latentd import _encoding
from latentd._errors import ConflictError, InvalidError, NotFoundError, UsageError
from latentd._ffi import _arguments
from latentd._ffi._arguments import Key, KeyLike
from latentd._ffi._handle import Handle
from latentd._remote import format, objects, publishing, readers
from latentd._remote.format import Field
from latentd._remote.objects import Sample
from latentd._remote.staging import Staging
from latentd._remote.storage import Storage
from latentd._tensors import _dtypes
from latentd._tensors._inputs import Prepared
from latentd._writer import Writer

if TYPE_CHECKING:
    from latentd._cache import Cache

PUBLISH_SECONDS = 540.0
"""The longest that a fill keeps a sample before uploading it, which leaves a minute for that."""


def stamp_hash(stamp: bytes | None) -> bytes:
    return objects.NO_STAMP if stamp is None else format.content_id(stamp)


def _bytes_at(address: int, size: int) -> np.ndarray[Any, np.dtype[np.uint8]]:
    return np.frombuffer(memoryview((c.c_char * size).from_address(address)), np.uint8)


class _Write:
    """The samples of one call, as they will be stored."""

    def __init__(self, prepared: Prepared, keys: list[Key]) -> None:
        self._struct, (columns, self._masks, *_) = prepared.samples, prepared.owners
        self._columns = [columns[name] for name in sorted(columns)]
        calibrations = prepared.calibrations or {}
        self.fields = tuple(
            format.encoded_field(name, calibrations[name].content)
            if name in calibrations
            else Field(name, _dtypes.NAMES[column.dtype], column.rank)
            for name, column in zip(sorted(columns), self._columns, strict=True)
        )
        self._itemsizes = [field.itemsize for field in self.fields]
        self.index_bytes = 0
        self.samples = [self._sample(place, key) for place, key in enumerate(keys)]

    def _mask(self, place: int) -> Any:
        if self._masks is None:
            return None
        return _bytes_at(self._masks.addresses[place], self._masks.dims[place]).view(np.bool_)

    def _shapes(self, place: int) -> list[list[int]]:
        return [each.dims[place * each.rank : (place + 1) * each.rank] for each in self._columns]

    def _sample(self, place: int, key: Key) -> Sample:
        shapes, edges = self._shapes(place), 0
        if (mask := self._mask(place)) is not None:
            for field, shape in zip(self.fields, shapes, strict=True):
                if shape and shape[0] != len(mask):
                    raise InvalidError(
                        f"the mask has {len(mask)} rows but field {field.name!r} has {shape[0]}"
                    )
            shapes = [shape and [int(mask.sum()), *shape[1:]] for shape in shapes]
            edges = int((mask[1:] != mask[:-1]).sum()) + 2
        sample = Sample(
            key,
            [length for shape in shapes for length in shape],
            sum(math.prod(s) * size for s, size in zip(shapes, self._itemsizes, strict=True)),
            meta=(self._struct.metas and self._struct.metas[place]) or b"",
        )
        if stamps := c.c_void_p.from_buffer(self._struct, type(self._struct).stamps.offset).value:
            sample.stamp = c.string_at(stamps + 16 * place, 16)
        numbers = len(sample.dims) + edges + 2 * self._struct.encoding_count
        in_index = objects.index_bytes(key, len(sample.meta), numbers)
        objects.check_size(key, sample.size, in_index)
        self.index_bytes += in_index
        return sample

    def hash(self, place: int) -> bytes:
        mask, tensors = self._mask(place), []
        for column, shape, size in zip(
            self._columns, self._shapes(place), self._itemsizes, strict=True
        ):
            data = _bytes_at(column.addresses[place], math.prod(shape) * size)
            is_masked = mask is not None and shape and len(data)
            tensors.append(data.reshape(len(mask), -1)[mask].ravel() if is_masked else data)
        return objects.sample_hash(self.samples[place], self.fields, tensors)


class LocationWriter(Writer):
    def __init__(
        self,
        cache: Cache,
        location: Any,
        fingerprint: Any,
        *,
        allow_nonfinite: bool,
        size_limit: int | None,
        layout: str | None,
        storage_options: Mapping[str, Any] | None,
        for_fill: bool,
    ) -> None:
        self._held = []
        self._part_bytes = objects.part_bytes()
        storage = Storage(location, storage_options, cache._timeout)
        manifest = publishing.open_location(storage, fingerprint, layout, size_limit)
        staging = Staging.open(cache, storage, storage_options, manifest, for_fill=for_fill)
        staging.allow_nonfinite = allow_nonfinite
        super().__init__(Handle(0, lambda _: staging.close(), "writer"), cache, storage.location)
        self._staging, self._location = staging, storage.location
        self._is_limited, self._for_fill = bool(manifest.size_limit), for_fill
        if self._is_limited:
            self._part_bytes = min(self._part_bytes, manifest.size_limit // 16)
        self._request: _encoding.Request | _encoding.Calibrations = {}
        self._encoder: _encoding.Encoder | None = None
        """Once the dataset has its fields, for those that are encoded."""
        self._start_stage()

    def _encode(self, request: _encoding.Request | _encoding.Calibrations) -> None:
        stored = self._calibrations()
        if self._staging.fields:
            _encoding.check_agrees(request, stored, self._location)
        self._request = request

    def _calibrations(self) -> _encoding.Calibrations:
        self._staging.look_for_fields()
        return format.read_calibrations(self._staging.storage, self._staging.fields)

    def _encoded(self, prepared: Prepared, keys: list[Key]) -> Prepared:
        """The first writer's calibration stands."""
        staging = self._staging
        if not staging.fields and (self._request or prepared.calibrations):
            own, encoder = prepared, None
            if not prepared.calibrations:
                encoder = _encoding.Encoder(self._request)
                own = encoder.encode(prepared)
            staging.fix_encodings(_Write(own, keys).fields, own.calibrations or {})
            self._encode(self._request)
            _encoding.pass_on_warning(encoder.warning if encoder else None)
        if prepared.calibrations or not any(field.calibration for field in staging.fields):
            return prepared
        self._encoder = self._encoder or _encoding.Encoder(self._calibrations())
        prepared = self._encoder.encode(prepared)
        _encoding.pass_on_warning(self._encoder.warning)
        return prepared

    def _start_stage(self) -> None:
        self._staged = np.zeros(3, np.int64)
        """Bytes of payload, samples, and bytes of index."""
        self._started = time.monotonic()

    def _check_process(self) -> None:
        if not self._is_ours():
            raise UsageError("a writer cannot be used after a fork; open one in this process")

    def _has_staged(self) -> bool:
        return not self._staging.is_empty

    def _next_key(self, writer: int) -> int:
        return self._staging.next_key

    def _refuse_change(self, key: Key) -> None:
        if self._is_limited:
            raise ConflictError(
                f"the dataset at {self._location!r} has a size limit, so key {key!r} can be "
                "neither replaced nor removed; only add new keys"
            )

    def _is_needed(self, write: _Write, place: int, replace: bool) -> bool:
        staging, sample = self._staging, write.samples[place]
        if staging.is_staged(sample.key):
            return True
        if (found := staging.find(sample.key)) is None:
            staging.published.check_open_to([sample.key])
            return True
        if found[0] == write.hash(place):
            return not readers.is_fresh(found, sample.stamp)
        if not replace:
            raise ConflictError(
                f"the dataset at {self._location!r} already has key {sample.key!r} with other "
                "bytes or meta; use `replace` to change it"
            )
        self._refuse_change(sample.key)
        return True

    def _store(self, writer: int, prepared: Prepared, keys: list[Any] | None) -> list[Key]:
        self._check_process()
        staging, struct = self._staging, prepared.samples
        if keys is None:
            keys = list(range(staging.next_key, staging.next_key + struct.count))
            struct.keys = c.pointer(_arguments.keys(keys))
        if not keys:
            return keys
        plain = [_arguments.plain_key(key) for key in keys]
        prepared = self._encoded(prepared, plain)
        write = _Write(prepared, plain)
        publishing.check_fit(self._location, staging, write.fields, objects.key_kind(plain))
        adds = [sum(sample.size for sample in write.samples), len(keys), write.index_bytes]
        limits = [self._part_bytes, format.MAX_PART_SAMPLES, objects.INDEX_ROOM]
        if self._staged.any() and (self._staged + adds > limits).any():
            self._seal()
        needed = [self._is_needed(write, place, struct.replace) for place in range(len(keys))]
        if any(needed):
            staging.write(prepared, write.fields, plain)
            self._staged += adds
        if self._for_fill and time.monotonic() > self._started + PUBLISH_SECONDS:
            self._seal()
        return keys

    def _seal(self) -> None:
        self._staging.seal()
        self._start_stage()

    def _publish(self, *, finish: bool = False, even_if_empty: bool = True) -> int:
        with self._settled():
            self._check_process()
            version = self._staging.publish(finish=finish, even_if_empty=even_if_empty)
            self._start_stage()
            return version

    def _has_fresh(self, key: Key, stamp: bytes | None) -> bool:
        """Whether a fill or an import has stored the key with this stamp, before this stage."""
        return readers.is_fresh(self._staging.find(key), stamp_hash(stamp))

    def remove(self, key: KeyLike | Iterable[KeyLike]) -> None:
        keys = [_arguments.plain_key(each) for each in _arguments.one_or_several("keys", key)]
        with self._settled():
            self._check_process()
            for each in keys:
                if not self._staging.is_staged(each) and self._staging.find(each) is None:
                    raise NotFoundError(
                        f"the dataset at {self._location!r} has no key {each!r} to remove"
                    )
                self._refuse_change(each)
            self._staging.remove(keys)

    def flush(self) -> None:
        with self._settled():
            self._check_process()
            self._staging.flush()
        if self._is_limited and not self._staging.is_empty:
            self._publish(even_if_empty=False)

    def commit(self) -> int:
        return self._publish()

    def finish(self) -> int:
        return self._publish(finish=True)
