"""Wraps the library's memory as NumPy arrays or PyTorch tensors, without copying."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from latentd import _dtypes
from latentd._errors import InvalidError

Maker = Callable[[Any], Any]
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


def torch_tensor(torch: ModuleType, parts: Parts) -> Any:
    buffer, shape, code = parts
    dtype = getattr(torch, _dtypes.NAMES[code])
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(buffer, dtype=dtype).view(shape)


@dataclass(frozen=True, slots=True)
class Makers:
    """How a stream's tensors are made: see `_native.Pass`."""

    capsules: bool
    fields: tuple[Maker, ...]
    info: Maker
    """For sample ids and positions, which stay on the host."""
    layout: Maker
    """For offsets, position ids and masks, which go where the fields do."""


def _then(first: Maker, second: Maker) -> Maker:
    return lambda raw: second(first(raw))


def _viewing(dtype: Any) -> Maker:
    return lambda tensor: tensor.view(dtype)


def _mover(torch: ModuleType, device: Any) -> Maker | None:
    try:
        target = torch.device("cpu" if device is None else device)
        torch.empty(0, device=target)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InvalidError(f"device {device!r} cannot be used: {error}") from None
    return None if target.type == "cpu" else lambda tensor: tensor.to(target)


def makers(framework: str, dtypes: list[int], device: Any, last: Maker | None) -> Makers:
    torch = torch_for(framework)
    if torch is None:
        if device not in (None, "cpu") or last is not None:
            raise InvalidError('`device` and `dtensor` need framework="torch"')
        return Makers(False, (numpy_array,) * len(dtypes), numpy_array, numpy_array)

    # The public function wraps this one in Python, which costs more than all the rest of next().
    plain: Maker = getattr(torch._C, "_from_dlpack", torch.from_dlpack)
    move = _mover(torch, device)

    def for_field(code: int) -> Maker:
        name = _dtypes.NAMES[code]
        maker = plain
        for step in (
            _viewing(getattr(torch, name)) if name.startswith("float8") else None,
            move,
            last,
        ):
            maker = maker if step is None else _then(maker, step)
        return maker

    layout = plain if move is None else _then(plain, move)
    return Makers(True, tuple(for_field(code) for code in dtypes), plain, layout)
