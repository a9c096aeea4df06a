"""Encoding on four ranks, with an encoder that waits as a GPU would."""

import statistics
import time

import numpy as np
import torch
import torch.distributed as dist
from harness import heading, report

CLIPS, ROUNDS = 480, 3
SHAPES = [(1, 60, 90), (4, 30, 45), (13, 30, 45), (13, 60, 90), (21, 60, 104)]
"""Of the latents: an image, and clips up to 81 frames of 480 x 832."""
SECONDS_PER_VOXEL = 1.5e-6


def clip_shapes(seed):
    chosen = np.random.default_rng(seed).choice(len(SHAPES), CLIPS, p=[0.2, 0.2, 0.25, 0.25, 0.1])
    return [SHAPES[index] for index in chosen]


def best_possible(seed):
    """The speed-up if only the waits took time, and each clip went to the first free rank."""
    busy = np.zeros(4)
    for shape in clip_shapes(seed):
        busy[busy.argmin()] += np.prod(shape)
    return busy.sum() / busy.max()


def encode_all(cache, name, shapes, fixed):
    moments = {shape: torch.randn(32, *shape).bfloat16() for shape in SHAPES}

    def encode(keys):
        time.sleep(SECONDS_PER_VOXEL * np.prod(shapes[keys[0]]))
        return [{"moments": moments[shapes[keys[0]]]}]

    dist.barrier()
    start = time.perf_counter()
    if fixed:
        with cache.writer(name) as writer:
            for key in range(dist.get_rank(), CLIPS, dist.get_world_size()):
                writer.add(encode([key])[0], key)
    else:
        cache.fill(name, range(CLIPS), encode, progress=False)
    dist.barrier()
    return time.perf_counter() - start


def rank_main(rank, ranks, cache, meeting, seed, results):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)
    for fixed in (False, True)[: 1 + (ranks > 1)]:
        seconds = encode_all(cache, "clips", clip_shapes(seed), fixed)
        if rank == 0:
            assert len(cache.dataset("clips")) == CLIPS
            cache.remove("clips")
            results.put(seconds)
    dist.barrier()
    dist.destroy_process_group()


def run(cache, folder):
    heading(f"Encoding {CLIPS} clips of uneven cost")
    results, rounds = torch.multiprocessing.get_context("spawn").SimpleQueue(), []
    for seed in range(ROUNDS):
        for ranks in (1, 4):
            meeting = folder / f"meeting-{seed}-{ranks}"
            torch.multiprocessing.spawn(rank_main, (ranks, cache, meeting, seed, results), ranks)
        rounds.append([results.get() for _ in range(3)])
    for column, name, target in ((1, "`fill`", {"at_least": 3.8}), (2, "A fixed 1/N split", {})):
        ratios = [times[0] / times[column] for times in rounds]
        each = ", ".join(f"{times[0]:.1f} s over {times[column]:.2f} s" for times in rounds)
        ratio = statistics.median(ratios)
        report(f"{name} on 4 ranks over `fill` on one", f"{ratio:.2f}x ({each})", ratio, **target)
    limit = statistics.median(map(best_possible, range(ROUNDS)))
    report("The limit, which the last clips set", f"{limit:.2f}x")
