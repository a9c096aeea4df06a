"""The process that reads byte ranges of a location for the daemon, with its user's credentials.

It gets a listening socket from the client that starts it. Each client that needs it stays connected
there, and it ends when the last one has gone. hold.py is the clients' side.
"""

from __future__ import annotations

import json
import os
import resource
import select
import selectors
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from latentd import _errors
from latentd._cache import Cache
from latentd._errors import DamagedError, Error, NotFoundError, StorageError
from latentd._ffi import _library
from latentd._ffi._library import lib
from latentd._remote import credentials, format
from latentd._remote.hold import is_ours
from latentd._remote.storage import Storage

_REQUEST = struct.Struct("<16sQQ")
_STATUS = struct.Struct("<I")
_CODES = {kind: code for code, kind in _errors.BY_STATUS.items()}


class Fetcher:
    def __init__(self, greeting: dict[str, Any]) -> None:
        self._settings: dict[str, Any] = greeting
        self._storage: Storage | None = None
        self._size_limit: int = greeting["size_limit"]
        self._lock = threading.Lock()

    def greet(self, greeting: dict[str, Any]) -> None:
        """Credentials that have just opened the location replace older ones, which may run out."""
        if greeting["proven"] and greeting != self._settings:
            with self._lock:
                self._settings, self._storage = greeting, None

    def _current_storage(self) -> Storage:
        with self._lock:
            if self._storage is None:
                settings = self._settings
                if (ours := credentials.environment()) != settings["environment"]:
                    for name in ours:
                        del os.environ[name]
                    os.environ.update(settings["environment"])
                self._storage = Storage(
                    settings["location"], settings["options"], settings["timeout"]
                )
            return self._storage

    def serve(self) -> None:
        """Waits while the daemon is away, or has another fetcher, as from another container."""
        name = self._settings["name"].encode()
        while True:
            with (
                suppress(Error, ConnectionError),
                Cache(self._settings["socket"], None, 1.0) as cache,
                cache._handle.shared() as client,
            ):
                fetcher = _library.call_for_address(lib.latentd_fetcher_open, client, name)
                try:
                    self._take_requests(lib.latentd_fetcher_socket(fetcher))
                finally:
                    lib.latentd_fetcher_close(fetcher)
            time.sleep(0.1)

    def _take_requests(self, descriptor: int) -> None:
        with socket.socket(fileno=os.dup(descriptor)) as requests:
            requests.setblocking(True)
            while True:
                message, answers, _, _ = socket.recv_fds(requests, _REQUEST.size, 1)
                if not message:
                    return
                for answer in answers:
                    _start(self._answer, answer, *_REQUEST.unpack(message))

    def _answer(self, descriptor: int, identifier: bytes, offset: int, length: int) -> None:
        with socket.socket(fileno=descriptor) as answer, suppress(ConnectionError):
            answer.setblocking(True)
            hang_up = select.poll()
            hang_up.register(answer, 0)
            if hang_up.poll(0):
                return
            status, content = self._fetch(identifier, offset, length, lambda: not hang_up.poll(0))
            answer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            answer.sendall(_STATUS.pack(status))
            answer.sendall(content)

    def _read(self, name: str, offset: int, length: int, wanted: Callable[[], bool]) -> memoryview:
        """A request that is being retried starts over when new credentials come."""
        storage = self._current_storage()
        try:
            return storage.get(
                name, offset, length, wanted=lambda: wanted() and storage is self._storage
            )
        except Error:
            if storage is self._storage:
                raise
        return self._read(name, offset, length, wanted)

    def _fetch(
        self, identifier: bytes, offset: int, length: int, wanted: Callable[[], bool]
    ) -> tuple[int, bytes | memoryview]:
        name = format.data_name(identifier)
        where = f"{self._settings['location']}/{name}"
        try:
            return 0, self._read(name, offset, length, wanted)
        except NotFoundError:
            failure: Error = DamagedError(f"{where} is missing; was the location removed?")
            if self._size_limit:
                failure = NotFoundError(
                    f"{where} was deleted under the size limit; give the follower a `cursor`, and "
                    "enough `keep` and `expiry` to hold its samples"
                )
        except Error as error:
            failure = error
        except Exception as error:
            failure = StorageError(f"cannot read {where}: {type(error).__name__} in the fetcher")
        code = _CODES.get(type(failure), _CODES[StorageError])
        return code, str(failure).encode(errors="replace")


def _start(function: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _die(failure: threading.ExceptHookArgs) -> None:
    """Clients start a new fetcher, whereas a lame one would keep its place."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main() -> None:
    threading.excepthook = _die
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    listener, fetcher = socket.socket(fileno=int(sys.argv[1])), None
    selector = selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ)
    while ready := selector.select(None if len(selector.get_map()) > 1 else 0):
        for key, _ in ready:
            if key.fileobj is listener:
                client = listener.accept()[0]
                if is_ours(client):
                    selector.register(client, selectors.EVENT_READ, client)
                else:
                    client.close()
                continue
            with suppress(ConnectionError):
                if message := key.data.recv(1 << 20):
                    if fetcher is None:
                        fetcher = Fetcher(json.loads(message))
                        _start(fetcher.serve)
                    fetcher.greet(json.loads(message))
                    key.data.send(b"ready")
                    continue
            selector.unregister(key.data)
            key.data.close()
    os._exit(0)


if __name__ == "__main__":
    main()
