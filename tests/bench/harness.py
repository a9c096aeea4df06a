"""The benchmarks' data, daemon, timing and table."""

import contextlib
import multiprocessing
import os
import statistics
import subprocess
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import latentd

# Windows are small here on purpose.
warnings.filterwarnings("ignore", ".* draws on only", latentd.DataWarning)

CORES = len(os.sched_getaffinity(0))
BATCH = 4096
TOKENS = 256
"""Rows in each sample."""
PROGRAMS = Path(__file__).resolve().parents[2] / "build/bench/tests"


@dataclass(frozen=True)
class Data:
    """Random bf16 rows, in one flat file that every contender's own format is made from."""

    folder: Path
    width: int
    rows: int
    tokens: int = TOKENS
    buffer_bytes: int = 256 << 20
    """For the shuffle buffer of a peer that has one."""

    @classmethod
    def make(cls, folder, width, size):
        data = cls(folder, width, -(-size // (2 * width * BATCH)) * BATCH)
        generator = torch.Generator().manual_seed(width)
        block = (
            torch.randn(4 * BATCH, width, generator=generator).bfloat16().view(torch.int16).numpy()
        )
        with data.path.open("wb") as file:
            for first in range(0, data.rows, len(block)):
                file.write(np.roll(block, first // len(block), axis=1)[: data.rows - first])
            os.fsync(file.fileno())
        return data

    @property
    def name(self):
        return f"rows-{self.width}"

    @property
    def path(self):
        return self.folder / self.name

    @property
    def batch_bytes(self):
        return BATCH * self.width * 2

    def array(self):
        return np.memmap(self.path, np.int16, "c", shape=(self.rows, self.width))

    def tensor(self):
        return torch.from_numpy(self.array()).view(torch.bfloat16)

    def write_to(self, cache, name=None, repeats=1, tokens=False):
        """In calls of 16 sequences, as an encoder would."""
        with cache.writer(name or self.name) as writer:
            for part in self.tensor().view(-1, TOKENS, self.width).split(16) * repeats:
                extra = {"tokens": torch.arange(TOKENS).expand(len(part), -1)} if tokens else {}
                writer.add_batch({"x": part} | extra)
        return cache.dataset(name or self.name)


@contextlib.contextmanager
def daemon(store, *flags):
    program = Path(latentd.__file__).parent / "bin/latentd"
    with subprocess.Popen(
        [program, "--store", store, "--threads", str(CORES), *flags], stderr=subprocess.PIPE
    ) as process:
        try:
            process.stderr.readline()
            with latentd.connect(store / "latentd.sock") as cache:
                yield cache
        finally:
            process.terminate()
            process.communicate()


@dataclass(frozen=True)
class Pass:
    rate: float
    """Bytes of bf16 a second."""
    cpu: float
    """This process's CPU seconds for each byte."""


def timed_pass(batches, data, use=None, patience=float("inf")):
    """One epoch. If `patience` cuts it short, the wait for its first batch does not count."""
    start, cpu, rows, first = time.perf_counter(), time.process_time(), 0, None
    for batch in batches():
        if use:
            use(batch)
        rows += batch.shape[0]
        now = time.perf_counter()
        first = first or (now, rows)
        if now - first[0] > patience:
            start, rows = first[0], rows - first[1]
            break
    size = rows * data.width * 2
    return Pass(size / (time.perf_counter() - start), (time.process_time() - cpu) / size)


@contextlib.contextmanager
def sampling_memory(pid, period=0.005):
    """Yields a list that fills with the process's anonymous memory and page tables, in MiB."""
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(period):
            fields = dict(
                line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines()
            )
            samples.append(
                sum(int(fields[name].split()[0]) for name in ("RssAnon", "VmPTE")) / 1024
            )

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def isolated(function, *arguments):
    """Runs in a new process, so that one contender's threads and memory do not burden the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def program_output(name, *arguments):
    return [
        float(word)
        for word in subprocess.check_output([PROGRAMS / name, *map(str, arguments)]).split()
    ]


def median_of(rounds, name):
    return statistics.median(results[name] for results in rounds)


def gigabytes(rate):
    return f"{rate / 1e9:.3g} GB/s"


def report(measure, result, value=None, *, at_least=None, at_most=None):
    """Prints one row of the results. Targets are judged here and nowhere else."""
    target = ""
    if at_least is not None:
        target = f"≥ {at_least}: {'met' if value >= at_least else 'MISSED'}"
    if at_most is not None:
        target = f"≤ {at_most}: {'met' if value <= at_most else 'MISSED'}"
    print(f"| {measure} | {result} | {target} |", flush=True)


def report_rates(measure, ours, theirs, **target):
    report(
        measure,
        f"{ours / theirs:.2f}x ({gigabytes(ours)} over {gigabytes(theirs)})",
        ours / theirs,
        **target,
    )


def heading(title):
    print(f"\n### {title}\n\n| Measure | Result | Target |\n|---|---|---|", flush=True)
