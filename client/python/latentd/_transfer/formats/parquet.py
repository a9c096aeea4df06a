"""Parquet files. Columns are read as Hugging Face's are, and FastVideo's three columns of bytes,
shape and dtype make one tensor."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from latentd._transfer.formats import arrow, tensors
from latentd._transfer.listing import Listing
from latentd._transfer.reporting import SourceError, blame, need
from latentd._transfer.source import FileSet, Piece, Samples, Source, Unreadable, spans

_PARTS = ("bytes", "shape", "dtype")
_SPLIT = re.compile(r"(?:^|/)(train|validation|test)(?:-[0-9]+-of-[0-9]+[^/]*$|$|/)")


def _open(path: Path) -> Any:
    try:
        return need("pyarrow.parquet").ParquetFile(path, buffer_size=1 << 20)
    except ValueError as error:
        raise ValueError(f"it is truncated, or is not Parquet: {error}") from None


def _packed(schema: Any) -> list[str]:
    names = [name.removesuffix("_bytes") for name in schema.names if name.endswith("_bytes")]
    return [name for name in names if all(f"{name}_{part}" in schema.names for part in _PARTS)]


def _dtype(name: str, field: str) -> Any:
    return tensors.dtype_named(name.removeprefix("torch."), f"tensor {field!r}")


def _blanks(files: list[Path]) -> dict[str, Any]:
    """For each packed tensor that any row has, one of zero length for the rows that lack it."""
    blanks: dict[str, Any] = {}
    for path in files:
        with suppress(ValueError, OSError):  # A bad file is reported in its turn.
            file = _open(path)
            for name in set(_packed(file.schema_arrow)) - blanks.keys():
                columns = file.read([f"{name}_shape", f"{name}_dtype"]).to_pydict().values()
                for shape, dtype in zip(*columns, strict=True):
                    if dtype:
                        blanks[name] = np.zeros([0] * len(shape or ()), _dtype(dtype, name))
                        break
    return blanks


def _unpack(batch: Any, name: str, first_row: int, blank: Any) -> Iterator[Any]:
    data, shapes, dtypes = (batch.column(f"{name}_{part}") for part in _PARTS)
    for row, (content, shape, dtype) in enumerate(
        zip(data, shapes.to_pylist(), dtypes.to_pylist(), strict=True), first_row
    ):
        buffer = content.as_buffer() if content.is_valid else b""
        if not dtype and not len(buffer):
            yield blank
        elif len(buffer) != math.prod(shape or ()) * _dtype(dtype or "", name).itemsize:
            raise ValueError(
                f"row {row} of {name!r} has {len(buffer)} bytes, for {dtype} of {shape}"
            )
        else:
            yield np.frombuffer(buffer, _dtype(dtype, name)).reshape(shape or ())


def _load(batch: Any, first_row: int, blanks: dict[str, Any], listing: Listing) -> Samples:
    packed = _packed(batch.schema)
    taken = {f"{name}_{part}" for name in packed for part in _PARTS}
    rest = batch.select([name for name in batch.schema.names if name not in taken])
    samples = arrow.samples_of(rest, first_row, listing.left_out)
    for name in packed:
        try:
            values = list(_unpack(batch, name, first_row, blanks.get(name)))
            samples.fields.update({name: values} if name in blanks else {})
        except ValueError as error:
            samples.fields[name] = Unreadable(str(error))
    if not samples.fields:
        raise ValueError(f"none of its columns {batch.schema.names} holds numbers")
    return samples


def _pieces(listing: Listing, files: list[Path]) -> Iterator[Piece]:
    splits = {found[1] for path in files if (found := _SPLIT.search(listing.stem(path)))}
    if len(splits) > 1:
        raise SourceError(
            listing.path,
            f"it has the splits {sorted(splits)}; import a folder with the files of one",
        )
    key, blanks = 0, _blanks(files)
    for path in files:
        fileset, first = FileSet(path, first_key=key), key
        with blame(path):
            file = _open(path)
            rows, groups = file.metadata.num_rows, range(file.num_row_groups)
            size = sum(file.metadata.row_group(group).total_byte_size for group in groups)
            for span in [next(spans(rows, size))] if rows else ():
                for batch in file.iter_batches(span.stop):
                    keys = range(key, key := key + len(batch))
                    load = partial(_load, batch, keys.start - first, blanks, listing)
                    yield Piece(fileset, keys, load, (key - first) / rows)


def recognise(listing: Listing) -> Source | None:
    files = listing.ending(".parquet")
    return Source("parquet", files, _pieces(listing, files)) if files else None
