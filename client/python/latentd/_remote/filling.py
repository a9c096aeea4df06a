"""A fill of a location. A counter hands out the missing keys, and each rank publishes its own."""

from __future__ import annotations

import itertools
import time
import zlib
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from latentd._errors import Error
from latentd._ffi._arguments import Key
from latentd._fill._failures import Omissions
from latentd._fill._worker import Encoding
from latentd._remote import omissions
from latentd._remote.omissions import Omission
from latentd._remote.writing import LocationWriter, stamp_hash
from latentd._tensors import _inputs
from latentd._writer import Fields

if TYPE_CHECKING:
    from latentd._dataset import Dataset
    from latentd._fill._fill import Job

_NOTE_SECONDS = 60.0


class LocationFill(Encoding):
    def __init__(self, job: Job) -> None:
        super().__init__(job.encode, job.failures)
        self.job, self.group = job, job.group
        self.writer = cast(LocationWriter, job.writer)
        self.alone = self.group.store is None
        # The ranks have the same keys, but may have listed them in other orders.
        self.keys = list(job.stamps) if self.alone else sorted(job.stamps)
        self._storage = self.writer._staging.storage
        self._unnoted: list[Omission] = []
        self._noted_at = time.monotonic()

    def review_failures(self, retry: bool) -> tuple[bool, int]:
        """Whether any key has ever worked, and how many failures stand."""
        self.writer._staging.look_for_fields()
        has_worked = bool(self.writer._staging.fields)
        if self.group.rank != self.group.ranks[0]:
            return has_worked, 0
        if retry or not has_worked:
            omissions.keep_only(
                self._storage, lambda each: each.message is None or each.key not in self.job.stamps
            )
        return has_worked, len(omissions.failed(self._omitted()))

    def _is_current(self, omission: Omission) -> bool:
        if omission.key not in self.job.stamps or (omission.message and not self.failures.skips):
            return False
        stamp = self.job.stamps[omission.key]
        return stamp is None or stamp_hash(stamp).hex() == omission.stamp

    def _omitted(self) -> list[Omission]:
        return list(filter(self._is_current, omissions.read(self._storage)))

    def wanted(self) -> list[Key]:
        omitted = {each.key for each in self._omitted()}
        return [key for key in self.keys if key not in omitted]

    def omit(self, omissions: Omissions) -> None:
        self.failures.add(omissions)
        for key, message in omissions.items():
            self._unnoted.append(Omission(key, stamp_hash(self.job.stamps[key]).hex(), message))
        if self.failures.is_proven and time.monotonic() - self._noted_at > _NOTE_SECONDS:
            self._note()

    def _note(self) -> None:
        omissions.add(self._storage, self._unnoted)
        self._unnoted, self._noted_at = [], time.monotonic()

    def write(self, key: Key, fields: Fields, meta: Any) -> None:
        prepared = _inputs.prepare(fields, [key], [meta], None, batched=False, replace=True)
        if (stamp := self.job.stamps[key]) is not None:
            prepared.samples.stamps = stamp_hash(stamp)
        with self.writer._settled() as address:
            self.writer._store(address, prepared, [key])

    def publish(self) -> None:
        self.writer._publish(even_if_empty=False)
        self._note()

    def _lacks(self, keys: list[Key]) -> np.ndarray[Any, np.dtype[np.bool_]]:
        return ~np.array([self.writer._has_fresh(key, self.job.stamps[key]) for key in keys], bool)

    def _missing(self, turn: int) -> list[Key]:
        """Each rank looks up a share of the keys, and the first one puts the answers together."""
        if self.alone:
            keys = self.wanted()
            return list(itertools.compress(keys, self._lacks(keys)))
        group, ranks = self.group, self.group.ranks
        group.barrier(f"published/{turn}")
        self.writer._staging.refresh()

        def put(name: str, bits: Any) -> None:
            group.put(f"missing/{turn}/{name}", zlib.compress(bits.tobytes()))
            group.add("progress", 1)

        def get(name: str, owner: int) -> Any:
            group.wait({f"missing/{turn}/{name}": owner})
            return np.frombuffer(zlib.decompress(group.get(f"missing/{turn}/{name}")), bool)

        put(str(group.rank), self._lacks(self.keys[ranks.index(group.rank) :: len(ranks)]))
        if group.rank == ranks[0]:
            missing = np.empty(len(self.keys), bool)
            for place, rank in enumerate(ranks):
                missing[place :: len(ranks)] = get(str(rank), rank)
            wanted = set(self.wanted())
            put("all", missing & np.array([key in wanted for key in self.keys], bool))
        return list(itertools.compress(self.keys, get("all", ranks[0])))

    def _encode_missing(self, turn: int) -> bool:
        """False if ranks were lost, whose keys then need another turn."""
        try:
            for keys in self.job.share_of(self._missing(turn), turn):
                self.encode(keys)
            self.settle()
        except Exception as error:
            self.group.report(error)
            # The next run may be on another node.
            with suppress(Error):
                self._store_held()
            if not self.failures.is_proven:
                self._unnoted.clear()
            with suppress(Error):
                self.publish()
            raise
        self.publish()
        whole = self.alone or self.group.barrier_or_drop(f"encoded/{turn}", lambda: None)
        self.job.progress.show(len(self.keys), len(self.keys))
        self.job.progress.close()
        return whole

    def _commit(self) -> int:
        version, stamps = self.writer.commit(), self.job.stamps

        def holds(each: Omission) -> bool:
            if each.key not in stamps:
                return not self.job.prune
            return self._is_current(each) and not self.writer._has_fresh(each.key, stamps[each.key])

        omissions.keep_only(self._storage, holds)
        if self.job.prune:
            wanted = set(self.wanted())
            stored = self.writer._staging.published.dataset.keys()
            self.writer.remove([key for key in stored if key not in wanted])
            version = self.writer.commit()
        return version

    def run(self) -> int:
        self.publish()
        turn, group = 0, self.group
        while not self._encode_missing(turn):
            turn += 1
        if self.alone:
            return self._commit()
        if group.rank == group.ranks[0]:
            group.put("version", str(self._commit()).encode())
        group.wait({"version": group.ranks[0]})
        version = int(group.get("version"))
        # The first rank may hold the store, and exit as soon as it returns.
        group.put(f"ended/{group.rank}")
        if group.rank == group.ranks[0]:
            group.wait({f"ended/{rank}": rank for rank in group.ranks})
        return version


def fill_location(job: Job) -> Dataset:
    fill = LocationFill(job)
    try:
        version = fill.run()
    except RuntimeError as error:
        if isinstance(error, Error) or fill.alone:
            raise
        raise Error(
            f"torch.distributed failed during the fill: {error}. Run it again, which does only "
            "what is missing"
        ) from error
    options = fill.writer._staging.options
    dataset = fill.writer._cache.dataset(fill.writer._location, version, storage_options=options)
    wanted = fill.wanted()
    if fill.writer._is_limited or len(dataset) == len(wanted):
        return dataset
    return dataset.select(wanted)
