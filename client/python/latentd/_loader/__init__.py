"""Loaders, from their options to the batches that they yield."""

import importlib
import sys
from typing import Any

# A checkpoint may hold a pickled loader, whose classes a release named as `latentd._stream.Stream`.
_PICKLED = ("_loader", "_stream", "_rows", "_samples", "_placement", "_torch_loader")
sys.modules.update({f"latentd.{module}": sys.modules[__name__] for module in _PICKLED})


def __getattr__(name: str) -> Any:
    for module in _PICKLED if name[:1].isupper() else ():
        if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
            return found
    raise AttributeError(name)
