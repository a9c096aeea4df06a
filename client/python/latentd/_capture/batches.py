"""The inputs of each forward pass, and how its outputs are cut into samples.

Which samples share a pass depends only on the data, so their bits are the same on any ranks.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from latentd._capture.documents import Document
from latentd._capture.model import Model
from latentd._capture.tokens import Tokens
from latentd._errors import InvalidError
from latentd._ffi._arguments import Key
from latentd._fill._fill import stamp_files
from latentd._transfer.listing import Listing
from latentd._transfer.reporting import need

_SORTED_TOGETHER = 512
_LEAST_FILL = 0.8
"""A sample that is shorter than this share of its batch's longest starts another batch."""

Samples = dict[Key, dict[str, Any] | Exception]


@dataclass
class Batch:
    stamps: dict[Key, str]
    tokens: int
    share: float | None
    """Of the data, up to here: 0 if that is unknown, and None if later batches go back in it."""

    def inputs(self) -> Any:
        """It runs on a thread of its own, during the pass before."""
        raise NotImplementedError

    def cut(self, outputs: dict[str, Any]) -> Samples:
        raise NotImplementedError


def _stamp(*arrays: Any) -> str:
    digest = hashlib.blake2b(digest_size=12)
    for array in arrays:
        if isinstance(array, torch.Tensor):
            array = array.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        digest.update(b"" if array is None else array.tobytes())
    return digest.hexdigest()


def _check_axes(outputs: dict[str, Any], *sizes: int) -> None:
    for field, tensor in outputs.items():
        if len(sizes) == 2 and tensor.ndim == 2 and len(tensor) == sizes[0] * sizes[1]:
            outputs[field] = tensor.unflatten(0, sizes)
        elif tuple(tensor.shape[: len(sizes)]) != sizes:
            raise InvalidError(
                f"hook {field!r} gives {list(tensor.shape)} for inputs of {list(sizes)}, so it "
                "cannot be cut into samples; hook a module whose tensor starts with those axes"
            )


@dataclass
class TokenBatch(Batch):
    samples: list[Tokens]
    """The longest comes first."""

    def inputs(self) -> Any:
        """Padding goes on the right, where it moves no token."""
        lengths = np.array([len(sample.ids) for sample in self.samples])
        real = np.arange(lengths[0]) < lengths[:, None]
        ids = np.zeros(real.shape, np.int64)
        ids[real] = np.concatenate([sample.ids for sample in self.samples])
        return ids if real.all() else {"input_ids": ids, "attention_mask": real.astype(np.int64)}

    def cut(self, outputs: dict[str, Any]) -> Samples:
        _check_axes(outputs, len(self.samples), len(self.samples[0].ids))
        samples: Samples = {}
        for index, (key, (ids, mask, _)) in enumerate(zip(self.stamps, self.samples, strict=True)):
            fields = {field: tensor[index, : len(ids)] for field, tensor in outputs.items()}
            fields["tokens"] = ids.astype(np.int64)
            samples[key] = fields if mask is None else fields | {"loss_mask": mask}
        return samples


