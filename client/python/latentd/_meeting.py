"""Lets ranks compare notes through torch.distributed's key-value store.

A collective would hang on a rank that never comes, and under NCCL would start CUDA. Here each rank
posts a note, and the first rank reads them all and posts the outcome. Whoever runs out of time
posts an outcome too; the first one posted stands, so all ranks return or raise alike.
"""

from __future__ import annotations

import collections
import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from latentd import _errors, _mesh

Notes = dict[int, Any]
_LINGER = 2.0
_rounds: collections.Counter[str] = collections.Counter()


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


def corner(distributed: Any, ranks: list[int]) -> tuple[Any, str]:
    """The store, and a new prefix that each of these ranks gets from its next call."""
    group = hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]
    _rounds[group] += 1
    # torchrun's store outlives the workers that it restarts.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return (
        distributed.distributed_c10d._get_default_store(),
        f"latentd/{attempt}/{group}/{_rounds[group]}/",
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
    def __init__(self, distributed: Any, ranks: list[int], task: str) -> None:
        self.store, self.prefix = corner(distributed, ranks)
        self.task = task
        self.ranks = ranks
        self.rank: int = distributed.get_rank()

    def _has(self, *names: object) -> bool:
        return bool(self.store.check([f"{self.prefix}{name}" for name in names]))

    def _judge(self, decide: Callable[[Notes], Any]) -> dict[str, Any]:
        texts = self.store.multi_get([f"{self.prefix}{rank}" for rank in self.ranks])
        notes = dict(zip(self.ranks, map(json.loads, texts), strict=True))
        if failed := [rank for rank, note in notes.items() if "error" in note]:
            first = notes[failed[0]]
            alike = [rank for rank in failed if notes[rank] == first]
            return {**first, "message": f"on {name_ranks(alike)}: {first['message']}"}
        try:
            return {"value": decide({rank: note["value"] for rank, note in notes.items()})}
        except _errors.Error as error:
            return failure(error)

    def _absence(self, timeout: float) -> dict[str, Any]:
        missing = [rank for rank in self.ranks if not self._has(rank)] or self.ranks[:1]
        return failure(
            _errors.TimedOutError(
                f"{name_ranks(missing)} did not {self.task} within {timeout:g} s. Every rank of "
                "the mesh must; for one rank alone, pass mesh=latentd.Mesh()"
            )
        )

    def attend(
        self, note: dict[str, Any], decide: Callable[[Notes], Any], timeout: float
    ) -> dict[str, Any]:
        deadline = time.monotonic() + timeout
        leads = self.rank == self.ranks[0]
        self.store.set(f"{self.prefix}{self.rank}", json.dumps(note))
        came = _wait(lambda: self._has("outcome") or (leads and self._has(*self.ranks)), deadline)
        if not self._has("outcome"):
            proposal = self._judge(decide) if came else self._absence(timeout)
            self.store.compare_set(self.prefix + "outcome", "", json.dumps(proposal))
        outcome: dict[str, Any] = json.loads(self.store.get(self.prefix + "outcome"))
        self.store.add(self.prefix + "informed", 1)
        if leads:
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
    task: str = "make this loader",
) -> Any:
    """Runs `prepare` on every rank, and returns to all what `decide` makes of the results.

    Both give JSON data. If either raises, or a rank stays away, every rank raises.
    """
    distributed = _mesh.process_group()
    if distributed is None or len(ranks) < 2:
        return decide({0 if distributed is None else distributed.get_rank(): prepare()})
    cause = None
    try:
        note: dict[str, Any] = {"value": prepare()}
    except Exception as error:
        cause = error
        note = failure(error)
    outcome = _Round(distributed, ranks, task).attend(note, decide, timeout)
    if "error" in outcome:
        raise getattr(_errors, outcome["error"])(outcome["message"]) from cause
    return outcome["value"]
