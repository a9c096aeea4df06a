"""Wraps the library's memory as NumPy arrays or PyTorch tensors, without copying."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from latentd._errors import InvalidError
from latentd._tensors import _dtypes

if TYPE_CHECKING:
    from latentd._loader._delivery import Delivery

Converter = Callable[[Any], Any]
Parts = tuple[Any, tuple[int, ...], int]
"""A buffer, a shape and the library's dtype."""


def has_torch() -> bool:
    try:
        return importlib.util.find_spec("torch") is not None
    except (ImportError, ValueError):
        return False


def torch_for(framework: str) -> ModuleType | None:
    """PyTorch, or None for NumPy."""
    if framework == "numpy":
        return None
    if framework != "torch":
        raise InvalidError(f'framework must be "torch" or "numpy", not {framework!r}')
    if not has_torch():
        raise InvalidError('PyTorch is not installed; install it, or pass framework="numpy"')
    import torch

    return torch


def numpy_array(parts: Parts) -> Any:
    buffer, shape, dtype = parts
    return np.ndarray(shape, _dtypes.numpy_dtype(dtype), buffer)


def leased_array(parts: Parts) -> Any:
    """A loader's tensors come with a lease in place of a buffer."""
    lease, shape, dtype = parts
    return np.ndarray(shape, _dtypes.numpy_dtype(dtype), np.asarray(lease))


def torch_tensor(torch: ModuleType, parts: Parts) -> Any:
    buffer, shape, code = parts
    dtype = getattr(torch, _dtypes.NAMES[code])
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(buffer, dtype=dtype).view(shape)


@dataclass(frozen=True, slots=True)
class Converters:
    """How a stream's tensors are made: see `_native.Pass`."""

    field_form: int
    fields: tuple[Converter, ...]
    form: int
    info: Converter
    """For sample ids and positions, which stay on the host."""
    layout: Converter
    """For offsets, position ids and masks, which go where the fields do."""
    delivery: Delivery | None
