"""Ownership of the library's objects, so that no thread or signal handler frees one in use."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from latentd._errors import UsageError


class Handle:
    """An object's address. It is freed on `close`, or when this is collected."""

    def __init__(self, address: int, free: Callable[[int], None], noun: str) -> None:
        self.address = address
        self.noun = noun
        self.closed = False
        self.users = 0
        self.lock = threading.RLock()
        self._free = weakref.finalize(self, free, address)
        # At exit a daemon thread may still be inside a call; the daemon cleans up after us anyway.
        self._free.atexit = False
        _handles.add(self)

    def refuse(self) -> UsageError:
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
                raise self.refuse()
            self.users += 1
        try:
            yield self.address
        finally:
            with self.lock:
                self.users -= 1
                self.free_if_done()

    @contextmanager
    def exclusive(self, *, only_reads: bool = False) -> Iterator[int]:
        """For the others. Only a signal handler can find one in use while holding its lock."""
        with self.lock:
            if self.users and not only_reads:
                raise self.refuse()
            with self.shared() as address:
                yield address

    def free_if_done(self) -> None:
        if self.closed and not self.users:
            self._free()

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self.free_if_done()


_handles: weakref.WeakSet[Handle] = weakref.WeakSet()


def _reset_in_child() -> None:
    for handle in _handles:
        handle.lock = threading.RLock()
        handle.users = 0


os.register_at_fork(after_in_child=_reset_in_child)
