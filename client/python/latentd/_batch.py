"""The dicts that loaders yield."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from latentd import _native
from latentd._errors import InvalidError
from latentd._tensors._outputs import Converters


@dataclass(frozen=True, slots=True)
class BatchSpec:
    """What all batches of a loader share."""

    converters: Converters
    names: tuple[str, ...]
    seed: int
    patch: Any
    by: str | None
    global_valid: int | None
    """If it is not the daemon's count."""
    source_ends: tuple[int, ...]
    """For a mixture, the id after each dataset's last sample."""
    absent: Mapping[str, str]
    """Attributes that these batches lack, with the reason."""


class _Source:
    """The batch that loose tensors came from. Those with the same fields are one structure."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.names = batch, tuple(batch)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Source) and self.names == other.names

    def __hash__(self) -> int:
        return hash(self.names)


@dataclass
class _Parts:
    """A batch as the fields of a dataclass."""

    _items: dict[str, Any]
    _source: _Source


class _FieldsForFsdp:
    """FSDP's casts turn any dict into a plain one, but keep a dataclass. To all else a batch is
    none, since Lightning would copy the tensors of one."""

    def __get__(self, batch: object, kind: type) -> Any:
        frame = sys._getframe(1)
        while frame.f_globals.get("__name__") == "dataclasses" and frame.f_back is not None:
            frame = frame.f_back
        if frame.f_globals.get("__name__") != "torch.distributed.utils":
            raise AttributeError("__dataclass_fields__")
        return _Parts.__dataclass_fields__


class Batch(dict[str, Any]):
    """Tensors by field. They are yours to keep and to change.

    The attributes are made when first asked for. Frameworks move and cast a batch by rebuilding it,
    as `type(batch)(items)`, and it keeps its attributes if its tensors keep their shapes.
    """

    __slots__ = ("__dict__", "__weakref__", "_lease", "_placed", "_spec")
    _lease: _native.Lease
    _spec: BatchSpec
    _placed: dict[int, Any]
    """On a GPU, the tensors of its layouts by address."""
    _rebuilt = False
    _INFO: ClassVar[tuple[str, ...]] = (
        "sample_ids",
        "positions",
        "sources",
        "valid",
        "global_valid",
        "epoch",
        "step",
    )

    __dataclass_fields__ = _FieldsForFsdp()

    def __init__(self, items: Any = (), /, **more: Any) -> None:
        source = more.pop("_source", None)
        super().__init__(more.pop("_items", items), **more)
        if source is not None:
            self._inherit([source.batch])
        elif self:
            # Nothing in the items leads back to their batch, but the caller took its type from it.
            self._inherit(sys._getframe(1).f_locals.values())

    def _inherit(self, candidates: Iterable[Any]) -> None:
        sources = {
            id(other): other
            for other in candidates
            if type(other) is type(self) and other is not self and self._has_shapes_of(other)
        }
        if len(sources) != 1:
            return
        (source,) = sources.values()
        for slot in ("_lease", "_spec", "_placed"):
            if hasattr(source, slot):
                setattr(self, slot, getattr(source, slot))
        vars(self).update(vars(source), _rebuilt=True)
        for name in _LAYOUTS & vars(self).keys():
            vars(self)[name] = self._beside_fields(vars(self)[name])

    def _has_shapes_of(self, other: Batch) -> bool:
        shared = self.keys() & other.keys()
        return bool(shared) and all(
            getattr(self[name], "shape", None) == getattr(other[name], "shape", None)
            for name in shared
        )

    def _beside_fields(self, layout: dict[str, Any]) -> dict[str, Any]:
        """With each tensor on the device that its field has been moved to."""
        return {
            name: value.to(self[name].device)
            if hasattr(value, "to") and hasattr(self.get(name), "to")
            else value
            for name, value in layout.items()
        }

    @property
    def _items(self) -> dict[str, Any]:
        return dict(self)

    @property
    def _source(self) -> _Source:
        return _Source(self)

    def __getattr__(self, name: str) -> Any:
        hint = ""
        if name in self._INFO:
            if f"_{name}" in self:
                return self[f"_{name}"]
            absent = getattr(getattr(self, "_spec", None), "absent", {})
            reason = "its loader does not give that"
            if "_step" not in self and "step" not in vars(self):
                reason = (
                    "it was rebuilt with other shapes, or from a plain dict. A loader with "
                    "with_info=True keeps the attributes among the items"
                )
            hint = "; " + absent.get(name, reason)
        raise AttributeError(f"the batch has no attribute {name!r}{hint}")

    def _unless_absent(self, name: str, value: Any) -> Any:
        if name in self._spec.absent:
            raise AttributeError(name)
        return value

    def _info(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._INFO if hasattr(self, name)}

    @cached_property
    def sample_ids(self) -> Any:
        """For each row or sample, the sample's index in `loader.dataset.keys()`."""
        converters = self._spec.converters
        return self._lease.tensor(0, converters.form, converters.info)

    @cached_property
    def positions(self) -> Any:
        """For each row, its index in its sample as that was written, before any mask."""
        converters = self._spec.converters
        return self._unless_absent(
            "positions", self._lease.tensor(1, converters.form, converters.info)
        )

    @cached_property
    def sources(self) -> Any:
        """For each row or sample of a mixture, the index of its dataset."""
        ends, ids = self._unless_absent("sources", self._spec.source_ends), self.sample_ids
        found = np.searchsorted(ends, np.asarray(ids), side="right")
        return found if isinstance(ids, np.ndarray) else ids.new_tensor(found)

    @cached_property
    def epoch(self) -> int:
        return self._lease.counts()[0]

    @cached_property
    def step(self) -> int:
        """This batch's index among the rank's batches of its epoch."""
        return self._lease.counts()[1]

    @cached_property
    def valid(self) -> int:
        """How many of this rank's rows or samples are real. They come before any repeats."""
        return self._lease.counts()[2]

    @cached_property
    def global_valid(self) -> int:
        """The real rows or samples of all data ranks at this step."""
        count = self._spec.global_valid or self._lease.counts()[3]
        return int(self._unless_absent("global_valid", count))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), vars(self) | self._info(), None, iter(self.items())


