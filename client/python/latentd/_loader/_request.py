"""The options that every kind of loader has.

`Options` holds them as the user gave them. It is checked only while the ranks meet, so that one
rank's mistake is raised on all, and that gives a `Request`, which is ready for the library. A new
option goes into the method of `Source`, into its kind's options, and from there into the request.
"""

from __future__ import annotations

import ctypes as c
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, get_args

from latentd._errors import InvalidError
from latentd._ffi import _arguments, _structs
from latentd._ffi._handle import Handle
from latentd._ffi._library import lib
from latentd._tensors import _dtypes

if TYPE_CHECKING:
    from typing_extensions import Self

    from latentd._mesh import Mesh
    from latentd._source import Source

OnNewData = Literal["warn", "keep", "next_epoch"]
Replicas = Literal["read", "broadcast"]
Combine = Mapping[str, Iterable[str]] | None
_T = TypeVar("_T")
ByField = tuple[tuple[str, _T], ...]


_AS_THEY_ARE = (
    "dtype",
    "data_rank",
    "data_size",
    "seed",
    "window",
    "block",
    "max_steps",
    "keep_narrow",
    "replica_role",
)


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        listed = " or ".join(f'"{each}"' for each in choices)
        raise InvalidError(f"{name} must be {listed}, not {value!r}")
    return str(value)


def names(label: str, value: Any) -> list[str]:
    listed = [] if value is None else _arguments.one_or_several(label, value)
    return [_arguments.text("a field's name", name).decode() for name in listed]


def name_array(fields: list[str]) -> Any:
    return _arguments.array(c.c_char_p, [name.encode() for name in fields])


def by_field(label: str, value: Any, check: Callable[[str, Any], _T]) -> ByField[_T]:
    """Nothing unless the option is a dict. A value of None is as good as none."""
    given = value if isinstance(value, Mapping) else {}
    return tuple(
        (name, check(f"{label} of field {name!r}", given[name]))
        for name in names(label, list(given))
        if given[name] is not None
    )


def for_all_fields(value: Any) -> Any:
    return None if isinstance(value, Mapping) else value


def combinations(combine: Any) -> ByField[list[str]]:
    if combine is not None and not isinstance(combine, Mapping):
        raise InvalidError(
            '`combine` must be a dict such as {"x": ["layer6", "layer7"]}, not a '
            f"{type(combine).__name__}"
        )
    return by_field("combine", combine, names)


