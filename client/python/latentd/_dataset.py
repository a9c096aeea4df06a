"""Reading one version of a dataset."""

from __future__ import annotations

import ctypes as c
import hashlib
import json
import math
import numbers
import reprlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from latentd import _encoding
from latentd._errors import InvalidError, NotFoundError
from latentd._ffi import _arguments, _structs
from latentd._ffi._arguments import Key
from latentd._ffi._handle import Handle
from latentd._ffi._library import lib
from latentd._fill import _failures
from latentd._loader._request import name_array, names
from latentd._source import Framework, Source
from latentd._tensors import _dtypes, _outputs

if TYPE_CHECKING:
    from latentd._cache import Cache
    from latentd._mixture import Mixture

On = Mapping[Any, Any] | Callable[[Any, Any], Any] | None
Missing = Literal["error", "drop", "empty"]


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

    def by_name(self) -> dict[str, _outputs.Parts]:
        fields = self.struct.fields[: self.struct.field_count]
        return {field.name.decode(): self.parts(index) for index, field in enumerate(fields)}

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
    """A version of a dataset, a view of some of its samples, or a join. None ever changes.

    Make one with `Cache.dataset`, `Cache.fill`, `select` or `join`.
    """

    _drawn: frozenset[str] = frozenset()
    """The fields of which a sample has several variants."""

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
        return _encoding.of_dataset(self._handle) if self._is_encoded else {}

    @property
    def failed(self) -> dict[Key, str]:
        """The keys that `fill(on_error="skip")` has left out by now, each with its error."""
        omissions = _failures.stored_in(self._cache, self._local_name)
        return {key: message for key, message in sorted(omissions.items(), key=str) if message}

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
        self,
        key: Key,
        framework: Framework = "torch",
        *,
        fields: Iterable[str] | None = None,
        with_info: bool = False,
    ) -> dict[str, Any]:
        """A copy of a sample's fields. Rows that a mask left out are not there.

        With `fields`, no other is read. `with_info` adds "_positions": what `batch.positions` calls
        each row that is there. A sample with several partners in a join has its likeliest.
        """
        torch = _outputs.torch_for(framework)
        wanted = names("fields", fields)
        if fields is not None and not wanted:
            raise InvalidError("`fields` is empty; name at least one, or pass None for all")
        sample = self._read(key, payload=True, fields=wanted)
        found = sample.by_name()
        parts = {name: found[name] for name in wanted or found}
        if with_info and "_positions" in parts:
            raise InvalidError("with_info would overwrite the field '_positions'")
        if with_info:
            positions = sample.positions()
            parts["_positions"] = positions, positions.shape, _dtypes.code_of("int64", "dtype")
        if torch is None:
            return {
                name: _outputs.from_numpy(framework, f"field {name!r}", _outputs.numpy_array(part))
                for name, part in parts.items()
            }
        return {name: _outputs.torch_tensor(torch, part) for name, part in parts.items()}

    def meta(self, key: Key) -> Any:
        """A sample's meta, or None."""
        sample = self._read(key, payload=False)
        return json.loads(sample.struct.meta or "null")

    def select(
        self, keys: Iterable[Key] | None = None, *, where: Callable[[Any, Any], Any] | None = None
    ) -> Dataset:
        """A view with the keys, digest and batches of a dataset that has only these samples.

        `where` is called with each key and its meta, and keeps those for which it is true.
        """
        if (keys is None) == (where is None) or not callable(where or bool):
            raise InvalidError("select takes a list of keys, or where=lambda key, meta: ...")
        if where is not None:
            keys = [key for key, meta in zip(self, self._metas(), strict=True) if where(key, meta)]
        listed = _arguments.keys(_arguments.listed("keys", keys))
        address = self._handle.call_for_address(lib.latentd_dataset_select, c.byref(listed))
        return self._derived(self._cache._dataset_at(address))

    def split(self, fraction: float, seed: int = 0) -> tuple[Dataset, Dataset]:
        """Two views: about `fraction` of the samples, and the rest.

        A key's part depends only on that key and these arguments, so none moves as the data grows.
        """
        if not isinstance(fraction, numbers.Real) or not 0 < fraction < 1:
            raise InvalidError(f"fraction must be between 0 and 1, not {reprlib.repr(fraction)}")
        salt, bound = _arguments.seed(seed).to_bytes(8, "little"), float(fraction) * 2**64
        parts: tuple[list[Key], list[Key]] = [], []
        for key in self:
            digest = hashlib.blake2b(str(key).encode(), digest_size=8, salt=salt).digest()
            parts[int.from_bytes(digest, "little") >= bound].append(key)
        if not all(parts):
            raise InvalidError(
                f"a split of {len(self)} samples at {fraction} with seed {seed} leaves a part "
                "empty; try another fraction or seed, or `select` the keys"
            )
        return self.select(parts[0]), self.select(parts[1])

    def join(
        self,
        other: Dataset,
        *,
        fields: Iterable[str] | Mapping[str, str] | None = None,
        on: On = None,
        missing: Missing = "error",
    ) -> Dataset:
        """These samples, with the fields of their partners in `other`. Nothing is copied.

        Args:
            fields: Those of `other` to take: a list, or a dict from their names to new ones.
            on: By default equal keys meet. Otherwise a dict by key, or a function of a key and its
                meta, gives the other's key, a list of them, or a dict of them with their odds. One
                of several is drawn each time that the sample is served. None is no partner.
            missing: For samples without a partner: "error", "drop" them, or serve the other's
                fields "empty", with no rows.
        """
        from latentd._join import join

        return join(self, other, fields, on, missing)

    def repeat(self, times: int) -> Mixture:
        """A mixture of this dataset alone, whose epoch serves everything so many times."""
        from latentd._mixture import Mixture

        return Mixture([(self, 1)], times)

    def __repr__(self) -> str:
        view = "a view of " if self._is_view else ""
        return f"<latentd.Dataset {self.name!r}, {view}version {self.version}: {self._contents()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_view:
            return self._cache._dataset_with, (self._local_name, self.digest)
        return _reopen, (self._cache, self._local_name, self.version, self.digest)

    def _as_of(self, state: Mapping[str, Any]) -> Dataset:
        return self._derived(self._cache._dataset_with(self._local_name, state["digest"]))

    def _sides(self) -> tuple[Dataset, ...]:
        """The datasets that hold its bytes, from left to right."""
        return (self,)

    def _derived(self, other: Dataset) -> Dataset:
        """`other` is a view or another version of this, and gets what only Python knows of it."""
        return other

    def _metas(self) -> Iterator[Any]:
        address = self._handle.call_for_address(lib.latentd_dataset_metas)
        try:
            texts = (c.c_char_p * len(self)).from_address(address)[:]
        finally:
            lib.latentd_free(address)
        return (text and json.loads(text) for text in texts)

    def _read(
        self, key: Any, *, payload: bool, encoded: bool = False, fields: Iterable[str] = ()
    ) -> _Sample:
        wanted = name_array(list(fields))
        options = _structs.ReadOptions(
            c.sizeof(_structs.ReadOptions), not payload, encoded, wanted, len(wanted)
        )
        return _Sample(
            self._handle.call_for_address(
                lib.latentd_dataset_read_with, c.byref(_arguments.key(key)), c.byref(options)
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
