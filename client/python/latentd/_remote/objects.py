"""Packing samples into a part's index and data objects, and unpacking them.

A data object is one field of a part's samples, in key order. For shuffling rows, its blocks are
dealt into extents, so that one large read brings a little of many samples. It is then cut into
pages that each end with a checksum.
"""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from latentd._errors import DamagedError, InvalidError
from latentd._remote import format
from latentd._remote.format import CHECKSUM_BYTES, PAGE_BYTES, Field, PartIndex, Texts
from latentd._tensors import _dtypes

BLOCK_BYTES = 128 << 10
EXTENT_BYTES = 8 << 20
NO_STAMP = bytes(16)

_CHECKSUM = struct.Struct("<Q")
INDEX_ROOM = format.MAX_INDEX_BYTES - (2 << 20)
"""For samples. The rest is enough for the most fields, with the longest names."""


@dataclass(slots=True)
class Sample:
    """All about a sample but its payload."""

    key: Any
    dims: Sequence[int]
    """Every field's shape, one after another."""
    size: int
    hash: bytes | None = None
    """Without one, packing works it out."""
    stamp: bytes = NO_STAMP
    meta: bytes = b""
    kept: Sequence[int] = ()
    losses: Sequence[float] = ()
    source: Sample | None = None
    """If its encodings are being changed, the sample as it is now."""


Payload = Callable[[Sample], Sequence[memoryview]]
"""Gives the bytes of each field of a sample."""


def shapes_of(fields: Sequence[Field], sample: Sample) -> list[list[int]]:
    dims = iter(sample.dims)
    return [[next(dims) for _ in range(field.rank)] for field in fields]


def tensors_of(fields: Sequence[Field], sample: Sample, payload: Iterable[Any]) -> dict[str, Any]:
    return {
        field.name: np.frombuffer(data, _dtypes.numpy_dtype(_dtypes.CODES[field.dtype])).reshape(
            shape
        )
        for field, shape, data in zip(fields, shapes_of(fields, sample), payload, strict=True)
    }


def _with_length(content: bytes) -> bytes:
    return struct.pack("<Q", len(content)) + content


def sample_hash(sample: Sample, fields: Sequence[Field], tensors: Iterable[Any]) -> bytes:
    """As proto/hash.h defines it."""
    if isinstance(sample.key, str):
        kind, key = 2, sample.key.encode()
    else:
        kind, key = 1, (sample.key + 2**63).to_bytes(8, "big")
    hasher = xxhash.xxh3_128(
        struct.pack("<Q", kind) + _with_length(key) + _with_length(sample.meta)
    )
    axis = 0
    for field, tensor in zip(fields, tensors, strict=True):
        shape = struct.pack(f"<{field.rank}Q", *sample.dims[axis : axis + field.rank])
        dtype = struct.pack("<Q", _dtypes.CODES[field.dtype])
        hasher.update(_with_length(field.name.encode()) + dtype + _with_length(shape))
        hasher.update(field.calibration or b"")
        hasher.update(tensor)
        axis += field.rank
    return hasher.digest()


def index_bytes(key: Any, meta_bytes: int, numbers: int) -> int:
    """The most that a sample takes in an index, with so many numbers of shapes and masks."""
    return (len(key.encode()) + 1 if isinstance(key, str) else 8) + meta_bytes + 8 * numbers + 41


def part_bytes() -> int:
    """The most payload that a new part gets."""
    text = os.environ.get("LATENTD_PART_BYTES", str(format.MAX_PART_BYTES))
    if not text.isdecimal() or not 0 < int(text) <= format.MAX_PART_BYTES:
        raise InvalidError(
            f"$LATENTD_PART_BYTES must be a number from 1 to {format.MAX_PART_BYTES}, not {text!r}"
        )
    return int(text)


def check_size(key: Any, size: int, in_index: int) -> None:
    if in_index > INDEX_ROOM:
        raise InvalidError(f"the mask of sample {key!r} has too many gaps for a location")
    if size > format.MAX_PART_BYTES:
        raise InvalidError(
            f"sample {key!r} has {size} bytes, and a sample in a location at most "
            f"{format.MAX_PART_BYTES}; split it into several"
        )


def split(
    samples: Iterable[Sample], most_bytes: int, *, check: bool = True
) -> Iterator[list[Sample]]:
    """The samples of each part. Parts are as large as they may be, since they then mix best."""
    part: list[Sample] = []
    size, index = 0, 0
    for sample in samples:
        numbers = len(sample.dims) + len(sample.kept) + len(sample.losses)
        entry = index_bytes(sample.key, len(sample.meta), numbers)
        if check:
            check_size(sample.key, sample.size, entry)
        if part and (
            size + sample.size > most_bytes
            or index + entry > INDEX_ROOM
            or len(part) == format.MAX_PART_SAMPLES
        ):
            yield part
            part, size, index = [], 0, 0
        part.append(sample)
        size, index = size + sample.size, index + entry
    if part:
        yield part


