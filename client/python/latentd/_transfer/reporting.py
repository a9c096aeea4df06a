"""What an import or an export tells the user: errors, progress, and what it leaves out."""

import importlib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from latentd._errors import DataWarning, Error, InvalidError, StorageError, UsageError

OPTIONS = {
    "format": "`format`",
    "fields": "`fields`",
    "squeeze": "squeeze",
    "keep_masked": "`keep_masked`",
}
"""What messages call an import's options. latentctl puts its flags here."""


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


def need(module: str, extra: str = "import") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"this needs {module}, which cannot be loaded ({error}); "
            f"install it with: pip install 'latentd[{extra}]'"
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
