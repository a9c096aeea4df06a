"""saev's shards: float32 of [examples, layers, tokens, width], without a header."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from latentd._transfer.formats.tensors import Mapped, read_json
from latentd._transfer.listing import Listing
from latentd._transfer.reporting import SourceError, blame
from latentd._transfer.source import FileSet, Piece, Samples, Source, spans

# Each release has renamed these. The newest is first.
_TOKENS = ("content_tokens_per_example", "patches_per_ex", "n_patches_per_img")
_PER_SHARD = (
    "max_tokens_per_shard",
    "patches_per_shard",
    "max_patches_per_shard",
    "n_patches_per_shard",
)
_EXAMPLES = ("n_examples", "n_ex", "n_imgs")
_WIDTH = ("d_model", "d_vit")


def _count(entries: dict[str, Any], names: tuple[str, ...], least: int = 1) -> int:
    name = next((name for name in names if name in entries), names[0])
    if type(value := entries.get(name)) is not int or value < least:
        raise ValueError(f"{name!r} must be an integer of at least {least}, not {value!r}")
    return value


@dataclass(frozen=True)
class _Layout:
    path: Path
    layers: list[int]
    content: int
    cls: int
    width: int
    examples: int
    per_shard: int

    @classmethod
    def of(cls, path: Path, metadata: dict[str, Any]) -> "_Layout":
        layers, has_cls = metadata.get("layers"), metadata.get("cls_token")
        numbers = {n for n in layers if type(n) is int} if isinstance(layers, list) else set()
        if not layers or not numbers or len(numbers) < len(layers):
            raise ValueError(f"'layers' must list different integers, not {layers!r}")
        if not isinstance(has_cls, bool):
            raise ValueError(f"'cls_token' must be true or false, not {has_cls!r}")
        if metadata.get("dtype", "float32") != "float32":
            raise ValueError(f"'dtype' must be 'float32', not {metadata['dtype']!r}")
        content = _count(metadata, _TOKENS)
        tokens = (content + has_cls) * len(layers)
        per_shard = _count(metadata, _PER_SHARD, tokens) // tokens
        examples = _count(metadata, _EXAMPLES, 0)
        return cls(path, layers, content, has_cls, _count(metadata, _WIDTH), examples, per_shard)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.layers), self.content + self.cls, self.width


def _load(layout: _Layout, acts: Any, labels: Any) -> Samples:
    fields = {f"layer_{layer}": list(acts[:, at]) for at, layer in enumerate(layout.layers)}
    fields["patch"] = [np.arange(-layout.cls, layout.content, dtype=np.int32)] * len(acts)
    if labels is not None:
        # With a label for the class token, their rows line up with the layers'.
        padding = [(0, 0), (layout.cls, 0)]
        fields["labels"] = list(np.pad(labels.astype(np.int16), padding, constant_values=-1))
    return Samples(fields)


def _shards(listing: Listing, layout: _Layout) -> Iterator[tuple[Path, int]]:
    """Each file with the examples that it holds, which its size does not tell."""
    if (index := listing.find("shards.json")) is None:
        bins = {
            int(path.stem[4:]): path.name for path in _bins(listing) if path.stem[4:].isdecimal()
        }
        for number, first in enumerate(range(0, layout.examples, layout.per_shard)):
            path = listing.require(bins.get(number, f"acts{number:06}.bin"), layout.path)
            yield path, min(layout.per_shard, layout.examples - first)
        return
    with blame(index):
        entries = read_json(index)
        if not isinstance(entries, list) or not all(
            isinstance(entry, dict) and isinstance(entry.get("name"), str) for entry in entries
        ):
            raise ValueError("it must be a list of shards, each with its 'name'")
        shards = [(entry["name"], _count(entry, _EXAMPLES, 0)) for entry in entries]
    yield from ((listing.require(name, index), count) for name, count in shards if count)
    if (total := sum(count for _, count in shards)) != layout.examples:
        raise SourceError(
            index, f"it lists {total} examples, and {layout.path.name} {layout.examples}"
        )


def _pieces(listing: Listing, layout: _Layout) -> Iterator[Piece]:
    key, each = 0, 4 * math.prod(layout.shape)
    labels_file = listing.find("labels.bin")
    for path, count in _shards(listing, layout):
        fileset = FileSet(path, layout.path, *filter(None, [labels_file]), first_key=key)
        with blame(path):
            mapped = Mapped(path)
            size, full = len(mapped.bytes), layout.per_shard * each
            if count > layout.per_shard or size not in (count * each, full):
                raise ValueError(
                    f"it is truncated, or does not fit {layout.path.name}: it has {size} bytes, "
                    f"for {count} examples of {each} bytes in a shard of {full}"
                )
            acts = np.ndarray((count, *layout.shape), "<f4", mapped.bytes)
        labels = _labels(labels_file, layout, key + count) if labels_file else None
        for span in spans(count, count * each):
            keys = range(key + span.start, key + span.stop)
            some = None if labels is None else labels[keys.start : keys.stop]
            yield Piece(fileset, keys, partial(_load, layout, acts[span], some), span.stop / count)
            mapped.release()
        key += count


def _labels(path: Path, layout: _Layout, examples: int) -> Any:
    with blame(path):
        data, needed = Mapped(path).bytes, max(examples, layout.examples) * layout.content
        if len(data) != needed:
            raise ValueError(
                f"it is truncated, or does not fit the shards: it has {len(data)} bytes, for "
                f"{needed} tokens"
            )
    return np.frombuffer(data, np.uint8).reshape(-1, layout.content)


def _bins(listing: Listing) -> list[Path]:
    top = [path for path in listing.ending(".bin") if path.parent == listing.root]
    return [path for path in top if path.name.lower().startswith("acts")]


def recognise(listing: Listing) -> Source | None:
    path, files = listing.find("metadata.json"), _bins(listing)
    if path is None or not files:
        return None
    with blame(path):
        if not isinstance(metadata := read_json(path), dict):
            raise ValueError("it must be a JSON object")
        layout = _Layout.of(path, metadata)
    model = {name: metadata.get(name, metadata.get(f"vit_{name}")) for name in ("family", "ckpt")}
    others = [path, listing.find("shards.json"), listing.find("labels.bin")]
    return Source("saev", files, _pieces(listing, layout), model, others)
