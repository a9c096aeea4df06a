"""Durable writes beside a raw write and fsync, and the daemon's own memory."""

import contextlib
import os
import statistics
import threading
import time
from pathlib import Path

from harness import BATCH, TOKENS, daemon, gigabytes, heading, report, report_rates

ROUNDS = 5


def raw_write(data):
    rows = data.array()
    with (data.folder / "raw").open("wb", buffering=0) as file:
        for first in range(0, data.rows, 16 * TOKENS):
            file.write(rows[first : first + 16 * TOKENS])
        os.fsync(file.fileno())


def rate_of(write, data):
    os.sync()
    start = time.perf_counter()
    write()
    return data.rows * data.width * 2 / (time.perf_counter() - start)


def run(cache, data):
    heading(f"Durable writes of rows of {data.width:,}")
    ours, raw = [], []
    for _ in range(ROUNDS):
        raw.append(rate_of(lambda: raw_write(data), data))
        (data.folder / "raw").unlink()
        ours.append(rate_of(lambda: data.write_to(cache, "written"), data))
        cache.remove("written")
    report_rates(
        "Over a raw write and fsync", statistics.median(ours), statistics.median(raw), at_least=0.8
    )
    report("Slowest and fastest raw write", f"{gigabytes(min(raw))}, {gigabytes(max(raw))}")


@contextlib.contextmanager
def sampling_memory(pid):
    """Yields a list that fills with the process's anonymous memory and page tables, in MiB."""
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.005):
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


def run_memory(data):
    heading("The daemon's private memory")
    for repeats in (1, 10):
        with (
            daemon(data.folder / "memory") as cache,
            sampling_memory(cache.status()["pid"]) as samples,
        ):
            with data.write_to(cache, repeats=repeats).rows(BATCH) as loader:
                for _ in loader:
                    pass
            cache.remove(data.name)
        report(
            f"Peak while writing and reading {repeats * data.rows:,} rows, MiB",
            f"{max(samples):.1f}",
            max(samples),
            at_most=128,
        )
