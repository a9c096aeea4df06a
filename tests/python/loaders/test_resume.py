"""Saved states, and daemons that die."""

import collections
import itertools
import json
import os
import random
import resource
import signal
import threading
import time

import numpy as np
import pytest
from support import flat, ids, numbered_sample, write_numbered

import latentd


def loaders_on(ranks, dataset, **options):
    return [
        dataset.rows(mesh=latentd.Mesh(data=(rank, ranks)), framework="numpy", **options)
        for rank in range(ranks)
    ]


def global_batches(loaders):
    for batches in zip(*loaders, strict=True):
        yield flat(batch["id"][: batch.valid].tolist() for batch in batches)


@pytest.mark.parametrize("seed", range(12))
def test_a_run_resumes_exactly_from_anywhere_on_any_ranks(cache, seed):
    rng = random.Random(seed)
    dataset = write_numbered(cache, keys=range(61), rows=17, width=512)
    options = {
        "global_batch_size": rng.choice([12, 132]),
        "seed": rng.choice([0, -1, 2**64 - 5]),
        "window": rng.choice([1, 500_000, 1 << 30]),
        "drop_last": rng.random() < 0.5,
        "shuffle": seed > 0,
        "ignore": rng.choice([None, {"id": range(3, 1000, 7)}]),
        "keys": rng.choice([None, range(5, 50)]),
    }
    whole = loaders_on(1, dataset, **options)
    expected = flat(global_batches(whole) for _ in range(3))

    seen, state, added = [], None, 100
    while len(seen) < len(expected):
        loaders = loaders_on(rng.choice([1, 2, 3, 4, 6]), cache.dataset("numbers"), **options)
        for loader in loaders if state else []:
            loader.load_state_dict(state)
            assert loader.dataset.digest == dataset.digest
        budget = rng.choice([0, 1, len(whole[0]), rng.randrange(2 * len(whole[0]))])
        while budget and len(seen) < len(expected):
            for batch in global_batches(loaders):
                seen.append(batch)
                if (budget := budget - 1) == 0:
                    break
        (text,) = {json.dumps(loader.state_dict()) for loader in loaders}
        assert len(text) < 512
        state = json.loads(text)
        write_numbered(cache, keys=[added := added + 1], rows=17, width=512)
    assert seen == expected


def test_a_state_can_name_the_step_behind_a_read_ahead(numbers):
    loader, resumed = numbers.rows(100), numbers.rows(100)
    batches = iter(loader)
    taken = ids(next(batches) for _ in range(5))
    resumed.load_state_dict(loader.state_dict(step=3))
    resumed.set_epoch(0)
    assert ids(resumed) == taken[3:] + ids(batches)
    with pytest.raises(ValueError, match="no step 11 in an epoch of 10"):
        loader.state_dict(step=11)


@pytest.mark.parametrize("ahead", [1, 3])
@pytest.mark.parametrize("across_epochs", [False, True])
def test_a_wrapper_may_read_ahead_past_the_end_of_an_epoch(numbers, ahead, across_epochs):
    def read_ahead(batches):
        waiting = collections.deque()
        for batch in batches:
            waiting.append(batch)
            if len(waiting) > ahead:
                yield waiting.popleft()
        yield from waiting

    loader, resumed = numbers.rows(100), numbers.rows(100)
    passes = [itertools.chain(loader, loader)] if across_epochs else [loader, loader]
    for batch in itertools.chain.from_iterable(map(read_ahead, passes)):
        resumed.load_state_dict(loader.state_dict(step=batch.step + 1))
        assert (resumed.epoch, resumed.step) == (batch.epoch, batch.step + 1)
    assert loader.state_dict(step=0) == loader.state_dict()


def test_a_state_follows_the_data_to_another_name_and_node(numbers, start_daemon):
    loader = numbers.rows(100)
    loader.seek(4)
    with start_daemon(name="other").connect() as cache:
        write_numbered(cache, "copy", range(50, 100))
        elsewhere = write_numbered(cache, "copy", range(50)).rows(100)
        elsewhere.load_state_dict(loader.state_dict())
        assert ids(elsewhere) == ids(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"seed": 1, "drop_last": False},
            "seed is 0 in the state and 1 here, drop_last is true in the state and false here",
        ),
        ({"shuffle": False}, "shuffle is true in the state and false here"),
        ({"window": 1000}, "window is 4294967296 in the state and 1000 here"),
        (
            {"mesh": latentd.Mesh(data=(0, 4))},
            "is 100 in the state and 400 here; on 4 data ranks, use batch_size=25",
        ),
        ({"mesh": latentd.Mesh(data=(0, 3))}, "a number of data ranks that divides 100, not on 3"),
        ({"ignore": {"id": [3]}}, "ignore is not set in the state"),
        ({"keys": range(90)}, "keys is not set in the state"),
    ],
)
def test_a_state_of_other_settings_is_refused(numbers, options, message):
    saved = numbers.rows(100).state_dict(step=1)
    loader = numbers.rows(100, **options)
    with pytest.raises(latentd.ConflictError, match=message):
        loader.load_state_dict(saved)
    assert len(ids(loader)) == len(loader)


