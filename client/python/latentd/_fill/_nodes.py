"""A fill over several daemons. A counter hands out the keys that no node has; then each node's
first rank fetches what its node lacks from the others, unless the data is to stay partitioned."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from latentd._dist import _agreement, _rendezvous
from latentd._errors import Error
from latentd._fill import _exchange, _failures
from latentd._fill._leases import Leases

if TYPE_CHECKING:
    from latentd._dataset import Dataset
    from latentd._fill._fill import Job

Bits = np.ndarray[Any, np.dtype[np.bool_]]
_PIECE_BYTES = 4 << 20
"""The key-value store takes no more than 8 MiB in a value."""


class _Cluster:
    def __init__(self, job: Job, nodes: list[list[int]]) -> None:
        # The ranks have the same keys, but may have listed them in other orders.
        job.stamps = dict(sorted(job.stamps.items()))
        self.job, self.group, self.keys = job, job.group, list(job.stamps)
        self.nodes = nodes
        self._choose_leaders()

    def _choose_leaders(self) -> None:
        left = [[rank for rank in ranks if rank in self.group.ranks] for ranks in self.nodes]
        self.nodes = [ranks for ranks in left if ranks]
        self.leaders = [ranks[0] for ranks in self.nodes]
        self.node = next(
            index for index, ranks in enumerate(self.nodes) if self.group.rank in ranks
        )
        self.leads = self.group.rank == self.leaders[self.node]

    def _put(self, name: str, bits: Bits) -> None:
        self.group.put(f"{name}/{self.node}", zlib.compress(np.packbits(bits).tobytes()))

    def _get(self, name: str, node: int) -> Bits:
        self.group.wait({f"{name}/{node}": self.leaders[node]})
        packed = np.frombuffer(zlib.decompress(self.group.get(f"{name}/{node}")), np.uint8)
        return np.unpackbits(packed, count=len(self.keys)).view(np.bool_)

    def inventory(self, name: str) -> Bits:
        """For the leaders: whether each node has each key, or has left it out."""
        with self.job.open() as work:
            self._put(name, ~work.missing)
        return np.stack([self._get(name, node) for node in range(len(self.leaders))])

    def share_omissions(self) -> Bits:
        """For the leaders: has all nodes leave out the same keys, and gives those. A key that any
        node has stored is not one."""
        job, group = self.job, self.group
        messages = _failures.stored_in(job.writer._cache, job.name)
        with job.open() as work:
            self._put("stored", ~(work.missing | work.omitted))
            own = {int(place): messages[self.keys[place]] for place in np.flatnonzero(work.omitted)}
            packed = zlib.compress(json.dumps(list(own.items())).encode())
            starts = range(0, len(packed), _PIECE_BYTES)
            for piece, start in enumerate(starts):
                group.put(f"omitted/{self.node}/{piece}", packed[start : start + _PIECE_BYTES])
            group.put(f"omitted/{self.node}", str(len(starts)).encode())
            stored, shared = np.zeros(len(self.keys), np.bool_), dict[int, str | None]()
            for node, leader in enumerate(self.leaders):
                stored |= self._get("stored", node)
                group.wait({f"omitted/{node}": leader})
                pieces = range(int(group.get(f"omitted/{node}")))
                packed = b"".join(group.get(f"omitted/{node}/{piece}") for piece in pieces)
                shared = dict(json.loads(zlib.decompress(packed))) | shared
            work.forget(self.keys[place] for place in own if stored[place])
            omitted = np.zeros(len(self.keys), np.bool_)
            omitted[[place for place in shared if not stored[place]]] = True
            lacking = np.flatnonzero(omitted & ~work.omitted)
            Leases.omit(work, {self.keys[place]: shared[int(place)] for place in lacking})
        return omitted

    def from_leader(self, name: str, choose: Callable[[Bits], Bits]) -> list[Any]:
        """The keys that this node's leader chooses after an inventory."""
        if self.leads:
            self._put(name, choose(self.inventory(f"inventory/{name}")))
        return [self.keys[index] for index in np.flatnonzero(self._get(name, self.node))]

    def encode(self, turn: int) -> bool:
        """False if ranks were lost, whose keys then need another turn."""
        job, group = self.job, self.group
        todo = self.from_leader(f"todo/{turn}", lambda has: np.logical_not(has.any(axis=0)))

        def show() -> None:
            done = len(self.keys) - len(todo) + group.add(f"done/{turn}", 0)
            job.progress.show(done, len(self.keys))

        with job.open({key: job.stamps[key] for key in todo}) as work:
            for keys in job.share_of(todo, turn):
                work.encode(keys)
        job.writer.flush()
        whole = group.barrier_or_drop(f"encoded/{turn}", show)
        show()
        job.progress.close()
        self._choose_leaders()
        return whole

    def own(self, has: Bits, omitted: Bits) -> Bits:
        """Keys that several nodes hold take turns among them. All list those that are left out."""
        holders = has.sum(axis=0)
        if not holders.all():
            raise Error(_exchange.lost(self.keys[int(holders.argmin())]))
        turn = (np.cumsum((holders > 1) & ~omitted) - 1) % holders
        ours: Bits = has[self.node] & (has[: self.node].sum(axis=0) == turn)
        return ours | omitted

    def run(self) -> Dataset:
        job, stamps = self.job, self.job.stamps
        turn = 0
        while not self.encode(turn):
            turn += 1
        omitted = self.share_omissions() if self.leads else np.zeros(0, np.bool_)
        if job.partitioned:
            ours = self.from_leader("own", lambda has: self.own(has, omitted))
            stamps = {key: stamps[key] for key in ours}
        elif self.leads:
            _exchange.run(job, self.leaders, self.inventory("exchange"))
        self.group.barrier("exchanged")
        with job.open(stamps) as work:
            dataset = work.finish(job.prune)
        self.group.barrier("committed")
        _rendezvous.meet(
            self.group.ranks,
            self.group.timeout,
            lambda: {"digest": dataset.digest},
            self._compare,
            _rendezvous.Task("end this fill", "Run it again, which does only what is missing"),
        )
        return dataset

    def _compare(self, notes: _rendezvous.Notes) -> None:
        if not self.job.partitioned:
            _agreement.require_equal(
                notes,
                ["digest"],
                "Some keys were encoded on several nodes before, with different results; remove "
                "the dataset on all nodes but one, and fill it again",
            )


def fill_nodes(job: Job, nodes: list[list[int]]) -> Dataset:
    try:
        return _Cluster(job, nodes).run()
    except RuntimeError as error:
        if isinstance(error, Error):
            raise
        raise Error(
            f"torch.distributed failed during the fill: {error}. Run it again, which does only "
            "what is missing"
        ) from error
