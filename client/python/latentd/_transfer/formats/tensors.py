"""Reads files of tensors as NumPy arrays, which are views of the file where the format allows."""

import json
import math
import mmap
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from latentd._tensors import _dtypes
from latentd._transfer.reporting import blame, need
from latentd._transfer.source import Unreadable

_SAFETENSORS = {"BOOL": "bool", "BF16": "bfloat16"}
_SAFETENSORS |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_SAFETENSORS |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_SAFETENSORS |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_SAFETENSORS |= {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
_WORTH_MAPPING = 256 << 10


class Mapped:
    """A file's bytes. They stay mapped as long as any view of them lives."""

    def __init__(self, path: Path) -> None:
        with open(path, "rb") as file:
            small = os.fstat(file.fileno()).st_size < _WORTH_MAPPING
            self._map = None if small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self.bytes = memoryview(file.read() if self._map is None else self._map)

    def release(self) -> None:
        """Keeps the pages that were read from adding up in this process."""
        if self._map is not None:
            self._map.madvise(mmap.MADV_DONTNEED)


def parse_json(text: bytes | memoryview) -> Any:
    try:
        # Python writes NaN, which JSON has not.
        return json.loads(bytes(text), parse_constant=str)
    except ValueError as error:
        raise ValueError(f"it is truncated, or is not JSON in UTF-8: {error}") from None


def read_json(path: Path) -> Any:
    with blame(path):
        return parse_json(path.read_bytes())


def dtype_named(name: str, owner: str) -> np.dtype[Any]:
    if name not in _dtypes.CODES:
        raise ValueError(f"{owner} is {name}, and latentd knows only {', '.join(_dtypes.CODES)}")
    return _dtypes.numpy_dtype(_dtypes.CODES[name])


def _safetensor(name: str, code: str, shape: list[int], data: Any, start: int = 0) -> Any:
    try:
        dtype = dtype_named(_SAFETENSORS.get(code, code), f"tensor {name!r}")
    except ValueError as error:
        return Unreadable(str(error))
    return np.ndarray(shape, dtype, data, start)


class Safetensors:
    """The library checks the header, and that the tensors cover the rest of the file without a gap.
    Its NumPy reader would copy them, and has no bfloat16."""

    def __init__(self, path: Path) -> None:
        library = need("safetensors")
        self.path = path
        self.layout: dict[str, tuple[str, list[int]]] = {}
        os.stat(path)  # The library's own error for a missing file has no number.
        try:
            with library.safe_open(path, "numpy") as file:
                self.metadata: dict[str, str] = file.metadata() or {}
                for name in file.offset_keys():
                    part = file.get_slice(name)
                    self.layout[name] = part.get_dtype(), part.get_shape()
        except library.SafetensorError as error:
            raise ValueError(f"it is truncated, or is not safetensors: {error}") from None

    def arrays(self, mapped: Mapped | None = None) -> dict[str, Any]:
        data = (mapped or Mapped(self.path)).bytes
        arrays, end = {}, len(data)
        for name, (code, shape) in reversed(self.layout.items()):
            bits = re.search(r"[0-9]+", code)
            end -= math.prod(shape) * (int(bits[0]) if bits else 8) // 8
            arrays[name] = _safetensor(name, code, shape, data, end)
        return arrays

    def blanks(self) -> dict[str, Any]:
        """For each tensor with axes, one with a length of 0 on all of them."""
        return {
            name: _safetensor(name, code, [0] * len(shape), b"")
            for name, (code, shape) in self.layout.items()
            if shape
        }


def parse_safetensors(data: memoryview) -> dict[str, Any]:
    """Its tensors, and its metadata if it has any."""
    content = {
        name: _safetensor(name, part["dtype"], part["shape"], part["data"])
        for name, part in need("safetensors").deserialize(bytes(data))
    }
    header = parse_json(data[8 : 8 + int.from_bytes(data[:8], "little")])
    if metadata := header.get("__metadata__"):
        content["__metadata__"] = metadata
    return content


def plain(value: Any) -> Any:
    """As JSON data."""
    if isinstance(value, np.ndarray | np.generic):
        return plain((value.astype(str) if value.dtype.kind in "Mm" else value).tolist())
    if isinstance(value, dict):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, bytes | bytearray):
        with suppress(UnicodeDecodeError):
            return value.decode()
    return value if value is None or isinstance(value, str | int | float) else str(value)


def is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "SUMm"


def first_unreadable(value: Any) -> Unreadable | None:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(first_unreadable, items)), None)
    return value if isinstance(value, Unreadable) else None


def _has_tensor(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_tensor, value.values() if isinstance(value, dict) else value))
    return is_tensor(value) or isinstance(value, Unreadable)


def sort_out(value: Any, name: str, fields: dict[str, Any], meta: dict[str, Any]) -> None:
    """Tensors become fields, and the rest meta. What is nested gets a dotted name."""
    if name in fields or name in meta:
        raise ValueError(f"two of its entries would be named {name!r}")
    if is_tensor(value) or isinstance(value, Unreadable):
        fields[name or "tensor"] = value
    elif _has_tensor(value):
        for inner, item in value.items() if isinstance(value, dict) else enumerate(value):
            sort_out(item, f"{name}.{inner}" if name else str(inner), fields, meta)
    else:
        meta[name] = plain(value)


def lift_json(meta: dict[str, Any]) -> None:
    """The entries of a sample's JSON become its meta's own, unless that would hide one."""
    if isinstance(meta.get("json"), dict) and not meta["json"].keys() & meta.keys():
        meta |= meta.pop("json")
