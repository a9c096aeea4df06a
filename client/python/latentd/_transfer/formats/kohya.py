"""The caches of kohya's sd-scripts: an .npz of latents for each image, with a set of entries for
each size at which it was encoded, and perhaps an .npz of its text."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from latentd._transfer.formats import folder, pickles, tensors
from latentd._transfer.listing import Listing
from latentd._transfer.reporting import SourceError, blame
from latentd._transfer.source import FileSet, Piece, Samples, Source, one_sample

_LATENTS = re.compile(r"(?P<item>.+?)(_[0-9]{4,}x[0-9]{4,}_(?P<model>[a-z0-9]+))?", re.S)
_TEXT = re.compile(r"(?P<item>.+)_((?P<model>[a-z0-9]+)_te|te_outputs)", re.S)
_ENTRY = re.compile(r"(?P<field>.+?)(?P<size>(_[0-9]+(x[0-9]+)+)?)", re.S)

Entries = dict[str, dict[str, str]]
"""For each size, each field's name in the file."""


def _entries(path: Path) -> Entries:
    """A bad file is reported in its turn."""
    entries: Entries = {}
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if entry := _ENTRY.fullmatch(name := name.removesuffix(".npy")):
                entries.setdefault(entry["size"], {})[entry["field"]] = name
    return entries


def _is_kohya(path: Path) -> bool:
    return any({"latents", "original_size"} <= names.keys() for names in _entries(path).values())


def _read(path: Path) -> dict[str, Any]:
    with blame(path):
        return pickles.parse_npz(tensors.Mapped(path).bytes)


def _load(
    path: Path, names: dict[str, str], optional: set[str], text: Path | None, caption: Path | None
) -> Samples:
    arrays, meta = _read(path), dict[str, Any]()
    if "latents" not in names:
        raise ValueError(f"it has no latents, only {list(arrays)}")
    fields = {field: arrays[name] for field, name in names.items()}
    ranks = {"latents_flipped": fields["latents"].ndim, "alpha_mask": 2}
    fields = {
        name: np.zeros([0] * ranks[name], np.float32) for name in optional & ranks.keys()
    } | fields
    for name, value in _read(text).items() if text else ():
        if tensors.is_tensor(value) and value.ndim:
            fields[name] = value
        else:
            meta[name] = tensors.plain(value)
    if caption is not None:
        with blame(caption):
            meta["caption"] = folder.read_caption(caption)
    return one_sample(fields, meta or None)


def _pieces(
    items: dict[Path, str], texts: dict[str, Path], captions: dict[str, Path]
) -> Iterator[Piece]:
    entries = {path: _entries(path) or {"": {}} for path in items}
    optional = {field for sizes in entries.values() for names in sizes.values() for field in names}
    by_key: dict[str, tuple[Path, dict[str, str]]] = {}
    for path, item in items.items():
        for size, names in entries[path].items():
            if (other := by_key.setdefault(item + size, (path, names))[0]) != path:
                raise SourceError(path, f"{other.name!r} is of the same image; remove the older")
    for key, (path, names) in sorted(by_key.items()):
        text, caption = texts.get(items[path]), captions.get(items[path])
        if texts and text is None:
            raise SourceError(path, "others have a file of text, and it has none; cache that too")
        fileset = FileSet(path, *filter(None, [text, caption]))
        yield Piece(fileset, [key], partial(_load, path, names, optional, text, caption))


def recognise(listing: Listing) -> Source | None:
    stems = {path: listing.stem(path) for path in listing.ending(".npz")}
    texts = {path: name for path, stem in stems.items() if (name := _TEXT.fullmatch(stem))}
    latents = {
        p: n for p, stem in stems.items() if p not in texts and (n := _LATENTS.fullmatch(stem))
    }
    if not any(map(_is_kohya, list(latents)[:3])):
        return None
    models = sorted({name["model"] for name in latents.values() if name["model"]})
    if len(models) > 1:
        raise SourceError(
            listing.path,
            f"it has kohya's latents for {' and '.join(models)}; import a folder with links to the "
            "files of one",
        )
    items = {path: name["item"] for path, name in latents.items()}
    wanted, model = set(items.values()), next(iter(models), "sdxl")
    by_item = {
        n["item"]: p
        for p, n in texts.items()
        if n["item"] in wanted and (n["model"] or "sdxl") == model
    }
    captions = {listing.stem(path): path for path in listing.ending(".caption", ".txt")}
    captions = {item: path for item, path in captions.items() if item in wanted}
    images = [p for p in listing.files if p not in stems and listing.stem(p) in wanted]
    return Source(
        "kohya",
        [*items, *by_item.values()],
        _pieces(items, by_item, captions),
        {"architecture": models[0]} if models else {},
        images,
    )
