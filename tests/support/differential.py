"""What the differential tests share, whatever the framework.

Each runs one script twice: with a loader, and with a `DataLoader` over the same batches. The two
must see the same batches, take the same optimizer steps, and end with the same weights and metrics.
A run that resumes from a checkpoint must go on as the `DataLoader`'s uninterrupted one does.

By default a seeded part of the matrix runs. LATENTD_MATRIX=all runs all of it, and a number is
another seed.
"""

import dataclasses
import itertools
import os
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler

import latentd

KINDS = ("rows", "samples", "packs", "follower")
EPOCHS = 3
STEPS = 6
"""In an epoch of any kind. A step has two packs, so one rank alone takes 12 of those."""
HELD_OUT = 9
"""The samples for validation, of which the last global batch has only one."""


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str
    ranks: int
    accumulation: int
    """2 divides an epoch's 6 batches, and 4 does not."""
    validates: bool
    resume: str | None
    """Where the checkpoint is: "middle" or "last" of the first epoch, or in a "later" one."""
    change: str | None
    """What the resumed run has another of: "ranks" or "accumulation"."""

    def __str__(self):
        words = [self.kind, f"{self.ranks}ranks", f"by{self.accumulation}"]
        words += [self.validates and "validates", self.resume, self.change]
        return "-".join(filter(None, words))

    @property
    def uninterrupted(self):
        """The run that saves this one's checkpoint."""
        return dataclasses.replace(self, resume=None, change=None)

    @property
    def resumed_ranks(self):
        return 3 - self.ranks if self.change == "ranks" else self.ranks

    @property
    def resumed_accumulation(self):
        other = {1: 2, 2: 4, 4: 2}[self.accumulation]
        return other if self.change == "accumulation" else self.accumulation

    @property
    def batches(self):
        """Each rank's, in an epoch before the checkpoint."""
        return STEPS * (2 // self.ranks if self.kind == "packs" else 1)

    @property
    def checkpoint(self):
        """Its epoch, and the batches of that which each rank has trained on. It follows an
        optimizer step, and a whole step of packs."""
        middle = max(self.accumulation, 2)
        return {"middle": (0, middle), "last": (0, self.batches), "later": (1, middle)}[self.resume]


def matrix():
    resumes = [(None, None)]
    resumes += itertools.product(("middle", "last", "later"), (None, "ranks", "accumulation"))
    crossed = itertools.product(KINDS, (1, 2), (2, 4), (False, True), resumes)
    return [Case(*settings, *resume) for *settings, resume in crossed]


def chosen(cases, count):
    """At least `count` of the cases, among which each setting has each of its values."""
    setting = os.environ.get("LATENTD_MATRIX", "0")
    if setting == "all":
        return cases
    picked, covered = [], set()
    for case in random.Random(int(setting)).sample(cases, len(cases)):
        values = set(dataclasses.asdict(case).items())
        if not values <= covered:
            picked.append(case)
            covered |= values
    rest = [case for case in cases if case not in picked]
    return picked + random.Random(int(setting)).sample(rest, max(count - len(picked), 0))


def write_datasets(cache):
    """Every row has an `id` of its own, four numbers `x`, and `labels` to predict from them."""
    rng = np.random.default_rng(0)

    def write(name, lengths):
        with cache.writer(name) as writer:
            for key, length in enumerate(lengths):
                x = rng.standard_normal((length, 4), np.float32)
                writer.add(
                    {"id": 10 * key + np.arange(length), "x": x, "labels": x.sum(1)}, key=key
                )
            writer.finish()

    write("rows", [5] * 5)
    write("follower", [5] * 5)
    write("samples", [2] * 25)
    write("packs", [1, 2, 3, 4] * 7)
    write("held-out", [2] * HELD_OUT)


def training_loader(cache, kind, **options):
    dataset = cache.dataset(kind)
    if kind == "packs":
        return dataset.packs(6, packs_per_step=2, seed=5, **options)
    if kind == "samples":
        return dataset.samples(global_batch_size=4, seed=5, **options)
    return dataset.rows(global_batch_size=4, seed=5, follow=kind == "follower", **options)


def validation_loader(cache, **options):
    dataset = cache.dataset("held-out")
    return dataset.samples(global_batch_size=4, shuffle=False, drop_last=False, **options)


def batches_of(cache, kind, rank, ranks):
    """A rank's batches in each epoch, as plain dicts."""
    with training_loader(cache, kind, mesh=latentd.Mesh(data=(rank, ranks))) as loader:
        return [
            [{name: tensor.clone() for name, tensor in batch.items()} for batch in loader]
            for _ in range(EPOCHS)
        ]


class _EpochSampler(Sampler):
    """Each pass takes the next epoch's indices, unless `set_epoch` has named another."""

    def __init__(self, length):
        self.length, self.epoch = length, 0

    def __len__(self):
        return self.length

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        first = self.epoch * self.length
        self.epoch += 1
        yield from range(first, first + self.length)


def _only(batches):
    return dict(batches[0])


def training_reference(cache, kind, ranks, rank=None):
    """A `DataLoader` over the batches of `training_loader`. Without `rank` it has those of all
    ranks in turn, for a framework to deal out."""
    shares = [batches_of(cache, kind, r, ranks) for r in (range(ranks) if rank is None else [rank])]
    steps = (step for epoch in zip(*shares, strict=True) for step in zip(*epoch, strict=True))
    batches = [batch for step in steps for batch in step]
    return DataLoader(batches, sampler=_EpochSampler(len(batches) // EPOCHS), collate_fn=_only)


def validation_reference(cache, ranks):
    """An ordinary `DataLoader` of the held-out samples, for a framework to shard and pad."""
    dataset = cache.dataset("held-out")
    samples = [
        {name: torch.tensor(np.asarray(array)) for name, array in dataset[key].items()}
        for key in range(HELD_OUT)
    ]
    return DataLoader(samples, batch_size=4 // ranks)


class Model(torch.nn.Module):
    """Notes the ids of the batches that it is trained on."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.5, -0.5, 0.25, 0.0]))
        self.seen = []

    def forward(self, id, x, labels):
        if self.training:
            self.seen.append(id.flatten().tolist())
        logits = x @ self.weight
        return {"loss": (logits - labels).square().mean(), "logits": logits}