@dataclass(frozen=True, kw_only=True)
class Request:
    KIND: ClassVar[str]
    SIZE: ClassVar[str] = "global_batch_size"
    """What a saved state calls the size of a step."""
    SHAPES: ClassVar[str] = "shapes"
    """What it calls the hash of its filter or shapes."""
    SETTINGS: ClassVar[tuple[str, ...]] = ("seed", "shuffle", "drop_last", "window", "block")

    batch_size: int
    """This or the next is 0."""
    global_batch_size: int
    fields: list[str]
    """Empty for all."""
    keys: list[Any] | None
    seed: int
    shuffle: bool
    window: int
    block: int
    drop_last: bool
    dtype: int
    on_new_data: str = "warn"
    data_rank: int = 0
    data_size: int = 1
    context: tuple[int, int] = (0, 1)
    max_steps: int = 0
    keep_narrow: bool = False
    replica_role: int = 0
    combine: ByField[list[str]] = ()
    dtypes: ByField[int] = ()

    @property
    def follows(self) -> bool:
        return False

    def placed(self, mesh: Mesh) -> Self:
        rank, size = mesh.data
        return dataclasses.replace(self, data_rank=rank, data_size=size, context=mesh.context)

    def step_size(self) -> int:
        """Over all data ranks, without asking the daemon."""
        if bool(self.batch_size) == bool(self.global_batch_size):
            raise InvalidError("give exactly one of batch_size and global_batch_size")
        return self.global_batch_size or self.batch_size * self.data_size

    def _options(self, dataset: Source) -> c.Structure:
        """The library's struct, with the members of this kind alone."""
        raise NotImplementedError

    def _by_field(self) -> list[_structs.FieldOptions]:
        return [_structs.FieldOptions(name.encode(), dtype=code) for name, code in self.dtypes]

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Goes around the library's calls that open data."""
        yield

    def open(self, dataset: Source) -> Handle:
        options = self._options(dataset)
        options.struct_size = c.sizeof(options)
        for name in _AS_THEY_ARE:
            setattr(options, name, getattr(self, name))
        options.fields, options.field_count = name_array(self.fields), len(self.fields)
        options.keys = None if self.keys is None else c.pointer(_arguments.keys(self.keys))
        options.in_order, options.keep_last = not self.shuffle, not self.drop_last
        combine = [
            _structs.Combination(name.encode(), name_array(members), len(members))
            for name, members in self.combine
        ]
        options.combine = _arguments.array(_structs.Combination, combine)
        options.by_field = _arguments.array(_structs.FieldOptions, own := self._by_field())
        options.combine_count, options.by_field_count = len(combine), len(own)
        function = getattr(lib, f"latentd_{self.KIND}_open")
        with self.opening():
            stream = dataset._handle.call_for_address(function, c.byref(options))
        return Handle(stream, lib.latentd_stream_close, "loader")

    def _served_name(self, field: str) -> str:
        return next((name for name, members in self.combine if field in members), field)

    def stored(self, dataset: Source) -> dict[str, str]:
        """The stored dtype of each field in a batch, in the library's order."""
        combined = dict(self.combine)
        served = map(self._served_name, [*(self.fields or dataset.fields), *combined])
        return {name: dataset.fields[combined.get(name, [name])[0]] for name in served}

    def served(self, dataset: Source) -> dict[str, int]:
        """The dtype of each field in a batch."""
        own = {self._served_name(name): code for name, code in self.dtypes}
        return {
            name: ("float" in dtype and own.get(name, self.dtype)) or _dtypes.CODES[dtype]
            for name, dtype in self.stored(dataset).items()
        }

    def sent(self, dataset: Source) -> dict[str, int]:
        """The dtype in which each field leaves the daemon."""
        size, sent = lib.latentd_dtype_size, self.served(dataset)
        for name, dtype in self.stored(dataset).items():
            if self.keep_narrow and size(_dtypes.CODES[dtype]) < size(sent[name]):
                sent[name] = _dtypes.CODES[dtype]
        return sent


@dataclass(frozen=True, kw_only=True)
class Options:
    """`Source.rows` describes them. None has a default, so that none can be forgotten."""

    fields: Iterable[str] | None
    combine: Combine
    keys: Iterable[_arguments.Key] | None
    seed: int
    shuffle: bool
    window: int
    block: int
    drop_last: bool
    on_new_data: OnNewData
    mesh: Any
    mesh_axes: Mapping[str | int, str] | None
    replicas: Replicas
    partitioned: bool
    timeout: float
    dtype: Any
    device: Any
    framework: str
    dtensor: bool
    sharding: Any
    with_info: bool
    progress: bool

    def request(self) -> Request:
        raise NotImplementedError

    def _common(self) -> dict[str, Any]:
        """The arguments that every kind of request takes."""
        fields = names("fields", self.fields)
        if self.fields is not None and not fields:
            raise InvalidError("`fields` is empty; name at least one, or pass None for all")
        dtype = for_all_fields(self.dtype)
        return {
            "fields": fields,
            "combine": combinations(self.combine),
            "keys": None if self.keys is None else _arguments.listed("keys", self.keys),
            "seed": _arguments.seed(self.seed),
            "shuffle": bool(self.shuffle),
            "window": _arguments.integer("window, in bytes,", self.window, 1),
            "block": _arguments.integer("block, in bytes,", self.block, 1),
            "drop_last": bool(self.drop_last),
            "dtype": 0 if dtype is None else _dtypes.code_of(dtype, "dtype"),
            "dtypes": by_field("dtype", self.dtype, lambda label, of: _dtypes.code_of(of, label)),
            "on_new_data": choice("on_new_data", self.on_new_data, get_args(OnNewData)),
        }
