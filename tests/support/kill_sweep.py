"""Kills the daemon, writers and trainers at random points, and checks what comes of it.

    python tests/support/kill_sweep.py [--seed 0] [--kills 1000]

Each round has new datasets and 40 kills, the last of which take everything. What a writer's life
leaves must be exactly the result of some first part of its calls, which includes all that it had
flushed. Trainers resume from their last saved state, and each batch must be the one that an
undisturbed loader gives at that count. One of them follows a producer with a size limit.

The seed fixes the data, the victims and how much work comes before each kill; the scheduler picks
the instruction.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import os
import random
import select
import signal
import subprocess
import tempfile
import time
import traceback
import warnings
import zlib
from pathlib import Path

import numpy as np
from support import PROGRAMS, same_bits, wait_until

import latentd

ROUND = 40
PATIENCE = 120
KEYS_PER_LIFE = 1_000_000
LOADERS = {
    "rows": lambda data, **options: data.rows(64, window=1 << 18, **options),
    "samples": lambda data, **options: data.samples(4, pad=["id", "x"], **options),
    "packs": lambda data, **options: data.packs(100, by="id", **options),
}


def sample(life, call):
    """A few are larger than half a writer's ring, and so go through in pieces."""
    rng = np.random.default_rng([life, call])
    rows = 9000 if rng.random() < 0.02 else rng.integers(0, 300)
    return {"id": np.arange(rows) + call, "x": rng.integers(0, 2**32, (rows, 128), np.uint32)}


def change(call):
    """What a writer with keys does in this call, and to which of its keys."""
    return {5: ("replace", call - 3), 6: ("remove", call - 5)}.get(call % 7, ("add", call))


def connect(socket):
    def attempt():
        with contextlib.suppress(latentd.UnavailableError):
            return [latentd.connect(socket=socket, timeout=PATIENCE)]

    return wait_until(attempt, PATIENCE)[0]


def add_automatically(writer, life, call):
    """It is refused until the daemon is done with the writer of the last life."""
    try:
        writer.add(sample(life, call), meta=[life, call])
    except latentd.ConflictError as error:
        if "need the only writer" not in str(error):
            raise
        return False
    return True


def write(cache, tell, name, life):
    rng, writer = random.Random(life), cache.writer(name)
    for call in itertools.count():
        action, key = change(call)
        if name == "automatic":
            wait_until(functools.partial(add_automatically, writer, life, call), PATIENCE)
        elif action == "remove":
            writer.remove(life * KEYS_PER_LIFE + key)
        else:
            getattr(writer, action)(sample(life, call), life * KEYS_PER_LIFE + key, [life, call])
        if flushes := rng.random() < 0.2:
            rng.choice([writer.flush, writer.flush, writer.commit])()
        tell(life, call + 1, flushes)


def wide_sample(key):
    ids = key * 100 + np.arange(20 + key * 7 % 50)
    return {"id": ids, "x": np.repeat(ids[:, None], 1024, axis=1)}


def produce(cache, tell, name):
    writer = cache.writer(name, size_limit=32 << 20)
    for key in itertools.count(writer.next_key):
        writer.add(wide_sample(key), key)
        if key % 4 == 0:
            writer.flush()
        tell()


def follow(dataset, seed, **options):
    options |= {"window": 2 << 20, "seed": seed, "framework": "numpy"}
    return dataset.rows(128, follow=True, **options)


def train_behind(cache, tell, name, seed, count, state):
    warnings.simplefilter("ignore", latentd.DataWarning)  # The producer may be dead just now.
    loader = follow(cache.dataset(name, wait=PATIENCE), seed, cursor="job", keep=4)
    if state:
        loader.load_state_dict(state)
    for batch in loader:
        assert (batch["x"] == batch["id"][:, None]).all()
        count += 1
        tell(
            count,
            zlib.crc32(batch["id"].tobytes()),
            loader.state_dict() if count % 3 == 0 else None,
        )


def checksum(batch):
    return zlib.crc32(batch.sample_ids.tobytes() + batch["id"].tobytes() + batch["x"].tobytes())


