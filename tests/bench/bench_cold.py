"""Data of four times the memory: rates, bytes read, sharing and stalls."""

import dataclasses
import itertools
import mmap
import shutil
import threading
import time

import cold
import peers
import torch
from bench_rows import index_select
from bench_samples import SAMPLE_BYTES, SHAPES
from harness import (
    BATCH,
    TOKENS,
    Data,
    daemon,
    heading,
    isolated,
    report,
    report_rates,
    timed_pass,
)

import latentd

ROUNDS = 3
JOBS = 8
OVER_LIMIT = 4
BLOCK = 128 << 10
LARGE_BLOCK = 512 << 10
WELL_MIXED = 0.8


def mapped_rate(data, limit):
    """With the better of the kernel's two kinds of read-ahead, and a page cache that is full."""
    rates = []
    for advice in (mmap.MADV_NORMAL, mmap.MADV_RANDOM):
        cold.evict(data.path)
        with data.path.open("rb") as file:
            while file.tell() < limit and file.read(4 << 20):
                pass
        array = data.array()
        array._mmap.madvise(advice)
        source = torch.from_numpy(array).view(torch.bfloat16)
        rates.append(timed_pass(index_select(data, source), data, patience=1).rate)
        del array, source
    return max(rates)


def with_options(load, **options):
    return dataclasses.replace(load, options=load.options | options)


def rates(load, block, data, limit, rounds):
    others = [cold.best_fio(load.folder, block), lambda: mapped_rate(data, limit) if data else 0]
    return cold.beside_the_disk(load, rounds, others)


def mixing_by_block(load):
    found = {}
    with daemon(load.store) as cache:
        for block in (32 << 10 << shift for shift in range(6)):
            with cache.dataset(load.name).rows(**load.options, block=block) as loader:
                found[block] = loader.plan()["mixing"]
    return found


def report_blocks(load, limit, rounds):
    mixing = mixing_by_block(load)
    report(f"Mixing with blocks of {BLOCK >> 10} KiB", f"{mixing[BLOCK]:.2f}")
    largest = max(block for block, value in mixing.items() if value >= WELL_MIXED)
    for block, target in ((largest, 0.9), (LARGE_BLOCK, None)):
        changed = with_options(load, block=block)
        epoch, disk = cold.within(limit, cold.beside_the_disk, changed, rounds)
        measure = f"Blocks of {block >> 10} KiB, mixing {mixing[block]:.2f}, {epoch.cpu:.2f} s/GB"
        report_rates(f"{measure}: over the sequential rate", epoch.rate, disk, at_least=target)


def settled_reads(pid):
    while True:
        before = cold.read_from_disk(pid)
        time.sleep(0.3)
        if cold.read_from_disk(pid) == before:
            return before


