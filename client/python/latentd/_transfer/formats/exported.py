"""latentd's own export: safetensors files, and an index that is written last.

A file's tensors are named "PLACE/FIELD". Its metadata lists each place's key, meta and hash, and
its stamp and kept rows if it has any. Samples are in the order of their keys.

Format 2 is for encoded fields. Their tensors are bytes, the index has their calibrations in Base64,
and each place has its losses.
"""

import base64
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from latentd._encoding import Calibration, Calibrations
from latentd._errors import ProtocolError
from latentd._ffi._arguments import JsonText
from latentd._transfer.formats.tensors import Mapped, Safetensors, read_json
from latentd._transfer.listing import Listing
from latentd._transfer.reporting import SourceError, blame, need
from latentd._transfer.source import FileSet, Piece, Samples, Source, spans

INDEX = "latentd-index.json"
FORMAT, ENCODED_FORMAT = 1, 2
FILE_NAME = re.compile(r"latentd-(?P<digest>[0-9a-f]{12})-[0-9]+\.safetensors", re.I)
NO_STAMP = "00" * 16


def file_name(digest: str, number: int) -> str:
    return f"latentd-{digest[:12]}-{number:06}.safetensors"


def sum_of(hashes: Iterable[str]) -> str:
    """The digest of the samples or files with these hashes or digests."""
    return f"{sum(int(text, 16) for text in hashes) % 2**128:032x}"


def checksum(path: Path) -> str:
    hasher, mapped, step = need("xxhash").xxh3_128(), Mapped(path), 16 << 20
    for at in range(0, len(mapped.bytes), step):
        hasher.update(mapped.bytes[at : at + step])
        mapped.release()
    return str(hasher.hexdigest())


@dataclass(frozen=True)
class File:
    name: str
    bytes: int
    xxh3_128: str
    samples: int
    digest: str


def _unmasked(fields: dict[str, Any], kept: list[int]) -> tuple[dict[str, Any], Any]:
    """Puts rows back in their places, so that a mask gives them their positions again."""
    mask = np.zeros(kept[-2] + kept[-1], bool)
    for first, count in zip(kept[::2], kept[1::2], strict=True):
        mask[first : first + count] = True
    spread = {}
    for name, [array] in fields.items():
        whole = np.empty((len(mask), *array.shape[1:]), array.dtype) if array.ndim else array
        if array.ndim:
            whole[mask] = array
        spread[name] = [whole]
    return spread, [mask]


def _load(
    arrays: dict[str, Any],
    names: list[str],
    places: range,
    entries: list[Any],
    calibrations: Calibrations,
    decode: bool,
) -> Samples:
    fields = {name: [arrays[f"{place}/{name}"] for place in places] for name in names}
    for name in calibrations if decode else ():
        fields[name] = [calibrations[name].decode(rows) for rows in fields[name]]
    listed = entries[places.start : places.stop]
    metas = [JsonText(entry["meta"].encode()) if "meta" in entry else None for entry in listed]
    stamps = bytes.fromhex("".join(entry.get("stamp", NO_STAMP) for entry in listed))
    if len(stamps) != 16 * len(listed):
        raise ValueError("a stamp must have 32 hexadecimal digits")
    mask = None
    if "kept" in listed[0]:
        fields, mask = _unmasked(fields, listed[0]["kept"])
    losses = [entry.get("losses") for entry in listed]
    return Samples(fields, metas, mask, stamps, {} if decode else calibrations, losses)


def _without_stamps(load: Callable[[], Samples]) -> Samples:
    return replace(load(), stamps=None)


def _runs(entries: list[Any], first: int, size: int) -> Iterator[range]:
    """A masked sample is a run of its own."""
    for span in spans(len(entries), size):
        start = max(span.start, first)
        for place in range(start, span.stop):
            last = place + 1 == span.stop
            if last or "kept" in entries[place] or "kept" in entries[place + 1]:
                yield range(start, place + 1)
                start = place + 1