def batches(cache, kind, seed, state=None):
    with LOADERS[kind](cache.dataset("training"), seed=seed, framework="numpy") as loader:
        if state:
            loader.load_state_dict(state)
        while True:
            for batch in loader:
                yield loader, batch


def train(cache, tell, kind, seed, count, state):
    rng = random.Random(count)
    for loader, batch in batches(cache, kind, seed, state):
        time.sleep(0.002)  # A batch must outlive a daemon that dies while it is in use.
        count += 1
        tell(count, checksum(batch), loader.state_dict() if rng.random() < 0.3 else None)


class Worker:
    """A forked process that reports in lines, each of which a pipe takes whole or not at all."""

    def __init__(self, sweep, name):
        self.sweep, self.name, self.heard = sweep, name, 0

    def start(self):
        self.pipe, end = os.pipe()
        self.rest = b""
        work, *arguments = self.job()
        if (pid := os.fork()) == 0:
            try:
                os.close(self.pipe)
                tell = lambda *words: os.write(end, json.dumps(words).encode() + b"\n")  # noqa: E731
                work(connect(self.sweep.socket), tell, self.name, *arguments)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        self.pid = pid
        os.close(end)

    def listen(self):
        got = os.read(self.pipe, 1 << 16)
        *lines, self.rest = (self.rest + got).split(b"\n")
        for line in lines:
            self.heard += 1
            self.note(*json.loads(line))
        return bool(got)

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        status, self.pid = os.waitpid(self.pid, 0)[1], None
        while self.listen():
            pass
        os.close(self.pipe)
        assert status == signal.SIGKILL, f"the worker on '{self.name}' failed by itself"


class Writer(Worker):
    role = "writer"

    def job(self):
        return write, next(self.sweep.lives)

    def note(self, life, calls, flushed):
        before = self.sweep.progress.get((self.name, life), (0, 0))[0]
        self.sweep.progress[self.name, life] = (calls if flushed else before, calls)


class Trainer(Worker):
    role = "trainer"

    def __init__(self, sweep, name):
        super().__init__(sweep, name)
        self.seed, self.saved, self.seen = sweep.rng.randrange(2**32), (0, None), []

    def job(self):
        return train, self.seed, *self.saved

    def note(self, count, value, state):
        self.seen.append((count, value))
        if state:
            self.saved = (count, state)

    def undisturbed(self, cache, count):
        with contextlib.closing(batches(cache, self.name, self.seed)) as stream:
            return [checksum(batch) for _, batch in itertools.islice(stream, count)]

    def check(self, cache):
        due = self.undisturbed(cache, max(self.seen)[0])
        for count, value in self.seen:
            assert value == due[count - 1], f"batch {count} of {self.name} is not the one due"


class Producer(Worker):
    role = "writer"

    def job(self):
        return (produce,)

    def note(self):
        pass


class Follower(Trainer):
    def job(self):
        return train_behind, self.seed, *self.saved

    def undisturbed(self, cache, count):
        """The same log, with all of it kept."""
        with cache.writer(self.name) as writer:
            keys = writer.next_key
        assert cache.verify(self.name)["ok"], cache.verify(self.name)
        self.sweep.totals["samples dropped for room"] += keys - len(cache.dataset(self.name))
        with cache.writer("whole") as writer:
            for key in range(keys):
                writer.add(wide_sample(key), key)
            writer.finish()
        with follow(cache.dataset("whole"), self.seed) as loader:
            due = [zlib.crc32(batch["id"].tobytes()) for batch in itertools.islice(loader, count)]
        cache.remove("whole")
        cache.remove(self.name)
        return due


class Service:
    """Nobody waits for it to be ready, so it can die while it starts."""

    role = "daemon"

    def __init__(self, sweep):
        self.sweep = sweep

    def start(self):
        folder, cached = self.sweep.folder, self.sweep.rng.choice(["0", "1G"])
        flags = ["--store", folder / "store", "--socket", self.sweep.socket, "--memory=64M"]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [PROGRAMS / "latentd", *flags, f"--page-cache={cached}"], stderr=log
            )
        self.pid = self.process.pid

    def kill(self):
        self.process.kill()
        self.pid = None
        assert self.process.wait() == -signal.SIGKILL, (self.sweep.folder / "log").read_text()


