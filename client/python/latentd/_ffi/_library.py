"""The calls of latentd.h, for ctypes. Every call releases the GIL."""

import ctypes as c
from typing import Any, NoReturn

from latentd import _errors, _native
from latentd._ffi._structs import DatasetInfo, Error, FillInfo, StreamInfo

lib = c.CDLL(_native.__file__)

CURRENT_STEP = 2**64 - 1
ENDLESS = 2**62

_P, _TEXT, _U64 = c.c_void_p, c.c_char_p, c.c_uint64
# Calls that return a status and take a last `latentd_error *`.
_FALLIBLE: dict[str, list[Any]] = {
    "connect": [_P, _P],
    "status_json": [_P, _P],
    "list_json": [_P, _P],
    "show_json": [_P, _TEXT, _P],
    "verify_json": [_P, _TEXT, _P],
    "repair": [_P, _TEXT, _P],
    "force_repair": [_P, _TEXT, _P],
    "release_cursor": [_P, _TEXT, _TEXT],
    "remove_dataset": [_P, _TEXT],
    "force_remove_dataset": [_P, _TEXT],
    "rename_dataset": [_P, _TEXT, _TEXT],
    "compact": [_P, _TEXT, _P, _P],
    "shuffle": [_P, _TEXT, _TEXT, _P, _P],
    "share": [_P, _TEXT, _P, c.c_size_t, _P],
    "set_quota": [_P, _TEXT, _U64, _P],
    "writer_open_with": [_P, _TEXT, _P, _P],
    "writer_encode": [_P, _P, c.c_size_t],
    "list_encodings": [_P, _TEXT, _P, _P],
    "encoder_open": [_P, c.c_size_t, _P],
    "encode": [_P, _P, _P],
    "decode": [_P, _P, _U64, _P],
    "write": [_P, _P],
    "remove": [_P, _P],
    "flush": [_P],
    "commit": [_P, _P],
    "finish": [_P, _P],
    "dataset_open": [_P, _TEXT, _U64, _P],
    "dataset_find": [_P, _TEXT, _TEXT, _P],
    "dataset_select": [_P, _P, _P],
    "dataset_keys": [_P, _P],
    "dataset_metas": [_P, _P],
    "dataset_read_with": [_P, _P, _P, _P],
    "dataset_encodings": [_P, _P, _P],
    "dataset_join": [_P, _P, _P, _P],
    "dataset_repeat": [_P, c.c_uint32, _P],
    "dataset_stats": [_P, _P, _P],
    "mix": [_P, _P, c.c_size_t, _P],
    "fill_open": [_P, _P, _P],
    "fill_next": [_P, c.c_size_t, c.c_int, _P, _P],
    "fill_more": [_P, c.c_size_t, _P, _P],
    "fill_write": [_P, _P],
    "fill_omit": [_P, _P, _P, c.c_size_t],
    "fill_forget": [_P, _P, c.c_size_t],
    "list_omissions": [_P, _TEXT, _P, _P],
    "fill_finish": [_P, c.c_bool, _P],
    "attach": [_P, _TEXT, _P, _P],
    "add_parts": [_P, _TEXT, _P, c.c_size_t, _P],
    "fetcher_open": [_P, _TEXT, _P],
    "mock": [_P, _TEXT, _P],
    "wan_flops": [_P, c.c_size_t, _P, _U64, _P, _U64, _P],
    "rows_open": [_P, _P, _P],
    "samples_open": [_P, _P, _P],
    "packs_open": [_P, _P, _P],
    "stream_plan_json": [_P, _P],
    "seek": [_P, _U64, _U64],
    "stream_save": [_P, _U64, _P],
    "stream_load_with": [_P, _TEXT, _P],
    "stream_release_cursor": [_P],
    "stream_use_cuda": [_P, _P],
}
_PLAIN: dict[str, tuple[Any, list[Any]]] = {
    "version": (_TEXT, []),
    "dtype_name": (_TEXT, [c.c_uint32]),
    "dtype_size": (c.c_size_t, [c.c_uint32]),
    "free": (None, [_P]),
    "disconnect": (None, [_P]),
    "writer_next_key": (c.c_int64, [_P]),
    "writer_allow_nonfinite": (None, [_P, c.c_bool]),
    "writer_take_warning": (_TEXT, [_P]),
    "encoder_take_warning": (_TEXT, [_P]),
    "encoder_close": (None, [_P]),
    "writer_close": (None, [_P]),
    "fill_describe": (c.POINTER(FillInfo), [_P]),
    "fetcher_socket": (c.c_int, [_P]),
    "fetcher_close": (None, [_P]),
    "fill_close": (None, [_P]),
    "dataset_describe": (c.POINTER(DatasetInfo), [_P]),
    "dataset_close": (None, [_P]),
    "stream_describe": (c.POINTER(StreamInfo), [_P]),
    "stream_bottleneck": (_TEXT, [_P]),
    "stream_set_path": (None, [_P, c.c_uint32]),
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
    failure = Error()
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
