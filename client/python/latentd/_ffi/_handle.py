"""Ownership of the library's objects, so that no thread or signal handler frees one in use."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from latentd import _native
from latentd._errors import UsageError
from latentd._ffi import _library


class Handle:
    """An object's address. It is freed on `close`, or when this is collected."""

    def __init__(self, address: int, free: Callable[[int], None], noun: str) -> None:
        self.address = address
        self.noun = noun
        self.closed = False
        self.users = 0
        self.lock = threading.RLock()
        self._borrower: weakref.ref[_native.Pass] | None = None
        self.dependents: list[object] = []
        """What the library's object points to, which lives until it has been freed."""
        self._free = weakref.finalize(self, lambda _: free(address), self.dependents)
        # At exit a daemon thread may still be inside a call; the daemon cleans up after us anyway.
        self._free.atexit = False
        _handles.add(self)

    def lend(self, borrower: _native.Pass) -> None:
        """Lets an iterator use the stream under the GIL alone, until anything else needs it."""
        with self.lock:
            if not self.closed and not self.users:
                self._take_back()
                self._borrower = weakref.ref(borrower)
                borrower.arm(self.address)

    def _take_back(self) -> None:
        if self._borrower is not None and (borrower := self._borrower()) is not None:
            borrower.arm(0)
        self._borrower = None

    def _refuse(self) -> UsageError:
        if self.closed:
            return UsageError(f"the {self.noun} is closed")
        return UsageError(
            f"a signal handler used the {self.noun} while it was waiting for the daemon"
        )

    @contextmanager
    def shared(self) -> Iterator[int]:
        """For objects that the library lets threads use at once."""
        with self.lock:
            if self.closed:
                raise self._refuse()
            self._take_back()
            self.users += 1
        try:
            yield self.address
        finally:
            with self.lock:
                self.users -= 1
                self._free_if_done()

    @contextmanager
    def exclusive(self, *, nested: bool = False) -> Iterator[int]:
        """For the others. A signal handler may find one in use in spite of the lock, and is refused
        unless `nested` says that its call is safe in the middle of another."""
        with self.lock:
            if self.users and not nested:
                raise self._refuse()
            with self.shared() as address:
                yield address

    def call(self, function: Any, *arguments: Any) -> None:
        with self.shared() as address:
            _library.call(function, address, *arguments)

    def call_for_address(self, function: Any, *arguments: Any) -> int:
        with self.shared() as address:
            return _library.call_for_address(function, address, *arguments)

    def _free_if_done(self) -> None:
        if self.closed and not self.users:
            self._free()

    def close(self) -> None:
        with self.lock:
            self._take_back()
            self.closed = True
            self._free_if_done()


_handles: weakref.WeakSet[Handle] = weakref.WeakSet()


def _reset_in_child() -> None:
    for handle in _handles:
        handle.lock = threading.RLock()
        handle.users = 0


os.register_at_fork(after_in_child=_reset_in_child)
