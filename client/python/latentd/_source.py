"""What a dataset and a mixture both have: fields, loaders and statistics."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from latentd import _statistics
from latentd._ffi._arguments import Key
from latentd._ffi._handle import Handle
from latentd._ffi._library import lib
from latentd._loader import _factory
from latentd._loader._bucket_sizes import BatchSize
from latentd._loader._loader import Loader
from latentd._loader._request import Combine, OnNewData, Replicas, Request
from latentd._loader._rows import RowsOptions
from latentd._loader._samples import PacksOptions, PadMultiple, Patch, SamplesOptions
from latentd._tensors import _dtypes

if TYPE_CHECKING:
    from latentd._cache import Cache
    from latentd._remote.following import Follower

Framework = Literal["torch", "jax", "numpy"]


class Source:
    def __init__(self, handle: Handle, cache: Cache) -> None:
        self._handle = handle
        self._cache = cache
        info = lib.latentd_dataset_describe(handle.address).contents
        self._length = int(info.samples)
        self._local_name: str = info.name.decode()
        """The daemon's name for it, which for a location is not `name`."""
        self.name: str = self._local_name
        self.digest: str = info.digest.decode()
        """Equal for equal samples, however and wherever they were written."""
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
        raise NotImplementedError

    def stats(
        self,
        field: str,
        *,
        ignore: Mapping[str, Iterable[int] | int] | None = None,
        skip_first: int = 0,
        combine: Combine = None,
        framework: Framework | None = None,
    ) -> _statistics.Statistics:
        """The count, mean, variance and mean norm of the rows that `rows` would serve of a field.

        The first call reads the field once, and the store keeps the result. It has tensors if
        PyTorch is installed, and else NumPy arrays. If `field` is a name in `combine`, the results
        of its fields are stacked, so that each layer has its norm.
        """
        return _statistics.gather(self._kept(), field, ignore, skip_first, combine, framework)

    def rows(
        self,
        batch_size: int | None = None,
        *,
        global_batch_size: int | None = None,
        fields: Iterable[str] | None = None,
        combine: Combine = None,
        keys: Iterable[Key] | None = None,
        ignore: Mapping[str, Iterable[int] | int] | None = None,
        skip_first: int = 0,
        follow: bool = False,
        cursor: str | None = None,
        keep: int = 0,
        expiry: float = 600.0,
        seed: int = 0,
        shuffle: bool = True,
        window: int = 4 << 30,
        block: int = 128 << 10,
        drop_last: bool = True,
        on_new_data: OnNewData = "warn",
        mesh: Any = None,
        mesh_axes: Mapping[str | int, str] | None = None,
        replicas: Replicas = "read",
        partitioned: bool = False,
        timeout: float = 600.0,
        dtype: Any = None,
        device: Any = None,
        framework: Framework = "torch",
        dtensor: bool = False,
        sharding: Any = None,
        with_info: bool = False,
        progress: bool = False,
    ) -> Loader:
        """A loader of shuffled rows. Under torch.distributed, all ranks of the mesh must call it.

        Args:
            batch_size: Rows for each data rank. Give this or `global_batch_size`.
            global_batch_size: Rows over all data ranks.
            fields: The fields to serve, by default all. Their rows must line up.
            combine: Fields of one shape and dtype to serve as one, of [rows, fields, ...], as in
                `{"x": ["layer6", "layer7"]}`.
            keys: The samples to serve, by default all.
            ignore: Values, by field, whose rows are left out, such as `{"tokens": [50256]}`.
            skip_first: Leaves out so many of each sample's first rows.
            follow: Serve samples as they are committed, until a writer calls `finish`.
            cursor: For a follower under a size limit: the name under which this job keeps samples
                from being dropped, also while it restarts.
            keep: Steps already taken that the cursor holds too, for a saved state to go back to.
            expiry: Seconds after which a cursor that could move, and does not, holds nothing.
            seed: With the epoch, decides the order.
            shuffle: False is key order.
            window: Bytes of the widest field that are shuffled together, over all ranks.
            block: Bytes of it that are read together. Larger blocks are faster, and mix worse.
            drop_last: False also serves the rows after the last full batch.
            on_new_data: If a loaded state is of older data: "warn" and stay on it, "keep" it
                without a warning, or take up this loader's own data at the "next_epoch".
            mesh: A `DeviceMesh` or a `Mesh`. By default, data parallel over the whole world.
            mesh_axes: What a `DeviceMesh`'s unusual axes mean: "data", "replica" or "context".
            replicas: "broadcast" has one rank read for those that need the same batches.
            partitioned: Each node holds different samples.
            timeout: Seconds to wait for the other ranks to make their loaders, or to broadcast.
            dtype: What floating-point fields are cast to, or a dict of that by field.
            device: Where tensors arrive. "cuda" is this rank's own GPU.
            framework: "jax" and "numpy" give their own arrays, and never import PyTorch.
            dtensor: Yield DTensors, sharded over the mesh's data axes.
            sharding: For JAX, a `NamedSharding`. Fields are then global arrays, and each process
                reads what its devices hold.
            with_info: Also put the batch's attributes into the dict, as "_sample_ids" and so on.
            progress: Show a progress bar.
        """
        options = RowsOptions(
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            fields=fields,
            combine=combine,
            keys=keys,
            ignore=ignore,
            skip_first=skip_first,
            follow=follow,
            cursor=cursor,
            keep=keep,
            expiry=expiry,
            seed=seed,
            shuffle=shuffle,
            window=window,
            block=block,
            drop_last=drop_last,
            on_new_data=on_new_data,
            mesh=mesh,
            mesh_axes=mesh_axes,
            replicas=replicas,
            partitioned=partitioned,
            timeout=timeout,
            dtype=dtype,
            device=device,
            framework=framework,
            dtensor=dtensor,
            sharding=sharding,
            with_info=with_info,
            progress=progress,
        )
        return _factory.make(self, options)

    def samples(
        self,
        batch_size: BatchSize = None,
        *,
        global_batch_size: BatchSize = None,
        pad: Iterable[str] | None = None,
        patch: Patch = None,
        pad_multiple: PadMultiple = None,
        pad_values: Mapping[str, float] | None = None,
        fields: Iterable[str] | None = None,
        combine: Combine = None,
        keys: Iterable[Key] | None = None,
        seed: int = 0,
        shuffle: bool = True,
        window: int = 4 << 30,
        block: int = 128 << 10,
        drop_last: bool = True,
        on_new_data: OnNewData = "warn",
        mesh: Any = None,
        mesh_axes: Mapping[str | int, str] | None = None,
        replicas: Replicas = "read",
        partitioned: bool = False,
        timeout: float = 600.0,
        dtype: Any = None,
        device: Any = None,
        framework: Framework = "torch",
        dtensor: bool = False,
        sharding: Any = None,
        with_info: bool = False,
        progress: bool = False,
    ) -> Loader:
        """A loader of whole samples, stacked. Each global batch comes from one bucket: the samples
        whose served fields have the same shapes. The options that `rows` has mean the same here.

        Args:
            batch_size, global_batch_size: Either may be a function that gets a bucket's stored
                shapes by field, with None for an axis that is padded, and gives its size.
            pad: Fields whose first axis is padded to the longest of the global batch, instead of
                being bucketed on. `batch.lengths` has their lengths.
            patch: (t, h, w). Fields of [C, F, H, W] become tokens, in Wan's order.
            pad_multiple: Padded and patched fields get a length that is a multiple of this. Like
                `patch`, it may be a dict by field.
            pad_values: What to pad with, by field, if not with 0.
        """
        options = SamplesOptions(
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            pad=pad,
            patch=patch,
            pad_multiple=pad_multiple,
            pad_values=pad_values,
            fields=fields,
            combine=combine,
            keys=keys,
            seed=seed,
            shuffle=shuffle,
            window=window,
            block=block,
            drop_last=drop_last,
            on_new_data=on_new_data,
            mesh=mesh,
            mesh_axes=mesh_axes,
            replicas=replicas,
            partitioned=partitioned,
            timeout=timeout,
            dtype=dtype,
            device=device,
            framework=framework,
            dtensor=dtensor,
            sharding=sharding,
            with_info=with_info,
            progress=progress,
        )
        return _factory.make(self, options)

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
        patch: Patch = None,
        pad_multiple: PadMultiple = None,
        pad_values: Mapping[str, float] | None = None,
        fields: Iterable[str] | None = None,
        combine: Combine = None,
        keys: Iterable[Key] | None = None,
        seed: int = 0,
        shuffle: bool = True,
        window: int = 4 << 30,
        block: int = 128 << 10,
        drop_last: bool = True,
        on_new_data: OnNewData = "warn",
        mesh: Any = None,
        mesh_axes: Mapping[str | int, str] | None = None,
        replicas: Replicas = "read",
        partitioned: bool = False,
        timeout: float = 600.0,
        dtype: Any = None,
        device: Any = None,
        framework: Framework = "torch",
        dtensor: bool = False,
        sharding: Any = None,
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
        options = PacksOptions(
            max_tokens=max_tokens,
            by=by,
            packs_per_step=packs_per_step,
            effective_batch_size=effective_batch_size,
            padded=padded,
            balance=balance,
            mask=mask,
            oversize=oversize,
            max_samples=max_samples,
            stack=stack,
            patch=patch,
            pad_multiple=pad_multiple,
            pad_values=pad_values,
            fields=fields,
            combine=combine,
            keys=keys,
            seed=seed,
            shuffle=shuffle,
            window=window,
            block=block,
            drop_last=drop_last,
            on_new_data=on_new_data,
            mesh=mesh,
            mesh_axes=mesh_axes,
            replicas=replicas,
            partitioned=partitioned,
            timeout=timeout,
            dtype=dtype,
            device=device,
            framework=framework,
            dtensor=dtensor,
            sharding=sharding,
            with_info=with_info,
            progress=progress,
        )
        return _factory.make(self, options)

    def _contents(self) -> str:
        fields = ", ".join(f"{name!r} {dtype}" for name, dtype in self.fields.items())
        return f"{len(self)} samples, {self.num_rows} rows; {fields or 'no fields'}"

    def _kept(self) -> Source:
        """Under a location's size limit, the samples that have not been deleted."""
        return self

    def _as_of(self, state: Mapping[str, Any]) -> Source:
        """The same, with the versions that a loaded state names."""
        raise NotImplementedError

    def _for_loader(self, request: Request, partitioned: bool) -> Source:
        """What a loader serves. A location refuses some loaders."""
        return self

    def _cost_warning(self, request: Request) -> str | None:
        return None

    def _newest_versions(self) -> list[int | None]:
        """For each dataset, its version if that was only the newest at a location at the time."""
        return [None]

    def _at_versions(self, versions: list[int | None]) -> Source:
        """The same, with those of `_newest_versions` on which the ranks have agreed."""
        return self

    def _follower(self, request: Request) -> Follower | None:
        return None
