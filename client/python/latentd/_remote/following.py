"""What a follower of a location does besides reading: it attaches new versions as they appear, and
under a size limit it keeps its cursor at the location up to date."""

from __future__ import annotations

import bisect
import functools
import os
import threading
import time
import warnings
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING

from latentd._errors import AccessError, Error, InvalidError
from latentd._loader._rows import RowsRequest
from latentd._remote import cursors
from latentd._remote.attach import Attachment

if TYPE_CHECKING:
    from latentd._loader._request import Request
    from latentd._loader._stream import Stream

_POLL_SECONDS = 0.25


class Follower:
    """Make it before the stream is opened, since it chooses the first sample, and then `start` it.

    The loader holds the stream's lock while it waits, so the thread reads the step without that.
    """

    def __init__(self, attachment: Attachment, request: Request) -> None:
        assert isinstance(request, RowsRequest)
        assert request.following is not None
        self._attachment, self._request = attachment, request
        self._keep: int = request.following.keep_steps
        self._is_named = request.following.cursor is not None
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._cursor: cursors.Cursor | None = None
        self._is_new = self._started = False
        self._totals = functools.lru_cache(256)(functools.partial(_totals, attachment))
        self._manifest = attachment.refresh()
        if self._manifest.size_limit:
            self._check_request()
            self._take_cursor(request.following.cursor, request.following.expiry_ms / 1000)
            self._manifest = attachment.refresh()
            if not request.following.first_sample:
                dropped = attachment.dropped_version(self._manifest)
                request.following.first_sample = self._totals(dropped)[0]

    def start(self, stream: Stream) -> None:
        self._stream = weakref.ref(stream)
        if self._cursor is not None:
            self._batch = int(stream.info().global_batch_size)
            self._window: int = stream.plan()["window_rows"]
            self._check_window()
            self.moved(stream)
        threading.Thread(target=self._run, name="latentd follower", daemon=True).start()

    def confirm(self) -> None:
        """Every rank has made its loader."""
        if self._cursor is not None:
            cursors.note_follower(self._attachment.storage)
        self._started = True

    def moved(self, stream: Stream) -> None:
        """After a seek, which may go back, or to a state with another first sample."""
        if self._cursor is not None and self._process == os.getpid():
            first_sample, info = stream.save()["start"], stream.info()
            with self._lock:
                self._first_row = self._totals(self._versions_within(0, first_sample))[1]
                self._step, self._moved_at = info.step, time.time()
                self._store_cursor()

    def release(self) -> None:
        with self._lock:
            cursor, self._cursor = self._cursor, None
            if cursor is not None and cursor.ranks == 1:
                self._attachment.storage.delete(cursor.object_name)
            elif cursor is not None:
                cursors.write(self._attachment.storage, cursor._replace(version=cursors.NOTHING))

    def close(self) -> None:
        if self._process != os.getpid():
            return
        with self._lock, suppress(Error):
            self._closed.set()
            cursor, self._cursor = self._cursor, None
            if cursor and (not self._is_named or (self._is_new and not self._started)):
                self._attachment.storage.delete(cursor.object_name)

    def _check_request(self) -> None:
        """A cursor finds its version by counting rows, as a node that resumes finds its window."""
        location = self._attachment.origin.location
        if self._request.ignore:
            raise InvalidError(
                f"{location} has a size limit, and a follower with `ignore` could not resume once "
                "the values that it skips by are deleted; leave those rows out with a mask when "
                "writing, or filter each batch"
            )
        if self._request.skip_first:
            raise InvalidError(
                f"{location} has a size limit, under which followers count all of its rows, so "
                "they take no `skip_first`; leave those rows out with a mask when writing"
            )
        report = self._attachment.cache.show(self._attachment.name)
        self._row_bytes: float = report["bytes"] / max(report["rows"], 1)
        for field in report["fields"]:
            if field["name"] in self._request.fields and field["rows"] != report["rows"]:
                raise InvalidError(
                    f"{location} has a size limit, so followers can serve only fields whose rows "
                    f"line up with those of the widest, and {field['name']!r} is not one"
                )

    def _check_window(self) -> None:
        limit, steps = self._manifest.size_limit, self._window // self._batch
        room = int(limit / 2 / max(self._row_bytes, 1)) // self._batch
        if steps + self._keep > room:
            fits = self._request.window * (room - self._keep) // (steps + 1)
            way = f"window={fits} would fit" if fits > 0 else "use a smaller batch or `keep`"
            raise InvalidError(
                f"a window of {steps} steps and {self._keep} kept ones may take half of the size "
                f"limit of {self._attachment.origin.location}, which is {limit} bytes and so "
                f"{room} steps; {way}, or else raise the limit"
            )

    def _take_cursor(self, name: bytes | None, expiry: float) -> None:
        """It holds everything, until the stream says where it is."""
        request, storage, now = self._request, self._attachment.storage, time.time()
        place = (request.data_rank, request.data_size) if name else (0, 1)
        text = name.decode() if name else f"pid-{os.getpid()}-{os.urandom(8).hex()}"
        cursor = cursors.Cursor(text, *place, 0, min(expiry, cursors.MAX_EXPIRY), now, now)
        self._is_new = not name or storage.stat(cursor.object_name) is None
        try:
            cursors.write(storage, cursor)
        except AccessError as error:
            raise AccessError(
                f"under a size limit, a follower must be allowed to write to cursors/: {error}"
            ) from None
        self._cursor = cursor

    def _versions_within(self, which: int, count: int) -> int:
        """The last version that has at most so many samples (0) or rows (1)."""
        versions = range(1, self._manifest.version + 1)
        return bisect.bisect_right(versions, count, key=lambda v: self._totals(v)[which])

    def _window_start(self, step: int) -> int:
        return self._first_row + step * self._batch // self._window * self._window

    def _store_cursor(self) -> None:
        if (old := self._cursor) is None:
            return
        needed = self._versions_within(1, self._window_start(max(self._step - self._keep, 0))) + 1
        if needed != old.version or self._moved_at - old.seen_at > old.expiry / 8:
            cursor = old._replace(version=needed, seen_at=self._moved_at)
            cursors.write(self._attachment.storage, cursor)
            self._cursor = cursor

    def _renew(self) -> None:
        """A follower that could move and does not lets its cursor expire."""
        with self._lock:
            if self._cursor is None or (stream := self._stream()) is None:
                return
            step, rows = stream.step_unlocked(), self._totals(self._manifest.version)[1]
            starved = not self._manifest.finished and self._window_start(step) + self._window > rows
            if starved or step != self._step:
                self._step, self._moved_at = step, time.time()
            self._store_cursor()

    def _run(self) -> None:
        complaint = None
        while not self._closed.wait(_POLL_SECONDS) and self._stream() is not None:
            try:
                try:
                    self._renew()
                finally:
                    if not self._manifest.finished:
                        self._manifest = self._attachment.refresh()
                complaint = None
            except Error as error:
                if type(error) is not complaint and not self._closed.is_set():
                    text = f"a follower goes on waiting, though it cannot keep up to date: {error}"
                    warnings.warn(text, RuntimeWarning, stacklevel=1)
                complaint = type(error)
        self.close()


def _totals(attachment: Attachment, version: int) -> tuple[int, int]:
    """The samples and rows up to a version. Under a size limit none is replaced or removed."""
    if not version:
        return 0, 0
    dataset = attachment.cache._open(attachment.name, version)
    return len(dataset), dataset.num_rows
