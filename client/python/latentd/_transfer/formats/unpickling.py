"""An unpickler that hands a pickle nothing of PyTorch's or NumPy's, only stand-ins that take notes.
Arrays are made from the notes afterwards, as views of bytes that the pickle held."""

import datetime
import io
import pickle
import re
from collections import OrderedDict
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple, cast

import numpy as np

from latentd._transfer.formats.tensors import dtype_named, plain
from latentd._transfer.source import Unreadable

_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16"}
_STORAGES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8"}
_STORAGES |= {"Byte": "uint8", "Untyped": "uint8", "Bool": "bool"}
_STORAGES |= {"ComplexFloat": "complex64", "ComplexDouble": "complex128"}
_TYPE = re.compile(r"bool_?|(b?float|u?int|complex)[0-9]+(_e[0-9]m[0-9][a-z]*)?")


def _refusal(name: str) -> str:
    if name.startswith("torch._utils._rebuild"):
        return f"it has a tensor that is not dense, or has no data ({name}); save a plain one"
    return (
        f"it asks for {name}, which could run code; save only tensors, numbers, strings, lists "
        "and dicts"
    )


class _Foreign:
    """Stands for any other class or function, and ignores all that a pickle does with it."""

    name = ""

    def _ignore(self, *arguments: Any, **named: Any) -> None:
        pass

    __init__ = __setstate__ = __setitem__ = __call__ = append = extend = add = _ignore


class _Namespace(dict[str, Any]):
    def __setstate__(self, state: dict[str, Any]) -> None:
        dict.update(self, state)


class _Pending:
    __slots__ = ()

    def array(self) -> Any:
        raise ValueError("it holds a storage without its tensor")


class _Storage(_Pending):
    __slots__ = ("big_endian", "data", "dtype")

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.data: Any = b""
        self.big_endian = False


class _TorchTensor(_Pending):
    __slots__ = ("parts",)

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def array(self) -> Any:
        storage, offset, shape, strides, name, flags = self.parts
        try:
            dtype = dtype_named(name.removeprefix("torch.") if name else storage.dtype, "a tensor")
        except ValueError as error:
            return Unreadable(str(error))
        data = memoryview(storage.data)
        if 0 in shape:
            return np.empty(shape, dtype)
        last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        if min(offset, *shape, *strides, 0) < 0 or (last + 1) * dtype.itemsize > data.nbytes:
            raise ValueError("a tensor reaches beyond its storage")
        steps = [step * dtype.itemsize for step in strides]
        array: Any = np.ndarray(shape, dtype, data, offset * dtype.itemsize, steps)
        if storage.big_endian:
            array = array.view(f"u{dtype.itemsize}").byteswap().view(dtype)
        return np.asarray(-array) if flags and dict(flags).get("neg") else array


class _NumpyDtype:
    """With NumPy's own, a pickle could make pointers out of its bytes."""

    __slots__ = ("code", "order")

    def __init__(self, code: str, *flags: Any) -> None:
        self.code = code
        self.order: Any = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]
        if self.code in ("M8", "m8"):
            unit, count, *_ = state[8][1]
            self.code += f"[{count}{unit.decode()}]" * (unit != b"generic")

    def real(self) -> np.dtype[Any] | None:
        if re.fullmatch(r"[biufcSU][0-9]+|[Mm]8(\[[0-9]+[a-zA-Z]+\])?", self.code):
            dtype: np.dtype[Any] = np.dtype(self.code).newbyteorder(self.order)
            return dtype
        return None


class _NumpyArray(_Pending):
    __slots__ = ("parts",)

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, data = state
        self.parts = data, dtype, shape, "F" if fortran else "C"

    def array(self) -> Any:
        data, dtype, shape, order, *axes = self.parts
        if dtype.code in ("O4", "O8") and isinstance(data, list):
            places = np.arange(len(data)).reshape(shape).tolist()
            return _nested(data, places)
        if (real := dtype.real()) is None:
            return Unreadable(f"it has a NumPy array of {dtype.code!r}; save plain arrays")
        flat = np.frombuffer(data, real) if real.itemsize else np.zeros(shape, real)
        if axes:
            return flat.reshape(shape).transpose(*axes)
        return flat.reshape(shape, order=order)


