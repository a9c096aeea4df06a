"""Sends a batch's fields from the rank that reads them to its replicas, over the process group.

Every rank knows the shapes and all else from its own daemon. Before the fields, the ranks reduce a
tag that shows whether all are at one step and have their batch. On the host they read it at once.
On a GPU that would make the host wait for the step before, so it is read when it has arrived.
"""

import collections
import datetime
import time
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as distributed

from latentd import _errors
from latentd._mesh import Replicas
from latentd._tensors._cuda import Device, Event

_STATUS = {kind: status for status, kind in _errors.BY_STATUS.items()}


class Broadcast:
    def __init__(self, replicas: Replicas, target: Any, gpu: Device | None, timeout: float) -> None:
        self._replicas, self._target, self._gpu, self._timeout = replicas, target, gpu, timeout
        self._unchecked: collections.deque[tuple[Event, Any, str, float]] = collections.deque()
        self._failure: _errors.Error | None = None
        for group in replicas.groups:
            if target.type not in (backends := distributed.get_backend_config(group)):
                raise _errors.InvalidError(
                    f'replicas="broadcast" cannot send {target.type} tensors over a process group '
                    f"of {backends}; give the loader a `device` that the group has"
                )

    def _break(self, error: _errors.Error) -> _errors.Error:
        self._failure = error
        return error

    def _stalled(self, step: str) -> _errors.Error:
        return self._break(
            _errors.TimedOutError(
                f"a replica did not take {step} within {self._timeout:g} s, so it has died or "
                "stalled; start the job again from its last checkpoint"
            )
        )

    def _finish(self, step: str, collective: Any, *arguments: Any) -> None:
        start = time.monotonic()
        try:
            work = collective(*arguments, async_op=True)
            if self._gpu is None:
                work.wait(datetime.timedelta(seconds=min(max(self._timeout, 0.001), 1e9)))
            else:
                work.wait()  # This orders the current stream, and the host goes on.
        except RuntimeError as error:
            if time.monotonic() - start >= self._timeout:
                raise self._stalled(step) from error
            raise self._break(
                _errors.UnavailableError(f"a replica was lost at {step}: {error}")
            ) from error

    def _reduce_tag(self, epoch: int, index: int, status: int) -> tuple[Any, str]:
        if self._failure is not None:
            raise self._failure
        step, place = f"step {index} of epoch {epoch}", ((epoch << 40) + index) % 2**62
        tag = torch.empty(3, dtype=torch.int64, device=self._target)
        for at, value in enumerate(
            (place, -place, status and (status << 32) + distributed.get_rank())
        ):
            tag[at].fill_(value)  # Unlike a copy from the host, this never waits.
        for group in self._replicas.groups:
            self._finish(step, distributed.all_reduce, tag, distributed.ReduceOp.MAX, group)
        return tag, step

    @staticmethod
    def _trouble(tag: Any, step: str) -> _errors.Error | None:
        highest, lowest, failure = tag.tolist()
        if highest != -lowest:
            return _errors.ConflictError(
                f"this rank is at {step}, and a replica at another; all replicas must seek, set "
                "epochs and load states alike"
            )
        if failure:
            kind = _errors.BY_STATUS.get(failure >> 32, _errors.Error)
            return kind(f"rank {failure % 2**32} could not take {step}; its error has the cause")
        return None

    def settle(self, most: int = 0) -> None:
        """Looks at the tags that have arrived, and waits until at most `most` have not."""
        while self._unchecked:
            arrival, tag, step, since = self._unchecked[0]
            if arrival.query():
                self._unchecked.popleft()
                if error := self._trouble(tag, step):
                    raise self._break(error)
            elif time.monotonic() - since > self._timeout:
                raise self._stalled(step)
            elif len(self._unchecked) <= most:
                return
            else:
                time.sleep(0.0001)

    def share(self, epoch: int, index: int, tensors: Iterable[Any]) -> None:
        tag, step = self._reduce_tag(epoch, index, 0)
        if self._gpu is not None:
            arriving = tag.to("cpu", non_blocking=True)
            self._unchecked.append((self._gpu.mark(), arriving, step, time.monotonic()))
        elif error := self._trouble(tag, step):
            raise error
        for tensor in tensors:
            for group, source in self._replicas.hops if tensor.numel() else ():
                self._finish(
                    step, distributed.broadcast, tensor.view(-1).view(torch.uint8), source, group
                )

    def share_failure(self, epoch: int, index: int, error: _errors.Error) -> None:
        """On a GPU the others are left to wait, or they would train on what was never sent."""
        if self._gpu is None:
            self._reduce_tag(epoch, index, _STATUS.get(type(error), 1))
