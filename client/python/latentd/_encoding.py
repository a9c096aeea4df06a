"""Encoded fields: the options that ask for them, their calibrations, and encoding and decoding.

An encoded field passes from one dataset to another as it is stored: as uint8 of [rows, bytes].
"""

from __future__ import annotations

import ctypes as c
import math
import reprlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from latentd import _errors
from latentd._errors import ConflictError, InvalidError
from latentd._ffi import _arguments, _library, _structs
from latentd._ffi._handle import Handle
from latentd._ffi._library import lib
from latentd._tensors import _dtypes, _inputs
from latentd._tensors._inputs import Column, Prepared

if TYPE_CHECKING:
    from latentd._cache import Cache

BITS = {"int8": 8, "int6": 6, "int4": 4}
PLAIN = 0

_HEAD = struct.Struct("<IIIf")
_LEAST_KEYS, _MOST_KEYS, _LEAST_ROWS, _MOST_BYTES = 16, 1024, 512, 256 << 20


class Calibration:
    """A field's bits, dtype and shape, and each channel's mean and scale."""

    def __init__(self, content: bytes, field: str) -> None:
        self.content = content
        self._struct = _structs.Encoding(field.encode(), 0, content, len(content))
        _library.call(lib.latentd_decode, c.byref(self._struct), None, 0, None)
        bits, dtype, rank, _ = _HEAD.unpack_from(content)
        self.bits: int = bits
        self.dtype = _dtypes.numpy_dtype(dtype)
        self.row_shape: tuple[int, ...] = struct.unpack_from(f"<{rank}Q", content, _HEAD.size)
        groups, rest = divmod(math.prod(self.row_shape), 32)
        codes = rest if bits == 8 else -(-rest // 2) + (bits == 6) * -(-rest // 4)
        self.row_bytes: int = groups * (2 + 4 * bits) + (rest and 2 + codes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Calibration) and other.content == self.content

    def decode(self, encoded: Any) -> np.ndarray[Any, Any]:
        rows = np.ascontiguousarray(encoded)
        if rows.dtype != np.uint8 or rows.shape[1:] != (self.row_bytes,):
            raise InvalidError(
                f"encoded rows are uint8 of [rows, {self.row_bytes}], not {rows.dtype} of "
                f"{list(rows.shape)}"
            )
        out = np.empty((len(rows), *self.row_shape), self.dtype)
        _library.call(
            lib.latentd_decode, c.byref(self._struct), rows.ctypes.data, len(rows), out.ctypes.data
        )
        return out


Calibrations = dict[str, Calibration]
Request = Mapping[str | None, int | Calibration]
"""Each field's bits, or its calibration. The name None is for all fields that can be encoded."""
Option = str | Mapping[str, str | None] | None


def bits_of(choice: int | Calibration) -> int:
    return choice if isinstance(choice, int) else choice.bits


def name_of(choice: int | Calibration) -> str:
    return f"int{bits_of(choice)}" if choice else "plain"


def requested(encoding: Any, calibration: Any, *, may_be_plain: bool = False) -> Request:
    """Checks the options `encoding` and `calibration`."""
    known: dict[Any, int] = BITS | ({"plain": PLAIN, None: PLAIN} if may_be_plain else {})
    kinds = encoding if isinstance(encoding, Mapping) else {None: encoding} if encoding else {}
    request: dict[str | None, int | Calibration] = {}
    for field, kind in kinds.items():
        if kinds is encoding:
            _arguments.text("a field's name", field)
        if not isinstance(kind, str | None) or kind not in known:
            raise InvalidError(
                f"an encoding is {', '.join(repr(name) for name in known if name)}, not "
                f'{reprlib.repr(kind)}; write it as in encoding={{"resid": "int8"}}'
            )
        request[field] = known[kind]
    if calibration is not None and not isinstance(calibration, Mapping):
        raise InvalidError(
            f"calibration is a dict of rows by field, not a {type(calibration).__name__}"
        )
    for field, rows in (calibration or {}).items():
        if not request.get(field):
            raise InvalidError(
                f"calibration has the field {field!r}, which `encoding` must then name too, as in "
                f'encoding={{{field!r}: "int8"}}'
            )
        request[field] = calibrate({field: request[field]}, [{field: rows}])[field]
    return request


def parse_flag(text: str) -> Option:
    """The value of latentctl's --encoding."""
    if "=" not in text:
        return text.strip()
    pairs = [item.rpartition("=") for item in text.split(",")]
    return {field.strip(): kind.strip() for field, _, kind in pairs}


def check_agrees(request: Request | Calibrations, stored: Calibrations, dataset: str) -> None:
    """`stored` are the encodings of a dataset that has its fields."""
    for field, choice in request.items():
        found = stored.values() if field is None else [stored[field]] if field in stored else []
        if ({each.bits for each in found} or {PLAIN}) != {bits_of(choice)}:
            listed = ", ".join(f"{name!r} as {name_of(each)}" for name, each in stored.items())
            raise ConflictError(
                f"{dataset!r} stores {listed or 'no field encoded'}, so "
                f"{'it' if field is None else repr(field)} cannot be written as {name_of(choice)}; "
                "leave `encoding` out, or `copy` the dataset with the one that you want"
            )


def structs(request: Request | Calibrations) -> Any:
    def one(field: str | None, choice: int | Calibration) -> _structs.Encoding:
        content = None if isinstance(choice, int) else choice.content
        name = None if field is None else field.encode()
        return _structs.Encoding(name, bits_of(choice), content, len(content or b""))

    return _arguments.array(_structs.Encoding, [one(*pair) for pair in request.items()])


def _calibrations_at(address: int, count: int) -> Calibrations:
    found = {}
    for each in (_structs.Encoding * count).from_address(address):
        start = c.c_void_p.from_buffer(each, _structs.Encoding.calibration.offset).value or 0
        field = each.field.decode()
        found[field] = Calibration(c.string_at(start, each.calibration_size), field)
    return found


def stored_in(cache: Cache, name: str) -> Calibrations:
    return _listed(cache._handle, lib.latentd_list_encodings, name.encode())


def of_dataset(dataset: Handle) -> Calibrations:
    return _listed(dataset, lib.latentd_dataset_encodings)


def _listed(handle: Handle, function: Any, *arguments: Any) -> Calibrations:
    address, count = c.c_void_p(), c.c_size_t()
    handle.call(function, *arguments, c.byref(address), c.byref(count))
    try:
        return _calibrations_at(address.value or 0, count.value)
    finally:
        lib.latentd_free(address)


def as_encoded(
    prepared: Prepared, calibrations: Calibrations, losses: Sequence[Sequence[float]]
) -> Prepared:
    """Says that some fields are encoded already. `losses` has each sample's, or none for it."""
    if not calibrations:
        return prepared
    listed, samples = structs(calibrations), prepared.samples
    sums = np.zeros((samples.count, 2 * len(calibrations)))
    for row, own in zip(sums, losses, strict=True):
        row[:] = own or 0
    samples.encodings, samples.encoding_count = c.addressof(listed), len(listed)
    samples.losses = sums.ctypes.data
    return replace(prepared, owners=(*prepared.owners, listed, sums), calibrations=calibrations)


def pass_on_warning(text: bytes | None) -> None:
    if text:
        _errors.warn(text.decode(errors="replace"))


class Encoder:
    """Encodes samples without a daemon. Its first call makes the calibrations that it lacks."""

    def __init__(self, request: Request | Calibrations) -> None:
        listed = structs(request)
        address = _library.call_for_address(lib.latentd_encoder_open, listed, len(listed))
        self._handle = Handle(address, lib.latentd_encoder_close, "encoder")
        self.calibrations: Calibrations = {}
        self.warning: bytes | None = None
        """That of the last call."""

    def encode(self, prepared: Prepared) -> Prepared:
        """The result lasts until the next call."""
        address = self._handle.call_for_address(lib.latentd_encode, c.byref(prepared.samples))
        self.warning = lib.latentd_encoder_take_warning(self._handle.address)
        result = _structs.Samples.from_address(address)
        if not self.calibrations:
            self.calibrations = _calibrations_at(result.encodings, result.encoding_count)
        columns, *others = prepared.owners
        encoded = {
            name: Column(
                None, own.dtype, 2, own.shapes[: 2 * result.count], own.data[: result.count]
            )
            for name, own in zip(columns, result.columns[: result.column_count], strict=True)
            if name in self.calibrations
        }
        return Prepared(result, (columns | encoded, *others, prepared, self), self.calibrations)

    def encode_rows(
        self, fields: Mapping[str, Any], key: Any
    ) -> tuple[dict[str, Any], list[float]]:
        """One sample's fields as they are stored, and its losses."""
        prepared = _inputs.prepare(fields, [key], None, None, batched=False, replace=False)
        result = self.encode(prepared)
        pass_on_warning(self.warning)
        encoded = dict(fields)
        for name in self.calibrations:
            column = result.owners[0][name]
            content = c.string_at(column.addresses[0], math.prod(column.dims))
            encoded[name] = np.frombuffer(content, np.uint8).reshape(column.dims)
        return encoded, (c.c_double * (2 * len(self.calibrations))).from_address(
            result.samples.losses
        )[:]


def calibrate(
    request: Request, samples: Sequence[Any], keys: list[Any] | None = None
) -> Calibrations:
    fields = samples[0]
    if any(not isinstance(each, Mapping) or each.keys() != fields.keys() for each in samples):
        raise InvalidError(
            f"each sample is a dict of the same named tensors, unlike those of {reprlib.repr(keys)}"
        )
    columns = {name: [sample[name] for sample in samples] for name in fields}
    encoder = Encoder(request)
    encoder.encode(_inputs.prepare(columns, keys, None, None, batched=True, replace=False))
    pass_on_warning(encoder.warning)
    return encoder.calibrations


def spread(keys: Sequence[Any]) -> Iterator[Any]:
    """The keys, in an order of which any first few lie evenly over the list."""
    bits = max(len(keys) - 1, 1).bit_length()
    seen = set()
    for number in range(1 << bits):
        place = int(f"{number:0{bits}b}"[::-1], 2) * len(keys) >> bits
        if keys and place not in seen:
            seen.add(place)
            yield keys[place]


class Enough:
    """Says when the samples of such keys are enough to calibrate on."""

    def __init__(self) -> None:
        self.samples = self._rows = self._bytes = 0

    def add(self, fields: Any) -> None:
        tensors = fields.values() if isinstance(fields, Mapping) else ()
        matrices = [each for each in tensors if getattr(each, "ndim", 0) > 1]
        self.samples += 1
        self._rows += min((len(each) for each in matrices), default=0)
        self._bytes += sum(each.nbytes for each in matrices)

    def __bool__(self) -> bool:
        is_varied = self.samples >= _LEAST_KEYS and self._rows >= _LEAST_ROWS
        return is_varied or self.samples >= _MOST_KEYS or self._bytes >= _MOST_BYTES
