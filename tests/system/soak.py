"""Clients come and go against one daemon, whose memory and descriptors must stay flat, and whose
`status` must stay quick. It exits with 1 if they do not."""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import latentd

DAEMON = Path(latentd.__file__).parent / "bin/latentd"
MIB = 1 << 20
PROCESSES = 8
SAMPLES, WIDTH = 256, 64
STATUS_PERIOD = 0.1
# What the last third's median may exceed the middle third's by: a share of it, and an amount. The
# number of clients varies from moment to moment, and so do these.
DRIFT = {"memory_mib": (0.1, 4), "descriptors": (0.1, 16), "maps": (0.1, 32)}


def sample(key):
    return {"x": np.full((8 + key % 4 * 8, WIDTH), key, np.float32)}


def write(cache, rng, pause):
    """Its dataset is shared with other writers, and has a bounded number of keys."""
    writer = cache.writer(f"scratch-{rng.randrange(8)}")
    while pause():
        key = rng.randrange(SAMPLES)
        writer.replace(sample(key), key)
    if rng.random() < 0.25:
        writer.commit()


def load(cache, rng, pause):
    dataset = cache.dataset("data")
    options = {"seed": rng.randrange(1 << 30), "framework": "numpy"}
    loader = rng.choice(
        [
            lambda: dataset.rows(64, **options),
            lambda: dataset.samples(2, **options),
            lambda: dataset.packs(max_tokens=128, by="x", **options),
        ]
    )()
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        assert set(np.unique(batch["x"])) == set(np.unique(batch.sample_ids)), "a wrong batch"
        if not pause():
            break


def read(cache, rng, pause):
    dataset = cache.dataset("data")
    while pause():
        key = rng.randrange(SAMPLES)
        assert np.array_equal(dataset.read(key, "numpy")["x"], sample(key)["x"]), "a wrong sample"


def visit(socket, rng, stay):
    leave_at = time.monotonic() + rng.uniform(0.2, 1.8) * stay

    def pause():
        time.sleep(rng.uniform(0.05, 0.2) * stay)
        return time.monotonic() < leave_at

    with latentd.connect(socket=socket) as cache:
        rng.choice([write, load, load, load, read])(cache, rng, pause)


def keep_visiting(socket, seed, stay, visits):
    rng = random.Random(seed)
    time.sleep(rng.uniform(0, stay / 2))
    while True:
        visit(socket, rng, stay)
        os.write(visits, b".")


def run_clients(socket, seed, count, stay, visits):
    """Runs until it is killed. An error in any client ends it with status 1."""
    first = threading.Lock()

    def fail(failure):
        with first:
            sys.excepthook(*failure[:3])
            os._exit(1)

    threading.excepthook = fail
    fd = os.open(visits, os.O_WRONLY | os.O_APPEND)
    for index in range(count):
        arguments = (socket, f"{seed}/{index}", stay, fd)
        threading.Thread(target=keep_visiting, args=arguments, daemon=True).start()
    multiprocessing.parent_process().join()


def measure(pid):
    folder = Path(f"/proc/{pid}")
    fields = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
    return {
        "memory_mib": int(fields["RssAnon"].split()[0]) / 1024,
        "descriptors": len(os.listdir(folder / "fd")),
        "maps": (folder / "maps").read_bytes().count(b"\n"),
        "threads": int(fields["Threads"]),
    }


def count_job_threads(pid):
    count = 0
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            count += (thread / "comm").read_text() == "latentd-job\n"
    return count


def watch(cache, pid, options, start_process):
    """Kills one process of clients after another, and records the daemon meanwhile."""
    processes = [start_process(seed) for seed in range(PROCESSES)]
    records, killed, started = [], 0, time.monotonic()
    try:
        while (now := time.monotonic() - started) < options.seconds:
            assert all(process.is_alive() for process in processes), "a client failed"
            if now > (killed + 1) * options.stay:
                processes[killed % PROCESSES].kill()
                processes[killed % PROCESSES].join()
                processes[killed % PROCESSES] = start_process(PROCESSES + killed)
                killed += 1
            asked = time.perf_counter()
            status = cache.status()
            record = {"status_ms": 1000 * (time.perf_counter() - asked), "seconds": now}
            record["connections"] = sum(client["connections"] for client in status["clients"])
            record["budget_mib"] = status["memory"]["used_bytes"] / MIB
            records.append(record | measure(pid))
            time.sleep(STATUS_PERIOD)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return records, killed