_LAYOUTS = (
    "lengths",
    "cu_seqlens",
    "cu_seqlens_padded",
    "max_seqlen",
    "max_seqlen_padded",
    "position_ids",
    "loss_mask",
    "grid_sizes",
)
"""In the order of latentd_layout."""


class SampleBatch(Batch):
    """Whole samples. Its dicts describe *sequences*: padded, patched or concatenated fields.

    Their tensors are on the fields' device. Lengths and offsets are those of whole sequences, also
    on a context axis.
    """

    __slots__ = ()
    _INFO = (*Batch._INFO, "sample_keys", "servings", "meta", "seed", "patch", *_LAYOUTS)

    def _layout(self, name: str) -> dict[str, Any]:
        converters, layout = self._spec.converters, _LAYOUTS.index(name)
        on_gpu = converters.field_form == _native.ADDRESS
        form, converter = (
            (converters.field_form, self._placed.get)
            if on_gpu
            else (converters.form, converters.layout)
        )
        if converters.offsets is not None and name.startswith("cu_seqlens"):
            converter = converters.offsets
        found = {
            field: self._lease.layout(index, layout, form, converter)
            for index, field in enumerate(self._spec.names)
        }
        found = {field: value for field, value in found.items() if value is not None}
        return self._beside_fields(found) if self._rebuilt else found

    @cached_property
    def sample_keys(self) -> list[Any]:
        """Each sample's key."""
        return self._lease.labels(False)

    @cached_property
    def servings(self) -> Any:
        """For each sample, how often the epoch has served it before: 0 unless a mixture repeats."""
        converters = self._spec.converters
        counts = self._lease.tensor(2, converters.form, converters.info)
        return self.sample_ids * 0 if counts is None else counts

    @cached_property
    def meta(self) -> list[Any]:
        """Each sample's meta, or None."""
        return [None if text is None else json.loads(text) for text in self._lease.labels(True)]

    @cached_property
    def seed(self) -> int:
        """The loader's."""
        return self._spec.seed

    @cached_property
    def patch(self) -> Any:
        """The loader's: None, (t, h, w), or a dict of those by field."""
        return self._spec.patch

    @cached_property
    def lengths(self) -> dict[str, Any]:
        """Each sample's rows or tokens, without padding."""
        return self._layout("lengths")

    @cached_property
    def cu_seqlens(self) -> dict[str, Any]:
        """0 and then the running sum of the lengths, as int32."""
        return self._layout("cu_seqlens")

    @cached_property
    def cu_seqlens_padded(self) -> dict[str, Any]:
        """The same with padding, which is where the rows are."""
        return self._layout("cu_seqlens_padded")

    @cached_property
    def max_seqlen(self) -> dict[str, int]:
        return self._layout("max_seqlen")

    @cached_property
    def max_seqlen_padded(self) -> dict[str, int]:
        return self._layout("max_seqlen_padded")

    @cached_property
    def position_ids(self) -> dict[str, Any]:
        """For each row on this rank, its index in its sequence."""
        return self._layout("position_ids")

    @cached_property
    def loss_mask(self) -> dict[str, Any]:
        """For each row on this rank, False if it is padding or belongs to a repeated sample."""
        return self._layout("loss_mask")

    @cached_property
    def grid_sizes(self) -> dict[str, Any]:
        """For patched fields, each sample's patches along frames, height and width."""
        return self._layout("grid_sizes")


