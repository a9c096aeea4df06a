"""Folders with a file for each sample."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from latentd._arguments import Key
from latentd._transfer import pickles, tensors
from latentd._transfer.listing import Listing
from latentd._transfer.source import Origin, Piece, Samples, Source, SourceError, one_sample

SUFFIXES = (".safetensors", ".pt", ".pth", ".npy", ".npz")


def _load(path: Path) -> Samples:
    fields: dict[str, Any] = {}
    meta: dict[str, Any] = {}
    match path.suffix.lower():
        case ".safetensors":
            file = tensors.Safetensors(path)
            fields, meta = file.arrays(), file.metadata
        case ".npy":
            tensors.sort_out(tensors.parse_npy(tensors.Mapped(path).bytes), "", fields, meta)
        case ".npz":
            tensors.sort_out(tensors.parse_npz(tensors.Mapped(path).bytes), "", fields, meta)
        case _:
            tensors.sort_out(pickles.read_torch(path), "", fields, meta)
    if not fields:
        raise ValueError("it holds no tensor")
    return one_sample(fields, meta or None)


def _pieces(listing: Listing, files: list[Path]) -> Iterator[Piece]:
    stems = [listing.stem(file) for file in files]
    numbered = all(re.fullmatch(r"[0-9]{1,18}", stem) for stem in stems)
    by_key: dict[Key, Path] = {}
    for file, stem in zip(files, stems, strict=True):
        key = int(stem) if numbered else stem
        if (other := by_key.setdefault(key, file)) != file:
            raise SourceError(file, f"{other.name!r} has the key {key!r} too; rename one of them")
    # In the order of the keys, which is the order that loaders read in.
    for key in sorted(by_key):
        yield Piece(Origin(by_key[key]), [key], partial(_load, by_key[key]))


def recognise(listing: Listing) -> Source | None:
    files = listing.ending(*SUFFIXES)
    return Source("files", files, _pieces(listing, files)) if files else None
