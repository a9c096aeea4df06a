"""Folders with a subfolder for each field, in which a sample's files have the same name."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from latentd._errors import Error, warn
from latentd._transfer.formats import folder, tensors
from latentd._transfer.listing import Listing
from latentd._transfer.reporting import OPTIONS, SourceError, blame
from latentd._transfer.source import FileSet, Piece, Samples, Source, one_sample

Files = dict[str, dict[str, Path]]
"""By subfolder, and then by their path in it without the suffix."""


def _load(files: dict[str, Path]) -> Samples:
    fields, meta = dict[str, Any](), dict[str, Any]()
    for name, path in files.items():
        with blame(path):
            if path.suffix.lower() == ".json":
                meta[name] = tensors.read_json(path)
            elif path.suffix.lower() in folder.SIDECARS:
                meta[name] = folder.read_caption(path)
            else:
                own, entries = folder.read(path)
                fields |= {name if len(own) == 1 else f"{name}.{n}": of for n, of in own.items()}
                meta |= {f"{name}.{entry}": value for entry, value in entries.items()}
    return one_sample(fields, meta or None)


def _pieces(listing: Listing, found: Files, of_tensors: list[str]) -> Iterator[Piece]:
    stems = sorted({stem for name in of_tensors for stem in found[name]})
    keys = folder.keys_of(stems)
    if len(set(keys)) < len(keys):
        raise SourceError(listing.path, "its subfolders write the same number in several ways")
    for key, stem in sorted(zip(keys, stems, strict=True)):
        files = {name: paths[stem] for name, paths in found.items() if stem in paths}
        if lacking := [name for name in of_tensors if name not in files]:
            path = next(files[name] for name in of_tensors if name in files)
            raise SourceError(path, f"{lacking[0]!r} has no file {stem!r}; add it, or remove this")
        yield Piece(FileSet(*files.values()), [key], partial(_load, files))


def _kind(path: Path) -> Any:
    """What the samples of one field have in common, whatever their sizes."""
    with suppress(Error), blame(path):
        arrays = folder.read(path)[0].items()
        return [(name, of.dtype, of.ndim) for name, of in arrays if tensors.is_tensor(of)]
    return None


def _are_fields(listing: Listing, found: Files, of_tensors: list[str]) -> bool:
    """Splits and classes have folders too, and their files may also have the same names."""
    stems = [set(found[name]) for name in of_tensors]
    if len(stems) < 2 or len(shared := set.intersection(*stems)) * 2 <= len(set().union(*stems)):
        return False
    kinds = [_kind(found[name][min(shared)]) for name in of_tensors]
    if None not in kinds and any(kind != kinds[0] for kind in kinds):
        return True
    warn(
        f"the files in {' and '.join(map(repr, of_tensors[:3]))} of {str(listing.path)!r} have the "
        "same names, and each becomes a sample of its own. If they are fields of the same samples, "
        f'import them under a new name with {OPTIONS["format"]} "subfolders"'
    )
    return False


def recognise(listing: Listing, is_asked_for: bool = False) -> Source | None:
    found: Files = {}
    for path in listing.ending(*folder.SUFFIXES, *folder.SIDECARS):
        name, _, stem = listing.stem(path).partition("/")
        if stem and (other := found.setdefault(name, {}).setdefault(stem, path)) != path:
            if is_asked_for:
                raise SourceError(path, f"{other.name!r} has the same name; move it to a subfolder")
            return None
    of_tensors = [
        name
        for name, paths in found.items()
        if any(path.suffix.lower() not in folder.SIDECARS for path in paths.values())
    ]
    if not of_tensors or not (is_asked_for or _are_fields(listing, found, of_tensors)):
        return None
    stems = {stem for name in of_tensors for stem in found[name]}
    files = [path for paths in found.values() for stem, path in paths.items() if stem in stems]
    return Source("subfolders", files, _pieces(listing, found, of_tensors))
