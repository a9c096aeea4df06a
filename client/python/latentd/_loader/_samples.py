"""The options of streams of whole samples: in buckets, and in packs."""

from __future__ import annotations

import ctypes as c
import numbers
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from latentd._errors import InvalidError
from latentd._ffi import _arguments, _structs
from latentd._ffi._arguments import count
from latentd._ffi._handle import Handle
from latentd._loader._bucket_sizes import BatchSize, BucketSizer
from latentd._loader._request import (
    ByField,
    Options,
    Request,
    by_field,
    choice,
    for_all_fields,
    name_array,
    names,
)

if TYPE_CHECKING:
    from latentd._source import Source

Patch = Iterable[int] | Mapping[str, Iterable[int] | None] | None
PadMultiple = int | Mapping[str, int | None] | None


def _pad_values(values: Any) -> dict[str, float]:
    if not isinstance(values, Mapping):
        raise InvalidError(
            f'`pad_values` must be a dict such as {{"labels": -100}}, not a {type(values).__name__}'
        )
    for field, value in values.items():
        exact = not isinstance(value, numbers.Integral) or abs(int(value)) <= 2**53
        if not isinstance(value, numbers.Real) or not exact:
            raise InvalidError(
                f"the pad value of field {field!r} must be a float, or an integer within 2**53, "
                f"not {value!r}"
            )
    return dict(zip(names("pad_values", list(values)), map(float, values.values()), strict=True))


@dataclass(frozen=True, kw_only=True)
class _Shaped(Request):
    patch: tuple[int, ...]
    pad_multiple: int
    pad_values: dict[str, float]
    patches: ByField[tuple[int, ...]] = ()
    pad_multiples: ByField[int] = ()

    def _by_field(self) -> list[_structs.FieldOptions]:
        options = _structs.FieldOptions
        return [
            *super()._by_field(),
            *(options(name.encode(), patch=patch) for name, patch in self.patches),
            *(options(name.encode(), pad_multiple=size) for name, size in self.pad_multiples),
        ]

    def _shaping(self) -> Any:
        values = [
            _structs.PadValue(name.encode(), value) for name, value in self.pad_values.items()
        ]
        return c.pointer(
            _structs.Shaping(
                c.sizeof(_structs.Shaping),
                self.patch,
                *self.context,
                self.pad_multiple,
                _arguments.array(_structs.PadValue, values),
                len(values),
            )
        )


@dataclass(frozen=True, kw_only=True)
class SamplesRequest(_Shaped):
    KIND = "samples"

    pad: list[str]
    sizer: BucketSizer | None = None
    """With one, both batch sizes are 0."""

    def step_size(self) -> int:
        if self.sizer is not None:
            raise InvalidError(
                "each partition would be at another bucket in a step, so with partitioned=True, "
                f"{self.sizer.option} must be a number"
            )
        return super().step_size()

    @contextmanager
    def opening(self) -> Iterator[None]:
        try:
            yield
        except InvalidError:
            if self.sizer is None or self.sizer.error is None:
                raise
            error, self.sizer.error = self.sizer.error, None
            raise error from error.__cause__

    def open(self, dataset: Source) -> Handle:
        handle = super().open(dataset)
        handle.dependents.append(self.sizer)
        return handle

    def _options(self, dataset: Source) -> c.Structure:
        return _structs.SamplesOptions(
            **({f"{self.sizer.option}_of": self.sizer.address} if self.sizer else {}),
            batch_size=self.batch_size,
            global_batch_size=self.global_batch_size,
            pad=name_array(self.pad),
            pad_count=len(self.pad),
            shaping=self._shaping(),
        )


def _parity(balance: Any) -> int:
    if isinstance(balance, str) and balance in ("tokens", "attention"):
        return int(balance == "attention")
    return _arguments.integer('balance, unless it is "tokens" or "attention",', balance, 1)


