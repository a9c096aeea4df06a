"""diffusion-pipe's caches. Each bucket has a folder of latents, and each text encoder one of text.
A folder has shards of dicts from `torch.save`, and an SQLite file that says where each one is."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from latentd._transfer.formats import pickles, tensors
from latentd._transfer.listing import Listing
from latentd._transfer.reporting import SourceError, blame
from latentd._transfer.source import FileSet, Piece, Samples, Source, one_sample


@dataclass(frozen=True)
class _Item:
    shard: Path
    offset: int
    size: int

    def read(self) -> tuple[dict[str, Any], dict[str, Any]]:
        fields, meta = dict[str, Any](), dict[str, Any]()
        with blame(self.shard):
            data = tensors.Mapped(self.shard).bytes[self.offset : self.offset + self.size]
            tensors.sort_out(pickles.parse_pickle(data), "", fields, meta)
        return fields, meta


def _items(database: Path) -> list[_Item]:
    with (
        blame(database),
        closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as base,
    ):
        items = base.execute("SELECT shard, shard_index FROM items").fetchall()
        places = {
            shard: base.execute(f"SELECT offset, size FROM shard_{int(shard)}").fetchall()
            for shard in {shard for shard, _ in items}
        }
        return [_Item(database.with_name(f"shard_{int(n)}.bin"), *places[n][at]) for n, at in items]


class _Survey:
    """Items are listed with their source file, and only reading them tells which that is."""

    def __init__(self) -> None:
        self.blanks: dict[str, Any] = {}
        """A tensor of zero length for each field that any item has, such as a mask."""

    def sources(self, database: Path) -> list[tuple[str, _Item]]:
        found = []
        for item in _items(database):
            fields, meta = item.read()
            for name, value in fields.items():
                if tensors.is_tensor(value) and value.ndim:
                    self.blanks.setdefault(name, np.zeros([0] * value.ndim, value.dtype))
            found.append((repr(meta.get("image_spec")), item))
        return found


def _load(items: list[_Item], number: int, blanks: dict[str, Any]) -> Samples:
    fields, meta = dict(blanks), dict[str, Any]()
    for item in items:
        more, entries = item.read()
        fields, meta = fields | more, entries | meta
    meta = {name: value for name, value in meta.items() if value is not None}
    if isinstance(captions := meta.get("caption"), list) and number < len(captions):
        meta["caption"] = captions[number]
    return one_sample(fields, meta)


def _pieces(listing: Listing, buckets: list[Path], texts: list[Path]) -> Iterator[Piece]:
    survey, found = _Survey(), dict[tuple[str, str], dict[Path, list[_Item]]]()
    for database in texts:
        for source, item in survey.sources(database):
            by_folder = found.setdefault((database.parent.name, source), {})
            by_folder.setdefault(database.parent.parent, []).append(item)
    encoders = sorted({database.parent.name for database in texts})
    for database, clips in [(each, survey.sources(each)) for each in buckets]:
        bucket = database.parent.parent
        name = bucket.name if bucket == listing.root else bucket.relative_to(listing.root)
        for index, (source, clip) in enumerate(clips):
            if lacking := [encoder for encoder in encoders if (encoder, source) not in found]:
                raise SourceError(database, f"{source} has no {lacking[0]}; finish the caching")
            # Buckets of one aspect ratio share their text, which lies in a folder of its own.
            each = [found[encoder, source] for encoder in encoders]
            captions = [folders.get(bucket) or next(iter(folders.values())) for folders in each]
            if len(set(map(len, captions))) > 1:
                raise SourceError(database, f"the text encoders differ in the captions of {source}")
            for number, text in enumerate(zip(*captions, strict=True) if captions else [()]):
                items = [clip, *text]
                fileset = FileSet(*(item.shard for item in items), database)
                load = partial(_load, items, number, survey.blanks)
                yield Piece(fileset, [f"{name}/{index:06}-{number}"], load, 0)


def recognise(listing: Listing) -> Source | None:
    databases = [path for path in listing.files if path.name == "metadata.db"]
    buckets = [path for path in databases if path.parent.name == "latents"]
    if not buckets:
        return None
    if buckets[0].parent == listing.root:
        raise SourceError(
            listing.path, f"its text lies beside it; import {str(listing.root.parents[1])!r}"
        )
    if len(models := sorted({str(path.parents[2]) for path in buckets})) > 1:
        raise SourceError(listing.path, f"it has several caches; import one, such as {models[0]!r}")
    texts = [path for path in databases if path.parent.name.startswith("text_embeddings_")]
    folders = {path.parent for path in buckets + texts}
    files = [path for path in listing.files if path.parent in folders]
    lists = [
        path
        for path in listing.files
        if {"metadata", "iteration_order"} & set(path.parts[len(listing.root.parts) :])
    ]
    fingerprint = {"architecture": buckets[0].parents[2].name}
    return Source("diffusion-pipe", files, _pieces(listing, buckets, texts), fingerprint, lists)
