"""Reading one version of a dataset."""

from __future__ import annotations

import ctypes as c
import json
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from latentd import _encoding
from latentd._errors import InvalidError, NotFoundError
from latentd._ffi import _arguments, _structs
from latentd._ffi._arguments import Key
from latentd._ffi._handle import Handle
from latentd._ffi._library import lib
from latentd._source import Framework, Source
from latentd._tensors import _dtypes, _outputs

if TYPE_CHECKING:
    from latentd._cache import Cache


class _Sample:
    """The library's copy of a sample, freed when its last tensor is."""

    def __init__(self, address: int) -> None:
        self.struct = _structs.Sample.from_address(address)
        weakref.finalize(self, lib.latentd_free, address).atexit = False

    def parts(self, index: int) -> _outputs.Parts:
        tensor = self.struct.fields[index]
        shape = tuple(tensor.shape[: tensor.rank])
        size = math.prod(shape) * lib.latentd_dtype_size(tensor.dtype)
        buffer = (c.c_char * size).from_address(tensor.data)
        vars(buffer)["owner"] = self
        return buffer, shape, tensor.dtype

    def losses(self, encoded_fields: int) -> list[float]:
        return self.struct.losses[: 2 * encoded_fields] if self.struct.losses else []

    def positions(self) -> np.ndarray[Any, np.dtype[np.int64]]:
        struct = self.struct
        if not struct.kept_runs:
            fields = struct.fields[: struct.field_count]
            return np.arange(max((field.shape[0] for field in fields if field.rank), default=1))
        runs = np.array(struct.kept[: 2 * struct.kept_runs], np.int64).reshape(-1, 2)
        return np.concatenate([np.arange(first, first + count) for first, count in runs])


class Dataset(Source):
    """A version of a dataset, or a view of some of its samples. Neither ever changes.

    Make one with `Cache.dataset`, `Cache.fill` or `select`.
    """

    def __init__(self, handle: Handle, cache: Cache) -> None:
        super().__init__(handle, cache)
        info = lib.latentd_dataset_describe(handle.address).contents
        self._is_view: bool = info.is_view
        self.version: int = info.version
        self.fingerprint: dict[str, Any] | None = json.loads(info.fingerprint or "null")
        self.size_limit: int | None = info.size_limit or None
        """With one, only the newest version is kept, and `read` and `stats` use that."""
        self._is_encoded: bool = info.encoded_count > 0

    @property
    def encoding(self) -> dict[str, str]:
        """How each encoded field is stored, such as {"resid": "int8"}."""
        return {name: _encoding.name_of(each) for name, each in self._calibrations.items()}

    @cached_property
    def _calibrations(self) -> _encoding.Calibrations:
        return _encoding.stored_in(self._cache, self._local_name) if self._is_encoded else {}

    def keys(self) -> list[Key]:
        """All keys, in order."""
        address = self._handle.call_for_address(lib.latentd_dataset_keys)
        try:
            keys = _structs.Keys.from_address(address)
            if keys.strings:
                return [key.decode() for key in keys.strings[: keys.count]]
            return list(keys.integers[: keys.count])
        finally:
            lib.latentd_free(address)

    def __iter__(self) -> Iterator[Key]:
        return iter(self.keys())

    def __contains__(self, key: object) -> bool:
        try:
            self._read(key, payload=False)
        except (NotFoundError, InvalidError):
            return False
        return True

    def __getitem__(self, key: Key) -> dict[str, Any]:
        """A copy of a sample's fields: tensors if PyTorch is installed, else NumPy arrays."""
        return self.read(key, "torch" if _outputs.has_torch() else "numpy")

    def read(
        self, key: Key, framework: Framework = "torch", *, with_info: bool = False
    ) -> dict[str, Any]:
        """A copy of a sample's fields. Rows that a mask left out are not there.

        `with_info` adds "_positions": what `batch.positions` calls each row that is.
        """
        torch = _outputs.torch_for(framework)
        sample = self._read(key, payload=True)
        parts = {name: sample.parts(index) for index, name in enumerate(self.fields)}
        if with_info and "_positions" in parts:
            raise InvalidError("with_info would overwrite the field '_positions'")
        if with_info:
            positions = sample.positions()
            parts["_positions"] = positions, positions.shape, _dtypes.code_of("int64", "dtype")
        if torch is None:
            return {name: _outputs.numpy_array(part) for name, part in parts.items()}
        return {name: _outputs.torch_tensor(torch, part) for name, part in parts.items()}

    def meta(self, key: Key) -> Any:
        """A sample's meta, or None."""
        sample = self._read(key, payload=False)
        return json.loads(sample.struct.meta or "null")

    def select(self, keys: Iterable[Key]) -> Dataset:
        """A view with the keys, digest and batches of a dataset that has only these samples."""
        listed = _arguments.keys(_arguments.listed("keys", keys))
        address = self._handle.call_for_address(lib.latentd_dataset_select, c.byref(listed))
        return self._cache._dataset_at(address)

    def __repr__(self) -> str:
        view = "a view of " if self._is_view else ""
        return (
            f"<latentd.Dataset {self.name!r}, {view}version {self.version}: {len(self)} samples, "
            f"{self.num_rows} rows>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_view:
            return self._cache._dataset_with, (self._local_name, self.digest)
        return _reopen, (self._cache, self._local_name, self.version, self.digest)

    def _as_of(self, state: Mapping[str, Any]) -> Dataset:
        return self._cache._dataset_with(self._local_name, state["digest"])

    def _read(self, key: Any, *, payload: bool, encoded: bool = False) -> _Sample:
        read = lib.latentd_dataset_read_encoded if encoded else lib.latentd_dataset_read
        return _Sample(self._handle.call_for_address(read, c.byref(_arguments.key(key)), payload))


def _reopen(cache: Cache, name: str, version: int, digest: str) -> Dataset:
    dataset = cache.dataset(name, version)
    if dataset.digest != digest:
        raise NotFoundError(
            f"version {version} of dataset {name!r} has the digest "
            f"{dataset.digest} here, not {digest}"
        )
    return dataset
