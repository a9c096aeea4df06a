"""SpecForge's hidden states: a file from `torch.save` for each conversation, perhaps gzipped."""

import gzip
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from latentd._transfer.formats import pickles, tensors
from latentd._transfer.listing import Listing
from latentd._transfer.reporting import SourceError, blame
from latentd._transfer.source import FileSet, Piece, Samples, Source, check_rows, one_sample

_NAME = re.compile(r"data_([0-9]{1,18})\.ckpt(\.gz)?", re.I)


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    data, fields, meta = tensors.Mapped(path).bytes, dict[str, Any](), dict[str, Any]()
    if path.suffix.lower() == ".gz":
        content = pickles.parse_pickle(memoryview(gzip.decompress(data)))
    else:
        content = pickles.parse_pickle(data, path)
    tensors.sort_out(content, "", fields, meta)
    return fields, meta


def _load(path: Path) -> Samples:
    fields, meta = _read(path)
    # Its hidden states keep a batch axis, and its tokens do not.
    fields = {
        name: value[0] if tensors.is_tensor(value) and value.ndim > 1 and len(value) == 1 else value
        for name, value in fields.items()
    }
    check_rows(fields, "input_ids")
    return one_sample(fields, meta or None)


def _pieces(numbers: dict[Path, int]) -> Iterator[Piece]:
    by_key: dict[int, Path] = {}
    for path, key in numbers.items():
        if (other := by_key.setdefault(key, path)) != path:
            raise SourceError(path, f"{str(other)!r} has the same number; remove one of them")
    for key, path in sorted(by_key.items()):
        yield Piece(FileSet(path), [key], partial(_load, path))


def _is_specforge(path: Path) -> bool:
    with suppress(SourceError), blame(path):
        names = _read(path)[0].keys()
        return "input_ids" in names and any("hidden_state" in name for name in names)
    return False


def recognise(listing: Listing) -> Source | None:
    numbers = {path: int(name[1]) for path in listing.files if (name := _NAME.fullmatch(path.name))}
    if not any(map(_is_specforge, list(numbers)[:3])):
        return None
    return Source("specforge", list(numbers), _pieces(numbers))
