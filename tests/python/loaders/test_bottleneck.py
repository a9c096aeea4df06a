"""What is slow, how the disk is shared, and how well a window mixes."""

import itertools
import re
import threading
import time

import numpy as np
import pytest
from support import wait_until, write_numbered

MIB = 1 << 20


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def test_a_stream_says_that_it_waits_on_the_disk_and_then_on_the_trainer(slow):
    with slow.connect() as cache:
        loader = write_numbered(cache, "d", range(64), 256, 1024).rows(256, window=4 * MIB)
        batches = endless(loader)
        for _ in range(30):
            next(batches)
        assert loader.stats()["bottleneck"] == "disk"
        assert re.search(r" s +disk .* host ", slow.ctl("status").stdout)
        wait_until(lambda: cache.status()["streams"][0]["bottleneck"] == "trainer")
        next(batches)
        wait_until(lambda: loader.stats()["bottleneck"] == "trainer")


def test_a_stream_from_memory_waits_on_the_threads(cache):
    loader = cache.mock("m", width=4096, samples=4096).rows(4096, framework="numpy")
    for _ in itertools.islice(loader, 100):
        pass
    loader.close()
    assert loader.stats()["bottleneck"] == "threads"


def test_the_first_batch_waits_for_its_own_blocks_alone(slow):
    with slow.connect() as cache:
        loader = write_numbered(cache, "d", range(256), 256, 1024).rows(64, fields=["x"])
        next(iter(loader))
        assert cache.status()["disk"]["read_bytes"] < 128 * MIB


def test_a_large_and_a_small_batch_get_the_same_share_of_the_disk(slow):
    with slow.connect() as cache:
        datasets = [write_numbered(cache, name, range(128), 256, 1024) for name in "ab"]
        loaders = [datasets[0].rows(128, window=8 * MIB), datasets[1].samples(8)]
        deadline = time.monotonic() + 2

        def drain(loader):
            for _ in itertools.takewhile(lambda _: time.monotonic() < deadline, endless(loader)):
                pass

        threads = [threading.Thread(target=drain, args=[loader]) for loader in loaders]
        for thread in threads:
            thread.start()
        wait_until(lambda: time.monotonic() > deadline)
        small, large = (stream["read_bytes"] for stream in cache.status()["streams"])
        for thread in threads:
            thread.join()
    assert 0.5 < small / large < 2


def test_plan_tells_how_a_window_mixes_documents(daemon, cache):
    dataset = cache.mock("m", width=256, tokens=1024, samples=2048)
    for window in (4 * MIB, 4 << 30):
        plan = daemon.report("plan", "m", "--batch-size=1024", f"--window={window}")
        loader = dataset.rows(1024, window=window, framework="numpy")
        seen = np.mean([len(set(batch.sample_ids)) for batch in itertools.islice(loader, 500)])
        assert plan["documents"] == pytest.approx(seen, rel=0.1)
        assert plan["documents_if_uniform"] == pytest.approx(2048 * (1 - np.exp(-0.5)), rel=0.02)
        assert loader.plan()["mixing"] == plan["documents"] / plan["documents_if_uniform"]
    assert "would mix better" in daemon.ctl("plan", "m", "--window=4M").stdout
