"""Checks users' arguments and makes C values of them, which ctypes would silently wrap or cut."""

import ctypes as c
import json
import math
import operator
import os
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from latentd._errors import InvalidError
from latentd._ffi import _structs

Key = int | str
KeyLike = Key | os.PathLike[str]
"""A path stands for its string."""
Who = str | int | Iterable[str | int]
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def integer(name: str, value: Any, low: int = 0, high: int = INT64_MAX) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not low <= number <= high:
        raise InvalidError(
            f"{name} must be an integer from {low} to {high}, not {reprlib.repr(value)}"
        )
    return number


def count(name: str, value: Any, high: int = INT64_MAX) -> int:
    """0 for None."""
    return 0 if value is None else integer(name, value, 1, high)


def seed(value: Any) -> int:
    return integer("seed", value, INT64_MIN, 2**64 - 1) % 2**64


def triple(name: str, value: Any) -> tuple[int, ...]:
    """All zeros for None."""
    sizes = [0, 0, 0] if value is None else listed(name, value)
    if len(sizes) != 3:
        raise InvalidError(f"{name} must be (frames, height, width), not {reprlib.repr(value)}")
    return tuple(
        integer(f"each size of {name}", size, int(value is not None), 2**32 - 1) for size in sizes
    )


def milliseconds(duration: float) -> int:
    return max(1, int(min(duration * 1000, 2**32 - 1)))


def seconds(name: str, value: Any) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or math.isnan(value)
        or value <= 0
    ):
        raise InvalidError(
            f"{name} must be a positive number of seconds, not {reprlib.repr(value)}"
        )
    return float(value)


def text(name: str, value: Any) -> bytes:
    if isinstance(value, str) and "\0" not in value:
        try:
            return value.encode()
        except UnicodeEncodeError:
            pass
    raise InvalidError(f"{name} must be a string of Unicode without NUL, not {reprlib.repr(value)}")


def path(name: str, value: Any) -> str:
    """Absolute, so that it outlasts a change of the working directory."""
    given = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    if not isinstance(given, str) or not given or "\0" in given:
        raise InvalidError(f"{name} must be a path, not {value!r}")
    given = os.path.expanduser(given)
    return given if os.path.isabs(given) else os.path.join(os.getcwd(), given)


def listed(name: str, values: Any) -> list[Any]:
    """Any iterable as a list, with arrays and tensors turned into plain numbers."""
    plain = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(plain, str | bytes | Mapping) or not isinstance(plain, Iterable):
        raise InvalidError(f"{name} must be a list, not {reprlib.repr(values)}")
    return list(plain)


def one_or_several(name: str, values: Any) -> list[Any]:
    single = isinstance(values, str) or getattr(values, "ndim", None) == 0
    return listed(name, values) if isinstance(values, Iterable) and not single else [values]


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"it holds a {type(value).__name__}")


class JsonText(bytes):
    """JSON that keeps its spelling."""


def json_text(name: str, value: Any) -> bytes:
    """One spelling for each value, because meta is hashed as text."""
    if isinstance(value, JsonText):
        return bytes(value)
    try:
        return json.dumps(
            value,
            sort_keys=True,
            separators=(",", ":"),
            ensure_ascii=False,
            allow_nan=False,
            default=_plain,
        ).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidError(f"{name} must be JSON data: {error}") from None


def array(element: Any, values: list[Any]) -> Any:
    result = (element * len(values))()
    result[:] = values
    return result


def without_path(value: Any) -> Any:
    return os.fsdecode(value) if isinstance(value, os.PathLike) else value


def key(value: Any) -> _structs.Key:
    value = without_path(value)
    if isinstance(value, str):
        return _structs.Key(string=text("a key", value))
    return _structs.Key(integer=_integer_key(value))


def _integer_key(value: Any) -> int:
    return integer("a key that is not a string or a path", value, INT64_MIN)


def plain_key(value: Any) -> Key:
    value = without_path(value)
    return str.__str__(value) if isinstance(value, str) else _integer_key(value)


def keys(values: list[Any]) -> _structs.Keys:
    kinds = set(map(type, values))
    if any(issubclass(kind, os.PathLike) for kind in kinds):
        return keys([without_path(value) for value in values])
    strings = sum(issubclass(kind, str) for kind in kinds)
    if not strings:
        return _structs.Keys(
            len(values), integers=array(c.c_int64, [_integer_key(v) for v in values])
        )
    if strings < len(kinds):
        raise InvalidError(f"keys must be all integers or all strings, not {reprlib.repr(values)}")
    return _structs.Keys(len(values), strings=array(c.c_char_p, [text("a key", v) for v in values]))


def _who(value: Any) -> bytes:
    if isinstance(value, bool):
        raise InvalidError(f'share with a user, an "@group" or "everyone", not with {value}')
    if isinstance(value, str):
        return text("a user or group", value)
    return str(integer("a user's number", value, 0, 2**32 - 2)).encode()


def grants(revoke: Who, read: Who, write: Who) -> Any:
    """In the order of latentd_right, so that the most generous comes last and stands."""
    rights = {"revoke": revoke, "read": read, "write": write}
    entries = [
        _structs.Grant(_who(who), right)
        for right, (name, value) in enumerate(rights.items())
        for who in one_or_several(name, value)
    ]
    return array(_structs.Grant, entries)
