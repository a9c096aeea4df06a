"""Kills the writers, fetchers, daemons and trainers of locations, and checks what comes of it.

    python tests/support/location_sweep.py [--seed 0] [--kills 200] [--folder]

Each round has new locations in a bucket, two new nodes, and 20 kills. Whatever is killed starts
again on either node. At the end a third, empty node reads it all. What a writer's life leaves must
be exactly the result of some first part of its calls, which includes all that it had committed.
Trainers resume from their last saved state, and each batch must be the one that an undisturbed
loader gives at that count. One of them follows a producer. kill_sweep.py does this for one node.
"""

import argparse
import collections
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import kill_sweep
import numpy as np
from kill_sweep import KEYS_PER_LIFE, LOADERS, PATIENCE, change, checksum, connect, outcome, sample
from s3 import Server
from support import Daemon, same_bits, wait_until

import latentd

ROUND = 20
NODE = "LOCATION_SWEEP_NODE"


def rest(steps):
    """A worker slows down with age, which leaves the cores to those that have just started."""
    time.sleep(0.01 * steps)


def write(cache, tell, location, life):
    rng, writer = random.Random(life), cache.writer(location)
    for call in itertools.count():
        action, key = change(call)
        if action == "remove":
            writer.remove(life * KEYS_PER_LIFE + key)
        else:
            getattr(writer, action)(sample(life, call), life * KEYS_PER_LIFE + key, [life, call])
        if commits := rng.random() < 0.3:
            writer.commit()
        elif rng.random() < 0.2:
            writer.flush()
        tell(life, call + 1, commits)
        rest(call)


def small_sample(key):
    ids = key * 100 + np.arange(1 + key * 7 % 40)
    return {"id": ids, "x": np.outer(ids, np.arange(256))}


def produce(cache, tell, location, life):
    writer = cache.writer(location)
    for key in itertools.count(life * KEYS_PER_LIFE):
        writer.add(small_sample(key), key)
        if key % 16 == 15:
            writer.commit()
            tell()
            rest(key % KEYS_PER_LIFE)


def batches(cache, location, kind, seed, state=None, cache_size=0):
    dataset = cache.dataset(location, cache_size=cache_size, wait=PATIENCE)
    if kind == "follower":
        loader = dataset.rows(64, follow=True, window=1 << 18, seed=seed, framework="numpy")
    else:
        loader = LOADERS[kind](dataset, seed=seed, framework="numpy")
    with loader:
        if state:
            loader.load_state_dict(state)
        while True:
            for batch in loader:
                yield loader, batch


def train(cache, tell, location, kind, seed, count, state, cache_size):
    rng = random.Random(count)
    for step, (loader, batch) in enumerate(batches(cache, location, kind, seed, state, cache_size)):
        rest(step)
        count += 1
        tell(count, checksum(batch), loader.state_dict() if rng.random() < 0.3 else None)


class Node(kill_sweep.Service):
    """A daemon, and what the processes on its node need to know."""

    def __init__(self, folder, rng, cache_size=0):
        super().__init__(self)
        self.folder, self.socket, self.rng = folder, folder / "socket", rng
        self.cache_size = cache_size
        folder.mkdir()


class Fetchers:
    """They inherit a variable that names their node. Their clients start them again."""

    role = "fetcher"

    def __init__(self, nodes, rng):
        self.marks, self.rng = {f"{NODE}={node.folder}".encode() for node in nodes}, rng

    def running(self):
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if b"\0latentd._remote.fetcher\0" in (process / "cmdline").read_bytes() and (
                    self.marks & set((process / "environ").read_bytes().split(b"\0"))
                ):
                    found.append(int(process.name))
        return found

    def kill(self):
        def one_dies():
            with contextlib.suppress(IndexError, ProcessLookupError):
                os.kill(self.rng.choice(self.running()), signal.SIGKILL)
                return True

        wait_until(one_dies, PATIENCE)

    def start(self):
        pass


class Roaming(kill_sweep.Worker):
    """Each of its lives is on a random node."""

    def __init__(self, owner, location):
        super().__init__(None, location)
        self.owner = owner

    def start(self):
        self.sweep = self.owner.rng.choice(self.owner.nodes)
        os.environ[NODE] = str(self.sweep.folder)
        super().start()


class Writer(Roaming):
    role = "writer"

    def job(self):
        return write, next(self.owner.lives)

    def note(self, life, calls, committed):
        before = self.owner.progress.get(life, (0, 0))[0]
        self.owner.progress[life] = (calls if committed else before, calls)


class Producer(Roaming):
    role = "writer"

    def job(self):
        return produce, next(self.owner.lives)

    def note(self):
        pass


