"""Buckets for a forked process, such as a DataLoader's worker or a Pool's.

obstore's threads do not survive a fork, and it cannot start new ones. So a new process makes the
requests, each on a socket of its own, and ends when the forked one does.
"""

from __future__ import annotations

import functools
import json
import os
import pickle
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from latentd._errors import Error, StorageError
from latentd._remote import hold
from latentd._remote.stores import Body, Bucket, Transient


class Relay:
    """Has the methods of `Bucket`."""

    is_needed = False
    _helper: socket.socket | None = None
    _lock = threading.Lock()

    def __init__(self, location: str, options: Mapping[str, Any], timeout: float) -> None:
        self._bucket = json.dumps([location, options, timeout])

    @contextmanager
    def open(self, *arguments: Any) -> Iterator[Body]:
        data = self._call("open", *arguments)
        yield lambda: memoryview(data)

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._call, method)

    def _call(self, *call: Any) -> Any:
        call = tuple(bytes(each) if isinstance(each, memoryview) else each for each in call)
        ours, theirs = socket.socketpair()
        try:
            with ours, theirs, ours.makefile("rb") as answer:
                ours.setblocking(True)
                self._hand_over(theirs)
                theirs.close()
                ours.sendall(pickle.dumps((self._bucket, *call)))
                result = pickle.load(answer)
        except (ConnectionError, EOFError, pickle.UnpicklingError):
            raise Transient("the process that makes this one's requests has stopped") from None
        if isinstance(result, Exception):
            raise result
        return result

    @classmethod
    def _hand_over(cls, connection: socket.socket) -> None:
        with cls._lock:
            if cls._helper is None:
                cls._helper, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                with theirs:
                    hold.spawn(__name__, theirs)
            try:
                socket.send_fds(cls._helper, [b"."], [connection.fileno()])
            except ConnectionError:
                cls._helper.close()
                cls._helper = None
                raise


def _reset_in_child() -> None:
    if Relay._helper is not None:
        Relay._helper.close()
    Relay.is_needed, Relay._helper, Relay._lock = "obstore" in sys.modules, None, threading.Lock()


os.register_at_fork(after_in_child=_reset_in_child)


@functools.cache
def _bucket(settings: str) -> Bucket:
    return Bucket(*json.loads(settings))


def _answer(descriptor: int) -> None:
    with socket.socket(fileno=descriptor) as connection, suppress(ConnectionError, EOFError):
        connection.setblocking(True)
        settings, method, *arguments = pickle.load(connection.makefile("rb"))
        try:
            result = getattr(_bucket(settings), method)(*arguments)
            if method == "open":
                with result as body:
                    result = bytes(body())
        except (Error, Transient) as error:
            result = error
        except Exception as error:
            result = StorageError(f"cannot {method} an object: {type(error).__name__}")
        connection.sendall(pickle.dumps(result))


if __name__ == "__main__":
    requests = socket.socket(fileno=int(sys.argv[1]))
    requests.setblocking(True)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        threading.Thread(target=_answer, args=descriptors, daemon=True).start()
    os._exit(0)
