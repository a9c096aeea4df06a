"""Durable writes beside a raw write and fsync, and the daemon's own memory."""

import os
import statistics
import time

from harness import BATCH, TOKENS, daemon, gigabytes, heading, report, report_rates, sampling_memory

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


def run_memory(data):
    heading("The daemon's private memory")
    for repeats in (1, 10):
        with (
            daemon(data.folder / "memory", "--page-cache=1T") as cache,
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
