"""What a format gives the importer: pieces, whose keys are known before their tensors are read."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from latentd._ffi._arguments import Key
from latentd._transfer.reporting import SourceError, blame

PIECE_BYTES = 4 << 20
"""Small enough to stay in the processor's cache between hashing and copying."""
PIECE_SAMPLES = 4096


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
    """Only an export has its own, and the next two."""
    calibrations: dict[str, Any] = field(default_factory=dict)
    losses: Sequence[Any] = ()


def one_sample(fields: dict[str, Any], meta: Any) -> Samples:
    columns = {
        name: value if isinstance(value, Unreadable) else [value] for name, value in fields.items()
    }
    return Samples(columns, [meta])


def check_rows(fields: dict[str, Any], tokens: str) -> None:
    """Packs need a row of each field for each token."""
    shapes = {name: value.shape for name, value in fields.items() if hasattr(value, "shape")}
    if tokens not in shapes or any(
        shape[:1] != shapes[tokens][:1] for shape in shapes.values() if shape
    ):
        raise ValueError(f"each tensor needs a row for each of {tokens!r}, but it has {shapes}")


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
