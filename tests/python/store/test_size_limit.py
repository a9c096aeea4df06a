"""Writers with a size limit, and the cursors of their followers."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

import numpy as np
import pytest
from support import flat, ids, numbered_sample, wait_until

import latentd

MIB = 1 << 20
LIMIT, ROWS, WIDTH = 32 * MIB, 128, 1024  # Half a MiB a sample.
OPTIONS = {"follow": True, "window": 4 * MIB, "drop_last": False, "framework": "numpy"}


def sample(key):
    return numbered_sample(key, ROWS, WIDTH)


def produce(cache, keys, name=lambda key: key, finish=True):
    with cache.writer("live", size_limit=LIMIT) as writer:
        for key in keys:
            writer.add(sample(key), name(key))
        if finish:
            writer.finish()


def follow(cache, **options):
    return cache.dataset("live", wait=20).rows(256, **OPTIONS | options)


def disk_bytes(daemon):
    total = 0
    for path in (daemon.store / "datasets/live").iterdir():
        with suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512
    return total


def is_held_up(cache):
    """True once the dataset is full and stays as it is."""
    before = cache.show("live")
    time.sleep(0.2)
    return before["disk_bytes"] > 0.8 * LIMIT and cache.show("live")["version"] == before["version"]


@pytest.fixture
def pool(daemon):
    with ThreadPoolExecutor(4) as threads:
        yield threads
        daemon.stop()  # After a failure, this ends the threads that wait.


def test_producers_and_followers_go_through_several_limits_within_one(daemon, cache, pool):
    def consume(loader):
        rows, most = [], 0
        for batch in loader:
            assert (batch["x"] == batch["id"][:, None]).all()
            rows += batch["id"].tolist()
            most = max(most, disk_bytes(daemon))
        return rows, most

    producers = [pool.submit(produce, cache, range(i, 300, 2), finish=False) for i in range(2)]
    loaders = [follow(cache), follow(cache, window=MIB, ignore={"id": range(0, 40_000, 3)})]
    followers = [pool.submit(consume, loader) for loader in loaders]
    for producer in producers:
        producer.result()
    produce(cache, [])
    (everything, most), (filtered, _) = [follower.result() for follower in followers]
    assert sorted(everything) == list(range(300 * ROWS))
    assert sorted(filtered) == [row for row in range(300 * ROWS) if row % 3]
    assert 0.8 * LIMIT < most <= LIMIT

    kept, report = cache.dataset("live"), cache.show("live")
    assert len(kept) + report["dropped_samples"] == 300
    assert (report["size_limit_bytes"], len(report["versions"])) == (LIMIT, 1)
    assert cache.verify("live")["ok"]
    assert sorted(flat(ids(kept.rows(128)))) == flat(sample(key)["id"].tolist() for key in kept)
    with cache.writer("copy") as writer:
        for key in kept:
            writer.add(sample(key), key)
    assert cache.dataset("copy").digest == kept.digest


@pytest.mark.parametrize("name", [lambda key: key, lambda key: f"{key:04}" + "k" * 600])
def test_dropped_keys_are_not_asked_for_or_stored_again(daemon, cache, pool, name):
    asked, numbers = [], {name(key): key for key in range(200)}

    def encode(keys):
        asked.extend(numbers[key] for key in keys)
        return [sample(numbers[key]) for key in keys]

    def fill(count):
        return cache.fill("live", list(numbers)[:count], encode, size_limit=LIMIT, progress=False)

    first = pool.submit(fill, 150)
    rows = pool.submit(ids, follow(cache))
    assert 0 < len(first.result()) < 64
    daemon.restart()
    fill(200)
    produce(cache, range(200), name)
    assert asked == list(range(200))
    assert sorted(flat(rows.result())) == list(range(200 * ROWS))


def test_a_producer_waits_for_its_first_follower_and_for_a_cursor_until_it_expires(cache, pool):
    producer = pool.submit(produce, cache, range(150))
    cache.dataset("live", wait=20)
    wait_until(lambda: is_held_up(cache))
    with follow(cache, cursor="job", expiry=2) as loader:
        first = ids(islice(loader, 2))
        state = loader.state_dict()
    with follow(cache, cursor="job", expiry=1) as loader:
        assert [cursor["name"] for cursor in cache.show("live")["cursors"]] == ["job"]
        assert ids(islice(loader, 2)) == first
        assert cache.show("live")["dropped_samples"] == 0
    producer.result()
    assert cache.show("live")["cursors"] == []

    late = follow(cache)
    start = late.plan()["first_sample"]
    assert sorted(flat(ids(late))) == list(range(start * ROWS, 150 * ROWS))
    late.load_state_dict(state)
    with pytest.raises(latentd.NotFoundError, match="has dropped the samples of this step"):
        next(iter(late))


STOPPING = """
import os, signal, sys, latentd
loader = latentd.connect(sys.argv[1]).dataset("live", wait=20).rows(
    256, follow=True, window=4 << 20, expiry=1, framework="numpy")
