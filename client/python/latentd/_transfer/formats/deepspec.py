"""DeepSpec's target caches: shards of raw tensors, and an index with a record for each sample."""

import math
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from latentd._transfer.formats import tensors
from latentd._transfer.listing import Listing
from latentd._transfer.reporting import SourceError, blame
from latentd._transfer.source import FileSet, Piece, Samples, Source, one_sample

_VERSION = 2
_RECORD = struct.Struct("<QIIQQQQQ")
"""The sample, its shard and its length; then where its tokens, attention mask, loss mask, hidden
states and last hidden states start. DeepSpec's reader passes over the attention mask."""


def _load(shard: tensors.Mapped, record: tuple[int, ...], width: int, layers: int) -> Samples:
    key, _, length, ids, _, mask, states, last = record
    fields = {}
    for name, start, dtype, shape in (
        ("input_ids", ids, "int32", [length]),
        ("loss_mask", mask, "uint8", [length]),
        ("target_hidden_states", states, "bfloat16", [length, layers * width]),
        ("target_last_hidden_states", last, "bfloat16", [length, width]),
    ):
        kind = tensors.dtype_named(dtype, name)
        if (end := start + math.prod(shape) * kind.itemsize) > len(shard.bytes):
            raise ValueError(
                f"it is truncated: it has {len(shard.bytes)} bytes, and sample {key} ends at {end}"
            )
        fields[name] = np.ndarray(shape, kind, shard.bytes, start)
    return one_sample(fields, None)


def _pieces(
    index: Path, shards: list[Path], count: int, width: int, layers: int
) -> Iterator[Piece]:
    with blame(index):
        records = tensors.Mapped(index).bytes
    if len(records) != count * _RECORD.size:
        raise SourceError(index, f"it has {len(records)} bytes, and not {count} samples' records")
    number = None
    for key, record in enumerate(_RECORD.iter_unpack(records)):
        if record[0] != key or record[1] >= len(shards):
            raise SourceError(index, f"record {key} is of sample {record[0]} in shard {record[1]}")
        if record[1] != number:
            number, fileset = record[1], FileSet(shards[record[1]], index)
            with blame(shards[number]):
                shard = tensors.Mapped(shards[number])
        share = min(record[-1] / fileset.size, 1)
        yield Piece(fileset, [key], partial(_load, shard, record, width, layers), share)
        shard.release()


def recognise(listing: Listing) -> Source | None:
    path, index = listing.find("manifest.json"), listing.find("samples.idx")
    if path is None or index is None:
        return None
    manifest: Any = tensors.read_json(path)
    try:
        version, layers = manifest["version"], [int(n) for n in manifest["target_layer_ids"]]
        count, width = int(manifest["num_samples"]), int(manifest["hidden_size"])
        names = [str(shard["file_name"]) for shard in manifest["shards"]]
    except (KeyError, TypeError, ValueError) as error:
        raise SourceError(path, f"it is not DeepSpec's manifest: {error!r}") from None
    if version != _VERSION:
        raise SourceError(path, f"it has version {version}, and latentd reads version {_VERSION}")
    shards = [listing.require(name, path) for name in names]
    fingerprint = {"model": manifest.get("target_model_name_or_path"), "layers": layers}
    pieces = _pieces(index, shards, count, width, len(layers))
    return Source("deepspec", shards, pieces, fingerprint, [path, index])
