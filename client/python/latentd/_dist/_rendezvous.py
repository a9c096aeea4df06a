"""Lets ranks compare notes through torch.distributed's key-value store.

A collective would hang on a rank that never comes, and under NCCL would start CUDA. Here each rank
posts a note, and the first rank reads them all and posts the outcome. Whoever runs out of time
posts an outcome too; the first one posted stands, so all ranks return or raise alike.

The store can outlive the workers that torchrun restarts, and nothing in their environment tells
them alike which attempt they are in. So each new first rank takes the next number from a counter in
the store, and the others post under whichever number they see there, again if it changes. Until
they have met under a number, they believe only an outcome that appeared after they came.
"""

import collections
import hashlib
import json
import logging
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from latentd import _errors, _mesh

Notes = dict[int, Any]
_LINGER = 2.0
FIRST_NOTICE = 5.0
_NOTICE_INTERVAL = 60.0


@dataclass(frozen=True)
class Task:
    """What the ranks meet for, and what to do if one stays away."""

    action: str
    advice: str


_MAKE = Task("make this loader", "For a loader on one rank alone, pass mesh=latentd.Mesh()")


@dataclass
class _History:
    rounds: collections.Counter[str] = field(default_factory=collections.Counter)
    attempts: dict[int, int] = field(default_factory=dict)
    """The number of each first rank that is known to be its current one."""


_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()


def name_ranks(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:16])) + (
        f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    )
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"


def failure(error: BaseException) -> dict[str, str]:
    """An error, as other ranks can raise it."""
    if isinstance(error, _errors.Error):
        return {"error": type(error).__name__, "message": str(error)}
    return {"error": "Error", "message": repr(error)}


def judge(notes: Notes, decide: Callable[[Notes], Any]) -> dict[str, Any]:
    """The outcome for all ranks. Like each note, it has a value or a failure."""
    if failed := [rank for rank, note in notes.items() if "error" in note]:
        first = notes[failed[0]]
        alike = [rank for rank in failed if notes[rank] == first]
        return {**first, "message": f"on {name_ranks(alike)}: {first['message']}"}
    try:
        return {"value": decide({rank: note["value"] for rank, note in notes.items()})}
    except _errors.Error as error:
        return failure(error)


def settle(prepare: Callable[[], Any], exchange: Callable[[Any], dict[str, Any]]) -> Any:
    """Exchanges this rank's note for the outcome, and returns or raises that."""
    cause = None
    try:
        note: dict[str, Any] = {"value": prepare()}
    except Exception as error:
        cause = error
        note = failure(error)
    outcome = exchange(note)
    if "error" in outcome:
        raise getattr(_errors, outcome["error"])(outcome["message"]) from cause
    return outcome["value"]


def _history(distributed: Any) -> _History:
    return _histories.setdefault(distributed.group.WORLD, _History())


def _next_round(distributed: Any, ranks: list[int]) -> str:
    group = hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]
    rounds = _history(distributed).rounds
    rounds[group] += 1
    return f"latentd/{group}/{rounds[group]}/"


def new_prefix(distributed: Any, ranks: list[int]) -> tuple[Any, str]:
    """The store, and a new prefix that each of these ranks gets from its next call. They must have
    met before."""
    attempt = _history(distributed).attempts[ranks[0]]
    return (
        distributed.distributed_c10d._get_default_store(),
        f"{_next_round(distributed, ranks)}{attempt}/",
    )


class Notices:
    """When a wait says whom it is for: after a few seconds, and then once a minute."""

    def __init__(self) -> None:
        self._start, self.count = time.monotonic(), 0

    def is_due(self) -> bool:
        due = time.monotonic() - self._start >= FIRST_NOTICE + self.count * _NOTICE_INTERVAL
        self.count += due
        return due

    def say(self, rank: int, missing: list[int], rest: str) -> None:
        logging.getLogger("latentd").warning(
            "latentd: rank %d has waited %.0f s for %s %s",
            rank,
            time.monotonic() - self._start,
            name_ranks(missing),
            rest,
        )


def _wait(ready: Callable[[], bool], deadline: float) -> bool:
    pause = 0.001
    while not ready():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return True


