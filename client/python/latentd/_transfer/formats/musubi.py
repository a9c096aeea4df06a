"""musubi-tuner's caches: a file of latents for each clip, and one of text for each source."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from latentd._transfer.formats.tensors import Safetensors
from latentd._transfer.listing import Listing
from latentd._transfer.reporting import SourceError, blame
from latentd._transfer.source import FileSet, Piece, Samples, Source, one_sample

_LATENTS = re.compile(r"(?P<key>(?P<item>.+)_[0-9]+x[0-9]+)_(?P<model>[a-z0-9]+)", re.S)
_TEXT = re.compile(r"(?P<item>.+)_(?P<model>[a-z0-9]+)_te", re.S)
_FRAMES = re.compile(r"_[0-9]+-[0-9]+(-[0-9]+)?$")
_DTYPE = re.compile(r"_(bool|b?float[0-9]+(_e[0-9]m[0-9][a-z]*)?|u?int[0-9]+)$")
_SIZE = re.compile(r"_[0-9]+(x[0-9]+)+$")


def _field(name: str) -> str:
    """As musubi-tuner's own batches call it."""
    name = _DTYPE.sub("", name.removeprefix("varlen_"))
    return _SIZE.sub("", name) if name.startswith("latents_") else name


def _blanks(files: list[Path]) -> dict[str, Any]:
    """A tensor of zero length for every field that any file has."""
    blanks: dict[str, Any] = {}
    for path in files:
        # A bad file is reported in its turn, once those before it are stored.
        with suppress(ValueError, OSError):
            for name, blank in Safetensors(path).blanks().items():
                blanks.setdefault(_field(name), blank)
    return blanks


def _load(files: list[Path], blanks: dict[str, Any]) -> Samples:
    fields: dict[str, Any] = {}
    meta: dict[str, str] = {}
    for path in files:
        with blame(path):
            file = Safetensors(path)
            for name, array in file.arrays().items():
                if fields.setdefault(_field(name), array) is not array:
                    raise ValueError(f"{name!r} is the second tensor for field {_field(name)!r}")
        meta = file.metadata | meta
    return one_sample(blanks | fields, meta)


def _pieces(
    listing: Listing, latents: dict[Path, re.Match[str]], texts: dict[str, Path]
) -> Iterator[Piece]:
    def text_of(item: str) -> Path | None:
        return texts.get(item) or texts.get(_FRAMES.sub("", item))

    paired = {path: text_of(name["item"]) for path, name in latents.items()}
    used = {text for text in paired.values() if text}
    listing.left_out.add("text without latents", sorted(set(texts.values()) - used))
    blanks = _blanks([*latents, *sorted(used)])
    for path, name in sorted(latents.items(), key=lambda entry: entry[1]["key"]):
        if texts and paired[path] is None:
            wanted = f"{Path(_FRAMES.sub('', name['item'])).name}_{name['model']}_te.safetensors"
            raise SourceError(path, f"its text, {wanted!r}, is missing; cache it, or remove this")
        files = [file for file in (path, paired[path]) if file]
        yield Piece(FileSet(*files), [name["key"]], partial(_load, files, blanks))


def _is_musubi(path: Path) -> bool:
    with suppress(ValueError, OSError):
        return {"architecture", "format_version"} <= Safetensors(path).metadata.keys()
    return False


def recognise(listing: Listing) -> Source | None:
    stems = {path: listing.stem(path) for path in listing.ending(".safetensors")}
    latents = {path: name for path, stem in stems.items() if (name := _LATENTS.fullmatch(stem))}
    if not any(map(_is_musubi, latents)):
        return None
    models = sorted({name["model"] for name in latents.values()})
    if len(models) > 1:
        raise SourceError(
            listing.path,
            f"it has musubi-tuner's latents for {' and '.join(models)}; import a folder with "
            "links to the files of one",
        )
    texts = {
        name["item"]: path
        for path, stem in stems.items()
        if (name := _TEXT.fullmatch(stem)) and name["model"] == models[0]
    }
    files = [*latents, *texts.values()]
    return Source(
        "musubi-tuner", files, _pieces(listing, latents, texts), {"architecture": models[0]}
    )
