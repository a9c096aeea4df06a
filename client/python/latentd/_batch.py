"""The dict that a loader yields."""

from functools import cached_property
from typing import Any

from latentd import _native
from latentd._outputs import Makers

INFO = ("sample_ids", "positions", "valid", "global_valid", "epoch", "step")


class Batch(dict[str, Any]):
    """Tensors by field. They are yours to keep and to change.

    The attributes are made when first asked for. A batch that a framework has rebuilt from its
    items has none, which is what the loader's `with_info` is for.
    """

    __slots__ = ("__dict__", "__weakref__", "_lease", "_makers")
    _lease: _native.Lease
    _makers: Makers

    def __getattr__(self, name: str) -> Any:
        hint = (
            "; if a framework rebuilt it, make the loader with with_info=True"
            if name in INFO
            else ""
        )
        raise AttributeError(f"the batch has no attribute {name!r}{hint}")

    @cached_property
    def sample_ids(self) -> Any:
        """For each row, its sample's index in `loader.dataset.keys()`."""
        return self._lease.tensor(0, self._makers.capsules, self._makers.info)

    @cached_property
    def positions(self) -> Any:
        """For each row, its index in its sample as that was written, before any mask."""
        return self._lease.tensor(1, self._makers.capsules, self._makers.info)

    @cached_property
    def epoch(self) -> int:
        return self._lease.counts()[0]

    @cached_property
    def step(self) -> int:
        """This batch's index in its epoch."""
        return self._lease.counts()[1]

    @cached_property
    def valid(self) -> int:
        """How many of this rank's rows are real. They come first; the rest are padding."""
        return self._lease.counts()[2]

    @cached_property
    def global_valid(self) -> int:
        """The real rows of all data ranks at this step."""
        return self._lease.counts()[3]

    def __reduce__(self) -> tuple[Any, ...]:
        info = {name: getattr(self, name) for name in INFO if hasattr(self, name)}
        return type(self), (), vars(self) | info, None, iter(self.items())
