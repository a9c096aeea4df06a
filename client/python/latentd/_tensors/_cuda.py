"""Every call of torch.cuda. None is made before a user asks for a GPU or passes its tensors."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np

from latentd._errors import InvalidError


class Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


def own_index(current: int, count: int, is_in_use: Callable[[int], bool]) -> int:
    """The device that the user has chosen, or else that of this rank."""
    rank = os.environ.get("LOCAL_RANK", "")
    local = int(rank) % count if rank.isdecimal() else current
    return current if current != 0 or (is_in_use(0) and not is_in_use(local)) else local


def own_device() -> int:
    """What "cuda" without an index means."""
    torch = sys.modules["torch"]
    cuda = torch.cuda
    return own_index(cuda.current_device(), cuda.device_count(), torch._C._cuda_hasPrimaryContext)


class Device:
    """A GPU, with a stream for the copies to it."""

    def __init__(self, target: Any) -> None:
        self._torch = torch = sys.modules["torch"]
        if not torch.cuda.is_available():
            cause = (
                "it finds no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
                if torch.backends.cuda.is_built()
                else "it was built without CUDA; install one that has it"
            )
            raise InvalidError(
                f"device {str(target)!r} cannot be used with PyTorch {torch.__version__}: {cause}, "
                "or leave out `device`"
            )
        count = torch.cuda.device_count()
        index = own_device() if target.index is None else target.index
        if index >= count:
            raise InvalidError(
                f"there is no device {str(target)!r}; this process sees {count} GPUs"
            )
        self.index: int = index
        self.target = torch.device("cuda", index)
        self._side = torch.cuda.Stream(index)
        self.copy_stream: int = self._side.cuda_stream

    def current_stream(self) -> int:
        return int(self._torch.cuda.current_stream(self.index).cuda_stream)

    def empty(self, count: int, dtype: Any) -> Any:
        """From the copy stream's own pool, so that no copy has to wait for a step."""
        # Alone, `stream` ends by selecting the device that was current, which makes its context.
        with self._torch.cuda.device(self.index), self._torch.cuda.stream(self._side):
            return self._torch.empty(count, dtype=dtype, device=self.target)

    def adopt(self, tensors: Iterable[Any]) -> None:
        """Keeps the allocator from reusing them before the current stream is done with them."""
        stream = self._torch.cuda.current_stream(self.index)
        for tensor in tensors:
            tensor.record_stream(stream)

    def mark(self) -> Event:
        event: Event = self._torch.cuda.current_stream(self.index).record_event()
        return event


def keep_host_copy(tensor: Any, data: bytes) -> None:
    """It goes with the tensor, so it is also there in a batch that a framework has rebuilt."""
    tensor._latentd_host_copy = data


def on_host(layout: Any) -> np.ndarray[Any, Any]:
    """A batch's lengths, offsets or the like. It waits for no GPU that a loader put them on."""
    if (data := getattr(layout, "_latentd_host_copy", None)) is not None:
        flat = np.frombuffer(data, str(layout.dtype).removeprefix("torch."))
        return np.reshape(flat, tuple(layout.shape))
    return np.asarray(layout.cpu() if hasattr(layout, "cpu") else layout)


def start_upload(tensor: Any, device: Any) -> Any:
    """As `tensor.to(device)`, which would wait for all that the GPU has been given."""
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def is_on_gpu(value: Any) -> bool:
    """True for the plain tensors that `start_download` takes."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and isinstance(value, torch.Tensor)
        and value.is_cuda
        and value.layout == torch.strided
        and not value.is_nested
        and not hasattr(value, "placements")
    )


_download_streams: dict[int, Any] = {}


def start_download(tensor: Any) -> tuple[Any, Event]:
    """Pinned memory that has the tensor's present value once the event is over.

    The encoder may overwrite the tensor at once, so its own stream first takes a copy on the
    device, which is many times faster than the download.
    """
    torch = sys.modules["torch"]
    index = tensor.device.index
    if index not in _download_streams:
        _download_streams[index] = torch.cuda.Stream(index)
    side = _download_streams[index]
    snapshot = tensor.detach().resolve_neg().clone(memory_format=torch.contiguous_format)
    side.wait_stream(torch.cuda.current_stream(index))
    with torch.cuda.device(index), torch.cuda.stream(side):
        host = torch.empty(snapshot.shape, dtype=snapshot.dtype, device="cpu", pin_memory=True)
        host.copy_(snapshot, non_blocking=True)
    snapshot.record_stream(side)
    return host, side.record_event()