def _nested(items: list[Any], places: Any) -> Any:
    return [_nested(items, part) for part in places] if isinstance(places, list) else items[places]


def _scalar(dtype: Any, data: Any = b"") -> Any:
    array = _NumpyArray(data, dtype, (), "C").array()
    return plain(array) if isinstance(array, np.ndarray) else array


def _tensor_v2(storage: Any, offset: Any, shape: Any, strides: Any, *more: Any) -> Any:
    return _TorchTensor(storage, offset, shape, strides, None, more[2] if more[2:] else None)


def _tensor_v3(storage: Any, offset: Any, shape: Any, strides: Any, *more: Any) -> Any:
    return _TorchTensor(storage, offset, shape, strides, more[2], more[3] if more[3:] else None)


class _Callable(NamedTuple):
    """A pickle can set the attributes of what it is given, but not those of a tuple."""

    function: Any
    name: str

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def _plain_stand_in(module: str, name: str) -> Any:
    """For the standard library's values."""
    match module.replace("__builtin__", "builtins").removesuffix("._local"), name:
        case "collections", "OrderedDict" | "Counter":
            return OrderedDict
        case "collections", "defaultdict":
            return lambda *_: {}
        case "collections", "deque":
            return lambda items=(), *_: list(items)
        case "_codecs", "encode":
            return lambda text, _: str.encode(text, "latin1")
        case "builtins", "set" | "frozenset":
            return set
        case "builtins", "bytes" | "bytearray":
            return lambda data=b"": bytes(memoryview(data))
        case "builtins", "complex":
            return complex
        case "builtins", "range" | "xrange" | "slice":
            return lambda *bounds: f"{name.removeprefix('x')}{bounds}"
        case "builtins", "list" | "dict" | "tuple" | "int" | "long" | "float" | "str" | "unicode":
            return {"long": "int", "unicode": "str"}.get(name, name)
        case "pathlib", "PosixPath" | "PurePosixPath":
            return lambda *parts: str(PurePosixPath(*parts))
        case "pathlib", "WindowsPath" | "PureWindowsPath":
            return lambda *parts: str(PureWindowsPath(*parts))
        case "datetime", "date" | "time" | "datetime" | "timedelta" | "timezone":
            return getattr(datetime, name)
        case ("decimal", "Decimal") | ("fractions", "Fraction"):
            return lambda *parts: "/".join(map(str, parts))
    return None


def _stand_in(module: str, name: str) -> Any:
    match module.replace("numpy._core", "numpy.core"), name:
        case "torch.storage", "_load_from_bytes":
            # The bytes hold more pickles, which the real function loads without restriction.
            return lambda data: Reader(strict=True).load_with_storages(data)
        case "torch._utils", "_rebuild_tensor_v2":
            return _tensor_v2
        case "torch._utils", "_rebuild_tensor_v3":
            return _tensor_v3
        case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
            return lambda tensor, *_: tensor
        case (
            "torch._utils",
            "_rebuild_device_tensor_from_cpu_tensor" | "_rebuild_device_tensor_from_numpy",
        ):
            return lambda tensor, *_: tensor
        case "torch._tensor", "_rebuild_from_type_v2":
            return lambda rebuild, kind, arguments, _: (
                rebuild(*arguments) if kind == "Tensor" else kind
            )
        case ("torch", "Tensor") | ("torch.nn.parameter", "Parameter"):
            return "Tensor"
        case "torch", "Size":
            return tuple
        case "torch", "device":
            return lambda *parts: ":".join(map(str, parts))
        case (("torch" | "numpy"), _) if _TYPE.fullmatch(name):
            return f"{module}.{name}"
        case (("torch" | "torch.storage"), _) if name.removesuffix("Storage") in _STORAGES:
            return _STORAGES[name.removesuffix("Storage")]
        case "numpy", "dtype":
            return _NumpyDtype
        case (
            ("numpy", "ndarray")
            | ("numpy.core.multiarray", "_reconstruct")
            | ("numpy.core.numeric", "_frombuffer")
        ):
            return _NumpyArray
        case "numpy.core.multiarray", "scalar":
            return _scalar
    return _plain_stand_in(module, name)


