"""WebDataset's and Energon's tars, whose members make samples by their names."""

from __future__ import annotations

import gzip
import os
import tarfile
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from latentd._errors import DataWarning, Error
from latentd._transfer.formats import pickles, tensors
from latentd._transfer.listing import Listing, is_hidden
from latentd._transfer.reporting import LeftOut, blame
from latentd._transfer.source import FileSet, Piece, Samples, Source, Unreadable, one_sample

if TYPE_CHECKING:
    from typing_extensions import Self

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

Parsers = dict[str, Callable[[memoryview], Any]]
_TENSORS: Parsers = {
    **dict.fromkeys(["pth", "pt", "ckpt", "pickle", "pyd", "pkl"], pickles.parse_pickle),
    **dict.fromkeys(["safetensors", "sft", "latent"], tensors.parse_safetensors),
    "npy": pickles.parse_npy,
    "npz": pickles.parse_npz,
}
_PARSERS: Parsers = {
    **_TENSORS,
    **dict.fromkeys(["json", "jsn"], tensors.parse_json),
    **dict.fromkeys(["txt", "text", "caption", "transcript"], lambda data: str(data, "utf-8-sig")),
    **dict.fromkeys(["cls", "cls2", "class"], lambda data: np.array(int(bytes(data)))),
}


class _Header(tarfile.TarInfo):
    """`tarfile` takes a cut or damaged header for the end of the archive."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        try:
            return super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if buf == bytes(tarfile.BLOCKSIZE):
                raise
            raise tarfile.ReadError(str(error)) from None


class _Member(NamedTuple):
    folder: str
    name: str
    start: int
    size: int
    sparse: tarfile.TarInfo | None


Reads = dict[str, Callable[[], bytes | memoryview]]
"""For each of a sample's suffixes, what gives its bytes."""


def _kind(name: str) -> str:
    return name.lower().removesuffix(".gz").rpartition(".")[2]


def _load(key: str, reads: Reads) -> Samples:
    fields: dict[str, Any] = {}
    meta: dict[str, Any] = {}
    for suffix, read in reads.items():
        data, name = read(), suffix.removesuffix(".gz")
        try:
            plain = gzip.decompress(data) if suffix.endswith(".gz") else data
            value = _PARSERS[_kind(suffix)](memoryview(plain))
        except Error:
            raise
        except Exception as error:
            value = Unreadable(f"member {f'{key}.{suffix}'!r}: {error}")
        tensors.sort_out(value, name, fields, meta)
    tensors.lift_json(meta)
    if not fields:
        raise ValueError(f"sample {key!r} holds no tensor")
    return one_sample(fields, meta or None)


def _members(archive: tarfile.TarFile, left_out: LeftOut) -> list[_Member]:
    """Those that can be read. Any of them may belong to the first sample, so all come first."""
    members, stream = [], vars(archive)["fileobj"]
    while member := archive.next():
        vars(archive)["members"].clear()
        parts = [part for part in member.name.split("/") if part not in ("", ".")]
        if not (member.isfile() or member.islnk() or member.issym()) or not parts:
            continue
        if any(map(is_hidden, parts)) or parts[0][:2] == parts[0][-2:] == "__":
            continue
        if "." not in parts[-1].lower().removesuffix(".gz") or _kind(parts[-1]) not in _PARSERS:
            left_out.add("members of tars that are neither tensors nor text", [member.name])
        elif member.isfile():
            folder = "".join(f"{part}/" for part in parts[:-1])
            sparse = member if member.issparse() else None
            members.append(_Member(folder, parts[-1], member.offset_data, member.size, sparse))
        else:
            raise ValueError(
                f"member {member.name!r} is a link; make the tar with --dereference and "
                "--hard-dereference"
            )
    # Reading to the end also checks the checksum of a compressed archive.
    while rest := stream.read(1 << 20):
        if rest.strip(b"\0"):
            raise ValueError("it is damaged, or several tars joined: data follows its end")
    return members


def _cuts(member: _Member) -> list[tuple[str, str]]:
    """Each way to read its name as a key and a suffix, starting with WebDataset's own."""
    parts = member.name.split(".")
    places = range(1, len(parts) - member.name.lower().endswith(".gz"))
    return [(member.folder + ".".join(parts[:at]), ".".join(parts[at:]).lower()) for at in places]


