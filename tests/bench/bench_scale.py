"""What ten times the data costs, and ten million small samples in random key order."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import cold
import numpy as np
import torch
from bench_cold import OVER_LIMIT
from harness import BATCH, TOKENS, daemon, gigabytes, heading, report

import latentd

ROUNDS = 3
WIDTH = 768
SMALL_SAMPLES = 10_000_000
PATIENCE = 5


def part_of(samples, rows):
    return {"x": torch.randn(samples, rows, WIDTH).bfloat16()}


def write_long(load, size):
    part = part_of(16, TOKENS)
    with daemon(load.store) as cache, cache.writer(load.name) as writer:
        for _ in range(size // part["x"].nbytes + 1):
            writer.add_batch(part)


def write_small(load):
    part = part_of(10_000, 1)
    with daemon(load.store) as cache, cache.writer(load.name) as writer:
        for keys in np.random.default_rng(0).permutation(SMALL_SAMPLES).reshape(-1, 10_000):
            writer.add_batch(part, keys.tolist())


def timed_command(load, *arguments):
    program = Path(latentd.__file__).parent / "bin/latentctl"
    cold.evict(load.store)
    with daemon(load.store):
        start = time.perf_counter()
        subprocess.run(
            [program, "--store", load.store, *arguments], check=True, capture_output=True
        )
        return time.perf_counter() - start


def timed_copy(load):
    cold.evict(load.store)
    start = time.perf_counter()
    shutil.copytree(load.folder, load.store / "copy")
    os.sync()
    seconds = time.perf_counter() - start
    shutil.rmtree(load.store / "copy")
    return seconds


def measure(title, load, limit, base=None, judged=True, patience=float("inf")):
    """Each rate is taken over the disk's on the same files, which is not the same for all."""
    listing = cold.within(limit, cold.one_epoch, load, 0).opening
    epoch, disk = cold.within(limit, cold.beside_the_disk, load, ROUNDS, (), patience)
    report(
        f"{title}: rate, and the disk's; daemon's memory",
        f"{gigabytes(epoch.rate)}, {gigabytes(disk)}; {epoch.memory:.0f} MiB",
    )
    if base:
        rate, memory = epoch.rate / disk / base[0], epoch.memory / base[1]
        report("Its rate over the first's", f"{rate:.2f}", rate, at_least=0.8 if judged else None)
        report("Its memory likewise", f"{memory:.2f}", memory, at_most=1.2 if judged else None)
    index, tables = (
        sum(path.stat().st_blocks * 512 for path in load.folder.glob(pattern)) / 1e6
        for pattern in ("index.mdb", "table-*")
    )
    report("Its index and tables", f"{index:.1f} MB, {tables:.1f} MB")
    report(
        "Making its first loader; a later one; and the first batch",
        f"{listing:.2f} s; {epoch.opening:.3f} s; {epoch.first_batch:.2f} s",
    )
    return epoch.rate / disk, epoch.memory


def rows_in(folder, limit):
    return cold.Load(folder / "scale", "d", "rows", {"batch_size": BATCH, "window": limit // 4})


def run(folder, limit):
    heading(f"Ten times the data, in {limit >> 21} MiB")
    load, base = rows_in(folder, limit // 2), None
    for times in (1, 10):
        size = times * OVER_LIMIT * limit // 2
        write_long(load, size)
        base = measure(f"{size / 1e9:.1f} GB", load, limit // 2, base)
        if times == 1:
            seconds = cold.within(limit // 2, timed_command, load, "shuffle", "d", "new")
            report("`latentctl shuffle` of it", f"{seconds:.0f} s, {gigabytes(size / seconds)}")
        shutil.rmtree(load.store)

    size = SMALL_SAMPLES * WIDTH * 2
    heading(f"Small samples: {size / 1e9:.1f} GB in {limit >> 20} MiB")
    load = rows_in(folder, limit)
    write_long(load, size)
    base = measure(f"Samples of {TOKENS} rows", load, limit)
    shutil.rmtree(load.store)
    write_small(load)
    measure("Ten million of one row, in random key order", load, limit, base, False, PATIENCE)
    copy = cold.within(limit, timed_copy, load)
    seconds = cold.within(limit, timed_command, load, "compact", "d")
    report(
        "`latentctl compact` of them, over a durable copy of their files",
        f"{copy / seconds:.2f}x ({seconds:.0f} s, and {copy:.0f} s)",
        copy / seconds,
        at_least=0.5,
    )
    measure("The same, compacted", load, limit, base)
    shutil.rmtree(load.store)
