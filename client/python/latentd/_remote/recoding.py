"""What a copy does to encodings: it keeps, adds, changes or removes each field's."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from latentd import _encoding
from latentd._encoding import Calibration, Calibrations, Encoder, Request
from latentd._errors import InvalidError, NotFoundError
from latentd._remote import format, objects
from latentd._remote.format import Field
from latentd._remote.objects import Sample
from latentd._remote.readers import Reader

if TYPE_CHECKING:
    from latentd._dataset import Dataset

_ESTIMATE_KEYS, _ESTIMATE_BYTES = 256, 256 << 20


def _decoded(field: Field, calibrations: Calibrations) -> Field:
    if (calibration := calibrations.get(field.name)) is None:
        return field
    return Field(field.name, calibration.dtype.name, len(calibration.row_shape) + 1)


def _spread_samples(reader: Reader, source: Dataset) -> Iterator[tuple[Any, dict[str, Any]]]:
    for key in _encoding.spread(sorted(reader.keys)):
        yield key, source.read(key, "numpy", fields=[field.name for field in reader.fields])


def _by_field(reader: Reader, request: Request) -> dict[str, int | Calibration]:
    fields = [_decoded(field, reader.calibrations) for field in reader.fields]
    if None in request:
        floats = ("float16", "bfloat16", "float32")
        chosen = [field.name for field in fields if field.dtype in floats and field.rank > 1]
        if request[None] and not chosen:
            raise InvalidError(
                f"no field can be stored as {_encoding.name_of(request[None])}, which needs "
                "float16, bfloat16 or float32 with at least two axes; leave `encoding` out"
            )
        return dict.fromkeys(chosen, request[None])
    names = [field.name for field in fields]
    if lacking := [name for name in request if name not in names]:
        raise NotFoundError(f"`encoding` names {lacking[0]!r}, but the copy has the fields {names}")
    return {name: request[name] for name in names if name in request}


def choose(reader: Reader, source: Dataset, request: Request) -> Calibrations:
    """The calibrations of a new dataset. A field that has the wanted bits stays as it is."""
    kept, needed = dict(reader.calibrations), dict[str | None, int | Calibration]()
    for name, choice in _by_field(reader, request).items():
        if isinstance(choice, Calibration):
            kept[name] = choice
        elif name not in kept or kept[name].bits != choice:
            kept.pop(name, None)
            needed |= {name: choice} if choice else {}
    keys, samples, enough = [], [], _encoding.Enough()
    for key, sample in _spread_samples(reader, source) if needed else ():
        keys.append(key)
        samples.append({name: tensor for name, tensor in sample.items() if name in needed})
        enough.add(samples[-1])
        if enough:
            break
    kept |= _encoding.calibrate(needed, samples, keys) if samples else {}
    return dict(sorted(kept.items()))


def _losses_by_field(calibrations: Calibrations, losses: Any) -> dict[str, list[float]]:
    pairs = np.reshape(losses or [0.0] * 2 * len(calibrations), (-1, 2)).tolist()
    return dict(zip(calibrations, pairs, strict=True))


class RecodingReader(Reader):
    """Another reader's samples, as a dataset with these calibrations stores them."""

    def __init__(self, source: Reader, calibrations: Calibrations) -> None:
        fields = [
            format.encoded_field(field.name, calibrations[field.name].content)
            if field.name in calibrations
            else _decoded(field, source.calibrations)
            for field in source.fields
        ]
        super().__init__("", fields, None, calibrations)
        self._source, self.keys = source, source.keys
        self._old, self._new = (
            {name: each for name, each in own.items() if other.get(name) != each}
            for own, other in itertools.permutations([source.calibrations, self.calibrations])
        )
        self._encoder = Encoder(self._new) if self._new else None

    def samples(self) -> Iterator[Sample]:
        for sample in self._source.samples():
            shapes = objects.shapes_of(self._source.fields, sample)
            for field, shape in zip(self.fields, shapes, strict=True):
                if field.name in self._new:
                    shape[:] = [shape[0] if shape else 0, self._new[field.name].row_bytes]
                elif field.name in self._old:
                    shape[1:] = self._old[field.name].row_shape
            yield Sample(
                sample.key,
                [length for shape in shapes for length in shape],
                sum(map(operator.mul, map(math.prod, shapes), self._itemsizes)),
                None,
                sample.stamp,
                sample.meta,
                sample.kept,
                [0.0] * 2 * len(self.calibrations),
                sample,
            )

    def payload(self, sample: Sample) -> list[memoryview]:
        """It also sets the sample's losses. Where a field is encoded again, its errors add up."""
        source, given = self._source, sample.source
        assert given is not None
        tensors = objects.tensors_of(source.fields, given, source.payload(given))
        losses = _losses_by_field(source.calibrations, given.losses)
        for name, calibration in self._old.items():
            tensors[name] = calibration.decode(tensors[name])
        if self._encoder is not None:
            tensors, added = self._encoder.encode_rows(tensors, sample.key)
            for name, (error, spread) in _losses_by_field(
                self._encoder.calibrations, added
            ).items():
                losses[name] = [error + losses.get(name, [0.0])[0], spread]
        sample.losses = [number for name in self.calibrations for number in losses[name]]
        return [tensor.reshape(-1).view(np.uint8).data for tensor in tensors.values()]


def estimate(reader: Reader, source: Dataset, calibrations: Calibrations) -> dict[str, Any]:
    """A copy's exact size, and its loss on samples other than those that it calibrates on."""
    recoded = RecodingReader(reader, calibrations)
    sizes = np.zeros(len(reader.fields), np.int64)
    for sample in recoded.samples():
        sizes += [math.prod(shape) for shape in objects.shapes_of(recoded.fields, sample)]
    sizes *= [field.itemsize for field in recoded.fields]
    losses = _measure(reader, source, calibrations) if calibrations else {}
    fields = []
    for field, size in zip(recoded.fields, sizes.tolist(), strict=True):
        fields.append({"name": field.name, "bytes": size})
        if calibration := calibrations.get(field.name):
            row = math.prod(calibration.row_shape) * calibration.dtype.itemsize
            error, spread = losses[field.name]
            fields[-1] |= {
                "encoding": _encoding.name_of(calibration),
                "decoded_bytes": size // calibration.row_bytes * row,
                "unexplained_variance": error / spread if spread else None,
            }
    return {
        "dry_run": True,
        "samples": len(reader.keys),
        "bytes": int(sizes.sum()),
        "fields": fields,
    }


def _measure(reader: Reader, source: Dataset, calibrations: Calibrations) -> Mapping[str, Any]:
    encoder, sums, size = Encoder(calibrations), np.zeros(2 * len(calibrations)), 0
    keys = sorted(reader.keys)
    count = min(len(keys), _ESTIMATE_KEYS)
    for key in _encoding.spread(
        [keys[(2 * i + 1) * len(keys) // (2 * count)] for i in range(count)]
    ):
        sample = source.read(key, "numpy")
        sums += encoder.encode_rows(sample, key)[1]
        if (size := size + sum(tensor.nbytes for tensor in sample.values())) > _ESTIMATE_BYTES:
            break
    return _losses_by_field(calibrations, sums.tolist())
