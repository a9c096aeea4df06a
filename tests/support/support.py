"""What the tests share: a real daemon, real commands, and small datasets."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import latentd

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(latentd.__file__).parent / "bin"


def wait_until(condition, seconds=20, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return result


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def kill_descendants(since):
    """Kills this process's children that began after a time of CLOCK_BOOTTIME, and all theirs."""
    parents, first_tick = {}, int(since * os.sysconf("SC_CLK_TCK"))
    for stat in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (stat / "stat").read_bytes().rpartition(b")")[2].split()
            if int(words[19]) >= first_tick:
                parents[int(stat.name)] = int(words[1])
    family = [os.getpid()]
    for member in family:
        family.extend(pid for pid, parent in parents.items() if parent == member)
    for pid in family[1:]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def stop_embedded(store):
    with latentd.connect(store=store) as cache:
        pid = cache.status()["pid"]
    os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not is_alive(pid))


def cpu_seconds(pid):
    """Of every thread, to the nanosecond."""
    return (
        sum(int(f.read_text().split()[0]) for f in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        / 1e9
    )


class Daemon:
    def __init__(self, folder, *flags, prefix=()):
        self.store, self.socket, self.log = folder / "store", folder / "socket", folder / "log"
        self.flags, self.prefix = flags, prefix
        folder.mkdir(parents=True, exist_ok=True)
        self.start()

    def start(self):
        command = [
            *self.prefix,
            PROGRAMS / "latentd",
            "--store",
            self.store,
            "--socket",
            self.socket,
        ]
        with self.log.open("a") as log:
            self.process = subprocess.Popen([*command, *self.flags], stderr=log)
        wait_until(self._answers)

    def _answers(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            with self.connect() as cache:
                self.pid = cache.status()["pid"]
        except latentd.UnavailableError:
            return False
        return True

    def connect(self, **options):
        return latentd.connect(socket=self.socket, **options)

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        self.process.wait()

    def stop(self):
        if self.process.poll() is None:
            os.kill(self.pid, signal.SIGCONT)
            os.kill(self.pid, signal.SIGTERM)
        try:
            return self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.kill()
            raise

    def restart(self):
        self.kill()
        self.start()

    def ctl(self, *arguments):
        return latentctl("--socket", self.socket, *arguments)

    def report(self, *arguments):
        return json.loads(self.ctl(*arguments, "--json").stdout)

    def segments(self, name):
        return sorted((self.store / "datasets" / name).glob("segment-*"))


def run(*command, check=True, **options):
    result = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, **options
    )
    assert not check or result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result


def preloading(folder, source):
    """A daemon's prefix, which puts this C code's functions in place of its libraries'."""
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "preloaded.so", input=source)
    return "env", f"LD_PRELOAD={folder / 'preloaded.so'}"


def latentctl(*arguments):
    return run(PROGRAMS / "latentctl", *arguments, check=False)


def python(code, *arguments, **options):
    return run(sys.executable, "-c", code, *arguments, **options)


def torchrun(ranks, script, *arguments, **options):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={ranks}",
    ]
    return run(*launcher, script, *arguments, **options)


def numbered_sample(key, rows=10, width=8):
    """Row r of sample k has the id k * rows + r, and x holds that id in every column."""
    ids = np.arange(key * rows, (key + 1) * rows)
    return {"id": ids, "x": np.repeat(ids[:, None], width, axis=1).astype(np.float32)}


def write_numbered(cache, name="numbers", keys=range(100), rows=10, width=8):
    with cache.writer(name) as writer:
        for key in keys:
            writer.add(numbered_sample(key, rows, width), key=key)
    return cache.dataset(name)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(lists):
    return [item for items in lists for item in items]


def same_bits(a, b):
    a, b = np.asarray(a), np.asarray(b)
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


DTYPES = [
    np.dtype(name)
    for name in ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
]
DTYPES += [
    np.dtype(getattr(ml_dtypes, name)) for name in ["bfloat16", "float8_e4m3fn", "float8_e5m2"]
]


def random_bits(rng, shape, dtype):
    size = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    return (
        rng.integers(0, 2 if dtype.kind == "b" else 256, size, dtype=np.uint8)
        .view(dtype)
        .reshape(shape)
    )


def flip_byte_after(path, marker):
    with path.open("r+b") as file:
        at = file.read().index(marker)
        file.seek(at)
        file.write(bytes([marker[0] ^ 1]))


JOBS = Path(__file__).parent / "jobs"


def job_environment(daemon):
    return os.environ | {"LATENTD_SOCKET": str(daemon.socket), "OMP_NUM_THREADS": "1"}


def job_results(folder, ranks):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def joined(shares):
    """Global batches, from each data rank's list of batches."""
    return [flat(step) for step in zip(*shares, strict=True)]
