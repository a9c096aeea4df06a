"""Gives all ranks of a fill the same calibrations, which depend on neither their number nor timing.

If a node has stored any, those stand. Otherwise the first rank encodes keys that lie evenly over
the sorted list, calibrates on them, and stores them, so that they are encoded only once too. A fill
whose batches are fixed takes its first ones.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from latentd import _encoding
from latentd._encoding import Calibration, Calibrations
from latentd._ffi._arguments import Key
from latentd._fill._failures import Omissions
from latentd._fill._worker import Encoding
from latentd._remote import is_location
from latentd._tensors import _download, _inputs
from latentd._writer import Fields

if TYPE_CHECKING:
    from latentd._fill._fill import Job


class _Spread(Encoding):
    """Keeps samples in memory. Keys that fail are tried again with all the others."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.encode, job.failures)
        self._job, self.enough = job, _encoding.Enough()
        self.keys: list[Key] = []
        self.metas: list[Any] = []
        self.samples: list[Any] = []
        self.unwanted: Omissions = {}

    def run(self) -> None:
        job, keys = self._job, sorted(self._job.stamps)
        calls = job.cut(keys if job.batching else _encoding.spread(keys))
        while not self.enough and (some := next(calls, None)):
            self.encode(some)
            self.settle()
            if job.group.store is not None:
                job.group.add("progress", 1)

    def write(self, key: Key, fields: Fields, meta: Any) -> None:
        if self.failures.skips:  # This refuses NaN now, when only its key is lost.
            prepared = _inputs.prepare(fields, [key], None, None, batched=False, replace=False)
            _encoding.Encoder(self._job.encoding).encode(prepared)
        self.metas.append(_download.frozen_meta(meta))
        self.keys.append(key)
        self.samples.append(_download.Download(fields).wait())
        if not self.enough:
            self.enough.add(self.samples[-1])

    def omit(self, omissions: Omissions) -> None:
        self.unwanted |= {key: None for key, message in omissions.items() if message is None}


def _calibrate(job: Job) -> Calibrations:
    given = {
        field: choice
        for field, choice in job.encoding.items()
        if field is not None and isinstance(choice, Calibration)
    }
    if len(given) == len(job.encoding) or not job.stamps:
        return given
    spread = _Spread(job)
    spread.run()
    keys, metas, samples, count = spread.keys, spread.metas, spread.samples, spread.enough.samples
    if not keys:
        return given
    calibrations = _encoding.calibrate(job.encoding, samples[:count], keys[:count])
    job.writer._encode(calibrations)
    work: Encoding
    if is_location(job.name):
        from latentd._remote.filling import LocationFill

        work = LocationFill(job)
        work.store(keys, metas, samples, False)
        work.omit(spread.unwanted)
        work.publish()
    else:
        with job.open({key: job.stamps[key] for key in [*keys, *spread.unwanted]}) as work:
            work.store(keys, metas, samples, False)
            work.omit(spread.unwanted)
        job.writer.flush()
    return job.writer._calibrations()


def share(job: Job, holder: int | None) -> None:
    """`holder` is a rank whose dataset has calibrations, if there is one."""
    group = job.group
    leader = group.ranks[0] if holder is None else holder
    if group.rank == leader:
        calibrations = job.writer._calibrations() or _calibrate(job)
        if group.store is not None:
            for number, calibration in enumerate(calibrations.values()):
                group.put(f"calibration/{number}", calibration.content)
            group.put("calibrations", json.dumps(list(calibrations)).encode())
    else:
        group.wait({"calibrations": leader})
        calibrations = {
            field: Calibration(group.get(f"calibration/{number}"), field)
            for number, field in enumerate(json.loads(group.get("calibrations")))
        }
    job.calibrations = calibrations
    if calibrations:
        job.writer._encode(calibrations)
