"""Reading one version of a dataset."""

from __future__ import annotations

import ctypes as c
import json
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from latentd import _arguments, _dtypes, _library, _making, _outputs, _structs
from latentd._arguments import Key
from latentd._errors import InvalidError, NotFoundError
from latentd._handle import Handle
from latentd._library import lib
from latentd._loader import Loader
from latentd._rows import RowsRequest
from latentd._samples import PacksRequest, SamplesRequest

if TYPE_CHECKING:
    from latentd._cache import Cache

Framework = Literal["torch", "numpy"]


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


class Dataset:
    """A version of a dataset, or a view of some of its samples. Neither ever changes.

    Make one with `Cache.dataset`, `Cache.fill` or `select`.
    """

    def __init__(self, handle: Handle, cache: Cache) -> None:
        self._handle = handle
        self._cache = cache
        info = lib.latentd_dataset_describe(handle.address).contents
        self._length = int(info.samples)
        self._is_view: bool = info.is_view
        self.name: str = info.name.decode()
        self.version: int = info.version
        self.digest: str = info.digest.decode()
        """Equal for equal samples, however and wherever they were written."""
        self.fingerprint: dict[str, Any] | None = json.loads(info.fingerprint or "null")
        self.num_rows: int = info.rows
        """The rows of the widest field."""
        self.fields: dict[str, str] = {
            field.name.decode(): _dtypes.NAMES[field.dtype]
            for field in info.fields[: info.field_count]
        }
        """Each field's dtype."""

    def __len__(self) -> int:
        return self._length

    def keys(self) -> list[Key]:
        """All keys, in order."""
        with self._handle.shared() as dataset:
            address = _library.call_for_address(lib.latentd_dataset_keys, dataset)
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

    def read(self, key: Key, framework: Framework = "torch") -> dict[str, Any]:
        """A copy of a sample's fields."""
        torch = _outputs.torch_for(framework)
        sample = self._read(key, payload=True)
        parts = {name: sample.parts(index) for index, name in enumerate(self.fields)}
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
        with self._handle.shared() as dataset:
            address = _library.call_for_address(
                lib.latentd_dataset_select, dataset, c.byref(listed)
            )
        return self._cache._dataset_at(address)

    def rows(
        self,
        batch_size: int | None = None,
        *,
        global_batch_size: int | None = None,
        fields: Iterable[str] | None = None,
        keys: Iterable[Key] | None = None,
        ignore: Mapping[str, Iterable[int] | int] | None = None,
        seed: int = 0,
        shuffle: bool = True,
        window: int = 4 << 30,
        drop_last: bool = True,
        mesh: Any = None,
        mesh_axes: Mapping[str | int, str] | None = None,
        replicas: Literal["read", "broadcast"] = "read",
        partitioned: bool = False,
        timeout: float = 600.0,
        dtype: Any = None,
        device: Any = None,
        framework: Framework = "torch",
        dtensor: bool = False,
        with_info: bool = False,
        progress: bool = False,
    ) -> Loader:
        """A loader of shuffled rows. Under torch.distributed, all ranks of the mesh must call it.

        Args:
            batch_size: Rows for each data rank. Give this or `global_batch_size`.
            global_batch_size: Rows over all data ranks.
            fields: The fields to serve, by default all. Their rows must line up.
            keys: The samples to serve, by default all.
            ignore: Values, by field, whose rows are left out, such as `{"tokens": [50256]}`.
            seed: With the epoch, decides the order.
            shuffle: False is key order.
            window: Bytes of the widest field that are shuffled together, over all ranks.
            drop_last: False also serves the rows after the last full batch.
            mesh: A `DeviceMesh` or a `Mesh`. By default, data parallel over the whole world.
            mesh_axes: What a `DeviceMesh`'s unusual axes mean: "data", "replica" or "context".
            replicas: "broadcast" has one rank read for those that need the same batches.
            partitioned: Each node holds different samples.
            timeout: Seconds to wait for the other ranks to make their loaders, or to broadcast.
            dtype: What floating-point fields are cast to.
            device: Where tensors arrive. "cuda" is this rank's own GPU.
            framework: "numpy" never imports PyTorch.
            dtensor: Yield DTensors, sharded over the mesh's data axes.
            with_info: Also put the batch's attributes into the dict, as "_sample_ids" and so on.
            progress: Show a progress bar.
        """
        return _making.make(self, RowsRequest, locals())

    def samples(
        self,
        batch_size: int | None = None,
        *,
        global_batch_size: int | None = None,
        pad: Iterable[str] | None = None,
        patch: Iterable[int] | None = None,
        pad_multiple: int | None = None,
        pad_values: Mapping[str, float] | None = None,
        fields: Iterable[str] | None = None,
        keys: Iterable[Key] | None = None,
        seed: int = 0,
        shuffle: bool = True,
        window: int = 4 << 30,
        drop_last: bool = True,
        mesh: Any = None,
        mesh_axes: Mapping[str | int, str] | None = None,
        replicas: Literal["read", "broadcast"] = "read",
        partitioned: bool = False,
        timeout: float = 600.0,
        dtype: Any = None,
        device: Any = None,
        framework: Framework = "torch",
        dtensor: bool = False,
        with_info: bool = False,
        progress: bool = False,
    ) -> Loader:
        """A loader of whole samples, stacked. Each global batch comes from one bucket: the samples
        whose served fields have the same shapes. The options that `rows` has mean the same here.

        Args:
            pad: Fields whose first axis is padded to the longest of the global batch, instead of
                being bucketed on. `batch.lengths` has their lengths.
            patch: (t, h, w). Fields of [C, F, H, W] become tokens, in Wan's order.
            pad_multiple: Padded and patched fields get a length that is a multiple of this.
            pad_values: What to pad with, by field, if not with 0.
        """
        return _making.make(self, SamplesRequest, locals())

    def packs(
        self,
        max_tokens: int | None = None,
        *,
        by: str | None = None,
        packs_per_step: int | None = None,
        effective_batch_size: int | None = None,
        padded: bool = False,
        balance: Literal["tokens", "attention"] | int = "tokens",
        mask: str | None = None,
        oversize: Literal["error", "skip"] = "error",
        max_samples: int | None = None,
        stack: Iterable[str] | None = None,
        patch: Iterable[int] | None = None,
        pad_multiple: int | None = None,
        pad_values: Mapping[str, float] | None = None,
        fields: Iterable[str] | None = None,
        keys: Iterable[Key] | None = None,
        seed: int = 0,
        shuffle: bool = True,
        window: int = 4 << 30,
        drop_last: bool = True,
        mesh: Any = None,
        mesh_axes: Mapping[str | int, str] | None = None,
        replicas: Literal["read", "broadcast"] = "read",
        partitioned: bool = False,
        timeout: float = 600.0,
        dtype: Any = None,
        device: Any = None,
        framework: Framework = "torch",
        dtensor: bool = False,
        with_info: bool = False,
        progress: bool = False,
    ) -> Loader:
        """A loader of samples that are concatenated up to a budget. The options that `rows` and
        `samples` have mean the same here.

        Args:
            max_tokens: The budget of each pack. A mock of Wan has its own.
            by: The field whose rows, or patches, are the tokens. It is needed if lengths differ.
            packs_per_step: Over all data ranks. By default a loaded state's, else one for each.
            effective_batch_size: The samples that a step should have. `max_tokens` is then only a
                cap, and `loader.max_tokens` and `loader.accumulation_steps` are derived.
            padded: Stack and pad instead, so that a pack takes its longest length for each sample.
            balance: The cost that is evened out in a step: tokens; their squares; or both, given
                the length at which attention costs as much as the rest of the model.
            mask: The field that `batch.global_mask_sum` adds up.
            oversize: "skip" leaves out samples beyond the budget, and warns.
            max_samples: In each pack.
            stack: Fields of one shape that are stacked, as scalars are, and not concatenated.
        """
        return _making.make(self, PacksRequest, locals())

    def __repr__(self) -> str:
        view = "a view of " if self._is_view else ""
        return (
            f"<latentd.Dataset {self.name!r}, {view}version {self.version}: {len(self)} samples, "
            f"{self.num_rows} rows>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_view:
            return self._cache._dataset_with, (self.name, self.digest)
        return _reopen, (self._cache, self.name, self.version, self.digest)

    def _read(self, key: Any, *, payload: bool) -> _Sample:
        struct = _arguments.key(key)
        with self._handle.shared() as dataset:
            return _Sample(
                _library.call_for_address(
                    lib.latentd_dataset_read, dataset, c.byref(struct), payload
                )
            )


def _reopen(cache: Cache, name: str, version: int, digest: str) -> Dataset:
    dataset = cache.dataset(name, version)
    if dataset.digest != digest:
        raise NotFoundError(
            f"version {version} of dataset {name!r} has the digest "
            f"{dataset.digest} here, not {digest}"
        )
    return dataset
