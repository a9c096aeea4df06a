"""The moments of a field's rows."""

from __future__ import annotations

import ctypes as c
import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from latentd._errors import InvalidError
from latentd._ffi import _arguments, _structs
from latentd._ffi._library import lib
from latentd._loader import _request, _rows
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
    mean_norm: Any
    """The mean of the rows' Euclidean norms: a float, or one for each field of a combination."""


def _copy(tensor: _structs.Tensor) -> Any:
    shape = tuple(tensor.shape[axis] for axis in range(tensor.rank))
    return np.array((c.c_double * math.prod(shape)).from_address(tensor.data)).reshape(shape)


def _of_field(source: Source, field: str, ignores: Any, skip_first: int) -> Statistics:
    options = _structs.StatsOptions(
        c.sizeof(_structs.StatsOptions),
        _arguments.text("a field's name", field),
        ignores,
        len(ignores),
        skip_first,
    )
    address = source._handle.call_for_address(lib.latentd_dataset_stats, c.byref(options))
    try:
        stats = _structs.Stats.from_address(address)
        return Statistics(stats.count, _copy(stats.mean), _copy(stats.variance), stats.mean_norm)
    finally:
        lib.latentd_free(address)


def _stacked(name: str, members: list[str], each: list[Statistics]) -> Statistics:
    if len({(stats.count, stats.mean.shape) for stats in each}) != 1:
        pairs = zip(members, each, strict=True)
        found = {member: [stats.count, *stats.mean.shape] for member, stats in pairs}
        raise InvalidError(f"the fields of {name!r} need one shape, but their rows are {found}")
    means, variances, norms = zip(*((s.mean, s.variance, s.mean_norm) for s in each), strict=True)
    return Statistics(each[0].count, np.stack(means), np.stack(variances), np.array(norms))


def gather(
    source: Source, field: str, ignore: Any, skip_first: int, combine: Any, framework: str | None
) -> Statistics:
    framework = framework or ("torch" if _outputs.has_torch() else "numpy")
    _outputs.require(framework)
    ignores = _rows.ignore_array(_rows.checked_ignore(ignore), source)
    skip_first = _arguments.integer("skip_first, in rows,", skip_first)
    combinations = _request.combinations(combine)
    members = next((fields for name, fields in combinations if name == field), None)
    if members is None:
        stats = _of_field(source, field, ignores, skip_first)
    else:
        each = [_of_field(source, member, ignores, skip_first) for member in members]
        stats = _stacked(field, members, each)
    convert = functools.partial(_outputs.from_numpy, framework, f"field {field!r}")
    norm = stats.mean_norm if members is None else convert(stats.mean_norm)
    return Statistics(stats.count, convert(stats.mean), convert(stats.variance), norm)
