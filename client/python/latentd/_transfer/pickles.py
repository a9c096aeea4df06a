"""Reads what `torch.save` and `pickle` wrote, without running code from it. Tensors come back as
NumPy arrays."""

import io
import pickle
import re
import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from latentd._errors import UsageError
from latentd._transfer.source import need
from latentd._transfer.tensors import dtype_named

_REBUILDERS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")


def _refusal(name: str) -> ValueError:
    return ValueError(
        f"it asks for {name}, which could run code; save only tensors, numbers, strings, lists "
        "and dicts"
    )


def _torch_load(file: Path | io.BytesIO, mmap: bool = False) -> Any:
    torch = need("torch")
    if torch.__version__ < "2.6":
        raise UsageError(
            f"a file can run code in spite of the restricted loader of PyTorch "
            f"{torch.__version__}; importing pickles needs 2.6 or later"
        )
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        # PyTorch's own message is a page on how to turn the restriction off.
        if asked := re.search(r"GLOBAL (\S+)", str(error)):
            raise _refusal(asked[1]) from None
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip()
        cause = re.split(r"\. |\n", cause)[0] or "it ends early"
        raise ValueError(f"it is truncated, or is not from torch.save: {cause}") from None


def read_torch(path: Path) -> Any:
    with open(path, "rb") as file:
        zipped = file.read(4) == b"PK\3\4"
    return _as_arrays(_torch_load(path, mmap=zipped))


def parse_torch(data: memoryview) -> Any:
    return _as_arrays(_torch_load(io.BytesIO(data)))


class _Dtype:
    """Stands in for NumPy's, with which a pickle could make pointers out of its own bytes."""

    def __init__(self, code: str, *flags: Any) -> None:
        if not re.fullmatch(r"[biufSU][0-9]+", code):
            raise _refusal(f"an array of {code!r}")
        self.real = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.real = self.real.newbyteorder(state[1])


def _array(data: Any, dtype: _Dtype, shape: Any, order: Any) -> Any:
    return np.frombuffer(bytes(memoryview(data)), dtype.real).reshape(shape, order=order)


class _Array:
    def __init__(self, array: Any = None) -> None:
        self.array = array

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, data = state
        self.array = _array(data, dtype, shape, "F" if fortran else "C")


class _Unpickler(pickle.Unpickler):
    """PyTorch's restricted one cannot read the protocols that `pickle` uses by default."""

    def find_class(self, module: str, name: str) -> Any:
        found = self._allowed(module, name)
        # A pickle can set attributes on what it is given, so it gets nothing that is shared.
        return (lambda *arguments: found(*arguments)) if callable(found) else found

    @staticmethod
    def _allowed(module: str, name: str) -> Any:
        match module.replace("numpy._core", "numpy.core"), name:
            case "torch.storage", "_load_from_bytes":
                # The bytes hold more pickles, which the real function loads without restriction.
                return lambda data: _torch_load(io.BytesIO(data))
            case "torch._utils", _ if name in _REBUILDERS:
                return getattr(need("torch._utils"), name)
            case "torch", "Size":
                return tuple
            case "torch", _ if isinstance(vars(need("torch")).get(name), need("torch").dtype):
                return getattr(need("torch"), name)
            case "collections", "OrderedDict":
                return OrderedDict
            case "_codecs", "encode":
                return lambda text, _: str.encode(text, "latin1")
            case "numpy", "dtype":
                return _Dtype
            case ("numpy", "ndarray") | ("numpy.core.multiarray", "_reconstruct"):
                return lambda *_: _Array()
            case "numpy.core.numeric", "_frombuffer":
                return lambda *parts: _Array(_array(*parts))
            case "numpy.core.multiarray", "scalar":
                return lambda dtype, data: _array(data, dtype, (), "C").item()
        raise _refusal(f"{module}.{name}")


def parse_pickle(data: memoryview) -> Any:
    try:
        return _as_arrays(_Unpickler(io.BytesIO(data)).load())
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"it is truncated, or is not a pickle: {error}") from None


def _as_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_arrays(item) for name, item in dict.items(value)}
    if isinstance(value, list | tuple):
        return [_as_arrays(item) for item in value]
    if isinstance(value, _Array):
        return value.array
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    dtype = dtype_named(str(value.dtype).removeprefix("torch."), "a tensor")
    bits = getattr(torch, f"int{8 * dtype.itemsize}")
    return torch.Tensor.detach(value).resolve_neg().view(bits).numpy().view(dtype)
