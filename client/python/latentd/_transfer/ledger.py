"""The keys that an import has met. They are on disk, so that memory does not grow with them."""

import sqlite3
from collections.abc import Sequence

from latentd._ffi._arguments import Key


class Ledger:
    def __init__(self) -> None:
        # Without a name, it is a temporary file that is gone when the process is.
        self._base = sqlite3.connect("")
        self._base.execute("CREATE TABLE met (key PRIMARY KEY) WITHOUT ROWID")
        self.count = 0

    def add(self, keys: Sequence[Key]) -> None:
        self._base.executemany("INSERT INTO met VALUES (?)", [(key,) for key in keys])
        self.count += len(keys)

    def __contains__(self, key: Key) -> bool:
        return bool(self._base.execute("SELECT 1 FROM met WHERE key = ?", (key,)).fetchone())

    def close(self) -> None:
        self._base.close()
