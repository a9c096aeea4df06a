"""`latentctl compact` changes where bytes lie, and nothing else."""

import random
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import (
    PROGRAMS,
    flip_byte_after,
    ids,
    numbered_sample,
    same_bits,
    wait_until,
    write_numbered,
)

import latentd


def contents(dataset):
    return {
        key: (
            {name: value.numpy().tobytes() for name, value in dataset[key].items()},
            dataset.meta(key),
        )
        for key in dataset.keys()
    }


def hidden(daemon):
    return list((daemon.store / "datasets").glob(".*"))


def write_history(cache, seed):
    """Random adds, replacements and removals, the last of them flushed but not committed."""
    rng, values = random.Random(seed), np.random.default_rng(seed)
    keys = [rng.choice(["", "k" * 500]) + str(n) if seed % 2 else n - 9 for n in range(40)]
    present, writer = set(), cache.writer("d", fingerprint={"seed": seed})
    for version in range(5):
        for key in rng.choices(keys, k=25):
            rows = rng.choice([0, 1, 9, 9, 9, 3000])
            sample = {"x": values.integers(0, 99, (rows, 100)), "y": np.float32(rows)}
            if key not in present:
                writer.add(sample, key, {"version": version})
            elif rng.random() < 0.7:
                writer.replace(sample, key)
            else:
                writer.remove(key)
                present.remove(key)
                continue
            present.add(key)
        writer.commit() if version < 4 else writer.flush()
    writer.close()


