"""The ranks of a fill, which talk through torch.distributed's key-value store.

Nothing here is a collective. A rank that fails leaves a report, which every wait looks for, and a
wait ends when no rank has made progress for the timeout.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from latentd import _errors, _mesh
from latentd._dist import _rendezvous

_LONGEST_PAUSE = 0.05


class RankGroup:
    def __init__(self, ranks: list[int], timeout: float) -> None:
        distributed = _mesh.process_group()
        self.rank: int = 0 if distributed is None else distributed.get_rank()
        self.ranks = ranks or [self.rank]
        self.timeout = timeout
        self.store: Any = None

    def connect(self) -> None:
        """Call it once the ranks have met."""
        if len(self.ranks) > 1:
            self.store, self.prefix = _rendezvous.new_prefix(_mesh.process_group(), self.ranks)

    def has(self, *names: str) -> bool:
        return bool(self.store.check([self.prefix + name for name in names]))

    def put(self, name: str, value: bytes = b"1") -> None:
        self.store.set(self.prefix + name, value)

    def put_first(self, name: str, value: str) -> str:
        """Gives whatever was put first."""
        return str(self.store.compare_set(self.prefix + name, "", value).decode())

    def get(self, name: str) -> bytes:
        return bytes(self.store.get(self.prefix + name))

    def add(self, name: str, amount: int) -> int:
        return int(self.store.add(self.prefix + name, amount))

    def report(self, error: BaseException) -> None:
        if self.store is not None:
            report = _rendezvous.failure(error)
            report["message"] = f"on rank {self.rank}: {report['message']}"
            with suppress(RuntimeError):
                self.put_first("failure", json.dumps(report | {"keys": getattr(error, "keys", [])}))

    def check(self) -> None:
        """Raises what another rank has reported. The store may have died with its rank, which need
        not stop the ranks of one node."""
        try:
            report = (
                json.loads(self.get("failure"))
                if self.store is not None and self.has("failure")
                else None
            )
        except RuntimeError:
            self.store = report = None
        if report is not None:
            error = getattr(_errors, report["error"])(report["message"])
            if isinstance(error, _errors.EncodeError):
                error.keys = report["keys"]
            raise error

    def wait(self, owners: dict[str, int], each_time: Callable[[], None] = lambda: None) -> None:
        """Waits for names that these ranks will put."""
        pause, progress, since, notices = 0.0005, -1, 0.0, _rendezvous.Notices()

        def late() -> list[int]:
            return sorted({rank for name, rank in owners.items() if not self.has(name)})

        while not self.has(*owners):
            if self.has("failure"):
                self.check()
            each_time()
            if (now := self.add("progress", 0)) != progress:
                progress, since, notices = now, time.monotonic(), _rendezvous.Notices()
            elif time.monotonic() - since > self.timeout:
                raise _errors.TimedOutError(
                    f"nothing came from {_rendezvous.name_ranks(late())} for {self.timeout:g} s. "
                    "Run the fill again, which does only what is missing, or raise its `timeout`"
                )
            elif notices.is_due():
                first = self.add(f"said/{min(owners)}/{notices.count}", 1) == 1
                if first and (missing := late()):
                    notices.say(self.rank, missing, "to go on with this fill")
            time.sleep(pause)
            pause = min(pause * 1.25, _LONGEST_PAUSE)

    def barrier(self, stage: str, each_time: Callable[[], None] = lambda: None) -> None:
        """Waits until every rank has come this far."""
        self.put(f"{stage}/{self.rank}")
        self.wait({f"{stage}/{rank}": rank for rank in self.ranks}, each_time)

    def barrier_or_drop(self, stage: str, each_time: Callable[[], None]) -> bool:
        """As `barrier`, but goes on without the ranks that stay away. True if none did."""
        with suppress(_errors.TimedOutError):
            self.barrier(stage, each_time)
        self.check()
        present = [rank for rank in self.ranks if self.has(f"{stage}/{rank}")]
        before, self.ranks = self.ranks, json.loads(self.put_first(stage, json.dumps(present)))
        if self.rank not in self.ranks:
            self.store = None  # This is no failure of the others'.
            raise _errors.TimedOutError(
                f"the other ranks went on without this one, which made no progress for "
                f"{self.timeout:g} s; raise the fill's `timeout`"
            )
        return bool(self.ranks == before)
