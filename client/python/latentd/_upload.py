"""Has the library copy a stream's batches into PyTorch's memory on a GPU."""

from __future__ import annotations

import ctypes as c
import math
import sys
from typing import Any

from latentd import _dtypes, _library, _native, _structs
from latentd._cuda import Device
from latentd._handle import Handle


class Uploader:
    """The library calls `allocate` and `discard`, and names batches by their addresses."""

    def __init__(self, device: Device, stream: Handle) -> None:
        self.device = device
        self._batches: dict[int, dict[int, Any]] = {}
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

    def allocate(self, batch: int, shape: tuple[int, ...], dtype: int) -> int:
        torch, count = sys.modules["torch"], math.prod(shape)
        # The batch is made ahead, perhaps during an evaluation, but may be trained on.
        with torch.inference_mode(False):
            memory = self.device.empty(max(count, 1), getattr(torch, _dtypes.NAMES[dtype]))
            tensor = memory[:count].view(shape)
        self._batches.setdefault(batch, {})[memory.data_ptr()] = tensor
        return int(memory.data_ptr())

    def discard(self, batch: int) -> None:
        self._batches.pop(batch, None)

    def claim(self, batch: int) -> dict[int, Any]:
        """The tensors of a batch that was handed over, by address."""
        tensors = self._batches.pop(batch)
        self.device.adopt(tensors.values())
        return tensors
