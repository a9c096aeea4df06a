"""Reading and writing a bucket on loopback, behind a proxy that makes it seem far away.

Each node is a daemon with an empty store of its own. Bytes and requests are the proxy's counts.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import random
import shutil
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import made_up
import numpy as np
import remote_peers
from harness import BATCH, Data, daemon, heading, isolated, report, report_rates, sampling_memory
from s3 import BUCKET, Server, obstacle

import latentd

LATENCY, CONNECTION_RATE = 0.03, 90e6
DOWNLOAD_RATE, UPLOAD_RATE = 250e6, 60e6
"""The server shares the cores, and an upload costs it several times as much as a download."""
PIECE, CONNECTIONS = 8 << 20, 32
WIDTH, TOKENS = 768, 1024
FULL_SIZE = 1.6e9
"""A run with less data shrinks its window and its made-up datasets in proportion."""


@dataclasses.dataclass
class Epoch:
    """From one epoch's first batch to the next one's, so that reading ahead cancels out."""

    served: int
    seconds: float
    fetched: int
    requests: int

    @property
    def rate(self):
        """Blocks that stay in memory for the next epoch are no credit to the network."""
        return min(self.served, self.fetched) / self.seconds


class Bench:
    def __init__(self, folder, server, size, with_peers):
        self.folder, self.server, self.size, self.with_peers = folder, server, size, with_peers
        self.scale = min(size / FULL_SIZE, 1)
        self.window = int((512 << 20) * self.scale)
        self.written = set()

    def network(self, total_rate=DOWNLOAD_RATE, **faults):
        return self.server.proxy(
            latency=LATENCY, connection_rate=CONNECTION_RATE, total_rate=total_rate, **faults
        )

    @contextlib.contextmanager
    def node(self):
        with (
            tempfile.TemporaryDirectory(dir=self.folder) as store,
            daemon(Path(store)) as cache,
        ):
            yield cache

    @functools.cached_property
    def data(self):
        """A row's first value is its document's number."""
        data = Data.make(self.folder, WIDTH, self.size)
        np.memmap(data.path, np.int16, "r+", shape=(data.rows, WIDTH))[:, 0] = (
            np.arange(data.rows) // TOKENS
        )
        return dataclasses.replace(data, tokens=TOKENS, buffer_bytes=self.window)

    def samples_of(self, name):
        rows = self.data.array()
        if name == "fields":
            groups = rows[: len(rows) // (16 * TOKENS) * 8 * TOKENS].reshape(-1, 8, TOKENS, WIDTH)
            return ({f"layer{i}": x for i, x in enumerate(group)} for group in groups)
        if name == "small":
            return ({"x": x} for x in rows[: len(rows) // 32 * 16].reshape(-1, 16, WIDTH))
        return ({"x": x} for x in rows.reshape(-1, TOKENS, WIDTH))

    def location(self, name):
        """Written when it is first needed, straight to the server."""
        location = self.server.url(name)
        if name not in self.written:
            layout = "samples" if name in ("samples", "small") else "rows"
            with (
                self.node() as cache,
                cache.writer(
                    location, layout=layout, storage_options=self.server.options
                ) as writer,
            ):
                for sample in self.samples_of(name):
                    writer.add(sample)
            self.written.add(name)
        return location

    def loader(self, cache, proxy, name, cache_size=0, **options):
        dataset = cache.dataset(
            self.location(name), cache_size=cache_size, storage_options=proxy.options
        )
        options |= {"window": self.window, "framework": "numpy"}
        if name in ("samples", "small"):
            return dataset.samples(global_batch_size=8 if name == "samples" else 256, **options)
        return dataset.rows(global_batch_size=BATCH, **options)

    def epochs(self, name, proxy, count=1, nodes=1, jobs=1, settle=True, **options):
        """The last of so many epochs; or with 0, all until the first has ended. All ranks and jobs
        take each step together."""
        self.location(name)
        with contextlib.ExitStack() as stack:
            caches = [stack.enter_context(self.node()) for _ in range(nodes)]
            loaders = [
                stack.enter_context(
                    self.loader(
                        stack.enter_context(latentd.connect(cache.status()["socket"])),
                        proxy,
                        name,
                        mesh=latentd.Mesh(data=(rank, nodes)),
                        **options,
                    )
                )
                for rank, cache in enumerate(caches)
                for _ in range(jobs)
            ]
            streams = [itertools.chain.from_iterable(itertools.repeat(each)) for each in loaders]

            def take(steps):
                served = sum(
                    tensor.nbytes
                    for _ in range(steps)
                    for stream in streams
                    for tensor in next(stream).values()
                )
                now = time.perf_counter()
                if settle:
                    await_silence(proxy)
                return served // jobs, now, proxy.counts(reset=True)

            start = take(1 + (count - 1) * len(loaders[0]))[1] if count else time.perf_counter()
            served, end, counts = take(len(loaders[0]))
        return Epoch(served, end - start, counts["downloaded"], counts["requests"])

    def timed(self, name, **network):
        with self.network(**network) as proxy:
            return self.epochs(name, proxy, settle=False)

    def counted(self, name, **options):
        with self.server.proxy(latency=LATENCY) as proxy:
            return self.epochs(name, proxy, **options)

    def bare_download(self, size):
        """The seconds for so many bytes of the rows' objects, in shuffled ranges."""
        self.location("rows")
        with self.network() as proxy, ThreadPoolExecutor(CONNECTIONS) as pool:
            store = proxy.store("rows")
            ranges = [
                (entry["path"], start, min(start + PIECE, entry["size"]))
                for entry in store.list("data").collect()
                for start in range(0, entry["size"], PIECE)
            ]
            ranges = random.Random(0).sample(ranges, min(-(-size // PIECE), len(ranges)))
            begun = time.perf_counter()
            got = sum(pool.map(lambda r: len(store.get_range(r[0], start=r[1], end=r[2])), ranges))
            return (time.perf_counter() - begun) * size / got

    @functools.cached_property
    def undisturbed(self):
        return self.timed("rows")


def await_silence(proxy):
    before = None
    while (now := proxy.counts()) != before:
        before = now
        time.sleep(0.5)


def rates(bench):
    bare = bench.size / bench.bare_download(bench.size)
    rows, samples = bench.undisturbed, bench.timed("samples")
    report_rates("Shuffled rows, over a bare parallel download", rows.rate, bare, at_least=0.9)
    report_rates("Whole samples, likewise", samples.rate, bare, at_least=0.9)


def uniform_documents(documents, steps):
    draws = np.random.default_rng(0).choice(documents * TOKENS, (steps, BATCH), replace=False)
    return mean_documents(draws // TOKENS)


def mean_documents(batches):
    return statistics.mean(len(np.unique(ids)) for ids in batches)


def beside_peers(bench):
    if not bench.with_peers:
        return
    data = bench.data
    uniform = uniform_documents(data.rows // TOKENS, data.rows // BATCH)
    with bench.node() as cache, bench.loader(cache, bench.server, "rows") as loader:
        ours = mean_documents(batch["x"][:, 0] for batch in itertools.islice(loader, 32))
    report(
        "latentd: rate; mixing", f"{bench.undisturbed.rate / 1e9:.3g} GB/s; {ours / uniform:.2f}"
    )
    best = 0
    for name in remote_peers.PEERS:
        remote_peers.upload(isolated(remote_peers.write, name, data), bench.server.store(name))
        with bench.network() as proxy:
            arguments = (name, data, proxy.url(name), proxy.environment)
            rate, documents, settings = isolated(remote_peers.measure, *arguments)
        report(f"{settings}: rate; mixing", f"{rate / 1e9:.3g} GB/s; {documents / uniform:.2f}")
        best = max(best, rate)
    report_rates("Rows, over the better peer's", bench.undisturbed.rate, best, at_least=5)
    report("The most that the total cap allows", f"{DOWNLOAD_RATE / best:.2f}x")


def make_up(bench, name, samples, tokens, width):
    """Through the server's file interface, which takes small objects for half the CPU time."""
    local, connections = threading.local(), contextlib.ExitStack()

    def put(path, content):
        if not hasattr(local, "filer"):
            local.filer = HTTPConnection("127.0.0.1", bench.server.filer_port)
            connections.callback(local.filer.close)
        local.filer.request("PUT", f"/buckets/{BUCKET}/{name}/{path}", content)
        reply = local.filer.getresponse()
        text = reply.read()
        assert reply.status < 300, text

    with connections:
        return made_up.write(put, samples, tokens, width)


def mixing(bench):
    """The design's settings, on real batches of made-up datasets. Only narrow rows are fetched."""
    for width in (768, 4096):
        name = f"mixing-{width}"
        make_up(bench, name, int(2**40 * bench.scale) // (2 * width * TOKENS), TOKENS, width)
        with bench.node() as cache:
            dataset = cache.dataset(bench.server.url(name), storage_options=bench.server.options)
            with dataset.rows(BATCH, fields=["mark"], framework="numpy") as loader:
                ours = mean_documents(batch.sample_ids for batch in itertools.islice(loader, 512))
            ours /= uniform_documents(len(dataset), 512)
        title = f"Mixing of {bench.scale:.2g} TiB in rows of {width}, with a window of 4 GiB"
        report(title, f"{ours:.3f}", ours, at_least=0.9)


def report_fetches(title, epoch, at_most):
    ratio = epoch.fetched / epoch.served
    report(f"Bytes fetched over the data's: {title}", f"{ratio:.3f}", ratio, at_most=at_most)


def report_requests(title, epoch):
    requests = epoch.requests / epoch.served * 1e9
    report(f"Requests for each GB: {title}", f"{requests:.0f}", requests, at_most=150)


def fetches(bench):
    for name, title, nodes in [
        ("rows", "rows on 1 node", 1),
        ("rows", "rows on 2 nodes", 2),
        ("rows", "rows on 8 nodes", 8),
        ("small", "samples of 24 KiB on 8 nodes", 8),
    ]:
        epoch = bench.counted(name, nodes=nodes, count=2)
        report_fetches(title, epoch, 1.05)
        report_requests(title, epoch)
    # One field fits the window, so only a first epoch fetches anything.
    report_fetches("one field of eight", bench.counted("fields", count=0, fields=["layer3"]), 1.05)
    report_fetches("eight jobs on a node", bench.counted("rows", jobs=8), 1.2)


def default_window(bench):
    """A lane's window then has eight requests, and not one. So much data goes to a folder."""
    location = bench.folder / "large"
    with bench.node() as cache:
        with cache.writer(location) as writer:
            for _ in range(8):
                for sample in bench.samples_of("rows"):
                    writer.add(sample)
        with cache.dataset(location).rows(BATCH, window=8 * bench.window) as loader:
            for _ in loader:
                pass
            counts = cache.show(location)["remote"]
        cache.remove(location)
    requests = counts["requests"] / counts["fetched_bytes"] * 1e9
    title = "Requests for each GB: eight times the rows and the window, from a folder"
    report(title, f"{requests:.0f}", requests, at_most=150)


def first_batch(bench):
    window = bench.bare_download(bench.window)
    with bench.node() as cache, bench.loader(cache, bench.server, "rows") as loader:
        for _ in itertools.islice(loader, len(loader) * 9 // 10):
            pass
        late = loader.state_dict()
    for title, state in {"fresh": None, "at 90% of an epoch": late}.items():
        with bench.network() as proxy, bench.node() as cache:
            start = time.perf_counter()
            with bench.loader(cache, proxy, "rows") as loader:
                if state:
                    loader.load_state_dict(state)
                next(iter(loader))
                seconds = time.perf_counter() - start
        title = f"Seconds to the first batch on an empty node, {title}"
        result = f"{seconds:.2f}; a window takes {window:.2f}"
        report(title, result, seconds, at_most=round(window + 1, 2))


def local_cache(bench):
    epoch = bench.counted("rows", count=2, cache_size=bench.data.path.stat().st_size // 2)
    report_fetches("a second epoch with a cache of half", epoch, 0.55)


def faults(bench):
    bench.location("rows")
    shares = {"unavailable": 0.004, "reset": 0.003, "short": 0.003, "stall": 0.01}
    with bench.network(**shares) as proxy:
        epoch = bench.epochs("rows", proxy, settle=False)
    title = "Rate with 1% of requests failing and 1% stalling for 5 s, over undisturbed"
    report_rates(title, epoch.rate, bench.undisturbed.rate, at_least=0.8)


def copy(bench):
    with bench.network(UPLOAD_RATE) as proxy, bench.node() as cache:
        rows = bench.data.array().reshape(-1, TOKENS, WIDTH)
        rows = rows[: len(rows) // 2]
        with cache.writer("local") as writer:
            for x in rows:
                writer.add({"x": x})
        start = time.perf_counter()
        cache.copy("local", proxy.url("copied"), storage_options=proxy.options, progress=False)
        ours = rows.nbytes / (time.perf_counter() - start)

        store, piece = proxy.store("bare"), os.urandom(PIECE)
        names = [str(number) for number in range(rows.nbytes // 2 // PIECE + 1)]
        start = time.perf_counter()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: store.put(name, piece, use_multipart=False), names))
        bare = len(names) * PIECE / (time.perf_counter() - start)
    report_rates("`copy` to the bucket, over a bare parallel upload", ours, bare, at_least=0.8)


def open_once(socket, location, options):
    """Seconds to open, the MiB that it adds to this process, and seconds to make a loader."""
    with latentd.connect(socket) as cache:
        with sampling_memory(os.getpid(), 0.02) as memory:
            time.sleep(0.1)
            start = time.perf_counter()
            dataset = cache.dataset(location, storage_options=options)
            opened = time.perf_counter()
        dataset.rows(BATCH, fields=["mark"], framework="numpy").close()
        return opened - start, max(memory) - memory[0], time.perf_counter() - opened


def opening(bench):
    samples = int(10_000_000 * bench.scale)
    parts = make_up(bench, "huge", samples, 488, 4096)
    title = f"Seconds to open {samples * 4e-6:.3g} TB, {samples:,} samples in {parts:,} parts"
    with bench.network() as proxy, bench.node() as cache:
        status = cache.status()
        arguments = (status["socket"], proxy.url("huge"), proxy.options)
        before = bench.server.cpu_seconds()
        with sampling_memory(status["pid"], 0.05) as memory:
            first, added, first_loader = isolated(open_once, *arguments)
        server, requests = bench.server.cpu_seconds() - before, proxy.counts()["requests"]
        later, _, later_loader = isolated(open_once, *arguments)
    report(title, f"{first:.1f}", first, at_most=30)
    report("Its requests; the server's CPU seconds for them", f"{requests:,}; {server:.1f}")
    total = (added + max(memory)) / 1024
    report("GiB that it adds to the client and the daemon", f"{total:.2f}", total, at_most=1)
    report("Seconds to open it again, in a new process", f"{later:.2f}", later, at_most=1)
    report("Making its first loader; a later one", f"{first_loader:.1f} s; {later_loader:.1f} s")


MEASURES = {
    "rates": rates,
    "peers": beside_peers,
    "mixing": mixing,
    "fetches": fetches,
    "window": default_window,
    "first": first_batch,
    "cache": local_cache,
    "faults": faults,
    "copy": copy,
    "opening": opening,
}


def run(folder, size, with_peers, measures):
    if reason := obstacle():
        print(f"There is no S3 server, so the remote measurements are skipped: {reason}")
        return
    heading(f"A bucket: {size / 1e9:.2g} GB in rows of {WIDTH}")
    folder = folder / "remote"
    (folder / "server").mkdir(parents=True)
    with Server(folder / "server") as server:
        bench = Bench(folder, server, size, with_peers)
        for name in measures:
            MEASURES[name](bench)
    shutil.rmtree(folder)
