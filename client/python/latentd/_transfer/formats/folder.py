"""Folders with a file of tensors for each sample, and perhaps its caption or JSON beside it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from latentd._errors import Error
from latentd._ffi._arguments import Key
from latentd._transfer.formats import pickles, tensors
from latentd._transfer.listing import Listing
from latentd._transfer.reporting import SourceError, blame
from latentd._transfer.source import FileSet, Piece, Samples, Source, one_sample

_USUAL = (".safetensors", ".pt", ".pth", ".npy", ".npz")
_SHARED = (".ckpt", ".bin", ".pth.tar", ".pkl", ".pickle", ".sft", ".latent")
"""Models, settings and raw bytes have these too."""
SUFFIXES = _USUAL + _SHARED
SIDECARS = (".txt", ".text", ".caption", ".json")
_NUMBER = re.compile(r"[0-9]{1,18}")


def read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    fields: dict[str, Any] = {}
    meta: dict[str, Any] = {}
    match path.suffix.lower():
        case ".safetensors" | ".sft" | ".latent":
            file = tensors.Safetensors(path)
            return file.arrays(), dict(file.metadata)
        case ".npy":
            value = pickles.parse_npy(tensors.Mapped(path).bytes)
        case ".npz":
            value = pickles.parse_npz(tensors.Mapped(path).bytes)
        case _:
            value = pickles.parse_pickle(tensors.Mapped(path).bytes, path)
    tensors.sort_out(value, "", fields, meta)
    if not fields:
        raise ValueError("it holds no tensor")
    return fields, meta


def read_caption(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 at byte {error.start}; save it as UTF-8") from None


def _load(path: Path, sidecars: list[tuple[str, Path]]) -> Samples:
    fields, meta = read(path)
    for name, sidecar in sidecars:
        with blame(sidecar):
            if name in meta:
                raise ValueError(f"the meta of {path.name!r} has an entry {name!r} already")
            is_json = name.endswith("json")
            meta[name] = tensors.read_json(sidecar) if is_json else read_caption(sidecar)
    if any(name == "json" for name, _ in sidecars):
        tensors.lift_json(meta)
    return one_sample(fields, meta or None)


def _stem(listing: Listing, file: Path) -> str:
    stem = listing.stem(file)
    return stem[:-4] if file.name.lower().endswith(".pth.tar") else stem


def _sidecars(listing: Listing, files: list[Path]) -> dict[Path, list[tuple[str, Path]]]:
    """For a.npy, they are a.txt, a.npy.txt and a.short.txt, each with its name in the meta."""

    def unpadded(stem: str) -> str:
        return str(int(stem)) if _NUMBER.fullmatch(stem) else stem

    candidates = listing.ending(*SIDECARS)
    owners = {_stem(listing, file): file for file in files} if candidates else {}
    owners |= {stem + file.suffix: file for stem, file in owners.items()}
    owners = {unpadded(stem): file for stem, file in owners.items()} | owners
    found: dict[Path, list[tuple[str, Path]]] = {}
    for sidecar in candidates:
        stem = whole = str(sidecar.relative_to(listing.root))
        while "." in stem.rpartition("/")[2]:
            stem = stem.rpartition(".")[0]
            if owner := owners.get(stem) or owners.get(unpadded(stem)):
                found.setdefault(owner, []).append((whole[len(stem) + 1 :].lower(), sidecar))
                break
    return found


def keys_of(stems: list[str]) -> list[Key]:
    return list(map(int if all(map(_NUMBER.fullmatch, stems)) else str, stems))


def _pieces(
    listing: Listing, files: list[Path], sidecars: dict[Path, list[tuple[str, Path]]]
) -> Iterator[Piece]:
    by_key: dict[Key, Path] = {}
    for file, key in zip(files, keys_of([_stem(listing, file) for file in files]), strict=True):
        if (other := by_key.setdefault(key, file)) != file:
            raise SourceError(file, f"{other.name!r} has the key {key!r} too; rename one of them")
    # In the order of the keys, which is the order that loaders read in.
    for key in sorted(by_key):
        beside = sidecars.get(file := by_key[key], [])
        fileset = FileSet(file, *(sidecar for _, sidecar in beside))
        yield Piece(fileset, [key], partial(_load, file, beside))


def _tensor_names(files: list[Path]) -> set[str]:
    """Of the first that can be read. A bad file is reported in its turn."""
    for path in files[:3]:
        with suppress(Error), blame(path):
            if names := {name for name, item in read(path)[0].items() if tensors.is_tensor(item)}:
                return names
    return set()


def _samples(listing: Listing) -> list[Path]:
    """The most numerous kind of file that holds tensors, and the kinds with the same tensors."""
    usual = listing.ending(*_USUAL)
    others = [(files, _tensor_names(files)) for files in map(listing.ending, _SHARED)]
    kinds = [(files, names) for files, names in others if names]
    if not kinds:
        return usual
    kinds.insert(0, (usual, _tensor_names(usual)))
    _, wanted = max(kinds, key=lambda kind: len(kind[0]))
    return [file for files, names in kinds if names == wanted for file in files]


def source_of(listing: Listing, files: list[Path]) -> Source:
    sidecars = _sidecars(listing, files)
    beside = [sidecar for found in sidecars.values() for _, sidecar in found]
    return Source("files", files, _pieces(listing, files, sidecars), other_files=beside)


def recognise(listing: Listing) -> Source | None:
    files = _samples(listing)
    return source_of(listing, files) if files else None
