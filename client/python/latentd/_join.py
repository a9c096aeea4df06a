"""Datasets side by side: the pairs of `Dataset.join`, and how a join differs from a dataset."""

from __future__ import annotations

import ctypes as c
import numbers
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from latentd._dataset import Dataset
from latentd._errors import InvalidError
from latentd._ffi import _arguments, _structs
from latentd._ffi._arguments import Key
from latentd._ffi._handle import Handle
from latentd._ffi._library import lib
from latentd._loader._request import Request, choice, name_array, names

if TYPE_CHECKING:
    from latentd._cache import Cache

_MISSING = ("error", "drop", "empty")
"""In the order of latentd_missing."""


class Join(Dataset):
    """Its name, version and fingerprint are its left side's."""

    def __init__(self, handle: Handle, cache: Cache) -> None:
        super().__init__(handle, cache)
        self._is_scattered: bool = lib.latentd_dataset_describe(
            handle.address
        ).contents.is_scattered
        self._joined: tuple[Dataset, ...] = ()
        self._drawn: frozenset[str] = frozenset()

    @property
    def failed(self) -> dict[Key, str]:
        return self._joined[0].failed

    def __repr__(self) -> str:
        joined = " and ".join(repr(each.name) for each in self._joined)
        return f"<latentd.Dataset joining {joined}: {self._contents()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._joined, self._drawn, self.digest)

    def _sides(self) -> tuple[Dataset, ...]:
        return self._joined

    def _derived(self, other: Dataset) -> Dataset:
        return _with_sides(other, self._joined, self._drawn)

    def _for_loader(self, request: Request, partitioned: bool) -> Join:
        for each in self._joined:
            each._for_loader(request, partitioned)
        return self

    def _cost_warning(self, request: Request) -> str | None:
        if self._is_scattered:
            return (
                f"the sides of this join of {self.name} were not written alike, so a window needs "
                "small pieces from all over one side's objects: up to a request for each sample, "
                "and many times the bytes that it serves. cache.copy(join, location) stores them "
                "together"
            )
        return next(filter(None, (each._cost_warning(request) for each in self._joined)), None)


def _with_sides(dataset: Dataset, sides: tuple[Dataset, ...], drawn: frozenset[str]) -> Dataset:
    if isinstance(dataset, Join):
        dataset._joined, dataset._drawn, dataset.name = sides, drawn, sides[0].name
    return dataset


def _reopen(sides: tuple[Dataset, ...], drawn: frozenset[str], digest: str) -> Dataset:
    return _with_sides(sides[0]._cache._dataset_with(sides[0]._local_name, digest), sides, drawn)


def _odds(key: Key, partners: Any) -> Iterable[tuple[Any, float]]:
    if partners is None:
        return ()
    if not isinstance(partners, Mapping):
        return ((each, 1.0) for each in _arguments.one_or_several("`on`'s keys", partners))
    if not all(isinstance(odds, numbers.Real) for odds in partners.values()):
        raise InvalidError(
            f"for key {key!r}, `on` gives {reprlib.repr(partners)}; odds are numbers, as in "
            '{"a cat": 0.9, "": 0.1}'
        )
    return ((each, float(odds)) for each, odds in partners.items())


def _pairs(left: Dataset, on: Any) -> tuple[list[Any], list[Any], list[float]]:
    """The left keys, right keys and odds of all pairs."""
    if isinstance(on, Mapping):
        given: Iterable[tuple[Any, Any]] = on.items()
    elif callable(on):
        given = ((key, on(key, meta)) for key, meta in zip(left, left._metas(), strict=True))
    else:
        raise InvalidError(
            f"`on` is a dict by left key or a function of (key, meta), not {reprlib.repr(on)}"
        )
    lefts, rights, odds = [], [], []
    for key, partners in given:
        is_one = type(partners) in (str, int)
        for partner, weight in ((partners, 1.0),) if is_one else _odds(key, partners):
            lefts.append(key)
            rights.append(partner)
            odds.append(weight)
    return lefts, rights, odds


def _renames(fields: Any) -> list[tuple[str, str]]:
    old = names("fields", list(fields) if isinstance(fields, Mapping) else fields)
    if fields is not None and not old:
        raise InvalidError("`fields` is empty; name at least one, or pass None for all")
    new = names("fields", list(fields.values())) if isinstance(fields, Mapping) else old
    return list(zip(old, new, strict=True))


def join(
    left: Dataset,
    right: Any,
    fields: Iterable[str] | Mapping[str, str] | None,
    on: Mapping[Any, Any] | Callable[[Any, Any], Any] | None,
    missing: str,
) -> Dataset:
    if not isinstance(right, Dataset):
        raise InvalidError(
            f"a dataset joins another dataset, not {reprlib.repr(right)}; open that with "
            "cache.dataset(), and mix or repeat after joining"
        )
    for side in (left, right):
        if side.size_limit:
            raise InvalidError(
                f"{side.name!r} has a size limit, so its samples may be dropped under a join; "
                "`copy` it first"
            )
    renames = _renames(fields)
    options = _structs.JoinOptions(
        c.sizeof(_structs.JoinOptions),
        _MISSING.index(choice("missing", missing, _MISSING)),
        name_array([old for old, _ in renames]),
        name_array([new for _, new in renames]),
        len(renames),
    )
    has_variants = False
    if on is not None:
        lefts, rights, odds = _pairs(left, on)
        options.left, options.right = (c.pointer(_arguments.keys(k)) for k in (lefts, rights))
        options.odds = _arguments.array(c.c_double, odds)
        has_variants = len(set(lefts)) < len(lefts)
    with right._handle.shared() as address:
        made = left._handle.call_for_address(lib.latentd_dataset_join, address, c.byref(options))
    drawn = {
        new
        for old, new in renames or zip(right.fields, right.fields, strict=True)
        if has_variants or old in right._drawn
    }
    sides = (*left._sides(), *right._sides())
    return _with_sides(left._cache._dataset_at(made), sides, left._drawn | drawn)
