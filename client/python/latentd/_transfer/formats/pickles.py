"""Reads what `torch.save`, `pickle` and `np.save` wrote, without running code from it. Tensors come
back as NumPy arrays.

PyTorch's restricted loader reads only protocol 2, no plain pickle and no NumPy value, so all of
them go through unpickling.py.
"""

import io
import math
import re
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from latentd._transfer.formats import unpickling

_ZIP = b"PK\3\4"
_ZIP_HEADER = struct.Struct("<26xHH")
"""Comes before each record, and ends with the lengths of the two parts that follow it."""


def _load_zip(data: memoryview, archive: zipfile.ZipFile) -> Any:
    """A folder with the pickle, and a record for each storage. Those are viewed where they lie."""
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def record(name: str) -> memoryview:
        if (entry := entries.get(name)) is None:
            raise zipfile.BadZipFile(f"it has no record {name!r}")
        if entry.compress_type != zipfile.ZIP_STORED:
            return memoryview(archive.read(entry))
        lengths = _ZIP_HEADER.unpack_from(data, entry.header_offset)
        return data[entry.header_offset + _ZIP_HEADER.size + sum(lengths) :][: entry.file_size]

    reader = unpickling.Reader()
    value = reader.load(io.BytesIO(record("data.pkl")))
    for key, storage in reader.storages.items():
        storage.data = record(f"data/{key}")
        storage.big_endian = "byteorder" in entries and bytes(record("byteorder")) == b"big"
    return reader.finish(value)


def parse_pickle(data: memoryview, path: Path | None = None) -> Any:
    """A pickle, or either format of `torch.save`. `path` has the same bytes, and saves a copy."""
    if data[:4] != _ZIP:
        # A .bin file may be gigabytes of raw tokens, which must not be copied to find that out.
        if path and not re.match(rb"\x80[\2-\5]", data[:2]):
            raise ValueError("it is truncated, or is not a pickle or from torch.save")
        reader = unpickling.Reader()
        return reader.finish(reader.load_with_storages(data))
    try:
        with zipfile.ZipFile(path or io.BytesIO(data)) as archive:
            return _load_zip(data, archive)
    except zipfile.BadZipFile as error:
        raise ValueError(f"it is truncated, or is not from torch.save: {error}") from None


def parse_npy(data: memoryview) -> Any:
    npy, head = np.lib.format, io.BytesIO(data[:16384])
    try:
        old = npy.read_magic(head) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(head)
    except ValueError as error:
        raise ValueError(f"it is truncated, or is not an .npy file: {error}") from None
    if dtype.hasobject:
        return parse_pickle(data[head.tell() :])
    needed = head.tell() + math.prod(shape) * dtype.itemsize
    if needed != len(data):
        cause = "it is truncated" if needed > len(data) else "something follows its array"
        raise ValueError(f"{cause}: it has {len(data)} bytes, and its header says {needed}")
    return np.ndarray(shape, dtype, data, head.tell(), order="F" if fortran else "C")


def parse_npz(data: memoryview) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return {
                name.removesuffix(".npy"): parse_npy(memoryview(archive.read(name)))
                for name in archive.namelist()
            }
    except zipfile.BadZipFile as error:
        raise ValueError(f"it is truncated, or is not an .npz file: {error}") from None
