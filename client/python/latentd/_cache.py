"""The connection to a daemon."""

from __future__ import annotations

import ctypes as c
import json
import os
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Protocol, Self

from latentd import _arguments, _library, _native, _programs
from latentd._dataset import Dataset
from latentd._errors import InvalidError
from latentd._handle import Handle
from latentd._library import lib
from latentd._writer import Writer

Path = str | os.PathLike[str]


class _Closable(Protocol):
    def close(self) -> None: ...


def _path(name: str, value: Path | None) -> str | None:
    if value is None:
        return None
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    if not path or "\0" in path:
        raise InvalidError(f"{name} must be a path, not {value!r}")
    return os.path.join(os.getcwd(), os.path.expanduser(path))


class Cache:
    """A daemon's datasets. Make one with `connect`. Threads may share it."""

    def __init__(self, socket: Path | None, store: Path | None, timeout: float) -> None:
        self._socket, self._store = _path("socket", socket), _path("store", store)
        self._timeout = _arguments.seconds("timeout", timeout)
        options = _library.Options(
            struct_size=c.sizeof(_library.Options),
            timeout_ms=max(1, int(min(self._timeout * 1000, 2**32 - 1))),
            socket=None if self._socket is None else os.fsencode(self._socket),
            store=None if self._store is None else os.fsencode(self._store),
            daemon=os.fsencode(_programs.path("latentd")),
            interrupted=_native.INTERRUPTED,
        )
        address = _library.call_for_address(lib.latentd_connect, c.byref(options))
        self._handle = Handle(address, lib.latentd_disconnect, "cache")
        self._children: weakref.WeakValueDictionary[int, _Closable] = weakref.WeakValueDictionary()

    def writer(self, name: str, fingerprint: Mapping[str, Any] | None = None) -> Writer:
        """Opens a dataset for writing, and makes it if need be.

        `fingerprint` says what makes the data (model, revision, layer). It must equal the one that
        the dataset was made with.
        """
        text = None if fingerprint is None else _arguments.json_text("the fingerprint", fingerprint)
        with self._handle.shared() as client:
            address = _library.call_for_address(lib.latentd_writer_open, client, _name(name), text)
        writer = Writer(Handle(address, lib.latentd_writer_close, "writer"), self)
        self._adopt(writer)
        return writer

    def dataset(self, name: str, version: int | None = None) -> Dataset:
        """A committed version, by default the newest. Later commits do not change it."""
        number = 0 if version is None else _arguments.integer("version", version, 1)
        with self._handle.shared() as client:
            address = _library.call_for_address(
                lib.latentd_dataset_open, client, _name(name), number
            )
        dataset = Dataset(Handle(address, lib.latentd_dataset_close, "cache of this dataset"), self)
        self._adopt(dataset._handle)
        return dataset

    def datasets(self) -> list[str]:
        """The names of the datasets that have been committed."""
        return [
            entry["name"]
            for entry in self._report(lib.latentd_list_json)
            if entry.get("version") != 0
        ]

    def remove(self, name: str) -> None:
        """Deletes a dataset with all its versions. Its loaders and writers must be closed."""
        with self._handle.shared() as client:
            _library.call(lib.latentd_remove_dataset, client, _name(name))

    def status(self) -> dict[str, Any]:
        """What `latentctl status --json` prints."""
        return dict(self._report(lib.latentd_status_json))

    def show(self, name: str) -> dict[str, Any]:
        """What `latentctl show NAME --json` prints."""
        return dict(self._report(lib.latentd_show_json, _name(name)))

    def verify(self, name: str) -> dict[str, Any]:
        """Checks every stored byte, and gives what `latentctl verify NAME --json` prints."""
        return dict(self._report(lib.latentd_verify_json, _name(name)))

    def close(self) -> None:
        """Closes the connection with its loaders and writers. Batches stay valid."""
        with ExitStack() as closing:
            closing.callback(self._handle.close)
            for child in list(self._children.values()):
                closing.callback(child.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self._socket, self._store, self._timeout)

    def _adopt(self, child: _Closable) -> None:
        self._children[id(child)] = child

    def _report(self, function: Any, *arguments: Any) -> Any:
        with self._handle.shared() as client:
            return json.loads(_library.call_for_text(function, client, *arguments))


def _name(name: str) -> bytes:
    return _arguments.text("a dataset's name", name)


def connect(
    socket: Path | None = None, *, store: Path | None = None, timeout: float = 60.0
) -> Cache:
    """Connects to a daemon: by default the one at $LATENTD_SOCKET, else the system service.

    With `store`, joins that folder's daemon or starts a private one, which exits when idle.
    `timeout` is how many seconds any call waits for a daemon that has gone away.
    """
    return Cache(socket, store, timeout)
