"""Tells bad data, which `on_error="skip"` leaves out, from a fill that cannot work."""

from __future__ import annotations

import ctypes as c
import re
import traceback
from contextlib import suppress
from typing import TYPE_CHECKING

from latentd._errors import EncodeError, InvalidError
from latentd._ffi import _arguments, _structs
from latentd._ffi._arguments import Key
from latentd._ffi._library import lib

if TYPE_CHECKING:
    from latentd._cache import Cache
    from latentd._fill._group import RankGroup

Omissions = dict[Key, str | None]
"""Keys that are left out: with a message if they failed, and None if it was on purpose."""

FIRST_KEYS = 20
_MESSAGE_BYTES = 1024
_MACHINE_FAULT = re.compile(
    r"out of memory|OutOfMemoryError|(CUDA|HIP) error|_STATUS_ALLOC_FAILED|can't allocate memory"
)


def stored_in(cache: Cache, name: str) -> Omissions:
    address, count = c.c_void_p(), c.c_size_t()
    cache._handle.call(
        lib.latentd_list_omissions,
        _arguments.text("a name", name),
        c.byref(address),
        c.byref(count),
    )
    try:
        return {
            each.key.integer if each.key.string is None else each.key.string.decode(): (
                each.message and each.message.decode(errors="replace")
            )
            for each in (_structs.Omission * count.value).from_address(address.value or 0)
        }
    finally:
        lib.latentd_free(address)


def message_of(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error)).strip().replace("\0", " ")
    return text.encode(errors="backslashreplace")[:_MESSAGE_BYTES].decode(errors="ignore")


def _is_of_the_machine(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        is_runtime = isinstance(error, RuntimeError)
        if isinstance(error, MemoryError) or (
            is_runtime and _MACHINE_FAULT.search(message_of(error))
        ):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


class Failures:
    """Those of one process."""

    def __init__(self, skips: bool, group: RankGroup) -> None:
        self.skips, self._group = skips, group
        self.earlier = 0
        """The listed keys that failed in earlier runs, and are not tried again."""
        self.is_proven = False
        """Whether `encode` is known to work, so that a failure is the key's."""
        self._first: dict[Key, str] = {}
        self._own = 0

    def tolerates(self, error: EncodeError) -> bool:
        return self.skips and not _is_of_the_machine(error.__cause__)

    def tolerates_refusal(self, error: InvalidError) -> bool:
        return self.skips and " holds NaN" in str(error)

    def suspect(self, key: Key, message: str, cause: BaseException | None = None) -> None:
        """Raises if no key has worked, and too many have failed."""
        if not self.is_proven:
            self._first[key] = message
            if len(self._first) >= FIRST_KEYS:
                raise none_worked("the first", self._first) from cause

    def add(self, omissions: Omissions) -> None:
        if count := sum(message is not None for message in omissions.values()):
            self._own += count
            self._count_on_all_ranks(count)

    def count(self) -> int:
        return self.earlier + self._count_on_all_ranks(0) if self.skips else 0

    def _count_on_all_ranks(self, more: int) -> int:
        with suppress(RuntimeError):
            if self._group.store is not None:
                return self._group.add("failed", more)
        return self._own


def none_worked(which: str, failed: dict[Key, str]) -> EncodeError:
    key, message = next(iter(failed.items()))
    error = EncodeError(
        f"{which} {len(failed)} keys all failed, which looks like a fault of `encode` and not of "
        f"the data. Key {key!r} gave: {message}. If they are all bad, list a good key before them, "
        "or pass retry_failed=True for a dataset that has samples"
    )
    error.keys = list(failed)
    return error
