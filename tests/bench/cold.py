"""Running under a memory limit, from an empty page cache, beside the disk's own rate."""

import contextlib
import itertools
import json
import os
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from harness import daemon, isolated, program_output, sampling_memory

CGROUPS = Path("/sys/fs/cgroup")
SEQUENTIAL = [("direct", 4 << 20, 1), ("direct", 1 << 20, 8), ("buffered", 1 << 20, 1)]
URING = "--ioengine=io_uring --fixedbufs --registerfiles"
FIO = [
    "--ioengine=psync --numjobs=32 --thread",
    f"{URING} --iodepth=32",
    f"{URING} --iodepth=64 --iodepth_batch_submit=16 --iodepth_batch_complete_max=64",
    f"{URING} --iodepth=32 --numjobs=2 --thread",
]


def parent_group():
    """Where a cgroup with a memory limit can be made, and the name of that limit."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for _, controllers, path in lines:
        if "memory" in controllers.split(","):
            return CGROUPS / "memory" / path.lstrip("/"), "memory.limit_in_bytes"
    own = CGROUPS / lines[-1][2].lstrip("/")
    for group in [own, *own.parents]:
        if "memory" in (group / "cgroup.subtree_control").read_text().split():
            return group, "memory.max"
    raise OSError("no cgroup hands out the memory controller")


@contextlib.contextmanager
def limited(size):
    parent, setting = parent_group()
    group = parent / f"latentd-bench-{os.getpid()}"
    group.mkdir()
    try:
        (group / setting).write_text(str(size))
        yield group
    finally:
        while (group / "cgroup.procs").read_text():
            time.sleep(0.1)
        group.rmdir()


def obstacle():
    try:
        with limited(1 << 30):
            return None
    except OSError as error:
        return str(error)


def join(group):
    (group / "cgroup.procs").write_text("0")


def joined(group, function, *arguments):
    join(group)
    return function(*arguments)


def within(limit, function, *arguments):
    """Runs in a new process, which has this much memory together with all that it starts."""
    with limited(limit) as group:
        return isolated(joined, group, function, *arguments)


def evict(*paths):
    os.sync()
    for path in paths:
        for each in path.rglob("*") if path.is_dir() else [path]:
            if each.is_file():
                with each.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def best_sequential(folder):
    """A function that measures the sequential rate, by the method that is fastest here."""

    def rate(method, block, threads):
        evict(folder)
        files = sorted(folder.glob("segment-*"))
        return program_output("disk_limit", method, block, threads, *files)[0]

    best = max(SEQUENTIAL, key=lambda way: rate(*way))
    return lambda: rate(*best)


def best_fio(folder, block):
    """A function that measures random direct reads of this size, with fio's fastest settings."""
    files = [path.name for path in sorted(folder.glob("segment-*")) if path.stat().st_size > 1e8]

    def rate(settings, seconds):
        command = f"""fio --name=random --rw=randread --readonly --direct=1 --bs={block} {settings}
            --filename={":".join(files)} --file_service_type=random --randrepeat=0 --time_based
            --runtime={seconds} --group_reporting --output-format=json"""
        result = subprocess.run(command.split(), cwd=folder, capture_output=True, text=True)
        # io_uring may be forbidden here.
        return 0 if result.returncode else json.loads(result.stdout)["jobs"][0]["read"]["bw_bytes"]

    best = max(FIO, key=lambda settings: rate(settings, 1))
    return lambda: rate(best, 2)


def read_from_disk(pid):
    """As the kernel counts it."""
    lines = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
    return int(lines["read_bytes"])


def cpu_seconds(pid):
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class Load:
    """A loader on a stored dataset."""

    store: Path
    name: str
    kind: str
    options: dict
    joined: str | None = None
    """A dataset to join it with."""

    @property
    def folder(self):
        return self.store / "datasets" / self.name

    @contextlib.contextmanager
    def cold(self):
        """Yields the daemon's process id, and a function that makes the loader."""
        evict(self.store)
        with daemon(self.store) as cache:
            dataset = cache.dataset(self.name)
            make = getattr(
                dataset.join(cache.dataset(self.joined)) if self.joined else dataset, self.kind
            )
            yield cache.status()["pid"], lambda: make(framework="numpy", **self.options)


@dataclass(frozen=True)
class Epoch:
    rate: float
    read_ratio: float
    cpu: float
    """The daemon's seconds for each GB."""
    memory: float
    """Its peak in MiB, rings aside."""
    opening: float
    first_batch: float


def take(batches, count, patience):
    deadline = time.perf_counter() + patience
    for _ in itertools.islice(batches, count):
        if time.perf_counter() > deadline:
            break


def one_epoch(load, patience=float("inf")):
    """The rate leaves out its first eighth, which fills the window as a long run does once."""
    with load.cold() as (pid, make), sampling_memory(pid, 0.05) as memory:
        asked = time.perf_counter()
        with make() as loader:

            def reading():
                return time.perf_counter(), loader.stats()["bytes"], cpu_seconds(pid)

            read, opened, batches = read_from_disk(pid), time.perf_counter(), iter(loader)
            next(batches)
            first = time.perf_counter()
            take(batches, len(loader) // 8, patience)
            start = reading()
            take(batches, None, patience)
            seconds, size, cpu = (now - then for now, then in zip(reading(), start, strict=True))
            return Epoch(
                size / seconds,
                (read_from_disk(pid) - read) / loader.stats()["bytes"],
                cpu / size * 1e9,
                max(memory, default=0),
                opened - asked,
                first - opened,
            )


def beside_the_disk(load, rounds, others=(), patience=float("inf")):
    """Takes turns. Gives the medians of the epochs, the disk's rate, and the others' results."""
    others = [best_sequential(load.folder), *others]
    runs = [(one_epoch(load, patience), *(other() for other in others)) for _ in range(rounds)]
    epochs, *results = zip(*runs, strict=True)
    columns = zip(*(vars(epoch).values() for epoch in epochs), strict=True)
    return Epoch(*map(statistics.median, columns)), *map(statistics.median, results)