for batch in loader:
    assert (batch["x"] == batch["id"][:, None]).all()
    if batch.step == 0:
        print(flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_stopped_follower_holds_nobody_for_good_and_is_told_so(daemon, cache, pool):
    producer = pool.submit(produce, cache, range(250))
    command = [sys.executable, "-c", STOPPING, daemon.socket]
    loader = follow(cache)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as stopped:
        try:
            stopped.stdout.readline()
            assert len(flat(ids(loader))) == 250 * ROWS
            producer.result()
        finally:
            os.kill(stopped.pid, signal.SIGCONT)
        assert b"has dropped the samples of this step" in stopped.stderr.read()


def test_a_job_resumes_on_another_mesh_from_the_steps_that_it_keeps(daemon, cache, pool):
    def ranks(size):
        meshes = [latentd.Mesh(data=(rank, size)) for rank in range(size)]
        options = OPTIONS | {"global_batch_size": 256, "cursor": "job", "keep": 8}
        return [cache.dataset("live", wait=20).rows(mesh=mesh, **options) for mesh in meshes]

    def steps(loaders, count=None):
        return [flat(ids(step)) for step in islice(zip(*loaders, strict=True), count)]

    producer = pool.submit(produce, cache, range(250))
    loaders = ranks(2)
    before = steps(loaders, 68)
    state = loaders[0].state_dict(step=60)
    wait_until(lambda: is_held_up(cache))
    with pytest.raises(latentd.ConflictError, match="in use by a job of 2 data ranks"):
        ranks(4)
    for loader in loaders:
        loader.close()
    daemon.restart()
    wait_until(lambda: is_held_up(cache))
    assert cache.show("live")["dropped_samples"] > 80

    loaders = ranks(4)
    for loader in loaders:
        loader.load_state_dict(state)
    after = steps(loaders)
    assert after[:8] == before[60:]
    assert sorted(flat(before[:60] + after)) == list(range(250 * ROWS))
    producer.result()


@pytest.mark.parametrize("cursor", [None, "job"])
def test_a_cursor_that_is_released_holds_nothing(cache, pool, cursor):
    producer = pool.submit(produce, cache, range(100))
    with follow(cache, cursor=cursor) as loader:
        wait_until(lambda: is_held_up(cache))
        if cursor:
            loader.release_cursor()
    producer.result()


def test_a_shuffle_beside_a_producer_has_whole_samples_and_finds_no_damage(daemon, cache, pool):
    producer = pool.submit(produce, cache, range(1500))
    follow(cache).close()
    shuffles = 0
    # The producer waits for each of them, so they must end.
    while shuffles < 25 and (not producer.done() or not shuffles):
        assert daemon.ctl("shuffle", "live", "new").returncode == 0
        found = sorted(flat(ids(cache.dataset("new").rows(ROWS, fields=["id"]))))
        assert found == list(range(found[0], found[0] + len(found)))
        cache.remove("new")
        shuffles += 1
    producer.result()
    assert "damage" not in daemon.log.read_text()


@pytest.mark.parametrize("daemon", ["24M"], indirect=True)
def test_a_loader_that_is_refused_leaves_no_cursor_and_lets_nothing_be_dropped(cache, pool):
    producer = pool.submit(produce, cache, range(100))
    with pytest.raises(latentd.BudgetError, match="a buffer for 2 batches"):
        cache.dataset("live", wait=20).rows(3500, **OPTIONS)
    wait_until(lambda: is_held_up(cache))
    assert (cache.show("live")["cursors"], cache.show("live")["dropped_samples"]) == ([], 0)
    follow(cache).close()
    producer.result()


WAITING = """
import sys, numpy, latentd
with latentd.connect(sys.argv[1]).writer("live", size_limit=32 << 20) as writer:
    while True:
        writer.add({"x": numpy.ones(1 << 16)})
"""


def test_a_producer_that_waits_for_room_answers_ctrl_c(daemon, cache):
    command = [sys.executable, "-c", WAITING, daemon.socket]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as producer:
        try:
            cache.dataset("live", wait=20)
            wait_until(lambda: is_held_up(cache))
        finally:
            producer.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in producer.stderr.read()
    assert cache.verify("live")["ok"]


@pytest.mark.filterwarnings("ignore::latentd.DataWarning")
def test_segment_numbers_wrap_around_and_a_crashs_leftover_is_deleted(daemon, cache, pool):
    produce(cache, range(10), finish=False)
    daemon.kill()
    leftover = daemon.store / "datasets/live/segment-1048570.mdb"
    leftover.write_bytes(bytes(MIB))
    daemon.start()
    rows = pool.submit(ids, follow(cache))
    produce(cache, range(150))
    assert sorted(flat(rows.result())) == list(range(150 * ROWS))
    assert daemon.segments("live")[-1].name < "segment-0001000"


def test_a_window_that_can_never_fill_is_an_error_and_no_deadlock(cache, pool):
    producer = pool.submit(produce, cache, range(100))
    with follow(cache, ignore={"id": range(10, 100 * ROWS)}) as loader:
        with pytest.raises(latentd.InvalidError, match="only 10 of the 1024 eligible rows"):
            next(iter(loader))
        assert not producer.done()
    producer.result()


def test_what_a_size_limit_rules_out_is_refused(daemon, cache, numbers):
    with pytest.raises(latentd.InvalidError, match=r"at least 32\.0 MiB, not 1000"):
        cache.writer("live", size_limit=1000)
    with pytest.raises(latentd.ConflictError, match="has samples or writers without a size limit"):
        cache.writer("numbers", size_limit=LIMIT)
    produce(cache, range(2), finish=False)
    live, writer = cache.dataset("live"), cache.writer("live")
    cases = {
        r"half of the size limit.*window=15728640 ": lambda: follow(cache, window=17 * MIB),
        "a smaller batch or `keep`": lambda: follow(cache, keep=100),
        "raise the limit to 35.0 MiB": lambda: writer.add(numbered_sample(9, 1024, WIDTH), 9),
        "neither replaced nor removed": lambda: writer.replace(sample(5), 1),
        "key 0 can be neither": lambda: writer.remove(0),
        "cannot have other loaders": lambda: live.samples(1),
        "cannot have views": lambda: live.select([0]),
        "cannot have a part in a mixture": lambda: latentd.mix([(live, 1)]),
    }
    for message, attempt in cases.items():
        with pytest.raises(latentd.Error, match=message):
            attempt()
    assert cache.show("live")["cursors"] == []
    follow(cache, window=15728640).close()

    writer.add(sample(2), 2)
    writer.close()
    assert np.array_equal(live[2]["id"], sample(2)["id"])
    assert live.stats("id").count == 3 * ROWS
    with pytest.raises(latentd.NotFoundError, match="keeps only its newest version"):
        live.keys()
    assert "has a size limit" in daemon.ctl("compact", "live").stderr
    assert "size limit   32.0 MiB; 0 samples" in daemon.ctl("show", "live").stdout
