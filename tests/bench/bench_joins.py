"""A join beside one dataset with the same fields, `combine` beside a stack, and opening a join."""

import contextlib
import dataclasses
import shutil
import statistics
import time

import cold
import torch
from bench_cold import OVER_LIMIT
from harness import BATCH, TOKENS, daemon, heading, report, report_rates

ROUNDS = 7
WIDTH = 768
LAYERS = [f"layer{layer}" for layer in range(12)]
MANY = 2_000_000


def write(cache, datasets, field_bytes):
    """The writers take turns, so that all get the same share of huge pages."""
    part = torch.randn(16, TOKENS, WIDTH).bfloat16()
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(cache.writer(name)) for name in datasets]
        for _ in range(field_bytes // part.nbytes + 1):
            for writer, fields in zip(writers, datasets.values(), strict=True):
                writer.add_batch(dict.fromkeys(fields, part))
    return [cache.dataset(name) for name in datasets]


def write_three(cache, size):
    return write(cache, {"a": ["a"], "b": ["b"], "ab": ["a", "b"]}, size // 2)


def warm_rate(loader, use=lambda batch: batch):
    loader.set_epoch(loader.epoch + 1)
    start, before = time.perf_counter(), loader.stats()["bytes"]
    for batch in loader:
        use(batch)
    return (loader.stats()["bytes"] - before) / (time.perf_counter() - start)


def alternated(*measures, rounds=ROUNDS):
    results = [[measure() for measure in measures] for _ in range(rounds)]
    return map(statistics.median, zip(*results, strict=True))


def run_warm(cache, size):
    a, b, whole = write_three(cache, size)
    for title, kind, batch in (("rows", "rows", BATCH), ("samples", "samples", 16)):
        with getattr(a.join(b), kind)(batch) as joined, getattr(whole, kind)(batch) as plain:
            rates = alternated(lambda: warm_rate(joined), lambda: warm_rate(plain))
            report_rates(f"Warm {title} of a join, over one dataset's", *rates, at_least=0.95)


def run_combine(cache, size):
    (layers,) = write(cache, {"layers": LAYERS}, size // len(LAYERS))
    with layers.rows(BATCH, combine={"x": LAYERS}) as combined, layers.rows(BATCH) as apart:
        out = torch.empty(BATCH, len(LAYERS), WIDTH, dtype=torch.bfloat16)
        ours, stacked, reused = alternated(
            lambda: warm_rate(combined),
            lambda: warm_rate(apart, lambda batch: torch.stack(list(batch.values()), 1)),
            lambda: warm_rate(apart, lambda batch: torch.stack(list(batch.values()), 1, out=out)),
        )
    report_rates("`combine` of 12 layers, over `torch.stack`", ours, stacked, at_least=1.8)
    report_rates("The same, over a stack into one reused tensor", ours, reused)


def run_opening(store):
    with daemon(store) as cache:
        for name, count in (("left", MANY), ("right", MANY + 10_000)):
            with cache.writer(name) as writer:
                for first in range(0, count, 10_000):
                    tokens = torch.arange(first, first + 10_000).view(-1, 1)
                    writer.add_batch({name: tokens.float(), "tokens": tokens})
    with daemon(store) as cache:
        for title, fields, most in (
            ("A first join of two million samples, which lists both sides", None, 2),
            ("Another join of them", {"right": "other"}, 2),
            ("The first again", None, 0.1),
        ):
            start = time.perf_counter()
            cache.dataset("left").join(cache.dataset("right"), fields=fields)
            seconds = time.perf_counter() - start
            report(f"{title}, seconds", f"{seconds:.3f}", seconds, at_most=most)


def run_cold(store, limit):
    with daemon(store) as cache:
        write_three(cache, OVER_LIMIT * limit)
    plain = cold.Load(store, "ab", "rows", {"global_batch_size": BATCH, "window": limit // 8})
    joined = dataclasses.replace(plain, name="a", joined="b")
    rates = alternated(
        lambda: cold.within(limit, cold.one_epoch, joined).rate,
        lambda: cold.within(limit, cold.one_epoch, plain).rate,
        rounds=3,
    )
    report_rates("Cold rows of a join, over one dataset's", *rates, at_least=0.95)


def run(folder, size, limit):
    heading("Joins")
    store = folder / "joins"
    for measure in (run_warm, run_combine):
        with daemon(store) as cache:
            measure(cache, size)
        shutil.rmtree(store)
    run_opening(store)
    if reason := cold.obstacle():
        report("Cold rows of a join", f"skipped: {reason}")
    else:
        run_cold(store, limit // 2)
    shutil.rmtree(store)
