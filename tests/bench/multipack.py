"""The multipack baselines. Each gives an epoch's steps and the tokens that they hold.

A step is the longest stretch of the shuffled samples that first-fit-decreasing puts into one bin
for each rank. The epoch ends, and drops the rest, when a stretch leaves a bin empty.
"""

import functools
import importlib.metadata
import importlib.util

import numpy as np


def _bins_used(descending, budget, ranks):
    """More than `ranks` if they do not fit."""
    rooms, bins = [budget] * ranks, range(ranks)
    for length in descending:
        for index in bins:
            if rooms[index] >= length:
                rooms[index] -= length
                break
        else:
            return ranks + 1
    return ranks - rooms.count(budget)


def in_numpy(lengths, budget, ranks):
    """It only counts, where a real sampler would also list each pack."""
    lengths = np.random.default_rng(0).permutation(lengths)
    ends, first, steps = np.concatenate([[0], np.cumsum(lengths)]), 0, 0
    while first < len(lengths):
        fits, used = first, 0
        too_many = int(np.searchsorted(ends, ends[first] + ranks * budget, "right"))
        while too_many - fits > 1:
            middle = (fits + too_many) // 2
            bins = _bins_used(np.sort(lengths[first:middle])[::-1].tolist(), budget, ranks)
            fits, used, too_many = (
                (middle, bins, too_many) if bins <= ranks else (fits, used, middle)
            )
        if used < ranks:
            break
        first, steps = fits, steps + 1
    return steps, int(ends[first])


@functools.cache
def _instructlab():
    """Just this module: its package would import a whole trainer."""
    package = importlib.metadata.distribution("instructlab-training")
    path = package.locate_file("instructlab/training/multipack_sampler.py")
    specification = importlib.util.spec_from_file_location("multipack_sampler", path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def in_numba(lengths, budget, ranks, padded=False):
    """InstructLab's own sampler."""
    sampler = _instructlab().MultipackDistributedBatchSampler(budget, lengths, ranks, 0, 0, padded)
    return len(sampler.generate_batches(set_stats=True)), int(sampler.eff_total_used)