def key_kind(keys: Sequence[Any]) -> str | None:
    return None if not keys else "string" if isinstance(keys[0], str) else "integer"


def removal(keys: Sequence[Any] = ()) -> PartIndex:
    """A part without samples."""
    kind, none = key_kind(keys), np.zeros(0, np.uint64)
    return PartIndex(
        key_kind=kind,
        fields=(),
        objects=(),
        block_bytes=(),
        extents=1,
        keys=format.key_array([], kind),
        hashes=b"",
        stamps=b"",
        dims=none.reshape(0, 0),
        metas=Texts(b""),
        kept_runs=none,
        kept=none,
        removed=format.key_array(sorted(keys), kind),
    )


def removals(keys: Iterable[Any]) -> list[PartIndex]:
    parts = split((Sample(key, (), 0) for key in sorted(keys)), format.MAX_PART_BYTES)
    return [removal([sample.key for sample in part]) for part in parts]


@dataclass(frozen=True)
class _Dealing:
    """Where the bytes of one data object go."""

    size: int
    block_bytes: int
    extents: int

    def runs(self, start: int, length: int) -> Iterator[tuple[slice, slice]]:
        """For a tensor at `start`, each run's place in the tensor and in the dealt bytes."""
        block, done = self.block_bytes, 0
        blocks = self.size // block if block and self.extents > 1 else 0
        each, longer = divmod(blocks, self.extents)
        while done < length:
            at, count = start + done, length - done
            if at < blocks * block:
                number, offset = divmod(at, block)
                turn, extent = divmod(number, self.extents)
                at = (extent * each + min(extent, longer) + turn) * block + offset
                count = min(count, block - offset)
            yield slice(done, done + count), slice(at, at + count)
            done += count


