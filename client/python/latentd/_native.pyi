from collections.abc import Callable
from typing import Any

from typing_extensions import Self

from latentd._batch import Batch, BatchSpec

INTERRUPTED: int
ALLOCATE: int
DISCARD: int
"""The addresses of callbacks for `latentd_options` and `latentd_cuda_options`."""

PARTS: int
CAPSULE: int
ADDRESS: int
"""How a converter gets a tensor: lease, shape and dtype; DLPack; or a device address."""

class Lease:
    def tensor(self, extra: int, form: int, converter: Callable[[Any], Any], /) -> Any:
        """The sample ids for 0, and the positions for 1."""

    def layout(self, field: int, layout: int, form: int, converter: Callable[[Any], Any], /) -> Any:
        """As latentd_batch_layout(), with a scalar as an int."""

    def labels(self, metas: bool, /) -> list[Any]:
        """The samples' keys, or the text of their meta."""

    def address(self) -> int:
        """The library's batch."""

    def counts(self) -> tuple[int, int, int, int, int, bool, int, float]:
        """Epoch, step, valid, global_valid, global_step, ends_step, global tokens and mask sum."""

class Pass:
    """An iterator of batches. Each field's converter gets it in the given form.

    A subclass provides `_next_slowly()`, for when it is not armed or no batch is ready, and
    `_missed(step)`, for when a batch was taken but could not be wrapped.
    """

    def __init__(
        self,
        batch_type: Callable[[], Batch],
        names: tuple[str, ...],
        field_converters: tuple[Callable[[Any], Any], ...],
        form: int,
        spec: BatchSpec,
        /,
    ) -> None: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Batch: ...
    def wait(self, stream: int, consumer: int, /) -> Batch | tuple[int, bytes]:
        """Waits for the next batch without the GIL, or gives a status and message."""

    def arm(self, stream: int, /) -> None:
        """Lets `__next__` take ready batches from a stream that nothing else uses. 0 ends that."""

def raise_pending() -> None:
    """Raises what a signal handler or allocator raised during a library call, if anything."""
