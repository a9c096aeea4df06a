"""Has the library copy a stream's batches into PyTorch's memory on a GPU."""

import collections
import ctypes as c
import math
import sys
import time
from typing import Any

from latentd import _native
from latentd._ffi import _library, _structs
from latentd._ffi._handle import Handle
from latentd._tensors import _dtypes
from latentd._tensors._cuda import Device, Event, keep_host_copy

MOST_QUEUED = 4
"""Batches that were handed over, and that the GPU has not come to. PyTorch cannot reuse their
memory, so without a limit a host that runs ahead would fill the GPU with them."""


class Uploader:
    """The library calls `allocate` and `discard`, and names batches by their addresses."""

    def __init__(self, device: Device, stream: Handle) -> None:
        self.device = device
        self._batches: dict[int, dict[int, Any]] = {}
        self._queued: collections.deque[Event] = collections.deque()
        options = _structs.CudaOptions(
            struct_size=c.sizeof(_structs.CudaOptions),
            device=device.index,
            copy_stream=device.copy_stream,
            allocate=_native.ALLOCATE,
            discard=_native.DISCARD,
            context=id(self),
        )
        stream.dependents.append(self)
        with stream.exclusive() as address:
            _library.call(_library.lib.latentd_stream_use_cuda, address, c.byref(options))

    def allocate(self, batch: int, shape: tuple[int, ...], dtype: int, layout: int = 0) -> int:
        """`layout` is the host's address of a tensor that is no field."""
        torch, count = sys.modules["torch"], math.prod(shape)
        # The batch is made ahead, perhaps during an evaluation, but may be trained on.
        with torch.inference_mode(False):
            memory = self.device.empty(max(count, 1), getattr(torch, _dtypes.NAMES[dtype]))
            tensor = memory[:count].view(shape)
        if layout:
            keep_host_copy(tensor, c.string_at(layout, tensor.nbytes))
        self._batches.setdefault(batch, {})[memory.data_ptr()] = tensor
        return int(memory.data_ptr())

    def discard(self, batch: int) -> None:
        self._batches.pop(batch, None)

    def wait_for_room(self) -> None:
        """It polls, so that Ctrl-C gets through."""
        while len(self._queued) >= MOST_QUEUED:
            if self._queued[0].query():
                self._queued.popleft()
            else:
                time.sleep(0.0001)

    def claim(self, batch: int) -> dict[int, Any]:
        """The tensors of a batch that was handed over, by address."""
        tensors = self._batches.pop(batch)
        self.device.adopt(tensors.values())
        self._queued.append(self.device.mark())
        return tensors