class _Round:
    def __init__(self, distributed: Any, ranks: list[int], task: Task, note: Any) -> None:
        self.store = distributed.distributed_c10d._get_default_store()
        self.name = _next_round(distributed, ranks)
        self.attempts = _history(distributed).attempts
        self.task, self.ranks, self.note = task, ranks, json.dumps(note)
        self.rank: int = distributed.get_rank()
        self.first = ranks[0]
        self.counter = f"latentd/attempts/{self.first}"
        self.attempt: int | None = None
        self.closed = False
        """The outcome was there before this rank, and may be that of an earlier attempt."""
        self.notices = Notices()

    @property
    def prefix(self) -> str:
        return f"{self.name}{self.attempt}/"

    def _post(self) -> None:
        if self.rank == self.first and self.first not in self.attempts:
            self.attempts[self.first] = self.store.add(self.counter, 1)
        attempt = self.attempts.get(self.first) or self.store.add(self.counter, 0)
        if attempt != self.attempt:
            self.attempt = attempt
            self.closed = self.first not in self.attempts and self._has("outcome")
            self.store.set(f"{self.prefix}{self.rank}", self.note)

    def _has(self, *names: object) -> bool:
        return bool(self.store.check([f"{self.prefix}{name}" for name in names]))

    def _judge(self, decide: Callable[[Notes], Any]) -> dict[str, Any]:
        texts = self.store.multi_get([f"{self.prefix}{rank}" for rank in self.ranks])
        return judge(dict(zip(self.ranks, map(json.loads, texts), strict=True)), decide)

    def _missing(self) -> list[int]:
        absent = [] if self.closed else [rank for rank in self.ranks if not self._has(rank)]
        return absent or [self.first]

    def _absence(self, timeout: float) -> dict[str, Any]:
        late = ", or had stopped waiting for this rank" if self.closed else ""
        return failure(
            _errors.TimedOutError(
                f"{name_ranks(self._missing())} did not {self.task.action} within {timeout:g} s"
                f"{late}. Every rank of the mesh must. {self.task.advice}"
            )
        )

    def _is_over(self) -> bool:
        self._post()
        if not self.closed and self._has("outcome"):
            return True
        if self.rank == self.first and self._has(*self.ranks):
            return True
        if self.notices.is_due() and (
            self.closed or self.store.add(f"{self.prefix}said/{self.notices.count}", 1) == 1
        ):
            rest = f"to {self.task.action}. {self.task.advice}"
            self.notices.say(self.rank, self._missing(), rest)
        return False

    def attend(self, decide: Callable[[Notes], Any], timeout: float) -> dict[str, Any]:
        came = _wait(self._is_over, time.monotonic() + timeout)
        if self.closed:
            return self._absence(timeout)
        if not self._has("outcome"):
            proposal = self._judge(decide) if came else self._absence(timeout)
            self.store.compare_set(self.prefix + "outcome", "", json.dumps(proposal))
        outcome: dict[str, Any] = json.loads(self.store.get(self.prefix + "outcome"))
        if "value" in outcome and self.attempt:
            self.attempts[self.first] = self.attempt
        self.store.add(self.prefix + "informed", 1)
        if self.rank == self.first:
            # The store may live in this process, which must not exit before the others have read.
            with suppress(RuntimeError):
                _wait(
                    lambda: self.store.add(self.prefix + "informed", 0) == len(self.ranks),
                    time.monotonic() + _LINGER,
                )
        return outcome


def meet(
    ranks: list[int],
    timeout: float,
    prepare: Callable[[], Any],
    decide: Callable[[Notes], Any],
    task: Task = _MAKE,
) -> Any:
    """Runs `prepare` on every rank, and returns to all what `decide` makes of the results.

    Both give JSON data. If either raises, or a rank stays away, every rank raises.
    """
    distributed = _mesh.process_group()
    if distributed is None or len(ranks) < 2:
        return decide({0 if distributed is None else distributed.get_rank(): prepare()})
    return settle(
        prepare, lambda note: _Round(distributed, ranks, task, note).attend(decide, timeout)
    )
