from collections.abc import Callable
from typing import Any

INTERRUPTED: int
"""The address of the callback for `latentd_options.interrupted`."""

class Lease:
    def tensor(self, extra: int, capsules: bool, maker: Callable[[Any], Any], /) -> Any:
        """The sample ids for 0, and the positions for 1."""

    def counts(self) -> tuple[int, int, int, int]:
        """Epoch, step, valid and global_valid."""

def take(
    stream: int,
    into: dict[str, Any],
    names: tuple[str, ...],
    makers: tuple[Callable[[Any], Any], ...],
    capsules: bool,
    /,
) -> Lease | tuple[int, bytes]:
    """Waits for the next batch and puts its fields into a dict, or gives a status and message.

    Each maker gets a DLPack capsule, or without `capsules` a tuple of buffer, shape and dtype.
    """

def raise_pending() -> None:
    """Raises what a signal handler raised while this thread waited, if anything."""