class Export:
    def __init__(self, listing: Listing, path: Path) -> None:
        self._listing, self.path = listing, path
        index = read_json(path)
        try:
            if (number := int(index["format"])) not in (FORMAT, ENCODED_FORMAT):
                raise ProtocolError(
                    f"{str(path)!r} has format {number!r}, and this latentd reads {FORMAT} "
                    f"and {ENCODED_FORMAT}; upgrade it"
                )
            self.digest: str = index["digest"]
            self.fingerprint: Any = index["fingerprint"]
            self.calibrations = {
                name: Calibration(base64.b64decode(text), name)
                for name, text in sorted(dict(index.get("calibrations", {})).items())
            }
            self.files = [File(**entry) for entry in index["files"]]
            self.size = sum(file.bytes for file in self.files)
            self.samples = sum(file.samples for file in self.files)
            whole = sum_of(file.digest for file in self.files) == self.digest
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise SourceError(path, f"it is not an export's index: {error!r}") from None
        if not whole or self.samples != index.get("samples"):
            raise SourceError(path, "its files do not add up to its digest and samples")

    def _open(self, file: File) -> tuple[FileSet, Safetensors, list[Any]]:
        fileset = FileSet(path := self._listing.require(file.name, self.path))
        with blame(path):
            if fileset.size != file.bytes:
                raise ValueError(
                    f"it is {'truncated' if fileset.size < file.bytes else 'damaged'}: it has "
                    f"{fileset.size} bytes, and the index says {file.bytes}; copy it again"
                )
            if checksum(path) != file.xxh3_128:
                raise ValueError("it is damaged: its checksum is not the index's; copy it again")
            content = Safetensors(path)
            return fileset, content, json.loads(content.metadata["samples"])

    def digest_of_first(self, count: int) -> str:
        terms = []
        for file in self.files:
            if count >= file.samples:
                terms.append(file.digest)
            elif count > 0:
                terms += [entry["hash"] for entry in self._open(file)[2][:count]]
            count -= file.samples
        return sum_of(terms)

    def pieces(self, skipped: int, *, decode: bool = False) -> Iterator[Piece]:
        for file in self.files:
            if skipped < file.samples:
                fileset, content, entries = self._open(file)
                with blame(content.path):
                    arrays = content.arrays(mapped := Mapped(content.path))
                    names = [name[2:] for name in arrays if name.startswith("0/")]
                    for run in _runs(entries, skipped, file.bytes):
                        keys = [entries[place]["key"] for place in run]
                        load = partial(
                            _load, arrays, names, run, entries, self.calibrations, decode
                        )
                        yield Piece(fileset, keys, load, run.stop / len(entries))
                        mapped.release()
            skipped -= file.samples

    def as_source(self) -> Source:
        """For an import that changes the samples, which then lose their stamps and encodings."""
        files = [self._listing.root / file.name for file in self.files]
        pieces = (
            replace(each, load=partial(_without_stamps, each.load))
            for each in self.pieces(0, decode=True)
        )
        return Source("latentd", files, pieces, {"exported": self.fingerprint})

    def bytes_of_first(self, count: int) -> int:
        """Of the files that have no later samples."""
        ends = np.cumsum([file.samples for file in self.files])
        return sum(file.bytes for file in self.files[: np.searchsorted(ends, count, "right")])


def recognise(listing: Listing) -> Export | None:
    if index := listing.find(INDEX):
        return Export(listing, index)
    if files := [file for file in listing.files if FILE_NAME.fullmatch(file.name)]:
        folder = files[0].parent
        if folder == listing.root:
            raise SourceError(
                listing.path,
                f"it is only part of an export, without {INDEX}; import the whole folder, once "
                "the export or its copy has finished",
            )
        if len(files) == len(listing.ending(".safetensors", ".pt", ".npy", ".npz", ".tar")):
            raise SourceError(
                listing.path, f"its exports lie deeper; import one, such as {str(folder)!r}"
            )
    return None
