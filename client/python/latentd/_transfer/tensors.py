"""Reads files of tensors as NumPy arrays, which are views of the file where the format allows."""

import io
import json
import math
import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from latentd import _dtypes
from latentd._transfer.source import blame, need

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
        raise ValueError(f"it is truncated, or is not JSON: {error}") from None


def read_json(path: Path) -> Any:
    with blame(path):
        return parse_json(path.read_bytes())


def dtype_named(name: str, owner: str) -> np.dtype[Any]:
    if name not in _dtypes.CODES:
        raise ValueError(f"{owner} is {name}, and latentd knows only {', '.join(_dtypes.CODES)}")
    return _dtypes.numpy_dtype(_dtypes.CODES[name])


def _safetensors_dtype(code: str, name: str) -> np.dtype[Any]:
    return dtype_named(_SAFETENSORS.get(code, code), f"tensor {name!r}")


class Safetensors:
    """The library checks the header, and that the tensors cover the rest of the file without a gap.
    Its NumPy reader would copy them, and has no bfloat16."""

    def __init__(self, path: Path) -> None:
        library = need("safetensors")
        self.path = path
        self.layout: dict[str, tuple[np.dtype[Any], list[int]]] = {}
        os.stat(path)  # The library's own error for a missing file has no number.
        try:
            with library.safe_open(path, "numpy") as file:
                self.metadata: dict[str, str] = file.metadata() or {}
                for name in file.offset_keys():
                    part = file.get_slice(name)
                    self.layout[name] = _safetensors_dtype(part.get_dtype(), name), part.get_shape()
        except library.SafetensorError as error:
            raise ValueError(f"it is truncated, or is not safetensors: {error}") from None

    def arrays(self, mapped: Mapped | None = None) -> dict[str, Any]:
        data = (mapped or Mapped(self.path)).bytes
        arrays, end = {}, len(data)
        for name, (dtype, shape) in reversed(self.layout.items()):
            end -= math.prod(shape) * dtype.itemsize
            arrays[name] = np.ndarray(shape, dtype, data, end)
        return arrays


def parse_safetensors(data: memoryview) -> dict[str, Any]:
    return {
        name: np.ndarray(part["shape"], _safetensors_dtype(part["dtype"], name), part["data"])
        for name, part in need("safetensors").deserialize(bytes(data))
    }


def parse_npy(data: memoryview) -> Any:
    npy, head = np.lib.format, io.BytesIO(data[:16384])
    try:
        old = npy.read_magic(head) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(head)
    except ValueError as error:
        raise ValueError(f"it is truncated, or is not an .npy file: {error}") from None
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which could run code; save plain arrays")
    needed = head.tell() + math.prod(shape) * dtype.itemsize
    if needed != len(data):
        cause = "it is truncated" if needed > len(data) else "something follows its array"
        raise ValueError(f"{cause}: it has {len(data)} bytes, and its header says {needed}")
    return np.ndarray(shape, dtype, data, head.tell(), order="F" if fortran else "C")


def parse_npz(data: memoryview) -> dict[str, Any]:
    import zipfile

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return {
                name.removesuffix(".npy"): parse_npy(memoryview(archive.read(name)))
                for name in archive.namelist()
            }
    except zipfile.BadZipFile as error:
        raise ValueError(f"it is truncated, or is not an .npz file: {error}") from None


def plain(value: Any) -> Any:
    """As JSON data."""
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "SU"


def _has_tensor(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_tensor, value.values() if isinstance(value, dict) else value))
    return _is_tensor(value)


def sort_out(value: Any, name: str, fields: dict[str, Any], meta: dict[str, Any]) -> None:
    """Tensors become fields, and the rest meta. What is nested gets a dotted name."""
    if name in fields or name in meta:
        raise ValueError(f"two of its entries would be named {name!r}")
    if _is_tensor(value):
        fields[name or "tensor"] = value
    elif _has_tensor(value):
        for inner, item in value.items() if isinstance(value, dict) else enumerate(value):
            sort_out(item, f"{name}.{inner}" if name else str(inner), fields, meta)
    else:
        meta[name] = plain(value)