def steady_read_ratio(load, width):
    """Over whole windows in the middle of an epoch, so that what is read ahead cancels out."""
    with load.cold() as (pid, make), make() as loader:
        window, marks = load.options["window"] // (2 * width * BATCH), []
        batches = iter(loader)
        for steps in (window, (len(loader) // window - 4) * window):
            for _ in itertools.islice(batches, steps):
                pass
            marks.append((settled_reads(pid), loader.stats()["bytes"]))
        return (marks[1][0] - marks[0][0]) / (marks[1][1] - marks[0][1])


def read_by_jobs(load, count):
    """Each job has its own connection and thread, and takes its epoch as fast as it can."""
    with load.cold() as (pid, make):
        before, loaders = cold.read_from_disk(pid), [make() for _ in range(count)]
        jobs = [threading.Thread(target=lambda it=it: sum(1 for _ in it)) for it in loaders]
        for job in jobs:
            job.start()
        for job in jobs:
            job.join()
        return cold.read_from_disk(pid) - before


def slowest_next(load, rate):
    """In steps of a trainer at this rate, from the middle of an epoch to that of the next."""
    with load.cold() as (pid, make), make() as loader:
        loader.seek(len(loader) // 2)
        batches = itertools.chain(loader, loader)
        next(batches)
        step, slowest = loader.stats()["bytes"] / rate, 0
        settled_reads(pid)
        due = time.perf_counter()
        for _ in range(len(loader)):
            start = time.perf_counter()
            next(batches)
            slowest = max(slowest, time.perf_counter() - start)
            due = max(due, start) + step
            time.sleep(max(due - time.perf_counter(), 0))
        return slowest / step, step


def peer_rate(name, data, group):
    """The limit applies once its format is written."""
    results = []
    with peers.workspace(data, name) as folder:
        for settings, batches in getattr(peers, name)(data, folder):
            cold.evict(folder, data.path)
            cold.join(group)
            results.append((timed_pass(batches, data, patience=peers.PATIENCE).rate, settings))
    return max(results)


def report_headline(epoch, disk, fio, sequential_target):
    report_rates("Over fio's best random reads of its size", epoch.rate, fio, at_least=0.95)
    report_rates("Over the disk's sequential rate", epoch.rate, disk, at_least=sequential_target)
    report("The daemon's CPU seconds for each GB", f"{epoch.cpu:.3f}", epoch.cpu, at_most=0.2)


def report_details(load, limit, epoch):
    report("Its peak memory, rings aside, MiB", f"{epoch.memory:.0f}")
    report("The first batch, ms", f"{epoch.first_batch * 1e3:.0f}")
    ratio = epoch.read_ratio
    report("Bytes read over bytes served, in an epoch", f"{ratio:.3f}", ratio, at_most=1.1)
    stalls = sorted(cold.within(limit, slowest_next, load, 0.8 * epoch.rate) for _ in range(3))
    steps, step = stalls[1]
    report(
        f"Slowest `next()` at 0.8 of its own rate, in steps of {step * 1e3:.1f} ms",
        f"{steps:.2f} (of three runs: {stalls[0][0]:.2f} to {stalls[2][0]:.2f})",
        steps,
        at_most=1,
    )


def report_steady(measure, load, limit, width, **options):
    ratio = cold.within(limit, steady_read_ratio, with_options(load, **options), width)
    report(measure, f"{ratio:.3f}", ratio, at_most=1.1)


def report_sharing(load, limit, width):
    report_steady("The same, for half of the lanes", load, limit, width, mesh=latentd.Mesh((1, 2)))
    # Eight rings of wide batches would take the memory of the window.
    shared = with_options(load, global_batch_size=512)
    one, many = (cold.within(limit, read_by_jobs, shared, count) for count in (1, JOBS))
    report(
        f"Bytes read by {JOBS} jobs over one job's", f"{many / one:.3f}", many / one, at_most=1.2
    )


def run_rows(folder, limit, width, with_peers, quick):
    """Gives each contender's rate."""
    data = Data.make(folder, width, OVER_LIMIT * limit)
    data = dataclasses.replace(data, buffer_bytes=limit // 8)
    heading(f"Cold rows of {width:,}: {data.path.stat().st_size / 1e9:.1f} GB in {limit >> 20} MiB")
    options = {"global_batch_size": BATCH, "window": limit // 4}
    load = cold.Load(folder / "cold", data.name, "rows", options)
    with daemon(load.store) as cache:
        data.write_to(cache)
    epoch, disk, fio, mapped = cold.within(
        limit, rates, load, BLOCK, data, limit, 1 if quick else ROUNDS
    )
    found = {"The disk, in sequence": disk, "latentd": epoch.rate, "index_select": mapped}
    # For rows, that target applies to the block that keeps them well mixed.
    report_headline(epoch, disk, fio, sequential_target=None)
    report_rates("Over a memory map with `index_select`", epoch.rate, mapped, at_least=20)
    if not quick:
        report_blocks(load, limit, ROUNDS)
        report_details(load, limit, epoch)
        report_sharing(load, limit, width)
    shutil.rmtree(load.store)

    for name in ("llamascopium", "sae_lens", "saev") if with_peers else ():
        # The other two store f32, so half of the rows make as many bytes.
        rows = data.rows if name == "llamascopium" else data.rows // (2 * BATCH) * BATCH
        with cold.limited(limit) as group:
            rate, settings = isolated(peer_rate, name, dataclasses.replace(data, rows=rows), group)
        report_rates(f"Over {settings}", epoch.rate, rate, at_least=3)
        found[settings.split()[0]] = rate
    data.path.unlink()
    return found


def run_fields(folder, limit):
    heading("One cold field of eight")
    options = {"global_batch_size": BATCH, "window": limit // 32, "fields": ["3"]}
    load = cold.Load(folder / "cold", "layers", "rows", options)
    part = torch.randn(16, TOKENS, 768).bfloat16()
    with daemon(load.store) as cache, cache.writer(load.name) as writer:
        for _ in range(OVER_LIMIT * limit // (8 * part.nbytes) + 1):
            writer.add_batch({str(layer): part for layer in range(8)})
    report_steady("Bytes read over bytes served", load, limit, 768)
    shutil.rmtree(load.store)


def run_samples(folder, limit, quick, title, block, batch, part):
    """`part` is some samples, which are written over and over."""
    heading(f"Cold samples of {title}")
    load = cold.Load(folder / "cold", "s", "samples", {"batch_size": batch, "window": limit // 8})
    with daemon(load.store) as cache, cache.writer(load.name) as writer:
        for _ in range(OVER_LIMIT * limit // sum(field.nbytes for field in part.values()) + 1):
            writer.add_batch(part)
    epoch, disk, fio, _ = cold.within(
        limit, rates, load, block, None, limit, 1 if quick else ROUNDS
    )
    report_headline(epoch, disk, fio, sequential_target=0.9)
    if not quick:
        report_details(load, limit, epoch)
    shutil.rmtree(load.store)


def draw(found, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.2 * len(found), 2.6), layout="constrained")
    panels = figure.subplots(1, len(found), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (width, each) in zip(panels, found.items(), strict=True):
        colours = ["#1f77b4" if name == "latentd" else "#aaaaaa" for name in each]
        bars = panel.barh(list(each), [rate / 1e9 for rate in each.values()], color=colours)
        panel.bar_label(bars, fmt="%.3g", padding=3)
        panel.set(title=f"Shuffled rows of {width:,}, cold", xlabel="GB/s")
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def run(folder, limit, widths, with_peers, plot, quick):
    found = {width: run_rows(folder, limit, width, with_peers, quick) for width in widths}
    if not quick:
        draw(found, plot)
        run_fields(folder, limit)
    clips = {name: torch.randn(4, *shape).half() for name, shape in SHAPES.items()}
    run_samples(folder, limit, quick, f"Wan's size, {SAMPLE_BYTES / 1e6:.1f} MB", 1 << 20, 1, clips)
    run_samples(
        folder, limit, quick, "32 KiB", BLOCK, 256, {"latent": torch.randn(1024, 4, 64, 64).half()}
    )