def test_a_state_of_other_data_or_no_state_is_refused(cache, numbers):
    saved = numbers.rows(100).state_dict()
    other = write_numbered(cache, "other", range(1, 101))
    loader = other.rows(100)
    with pytest.raises(
        latentd.ConflictError, match=f"other data.*{other.digest}.*{numbers.digest}"
    ):
        loader.load_state_dict(saved)
    own = loader.state_dict()
    for state in [
        None,
        {},
        own | {"step": 11},
        own | {"epoch": -1},
        own | {"digest": "zz"},
        own | {"step": "1"},
    ]:
        with pytest.raises(latentd.InvalidError, match="state"):
            loader.load_state_dict(state)
    with pytest.raises(latentd.ProtocolError, match="format 2"):
        loader.load_state_dict(own | {"latentd_state": 2})
    with pytest.raises(latentd.ConflictError, match="order is 2 in the state and 1 here"):
        loader.load_state_dict(own | {"order": 2})


@pytest.fixture
def chaos(daemon):
    """Kills and restarts the daemon 15 times at random moments, and lists the kills."""
    kills, done = [], threading.Event()

    def work():
        rng = random.Random(0)
        while len(kills) < 15 and not done.wait(rng.uniform(0.02, 0.2)):
            daemon.restart()
            kills.append(True)

    thread = threading.Thread(target=work)
    thread.start()
    yield kills
    done.set()
    thread.join()


def test_trainers_go_on_through_restarts(cache, numbers, chaos):
    loader, epochs = numbers.rows(10), []
    while len(chaos) < 12:
        epochs.append(ids(loader))
    reference = numbers.rows(10)
    assert epochs == [ids(reference) for _ in epochs]
    assert loader.stats()["reconnections"] >= 6


@pytest.mark.parametrize("daemon", ["4M", "32M", "8G"], indirect=True)
def test_writers_resend_through_restarts(cache, chaos):
    rng, model = random.Random(1), {}
    with cache.writer("d") as writer:
        while len(chaos) < 15:
            value, rows = rng.randrange(1000), rng.choice([0, 1, 30, 30, 3000])
            sample, action = {"x": np.full((rows, 64), value)}, rng.random()
            if action < 0.7 or not model:
                key = writer.add(sample)
                assert key not in model
                model[key] = rows, value
            elif action < 0.85:
                writer.replace(sample, key := rng.choice(list(model)))
                model[key] = rows, value
            elif action < 0.98:
                writer.remove(key := rng.choice(list(model)))
                del model[key]
            else:
                writer.flush()
    with cache.writer("expected") as writer:
        for key, (rows, value) in model.items():
            writer.add({"x": np.full((rows, 64), value)}, key)
    assert cache.dataset("d").digest == cache.dataset("expected").digest
    assert is_intact(cache, "d")


def is_intact(cache, name):
    report = cache.verify(name)
    return report["ok"] and report["damaged_in_old_versions"] == 0


def test_a_sample_larger_than_the_ring_is_resent_whole(start_daemon):
    daemon = start_daemon("--memory", "4M")
    sample = {"x": np.random.default_rng(0).integers(0, 255, (1000, 100_000), dtype=np.uint8)}

    def kill_halfway():
        with daemon.connect() as watcher:
            while not any(writer["bytes"] for writer in watcher.status()["writers"]):
                time.sleep(0.001)
        daemon.restart()

    first_pid = daemon.pid
    with daemon.connect() as cache:
        killer = threading.Thread(target=kill_halfway)
        with cache.writer("d") as writer:
            killer.start()
            assert writer.add(sample) == 0
            killer.join()
        assert daemon.pid != first_pid
        assert cache.dataset("d").keys() == [0]
        assert np.array_equal(cache.dataset("d").read(0, "numpy")["x"], sample["x"])


def test_flushed_samples_survive_when_daemon_and_writer_both_die(daemon, cache):
    if (child := os.fork()) == 0:
        writer = cache.writer("d")
        for key in range(10):
            writer.add(numbered_sample(key))
            if key == 6:
                writer.flush()
        os.kill(daemon.pid, signal.SIGKILL)
        os._exit(0)
    os.waitpid(child, 0)
    daemon.restart()
    cache.writer("d").commit()
    assert cache.dataset("d").digest == write_numbered(cache, "expected", range(7)).digest


def test_a_daemon_that_stays_away_is_a_timeout_that_loses_nothing(daemon, numbers):
    expected, seen = ids(numbers.rows(10)), []
    with daemon.connect(timeout=0.3) as cache, cache.writer("d") as writer:
        batches = iter(cache.dataset("numbers").rows(10))
        writer.add(numbered_sample(0))
        daemon.kill()
        with pytest.raises(TimeoutError, match=r"did not come back within 0\.3 s"):
            seen.extend(batch["id"].tolist() for batch in batches)
        with pytest.raises(TimeoutError):
            writer.flush()
        daemon.start()
        assert seen + ids(batches) == expected
        writer.commit()
        assert cache.dataset("d").keys() == [0]


def test_a_writer_goes_on_after_the_disk_refuses(daemon, cache):
    with cache.writer("d") as writer:
        resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))
        # The limit on file size covers rings too, so the failure repeats until it is lifted.
        writer.add(numbered_sample(0, width=10_000))
        for _ in range(2):
            with pytest.raises(latentd.StorageError, match=r"cannot (write|make)"):
                writer.flush()
        resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        writer.add(numbered_sample(1, width=10_000))
    assert (
        cache.dataset("d").digest
        == write_numbered(cache, "expected", range(2), width=10_000).digest
    )