class Trainer(Roaming):
    role = "trainer"

    def __init__(self, owner, location, kind):
        super().__init__(owner, location)
        self.kind, self.seed = kind, owner.rng.randrange(2**32)
        self.saved, self.seen = (0, None), []

    def job(self):
        return train, self.kind, self.seed, *self.saved, self.sweep.cache_size

    note = kill_sweep.Trainer.note

    def check(self, cache):
        with contextlib.closing(batches(cache, self.name, self.kind, self.seed)) as stream:
            due = [checksum(batch) for _, batch in itertools.islice(stream, max(self.seen)[0])]
        for count, value in self.seen:
            assert value == due[count - 1], f"batch {count} of {self.kind} is not the one due"


class Round:
    await_reports, kill = kill_sweep.Sweep.await_reports, kill_sweep.Sweep.kill

    def __init__(self, folder, root, number, seed):
        prefix = f"{root}/{number}"
        self.rng, self.prefix = random.Random(f"{seed} {number}"), prefix
        self.lives = itertools.count(self.rng.randrange(2**20))
        self.progress, self.totals = {}, collections.Counter()
        self.nodes = [Node(folder / "a", self.rng), Node(folder / "b", self.rng, 4 << 20)]
        self.empty = Node(folder / "empty", self.rng)
        self.trainers = [Trainer(self, f"{root}/training", kind) for kind in LOADERS]
        self.trainers.append(Trainer(self, f"{prefix}/followed", "follower"))
        self.writers = [Writer(self, f"{prefix}/keyed") for _ in range(2)]
        self.writers.append(Producer(self, f"{prefix}/followed"))
        self.workers = self.writers + self.trainers

    def play(self):
        try:
            for process in [*self.nodes, *self.workers]:
                process.start()
            self.kill_at_random()
            for process in [*self.workers, *self.nodes]:
                process.kill()
            self.check()
        finally:
            for process in [*self.workers, *self.nodes, self.empty]:
                if getattr(process, "pid", None):
                    os.kill(process.pid, signal.SIGKILL)
                    os.waitpid(process.pid, 0)
        return self.totals

    def kill_at_random(self):
        rng = self.rng
        kinds = [self.writers, [Fetchers(self.nodes, rng)], self.nodes, self.writers, self.trainers]
        for victims in rng.sample(kinds * (ROUND // len(kinds)), ROUND):
            self.await_reports(rng.choice(self.workers), rng.randrange(6))
            time.sleep(rng.random() * 0.05)
            self.kill(victim := rng.choice(victims))
            victim.start()
        for worker in self.workers:
            self.await_reports(worker, 2)

    def check(self):
        self.empty.start()
        with connect(self.empty.socket) as cache:
            self.check_samples(cache, f"{self.prefix}/keyed")
            for trainer in self.trainers:
                trainer.check(cache)
                self.totals["batches"] += len(trainer.seen)

    def check_samples(self, cache, location):
        dataset, found = cache.dataset(location), collections.defaultdict(list)
        for key in dataset.keys():
            life, call = dataset.meta(key)
            stored, due = dataset.read(key, "numpy"), sample(life, call)
            assert all(same_bits(stored[f], due[f]) for f in due), f"{key} is torn"
            found[life].append((key - life * KEYS_PER_LIFE, call))
            self.totals["samples"] += 1
        for life in {*found, *self.progress}:
            committed, told = self.progress.get(life, (0, 0))
            # The call after the last that it told of may have been made too.
            allowed = [outcome("keyed", calls) for calls in range(committed, told + 2)]
            assert found[life] in allowed, f"{committed} committed calls left {found[life]}"
            self.totals["committed calls"] += committed


def write_training_data(folder, location):
    daemon = Daemon(folder)
    try:
        with daemon.connect() as cache, cache.writer(location) as writer:
            for key in range(150):
                writer.add(small_sample(key), key)
                if key % 60 == 59:
                    writer.commit()
    finally:
        daemon.stop()


def play_round(root, number, seed):
    warnings.simplefilter("ignore", latentd.DataWarning)
    warnings.filterwarnings("ignore", ".* has layout=")
    with tempfile.TemporaryDirectory(prefix="latentd-kills-") as folder:
        return Round(Path(folder), root, number, seed).play()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=200, help=f"rounded up to {ROUND}s")
    parser.add_argument("--folder", action="store_true", help="use a folder instead of a bucket")
    options = parser.parse_args()
    totals = collections.Counter()
    with contextlib.ExitStack() as stack:
        root = folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if not options.folder:
            proxy = stack.enter_context(stack.enter_context(Server(folder)).proxy(latency=0.01))
            os.environ.update(proxy.environment)
            root = proxy.url("sweep")
        write_training_data(folder / "node", f"{root}/training")
        for number in range(-(-options.kills // ROUND)):
            # Workers are forked, and obstore's threads do not survive a fork.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                totals += pool.submit(play_round, root, number, options.seed).result()
    print(json.dumps(totals, sort_keys=True))


if __name__ == "__main__":
    main()
