"""A user's memory, and a dataset's disk."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import flat, ids, numbered_sample, wait_until, write_numbered
from users import ALICE, BOB, shared_daemon

import latentd

MIB = 2**20
NUMPY = {"framework": "numpy"}


@pytest.fixture
def node():
    """With 32 MiB of rows that everyone may read."""
    with shared_daemon("--memory=512M", "--user-memory=24M") as daemon:
        with daemon.connect() as cache:
            write_numbered(cache, "d", range(64), rows=128, width=1024)
            cache.share("d", read="everyone")
        yield daemon


def held(cache, uid):
    return sum(user["memory_bytes"] for user in cache.status()["users"] if user["uid"] == uid)


def test_one_users_rings_stop_at_the_quota_and_hold_up_nobody_else(node):
    with node.cache_of(ALICE) as alice:
        dataset, loaders = alice.mock("m", samples=64), []
        with pytest.raises(latentd.BudgetError, match=r"this user's memory quota of 24\.0 MiB"):
            loaders.extend(dataset.rows(1024, **NUMPY) for _ in range(100))
        assert 16 * MIB < held(alice, ALICE) <= 24 * MIB
        assert len(next(iter(loaders[-1]))["activations"]) == 1024
        with node.cache_of(BOB) as bob:
            assert len(ids(write_numbered(bob).rows(10, **NUMPY))) == 100
        for loader in loaders:
            loader.close()
        wait_until(lambda: held(alice, ALICE) == 0)
        dataset.rows(1024, **NUMPY).close()
    assert f"of uid {ALICE} was refused room for 'm'" in node.log.read_text()


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_window_beyond_the_quota_is_refused_with_one_that_fits(node, ranks):
    with node.connect() as root, root.dataset("d").rows(8, **NUMPY), node.cache_of(ALICE) as alice:

        def open_all(**options):
            return [
                alice.dataset("d").rows(
                    8 // ranks, mesh=latentd.Mesh((rank, ranks)), **NUMPY, **options
                )
                for rank in range(ranks)
            ]

        with pytest.raises(latentd.BudgetError, match=r"window of 4\.0 GiB .* quota") as caught:
            open_all()
        window = int(re.search(r"window=(\d+)", str(caught.value))[1])
        del caught
        wait_until(lambda: held(alice, ALICE) == 0)
        assert sorted(flat(flat(map(ids, open_all(window=window))))) == list(range(64 * 128))


def test_a_lone_user_is_charged_just_the_rings_and_windows_that_the_daemon_reserves():
    rng, loaders = random.Random(2), []
    with shared_daemon("--memory=1G", "--user-memory=900M") as node, node.cache_of(ALICE) as alice:
        dataset = write_numbered(alice, "d", range(32), rows=128, width=1024)
        for _ in range(40):
            if loaders and rng.random() < 0.4:
                loaders.pop(rng.randrange(len(loaders))).close()
            else:
                seed = rng.randrange(2)
                options = {
                    "mesh": latentd.Mesh((rng.randrange(4), 4)),
                    "seed": seed,
                    "fields": ["x", "id"][: seed + 1],
                    "window": rng.choice([MIB, 4 * MIB]),
                }
                loaders.append(dataset.rows(2, **options, **NUMPY))

            def agrees():
                status = alice.status()
                rings = sum(stream["ring_bytes"] for stream in status["streams"])
                lanes = held(alice, ALICE) - rings - status["memory"]["reserved_bytes"]
                return 0 <= lanes <= 512 * len(loaders)

            wait_until(agrees, 5)


def test_rewrites_keep_within_the_quota(node):
    refused = node.ctl_of(ALICE, "shuffle", "d", "s", "--memory=64M")
    assert re.search("a shuffle needs .* memory quota", refused.stderr)
    assert node.ctl_of(ALICE, "shuffle", "d", "s", "--memory=8M").returncode == 0
    assert "memory quota" in node.ctl_of(ALICE, "compact", "s", "--memory=64M").stderr
    assert node.ctl_of(ALICE, "compact", "s").returncode == 0
    assert node.ctl("compact", "s", "--memory=64M").returncode == 0


def add_until_refused(writer, keys, width=2560, flush=False):
    accepted = []

    def add_all():
        for key in keys:
            writer.add(numbered_sample(key, width=width), key)
            accepted.append(key)
            if flush:
                writer.flush()

    with pytest.raises(latentd.QuotaError, match=r"dataset 'd' takes .* of its disk quota of"):
        add_all()
    return accepted


@pytest.mark.parametrize(("width", "flush"), [(2560, False), (2560, True), (1, True)])
def test_a_disk_quota_refuses_the_write_and_loses_nothing(daemon, cache, width, flush):
    quota = 5 * MIB if width > 1 else MIB
    with cache.writer("d") as writer:
        assert cache.set_quota("d", quota)["quota_bytes"] == quota
        keys = add_until_refused(writer, range(1000), width, flush)
        writer.commit()
        assert cache.dataset("d").keys() == keys
        assert 0.85 * quota < cache.show("d")["disk_bytes"] < 1.05 * quota
        daemon.restart()
        assert add_until_refused(writer, [1000], 2560) == []
        assert daemon.report("quota", "d", "none")["quota_bytes"] is None
        writer.add(numbered_sample(1000, width=width), 1000)
    expected = write_numbered(cache, "expected", [*keys, 1000], width=width)
    assert cache.dataset("d").digest == expected.digest
    assert cache.verify("d")["ok"]


def test_removing_and_compacting_make_room_under_the_same_quota(daemon, cache):
    with cache.writer("d") as writer:
        assert "3.0 MiB, of which" in daemon.ctl("quota", "d", "3MiB").stdout
        keys = add_until_refused(writer, range(1000))
        writer.remove(keys[1:])
    assert daemon.ctl("compact", "d", "--drop-old-versions").returncode == 0
    with cache.writer("d") as writer:
        assert len(add_until_refused(writer, range(1000, 2000))) >= len(keys) - 2


def test_a_sample_larger_than_the_quota_is_refused_before_it_is_stored(cache):
    with cache.writer("d") as writer:
        cache.set_quota("d", 70 * MIB)
        with pytest.raises(latentd.QuotaError, match=r"cannot write 80\.3 MiB"):
            writer.add({"x": np.zeros(80 * MIB, "u1")})
        assert writer.add({"x": np.zeros(8, "u1")}) == 0
    assert cache.show("d")["disk_bytes"] < MIB


def test_writers_share_the_quota(cache):
    writers, accepted = [cache.writer("d") for _ in range(3)], []
    cache.set_quota("d", 16 * MIB)

    def write(index):
        accepted.extend(add_until_refused(writers[index], range(index, 3000, 3)))
        writers[index].commit()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(3)))
    assert cache.dataset("d").keys() == sorted(accepted)
    # Each other writer may have a chunk of 1 MiB open.
    assert 15 * MIB < cache.show("d")["disk_bytes"] < 19 * MIB


@pytest.mark.parametrize("size", ["0", "lots", "1X", ""])
def test_a_quota_must_be_a_size(daemon, numbers, size):
    result = daemon.ctl("quota", "numbers", size)
    assert (result.returncode, "such as 500G, or none" in result.stderr) == (2, True)
