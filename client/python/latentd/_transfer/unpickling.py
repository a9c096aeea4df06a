"""An unpickler that hands a pickle nothing of PyTorch's or NumPy's, only stand-ins that take notes.
Arrays are made from the notes afterwards, as views of bytes that the pickle held."""

import io
import pickle
import re
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from latentd import _dtypes
from latentd._transfer.tensors import dtype_named

_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16"}
_STORAGES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8"}
_STORAGES |= {"Byte": "uint8", "Untyped": "uint8", "Bool": "bool"}


def refusal(name: str) -> ValueError:
    return ValueError(
        f"it asks for {name}, which could run code; save only tensors, numbers, strings, lists "
        "and dicts"
    )


class Pending:
    __slots__ = ()

    def array(self) -> Any:
        raise ValueError("it holds a storage without its tensor")


class _Storage(Pending):
    __slots__ = ("data", "dtype")

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.data: Any = b""


class _TorchTensor(Pending):
    __slots__ = ("parts",)

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def array(self) -> Any:
        storage, offset, shape, strides, name, flags = self.parts
        if flags and any(dict(flags).values()):
            raise ValueError(f"a tensor has the flags {flags}; save a clone of it")
        dtype = dtype_named(name or storage.dtype, "a tensor")
        data = memoryview(storage.data)
        if 0 in shape:
            return np.empty(shape, dtype)
        last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        if min(offset, *shape, *strides, 0) < 0 or (last + 1) * dtype.itemsize > data.nbytes:
            raise ValueError("a tensor reaches beyond its storage")
        steps = [step * dtype.itemsize for step in strides]
        return np.ndarray(shape, dtype, data, offset * dtype.itemsize, steps)


class _NumpyDtype:
    """With NumPy's own, a pickle could make pointers out of its bytes."""

    __slots__ = ("code", "order")

    def __init__(self, code: str, *flags: Any) -> None:
        self.code, self.order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


class _NumpyArray(Pending):
    __slots__ = ("parts",)

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, data = state
        self.parts = data, dtype, shape, "F" if fortran else "C"

    def array(self) -> Any:
        data, dtype, shape, order, *axes = self.parts
        if not re.fullmatch(r"[biufSU][0-9]+", dtype.code):
            raise refusal(f"an array of {dtype.code!r}")
        flat = np.frombuffer(data, np.dtype(dtype.code).newbyteorder(dtype.order))
        if axes:
            return flat.reshape(shape).transpose(*axes)
        return flat.reshape(shape, order=order)


def _tensor_v2(storage: Any, offset: Any, shape: Any, strides: Any, *more: Any) -> Any:
    return _TorchTensor(storage, offset, shape, strides, None, more[2] if more[2:] else None)


def _tensor_v3(storage: Any, offset: Any, shape: Any, strides: Any, *more: Any) -> Any:
    return _TorchTensor(storage, offset, shape, strides, more[2], more[3] if more[3:] else None)


class _Callable(NamedTuple):
    """A pickle can set the attributes of what it is given, but not those of a tuple."""

    function: Any

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def _stand_in(module: str, name: str) -> Any:
    match module.replace("numpy._core", "numpy.core"), name:
        case "torch.storage", "_load_from_bytes":
            # The bytes hold more pickles, which the real function loads without restriction.
            return load_old_torch
        case "torch._utils", "_rebuild_tensor_v2":
            return _tensor_v2
        case "torch._utils", "_rebuild_tensor_v3":
            return _tensor_v3
        case "torch._utils", "_rebuild_parameter":
            return lambda tensor, *_: tensor
        case "torch", "Size":
            return tuple
        case "torch", _ if name in _dtypes.CODES:
            return name
        case (("torch" | "torch.storage"), _) if name.removesuffix("Storage") in _STORAGES:
            return _STORAGES[name.removesuffix("Storage")]
        case "collections", "OrderedDict":
            return OrderedDict
        case "_codecs", "encode":
            return lambda text, _: str.encode(text, "latin1")
        case "numpy", "dtype":
            return _NumpyDtype
        case (
            ("numpy", "ndarray")
            | ("numpy.core.multiarray", "_reconstruct")
            | ("numpy.core.numeric", "_frombuffer")
        ):
            return _NumpyArray
        case "numpy.core.multiarray", "scalar":
            return lambda dtype, data: _NumpyArray(data, dtype, (), "C").array().item()
    raise refusal(f"{module}.{name}")


class _Unpickler(pickle.Unpickler):
    storages: dict[str, _Storage]

    def find_class(self, module: str, name: str) -> Any:
        found = _stand_in(module, name)
        return _Callable(found) if callable(found) else found

    def persistent_load(self, identity: Any) -> Any:
        _, dtype, key, _device, _length, view = identity
        if view is not None:
            raise ValueError("it has a view of a storage; save it again with a newer PyTorch")
        return self.storages.setdefault(key, _Storage(dtype))


def load(file: io.BytesIO, storages: dict[str, _Storage] | None = None) -> Any:
    unpickler = _Unpickler(file)
    unpickler.storages = {} if storages is None else storages
    try:
        return unpickler.load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"it is truncated, or is not a pickle: {error}") from None


def load_old_torch(data: bytes | memoryview) -> Any:
    """Five pickles, of which the fourth is the value and the fifth lists its storages. Then each
    storage's length in elements, and its bytes, which are always little-endian."""
    file, storages = io.BytesIO(data), dict[str, _Storage]()
    if load(file) != _OLD_TORCH_MAGIC:
        raise ValueError("it is not from torch.save")
    _version, _machine, value, keys = (load(file, storages) for _ in range(4))
    if sorted(keys) != sorted(storages):
        raise ValueError("it does not list the storages that its tensors use")
    rest = memoryview(data)[file.tell() :]
    for storage in (storages[key] for key in keys):
        end = 8 + int.from_bytes(rest[:8], "little") * dtype_named(storage.dtype, "it").itemsize
        if end > len(rest):
            raise ValueError(f"it is truncated: a storage has {len(rest)} of its {end} bytes")
        storage.data, rest = rest[8:end], rest[end:]
    return value
