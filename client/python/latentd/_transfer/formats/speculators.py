"""speculators' data: a Hugging Face dataset of tokens and loss masks, and a file of hidden states
for each of its rows."""

import bisect
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from latentd._errors import warn
from latentd._transfer.formats import arrow, tensors
from latentd._transfer.listing import Listing
from latentd._transfer.reporting import LeftOut, SourceError, blame
from latentd._transfer.source import FileSet, Piece, Samples, Source, check_rows, one_sample

_NAME = re.compile(r"hs_([0-9]{1,18})\.safetensors", re.I)


class _Rows:
    def __init__(self, listing: Listing, state: Path) -> None:
        self.files = [listing.require(name, state) for name in arrow.file_names(state)]
        self._batches: list[tuple[Path, Any]] = []
        for path in self.files:
            with blame(path):
                self._batches += [(path, b) for b, _, _ in arrow.batches(tensors.Mapped(path))]
        self._starts = [0, *itertools.accumulate(len(batch) for _, batch in self._batches)]
        self.count = self._starts[-1]

    def find(self, number: int) -> tuple[Path, Any]:
        place = bisect.bisect_right(self._starts, number) - 1
        path, batch = self._batches[place]
        return path, batch.slice(number - self._starts[place], 1)


def _load(path: Path, row: Any) -> Samples:
    """The fields are those of speculators' own batches."""
    arrays = tensors.Safetensors(path).arrays()
    states, ids = arrays.get("hidden_states"), arrays.get("token_ids")
    if ids is None or states is None or getattr(states, "ndim", 0) != 3:
        raise ValueError("it needs 'token_ids', and 'hidden_states' of [tokens, layers, width]")
    fields = {
        "hidden_states": states[:, :-1].reshape(len(states), -1),
        "verifier_last_hidden_states": states[:, -1],
        "input_ids": ids,
    }
    if row is not None:
        (columns,) = row.select(["input_ids", "loss_mask"]).to_pylist()
        if columns["input_ids"] != ids.tolist():
            raise ValueError("its tokens are not those of the dataset's row; generate it again")
        fields["loss_mask"] = np.array(columns["loss_mask"], bool)
    check_rows(fields, "input_ids")
    return one_sample(fields, None)


def _pieces(listing: Listing, numbers: dict[Path, int], rows: _Rows | None) -> Iterator[Piece]:
    if len(set(numbers.values())) < len(numbers):
        raise SourceError(listing.path, "several of its folders have hidden states; import one")
    for path, key in sorted(numbers.items(), key=lambda pair: pair[1]):
        if rows is not None and key >= rows.count:
            raise SourceError(path, f"the dataset beside it has only {rows.count} rows")
        table, row = (None, None) if rows is None else rows.find(key)
        yield Piece(FileSet(path, *filter(None, [table])), [key], partial(_load, path, row))


def _is_speculators(path: Path) -> bool:
    with suppress(ValueError, OSError):
        return {"hidden_states", "token_ids"} <= tensors.Safetensors(path).layout.keys()
    return False


def recognise(listing: Listing) -> Source | None:
    numbers = {path: int(name[1]) for path in listing.files if (name := _NAME.fullmatch(path.name))}
    if not any(map(_is_speculators, list(numbers)[:3])):
        return None
    top = listing
    if not listing.find("state.json") and (listing.root.parent / "state.json").exists():
        top = Listing(listing.root.parent, LeftOut())
    rows = None if (state := top.find("state.json")) is None else _Rows(top, state)
    if rows is None:
        warn(
            f"{str(listing.path)!r} is imported without loss masks. For those, link it into its "
            "dataset's folder as hidden_states, and import that folder"
        )
    else:
        listing.left_out.add("rows without hidden states", count=max(0, rows.count - len(numbers)))
    others = [state, *map(listing.find, ["dataset_info.json", "token_freq.pt"])]
    others += rows.files if rows else []
    return Source("speculators", list(numbers), _pieces(listing, numbers, rows), other_files=others)
