"""The options of a row stream."""

from __future__ import annotations

import ctypes as c
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from latentd import _arguments, _structs
from latentd._errors import InvalidError
from latentd._request import Given, Request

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


def _ignore_struct(field: str, values: list[int], dtype: str | None) -> _structs.Ignore:
    """The library compares 64 bits, so values that the field's type cannot hold must not wrap."""
    low = 0 if dtype == "uint64" else -(2**63)
    bits = [c.c_int64(value).value for value in values if low <= value < low + 2**64]
    return _structs.Ignore(
        _arguments.text("a field's name", field), _arguments.array(c.c_int64, bits), len(bits)
    )


@dataclass(frozen=True, kw_only=True)
class RowsRequest(Request):
    KIND = "rows"
    SHAPES = "ignore"

    ignore: dict[str, list[int]]

    @classmethod
    def _checked(cls, given: Given) -> dict[str, Any]:
        ignore = given["ignore"]
        if ignore is not None and not isinstance(ignore, Mapping):
            raise InvalidError(
                f'`ignore` must be a dict such as {{"tokens": [0]}}, not a {type(ignore).__name__}'
            )
        checked = {field: _ignored(field, values) for field, values in (ignore or {}).items()}
        return super()._checked(given) | {"ignore": checked}

    def _options(self, dataset: Dataset) -> c.Structure:
        ignores = [
            _ignore_struct(field, values, dataset.fields.get(field))
            for field, values in self.ignore.items()
        ]
        return _structs.RowsOptions(
            batch_size=self.batch_size,
            global_batch_size=self.global_batch_size,
            ignore=_arguments.array(_structs.Ignore, ignores),
            ignore_count=len(ignores),
        )