@pytest.mark.parametrize("drop", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_every_kept_version_reads_as_before(start_daemon, daemon, cache, seed, drop):
    with start_daemon(name="twin").connect() as twin:
        write_history(cache, seed)
        write_history(twin, seed)
        before = daemon.report("show", "d")
        report = daemon.report("compact", "d", "--memory=2M", *["--drop-old-versions"] * drop)
        old = before["versions"][1:] * drop
        assert [(entry["version"], entry["digest"]) for entry in report["dropped"]] == [
            (entry["version"], entry["digest"]) for entry in old
        ]
        assert report["disk_bytes"] < report["disk_bytes_before"]
        daemon.restart()
        after = daemon.report("show", "d")
        assert after["versions"] == before["versions"][: 1 if drop else None]
        assert (after["fingerprint"], after["uncommitted"]) == (
            {"seed": seed},
            before["uncommitted"],
        )
        for client in (cache, twin):
            with client.writer("d"):
                pass
        for version in (4, 5) if drop else range(1, 6):
            assert contents(cache.dataset("d", version)) == contents(twin.dataset("d", version))
    assert cache.verify("d")["ok"]
    if drop:
        with pytest.raises(latentd.NotFoundError, match="no version 3"):
            cache.dataset("d", 3)


def test_loaders_states_views_and_stamps_outlive_it(daemon, cache):
    encoded = []

    def encode(keys):
        encoded.extend(keys)
        return [numbered_sample(key) for key in keys]

    cache.fill("d", range(100), encode, stamps=["a"] * 100)
    view = cache.fill("d", range(50), encode, stamps=["a"] * 50)
    expected, loader = ids(view.rows(10)), view.rows(10)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    result = daemon.ctl("compact", "d", "--drop-old-versions")
    assert "freed when their 1 loaders close" in result.stdout
    assert (ids(batches), len(hidden(daemon))) == (expected[1:], 1)
    loader.close()
    wait_until(lambda: not hidden(daemon))
    resumed = view.rows(10)
    resumed.load_state_dict(state)
    assert ids(resumed) == expected[1:]
    cache.fill("d", range(101), encode, stamps=["a"] * 101)
    assert encoded == list(range(101))


def test_show_advises_it_for_scattered_or_replaced_samples_and_not_afterwards(daemon, cache):
    keys = np.random.default_rng(0).permutation(20000).tolist()
    x = np.arange(20000 * 256, dtype=np.int32).reshape(-1, 1, 256)
    with cache.writer("d") as writer:
        writer.add_batch({"x": x}, keys)
    assert "would speed up reading from disk" in daemon.ctl("show", "d").stdout
    digest = cache.dataset("d").digest
    assert daemon.ctl("compact", "d", "--memory=4M").returncode == 0
    shown = daemon.report("show", "d")
    assert (shown["digest"], shown["scattered"], shown["compact_would_help"]) == (
        digest,
        False,
        False,
    )
    (batch,) = cache.dataset("d").rows(20000, shuffle=False, framework="numpy")
    assert same_bits(batch["x"], x[np.argsort(keys), 0])

    with cache.writer("big") as writer:
        writer.add({"x": x}, 0)
    with cache.writer("big") as writer:
        writer.replace({"x": x + 1}, 0)
    assert "MiB, with --drop-old-versions" in daemon.ctl("show", "big").stdout
    assert "DROPPED" in daemon.ctl("compact", "big", "--drop-old-versions").stdout
    assert "advice" not in daemon.ctl("show", "big").stdout


@pytest.mark.parametrize("victim", ["client", "daemon"])
@pytest.mark.parametrize("command", [["compact", "d"], ["shuffle", "d", "new"]])
def test_an_interrupted_rewrite_leaves_nothing_behind(slow, command, victim):
    daemon, cache = slow, slow.connect(timeout=20)
    dataset = write_numbered(cache, "d", range(100), 256, 1024)
    line = [PROGRAMS / "latentctl", "--socket", daemon.socket, *command, "--memory=2M"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as client:
        wait_until(lambda: hidden(daemon))
        daemon.process.send_signal(signal.SIGSTOP)
        if victim == "client":
            client.kill()
            client.wait()
            daemon.process.send_signal(signal.SIGCONT)
        else:
            daemon.restart()
            assert (client.wait(), "whole or undone" in client.stderr.read()) == (3, True)
    wait_until(lambda: not hidden(daemon) and cache.status()["memory"]["used_bytes"] == 0)
    assert cache.datasets() == ["d"]
    assert cache.verify("d")["ok"]
    with cache.writer("d") as writer:
        writer.add(numbered_sample(100, 256, 1024), 100)
    assert cache.dataset("d", 1).digest == dataset.digest
    cache.close()


def test_it_is_refused_for_writers_mocks_and_damage(daemon, cache, numbers):
    with cache.writer("numbers"):
        assert "in use (writers: 1)" in daemon.ctl("compact", "numbers").stderr
    cache.mock("m", samples=1)
    assert "is a mock" in daemon.ctl("compact", "m").stderr
    write_numbered(cache, "d", range(20), 4, 1024)
    flip_byte_after(daemon.segments("d")[0], np.full(1024, 29, np.float32).tobytes())
    assert "sample 7 of dataset 'd' is damaged" in daemon.ctl("compact", "d").stderr
    with cache.writer("d") as writer:
        writer.replace(numbered_sample(7, 4, 1024), 7)
    assert "--drop-old-versions would leave" in daemon.ctl("compact", "d").stderr
    assert daemon.ctl("compact", "d", "--drop-old-versions").returncode == 0
    assert cache.verify("d")["damaged_in_old_versions"] == 0
    cache.writer("empty").close()
    assert daemon.ctl("compact", "empty").returncode == 0
    assert not hidden(daemon)


def write_scattered(cache, count=12000):
    """About 36 MB, in random key order. Every value tells its key."""
    keys = np.random.default_rng(0).permutation(count)
    with cache.writer("d") as writer:
        for part in keys.reshape(-1, 100):
            x = (
                part[:, None, None] * 1000
                + np.arange(250 * (1 + part[0] % 5)).reshape(-1, 250) % 1000
            )
            writer.add_batch({"x": x.astype(np.int32), "key": part}, part.tolist())
    return cache.dataset("d")


@pytest.mark.parametrize("daemon", ["32M"], indirect=True)
def test_scattered_samples_beyond_memory_are_sorted_in_one_read(daemon, cache):
    old = write_scattered(cache)
    with cache.writer("d") as writer:
        writer.replace(old[5] | {"key": np.int64(-1)}, 5)
        writer.remove(6)
    with cache.writer("d") as writer:
        writer.replace(old[7] | {"key": np.int64(-1)}, 7)
    digests = [cache.dataset("d", version=number).digest for number in (1, 2, 3)]
    stored = sum(path.stat().st_size for path in daemon.segments("d"))

    def bytes_read():
        return int(
            re.search(r"rchar: (\d+)", Path(f"/proc/{daemon.process.pid}/io").read_text())[1]
        )

    before = bytes_read()
    daemon.report("compact", "d")
    assert stored < bytes_read() - before < 2.3 * stored
    assert [cache.dataset("d", version=number).digest for number in (1, 2, 3)] == digests
    assert "all intact" in daemon.ctl("verify", "d").stdout
    assert [int(cache.dataset("d")[key]["key"]) for key in (4, 5, 7, 11999)] == [4, -1, -1, 11999]
    assert cache.dataset("d", version=1)[6]["x"][0, 1] == 6001
    assert not hidden(daemon)


@pytest.mark.parametrize("daemon", ["32M"], indirect=True)
def test_a_damaged_sample_among_scattered_ones_is_named(daemon, cache):
    write_scattered(cache)
    flip_byte_after(daemon.segments("d")[0], np.arange(4321100, 4321108, dtype=np.int32).tobytes())
    damaged = daemon.ctl("verify", "d").stdout
    named = re.search(r"sample (\d+) of dataset", daemon.ctl("compact", "d").stderr)[1]
    assert re.search(rf"\b{named}\b", damaged)
    assert not hidden(daemon)