def of_tokens(
    samples: Iterator[Tokens], model: Model, batch_tokens: int, most: int
) -> Iterator[Batch]:
    """Keys count the samples, which end with the one that reaches `most` tokens."""
    may_pad, served = model.accepts("attention_mask") and model.accepts("input_ids"), 0

    def limited() -> Iterator[tuple[int, Tokens]]:
        nonlocal served
        for key, sample in enumerate(samples):
            yield key, sample
            if (served := served + len(sample.ids)) >= most:
                return

    numbered = limited()
    while window := list(itertools.islice(numbered, _SORTED_TOGETHER)):
        share, end = window[-1][1].share or 0, 0
        window.sort(key=lambda pair: -len(pair[1].ids))
        while end < len(window):
            longest = len(window[end][1].ids)
            shortest = longest * _LEAST_FILL if may_pad else longest
            some = window[end : end + max(1, batch_tokens // longest)]
            some = [(key, sample) for key, sample in some if len(sample.ids) >= shortest]
            end += len(some)
            yield TokenBatch(
                {key: _stamp(sample.ids, sample.loss_mask) for key, sample in some},
                sum(len(sample.ids) for _, sample in some),
                share if end == len(window) else None,
                [sample for _, sample in some],
            )


@dataclass
class GivenBatch(Batch):
    given: Any
    ids: Any
    real: Any

    def inputs(self) -> Any:
        return self.given

    def cut(self, outputs: dict[str, Any]) -> Samples:
        _check_axes(outputs, *((len(self.stamps),) if self.real is None else self.real.shape))
        fields = outputs if self.ids is None else outputs | {"tokens": self.ids}
        return {
            key: {
                field: tensor[index] if self.real is None else tensor[index][self.real[index]]
                for field, tensor in fields.items()
            }
            for index, key in enumerate(self.stamps)
        }


def of_given(documents: Iterator[Document], most: int) -> Iterator[Batch]:
    first = served = 0
    for given, _, place, share in documents:
        named = dict(given) if isinstance(given, Mapping) else {}
        values = named.values() or (given if isinstance(given, list | tuple) else [given])
        tensors = [torch.as_tensor(value) for value in values if getattr(value, "ndim", 0)]
        if not tensors:
            raise InvalidError(f"{place} has no tensor, but the first item was a batch")
        count, ids, real = len(tensors[0]), named.get("input_ids"), named.get("attention_mask")
        if ids is None and tensors[0].ndim == 2 and not tensors[0].is_floating_point():
            ids = tensors[0]
        real = torch.as_tensor(real).bool().cpu() if getattr(real, "ndim", 0) == 2 else None
        stamps: dict[Key, str] = {
            first + index: _stamp(*(each[index] for each in tensors if len(each) == count))
            for index in range(count)
        }
        ids = None if ids is None else torch.as_tensor(ids)
        tokens = int(real.sum()) if real is not None else count if ids is None else ids.numel()
        yield GivenBatch(stamps, tokens, share or 0, named or given, ids, real)
        first, served = first + count, served + tokens
        if served >= most:
            return


@dataclass
class ImageBatch(Batch):
    root: Path
    processor: Any
    unreadable: dict[Key, Exception]

    def _open(self, key: Key) -> Any:
        try:
            with need("PIL.Image", "capture").open(self.root / str(key)) as image:
                return need("PIL.ImageOps").exif_transpose(image).convert("RGB")
        except (OSError, ValueError, SyntaxError) as error:
            self.unreadable[key] = error
            return None

    def inputs(self) -> Any:
        with ThreadPoolExecutor(8) as pool:
            images = [image for image in pool.map(self._open, self.stamps) if image is not None]
        return dict(self.processor(images=images, return_tensors="pt")) if images else None

    def cut(self, outputs: dict[str, Any]) -> Samples:
        keys = [key for key in self.stamps if key not in self.unreadable]
        _check_axes(outputs, len(keys))
        samples: Samples = dict(self.unreadable)
        for index, key in enumerate(keys):
            samples[key] = {field: tensor[index] for field, tensor in outputs.items()}
        return samples


def of_images(
    listing: Listing, files: list[Path], model: Model, processor: Any, batch_tokens: int, most: int
) -> Iterator[Batch]:
    """Keys are paths within the folder. A blank image shows how many tokens each one makes."""
    blank = need("PIL.Image", "capture").new("RGB", (224, 224))
    outputs = model.run(dict(processor(images=[blank], return_tensors="pt")), None)
    each = max(tensor.shape[1] if tensor.ndim == 3 else 1 for tensor in outputs.values())
    files, step = files[: -(-most // each)], max(1, batch_tokens // each)

    def batches() -> Iterator[Batch]:
        for first in range(0, len(files), step):
            some = files[first : first + step]
            keys = [str(file.relative_to(listing.root)) for file in some]
            stamps: dict[Key, str] = dict(zip(keys, stamp_files(some), strict=True))
            share = (first + len(some)) / len(files)
            yield ImageBatch(stamps, each * len(some), share, listing.root, processor, {})

    return batches()
