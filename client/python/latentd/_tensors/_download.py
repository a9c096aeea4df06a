"""Holds what a writer was given while its GPU tensors come to the host."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from latentd._ffi import _arguments
from latentd._tensors import _cuda


def has_gpu_tensors(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(has_gpu_tensors, value.values()))
    if isinstance(value, list | tuple):
        return any(map(has_gpu_tensors, value))
    return _cuda.is_on_gpu(value)


def frozen_meta(meta: Any) -> Any:
    return None if meta is None else _arguments.JsonText(_arguments.json_text("meta", meta))


class Download:
    """A copy of tensors in dicts and lists, as they are now. Making it never waits for a GPU."""

    def __init__(self, value: Any) -> None:
        self._events: list[_cuda.Event] = []
        self._value = self._copy(value)

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: self._copy(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._copy(item) for item in value]
        if _cuda.is_on_gpu(value):
            host, event = _cuda.start_download(value)
            self._events.append(event)
            return host
        if hasattr(value, "detach"):
            return value.detach().clone()
        return value if value is None or np.isscalar(value) else np.array(value)

    def wait(self) -> Any:
        for event in self._events:
            event.synchronize()
        return self._value