def thirds(records, name):
    ends = [len(records) * third // 3 for third in range(4)]
    return [statistics.median(r[name] for r in records[a:b]) for a, b in itertools.pairwise(ends)]


def judge(records, options):
    """Prints the figures, and gives the faults. The first third is for warming up."""
    print(f"{'median by third':16} {'first':>9} {'middle':>9} {'last':>9} {'most':>9}")
    for name in [name for name in records[0] if name != "seconds"]:
        figures = [*thirds(records, name), max(record[name] for record in records)]
        print(f"{name:16}", *(f"{figure:9.1f}" for figure in figures))
    for name, (share, amount) in DRIFT.items():
        _, middle, last = thirds(records, name)
        if options.seconds >= 6 * options.stay and last > middle * (1 + share) + amount:
            yield f"{name} grew from {middle:.0f} to {last:.0f}"
    slow = [record for record in records if record["status_ms"] > options.status_ms]
    if slow:
        yield f"{len(slow)} of {len(records)} calls of status took over {options.status_ms:g} ms"


def left_over(cache, pid, before):
    """What the daemon still holds for clients that have gone."""
    status = cache.status()
    held = {
        "bytes of the budget": status["memory"]["used_bytes"],
        "connections": sum(client["connections"] for client in status["clients"]) - 1,
        "rings": Path(f"/proc/{pid}/maps").read_bytes().count(b"/memfd:"),
        "threads for requests": count_job_threads(pid) - 1,
        "descriptors": measure(pid)["descriptors"] - before["descriptors"],
    }
    return [f"{count} {name} are left over" for name, count in held.items() if count > 0]


def soak(folder, pid, options):
    socket, visits = folder / "latentd.sock", folder / "visits"
    visits.touch()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["numpy", "latentd"])

    def start_process(seed):
        arguments = (socket, seed, -(-options.clients // PROCESSES), options.stay, visits)
        process = context.Process(target=run_clients, args=arguments)
        process.start()
        return process

    with latentd.connect(socket=socket, timeout=20) as cache:
        before = measure(pid)
        with cache.writer("data") as writer:
            for key in range(SAMPLES):
                writer.add(sample(key), key)
        records, killed = watch(cache, pid, options, start_process)
        print(f"{visits.stat().st_size} visits ended, and {killed} processes were killed.")
        faults = list(judge(records, options))
        for name in cache.status()["datasets"]:
            wait_for(lambda name=name["name"]: remove(cache, name))
        wait_for(lambda: not left_over(cache, pid, before))
        print("At the start:", before, "\nAt the end:  ", measure(pid))
        if options.csv:
            rows = [records[0].keys(), *(record.values() for record in records)]
            options.csv.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        return faults + left_over(cache, pid, before)


def remove(cache, name):
    """An open dataset keeps descriptors, which would hide leaked ones."""
    with contextlib.suppress(latentd.BusyError):
        cache.remove(name)
        return True
    return False


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--stay", type=float, default=10, help="a visit's mean seconds")
    parser.add_argument("--status-ms", type=float, default=100, help="inf for no limit")
    parser.add_argument("--folder", help="where to put the store; default: a temporary folder")
    parser.add_argument("--csv", type=Path, help="where to write every record")
    parser.add_argument("--daemon", default=DAEMON, help="another build, as with a sanitizer")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name)
        command = [options.daemon, "--store", folder, "--memory=8G"]
        with (folder / "log").open("w") as log:
            daemon = subprocess.Popen([*command, "--socket", folder / "latentd.sock"], stderr=log)
        try:
            wait_for(lambda: "serves" in (folder / "log").read_text())
            faults = soak(folder, daemon.pid, options)
        finally:
            daemon.terminate()
            daemon.wait()
            lines = (folder / "log").read_text().splitlines()
            print(f"The daemon exited with {daemon.returncode}, and logged {len(lines)} lines.")
            if daemon.returncode:
                print(*lines[-100:], sep="\n")
    faults += [f"the daemon exited with {daemon.returncode}"] if daemon.returncode else []
    print("Failed: " + "; ".join(faults) if faults else "Passed.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
