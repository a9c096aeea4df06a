"""The keys that fills of a location have left out. They belong to no version.

Each object under omissions/ is a JSON list of [key, stamp's hash in hex, message or null]. A key is
left out while any object lists it with its stamp, so writers only add, and need no order.
"""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from latentd._errors import DamagedError, NotFoundError
from latentd._ffi._arguments import Key
from latentd._remote import publishing
from latentd._remote.storage import Storage

FOLDER = "omissions"
_NAME = re.compile(FOLDER + r"/[0-9a-f]{32}")
_SHOWN = 100


class Omission(NamedTuple):
    key: Key
    stamp: str
    message: str | None


def _parse(storage: Storage, name: str, content: memoryview) -> list[Omission]:
    with suppress(ValueError, TypeError, RecursionError):
        entries = [Omission(*entry) for entry in json.loads(bytes(content))]
        if all(
            isinstance(key, Key) and isinstance(stamp, str) and isinstance(message, str | None)
            for key, stamp, message in entries
        ):
            return entries
    raise DamagedError(
        f"{storage.location}/{name} is damaged; delete it, and the next fill tries its keys again"
    )


def _read_objects(storage: Storage) -> dict[str, list[Omission]]:
    while True:
        names = [entry.name for entry in storage.list(FOLDER) if _NAME.fullmatch(entry.name)]
        with suppress(NotFoundError):  # Another fill has just rewritten them.
            contents = zip(names, storage.get_many(names), strict=True)
            return {name: _parse(storage, name, content) for name, content in contents}


def read(storage: Storage) -> list[Omission]:
    return [entry for entries in _read_objects(storage).values() for entry in entries]


def add(storage: Storage, entries: list[Omission]) -> None:
    if entries:
        storage.put(f"{FOLDER}/{os.urandom(16).hex()}", json.dumps(entries).encode())


def keep_only(storage: Storage, holds: Callable[[Omission], bool]) -> None:
    """It also merges the objects into one."""
    found = _read_objects(storage)
    entries = [entry for entries in found.values() for entry in entries]
    kept = list(filter(holds, dict.fromkeys(entries)))
    if len(kept) < len(entries) or len(found) > 1:
        add(storage, kept)
        publishing.delete_all(storage, list(found))


def failed(entries: list[Omission]) -> dict[Key, str]:
    return {key: message for key, _, message in entries if message is not None}


def report(storage: Storage) -> dict[str, Any]:
    entries = read(storage)
    listed = [{"key": key, "error": message} for key, message in failed(entries).items()]
    return {
        "failed": listed[:_SHOWN],
        "failed_count": len(listed),
        "left_out_count": len({entry.key for entry in entries}) - len(listed),
    }
