"""Warm shuffled rows, beside a memory map, the copy limit and the other loaders."""

import itertools
import shutil
import statistics
import time

import numpy as np
import peers
import torch
from harness import (
    BATCH,
    CORES,
    daemon,
    gigabytes,
    heading,
    isolated,
    median_of,
    program_output,
    report,
    report_rates,
    timed_pass,
)

ROUNDS = 7
WIDE = 4096


def index_select(data, source=None):
    source = data.tensor() if source is None else source
    out = torch.empty(BATCH, data.width, dtype=torch.bfloat16)

    def batches():
        for indices in torch.randperm(data.rows).split(BATCH):
            yield torch.index_select(source, 0, indices, out=out)

    return batches


def read_every_byte(batch):
    batch.view(torch.int64).sum()


def with_reading(batches, data):
    """The better of one PyTorch thread and all of them."""
    rates = []
    for threads in (1, CORES):
        torch.set_num_threads(threads)
        rates.append(timed_pass(batches, data, read_every_byte).rate)
    return max(rates)


def drained(loader):
    """The daemon works ahead while other contenders run. Seeking away discards that head start."""

    def batches():
        loader.set_epoch(loader.epoch + 1)
        return (batch["x"] for batch in loader)

    return batches


def settle():
    """Lets the daemon fill its ring, and PyTorch's threads stop spinning."""
    time.sleep(0.15)


def microseconds(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return (time.perf_counter() - start) * 1e6, result


def ready_in_a_row(loader):
    """Batches taken one after another from a full ring."""
    times = []
    for _ in range(20):
        loader.seek(0)
        batches = iter(loader)
        settle()
        times += [taken for taken, _ in [microseconds(next, batches) for _ in range(4)]]
    return statistics.median(times)


def ready_after_sleep(loader):
    """With caches as cold as a sleep leaves them; and PyTorch's own cost of a tensor just then."""
    ours, floor, array = [], [], np.zeros((4, 4))
    loader.seek(0)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for _ in range(60):
        time.sleep(0.01)
        ours.append(microseconds(next, batches)[0])
        capsule = array.__dlpack__()
        next(batches)
        time.sleep(0.01)
        floor.append(microseconds(torch._C._from_dlpack, capsule)[0])
    return statistics.median(ours), statistics.median(floor)


def first_epochs(cache, data):
    """Medians of both, each on data that it has not read yet, in a ring or batch that is new."""
    rates = []
    for _ in range(3):
        with data.write_to(cache, "first").rows(BATCH) as loader:
            ours = timed_pass(lambda: (batch["x"] for batch in loader), data).rate
        cache.remove("first")
        settle()
        rates.append((ours, timed_pass(index_select(data), data).rate))
    return map(statistics.median, zip(*rates, strict=True))


def run_threads(data):
    heading(f"Rows of {data.width:,}, by the daemon's threads")
    for threads in [count for count in (1, 2, 4, 8, 16) if count <= CORES]:
        with daemon(data.folder / "threads", "--threads", str(threads)) as cache:
            dataset = data.write_to(cache) if threads == 1 else cache.dataset(data.name)
            with dataset.rows(BATCH) as loader:
                rates = [timed_pass(drained(loader), data).rate for _ in range(ROUNDS)]
        report(str(threads), gigabytes(statistics.median(rates)))
    shutil.rmtree(data.folder / "threads")


def run(cache, data, with_peers):
    heading(f"bf16 rows of {data.width:,}: {data.rows * data.width * 2 / 1e9:.2f} GB")
    first_ours, first_theirs = first_epochs(cache, data)
    dataset = data.write_to(cache)
    loader = dataset.rows(BATCH)
    ours, theirs = drained(loader), index_select(data)

    rounds = []
    for _ in range(ROUNDS):
        results = {}
        for name, batches in (("ours", ours), ("theirs", theirs)):
            settle()
            plain = timed_pass(batches, data)
            results |= {
                name: plain.rate,
                f"{name} cpu": plain.cpu,
                f"{name} read": with_reading(batches, data),
            }
        settle()
        (results["limit"],) = program_output("copy_limit", data.path, data.batch_bytes, CORES)
        rounds.append(results)

    def compare(measure, other, suffix="", **target):
        report_rates(
            measure, median_of(rounds, "ours" + suffix), median_of(rounds, other + suffix), **target
        )

    compare(
        "Over a memory map with `index_select(out=)`",
        "theirs",
        at_least=1.3 if data.width >= WIDE else 1.6,
    )
    compare("Over the best sequential copy", "limit", at_least=0.7 if data.width >= WIDE else None)
    compare("Over `index_select`, the trainer reading every byte", "theirs", " read", at_least=1.1)
    report_rates("Over `index_select`, first epoch", first_ours, first_theirs, at_least=1.2)
    share = median_of(rounds, "ours cpu") / median_of(rounds, "theirs cpu")
    report("Trainer's CPU time over `index_select`'s", f"{share:.3f}", share, at_most=0.05)
    busy, (rested, floor) = ready_in_a_row(loader), ready_after_sleep(loader)
    report("`next()` of a ready batch, µs", f"{busy:.1f}", busy, at_most=20)
    report("The same after the trainer slept 10 ms, µs", f"{rested:.1f}", rested, at_most=20)
    report("Making one tensor from DLPack after such a sleep, µs", f"{floor:.1f}")
    loader.close()
    with dataset.rows(BATCH, dtype=torch.float32) as widened:
        rate = statistics.median(timed_pass(drained(widened), data).rate for _ in range(3))
    report("Cast to f32 on the way, bf16 read", gigabytes(rate))

    for name in peers.PEERS if with_peers else []:
        rate, settings = isolated(peers.measure, name, data)
        ratio = median_of(rounds, "ours") / rate
        report(f"Over {settings}", f"{ratio:.1f}x ({gigabytes(rate)})", ratio, at_least=10)
    cache.remove(data.name)