class Pack(SampleBatch):
    """The samples of one pack, with the totals of all ranks' packs of its step."""

    __slots__ = ()
    _INFO = (
        *SampleBatch._INFO,
        "by",
        "global_step",
        "ends_step",
        "global_samples",
        "global_tokens",
        "global_mask_sum",
    )

    @cached_property
    def by(self) -> str | None:
        """The field whose tokens the budget counts."""
        return self._spec.by

    @cached_property
    def global_step(self) -> int:
        """The index of this pack's step in its epoch."""
        return self._lease.counts()[4]

    @cached_property
    def ends_step(self) -> bool:
        """True for this rank's last pack of the step."""
        return self._lease.counts()[5]

    @cached_property
    def global_samples(self) -> int:
        return self.global_valid

    @cached_property
    def global_tokens(self) -> int:
        """Of the field `by`, without padding."""
        return int(self._unless_absent("global_tokens", self._lease.counts()[6]))

    @cached_property
    def global_mask_sum(self) -> float:
        """The sum of the loader's `mask` field."""
        return float(self._unless_absent("global_mask_sum", self._lease.counts()[7]))


BY_KIND: dict[str, type[Batch]] = {"rows": Batch, "samples": SampleBatch, "packs": Pack}


def flatten(batch: Batch) -> tuple[list[Any], _Source]:
    """With `unflatten`, makes a batch a node of PyTorch's pytrees, as a dict is."""
    return list(batch.values()), batch._source


def unflatten(values: Iterable[Any], source: _Source) -> Batch:
    return type(source.batch)(zip(source.names, values, strict=True), _source=source)


def info_of(batch: Mapping[str, Any], name: str) -> Any:
    """An attribute, or the item that `with_info` made of it."""
    if hasattr(batch, name):
        return getattr(batch, name)
    if not isinstance(batch, Mapping) or f"_{name}" not in batch:
        raise InvalidError(
            f"this needs a batch with `{name}`, from a loader of samples or packs; if it becomes "
            "a plain dict on the way, make the loader with with_info=True"
        )
    return batch[f"_{name}"]
