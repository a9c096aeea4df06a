"""The objects under a location, with the patience that a network needs.

Every request runs on a thread of its own, so the caller can be interrupted, and can ask again
without waiting for a request that has stalled.
"""

from __future__ import annotations

import os
import queue
import random
import re
import statistics
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from latentd._errors import Error, InvalidError, StorageError
from latentd._remote import credentials
from latentd._remote import is_location as is_location
from latentd._remote.relay import Relay
from latentd._remote.stores import SCHEMES, Bucket, Data, Entry, Folder, Transient, temporary_name

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_READ_AHEAD_BYTES = 128 << 20
_NAME = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)*", re.ASCII)


def normalize(location: str | os.PathLike[str]) -> str:
    """The one spelling of a location: a URL with no slash at its end, or an absolute path."""
    text = os.fspath(location)
    if not isinstance(text, str) or not text.isprintable():
        raise InvalidError(f"a location must be printable text, not {text!r}")
    if not (url := _URL.fullmatch(text)):
        return os.path.abspath(os.path.expanduser(text))
    scheme, rest = url[1].lower(), url[2].rstrip("/")
    if scheme == "file" and url[2].startswith("/"):
        return os.path.abspath(url[2])
    if scheme not in SCHEMES:
        raise InvalidError(
            f"a location starts with s3://, gs:// or az://, or is a path; {scheme}:// is not known"
        )
    if "?" in rest or "@" in rest.partition("/")[0]:
        raise InvalidError(
            f"a location is {scheme}://bucket/folder, with no user and no query; put credentials "
            "in the environment or in storage_options"
        )
    if {"", ".", ".."} & set(rest.split("/")):
        raise InvalidError(
            f"{text!r} has a part that is empty, '.' or '..'; write {scheme}://bucket/folder"
        )
    return f"{scheme}://{rest}"


class _Pace:
    """How long reads of about one size have taken lately, and so when one is late."""

    def __init__(self) -> None:
        self.answers: deque[float] = deque(maxlen=64)
        self.ends: deque[float] = deque(maxlen=64)
        self._credit = 8.0

    def patience(self, answered: bool) -> float:
        times = self.ends.copy() if answered else self.answers.copy()
        if not times:
            return 10.0 if answered else 1.0
        return max(3 * statistics.median(times), 0.5 if answered else 0.2)

    def ended(self, seconds: float) -> None:
        self.ends.append(seconds)
        self._credit = min(self._credit + 0.04, 32.0)

    def may_repeat(self) -> bool:
        """A full link makes all reads late, so only one in 25 is ever sent twice."""
        if self._credit < 1:
            return False
        self._credit -= 1
        return True


class _Attempt:
    """One request, which puts itself in `done` when it has a result or an error."""

    def __init__(self, call: Callable[[_Attempt], Any], done: queue.SimpleQueue[_Attempt]) -> None:
        self.started = time.monotonic()
        self.answered = self.abandoned = False
        self.result: Any = None
        self.error: BaseException | None = None
        threading.Thread(target=self._run, args=(call, done), daemon=True).start()

    def age(self) -> float:
        return time.monotonic() - self.started

    def _run(self, call: Callable[[_Attempt], Any], done: queue.SimpleQueue[_Attempt]) -> None:
        try:
            self.result = call(self)
        except BaseException as error:
            self.error = error
        done.put(self)


class _Prefetch:
    def __init__(self, name: str) -> None:
        self.name = name
        self.started = time.monotonic()
        self.answered = False
        self.data: memoryview | None = None
        self.done = threading.Lock()
        self.done.acquire()


