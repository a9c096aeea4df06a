"""Several datasets, served in proportion."""

from __future__ import annotations

import ctypes as c
import numbers
import operator
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from typing import Any

from latentd._dataset import Dataset, Missing, On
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
        case (Mixture(), _):
            raise InvalidError(
                "a mixture, or a repeated dataset, cannot be part of another; list its datasets, "
                "whose weights say how often each is served"
            )
    raise InvalidError(
        f"each part of a mixture is a pair such as (dataset, 0.7), not {reprlib.repr(part)}"
    )


class Mixture(Source):
    """Make one with `mix`. It has the fields that all its datasets have alike."""

    def __init__(self, parts: Iterable[tuple[Dataset, float]], repeats: int = 1) -> None:
        self.repeats = _arguments.integer("the number of repeats", repeats, 1, 2**32 - 1)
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
        if self.repeats > 1:
            with closing(handle):
                address = handle.call_for_address(lib.latentd_dataset_repeat, self.repeats)
            handle = Handle(address, lib.latentd_dataset_close, handle.noun)
        super().__init__(handle, self.datasets[0]._cache)
        self._cache._adopt(handle)

    def keys(self) -> list[Key]:
        """The first dataset's keys, then the second's, and so on. `sample_ids` index these."""
        return [key for dataset in self.datasets for key in dataset.keys()]

    def repeat(self, times: int) -> Mixture:
        """The same, with an epoch that serves everything so many times more."""
        times = _arguments.integer("the number of repeats", times, 1)
        return Mixture(zip(self.datasets, self.weights, strict=True), self.repeats * times)

    def join(
        self,
        other: Dataset,
        *,
        fields: Iterable[str] | Mapping[str, str] | None = None,
        on: On = None,
        missing: Missing = "error",
    ) -> Mixture:
        """The same mixture of each dataset's join with `other`."""
        return self._with(
            [each.join(other, fields=fields, on=on, missing=missing) for each in self.datasets]
        )

    def __repr__(self) -> str:
        pairs = zip(self.datasets, self.weights, strict=True)
        parts = ", ".join(f"{weight:g} {each.name!r}" for each, weight in pairs)
        times = f", {self.repeats} times" if self.repeats > 1 else ""
        return f"<latentd.Mixture of {parts}{times}: {self._contents()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixture, (list(zip(self.datasets, self.weights, strict=True)), self.repeats)

    def _as_of(self, state: Mapping[str, Any]) -> Mixture:
        pairs = zip(self.datasets, state["sources"].split(","), strict=True)
        return self._with([each._as_of({"digest": digest}) for each, digest in pairs])

    def _with(self, datasets: list[Any]) -> Mixture:
        if all(map(operator.is_, datasets, self.datasets)):
            return self
        return Mixture(zip(datasets, self.weights, strict=True), self.repeats)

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
