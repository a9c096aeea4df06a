"""Readers beside a writer, a run through a size limit, mixtures and statistics."""

import multiprocessing
import statistics
import time
from itertools import islice

import torch
from bench_write import rate_of, raw_write
from harness import BATCH, TOKENS, Data, daemon, gigabytes, heading, report, report_rates

import latentd

ROUNDS, SECONDS = 5, 2.0
WINDOW = 256 << 20


def write(socket, data, name, rate, going, written, size_limit=None, repeats=None):
    """Adds samples at this rate while `going` is set, or all of the data so many times."""
    torch.set_num_threads(1)
    parts = data.tensor().view(-1, TOKENS, data.width).split(16)
    with latentd.connect(socket).writer(name, size_limit=size_limit) as writer:
        if repeats:
            for part in parts * repeats:
                writer.add_batch({"x": part})
            writer.finish()
            return
        part = parts[0].clone()
        while going.wait():
            start, before = time.perf_counter(), written.value
            while going.is_set():
                writer.add_batch({"x": part})
                written.value += part.nbytes
                if written.value // part.nbytes % 8 == 0:
                    writer.commit()
                time.sleep(max(0, start + (written.value - before) / rate - time.perf_counter()))
            writer.commit()


def read_rate(loader, data):
    """Goes over the first steps again and again, so that a follower never has to wait."""
    start, batches = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        if loader.step:
            loader.set_epoch(loader.epoch + 1)
        batches += sum(1 for _ in islice(loader, data.rows // BATCH * 3 // 4))
    return batches * data.batch_bytes / (time.perf_counter() - start)


def beside_a_writer(cache, data, disk, readers):
    processes = multiprocessing.get_context("spawn")
    going, written = processes.Event(), processes.Value("q")
    dataset = data.write_to(cache, "growing")
    arguments = (cache.status()["socket"], data, "growing", disk / 4, going, written)
    writer = processes.Process(target=write, args=arguments)
    writer.start()
    while not cache.status()["writers"]:
        time.sleep(0.1)
    for label, options in readers.items():
        alone, beside, writes = [], [], []
        with dataset.rows(BATCH, window=WINDOW, **options) as loader:
            read_rate(loader, data)
            for _ in range(ROUNDS):
                alone.append(read_rate(loader, data))
                start, before = time.perf_counter(), written.value
                going.set()
                beside.append(read_rate(loader, data))
                going.clear()
                writes.append((written.value - before) / (time.perf_counter() - start))
                time.sleep(0.5)
        report_rates(
            f"{label} beside a writer, over alone",
            statistics.median(beside),
            statistics.median(alone),
            at_least=0.7,
        )
        report_rates(
            "That writer, over its quarter of the disk",
            statistics.median(writes),
            disk / 4,
            at_least=0.95,
        )
    writer.kill()
    writer.join()
    cache.remove("growing", force=True)


def through_a_limit(cache, data, disk):
    limit, repeats = 4 * WINDOW, 4
    arguments = (cache.status()["socket"], data, "endless", None, None, None, limit, repeats)
    writer = multiprocessing.get_context("spawn").Process(target=write, args=arguments)
    writer.start()
    with cache.dataset("endless", wait=60).rows(BATCH, follow=True, window=WINDOW) as loader:
        start = time.perf_counter()
        size = sum(batch["x"].nbytes for batch in loader)
        rate = size / (time.perf_counter() - start)
    writer.join()
    cache.remove("endless")
    report_rates(f"{size / limit:.0f} times a size limit of 1 GiB, over a raw write", rate, disk)


def mixtures_and_statistics(cache, data):
    dataset = data.write_to(cache, "whole")
    cut = len(dataset) * 7 // 10
    parts = dataset.select(range(cut)), dataset.select(range(cut, len(dataset)))
    with (
        dataset.rows(BATCH) as one,
        latentd.mix(zip(parts, (7, 3), strict=True)).rows(BATCH) as two,
    ):
        rates = [[read_rate(loader, data) for loader in (two, one)] for _ in range(ROUNDS)]
    report_rates("A mixture, over one dataset", *map(statistics.median, zip(*rates, strict=True)))

    def in_pytorch():
        sums = squares = norms = 0
        for rows in data.tensor().split(256):
            rows = rows.double()
            sums, squares = sums + rows.sum(0), squares + rows.square().sum(0)
            norms += rows.norm(dim=1).sum()

    in_pytorch()
    ours = rate_of(lambda: dataset.stats("x"), data)
    report_rates("Statistics, over PyTorch on a memory map", ours, rate_of(in_pytorch, data))
    cache.remove("whole")


def run(cache, folder, size):
    heading("Training while caching, mixtures and statistics")
    data, rates = Data.make(folder, 768, size), []
    for _ in range(3):
        rates.append(rate_of(lambda: raw_write(data), data))
        (folder / "raw").unlink()
    disk = statistics.median(rates)
    report("A raw write and fsync", gigabytes(disk))
    beside_a_writer(cache, data, disk, {"A warm reader": {}, "A follower": {"follow": True}})
    with daemon(folder / "direct", "--page-cache=0") as direct:
        beside_a_writer(direct, data, disk, {"A reader from disk": {}})
    through_a_limit(cache, data, disk)
    mixtures_and_statistics(cache, data)
    data.path.unlink()
