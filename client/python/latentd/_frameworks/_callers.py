"""Which framework is calling.

Frameworks tell a `DataLoader` what they want of it by rebuilding it, and tell any other iterable
nothing. So a loader looks up the call stack, when it is prepared or saved, and when a pass or an
epoch begins.
"""

import sys
from types import FrameType


def module_of(frame: FrameType) -> str:
    """Lightning is installed under two names, of which this gives one."""
    name: str = frame.f_globals.get("__name__") or ""
    return name.replace("pytorch_lightning.", "lightning.pytorch.").replace(
        "lightning_fabric.", "lightning.fabric."
    )


def _runs(frame: FrameType, name: str) -> bool:
    """Python 3.10's code objects do not know their class, so `self` tells."""
    owner, _, function = name.rpartition(".")
    return frame.f_code.co_name.startswith(function) and (
        not owner or isinstance(frame.f_locals.get("self"), frame.f_globals.get(owner, ()))
    )


def find(module: str, *names: str) -> FrameType | None:
    """The nearest call of one of a module's functions. "Class." stands for all its methods."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if module_of(frame) == module and any(_runs(frame, name) for name in names):
            return frame
        frame = frame.f_back
    return None