def _tensor_suffixes(members: list[_Member]) -> set[str]:
    """WebDataset ends a key at the first dot, which makes fields of clip.1.npy and clip.2.npy.
    All samples have the same fields, so the cut that gives them those is the right one."""
    cuts = [_cuts(member) for member in members if _kind(member.name) in _TENSORS]

    def fields_by_key(longest: int) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for key, suffix in (ways[-longest:][0] for ways in cuts):
            found.setdefault(key, set()).add(suffix)
        return found

    depth = max(map(len, cuts), default=1)
    usual = fields_by_key(depth)
    counts = Counter(suffix for suffixes in usual.values() for suffix in suffixes)
    inner = {ways[0][1] for ways in cuts if len(ways) > 1}
    texts = {_cuts(member)[-1][0] for member in members if _kind(member.name) not in _TENSORS}
    captioned = len(cuts) > len(usual) and all(ways[-1][0] in texts for ways in cuts)
    # One sample cannot show what its fellows would share, but numbers and captions are signs.
    numbered = all(any(map(str.isdigit, suffix.rpartition(".")[0])) for suffix in inner)
    if len(usual) == 1 and not (captioned or (numbered and len(inner) == len(cuts) > 1)):
        return set(counts)
    if not (captioned and all(suffix[0].isdigit() for suffix in inner)):
        for longest in range(depth, 1, -1):
            first, *others = fields_by_key(longest).values()
            if others and all(suffixes == first for suffixes in others):
                return first
    # A word that most keys have is a field, which some samples lack.
    if any(not s[0].isdigit() and counts[s] > max(len(usual) // 2, 1) for s in inner):
        return set(counts)
    return {ways[-1][1] for ways in cuts}


def _named(members: list[_Member], suffixes: set[str]) -> list[tuple[str, str]]:
    """Each one's key and suffix. Text goes with the longest key that its name starts with."""
    cuts = [_cuts(member) for member in members]
    known = [next((cut for cut in ways if cut[1] in suffixes), None) for ways in cuts]
    keys = {cut[0] for cut in known if cut}
    texts = {ways[-1][0] for cut, ways in zip(known, cuts, strict=True) if not cut}
    # Beside 7.npy, 7.mask.npy is a field that others lack, unless it has a caption of its own.
    for at, (cut, ways) in enumerate(zip(known, cuts, strict=True)):
        if cut and ways[0][0] in keys and cut[0] not in texts and not ways[0][1][0].isdigit():
            known[at] = ways[0]
    return [
        cut or next((way for way in reversed(ways) if way[0] in keys), ways[0])
        for cut, ways in zip(known, cuts, strict=True)
    ]


def _runs(names: list[tuple[str, str]]) -> list[tuple[str, range, int]]:
    """Neighbours with one key: the key, their places, and the number of their sample. A run joins
    the key's last sample, unless that has one of its suffixes already."""
    runs: list[tuple[str, range, int]] = []
    samples: dict[str, tuple[int, set[str]]] = {}
    for key, group in groupby(names, key=lambda name: name[0]):
        suffixes = [suffix for _, suffix in group]
        if len(set(suffixes)) < len(suffixes):
            twice = Counter(suffixes).most_common(1)[0][0]
            raise ValueError(f"sample {key!r} has two members with the suffix {twice!r}")
        if key not in samples or samples[key][1].intersection(suffixes):
            samples[key] = len(runs), set()
        samples[key][1].update(suffixes)
        start = runs[-1][1].stop if runs else 0
        runs.append((key, range(start, start + len(suffixes)), samples[key][0]))
    return runs


class _Tar:
    def __init__(self, path: Path, archive: tarfile.TarFile, packed: bool, spool: IO[bytes]):
        self.mapped = tensors.Mapped(path)
        self._archive, self._packed, self._spool = archive, packed, spool

    def read(self, member: _Member) -> bytes | memoryview:
        if member.sparse:
            return tarfile.ExFileObject(self._archive, member.sparse).read()
        if not self._packed:
            return self.mapped.bytes[member.start : member.start + member.size]
        stream = vars(self._archive)["fileobj"]
        stream.seek(member.start)
        return bytes(stream.read(member.size))

    def keep(self, member: _Member) -> Callable[[], bytes | memoryview]:
        """For reading after later members. Going back would unpack the archive from its start."""
        if not self._packed:
            return partial(self.read, member)
        start = self._spool.seek(0, os.SEEK_END)
        self._spool.write(self.read(member))

        def read() -> bytes:
            self._spool.seek(start)
            return self._spool.read(member.size)

        return read


def _tar_pieces(
    path: Path, suffixes: set[str], dotted: Counter[str], left_out: LeftOut
) -> Iterator[Piece]:
    fileset = FileSet(path)
    with (
        open(path, "rb") as file,
        tarfile.open(fileobj=file, tarinfo=_Header) as archive,
        tempfile.SpooledTemporaryFile(16 << 20) as spool,
    ):
        members = _members(archive, left_out)
        tar = _Tar(path, archive, vars(archive)["fileobj"] is not file, spool)
        suffixes |= set() if suffixes else _tensor_suffixes(members)
        names = _named(members, suffixes)
        runs = _runs(names)
        ends = {sample: places.stop for _, places, sample in runs}
        fileset.layout = "scattered" if len(ends) < len(runs) else ""
        waiting: dict[int, Reads] = {}
        for key, places, sample in runs:
            if places.stop < ends[sample]:
                kept = {names[at][1]: tar.keep(members[at]) for at in places}
                waiting.setdefault(sample, {}).update(kept)
                continue
            reads = waiting.pop(sample, {})
            reads |= {names[at][1]: partial(tar.read, members[at]) for at in places}
            if not any(_kind(suffix) in _TENSORS for suffix in reads):
                left_out.add("keys of tars that have no tensor", [key])
                continue
            if "." in key.rpartition("/")[2]:
                dotted[next(iter(dotted), key)] += 1
            yield Piece(fileset, [key], partial(_load, key, reads), places.stop / len(members))
            tar.mapped.release()


def _pieces(files: list[Path], left_out: LeftOut) -> Iterator[Piece]:
    """The first tar with tensors settles their suffixes for all."""
    suffixes, dotted = set[str](), Counter[str]()
    for path in files:
        with blame(path):
            try:
                yield from _tar_pieces(path, suffixes, dotted, left_out)
            except (tarfile.TarError, EOFError) as error:
                cause = " ".join(str(error).split())
                raise ValueError(f"it is truncated, or is not a tar: {cause}") from None
    for example, count in dotted.items():
        warnings.warn(
            f"{count} keys have dots, such as {example!r}, and each is a sample of its own with "
            f"{sorted(suffixes)}; WebDataset would end them at the first dot",
            DataWarning,
            stacklevel=2,
        )


def recognise(listing: Listing) -> Source | None:
    # What torch.save wrote is often called .pth.tar.
    files = [
        file
        for file in listing.ending(*SUFFIXES)
        if not file.name.lower().endswith(".pth.tar") or tarfile.is_tarfile(file)
    ]
    if not files:
        return None
    indexes = listing.ending(".tar.idx")  # Energon's
    return Source("webdataset", files, _pieces(files, listing.left_out), other_files=indexes)
