"""Several datasets, served in proportion."""

from __future__ import annotations

import ctypes as c
import numbers
import operator
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from latentd._dataset import Dataset
from latentd._errors import InvalidError
from latentd._ffi import _arguments, _library
from latentd._ffi._arguments import Key
from latentd._ffi._handle import Handle
from latentd._ffi._library import lib
from latentd._loader._request import Request
from latentd._source import Source


def _checked(part: Any) -> tuple[Dataset, float]:
    match part:
        case (Dataset() as dataset, numbers.Real() as weight) if not isinstance(weight, bool):
            return dataset, float(weight)
    raise InvalidError(
        f"each part of a mixture is a pair such as (dataset, 0.7), not {reprlib.repr(part)}"
    )


class Mixture(Source):
    """Make one with `mix`. It has the fields that all its datasets have alike."""

    def __init__(self, parts: Iterable[tuple[Dataset, float]]) -> None:
        pairs = parts.items() if isinstance(parts, Mapping) else parts
        checked = [_checked(part) for part in _arguments.listed("a mixture's parts", pairs)]
        self.datasets = tuple(dataset for dataset, _ in checked)
        self.weights = tuple(weight for _, weight in checked)
        with ExitStack() as using:
            addresses = [using.enter_context(each._handle.shared()) for each in self.datasets]
            address = _library.call_for_address(
                lib.latentd_mix,
                _arguments.array(c.c_void_p, addresses),
                _arguments.array(c.c_double, list(self.weights)),
                len(checked),
            )
        handle = Handle(address, lib.latentd_dataset_close, "cache of this mixture")
        super().__init__(handle, self.datasets[0]._cache)
        self._cache._adopt(handle)

    def keys(self) -> list[Key]:
        """The first dataset's keys, then the second's, and so on. `sample_ids` index these."""
        return [key for dataset in self.datasets for key in dataset.keys()]

    def __repr__(self) -> str:
        parts = zip(self.datasets, self.weights, strict=True)
        return f"<latentd.Mixture of {', '.join(f'{w:g} {d.name!r}' for d, w in parts)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixture, (list(zip(self.datasets, self.weights, strict=True)),)

    def _as_of(self, state: Mapping[str, Any]) -> Mixture:
        parts = zip(self.datasets, state["sources"].split(","), self.weights, strict=True)
        return Mixture((each._as_of({"digest": digest}), weight) for each, digest, weight in parts)

    def _with(self, datasets: list[Any]) -> Mixture:
        if all(map(operator.is_, datasets, self.datasets)):
            return self
        return Mixture(zip(datasets, self.weights, strict=True))

    def _for_loader(self, request: Request, partitioned: bool) -> Mixture:
        return self._with([each._for_loader(request, partitioned) for each in self.datasets])

    def _cost_warning(self, request: Request) -> str | None:
        return next(filter(None, (each._cost_warning(request) for each in self.datasets)), None)

    def _newest_versions(self) -> list[int | None]:
        return [each._newest_versions()[0] for each in self.datasets]

    def _at_versions(self, versions: list[int | None]) -> Mixture:
        pairs = zip(self.datasets, versions, strict=True)
        return self._with([each._at_versions([version]) for each, version in pairs])


def mix(parts: Iterable[tuple[Dataset, float]]) -> Mixture:
    """Datasets of one daemon, with their weights, such as `[(web, 0.7), (code, 0.3)]`.

    Weights are shares of the eligible rows for `rows`, and of the samples for `samples` and
    `packs`. An epoch is the shortest in which every dataset is served whole: one of them once, and
    the others as often as their weights ask.
    """
    return Mixture(parts)
