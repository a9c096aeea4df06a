"""What a format gives the importer: pieces, whose keys are known before their tensors are read."""

import importlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from latentd._errors import DataWarning, Error, InvalidError, StorageError, UsageError
from latentd._ffi import _arguments
from latentd._ffi._arguments import Key

PIECE_BYTES = 4 << 20
"""Small enough to stay in the processor's cache between hashing and copying."""
PIECE_SAMPLES = 4096


class SourceError(InvalidError):
    """A file cannot be imported as it is."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"cannot import {str(path)!r}: {cause}")


@contextmanager
def blame(path: Path) -> Iterator[None]:
    """Names the file in whatever a library raises about it."""
    try:
        yield
    except (Error, Warning):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise StorageError(f"cannot read {str(path)!r}: {error.strerror}") from error
        raise SourceError(path, str(error) or type(error).__name__) from error


def need(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"this needs {module}, which cannot be loaded ({error}); "
            "install it with: pip install 'latentd[import]'"
        ) from error


def bar(label: str, total: int, unit: str, shown: bool, initial: int = 0) -> Any:
    from tqdm.auto import tqdm

    return tqdm(
        desc=label, total=total, initial=initial, unit=unit, unit_scale=True, disable=not shown
    )


class LeftOut:
    """Counts what an import does not store."""

    def __init__(self) -> None:
        self.report: dict[str, dict[str, Any]] = {}
        """For each kind of thing, its `count` and a few `examples`."""
        self._met: set[tuple[str, str]] = set()
        self._told: set[str] = set()

    def add(self, what: str, names: Iterable[object] = (), count: int = 0) -> None:
        listed = [str(name) for name in names]
        if listed or count:
            entry = self.report.setdefault(what, {"count": 0, "examples": []})
            entry["count"] += count or len(listed)
            entry["examples"] += listed[: 5 - len(entry["examples"])]

    def add_once(self, what: str, names: Iterable[str]) -> None:
        """For names that every sample has."""
        new = [name for name in names if (what, name) not in self._met]
        self._met.update((what, name) for name in new)
        self.add(what, new)

    def warn(self) -> None:
        for what, entry in self.report.items():
            if what not in self._told:
                self._told.add(what)
                count, examples = entry["count"], entry["examples"]
                listed = f": {', '.join(map(repr, examples))}" if examples else ""
                more = " and others" if 0 < len(examples) < count else ""
                message = f"left out {what}, {count} in all{listed}{more}"
                warnings.warn(message, DataWarning, stacklevel=4)


class Unreadable:
    """Stands where a tensor or another value cannot be read. It stops an import only if `fields`
    does not leave it out."""

    def __init__(self, cause: str) -> None:
        self.cause = cause

    def __repr__(self) -> str:
        return "<unreadable>"


class FileSet:
    """The files that some samples come from, as they were before they were opened."""

    def __init__(self, *files: Path, first_key: int = 0) -> None:
        self.files = files
        self._states = [_state(file) for file in files]
        self.size = sum(state[0] for state in self._states)
        # Where keys are counted, a change to an earlier file gives this one's samples other keys.
        self._stamp = ascii((list(map(str, files)), self._states, first_key))
        self.layout = ""
        """Says how the files are divided into samples and fields, where there are several ways."""

    @property
    def stamp(self) -> bytes:
        return (self._stamp + self.layout).encode()

    def check_unchanged(self) -> None:
        for file, state in zip(self.files, self._states, strict=True):
            if _state(file) != state:
                raise SourceError(file, "it changed while it was being read")


def _state(file: Path) -> tuple[int, int, int]:
    with blame(file):
        status = os.stat(file)
    # Programs can set the time of modification back, but not the time of change.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True, slots=True)
class Samples:
    """The arguments of `Writer.add_batch`."""

    fields: dict[str, Any]
    metas: list[Any] | None = None
    mask: Any = None
    stamps: bytes | None = None
    """Only an export has its own."""


def one_sample(fields: dict[str, Any], meta: Any) -> Samples:
    columns = {
        name: value if isinstance(value, Unreadable) else [value] for name, value in fields.items()
    }
    return Samples(columns, [meta])


@dataclass(frozen=True, slots=True)
class Piece:
    fileset: FileSet
    keys: Sequence[Key]
    load: Callable[[], Samples]
    """Good until the next piece is asked for."""
    share: float = 1.0
    """How much of its files is done after this piece."""


@dataclass(frozen=True, slots=True)
class Source:
    format: str
    files: Sequence[Path]
    pieces: Iterable[Piece]
    fingerprint: dict[str, Any] = field(default_factory=dict)
    """What it knows of the model."""
    other_files: Sequence[Path | None] = ()
    """Captions, indexes and the like, which are not left out although they hold no tensors."""


def spans(count: int, total_bytes: int) -> Iterator[slice]:
    """Cuts samples of about equal size into pieces."""
    step = max(1, min(PIECE_SAMPLES, PIECE_BYTES * count // max(total_bytes, 1)))
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def as_path(name: str, value: Any) -> Path:
    path = Path(_arguments.path(name, value))
    # A link to a file keeps its name, which tells the format and the key.
    if os.path.isfile(path):
        return Path(os.path.realpath(path.parent), path.name)
    return Path(os.path.realpath(path))