def _choose_blocks(fields: Sequence[Field], dims: Any, sizes: Any) -> tuple[list[int], int]:
    """Fields whose rows line up with the widest one's get the same rows in each block."""
    first_axes = np.cumsum([0, *(field.rank for field in fields)])
    rows = [
        dims[:, axis].astype(np.int64) if field.rank else np.ones(len(dims), np.int64)
        for field, axis in zip(fields, first_axes, strict=False)
    ]
    means = [int(size.sum()) // max(int(n.sum()), 1) for size, n in zip(sizes, rows, strict=True)]
    even = [(size == n * mean).all() for size, n, mean in zip(sizes, rows, means, strict=True)]
    widest = int(np.argmax(means))
    if not means[widest] or not even[widest]:
        return [0] * len(fields), 1
    block_rows = max(BLOCK_BYTES // means[widest], 1)
    block_bytes = [
        block_rows * mean if is_even and (n == rows[widest]).all() else 0
        for mean, is_even, n in zip(means, even, rows, strict=True)
    ]
    return block_bytes, max(1, round(int(sizes[widest].sum()) / EXTENT_BYTES))


def allocate(size: int) -> memoryview:
    """Memory that costs nothing until it is written, and goes back to the system when dropped."""
    return memoryview(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE))[:size]


def _pages(identifier: bytes, size: int) -> Iterator[tuple[slice, slice, int]]:
    """Each page's place in the dealt bytes and in the object, and the seed of its checksum."""
    seed = int.from_bytes(identifier[:8], "little")
    for number, start in enumerate(range(0, size, PAGE_BYTES)):
        length, at = min(PAGE_BYTES, size - start), start + number * CHECKSUM_BYTES
        yield slice(start, start + length), slice(at, at + length), (seed + number) % 2**64


class Packer:
    """Makes one part. Nothing is read or allocated until it is needed, so that a part which is
    already stored costs only its index."""

    def __init__(
        self, fields: Sequence[Field], samples: Sequence[Sample], payload: Payload, layout: str
    ) -> None:
        self._fields, self._given, self._payload = tuple(fields), samples, payload
        self._samples = sorted(samples, key=lambda sample: sample.key)
        dims = np.array([sample.dims for sample in self._samples], np.uint64)
        self._dims = dims.reshape(len(samples), sum(field.rank for field in fields))
        self._sizes = format.tensor_sizes(fields, self._dims).astype(np.int64)
        block_bytes, extents = [0] * len(fields), 1
        if layout == "rows":
            block_bytes, extents = _choose_blocks(fields, self._dims, self._sizes)
        self._dealings = [
            _Dealing(size, block, extents)
            for size, block in zip(self._sizes.sum(1).tolist(), block_bytes, strict=True)
        ]
        self._buffers: list[memoryview] = []
        if any(sample.hash is None for sample in samples):
            self._gather()
        self.index = self._make_index()

    def _gather(self) -> None:
        """The dealt bytes go to the end of each buffer, so that paging can move them in place."""
        dealings = self._dealings
        self._buffers = [allocate(format.stored_size(dealing.size)) for dealing in dealings]
        dealt = [b[len(b) - d.size :] for b, d in zip(self._buffers, dealings, strict=True)]
        starts = (self._sizes.cumsum(1) - self._sizes).T
        places = {sample.key: place for place, sample in enumerate(self._samples)}
        for sample in self._given:
            tensors = self._payload(sample)
            sample.hash = sample.hash or sample_hash(sample, self._fields, tensors)
            own_starts = starts[places[sample.key]].tolist()
            for tensor, out, dealing, start in zip(
                tensors, dealt, dealings, own_starts, strict=True
            ):
                for source, target in dealing.runs(start, len(tensor)):
                    out[target] = tensor[source]

    def _make_index(self) -> PartIndex:
        samples, keys = self._samples, [sample.key for sample in self._samples]
        hashes = b"".join(sample.hash or b"" for sample in samples)
        summary = format.content_id(hashes)
        stamps = [sample.stamp for sample in samples]
        metas = [sample.meta for sample in samples]
        unknown = [0.0] * 2 * sum(field.calibration is not None for field in self._fields)
        runs = [len(sample.kept) // 2 for sample in samples]
        return PartIndex(
            key_kind=key_kind(keys),
            fields=self._fields,
            objects=tuple(
                format.content_id(
                    summary + struct.pack("<QQ", d.block_bytes, d.extents) + field.name.encode()
                )
                for field, d in zip(self._fields, self._dealings, strict=True)
            ),
            block_bytes=tuple(dealing.block_bytes for dealing in self._dealings),
            extents=self._dealings[0].extents,
            keys=format.key_array(keys, key_kind(keys)),
            hashes=hashes,
            stamps=b"".join(stamps) if set(stamps) != {NO_STAMP} else b"",
            dims=self._dims,
            metas=Texts.of(metas if any(metas) else ()),
            kept_runs=np.array(runs if any(runs) else [], np.uint64),
            kept=np.array([word for sample in samples for word in sample.kept], np.uint64),
            removed=format.key_array([], key_kind(keys)),
            losses=np.array([sample.losses or unknown for sample in samples], float).tobytes(),
        )

    def objects(self) -> dict[str, memoryview]:
        """The data objects, by name."""
        if not self._buffers:
            self._gather()
        buffers, self._buffers, objects = self._buffers, [], {}
        for identifier, dealing, out in zip(
            self.index.objects, self._dealings, buffers, strict=True
        ):
            dealt = out[len(out) - dealing.size :]
            for source, target, seed in _pages(identifier, dealing.size):
                out[target] = dealt[source]
                _CHECKSUM.pack_into(out, target.stop, xxhash.xxh3_64_intdigest(out[target], seed))
            if dealing.size:
                objects[format.data_name(identifier)] = out
        return objects


def samples_of(index: PartIndex) -> list[Sample]:
    count, kept = index.count, index.kept.tolist()
    stamps, metas = index.stamps or NO_STAMP * count, index.metas.split() or [b""] * count
    ends = [0, *((2 * index.kept_runs.cumsum()).tolist() or [0] * count)]
    losses = np.frombuffer(index.losses).reshape(count, -1).tolist() if index.losses else None
    rows = zip(index.keys.tolist(), index.dims.tolist(), index.sizes.sum(0).tolist(), strict=True)
    return [
        Sample(
            key,
            dims,
            size,
            index.hashes[16 * i : 16 * i + 16],
            stamps[16 * i : 16 * i + 16],
            metas[i],
            kept[ends[i] : ends[i + 1]],
            losses[i] if losses else (),
        )
        for i, (key, dims, size) in enumerate(rows)
    ]


class Unpacker:
    """Gives the samples' bytes of one data object. It overwrites `stored`."""

    def __init__(self, index: PartIndex, field: int, stored: memoryview, what: str) -> None:
        sizes = index.sizes[field]
        self._sizes, self._starts = sizes.tolist(), (sizes.cumsum() - sizes).tolist()
        self._dealing = _Dealing(sum(self._sizes), index.block_bytes[field], index.extents)
        self._dealt, self._what = stored, what
        self._bad_pages: set[int] = set()
        for target, source, seed in _pages(index.objects[field], self._dealing.size):
            (checksum,) = _CHECKSUM.unpack_from(stored, source.stop)
            if checksum != xxhash.xxh3_64_intdigest(stored[source], seed):
                self._bad_pages.add(target.start // PAGE_BYTES)
            stored[target] = stored[source]

    def __getitem__(self, place: int) -> memoryview:
        runs = [run for _, run in self._dealing.runs(self._starts[place], self._sizes[place])]
        for run in runs if self._bad_pages else ():
            pages = range(run.start // PAGE_BYTES, (run.stop - 1) // PAGE_BYTES + 1)
            if bad := self._bad_pages.intersection(pages):
                raise DamagedError(f"{self._what} is damaged: page {min(bad)} fails its checksum")
        return memoryview(b"".join(self._dealt[run] for run in runs))