class _Unpickler(pickle.Unpickler):
    reader: "Reader"

    def find_class(self, module: str, name: str) -> Any:
        # A pickle makes instances only of true classes. It could alter one, so it gets its own.
        if (module, name) in (("argparse", "Namespace"), ("types", "SimpleNamespace")):
            return type(name, (_Namespace,), {"name": name})
        if (found := _stand_in(module, name)) is not None:
            return _Callable(found, name) if callable(found) else found
        if self.reader.strict:
            raise ValueError(_refusal(f"{module}.{name}"))
        self.reader.foreign.append(f"{module}.{name}")
        return type("Foreign", (_Foreign,), {"name": f"{module}.{name}"})

    def persistent_load(self, identity: Any) -> Any:
        _, dtype, key, _device, _length, *view = identity
        if any(view):
            raise ValueError("it has a view of a storage; save it again with a newer PyTorch")
        return self.reader.storages.setdefault(
            key, _Storage(dtype if isinstance(dtype, str) else "quantized")
        )


class Reader:
    """Reads one file: first its pickles, then the bytes of its storages, and then `finish`."""

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self.storages: dict[str, _Storage] = {}
        self.foreign: list[str] = []
        self._shows_foreign = False

    def load(self, file: io.BytesIO) -> Any:
        unpickler = _Unpickler(file)
        unpickler.reader = self
        try:
            return unpickler.load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"it is truncated, or is not a pickle: {error}") from None

    def load_with_storages(self, data: bytes | memoryview) -> Any:
        """One pickle, or the older format of `torch.save`. That is five pickles, of which the
        fourth is the value and the fifth lists its storages. Then come each storage's length in
        elements, and its bytes, which are always little-endian."""
        file = io.BytesIO(data)
        value = self.load(file)
        if type(value) is not int or value != _OLD_TORCH_MAGIC:
            if file.read(1):
                raise ValueError("something follows its pickle; save one value in each file")
            return value
        _version, _machine, value, keys = (self.load(file) for _ in range(4))
        if sorted(keys) != sorted(self.storages):
            raise ValueError("it does not list the storages that its tensors use")
        rest = memoryview(data)[file.tell() :]
        for storage in (self.storages[key] for key in keys):
            size = {"complex64": 8, "complex128": 16}.get(storage.dtype)
            size = size or dtype_named(storage.dtype, "it").itemsize
            end = 8 + int.from_bytes(rest[:8], "little") * size
            if end > len(rest):
                raise ValueError(f"it is truncated: a storage has {len(rest)} of its {end} bytes")
            storage.data, rest = rest[8:end], rest[end:]
        return value

    def finish(self, value: Any) -> Any:
        """The value as arrays and plain data. What is neither is `Unreadable`."""
        value = self._finished(value)
        # Only a pickle that is out to run code calls something and keeps no result.
        if self.foreign and not self._shows_foreign:
            raise ValueError(_refusal(self.foreign[0]))
        return value

    def _finished(self, value: Any) -> Any:
        if isinstance(value, _Foreign) or (isinstance(value, type) and issubclass(value, _Foreign)):
            self._shows_foreign = True
            return Unreadable(_refusal(cast(_Foreign, value).name))
        if isinstance(value, _Callable | type):
            return getattr(value, "name", None)
        if isinstance(value, dict):
            if any(isinstance(name, _Foreign) for name in dict.keys(value)):
                return self._finished(next(k for k in dict.keys(value) if isinstance(k, _Foreign)))
            return {name: self._finished(item) for name, item in dict.items(value)}
        if isinstance(value, list | tuple):
            return [self._finished(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(map(self._finished, value), key=repr)
        if isinstance(value, _NumpyDtype):
            return value.code if (real := value.real()) is None else str(real)
        return self._finished(value.array()) if isinstance(value, _Pending) else value
