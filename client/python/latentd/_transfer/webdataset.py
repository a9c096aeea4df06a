"""WebDataset's and Energon's tars, in which a sample's members follow each other."""

import gzip
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from latentd._errors import Error
from latentd._transfer import pickles, tensors
from latentd._transfer.listing import Listing, is_hidden
from latentd._transfer.source import Origin, Piece, Samples, Source, blame, leave_out, one_sample

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

Parsers = dict[str, Callable[[memoryview], Any]]
_TENSORS: Parsers = {
    **dict.fromkeys(["pth", "pt"], pickles.parse_torch),
    **dict.fromkeys(["pickle", "pyd", "pkl"], pickles.parse_pickle),
    "npy": tensors.parse_npy,
    "npz": tensors.parse_npz,
    "safetensors": tensors.parse_safetensors,
}
_PARSERS: Parsers = {
    **_TENSORS,
    **dict.fromkeys(["json", "jsn"], tensors.parse_json),
    **dict.fromkeys(["txt", "text", "transcript"], lambda data: str(data, "utf-8-sig")),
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


def _kind(suffix: str) -> str:
    return suffix.removesuffix(".gz").rpartition(".")[2]


def _load(key: str, members: dict[str, memoryview]) -> Samples:
    fields: dict[str, Any] = {}
    meta: dict[str, Any] = {}
    for suffix, data in members.items():
        try:
            plain = memoryview(gzip.decompress(data)) if suffix.endswith(".gz") else data
            value = _PARSERS[_kind(suffix)](plain)
            tensors.sort_out(value, suffix.removesuffix(".gz"), fields, meta)
        except Error:
            raise
        except Exception as error:
            raise ValueError(f"member {f'{key}.{suffix}'!r}: {error}") from error
    if isinstance(meta.get("json"), dict) and not meta["json"].keys() & meta.keys():
        meta |= meta.pop("json")
    if not fields:
        raise ValueError(f"sample {key!r} holds no tensor")
    return one_sample(fields, meta or None)


def _members(path: Path, unknown: set[str]) -> Iterator[tuple[str, str, memoryview, float]]:
    """The key, suffix and bytes of each that can be read, and the share of the file up to it."""
    mapped = tensors.Mapped(path)
    with open(path, "rb") as file, tarfile.open(fileobj=file, tarinfo=_Header) as archive:
        stream: Any = archive.fileobj
        while member := archive.next():
            vars(archive)["members"].clear()
            parts = [part for part in member.name.split("/") if part not in ("", ".")]
            if not (member.isfile() or member.islnk() or member.issym()) or not parts:
                continue
            base, _, suffix = parts[-1].partition(".")
            if not suffix or any(map(is_hidden, parts)) or parts[0][:2] == parts[0][-2:] == "__":
                continue
            if _kind(suffix := suffix.lower()) not in _PARSERS:
                unknown.add("." + _kind(suffix))
                continue
            if not member.isfile():
                raise ValueError(
                    f"member {member.name!r} is a link; make the tar with --dereference and "
                    "--hard-dereference"
                )
            if stream is file and not member.issparse():
                data = mapped.bytes[member.offset_data : member.offset_data + member.size]
            else:
                data = memoryview(tarfile.ExFileObject(archive, member).read())
            if len(data) < member.size:
                raise ValueError(f"it is truncated, within member {member.name!r}")
            yield "/".join([*parts[:-1], base]), suffix, data, file.tell() / len(mapped.bytes)
            mapped.release()
        # Reading to the end also checks the checksum of a compressed archive.
        while rest := stream.read(1 << 20):
            if rest.strip(b"\0"):
                raise ValueError("it is damaged, or several tars joined: data follows its end")


def _samples(path: Path, unknown: set[str]) -> Iterator[tuple[str, dict[str, memoryview], float]]:
    """A sample is known to be whole only when the next one starts, or the archive ends well."""
    current, members = "", dict[str, memoryview]()
    try:
        for key, suffix, data, share in _members(path, unknown):
            if key != current:
                if members:
                    yield current, members, share
                current, members = key, {}
            if members.setdefault(suffix, data) is not data:
                raise ValueError(f"sample {key!r} has two members with the suffix {suffix!r}")
    except (tarfile.TarError, EOFError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"it is truncated, or is not a tar: {cause}") from None
    if members:
        yield current, members, 1.0


def _pieces(files: list[Path]) -> Iterator[Piece]:
    unknown: set[str] = set()
    bare, example = 0, ""
    for path in files:
        origin = Origin(path)
        with blame(path):
            for key, members, share in _samples(path, unknown):
                if any(_kind(suffix) in _TENSORS for suffix in members):
                    yield Piece(origin, [key], partial(_load, key, members), share)
                else:
                    bare, example = bare + 1, example or key
    leave_out("members that are neither tensors nor text", sorted(unknown))
    leave_out(f"keys without a tensor, {bare} in all, such as", [example] if bare else [])


def recognise(listing: Listing) -> Source | None:
    files = listing.ending(*SUFFIXES)
    return Source("webdataset", files, _pieces(files)) if files else None
