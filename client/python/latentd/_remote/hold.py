"""A client's hold on the node's fetcher of a location, which it starts whenever there is none.

Clients find the fetcher at an abstract socket. Whoever binds that starts the process and hands it
the socket, so there is one at a time, and no file is left behind when it dies.
"""

from __future__ import annotations

import errno
import hashlib
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# Ranges are large and short-lived, and malloc would get fresh pages from the kernel for each.
_MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "MALLOC_ARENA_MAX": "1",
}


def address_of(*names: object) -> bytes:
    """An abstract socket's name, of this user's own."""
    digest = hashlib.sha256(repr((os.geteuid(), *names)).encode()).hexdigest()[:32]
    return f"\0latentd-{digest}".encode()


def is_ours(connection: socket.socket) -> bool:
    """Anybody can bind or connect to an abstract socket."""
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", peer)[1] == os.geteuid())


def new_socket() -> socket.socket:
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    made.setblocking(True)
    _sockets.add(made)
    return made


def bound(address: bytes) -> socket.socket | None:
    """None if the name is taken."""
    made = new_socket()
    try:
        made.bind(address)
    except OSError as error:
        made.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return made


class Hold:
    """The greeting has credentials, so it travels only on the socket."""

    def __init__(self, greeting: dict[str, Any], replaces: Hold | None = None) -> None:
        self.greeting = greeting
        self._replaced = replaces
        """It is let go once this one holds, so that the fetcher stays."""
        self.process = os.getpid()
        self._address = address_of("fetcher", greeting["socket"], greeting["name"])
        self.greeted = threading.Event()
        self._closed = threading.Event()
        self._connection: socket.socket | None = None
        self._complaint = ""
        threading.Thread(target=self._keep, name="latentd fetcher", daemon=True).start()

    def close(self) -> None:
        if self.process == os.getpid():
            self._closed.set()
            self._let_replaced_go()
            if connection := self._connection:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def _let_replaced_go(self) -> None:
        replaced, self._replaced = self._replaced, None
        if replaced is not None:
            replaced.close()

    def _keep(self) -> None:
        failures = 0
        while not self._closed.wait(min(0.01 * 2 ** min(failures, 10), 2.0) if failures else 0):
            failures += 1
            try:
                with new_socket() as connection:
                    self._connect(connection)
                    self._connection = connection
                    connection.send(json.dumps(self.greeting).encode())
                    while not self._closed.is_set() and connection.recv(16):
                        failures = 1
                        self.greeted.set()
                        self._let_replaced_go()
            except ConnectionError:
                pass
            except OSError as error:
                self._complaint = str(error)
            if failures == 8:
                location = self.greeting["location"]
                text = f"the fetcher of {location} does not start: {self._complaint}"
                warnings.warn(text, RuntimeWarning, stacklevel=1)

    def _connect(self, connection: socket.socket) -> None:
        if listener := bound(self._address):
            with listener:
                listener.listen(1024)
                connection.connect(self._address)
                spawn("latentd._remote.fetcher", listener, self.greeting["name"], self._note_exit)
            return
        connection.connect(self._address)
        if not is_ours(connection):
            self._address = address_of(os.urandom(16))
            raise ConnectionRefusedError

    def _note_exit(self, last_words: str) -> None:
        self._complaint = last_words


_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)
"""As `-m`, without the current folder on the module path. Python 3.10 lacks `-P` for that."""

_spawning = threading.Lock()
"""Forks wait for it. A child that was forked during `Popen` would keep its pipe open, and `Popen`
would not return, nor the fetcher be greeted, until that child had ended."""
os.register_at_fork(
    before=_spawning.acquire, after_in_parent=_spawning.release, after_in_child=_spawning.release
)


def spawn(
    module: str,
    given: socket.socket,
    label: str = "",
    ended: Callable[[str], None] | None = None,
) -> None:
    """Runs a module, whose first argument is the socket. It may outlive this job, so it shares
    neither its terminal nor its pipes."""
    path = os.pathsep.join(filter(None, sys.path))
    output = tempfile.TemporaryFile()  # noqa: SIM115
    with _spawning:
        process = subprocess.Popen(
            [sys.executable, "-c", _RUN_MODULE, module, str(given.fileno()), label],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[given.fileno()],
            start_new_session=True,
            env=_MALLOC | dict(os.environ, PYTHONPATH=path, OPENBLAS_NUM_THREADS="1"),
        )

    def reap() -> None:
        with output:
            code = process.wait()
            output.seek(0)
            lines = output.read().decode(errors="replace").splitlines()
        if ended is not None:
            ended(lines[-1] if lines else f"it exits with {code}")

    threading.Thread(target=reap, daemon=True).start()


_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """A copy of a listening socket would keep its name taken after the fetcher's death."""
    for each in list(_sockets):
        each.close()


os.register_at_fork(after_in_child=_close_in_child)
