"""Reads a corpus: from memory, from files or from Hugging Face."""

from __future__ import annotations

import gzip
import io
import json
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from latentd._errors import Error, InvalidError, NotFoundError, StorageError
from latentd._transfer.listing import Listing, as_path
from latentd._transfer.reporting import LeftOut, need

IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_TEXTS = (".txt", ".jsonl", ".ndjson", ".json")
_SUFFIXES = (*_TEXTS, *(f"{suffix}.gz" for suffix in _TEXTS), ".parquet", ".npy")
_COLUMNS = ("messages", "conversations", "text", "content", "input_ids", "tokens")

Rows = Iterator[tuple[Any, str, float | None]]
"""Each with where it is, for messages, and the share of its source that has then been read."""


class Document(NamedTuple):
    value: Any
    """Text, token ids, a list of messages, or a batch of a module's inputs."""
    loss_mask: Any
    place: str
    share: float | None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except UnicodeDecodeError:
        raise InvalidError(f"{str(path)!r} is not UTF-8; save it as UTF-8") from None
    except (OSError, ValueError, EOFError) as error:
        kind = StorageError if getattr(error, "errno", None) else InvalidError
        raise kind(f"cannot read {str(path)!r}: {error}") from None


def _counted(rows: Iterable[Any], noun: str, count: int | None = None) -> Rows:
    count = len(rows) if isinstance(rows, Sized) else count
    for number, row in enumerate(rows):
        yield row, f"{noun} {number}", count and (number + 1) / count


def _text_rows(path: Path) -> Rows:
    name, size = path.name.lower(), path.stat().st_size
    with path.open("rb") as stored:
        file = gzip.GzipFile(fileobj=stored) if name.endswith(".gz") else stored
        lines, name = io.TextIOWrapper(file, "utf-8-sig"), name.removesuffix(".gz")
        if name.endswith(".json"):
            if not isinstance(rows := json.load(lines), list):
                raise ValueError("a .json file holds a list, and .jsonl has a value on each line")
            yield from _counted(rows, "item")
            return
        for number, line in enumerate(lines, 1):
            if "\0" in line:
                raise ValueError(f"line {number} has NUL bytes, as UTF-16 does; save it as UTF-8")
            if not (line := line.lstrip("\ufeff").rstrip()):
                continue
            try:
                row = line if name.endswith(".txt") else json.loads(line)
            except ValueError as error:
                raise ValueError(f"line {number} is not one whole JSON value: {error}") from None
            yield row, f"line {number}", stored.tell() / size


def _file_rows(path: Path, column: str | None) -> Rows:
    if path.suffix.lower() == ".npy":
        ids = np.load(path, mmap_mode="r")
        return _counted(ids[None] if ids.ndim == 1 else ids, "row")
    if path.suffix.lower() != ".parquet":
        return _text_rows(path)
    file = need("pyarrow.parquet", "capture").ParquetFile(path)
    names = file.schema_arrow.names
    wanted = {_column_of(names, column, repr(str(path))), "loss_mask", "attention_mask"}
    batches = file.iter_batches(256, columns=[name for name in names if name in wanted])
    rows = (row for batch in batches for row in batch.to_pylist())
    return _counted(rows, "row", file.metadata.num_rows)


def _rows_of_files(paths: list[Path], column: str | None) -> Rows:
    sizes, before = [os.path.getsize(path) if path.exists() else 0 for path in paths], 0
    total = max(sum(sizes), 1)
    for path, size in zip(paths, sizes, strict=True):
        with _reading(path):
            for row, place, share in _file_rows(path, column):
                yield row, f"{place} of {str(path)!r}", (before + (share or 0) * size) / total
        before += size


def _of_hugging_face(load: Callable[[Any], Any], source: str) -> Rows:
    try:
        dataset = load(need("datasets", "capture"))
    except (OSError, ValueError) as error:
        raise NotFoundError(f"cannot load the dataset {source!r}: {error}") from error
    return _rows_in_memory(dataset)


def _rows_in_memory(data: Any) -> Rows:
    if isinstance(data, Mapping) and "input_ids" in data:
        return _counted([data], "batch")
    if isinstance(data, Mapping):
        raise InvalidError(f"the data has the splits or entries {list(data)}; pass one of them")
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise InvalidError(f"data is a path, a list or a dataset, not {reprlib.repr(data)}")
    return _counted(data, "item")


def listing_of(data: Any) -> Listing | None:
    """None unless the data is a file or a folder."""
    if not isinstance(data, str | os.PathLike) or str(data).startswith("hf:"):
        return None
    if not os.path.exists(path := as_path("data", data)):
        raise NotFoundError(
            f"there is no file or folder {reprlib.repr(str(data))}; put one text in a list, and "
            'write a dataset on Hugging Face as "hf:NAME"'
        )
    return Listing(path, LeftOut())


def _rows(data: Any, listing: Listing | None, column: str | None) -> Rows:
    if listing is None and isinstance(data, str):
        parts = data.split(":")[1:3]
        return _of_hugging_face(
            lambda hf: hf.load_dataset(*parts, split="train", streaming=True), data
        )
    if listing is None:
        is_files = isinstance(data, list | tuple) and data and isinstance(data[0], os.PathLike)
        return _rows_of_files(list(map(Path, data)), column) if is_files else _rows_in_memory(data)
    if listing.find("state.json") or listing.find("dataset_dict.json"):
        return _of_hugging_face(lambda hf: hf.load_from_disk(listing.root), str(data))
    files = [f for f in listing.ending(*_SUFFIXES) if f.stem.upper() not in ("README", "LICENSE")]
    if not files:
        raise InvalidError(
            f"{str(data)!r} has no images, and no file that ends in {', '.join(_SUFFIXES)}"
        )
    listing.leave_out_all_but(files)
    listing.left_out.warn()
    return _rows_of_files(files, column)


def _column_of(names: Iterable[str], wanted: str | None, place: str) -> str:
    names = list(names)
    usual = [name for name in ([wanted] if wanted else _COLUMNS) if name in names]
    if not usual and (wanted or len(names) != 1):
        raise InvalidError(
            f"{place} has the columns {reprlib.repr(names)}, and not "
            f"{' or '.join(map(repr, [wanted] if wanted else _COLUMNS))}; name one with `column`"
        )
    return (usual or names)[0]


def is_batch(value: Any) -> bool:
    """A tensor of several samples, or several such inputs of a module."""
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value[:4]
        return any(getattr(item, "ndim", 0) > 1 for item in items)
    return bool(getattr(value, "ndim", 0) > 1)


def read(data: Any, listing: Listing | None, column: str | None) -> Iterator[Document]:
    """Empty documents are left out. The first row decides the column, if none is named."""
    for row, place, share in _rows(data, listing, column):
        loss_mask = None
        if isinstance(row, Mapping) and not is_batch(row):
            column = _column_of(row, column, place)
            value, loss_mask, real = row[column], row.get("loss_mask"), row.get("attention_mask")
            if real is not None and column in ("input_ids", "tokens"):
                value = np.asarray(value)[(real := np.asarray(real, bool))]
                loss_mask = None if loss_mask is None else np.asarray(loss_mask)[real]
            row = value
        is_blank = (
            not row.strip() if isinstance(row, str) else isinstance(row, Sized) and not len(row)
        )
        if row is not None and not is_blank:
            yield Document(row, loss_mask, place, share)
