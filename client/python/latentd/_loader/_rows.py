"""The options of a row stream."""

from __future__ import annotations

import ctypes as c
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from latentd._errors import InvalidError
from latentd._ffi import _arguments, _structs
from latentd._ffi._arguments import count
from latentd._loader._request import Options, Request

if TYPE_CHECKING:
    from latentd._source import Source


def _ignored(field: str, values: Any) -> list[int]:
    label = f"`ignore` of field {field!r}"
    return [
        _arguments.integer(
            f"each of {label}", int(v) if isinstance(v, bool) else v, -(2**63), 2**64 - 1
        )
        for v in _arguments.one_or_several(label, values)
    ]


def _ignore_struct(field: str, values: list[int], dtype: str | None) -> _structs.Ignore:
    """The library compares 64 bits, so values that the field's type cannot hold must not wrap."""
    low = 0 if dtype == "uint64" else -(2**63)
    bits = [c.c_int64(value).value for value in values if low <= value < low + 2**64]
    return _structs.Ignore(
        _arguments.text("a field's name", field), _arguments.array(c.c_int64, bits), len(bits)
    )


def checked_ignore(ignore: Any) -> dict[str, list[int]]:
    if ignore is not None and not isinstance(ignore, Mapping):
        raise InvalidError(
            f'`ignore` must be a dict such as {{"tokens": [0]}}, not a {type(ignore).__name__}'
        )
    return {field: _ignored(field, values) for field, values in (ignore or {}).items()}


def ignore_array(ignore: dict[str, list[int]], dataset: Source) -> Any:
    structs = [_ignore_struct(name, ignore[name], dataset.fields.get(name)) for name in ignore]
    return _arguments.array(_structs.Ignore, structs)


@dataclass(frozen=True, kw_only=True)
class RowsRequest(Request):
    KIND = "rows"
    SHAPES = "ignore"

    ignore: dict[str, list[int]]
    following: _structs.Following | None
    skip_first: int = 0

    @property
    def follows(self) -> bool:
        return self.following is not None

    def _options(self, dataset: Source) -> c.Structure:
        return _structs.RowsOptions(
            batch_size=self.batch_size,
            global_batch_size=self.global_batch_size,
            ignore=ignore_array(self.ignore, dataset),
            ignore_count=len(self.ignore),
            skip_first=self.skip_first,
            follow=None if self.following is None else c.pointer(self.following),
        )


@dataclass(frozen=True, kw_only=True)
class RowsOptions(Options):
    batch_size: int | None
    global_batch_size: int | None
    ignore: Mapping[str, Iterable[int] | int] | None
    skip_first: int
    follow: bool
    cursor: str | None
    keep: int
    expiry: float

    def request(self) -> RowsRequest:
        return RowsRequest(
            batch_size=count("batch_size", self.batch_size),
            global_batch_size=count("global_batch_size", self.global_batch_size),
            ignore=checked_ignore(self.ignore),
            skip_first=_arguments.integer("skip_first, in rows,", self.skip_first),
            following=self._following(),
            **self._common(),
        )

    def _following(self) -> _structs.Following | None:
        keep = _arguments.integer("keep, in steps,", self.keep)
        if not self.follow:
            if self.cursor is not None or keep:
                raise InvalidError("`cursor` and `keep` are for a loader with follow=True")
            return None
        return _structs.Following(
            c.sizeof(_structs.Following),
            _arguments.milliseconds(_arguments.seconds("expiry", self.expiry)),
            None if self.cursor is None else _arguments.text("a cursor's name", self.cursor),
            keep,
        )
