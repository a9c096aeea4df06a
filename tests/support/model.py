"""What the store and the loaders must do, in plain Python. Nothing here calls latentd."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

TOKENS = 5
"""A row's token is its id modulo this."""


def tensors(ids):
    """All of a row follows from its id, which no other row has."""
    ids = np.array(ids, np.int64)
    x = (ids[:, None] * 3 + np.arange(3)).astype(np.float32)
    return {"id": ids, "token": (ids % TOKENS).astype(np.int32), "x": x}


@dataclass(frozen=True)
class Sample:
    written: range
    """The ids of its rows, before the mask."""
    positions: tuple
    """The rows that the mask keeps."""
    note: str

    @property
    def ids(self):
        return [self.written[position] for position in self.positions]

    @property
    def meta(self):
        return {"note": self.note}

    @property
    def mask(self):
        return np.isin(np.arange(len(self.written)), self.positions)


class Samples:
    """Makes new ones."""

    def __init__(self, rng):
        self._rng, self._numbers = rng, itertools.count()

    def new(self, rows, masked=False):
        first = 100 * next(self._numbers)
        positions = [row for row in range(rows) if not masked or self._rng.random() < 0.7]
        return Sample(range(first, first + rows), tuple(positions), f"é {first}")


@dataclass
class Store:
    """One dataset. A content is a dict from keys to samples."""

    content: dict = field(default_factory=dict)
    """What the next commit publishes."""
    stamps: dict = field(default_factory=dict)
    versions: dict = field(default_factory=dict)

    @property
    def newest(self):
        return max(self.versions)

    def put(self, key, sample, stamp=None):
        self.content[key], self.stamps[key] = sample, stamp

    def remove(self, key):
        del self.content[key], self.stamps[key]

    def stale(self, stamps):
        """The keys that a fill must encode."""
        return [
            key
            for key, stamp in stamps.items()
            if key not in self.content or stamp not in (None, self.stamps[key])
        ]


def identity(content):
    """Equal for two contents exactly when their digests must be."""
    return tuple((key, tuple(content[key].ids), content[key].note) for key in sorted(content))


def rows_of(contents, ignored):
    """Each eligible row as (source, sample id, position, id), in key order."""
    samples = [(n, content[key]) for n, content in enumerate(contents) for key in sorted(content)]
    return [
        (source, index, position, sample.written[position])
        for index, (source, sample) in enumerate(samples)
        for position in sample.positions
        if sample.written[position] % TOKENS not in ignored
    ]


def samples_of(contents):
    """Each sample as (source, key, ids, note), in key order."""
    return [
        (source, key, tuple(content[key].ids), content[key].note)
        for source, content in enumerate(contents)
        for key in sorted(content)
    ]


def check_epoch(served, eligible, weights, dropped):
    """One dataset gives each item once. In a mixture, the dataset that is largest for its weight
    does, and the others repeat theirs evenly up to their shares."""
    counts = Counter(served)
    assert counts.keys() <= set(eligible), counts.keys() - set(eligible)
    if len(weights) == 1:
        assert (len(counts), len(served)) == (len(eligible) - dropped,) * 2, counts
        return
    sizes = Counter(item[0] for item in eligible)
    scale = max(sizes[source] / weight for source, weight in enumerate(weights))
    for source, weight in enumerate(weights):
        times = [counts[item] for item in eligible if item[0] == source]
        assert 1 <= min(times) >= max(times) - 1, (source, times)
        assert abs(sum(times) - scale * weight) < 1, (source, sum(times), scale * weight)
