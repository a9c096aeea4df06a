"""The files under a path, without the clutter."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from latentd._errors import NotFoundError
from latentd._ffi import _arguments
from latentd._transfer.reporting import LeftOut, SourceError, blame


def as_path(name: str, value: object) -> Path:
    path = Path(_arguments.path(name, value))
    # A link to a file keeps its name, which tells the format and the key.
    if os.path.isfile(path):
        return Path(os.path.realpath(path.parent), path.name)
    return Path(os.path.realpath(path))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "lost+found")


def _natural(path: Path) -> tuple[list[list[str | int]], Path]:
    """Sorts part-2 before part-10."""
    words = [re.split(r"([0-9]+)", part.lower()) for part in path.parts]
    return [[int(w) if i % 2 else w for i, w in enumerate(part)] for part in words], path


def _walk(root: Path) -> Iterator[Path]:
    """Visits each folder once, and by its own name if a link leads to it too."""
    folders, links, seen = deque([root]), deque[Path](), set()
    while folders or links:
        folder = (folders or links).popleft()
        with blame(folder):
            status = folder.stat()
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
                if is_hidden(entry.name):
                    continue
                if os.path.isdir(entry):
                    (links if entry.is_symlink() else folders).append(Path(entry))
                # A broken link is listed, because it may stand for missing data.
                elif os.path.isfile(entry) or not os.path.exists(entry):
                    yield Path(entry)


class Listing:
    def __init__(self, path: Path, left_out: LeftOut) -> None:
        self.path, self.left_out = path, left_out
        if os.path.isdir(path):
            self.root, self.files = path, sorted(_walk(path), key=_natural)
        elif os.path.isfile(path):
            self.root, self.files = path.parent, [path]
        else:
            raise NotFoundError(f"there is no file or folder {str(path)!r} to import")
        self._top = {file.name: file for file in self.files if file.parent == self.root}
        self._top = {name.lower(): file for name, file in self._top.items()} | self._top

    def find(self, name: str) -> Path | None:
        """A file of the top folder, in any case."""
        return self._top.get(name) or self._top.get(name.lower())

    def require(self, name: str, listed_in: Path) -> Path:
        if (file := self.find(name)) is None:
            raise SourceError(self.root / name, f"it is missing, and {listed_in.name} needs it")
        return file

    def ending(self, *suffixes: str) -> list[Path]:
        return [file for file in self.files if file.name.lower().endswith(suffixes)]

    def leave_out_all_but(self, used: Iterable[Path | None]) -> None:
        known = set(used)
        self.left_out.add(
            "files that belong to no sample",
            (
                file.relative_to(self.root)
                for file in self.files
                if file not in known and file.stem.upper() not in ("README", "LICENSE")
            ),
        )

    def stem(self, file: Path) -> str:
        """Its path from the top folder, without the suffix."""
        return str(file.relative_to(self.root).with_suffix(""))