@dataclass(frozen=True, kw_only=True)
class PacksRequest(_Shaped):
    """Its batch sizes count packs, and both may be 0."""

    KIND = "packs"
    SIZE = "packs_per_step"
    SETTINGS = (
        *Request.SETTINGS,
        "max_tokens",
        "effective_batch_size",
        "max_samples",
        "balance",
        "padded",
    )

    max_tokens: int
    effective_batch_size: int
    max_samples: int
    balance: int
    padded: bool
    skip_oversize: bool
    by: bytes | None
    mask: bytes | None
    stack: list[str]

    def step_size(self) -> int:
        if self.effective_batch_size:
            raise InvalidError(
                "each partition would derive another budget from effective_batch_size; with "
                "partitioned=True, give max_tokens and packs_per_step instead"
            )
        return self.global_batch_size or self.data_size

    def _options(self, dataset: Source) -> c.Structure:
        return _structs.PacksOptions(
            max_tokens=self.max_tokens,
            packs_per_step=self.global_batch_size or self.batch_size * self.data_size,
            padded=self.padded,
            skip_oversize=self.skip_oversize,
            by=self.by,
            effective_batch_size=self.effective_batch_size,
            max_samples=self.max_samples,
            attention_parity=self.balance,
            mask=self.mask,
            stack=name_array(self.stack),
            stack_count=len(self.stack),
            shaping=self._shaping(),
        )


def _field_name(option: str, value: Any) -> bytes | None:
    return None if value is None else _arguments.text(f"`{option}`, a field's name,", value)


def _pad_multiple(label: str, value: Any) -> int:
    return count(label, value, 2**32 - 1)


@dataclass(frozen=True, kw_only=True)
class _ShapedOptions(Options):
    patch: Patch
    pad_multiple: PadMultiple
    pad_values: Mapping[str, float] | None

    def _common(self) -> dict[str, Any]:
        return super()._common() | {
            "patch": _arguments.triple("patch", for_all_fields(self.patch)),
            "patches": by_field("patch", self.patch, _arguments.triple),
            "pad_multiple": _pad_multiple("pad_multiple", for_all_fields(self.pad_multiple)),
            "pad_multiples": by_field("pad_multiple", self.pad_multiple, _pad_multiple),
            "pad_values": {} if self.pad_values is None else _pad_values(self.pad_values),
        }


@dataclass(frozen=True, kw_only=True)
class SamplesOptions(_ShapedOptions):
    batch_size: BatchSize
    global_batch_size: BatchSize
    pad: Iterable[str] | None

    def request(self) -> SamplesRequest:
        given = {"batch_size": self.batch_size, "global_batch_size": self.global_batch_size}
        sizers = [BucketSizer(name, size) for name, size in given.items() if callable(size)]
        if sizers and None not in given.values():
            raise InvalidError("give exactly one of batch_size and global_batch_size")
        return SamplesRequest(
            batch_size=0 if sizers else count("batch_size", self.batch_size),
            global_batch_size=0 if sizers else count("global_batch_size", self.global_batch_size),
            sizer=next(iter(sizers), None),
            pad=names("pad", self.pad),
            **self._common(),
        )


@dataclass(frozen=True, kw_only=True)
class PacksOptions(_ShapedOptions):
    max_tokens: int | None
    by: str | None
    packs_per_step: int | None
    effective_batch_size: int | None
    padded: bool
    balance: str | int
    mask: str | None
    oversize: str
    max_samples: int | None
    stack: Iterable[str] | None

    def request(self) -> PacksRequest:
        return PacksRequest(
            batch_size=0,
            global_batch_size=count("packs_per_step", self.packs_per_step),
            max_tokens=count("max_tokens", self.max_tokens),
            effective_batch_size=count("effective_batch_size", self.effective_batch_size),
            max_samples=count("max_samples", self.max_samples),
            balance=_parity(self.balance),
            padded=bool(self.padded),
            skip_oversize=choice("oversize", self.oversize, ("error", "skip")) == "skip",
            by=_field_name("by", self.by),
            mask=_field_name("mask", self.mask),
            stack=names("stack", self.stack),
            **self._common(),
        )
