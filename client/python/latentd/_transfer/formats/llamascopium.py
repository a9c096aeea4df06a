"""llamascopium's caches: a folder of numbered chunks for each hook point."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from latentd._transfer.formats import pickles, tensors
from latentd._transfer.listing import Listing
from latentd._transfer.reporting import OPTIONS, LeftOut, SourceError, blame
from latentd._transfer.source import FileSet, Piece, Samples, Source, spans

_NAME = re.compile(r"(?:shard-([0-9]+)-)?chunk-([0-9]+)\.(safetensors|pt)", re.I)
FLAT_ROWS = 1024
"""The rows of a sample, where a chunk has no sequences."""

Chunks = dict[tuple[int, int], Path]


def _read(path: Path) -> tuple[dict[str, Any], tensors.Mapped | None]:
    if path.suffix.lower() == ".pt":
        content = pickles.parse_pickle(tensors.Mapped(path).bytes, path)
        return content if isinstance(content, dict) else {}, None
    file, mapped = tensors.Safetensors(path), tensors.Mapped(path)
    return file.arrays(mapped), mapped


class _Chunk:
    """One hook point's file. Its tensors count sequences, or flat rows, along their first axis."""

    def __init__(self, path: Path, sidecar: Path | None) -> None:
        self.path, self._sidecar = path, sidecar
        with blame(path):
            content, self.mapped = _read(path)
            self._meta = content.pop("meta", None)
            if refused := tensors.first_unreadable(self._meta):
                raise ValueError(refused.cause)
            self.arrays = {k: v for k, v in content.items() if isinstance(v, np.ndarray)}
            self.others = [str(name) for name in content if name not in self.arrays]
            if lacking := [name for name in ("activation", "tokens") if name not in self.arrays]:
                raise ValueError(f"it has no tensor {lacking[0]!r}")
            self.shape = shape = self.arrays["tokens"].shape
            for name, array in self.arrays.items():
                if not shape or array.shape[: len(shape)] != shape:
                    raise ValueError(f"{name!r} has the shape {array.shape}, but 'tokens' {shape}")
                if len(shape) > 2:
                    count = math.prod(shape[:-1])
                    self.arrays[name] = array.reshape(count, *array.shape[len(shape) - 1 :])
        self.length = len(self.arrays["tokens"])

    @cached_property
    def metas(self) -> list[Any] | None:
        """One for each sequence or flat row."""
        metas = tensors.read_json(self._sidecar) if self._sidecar else tensors.plain(self._meta)
        if not isinstance(metas, list):
            return None if metas is None else [metas] * self.length
        for _ in self.shape[2:]:
            if all(isinstance(part, list) for part in metas):
                metas = [meta for part in metas for meta in part]
        if len(metas) != self.length:
            entries = "rows" if len(self.shape) == 1 else "sequences"
            raise SourceError(
                self._sidecar or self.path,
                f"it has meta for {len(metas)} {entries}, and the chunk has {self.length}",
            )
        return metas


def _load(chunks: dict[str, _Chunk], span: slice, keep_masked: bool, left_out: LeftOut) -> Samples:
    first = next(iter(chunks.values()))
    flat = len(first.shape) == 1
    if flat:
        span = slice(span.start * FLAT_ROWS, span.stop * FLAT_ROWS)
    fields: dict[str, Any] = {
        name: array[span] for name, array in first.arrays.items() if name != "activation"
    }
    for hook, chunk in chunks.items():
        for name in ("tokens", "mask"):
            ours = chunk.arrays[name][span] if name in chunk.arrays else ()
            if not np.array_equal(ours, fields.get(name, ())):
                raise SourceError(
                    chunk.path, f"its {name!r} and that of {str(first.path)!r} differ"
                )
        others = [name for name in chunk.arrays if name not in first.arrays] + chunk.others
        left_out.add_once("entries of the chunks that are not fields", others)
        if hook in fields:
            raise SourceError(chunk.path, f"its hook point has the name of the tensor {hook!r}")
        fields[hook] = chunk.arrays["activation"][span]
    metas = next((chunk.metas[span] for chunk in chunks.values() if chunk.metas), None)
    mask = None if keep_masked or "mask" not in fields else fields["mask"] != 0
    if mask is not None:
        count = mask.size - int(np.count_nonzero(mask))
        left_out.add(f"rows whose mask is 0 ({OPTIONS['keep_masked']} stores them)", count=count)
    if not flat:
        return Samples(fields, metas, mask)

    def cut(rows: Any) -> Any:
        if rows is not None:
            return [rows[at : at + FLAT_ROWS] for at in range(0, len(rows), FLAT_ROWS)]
        return None

    return Samples({name: cut(rows) for name, rows in fields.items()}, cut(metas), cut(mask))


