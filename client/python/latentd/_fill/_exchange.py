"""Copies samples to the nodes that lack them, in chunks of bytes over torch.distributed.

A chunk goes from a node that has its samples along a chain of those that do not, so no node sends
or receives a byte twice. All leaders take the chains in one order, so none waits in a circle. They
shake hands through the key-value store before each transfer: a rank enters the backend only when
its partner does, and can give up until then.
"""

from __future__ import annotations

import collections
import json
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as distributed

from latentd import _encoding
from latentd._errors import Error
from latentd._ffi import _arguments
from latentd._ffi._library import lib
from latentd._fill._group import RankGroup
from latentd._fill._worker import Work
from latentd._tensors import _cuda, _dtypes, _inputs

if TYPE_CHECKING:
    from latentd._dataset import Dataset
    from latentd._fill._fill import Job
    from latentd._fill._nodes import Bits

Bytes = np.ndarray[Any, np.dtype[np.uint8]]
CHUNK_BYTES = 32 << 20
CHUNK_SAMPLES = 4096
_CALLED_OFF = "off"


def lost(key: Any) -> str:
    return f"no node has key {key!r} after it was encoded; another writer changed it, so fill again"


def _chunks(dataset: Dataset, keys: list[Any]) -> Iterator[Bytes]:
    """Each is the size of its JSON header in 8 bytes, the header, and then the fields."""
    header: list[Any] = []
    parts: list[Bytes] = []
    size = 0
    for number, key in enumerate(keys, 1):
        sample = dataset._read(key, payload=True, encoded=True)
        fields = {name: sample.parts(index) for index, name in enumerate(dataset.fields)}
        meta = sample.struct.meta and sample.struct.meta.decode()
        losses = sample.losses(len(dataset._calibrations))
        header.append([key, meta, {name: part[1:] for name, part in fields.items()}, losses])
        parts += [np.frombuffer(part[0], np.uint8) for part in fields.values()]
        size += sum(len(part[0]) for part in fields.values()) + len(meta or "")
        if size >= CHUNK_BYTES or len(header) == CHUNK_SAMPLES or number == len(keys):
            text = json.dumps(header).encode()
            start = np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8)
            yield np.concatenate([start, *parts])
            header, parts, size = [], [], 0


def _store(work: Work, chunk: Bytes, calibrations: _encoding.Calibrations) -> int:
    """Gives the number of samples."""
    at = 8 + int.from_bytes(chunk[:8].tobytes(), "little")
    header = json.loads(chunk[8:at].tobytes())
    for key, meta, shapes, losses in header:
        fields = {}
        for name, (shape, dtype) in shapes.items():
            size = math.prod(shape) * lib.latentd_dtype_size(dtype)
            fields[name] = chunk[at : at + size].view(_dtypes.numpy_dtype(dtype)).reshape(shape)
            at += size
        metas = [meta and _arguments.JsonText(meta.encode())]
        prepared = _inputs.prepare(fields, [key], metas, None, batched=False, replace=True)
        work.write_prepared(_encoding.as_encoded(prepared, calibrations, [losses]))
    return len(header)


class _Channel:
    def __init__(self, group: RankGroup) -> None:
        self.group = group
        self.counts: collections.Counter[tuple[int, int]] = collections.Counter()
        on_host = "cpu" in distributed.get_backend_config()
        self.device = torch.device("cpu" if on_host else f"cuda:{_cuda.own_device()}")

    def _name(self, source: int, target: int) -> str:
        self.counts[source, target] += 1
        return f"chunk/{source}/{target}/{self.counts[source, target]}"

    def send(self, chunk: Bytes, target: int) -> None:
        name = self._name(self.group.rank, target)
        tensor = torch.from_numpy(chunk).to(self.device)
        self.group.wait({f"{name}/ready": target})
        if self.group.put_first(name, str(len(chunk))) == _CALLED_OFF:
            self.group.check()
            raise Error(f"rank {target} stopped receiving samples")
        distributed.send(tensor, target)

    def receive(self, source: int) -> Bytes:
        name = self._name(source, self.group.rank)
        self.group.put(f"{name}/ready")
        try:
            self.group.wait({name: source})
        except BaseException as error:
            self.group.report(error)
            raise
        finally:
            if (size := self.group.put_first(name, _CALLED_OFF)) != _CALLED_OFF:
                tensor = torch.empty(int(size), dtype=torch.uint8, device=self.device)
                distributed.recv(tensor, source)
        self.group.add("progress", 1)
        chunk: Bytes = tensor.cpu().numpy()
        return chunk


def _chains(
    keys: list[Any], leaders: list[int], has: Bits
) -> Iterator[tuple[list[int], list[Any]]]:
    """The ranks of each chain from its source on, and its keys."""
    needed = np.flatnonzero(~has.all(axis=0))
    if not len(needed):
        return
    patterns, groups = np.unique(np.packbits(has[:, needed], axis=0), axis=1, return_inverse=True)
    for group in range(patterns.shape[1]):
        members = needed[groups.reshape(-1) == group]
        holders, lacking = np.flatnonzero(has[:, members[0]]), np.flatnonzero(~has[:, members[0]])
        if not len(holders):
            raise Error(lost(keys[members[0]]))
        chain = [holders[group % len(holders)], *lacking]
        yield [leaders[node] for node in chain], [keys[index] for index in members]


def run(job: Job, leaders: list[int], has: Bits) -> None:
    """Every leader calls it, with whether each node has each of the job's keys."""
    chains = [
        chain for chain in _chains(list(job.stamps), leaders, has) if job.group.rank in chain[0]
    ]
    channel, done, total = _Channel(job.group), 0, sum(len(keys) for _, keys in chains)
    dataset = job.writer._cache.dataset(job.name, job.writer.commit())
    job.writer._allow_nonfinite(True)  # The node that made a sample has had its say.
    job.progress.label = f"exchanging {job.name!r}"
    with job.open() as work:
        for ranks, keys in chains:
            job.progress.show(done, total)
            place, left = ranks.index(job.group.rank), len(keys)
            for chunk in _chunks(dataset, keys) if place == 0 else ():
                channel.send(chunk, ranks[1])
            while place > 0 and left > 0:
                chunk = channel.receive(ranks[place - 1])
                if place + 1 < len(ranks):
                    channel.send(chunk, ranks[place + 1])
                left -= _store(work, chunk, job.calibrations)
                job.progress.show(done + len(keys) - left, total)
            done += len(keys)
    job.writer.flush()
    job.progress.show(total, total)
