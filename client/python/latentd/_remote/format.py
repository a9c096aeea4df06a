"""A location's manifests and indexes. docs/publishing.md describes them; objects.py has the data.

Whoever may write to a location may have written these, so everything is checked as it is parsed.
An object is only ever named by 16 bytes, so nothing here can point outside the location.
"""

from __future__ import annotations

import json
import reprlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from latentd._encoding import Calibration, Calibrations
from latentd._errors import DamagedError, Error, InvalidError, NotFoundError, ProtocolError
from latentd._tensors import _dtypes

if TYPE_CHECKING:
    from latentd._remote.storage import Storage

FORMAT = 1
LAYOUTS = ("rows", "samples")
MAX_PART_BYTES = 1 << 30
MAX_PART_SAMPLES = 262_144
MAX_INDEX_BYTES = 32 << 20
PARTS_PER_LIST = 256

_MAX_MANIFEST_BYTES = 16 << 20
_MAX_KEY_BYTES = 4096
_MAX_META_BYTES = 1 << 20
_MAX_NUMBER = 2**63 - 1
_INDEX_START = struct.Struct("<8sQ")
_INDEX_MAGIC = b"latentd\0"
_PROBES = 16
_READERS = 64

Keys = list[int] | list[str]


def manifest_name(number: int) -> str:
    return f"manifests/{number:020d}"


def list_name(identifier: bytes) -> str:
    return f"lists/{identifier.hex()}"


def index_name(identifier: bytes) -> str:
    return f"indexes/{identifier.hex()}"


def calibration_name(identifier: bytes) -> str:
    return f"calibrations/{identifier.hex()}"


def data_name(identifier: bytes) -> str:
    return f"data/{identifier.hex()}"


def content_id(content: bytes) -> bytes:
    return xxhash.xxh3_128_digest(content)