class Sweep:
    def __init__(self, folder, seed):
        self.folder, self.socket, self.rng = folder, folder / "socket", random.Random(seed)
        self.lives = itertools.count(self.rng.randrange(2**32))
        self.daemon, self.workers, self.progress = Service(self), [], {}
        self.totals = collections.Counter()

    def run(self, kills):
        self.daemon.start()
        try:
            with connect(self.socket) as cache, cache.writer("training") as writer:
                for key in range(150):
                    ids = key * 100 + np.arange(self.rng.randint(1, 40))
                    writer.add({"id": ids, "x": np.outer(ids, np.arange(256))}, key)
            for _ in range(-(-kills // ROUND)):
                self.play_round()
        finally:
            for process in [*self.workers, self.daemon]:
                if getattr(process, "pid", None):
                    os.kill(process.pid, signal.SIGKILL)
                    os.waitpid(process.pid, 0)
        return self.totals

    def await_reports(self, worker, count):
        goal, deadline = worker.heard + count, time.monotonic() + PATIENCE
        pipes = {each.pipe: each for each in self.workers}
        while worker.heard < goal:
            assert time.monotonic() < deadline, f"the worker on '{worker.name}' is stuck"
            for pipe in select.select(list(pipes), [], [], 1)[0]:
                assert pipes[pipe].listen(), f"the worker on '{pipes[pipe].name}' failed by itself"

    def kill(self, victim):
        victim.kill()
        self.totals[f"kills of a {victim.role}"] += 1

    def play_round(self):
        rng, self.progress = self.rng, {}
        writers = [Writer(self, name) for name in ["keyed", "keyed", "automatic"]]
        trainers = [Trainer(self, kind) for kind in LOADERS] + [Follower(self, "limited")]
        self.workers = [*writers, Producer(self, "limited"), *trainers]
        for worker in self.workers:
            worker.start()
        for _ in range(ROUND - len(self.workers) - 1):
            self.await_reports(rng.choice(self.workers), rng.randrange(6))
            time.sleep(rng.random() * 0.004)
            victim = self.daemon if rng.random() < 0.6 else rng.choice(self.workers)
            self.kill(victim)
            victim.start()
        for worker in self.workers:
            self.await_reports(worker, 1)
        for victim in rng.sample([*self.workers, self.daemon], len(self.workers) + 1):
            self.kill(victim)
        self.daemon.start()
        with connect(self.socket) as cache:
            for name in ["keyed", "automatic"]:
                self.check_dataset(cache, name)
            for trainer in trainers:
                trainer.check(cache)
                self.totals["batches"] += len(trainer.seen)

    def check_dataset(self, cache, name):
        with cache.writer(name) as writer:
            writer.commit()
        assert cache.verify(name)["ok"], cache.verify(name)
        dataset, found = cache.dataset(name), collections.defaultdict(list)
        for key in dataset.keys():
            life, call = dataset.meta(key)
            stored, due = dataset.read(key, "numpy"), sample(life, call)
            assert all(same_bits(stored[f], due[f]) for f in due), f"{key} is torn"
            found[life].append(call if name == "automatic" else (key - life * KEYS_PER_LIFE, call))
            self.totals["samples"] += 1
        for life in {*found, *(life for other, life in self.progress if other == name)}:
            flushed, told = self.progress.get((name, life), (0, 0))
            # The call after the last that it told of may have been made too.
            allowed = [outcome(name, calls) for calls in range(flushed, told + 2)]
            assert found[life] in allowed, f"{flushed} calls on '{name}' left {found[life]}"
            self.totals["flushed calls"] += flushed
        cache.remove(name)


def outcome(name, calls):
    if name == "automatic":
        return list(range(calls))
    state = {}
    for call in range(calls):
        action, key = change(call)
        state[key] = None if action == "remove" else call
    return sorted(item for item in state.items() if item[1] is not None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=1000, help=f"rounded up to {ROUND}s")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="latentd-kills-") as folder:
        totals = Sweep(Path(folder), options.seed).run(options.kills)
    print(json.dumps(totals, sort_keys=True))


if __name__ == "__main__":
    main()
