"""Cursors: the small objects with which followers keep parts from being deleted.

Each data rank of a job has one, which names the oldest version that it needs. A follower stores its
cursor and then reads the manifest's `dropped`. A writer publishes a larger `dropped`, then asks
`oldest_needed` again, and deletes only what that allows. So one of them always sees the other.
"""

from __future__ import annotations

import hashlib
import json
import re
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from latentd._errors import DamagedError, NotFoundError
from latentd._remote.storage import Storage

NOTHING = 2**63 - 1
"""The version that a cursor needs if it needs none."""
MAX_EXPIRY = 86_400.0

_FOLLOWED = "cursors/followed"
NAME = re.compile(r"cursors/(followed|[0-9a-f]{32}-\d+-\d+)")
"""Matches the objects that this module writes."""


class Cursor(NamedTuple):
    name: str
    rank: int
    ranks: int
    version: int
    expiry: float
    opened_at: float
    """Ranks that have no cursor yet need everything, until `expiry` after this."""
    seen_at: float

    @property
    def object_name(self) -> str:
        digest = hashlib.sha256(self.name.encode()).hexdigest()[:32]
        return f"cursors/{digest}-{self.ranks}-{self.rank}"


def write(storage: Storage, cursor: Cursor) -> None:
    storage.put(cursor.object_name, json.dumps(cursor._asdict()).encode())


def note_follower(storage: Storage) -> None:
    """Until the first follower has come, nothing is deleted."""
    if storage.stat(_FOLLOWED) is None:
        storage.put(_FOLLOWED, b"")


def _read(storage: Storage, name: str, modified: float) -> Cursor | None:
    with suppress(NotFoundError, DamagedError):
        content = bytes(storage.get(name, limit=1 << 16))
        with suppress(ValueError, TypeError, KeyError, RecursionError, OverflowError):
            found = json.loads(content)
            kinds = (str, int, int, int, float, float, float)
            values: list[Any] = [
                kind(found[field]) for kind, field in zip(kinds, Cursor._fields, strict=True)
            ]
            cursor = Cursor(*values)
            if cursor.object_name == name and 0 < cursor.expiry <= MAX_EXPIRY:
                # A node whose clock is ahead must not hold the writers up for longer.
                seen_at = min(modified + 60, cursor.seen_at)
                return cursor._replace(seen_at=seen_at, opened_at=min(seen_at, cursor.opened_at))
    return None


def _read_all(storage: Storage) -> tuple[bool, list[Cursor]]:
    entries = [entry for entry in storage.list("cursors") if NAME.fullmatch(entry.name)]
    ranks = [entry for entry in entries if entry.name != _FOLLOWED]
    with ThreadPoolExecutor(64) as pool:
        found = pool.map(lambda entry: _read(storage, entry.name, entry.modified), ranks)
        return len(ranks) < len(entries), list(filter(None, found))


def _holds(cursors: list[Cursor]) -> list[dict[str, Any]]:
    jobs, now, holds = defaultdict(list), time.time(), []
    for cursor in cursors:
        jobs[cursor.name].append(cursor)
    for name, job in sorted(jobs.items()):
        # A job that resumes on another number of ranks starts its cursor afresh.
        newest = max(job, key=lambda cursor: cursor.opened_at)
        job = [cursor for cursor in job if cursor.ranks == newest.ranks]
        needs = [(cursor.version, cursor.seen_at + cursor.expiry - now) for cursor in job]
        if len(job) < newest.ranks:
            needs.append((0, newest.opened_at + newest.expiry - now))
        version, left = min((need for need in needs if need[1] > 0), default=(NOTHING, 0))
        if version < NOTHING:
            held = {"holds_from_version": max(version, 0), "expires_in_seconds": left}
            holds.append({"name": name} | held)
    return holds


def report(storage: Storage) -> list[dict[str, Any]]:
    """The cursors that hold anything, as `show` lists them."""
    return _holds(_read_all(storage)[1])


def oldest_needed(storage: Storage) -> int:
    """The parts of versions before this one may be deleted. Drop whole versions only."""
    followed, cursors = _read_all(storage)
    return (
        min((hold["holds_from_version"] for hold in _holds(cursors)), default=NOTHING)
        if followed
        else 0
    )


def expired(storage: Storage) -> list[str]:
    """The objects of cursors that ran out a day ago, which `gc` may delete."""
    before = time.time() - 2 * MAX_EXPIRY
    return [cursor.object_name for cursor in _read_all(storage)[1] if cursor.seen_at < before]


def release(storage: Storage, name: str) -> None:
    """A follower that is still running stores its cursor again when it moves."""
    cursors = [cursor for cursor in _read_all(storage)[1] if cursor.name == name]
    if not cursors:
        raise NotFoundError(
            f"{storage.location} has no cursor {name!r}; `latentctl show` lists them"
        )
    for cursor in cursors:
        storage.delete(cursor.object_name)
