"""The moments of a field's rows."""

from __future__ import annotations

import ctypes as c
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from latentd._ffi import _arguments, _structs
from latentd._ffi._library import lib
from latentd._loader import _rows
from latentd._tensors import _outputs

if TYPE_CHECKING:
    from latentd._source import Source


@dataclass(frozen=True, eq=False)
class Statistics:
    """Of a field's rows. `mean` and `variance` are float64, in the shape of a row."""

    count: int
    mean: Any
    variance: Any
    """The mean squared difference from `mean`."""
    mean_norm: float
    """The mean of the rows' Euclidean norms."""


def _copy(tensor: _structs.Tensor) -> Any:
    shape = tuple(tensor.shape[axis] for axis in range(tensor.rank))
    return np.array((c.c_double * math.prod(shape)).from_address(tensor.data)).reshape(shape)


def gather(source: Source, field: str, ignore: Any, framework: str | None) -> Statistics:
    torch = _outputs.torch_for(framework or ("torch" if _outputs.has_torch() else "numpy"))
    ignores = _rows.ignore_array(_rows.checked_ignore(ignore), source)
    options = _structs.StatsOptions(
        c.sizeof(_structs.StatsOptions),
        _arguments.text("a field's name", field),
        ignores,
        len(ignores),
    )
    address = source._handle.call_for_address(lib.latentd_dataset_stats, c.byref(options))
    try:
        stats = _structs.Stats.from_address(address)
        mean, variance = _copy(stats.mean), _copy(stats.variance)
        if torch is not None:
            mean, variance = torch.from_numpy(mean), torch.from_numpy(variance)
        return Statistics(stats.count, mean, variance, stats.mean_norm)
    finally:
        lib.latentd_free(address)
