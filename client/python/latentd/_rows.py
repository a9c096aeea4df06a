"""The options of a row stream, checked and ready for the library."""

from __future__ import annotations

import ctypes as c
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from latentd import _arguments, _dtypes, _library
from latentd._errors import InvalidError
from latentd._handle import Handle
from latentd._library import lib

if TYPE_CHECKING:
    from latentd._dataset import Dataset


def _ignored(field: str, values: Any) -> list[int]:
    label = f"`ignore` of field {field!r}"
    return [
        _arguments.integer(
            f"each of {label}", int(v) if isinstance(v, bool) else v, -(2**63), 2**64 - 1
        )
        for v in _arguments.one_or_several(label, values)
    ]


def _ignore_struct(field: str, values: list[int], dtype: str | None) -> _library.Ignore:
    """The library compares 64 bits, so values that the field's type cannot hold must not wrap."""
    low = 0 if dtype == "uint64" else -(2**63)
    bits = [c.c_int64(value).value for value in values if low <= value < low + 2**64]
    return _library.Ignore(
        _arguments.text("a field's name", field), _arguments.array(c.c_int64, bits), len(bits)
    )


@dataclass(frozen=True)
class RowsRequest:
    batch_size: int
    """This or the next is 0."""
    global_batch_size: int
    fields: list[str] | None
    keys: list[Any] | None
    ignore: dict[str, list[int]]
    seed: int
    shuffle: bool
    window: int
    drop_last: bool
    dtype: int
    data_rank: int = 0
    data_size: int = 1
    max_steps: int = 0

    @staticmethod
    def checked(
        batch_size: Any,
        global_batch_size: Any,
        fields: Any,
        keys: Any,
        ignore: Any,
        seed: Any,
        shuffle: Any,
        window: Any,
        drop_last: Any,
        dtype: Any,
    ) -> RowsRequest:
        if fields is not None:
            fields = _arguments.one_or_several("fields", fields)
            if not fields:
                raise InvalidError("`fields` is empty; name at least one, or pass None for all")
        if ignore is not None and not isinstance(ignore, Mapping):
            raise InvalidError(
                f'`ignore` must be a dict such as {{"tokens": [0]}}, not a {type(ignore).__name__}'
            )
        return RowsRequest(
            0 if batch_size is None else _arguments.integer("batch_size", batch_size, 1),
            0
            if global_batch_size is None
            else _arguments.integer("global_batch_size", global_batch_size, 1),
            fields,
            None if keys is None else _arguments.listed("keys", keys),
            {field: _ignored(field, values) for field, values in (ignore or {}).items()},
            _arguments.integer("seed", seed, -(2**63), 2**64 - 1) % 2**64,
            bool(shuffle),
            _arguments.integer("window, in bytes,", window, 1),
            bool(drop_last),
            0 if dtype is None else _dtypes.code_of(dtype, "dtype"),
        )

    def open(self, dataset: Dataset) -> Handle:
        names = [_arguments.text("a field's name", name) for name in self.fields or []]
        ignores = [
            _ignore_struct(field, values, dataset.fields.get(field))
            for field, values in self.ignore.items()
        ]
        options = _library.RowsOptions(
            struct_size=c.sizeof(_library.RowsOptions),
            dtype=self.dtype,
            batch_size=self.batch_size,
            global_batch_size=self.global_batch_size,
            data_rank=self.data_rank,
            data_size=self.data_size,
            seed=self.seed,
            window=self.window,
            max_steps=self.max_steps,
            fields=_arguments.array(c.c_char_p, names),
            field_count=len(names),
            keys=None if self.keys is None else c.pointer(_arguments.keys(self.keys)),
            ignore=_arguments.array(_library.Ignore, ignores),
            ignore_count=len(ignores),
            in_order=not self.shuffle,
            keep_last=not self.drop_last,
        )
        with dataset._handle.shared() as address:
            stream = _library.call_for_address(lib.latentd_rows_open, address, c.byref(options))
        return Handle(stream, lib.latentd_stream_close, "loader")

    def served(self, dataset: Dataset) -> dict[str, int]:
        """The dtype of each field in a batch."""
        stored = {name: dataset.fields[name] for name in self.fields or dataset.fields}
        return {
            name: self.dtype if self.dtype and "float" in dtype else _dtypes.CODES[dtype]
            for name, dtype in stored.items()
        }
