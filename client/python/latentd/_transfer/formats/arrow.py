"""What Hugging Face's `save_to_disk` writes, SAELens's caches among it: Arrow streams."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from latentd._transfer.formats.tensors import Mapped, plain, read_json
from latentd._transfer.listing import Listing
from latentd._transfer.reporting import LeftOut, SourceError, blame, need
from latentd._transfer.source import FileSet, Piece, Samples, Source, Unreadable, spans


def _stored(kind: Any) -> Any:
    """A type such as Array2D is a plain list unless `datasets` has been imported."""
    return getattr(kind, "storage_type", kind)


def _is_list(kind: Any) -> bool:
    types = need("pyarrow").types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _is_tensor(kind: Any) -> bool:
    if _is_list(kind := _stored(kind)):
        return _is_tensor(kind.value_type)
    types = need("pyarrow").types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _is_binary(kind: Any) -> bool:
    kind = _stored(kind)
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return "binary" in str(kind).partition("<")[0] or any(map(_is_binary, inner))


def _holds_tensors(kind: Any) -> bool:
    """Whether it is a struct, or a list of them, with a list of numbers somewhere inside."""
    if _is_list(kind := _stored(kind)):
        return _holds_tensors(kind.value_type)
    inner = [field.type for field in kind] if need("pyarrow").types.is_struct(kind) else []
    return any((_is_list(_stored(k)) and _is_tensor(k)) or _holds_tensors(k) for k in inner)


def _flat(name: str, column: Any) -> Iterator[tuple[str, Any]]:
    """Each member of a struct of tensors becomes a column, with a dotted name."""
    arrow = need("pyarrow")
    if not _holds_tensors(column.type):
        yield name, column
    elif arrow.types.is_struct(column.type):
        for field, member in zip(column.type, column.flatten(), strict=True):
            yield from _flat(f"{name}.{field.name}", member)
    else:
        lengths = column.value_lengths().fill_null(0).to_numpy()
        offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        for inner, member in _flat(name, column.flatten()):
            yield inner, arrow.LargeListArray.from_arrays(offsets, member)


def _flattened(batch: Any) -> Any:
    pairs = zip(batch.schema.names, batch.columns, strict=True)
    names, columns = zip(*(part for pair in pairs for part in _flat(*pair)), strict=True)
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two of its columns would be named {twice[0]!r}")
    return need("pyarrow").record_batch(list(columns), names=list(names))


def _tensors(column: Any, name: str, first_row: int) -> list[Any]:
    """A view for each row. Going down the nested lists, `bounds` says where each row starts."""
    if hasattr(column, "to_numpy_ndarray"):
        return list(column.to_numpy_ndarray())

    def refuse(item: Any, cause: str) -> ValueError:
        row = first_row + np.searchsorted(bounds, item, "right") - 1
        return ValueError(f"row {row} of column {name!r} {cause}")

    bounds, axes = np.arange(len(column) + 1), list[Any]()
    while True:
        column = getattr(column, "storage", column)
        if hasattr(column, "offsets"):
            offsets = column.offsets.to_numpy().astype(np.int64)
        elif _is_list(column.type):
            offsets = (column.offset + np.arange(len(column) + 1)) * column.type.list_size
        else:
            offsets = None
        if column.null_count:
            nulls = column.is_null().to_numpy(zero_copy_only=False)
            # A row without its list is a tensor of zero length.
            if axes or offsets is None or np.diff(offsets)[nulls].any():
                raise refuse(nulls.argmax(), "has a missing value")
        if offsets is None:
            break
        counts, inner = np.diff(bounds), offsets[bounds] - offsets[0]
        axes.append(np.diff(inner) // np.maximum(counts, 1))
        if (uneven := np.diff(offsets) != np.repeat(axes[-1], counts)).any():
            raise refuse(uneven.argmax(), "has lists of different lengths, unlike a tensor")
        column, bounds = column.values[int(offsets[0]) : int(offsets[-1])], inner
        if not len(column) and not _is_list(_stored(column.type)):
            break
    values = column.to_numpy(zero_copy_only=False)
    shapes = np.array(axes, np.int64).reshape(len(axes), len(bounds) - 1).T.tolist()
    starts = bounds.tolist()
    return [values[starts[i] : starts[i + 1]].reshape(shape) for i, shape in enumerate(shapes)]


def samples_of(batch: Any, first_row: int, left_out: LeftOut) -> Samples:
    if any(map(_holds_tensors, batch.schema.types)):
        batch = _flattened(batch)
    numeric = [field.name for field in batch.schema if _is_tensor(field.type)]
    binary = [field.name for field in batch.schema if _is_binary(field.type)]
    others = [name for name in batch.schema.names if name not in numeric and name not in binary]
    left_out.add_once("columns of bytes", binary)
    fields: dict[str, Any] = {}
    for name in numeric:
        try:
            fields[name] = _tensors(batch.column(name), name, first_row)
        except ValueError as error:
            fields[name] = Unreadable(str(error))
    return Samples(fields, plain(batch.select(others).to_pylist()) if others else None)


def batches(mapped: Mapped) -> Iterator[tuple[Any, int, int]]:
    """Each with where it starts and ends in the file."""
    arrow = need("pyarrow")
    file = arrow.BufferReader(arrow.py_buffer(mapped.bytes))
    try:
        reader = arrow.ipc.open_stream(file)
        end = file.tell()
        for batch in reader:
            batch.validate()
            start, end = end, file.tell()
            yield batch, start, end
    except (arrow.ArrowInvalid, OSError) as error:
        raise ValueError(f"it is truncated, or is not an Arrow stream: {error}") from None
    # To the library, a stream that is cut between two batches has just ended.
    if file.tell() == end:
        raise ValueError("it is truncated: the mark that ends an Arrow stream is missing")


def _pieces(listing: Listing, state: Path, names: list[str]) -> Iterator[Piece]:
    key = 0
    for name in names:
        fileset = FileSet(path := listing.require(name, state), first_key=key)
        with blame(path):
            mapped = Mapped(path)
            for batch, start, end in batches(mapped):
                if any(map(_holds_tensors, batch.schema.types)):
                    batch = _flattened(batch)
                    fileset.layout = "structs"
                if not any(map(_is_tensor, batch.schema.types)):
                    raise ValueError(f"none of its columns {batch.schema.names} holds numbers")
                for span in spans(len(batch), end - start):
                    keys = range(key + span.start, key + span.stop)
                    load = partial(samples_of, batch[span], keys.start, listing.left_out)
                    done = start + (end - start) * span.stop / len(batch)
                    yield Piece(fileset, keys, load, done / fileset.size)
                    mapped.release()
                key += len(batch)


def file_names(state: Path) -> list[str]:
    try:
        return [str(entry["filename"]) for entry in read_json(state)["_data_files"]]
    except (KeyError, TypeError):
        raise SourceError(state, "it must list '_data_files', each with its 'filename'") from None


def recognise(listing: Listing) -> Source | None:
    files = listing.ending(".arrow")
    if files and listing.find("dataset_dict.json"):
        inner = str(files[0].parent)
        raise SourceError(listing.path, f"it has several splits; import one, such as {inner!r}")
    if not files or (state := listing.find("state.json")) is None:
        return None
    names = file_names(state)
    files = [file for file in map(listing.find, names) if file]
    others = [state, listing.find("dataset_info.json")]
    return Source("huggingface", files, _pieces(listing, state, names), other_files=others)
