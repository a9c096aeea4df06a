"""Gives all ranks of a fill the same calibrations, which depend on neither their number nor timing.

If a node has stored any, those stand. Otherwise the first rank encodes keys that lie evenly over
the sorted list, calibrates on them, and stores them, so that they are encoded only once too.
"""

from __future__ import annotations

import itertools
import json
from typing import TYPE_CHECKING, Any

from latentd import _encoding
from latentd._encoding import Calibration, Calibrations
from latentd._fill._worker import Encoding, with_metas
from latentd._remote import is_location
from latentd._tensors import _download

if TYPE_CHECKING:
    from latentd._fill._fill import Job


def _encode_spread(job: Job) -> tuple[list[Any], list[Any], list[Any], int]:
    """The keys, their metas and fields, and how many of the first are enough."""
    order, enough = _encoding.spread(sorted(job.stamps)), _encoding.Enough()
    keys, metas, samples = [], [], []
    while not enough and (some := list(itertools.islice(order, job.batch_size))):
        for key, (fields, meta) in zip(some, with_metas(job.encode, some), strict=True):
            keys.append(key)
            metas.append(_download.frozen_meta(meta))
            samples.append(_download.Download(fields).wait())
            if not enough:
                enough.add(samples[-1])
        if job.group.store is not None:
            job.group.add("progress", 1)
    return keys, metas, samples, enough.samples


def _calibrate(job: Job) -> Calibrations:
    given = {
        field: choice
        for field, choice in job.encoding.items()
        if field is not None and isinstance(choice, Calibration)
    }
    if len(given) == len(job.encoding) or not job.stamps:
        return given
    keys, metas, samples, count = _encode_spread(job)
    calibrations = _encoding.calibrate(job.encoding, samples[:count], keys[:count])
    job.writer._encode(calibrations)
    work: Encoding
    if is_location(job.name):
        from latentd._remote.filling import LocationFill

        work = LocationFill(job)
        work.store(keys, metas, samples)
        work.publish()
    else:
        with job.open({key: job.stamps[key] for key in keys}) as work:
            work.store(keys, metas, samples)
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
