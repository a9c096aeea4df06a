"""The arguments of `Cache.share`."""

import ctypes as c
from collections.abc import Iterable
from typing import Any

from latentd._errors import InvalidError
from latentd._ffi import _arguments

Who = str | int | Iterable[str | int]


class _Grant(c.Structure):
    _fields_ = (("who", c.c_char_p), ("right", c.c_uint32))


def _who(value: Any) -> bytes:
    if isinstance(value, bool):
        raise InvalidError(f'share with a user, an "@group" or "everyone", not with {value}')
    if isinstance(value, str):
        return _arguments.text("a user or group", value)
    return str(_arguments.integer("a user's number", value, 0, 2**32 - 2)).encode()


def grants(revoke: Who, read: Who, write: Who) -> Any:
    """In the order of latentd_right, so that the most generous comes last and stands."""
    rights = {"revoke": revoke, "read": read, "write": write}
    listed = [
        _Grant(_who(who), right)
        for right, (name, value) in enumerate(rights.items())
        for who in _arguments.one_or_several(name, value)
    ]
    return _arguments.array(_Grant, listed)