class Storage:
    """Threads may share it. Names are relative to the location, with '/' between their parts.

    A missing object raises `NotFoundError`, a refusal `AccessError`, and a missing bucket or a
    fault that outlasts `timeout` seconds `StorageError`. Unfinished writes live under `tmp/`.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        storage_options: Mapping[str, Any] | None = None,
        timeout: float = 60.0,
    ) -> None:
        self.location = normalize(location)
        self.timeout = timeout
        self._options = credentials.plain(storage_options)
        self._connect()
        self._paces: defaultdict[int, _Pace] = defaultdict(_Pace)
        self._can_create = isinstance(self._store, Folder)

    def _connect(self) -> None:
        self._connection: Folder | Bucket | Relay
        if self.location.startswith("/"):
            self._connection = Folder(self.location)
        else:
            kind = Relay if Relay.is_needed else Bucket
            self._connection = kind(self.location, self._options, self.timeout)
        self._process = os.getpid()

    @property
    def _store(self) -> Folder | Bucket | Relay:
        if self._process != os.getpid():
            self._connect()
        return self._connection

    def get(
        self,
        name: str,
        start: int | None = None,
        length: int | None = None,
        *,
        limit: int = 2**31,
        wanted: Callable[[], bool] | None = None,
    ) -> memoryview:
        """An object, or exactly `length` bytes of it. More than `limit` is a `DamagedError`.

        Retries end early once `wanted` gives False.
        """
        _check(name)
        if length == 0:
            return memoryview(b"")
        pace = self._paces[(length or 0).bit_length() // 2]

        def read(attempt: _Attempt) -> memoryview | None:
            with self._store.open(name, start or 0, length, limit) as body:
                attempt.answered = True
                pace.answers.append(attempt.age())
                if attempt.abandoned:
                    return None
                data = body()
            pace.ended(attempt.age())
            return data

        data: memoryview = self._insist("read", name, read, pace, wanted)
        return data

    def get_many(
        self, names: Iterable[str], *, limit: int = 2**31, concurrency: int = 128
    ) -> Iterator[memoryview]:
        """Whole objects in order. Fewer are read ahead when they are large.

        Many small objects cost mostly threads, so each gets one plain request from a fixed set of
        them. Only one that fails or is late is read as `get` does.
        """
        pace, readers = self._paces[0], 0
        waiting: queue.SimpleQueue[_Prefetch | None] = queue.SimpleQueue()
        ahead: deque[_Prefetch] = deque()

        def read() -> None:
            while item := waiting.get():
                item.started = time.monotonic()
                with suppress(Exception), self._store.open(item.name, 0, None, limit) as body:
                    pace.answers.append(time.monotonic() - item.started)
                    item.answered = True
                    item.data = body()
                    pace.ended(time.monotonic() - item.started)
                item.done.release()

        def take(item: _Prefetch) -> memoryview:
            while not item.done.acquire(timeout=0.05):
                age = time.monotonic() - item.started
                if age > self.timeout / 3 or (
                    age > pace.patience(item.answered) and pace.may_repeat()
                ):
                    break
            return self.get(item.name, limit=limit) if item.data is None else item.data

        room, largest = 16, 1
        try:
            for name in names:
                _check(name)
                ahead.append(_Prefetch(name))
                waiting.put(ahead[-1])
                if readers < min(concurrency, len(ahead)):
                    threading.Thread(target=read, daemon=True).start()
                    readers += 1
                while len(ahead) >= room:
                    data = take(ahead.popleft())
                    largest = max(largest, len(data))
                    room = min(2 * room, 16 * concurrency, max(_READ_AHEAD_BYTES // largest, 4))
                    yield data
            while ahead:
                yield take(ahead.popleft())
        finally:
            with suppress(queue.Empty):
                while True:
                    waiting.get_nowait()
            for _ in range(readers):
                waiting.put(None)

    def put(self, name: str, data: Data) -> None:
        """Writes bytes, or the file at a path, all or nothing. It is durable on return."""
        _check(name)
        self._insist("write", name, lambda _: self._store.put(name, data))

    def create(self, name: str, data: bytes) -> bool:
        """Writes an object unless there is one. Of all who race, one gets True."""
        _check(name)
        if not self._can_create:
            self._check_conditional_puts()
        return self._create(name, data)

    def stat(self, name: str) -> Entry | None:
        _check(name)
        entry: Entry | None = self._insist(
            "read", name, lambda _: self._store.stat(name), self._paces[-1]
        )
        return entry

    def delete(self, name: str) -> None:
        """A missing object is no error."""
        _check(name)
        self._insist("delete", name, lambda _: self._store.delete(name))

    def children(self) -> list[str]:
        """The names directly under the location, sorted. Those of folders end with '/'."""
        names: list[str] = self._insist("list", "", lambda _: self._store.children())
        return sorted(names)

    def list(
        self, prefix: str = "", *, after: str | None = None, limit: int | None = None
    ) -> list[Entry]:
        """The objects in a folder and below, by name: the first `limit` that come `after` a name.

        S3's directory buckets list in no order, so there `limit` gives any of them.
        """
        if prefix := prefix.rstrip("/"):
            _check(prefix)
        pace = self._paces[-2] if after or limit else None
        entries = self._insist(
            "list", prefix, lambda _: self._store.list(prefix, after, limit), pace
        )
        return sorted(entries)[:limit]

    def _create(self, name: str, data: bytes) -> bool:
        tries = 0

        def create(_: _Attempt) -> bool:
            nonlocal tries
            tries += 1
            return self._store.create(name, data)

        # A try whose answer was lost may have made the object that the next one finds.
        return self._insist("write", name, create) or (tries > 1 and self.get(name) == data)

    def _check_conditional_puts(self) -> None:
        """Some stores ignore the condition, and writers would overwrite each other's versions."""
        name = temporary_name()
        self._create(name, b"first")
        overwrote = self._create(name, b"second")
        with suppress(Error):
            self.delete(name)
        if overwrote:
            raise StorageError(
                f"the store of {self.location} ignores conditional puts (If-None-Match), which "
                "keep writers from overwriting each other; upgrade it, or use another store"
            )
        self._can_create = True

    def _insist(
        self,
        verb: str,
        name: str,
        call: Callable[[_Attempt], Any],
        pace: _Pace | None = None,
        wanted: Callable[[], bool] | None = None,
    ) -> Any:
        """Tries until the timeout. With a `pace`, a late request gets a second one beside it.

        Without one a request may take any time, as a large upload does, so the timeout counts
        from the first failure.
        """
        done: queue.SimpleQueue[_Attempt] = queue.SimpleQueue()
        running = [_Attempt(call, done)]
        deadline = time.monotonic() + self.timeout if pace else float("inf")
        retry_at, backoff, cause = float("inf"), 0.05, "the store does not answer"
        try:
            while (now := time.monotonic()) < deadline:
                if now >= retry_at or (pace and running and self._is_late(running, pace)):
                    running.append(_Attempt(call, done))
                    retry_at = float("inf")
                try:
                    attempt = done.get(timeout=min(0.1, retry_at - now))
                except queue.Empty:
                    if wanted and not wanted():
                        break
                    continue
                running.remove(attempt)
                if attempt.error is None:
                    return attempt.result
                if not isinstance(attempt.error, Transient):
                    raise attempt.error
                cause, now = str(attempt.error), time.monotonic()
                deadline = min(deadline, now + self.timeout)
                if pace or now + backoff < deadline:
                    retry_at = min(retry_at, now + random.SystemRandom().uniform(0.5, 1) * backoff)
                backoff = min(2 * backoff, 5.0, self.timeout / 4)
        finally:
            for attempt in running:
                attempt.abandoned = True
        where = f"{self.location}/{name}".rstrip("/")
        raise StorageError(f"cannot {verb} {where} after trying for {self.timeout:g} s: {cause}")

    def _is_late(self, running: Iterable[_Attempt], pace: _Pace) -> bool:
        *older, newest = running
        if newest.age() > max(self.timeout / 3, pace.patience(True)):
            return True
        patience = pace.patience(newest.answered) * 2 ** len(older)
        return newest.age() > patience and pace.may_repeat()


def _check(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidError(f"{name!r} cannot be the name of an object under a location")