@contextmanager
def _parsing(what: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except KeyError as error:
        raise DamagedError(f"{what} is damaged: it lacks {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise DamagedError(f"{what} is damaged: {error}") from None


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _typed(value: Any, kind: type, name: str) -> Any:
    if type(value) is not kind:
        raise ValueError(f"its {name} is {reprlib.repr(value)}")
    return value


def _number(value: Any, name: str, high: int = _MAX_NUMBER, low: int = 0) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"its {name} is {reprlib.repr(value)}, not from {low} to {high}")
    return value


def _id(value: Any, name: str) -> bytes:
    identifier = bytes.fromhex(_typed(value, str, name))
    _require(len(identifier) == 16, f"its {name} is not 32 hexadecimal digits")
    return identifier


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def _newer(what: str, feature: str) -> ProtocolError:
    return ProtocolError(f"{what} has {feature}, which this latentd cannot read; upgrade latentd")


def _header(text: bytes, what: str) -> dict[str, Any]:
    header: dict[str, Any] = _typed(json.loads(text.decode()), dict, "content")
    if _number(header["format"], "format", low=1) > FORMAT:
        raise _newer(what, f"format {header['format']}")
    return header


def _key_kind(value: Any) -> str | None:
    _require(value in (None, "integer", "string"), f"its keys are {reprlib.repr(value)}")
    return None if value is None else str(value)


class Field(NamedTuple):
    name: str
    dtype: str
    rank: int
    calibration: bytes | None = None
    """The id of an encoded field's. Its dtype and shape here are those of its bytes."""

    def to_json(self) -> dict[str, Any]:
        encoded = {} if self.calibration is None else {"calibration": self.calibration.hex()}
        return {"name": self.name, "dtype": self.dtype, "rank": self.rank} | encoded

    @property
    def itemsize(self) -> int:
        return _dtypes.numpy_dtype(_dtypes.CODES[self.dtype]).itemsize


def encoded_field(name: str, calibration: bytes) -> Field:
    return Field(name, "uint8", 2, content_id(calibration))


def _fields(entries: Any, what: str) -> tuple[Field, ...]:
    _require(len(_typed(entries, list, "list of fields")) <= 1024, "it has over 1024 fields")
    fields = []
    for entry in entries:
        name = _typed(_typed(entry, dict, "field")["name"], str, "field's name")
        _require(
            0 < len(name.encode()) < 256 and min(name) >= " ",
            f"{reprlib.repr(name)} cannot name a field",
        )
        if entry.get("encoding") is not None:
            raise _newer(what, f"the encoding {reprlib.repr(entry['encoding'])}")
        if _typed(entry["dtype"], str, "dtype") not in _dtypes.CODES:
            raise _newer(what, f"the dtype {reprlib.repr(entry['dtype'])}")
        fields.append(Field(name, entry["dtype"], _number(entry["rank"], "number of axes", 16)))
        if "calibration" in entry:
            _require(fields[-1][1:3] == ("uint8", 2), f"its encoded field {name!r} is not bytes")
            fields[-1] = fields[-1]._replace(calibration=_id(entry["calibration"], "calibration"))
    _require(all(a.name < b.name for a, b in pairwise(fields)), "its fields are out of order")
    return tuple(fields)


class Listed(NamedTuple):
    """A part, as a manifest has it."""

    index_id: bytes
    size: int
    """Of its data objects."""
    version: int
    """The one that ends with this part, or 0."""


def _listed(entries: Any) -> tuple[Listed, ...]:
    return tuple(
        Listed(_id(index, "index"), _number(size, "part's size"), _number(version, "version"))
        for index, size, version in _typed(entries, list, "list of parts")
    )


def _entries(parts: Iterable[Listed]) -> list[Any]:
    return [[part.index_id.hex(), part.size, part.version] for part in parts]


@dataclass(frozen=True)
class Manifest:
    """All of a location's parts at one time. Number 0 is written when the location is made."""

    identity: bytes
    layout: str
    fingerprint: str | None = None
    """As JSON."""
    size_limit: int = 0
    number: int = 0
    version: int = 0
    finished: int = 0
    """The version with which followers end, or 0."""
    published_at: int = 0
    key_kind: str | None = None
    next_key: int = 0
    fields: tuple[Field, ...] = ()
    dropped: int = 0
    """Under a size limit, the data objects of so many of the first parts are deleted."""
    lists: tuple[bytes, ...] = ()
    """Objects that each list PARTS_PER_LIST parts, so that a manifest stays small."""
    tail: tuple[Listed, ...] = ()
    """The parts after those."""

    @property
    def part_count(self) -> int:
        return len(self.lists) * PARTS_PER_LIST + len(self.tail)

    def to_bytes(self) -> bytes:
        body = _json(
            {"format": FORMAT}
            | asdict(self)
            | {
                "identity": self.identity.hex(),
                "fields": [field.to_json() for field in self.fields],
                "lists": [identifier.hex() for identifier in self.lists],
                "tail": _entries(self.tail),
            }
        )
        return b"%s\n%s\n" % (body, content_id(body).hex().encode())

    @classmethod
    def parse(cls, content: bytes, what: str = "a manifest") -> Manifest:
        with _parsing(what):
            body, _, checksum = content.partition(b"\n")
            _require(checksum == b"%s\n" % content_id(body).hex().encode(), "its checksum is wrong")
            header = _header(body, what)
            if _typed(header["layout"], str, "layout") not in LAYOUTS:
                raise _newer(what, f"the layout {reprlib.repr(header['layout'])}")
            if (fingerprint := header["fingerprint"]) is not None:
                _typed(fingerprint, str, "fingerprint").encode()
                _typed(json.loads(fingerprint), dict, "fingerprint")
            counts = ("size_limit", "number", "version", "finished", "published_at", "next_key")
            manifest = cls(
                identity=_id(header["identity"], "identity"),
                layout=header["layout"],
                fingerprint=fingerprint,
                key_kind=_key_kind(header["key_kind"]),
                fields=_fields(header["fields"], what),
                lists=tuple(_id(item, "list") for item in _typed(header["lists"], list, "lists")),
                tail=_listed(header["tail"]),
                **{name: _number(header[name], name) for name in (*counts, "dropped")},
            )
            _require(len(manifest.tail) < PARTS_PER_LIST, "it lists too many parts")
            _require(
                manifest.finished <= manifest.version <= manifest.part_count
                and manifest.dropped <= manifest.part_count
                and bool(manifest.version) == bool(manifest.part_count)
                and (not manifest.tail or manifest.tail[-1].version == manifest.version),
                "its versions do not fit its parts",
            )
            return manifest

    def with_version(self, parts: Sequence[PartIndex]) -> tuple[Manifest, dict[str, bytes]]:
        """Adds one version of at least one part. Also gives the lists that must be stored first."""
        version, lists, objects = self.version + 1, list(self.lists), {}
        tail = [*self.tail, *(Listed(part.id, part.stored_bytes, 0) for part in parts)]
        tail[-1] = tail[-1]._replace(version=version)
        while len(tail) >= PARTS_PER_LIST:
            content = _json(_entries(tail[:PARTS_PER_LIST]))
            lists.append(content_id(content))
            objects[list_name(lists[-1])] = content
            del tail[:PARTS_PER_LIST]
        filled = [part for part in parts if part.count]
        highest = [int(part.keys[-1]) for part in filled if isinstance(part.keys, np.ndarray)]
        return replace(
            self,
            version=version,
            key_kind=self.key_kind or (filled[0].key_kind if filled else None),
            next_key=min(max([self.next_key, *(key + 1 for key in highest)]), _MAX_NUMBER),
            fields=self.fields or (filled[0].fields if filled else ()),
            lists=tuple(lists),
            tail=tuple(tail),
        ), objects


@dataclass(frozen=True)
class Texts:
    """UTF-8 strings, each followed by a NUL."""

    content: bytes

    @classmethod
    def of(cls, items: Iterable[bytes]) -> Texts:
        return cls(b"".join(item + b"\0" for item in items))

    @cached_property
    def _ends(self) -> NDArray[np.intp]:
        return np.flatnonzero(np.frombuffer(self.content, np.uint8) == 0)

    @property
    def lengths(self) -> NDArray[np.intp]:
        return np.diff(self._ends, prepend=-1) - 1

    def __len__(self) -> int:
        return len(self._ends)

    def split(self) -> list[bytes]:
        return self.content.split(b"\0")[:-1]

    def tolist(self) -> list[str]:
        return self.content.decode().split("\0")[:-1]

    def tobytes(self) -> bytes:
        return self.content

    def pointers(self, *, empty_is_null: bool = False) -> NDArray[np.uint64]:
        """An array of C strings, which is valid for as long as this object lives."""
        lengths = self.lengths
        starts = self._ends - lengths + np.frombuffer(self.content, np.uint8).ctypes.data
        return (starts * (lengths > 0) if empty_is_null else starts).astype(np.uint64)


KeyArray = NDArray[np.int64] | Texts


def key_array(keys: Sequence[Any], kind: str | None) -> KeyArray:
    return Texts.of(key.encode() for key in keys) if kind == "string" else np.array(keys, np.int64)


def _texts(content: bytes, name: str, longest: int) -> Texts:
    _require(content[-1:] in (b"", b"\0"), f"its {name} are cut short")
    _require(content.count(0) <= MAX_PART_SAMPLES, f"it has too many {name}")
    content.decode()
    texts = Texts(content)
    _require(texts.lengths.max(initial=0) <= longest, f"one of its {name} is over {longest} bytes")
    return texts


def _keys(content: bytes, kind: str | None, name: str) -> KeyArray:
    _require(kind or not content, f"its {name} are of no kind")
    if kind == "string":
        texts = _texts(content, name, _MAX_KEY_BYTES)
        _require(all(a < b for a, b in pairwise(texts.split())), f"its {name} are out of order")
        return texts
    keys = np.frombuffer(content, np.int64)
    _require(len(keys) <= MAX_PART_SAMPLES, f"it has too many {name}")
    _require((keys[:-1] < keys[1:]).all(), f"its {name} are out of order")
    return keys


_SECTIONS = ("keys", "hashes", "stamps", "dims", "metas", "kept_runs", "kept", "removed")


@dataclass(frozen=True, eq=False)
class PartIndex:
    """All about a part's samples but their payload. Its arrays are as latentd_part has them."""

    key_kind: str | None
    fields: tuple[Field, ...]
    """Empty if it has no samples."""
    objects: tuple[bytes, ...]
    block_bytes: tuple[int, ...]
    extents: int
    keys: KeyArray
    hashes: bytes
    stamps: bytes
    """Empty if no sample has one. So are `metas`, `kept_runs` and `kept`."""
    dims: NDArray[np.uint64]
    """[samples, the axes of all fields]."""
    metas: Texts
    """A sample without one has an empty string."""
    kept_runs: NDArray[np.uint64]
    kept: NDArray[np.uint64]
    removed: KeyArray
    losses: bytes = b""
    """Two float64 for each sample and encoded field."""

    @property
    def count(self) -> int:
        return len(self.keys)

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """[fields, samples]: the bytes of each tensor."""
        return tensor_sizes(self.fields, self.dims).astype(np.int64)

    @property
    def stored_bytes(self) -> int:
        return sum(stored_size(size) for size in self.sizes.sum(1).tolist())

    @property
    def data_names(self) -> list[str]:
        """Of the objects that exist: a field without bytes has none."""
        pairs = zip(self.objects, self.sizes, strict=True)
        return [data_name(identifier) for identifier, sizes in pairs if sizes.any()]

    @cached_property
    def id(self) -> bytes:
        return content_id(self.to_bytes())

    def to_bytes(self) -> bytes:
        names = [*_SECTIONS, "losses"] if self.losses else _SECTIONS
        values = [getattr(self, name) for name in names]
        sections = [value if isinstance(value, bytes) else value.tobytes() for value in values]
        fields = zip(self.fields, self.objects, self.block_bytes, strict=True)
        header = {
            "format": FORMAT,
            "key_kind": self.key_kind,
            "extents": self.extents,
            "fields": [
                field.to_json() | {"object": identifier.hex(), "block_bytes": block_bytes}
                for field, identifier, block_bytes in fields
            ],
            "sections": dict(zip(names, map(len, sections), strict=True)),
        }
        text = _json(header)
        return b"".join([_INDEX_START.pack(_INDEX_MAGIC, len(text)), text, *sections])

    @classmethod
    def parse(cls, content: bytes, what: str = "an index") -> PartIndex:
        with _parsing(what):
            _require(_INDEX_START.size <= len(content) <= MAX_INDEX_BYTES, "its size is wrong")
            magic, length = _INDEX_START.unpack_from(content)
            _require(magic == _INDEX_MAGIC, "it does not start as an index does")
            at = _INDEX_START.size + length
            header = _header(content[_INDEX_START.size : at], what)
            sections = dict.fromkeys(_SECTIONS, b"")
            for name, size in _typed(header["sections"], dict, "list of sections").items():
                sections[name] = content[at : at + _number(size, "section's size", len(content))]
                at += size
            _require(at == len(content), "its sections do not add up to its size")
            kind, fields = _key_kind(header["key_kind"]), _fields(header["fields"], what)
            keys = _keys(sections["keys"], kind, "keys")
            dims = np.frombuffer(sections["dims"], np.uint64)
            index = cls(
                key_kind=kind,
                fields=fields,
                objects=tuple(_id(field["object"], "object") for field in header["fields"]),
                block_bytes=tuple(
                    _number(field["block_bytes"], "block size", MAX_PART_BYTES)
                    for field in header["fields"]
                ),
                extents=_number(header["extents"], "number of extents", 1 << 16, low=1),
                keys=keys,
                hashes=sections["hashes"],
                stamps=sections["stamps"],
                dims=dims.reshape(len(keys), sum(field.rank for field in fields)),
                metas=_texts(sections["metas"], "metas", _MAX_META_BYTES),
                kept_runs=np.frombuffer(sections["kept_runs"], np.uint64),
                kept=np.frombuffer(sections["kept"], np.uint64),
                removed=_keys(sections["removed"], kind, "removed keys"),
                losses=sections.get("losses", b""),
            )
            index._check()
        vars(index)["id"] = content_id(content)
        return index

    def _check(self) -> None:
        count = self.count
        _require(bool(count) == bool(self.fields), "its fields do not fit its samples")
        _require(len(self.hashes) == 16 * count, "its hashes do not fit its samples")
        _require(len(self.stamps) in (0, 16 * count), "its stamps do not fit its samples")
        encoded = sum(field.calibration is not None for field in self.fields)
        _require(len(self.losses) in (0, 16 * encoded * count), "its losses do not fit its samples")
        _require(len(self.metas) in (0, count), "its metas do not fit its samples")
        _require(
            len(self.kept_runs) in (0, count)
            and 2 * self.kept_runs.sum(dtype=float) == len(self.kept)
            and self.kept.max(initial=0) <= 1 << 40,
            "its masks do not fit its samples",
        )
        _require(
            self.dims.max(initial=0) <= 1 << 40
            and tensor_sizes(self.fields, self.dims).sum() <= MAX_PART_BYTES,
            "its shapes are beyond the size of a part",
        )


PAGE_BYTES = 32_768
CHECKSUM_BYTES = 8


def stored_size(size: int) -> int:
    """Of a data object with so many bytes of tensors."""
    return size + -(-size // PAGE_BYTES) * CHECKSUM_BYTES


def tensor_sizes(fields: Sequence[Field], dims: NDArray[np.uint64]) -> NDArray[np.float64]:
    """[fields, samples]. They are floats, which no shape can overflow."""
    sizes, axis = np.empty((len(fields), len(dims))), 0
    for row, field in zip(sizes, fields, strict=True):
        row[:] = dims[:, axis : axis + field.rank].prod(1, dtype=float) * field.itemsize
        axis += field.rank
    return sizes


class Part(NamedTuple):
    """A published part."""

    number: int
    ends_version: bool
    finishes: bool
    index: PartIndex  # type: ignore[assignment]


def _describe(storage: Storage, name: str) -> str:
    return repr(f"{storage.location}/{name}")


def read_manifest(storage: Storage, number: int) -> Manifest | None:
    name = manifest_name(number)
    try:
        content = bytes(storage.get(name, limit=_MAX_MANIFEST_BYTES))
    except NotFoundError:
        return None
    manifest = Manifest.parse(content, _describe(storage, name))
    with _parsing(_describe(storage, name)):
        _require(manifest.number == number, f"it has the number {manifest.number}")
    return manifest


def newest_manifest(storage: Storage, known: Manifest | None = None) -> Manifest | None:
    """None if there is no dataset. If `known` is still the newest, this takes one request.

    Manifests have no gaps in their numbers, so a search takes a few rounds, where a listing would
    take one for each thousand."""
    newest = read_manifest(storage, 0 if known is None else known.number + 1)
    if newest is None:
        return known
    absent = _MAX_NUMBER
    with ThreadPoolExecutor(_PROBES) as pool:
        while (gap := absent - newest.number) > 1:
            if absent == _MAX_NUMBER:
                steps = [4**power for power in range(8)]
            else:
                steps = list(range(1, gap, -(-gap // _PROBES)))
            numbers = [newest.number + step for step in steps]
            found = pool.map(lambda number: read_manifest(storage, number), numbers)
            for number, manifest in zip(numbers, found, strict=True):
                if manifest is None:
                    absent = number
                    break
                newest = manifest
    return newest


@contextmanager
def _needing(storage: Storage, name: str) -> Iterator[None]:
    try:
        yield
    except NotFoundError:
        raise DamagedError(f"{_describe(storage, name)} is missing") from None


def _read_named(storage: Storage, name: str, identifier: bytes) -> bytes:
    with _needing(storage, name):
        content = bytes(storage.get(name, limit=MAX_INDEX_BYTES))
    with _parsing(_describe(storage, name)):
        _require(content_id(content) == identifier, "its checksum is wrong")
    return content


def read_index(storage: Storage, identifier: bytes) -> PartIndex:
    name = index_name(identifier)
    return PartIndex.parse(_read_named(storage, name, identifier), _describe(storage, name))


def read_calibrations(storage: Storage, fields: Iterable[Field]) -> Calibrations:
    found = {}
    for field in fields:
        if field.calibration is not None:
            name = calibration_name(field.calibration)
            content = _read_named(storage, name, field.calibration)
            try:
                found[field.name] = Calibration(content, field.name)
            except InvalidError as error:
                raise DamagedError(f"{_describe(storage, name)} is damaged: {error}") from None
    return found


def read_listed(storage: Storage, manifest: Manifest, first: int = 0) -> list[Listed]:
    """The parts from number `first` on."""

    def read(identifier: bytes) -> tuple[Listed, ...]:
        name = list_name(identifier)
        with _parsing(_describe(storage, name)):
            parts = _listed(json.loads(_read_named(storage, name, identifier).decode()))
            _require(len(parts) == PARTS_PER_LIST, f"it lists {len(parts)} parts")
        return parts

    skipped = min(first // PARTS_PER_LIST, len(manifest.lists))
    with ThreadPoolExecutor(_READERS) as pool:
        parts = [part for some in pool.map(read, manifest.lists[skipped:]) for part in some]
    parts += manifest.tail
    versions = [part.version for part in parts if part.version]
    with _parsing(_describe(storage, manifest_name(manifest.number))):
        oldest = manifest.version - len(versions) + 1
        _require(
            versions == list(range(oldest if skipped else 1, manifest.version + 1)),
            "its versions do not fit its parts",
        )
    return parts[first - skipped * PARTS_PER_LIST :]


def read_indexes(storage: Storage, manifest: Manifest, first: int = 0) -> Iterator[Part]:
    """The parts from number `first` on, in order, with a bounded number read ahead."""
    listed = read_listed(storage, manifest, first)
    names = [index_name(part.index_id) for part in listed]
    contents = storage.get_many(names, limit=MAX_INDEX_BYTES)
    for number, (part, name) in enumerate(zip(listed, names, strict=True), first):
        with _needing(storage, name):
            content = bytes(next(contents))
        with _parsing(what := _describe(storage, name)):
            _require(content_id(content) == part.index_id, "its checksum is wrong")
            index = PartIndex.parse(content, what)
            _require(
                (not index.count or index.fields == manifest.fields)
                and index.key_kind in (None, manifest.key_kind),
                "its fields or keys are not the dataset's",
            )
        ends = part.version > 0
        yield Part(number, ends, ends and part.version == manifest.finished, index)
