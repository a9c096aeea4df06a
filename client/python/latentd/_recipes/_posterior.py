"""Draws fresh latents from a VAE's cached means and log-variances."""

import hashlib
import math
import numbers
import reprlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from latentd._batch import info_of
from latentd._errors import InvalidError, NotFoundError
from latentd._ffi import _arguments
from latentd._tensors import _cuda

Array = np.ndarray[Any, np.dtype[np.float32]]


class _Noise:
    def __init__(
        self, batch: Mapping[str, Any], field: str, seed: int | None, epoch: int | None
    ) -> None:
        self.batch, self.field = batch, field
        self.keys = info_of(batch, "sample_keys")
        servings = getattr(batch, "servings", batch.get("_servings"))
        self.servings = [0] * len(self.keys) if servings is None else servings.tolist()
        self.source = [
            _arguments.seed(info_of(batch, "seed") if seed is None else seed),
            int(info_of(batch, "epoch")) if epoch is None else _arguments.integer("epoch", epoch),
            field,
        ]

    def layout(self, name: str) -> Any:
        layout = info_of(self.batch, name).get(self.field)
        return None if layout is None else _cuda.on_host(layout)

    def patch(self) -> Any:
        patch = info_of(self.batch, "patch")
        return patch[self.field] if isinstance(patch, Mapping) else patch

    def of_sample(self, index: int, shape: tuple[int, ...]) -> Array:
        repeat = [self.servings[index]] if self.servings[index] else []
        text = _arguments.json_text("a key", [*self.source, self.keys[index], *repeat])
        digest = hashlib.sha256(text)
        generator = np.random.Generator(np.random.PCG64(int(digest.hexdigest(), 16)))
        return generator.standard_normal(shape, dtype=np.float32)

    def of_tokens(self, index: int, grid: list[int], width: int) -> Array:
        """What the sample gets without patches, in the order of its tokens."""
        patch = self.patch()
        split = [size for pair in zip(grid, patch, strict=True) for size in pair]
        noise = self.of_sample(index, (width // math.prod(patch), *split))
        return np.reshape(noise.transpose(1, 3, 5, 2, 4, 6, 0), (math.prod(grid), width))

    def of_sequences(self, shape: tuple[int, ...]) -> Array:
        """Each row takes its own of its whole sequence's noise, whichever rank it is on."""
        ids, grids = self.layout("position_ids"), self.layout("grid_sizes")
        row = shape[ids.ndim :]
        ids = ids.reshape(-1)
        offsets = self.layout("cu_seqlens_padded").tolist()
        starts = [offset * len(ids) // max(offsets[-1], 1) for offset in offsets]
        noise = np.zeros((len(ids), *row), np.float32)
        for index, length in enumerate(self.layout("lengths").tolist()):
            if grids is None:
                whole = self.of_sample(index, (length, *row))
            else:
                whole = self.of_tokens(index, grids[index].tolist(), row[0])
            ours = ids[starts[index] : starts[index + 1]]
            noise[starts[index] + np.flatnonzero(ours < length)] = whole[ours[ours < length]]
        return noise.reshape(shape)

    def like(self, shape: tuple[int, ...]) -> Array:
        if self.layout("lengths") is not None:
            return self.of_sequences(shape)
        return np.stack([self.of_sample(index, shape[1:]) for index in range(len(self.keys))])


def _contrast(values: Array, axis: int) -> float:
    """How far the halves of an axis differ in mean and deviation, over what chance or a picture's
    content would explain. Means and log-variances give more than 1."""
    first, second = np.split(values, 2, axis)
    spreads = float(first.std()), float(second.std())
    distance = math.hypot(float(first.mean() - second.mean()), spreads[0] - spreads[1])
    deviation = math.hypot(*spreads) / math.sqrt(2) + 1e-3
    return distance / deviation / (1 + 4 / math.sqrt(first.size))


def _may_have_channels_second(shape: tuple[int, ...]) -> bool:
    """As [F, 2C, H, W] and [tokens, 2C] have. A VAE's 2C is nearly always a multiple of 8."""
    if len(shape) in (1, 3) or shape[1] % 2:
        return False
    return shape[1] % 8 == 0 or (shape[0] % 8 != 0 and shape[1] >= shape[0])


_checked_on_gpu: set[tuple[Any, ...]] = set()
"""Reading values waits for the GPU, so there each field and shape is checked once."""


def _check_default_axis(noise: _Noise, moments: Any) -> None:
    """The values decide where they can, and else the shape. Another axis is never taken unasked,
    because ranks see different values."""
    mask = noise.layout("loss_mask")
    is_sequence = mask is not None
    row = tuple(moments.shape[mask.ndim if is_sequence else 1 :])
    even = [axis for axis, size in enumerate(row, is_sequence) if size % 2 == 0]
    default, kind = len(row) if is_sequence else 0, (noise.field, is_sequence, row)
    on_gpu = _cuda.is_on_gpu(moments)
    if len(row) == 1 or (even == [0] and not is_sequence) or (on_gpu and kind in _checked_on_gpu):
        return
    values = moments if is_sequence else moments[0]
    if not isinstance(values, np.ndarray):
        values = values.detach().cpu().float().numpy()
    values = (values[mask] if is_sequence else values).astype(np.float32, copy=False)
    if not values.size:
        return
    contrast, best = max((_contrast(values, axis), axis) for axis in even)
    if contrast > 1:
        doubt = best != default and f"its values look like means and log-variances with dim={best}"
    else:
        is_unclear = is_sequence or _may_have_channels_second(row)
        doubt = is_unclear and "neither its shape nor its values show which axis has the channels"
    if doubt:
        shape = ", ".join(["length"] * is_sequence + [str(size) for size in row])
        raise InvalidError(
            f"a sample of field {noise.field!r} is [{shape}], and {doubt}; name a sample's "
            "channel axis with `dim`, such as dim=0 for [2C, F, H, W] or dim=1 for [F, 2C, H, W]"
        )
    if on_gpu:
        _checked_on_gpu.add(kind)


def _channel_axis(noise: _Noise, ndim: int, dim: int | None) -> int:
    """In the batch's tensor, if that is not patched. `ndim` means that there is none."""
    if (ids := noise.layout("position_ids")) is None:
        return 1 + (dim or 0)
    axis: int = ndim - 1 if dim is None else dim + ids.ndim - 1
    return axis if axis >= ids.ndim else ndim


def _by_channel(noise: _Noise, name: str, given: Any, mean: Any, dim: int | None) -> Any:
    """A number as it is, or an array that broadcasts along the channels of `mean`."""
    if isinstance(given, numbers.Real):
        return given
    try:
        values = np.array(given.tolist() if hasattr(given, "tolist") else given, np.float64)
    except (TypeError, ValueError):
        raise InvalidError(
            f"{name} must be a number, or one for each channel, not {reprlib.repr(given)}"
        ) from None
    if values.size == 1:
        return values.item()
    patched = noise.layout("grid_sizes") is not None
    cells = math.prod(noise.patch()) if patched else 1
    axis = mean.ndim - 1 if patched else _channel_axis(noise, mean.ndim, dim)
    channels = mean.shape[axis] // cells if axis < mean.ndim else 0
    if values.size != channels:
        raise InvalidError(
            f"{name} has {values.size} values, and field {noise.field!r} has {channels} channels; "
            "give one for each, and name the samples' channel axis with `dim` if it is another"
        )
    return np.tile(values.ravel(), cells).reshape(-1, *[1] * (mean.ndim - 1 - axis))


def _halves(noise: _Noise, moments: Any, dim: int | None) -> tuple[Any, Any]:
    shape, patched = list(moments.shape), noise.layout("grid_sizes") is not None
    if patched:
        cells = math.prod(noise.patch())
        moments, axis = moments.reshape(*shape[:-1], cells, shape[-1] // cells), len(shape)
    else:
        axis = _channel_axis(noise, len(shape), dim)
    if axis >= moments.ndim or moments.shape[axis] % 2:
        raise InvalidError(
            f"field {noise.field!r} is {shape} in this batch, which does not split into means and "
            "log-variances; name the samples' channel axis with `dim`, or a field with `logvar`"
        )
    if dim is None and not patched:
        _check_default_axis(noise, moments)
    half, before = moments.shape[axis] // 2, (slice(None),) * axis
    shape[min(axis, len(shape) - 1)] //= 2
    first, second = (*before, slice(half)), (*before, slice(half, None))
    mean, logvar = moments[first], moments[second]
    return mean.reshape(shape), logvar.reshape(shape)


def sample_posterior(
    batch: Mapping[str, Any],
    field: str,
    logvar: str | None = None,
    *,
    shift: Any = 0.0,
    scale: Any = 1.0,
    dim: int | None = None,
    seed: int | None = None,
    epoch: int | None = None,
) -> Any:
    """Gives `(mean + exp(clamp(logvar, -30, 20) / 2) * noise - shift) * scale`, in its own dtype.

    A sample's noise depends only on the seed, the epoch, the field's name, the sample's key and
    how often a mixture has served it before in the epoch.

    Args:
        batch: From a loader of samples or packs.
        field: Its channels are the means and then the log-variances, unless `logvar` is given.
        logvar: Another field that holds the log-variances.
        shift, scale: The VAE's: each a number, or one for each channel. For Wan they are
            `latents_mean` and 1 / `latents_std`.
        dim: A sample's channel axis: by default its first, or the last of a sequence. The
            default is refused if the field's values or shape put it in doubt.
        seed: By default the loader's.
        epoch: By default the batch's. With a fixed one, validation always gets the same noise.
    """
    if lacking := [name for name in (field, logvar) if name is not None and name not in batch]:
        raise NotFoundError(f"the batch has no field {lacking[0]!r}; it has {list(batch)}")
    if hasattr(batch[field], "placements"):
        raise InvalidError(
            "each rank draws its own samples' noise, so leave out the loader's `dtensor`"
        )
    if hasattr(batch[field], "sharding"):
        raise InvalidError(
            'the noise is drawn on the host, so use a loader with framework="numpy", and give the '
            "result to jax.device_put"
        )
    noise = _Noise(batch, field, seed, epoch)
    dim = None if dim is None else _arguments.integer("dim", dim)
    if logvar is None:
        mean, spread = _halves(noise, batch[field], dim)
    else:
        mean, spread = batch[field], batch[logvar]
    if mean.shape != spread.shape:
        raise InvalidError(
            f"field {field!r} is {list(mean.shape)}, but field {logvar!r} is {list(spread.shape)}"
        )
    drawn = noise.like(tuple(mean.shape))
    given = {"shift": shift, "scale": scale}
    factors = [_by_channel(noise, name, value, mean, dim) for name, value in given.items()]
    if isinstance(mean, np.ndarray):
        wide = np.float64 if mean.dtype == np.float64 else np.float32
        shift, scale = (np.asarray(each, wide) for each in factors)
        deviation = np.exp(np.clip(spread.astype(wide), -30, 20) / 2)
        return ((mean.astype(wide) + deviation * drawn - shift) * scale).astype(mean.dtype)
    torch = sys.modules["torch"]
    wide = torch.float64 if mean.dtype == torch.float64 else torch.float32
    shift, scale = (
        _cuda.start_upload(torch.from_numpy(each).to(wide), mean.device)
        if isinstance(each, np.ndarray)
        else each
        for each in factors
    )
    deviation = torch.exp(spread.to(wide).clamp(-30, 20) / 2)
    placed = _cuda.start_upload(torch.from_numpy(drawn), mean.device)
    return ((mean.to(wide) + deviation * placed - shift) * scale).to(mean.dtype)
