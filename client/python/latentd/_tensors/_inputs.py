"""Turns what a writer is given into the library's columns, copying only what is not contiguous."""

import ctypes as c
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentd._errors import InvalidError
from latentd._ffi import _arguments, _structs
from latentd._tensors import _dtypes


@dataclass(frozen=True, slots=True)
class Dense:
    """A contiguous tensor in host memory, which `owner` keeps alive."""

    owner: Any
    address: int
    shape: tuple[int, ...]
    dtype: int
    itemsize: int


def dense(value: Any, label: str) -> Dense:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        dtype = _dtypes.code_of(value.dtype, f"the dtype of {label}")
        if (
            value.layout != torch.strided
            or value.is_nested
            or value.is_meta
            or hasattr(value, "placements")
        ):
            raise InvalidError(
                f"{label} must be a dense tensor with its own data, not a sparse, nested, "
                "meta or distributed one"
            )
        tensor = value.detach().resolve_neg().cpu().contiguous()
        return Dense(tensor, tensor.data_ptr(), tuple(tensor.shape), dtype, tensor.element_size())
    try:
        array = np.asarray(value, order="C")
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidError(f"{label} is not a tensor: {error}") from None
    dtype = _dtypes.code_of(array.dtype, f"the dtype of {label}")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return Dense(array, array.ctypes.data, array.shape, dtype, array.itemsize)


@dataclass(frozen=True, slots=True)
class Column:
    """One field of several samples."""

    owner: Any
    dtype: int
    rank: int
    dims: list[int]
    addresses: list[int]


def _column_of(parts: list[Dense], label: str) -> Column:
    kinds = {(part.dtype, len(part.shape)) for part in parts}
    if len(kinds) > 1:
        found = " and ".join(
            f"{_dtypes.NAMES[dtype]} with {rank} axes" for dtype, rank in sorted(kinds)
        )
        raise InvalidError(f"{label} must have one dtype and number of axes, not {found}")
    dtype, rank = kinds.pop() if kinds else (0, 0)
    dims = [length for part in parts for length in part.shape]
    return Column(parts, dtype, rank, dims, [part.address for part in parts])


def one_sample(value: Any, label: str) -> Column:
    return _column_of([dense(value, label)], label)


def many_samples(value: Any, label: str) -> Column:
    """A list with a tensor for each sample, or a tensor whose first axis counts the samples."""
    if isinstance(value, list | tuple):
        return _column_of([dense(item, label) for item in value], label)
    whole = dense(value, label)
    if not whole.shape:
        raise InvalidError(
            f"{label} is a scalar, but add_batch needs a first axis that counts samples"
        )
    count, *shape = whole.shape
    stride = math.prod(shape) * whole.itemsize
    return Column(
        whole,
        whole.dtype,
        len(shape),
        shape * count,
        [whole.address + i * stride for i in range(count)],
    )


def _as_bools(mask: Any) -> Any:
    if isinstance(mask, list | tuple) and mask and np.ndim(mask[0]):
        return [_as_bools(item) for item in mask]
    try:
        values = np.asarray(
            mask.detach().cpu().double() if hasattr(mask, "detach") else mask, dtype=float
        )
    except (ValueError, TypeError) as error:
        raise InvalidError(f"the mask is not a tensor: {error}") from None
    # An additive attention mask, with 0 for "keep", would silently keep just the padding.
    if ((values != 0) & (values != 1)).any():
        raise InvalidError("the mask must hold only 0 and 1, or booleans")
    return values == 1


def count_samples(fields: Any, keys: list[Any] | None, *, batched: bool) -> int:
    """Without reading any tensor. If it is in doubt, `prepare` will refuse them."""
    first = next(iter(fields.values()), ()) if isinstance(fields, Mapping) else ()
    if keys is not None or not batched:
        return 1 if keys is None else len(keys)
    return len(first) if isinstance(first, list | tuple) or getattr(first, "ndim", 0) > 0 else 0


@dataclass(frozen=True, slots=True)
class Prepared:
    samples: _structs.Samples
    owners: Any
    """The columns by name, the masks' column or None, and whatever else the struct points to."""
    calibrations: Mapping[str, Any] | None = None
    """Of the fields that are encoded already."""


def prepare(
    fields: Any,
    keys: list[Any] | None,
    metas: list[Any] | None,
    mask: Any,
    *,
    batched: bool,
    replace: bool,
) -> Prepared:
    if not isinstance(fields, Mapping):
        raise InvalidError(f"a sample is a dict of named tensors, not a {type(fields).__name__}")
    if not fields:
        raise InvalidError("a sample needs at least one field")
    take = many_samples if batched else one_sample
    columns = {name: take(value, f"field {name!r}") for name, value in fields.items()}
    masks = None if mask is None else take(_as_bools(mask), "the mask")

    lengths = {f"field {name!r}": len(column.addresses) for name, column in columns.items()}
    for label, values in (
        ("keys", keys),
        ("meta", metas),
        ("mask", None if masks is None else masks.addresses),
    ):
        if values is not None:
            lengths[label] = len(values)
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{label} has {length}" for label, length in lengths.items())
        raise InvalidError(f"the numbers of samples differ: {found}")
    count = next(iter(lengths.values()))

    def words(values: list[int]) -> Any:
        return _arguments.array(c.c_uint64, values)

    structs = [
        _structs.Column(
            _arguments.text("a field's name", name),
            column.dtype,
            column.rank,
            words(column.dims),
            words(column.addresses),
        )
        for name, column in columns.items()
    ]
    samples = _structs.Samples(
        c.sizeof(_structs.Samples), replace, count, column_count=len(structs)
    )
    samples.columns = table = _arguments.array(_structs.Column, structs)
    if keys is not None:
        samples.keys = c.pointer(_arguments.keys(keys))
    if metas is not None:
        texts = [None if meta is None else _arguments.json_text("meta", meta) for meta in metas]
        samples.metas = _arguments.array(c.c_char_p, texts)
    if masks is not None and count:
        if masks.rank != 1:
            raise InvalidError(
                "the mask needs one value for each row of a sample, but has "
                f"{masks.rank} axes for each"
            )
        samples.masks, samples.mask_lengths = words(masks.addresses), words(masks.dims)
    return Prepared(samples, (columns, masks, structs, table))