def _pieces(listing: Listing, hooks: dict[str, Chunks], keep_masked: bool) -> Iterator[Piece]:
    jsons = {(path.parent, path.name.lower()): path for path in listing.ending(".meta.json")}
    key = 0
    for number in sorted({number for chunks in hooks.values() for number in chunks}):
        paths = {hook: chunks[number] for hook, chunks in hooks.items() if number in chunks}
        if lacking := [hook for hook in hooks if hook not in paths]:
            raise SourceError(
                next(iter(paths.values())), f"hook point {lacking[0]!r} has no such chunk"
            )
        sidecars = {
            hook: jsons.get((path.parent, f"{path.stem.lower()}.meta.json"))
            for hook, path in paths.items()
        }
        fileset = FileSet(*paths.values(), *filter(None, sidecars.values()), first_key=key)
        chunks = {hook: _Chunk(path, sidecars[hook]) for hook, path in paths.items()}
        first = next(iter(chunks.values()))
        for chunk in chunks.values():
            if chunk.shape != first.shape:
                raise SourceError(
                    chunk.path,
                    f"its tokens have the shape {chunk.shape}, and those of "
                    f"{str(first.path)!r} {first.shape}",
                )
        count = -(-first.length // FLAT_ROWS) if len(first.shape) == 1 else first.length
        for span in spans(count, fileset.size):
            keys = range(key + span.start, key + span.stop)
            load = partial(_load, chunks, span, keep_masked, listing.left_out)
            yield Piece(fileset, keys, load, span.stop / count)
            for chunk in chunks.values():
                if chunk.mapped:
                    chunk.mapped.release()
        key += count


def _is_other(path: Path) -> bool:
    """Other programs call their files chunks too. One that cannot be read is reported later."""
    with suppress(SourceError), blame(path):
        return not {"activation", "tokens"} <= _read(path)[0].keys()
    return False


def recognise(listing: Listing, keep_masked: bool) -> Source | None:
    names = {path: name for path in listing.files if (name := _NAME.fullmatch(path.name))}
    if all(map(_is_other, list(names)[:3])):
        return None
    # The path is one hook point's folder, or the folder of those.
    files = [path for path in names if path.parent == listing.root]
    files = files or [path for path in names if path.parent.parent == listing.root]
    if not files:
        inner = str(next(iter(names)).parent.parent)
        raise SourceError(listing.path, f"its caches lie deeper; import one, such as {inner!r}")
    hooks: dict[str, Chunks] = {}
    for path in files:
        number = int(names[path][1] or 0), int(names[path][2])
        if (other := hooks.setdefault(path.parent.name, {}).setdefault(number, path)) != path:
            raise SourceError(path, f"{other.name!r} has the same number; remove one of them")
    fingerprint = {"keep_masked": True} if keep_masked else {}
    wanted = {(path.parent, f"{path.stem.lower()}.meta.json") for path in files}
    sidecars = [path for path in listing.files if (path.parent, path.name.lower()) in wanted]
    pieces = _pieces(listing, hooks, keep_masked)
    return Source("llamascopium", files, pieces, fingerprint, sidecars)
