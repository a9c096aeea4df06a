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


_LIBRARIES = {"torch": "PyTorch", "jax": "JAX", "numpy": "NumPy"}


def is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except (ImportError, ValueError):
        return False


def has_torch() -> bool:
    return is_installed("torch")


def require(framework: str) -> None:
    if framework not in tuple(_LIBRARIES):
        raise InvalidError(f'framework must be "torch", "jax" or "numpy", not {framework!r}')
    if not is_installed(framework):
        raise InvalidError(
            f'{_LIBRARIES[framework]} is not installed; install it, or pass framework="numpy"'
        )


def torch_for(framework: str) -> ModuleType | None:
    """PyTorch, or None for the others, whose arrays start as NumPy's."""
    require(framework)
    if framework != "torch":
        return None
    import torch

    return torch


def numpy_array(parts: Parts) -> Any:
    buffer, shape, dtype = parts
    return np.ndarray(shape, _dtypes.numpy_dtype(dtype), buffer)


def from_numpy(framework: str, label: str, array: Any) -> Any:
    if framework != "jax":
        return array if (torch := torch_for(framework)) is None else torch.from_numpy(array)
    from latentd._tensors import _jax

    return _jax.array_on(None, label, array)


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
    offsets: Converter | None = None
    """For `cu_seqlens`, if it cannot go where the other layouts do."""
