"""Makes JAX arrays of NumPy's. Only those who ask for JAX import this."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from latentd._batch import BY_KIND, Batch
from latentd._errors import InvalidError


def narrowed(array: Any, label: str) -> Any:
    """Without jax_enable_x64, JAX keeps only the low 32 bits of an integer, and says nothing."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))
    if dtype == array.dtype:
        return array
    narrow = array.astype(dtype)
    if dtype.kind in "iu" and (lost := array[narrow != array]).size:
        raise InvalidError(
            f"{label} has the value {lost[0]}, which does not fit JAX's {dtype}; call "
            'jax.config.update("jax_enable_x64", True), or leave the field out with `fields`'
        )
    return narrow


def array_on(device: Any, label: str, array: Any) -> Any:
    """JAX keeps `array`, and so its batch, for as long as it reads or shares that memory."""
    return jax.device_put(narrowed(array, label), device)


def device_of(device: Any) -> Any:
    if device is None or isinstance(device, jax.Device):
        return device
    if not isinstance(device, str):
        raise InvalidError(
            'with framework="jax", `device` is a jax.Device or a platform such as "gpu", not a '
            f"{type(device).__name__}; for several devices, pass `sharding`"
        )
    try:
        return jax.local_devices(backend=device)[0]
    except RuntimeError as error:
        raise InvalidError(f"device {device!r} cannot be used: {error}") from None


def _register(kind: type[Batch]) -> None:
    """The tree's structure has only the names. JAX keeps it with each compiled function, so it
    must not keep a batch's memory, or lend one batch's attributes to another."""

    def flatten(batch: Batch) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        names = tuple(sorted(batch))
        return [(jax.tree_util.DictKey(name), batch[name]) for name in names], names

    def unflatten(names: tuple[str, ...], values: Iterable[Any]) -> Batch:
        batch = kind()
        batch.update(zip(names, values, strict=True))
        return batch

    jax.tree_util.register_pytree_with_keys(kind, flatten, unflatten)


for _kind in BY_KIND.values():
    _register(_kind)
