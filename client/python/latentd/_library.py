"""latentd.h, for ctypes. Every call releases the GIL."""

import ctypes as c
from typing import Any, NoReturn

from latentd import _errors, _native

lib = c.CDLL(_native.__file__)


def _members(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Failure(c.Structure):
    _fields_ = _members(status=c.c_int, message=c.c_char * 1020)


class Options(c.Structure):
    _fields_ = _members(
        struct_size=c.c_uint32,
        timeout_ms=c.c_uint32,
        socket=c.c_char_p,
        store=c.c_char_p,
        daemon=c.c_char_p,
        interrupted=c.c_void_p,
        context=c.c_void_p,
    )


class Tensor(c.Structure):
    _fields_ = _members(
        name=c.c_char_p,
        dtype=c.c_uint32,
        rank=c.c_uint32,
        shape=c.POINTER(c.c_uint64),
        data=c.c_void_p,
    )


class Key(c.Structure):
    _fields_ = _members(string=c.c_char_p, integer=c.c_int64)


class Keys(c.Structure):
    _fields_ = _members(
        count=c.c_size_t, strings=c.POINTER(c.c_char_p), integers=c.POINTER(c.c_int64)
    )


class Column(c.Structure):
    _fields_ = _members(
        name=c.c_char_p,
        dtype=c.c_uint32,
        rank=c.c_uint32,
        shapes=c.POINTER(c.c_uint64),
        data=c.POINTER(c.c_uint64),
    )


class Samples(c.Structure):
    _fields_ = _members(
        struct_size=c.c_uint32,
        replace=c.c_bool,
        count=c.c_size_t,
        keys=c.POINTER(Keys),
        columns=c.POINTER(Column),
        column_count=c.c_size_t,
        metas=c.POINTER(c.c_char_p),
        masks=c.POINTER(c.c_uint64),
        mask_lengths=c.POINTER(c.c_uint64),
    )


class DatasetInfo(c.Structure):
    _fields_ = _members(
        name=c.c_char_p,
        version=c.c_uint64,
        digest=c.c_char_p,
        fingerprint=c.c_char_p,
        samples=c.c_uint64,
        rows=c.c_uint64,
        string_keys=c.c_bool,
        field_count=c.c_size_t,
        fields=c.POINTER(Tensor),
    )


class Sample(c.Structure):
    _fields_ = _members(field_count=c.c_size_t, fields=c.POINTER(Tensor), meta=c.c_char_p)


class Ignore(c.Structure):
    _fields_ = _members(field=c.c_char_p, values=c.POINTER(c.c_int64), count=c.c_size_t)


class RowsOptions(c.Structure):
    _fields_ = _members(
        struct_size=c.c_uint32,
        dtype=c.c_uint32,
        batch_size=c.c_uint64,
        global_batch_size=c.c_uint64,
        data_rank=c.c_uint32,
        data_size=c.c_uint32,
        seed=c.c_uint64,
        window=c.c_uint64,
        max_steps=c.c_uint64,
        fields=c.POINTER(c.c_char_p),
        field_count=c.c_size_t,
        keys=c.POINTER(Keys),
        ignore=c.POINTER(Ignore),
        ignore_count=c.c_size_t,
        in_order=c.c_bool,
        keep_last=c.c_bool,
    )


class StreamInfo(c.Structure):
    _fields_ = _members(
        version=c.c_uint64,
        epoch=c.c_uint64,
        step=c.c_uint64,
        steps=c.c_uint64,
        global_batch_size=c.c_uint64,
        eligible=c.c_uint64,
        dropped=c.c_uint64,
        batches=c.c_uint64,
        bytes=c.c_uint64,
        copies=c.c_uint64,
        waited_ns=c.c_uint64,
        reconnections=c.c_uint64,
    )


CURRENT_STEP = 2**64 - 1

_P, _TEXT, _U64 = c.c_void_p, c.c_char_p, c.c_uint64
# Calls that return a status and take a last `latentd_error *`.
_FALLIBLE: dict[str, list[Any]] = {
    "connect": [_P, _P],
    "status_json": [_P, _P],
    "list_json": [_P, _P],
    "show_json": [_P, _TEXT, _P],
    "verify_json": [_P, _TEXT, _P],
    "remove_dataset": [_P, _TEXT],
    "writer_open": [_P, _TEXT, _TEXT, _P],
    "write": [_P, _P],
    "remove": [_P, _P],
    "flush": [_P],
    "commit": [_P, _P],
    "dataset_open": [_P, _TEXT, _U64, _P],
    "dataset_keys": [_P, _P],
    "dataset_read": [_P, _P, c.c_bool, _P],
    "rows_open": [_P, _P, _P],
    "seek": [_P, _U64, _U64],
    "stream_save": [_P, _U64, _P],
    "stream_load": [_P, _TEXT],
}
_PLAIN: dict[str, tuple[Any, list[Any]]] = {
    "version": (_TEXT, []),
    "dtype_name": (_TEXT, [c.c_uint32]),
    "dtype_size": (c.c_size_t, [c.c_uint32]),
    "free": (None, [_P]),
    "disconnect": (None, [_P]),
    "writer_next_key": (c.c_int64, [_P]),
    "writer_close": (None, [_P]),
    "dataset_describe": (c.POINTER(DatasetInfo), [_P]),
    "dataset_close": (None, [_P]),
    "stream_describe": (c.POINTER(StreamInfo), [_P]),
    "stream_close": (None, [_P]),
}
for _name, _arguments in _FALLIBLE.items():
    _PLAIN[_name] = (c.c_int, [*_arguments, _P])
for _name, (_result, _arguments) in _PLAIN.items():
    _function = getattr(lib, "latentd_" + _name)
    _function.restype, _function.argtypes = _result, _arguments


def fail(status: int, message: bytes) -> NoReturn:
    if status == _errors.INTERRUPTED:
        _native.raise_pending()
    raise _errors.BY_STATUS.get(status, _errors.Error)(message.decode(errors="replace"))


def call(function: Any, *arguments: Any) -> None:
    failure = Failure()
    if status := function(*arguments, c.byref(failure)):
        fail(status, failure.message)


def call_for_address(function: Any, *arguments: Any) -> int:
    """For calls whose last result is a pointer."""
    result = c.c_void_p()
    call(function, *arguments, c.byref(result))
    return result.value or 0


def call_for_text(function: Any, *arguments: Any) -> str:
    address = call_for_address(function, *arguments)
    try:
        return c.string_at(address).decode()
    finally:
        lib.latentd_free(address)
