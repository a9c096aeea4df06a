"""The fetcher's life, and what a loader sees of faults."""

import os
import signal
from pathlib import Path

import pytest
from numbered_location import Location, checked_ids, fetchers
from support import flat, wait_until

import latentd

NUMPY = {"framework": "numpy"}


def read(dataset, key):
    return checked_ids([dataset.read(key, "numpy")])[0][0] // 16


@pytest.fixture
def bucket(proxy, tmp_path):
    return Location(proxy.url(tmp_path.name), proxy.options).publish(range(20), range(20, 40))


def test_clients_share_one_fetcher_which_ends_with_the_last(daemon, bucket):
    with daemon.connect() as second:
        with daemon.connect() as first:
            dataset = bucket.open(first)
            assert read(dataset, 1) == 1
            (pid,) = fetchers(dataset)
            other = bucket.open(second)
            assert other._attachment._hold.greeted.wait(20)
        assert (read(other, 30), fetchers(other)) == (30, [pid])
        seen = Path(f"/proc/{pid}/cmdline").read_text() + Path(f"/proc/{pid}/environ").read_text()
        assert bucket.options["secret_access_key"] not in seen + daemon.log.read_text()
        assert "libtorch" not in Path(f"/proc/{pid}/maps").read_text()
    wait_until(lambda: not fetchers(other))


def test_an_epoch_survives_kills_of_the_fetcher_and_the_daemon(daemon, cache, tmp_path):
    place = Location(tmp_path / "place", rows=256, width=256)
    dataset = place.publish(*([key, key + 1] for key in range(0, 64, 2))).open(cache)
    settings = {"window": 2 << 20, **NUMPY}
    with dataset.rows(256, **settings) as loader:
        expected = checked_ids(loader)
    daemon.restart()
    found = []
    for step, batch in enumerate(dataset.rows(256, **settings)):
        found += checked_ids([batch])
        if step in (0, 30):
            os.kill(wait_until(lambda: fetchers(dataset))[0], signal.SIGKILL)
        if step in (15, 30):
            daemon.restart()
    assert found == expected


def test_passing_faults_do_not_reach_the_loader(cache, bucket, proxy):
    dataset = bucket.open(cache)
    faults = ["unavailable", "expired", "reset", "short", "stall"]
    for key, fault in enumerate(faults):
        proxy.set(**dict.fromkeys(faults, 0) | {fault: 1}, max_faults=key + 1, stall_seconds=1000)
        assert read(dataset, key) == key
    proxy.set(**dict.fromkeys(faults, 0.2), max_faults=10)
    assert len(checked_ids(dataset.rows(16, **NUMPY))) == 40
    assert proxy.counts()["faults"] == 10


def test_a_lasting_fault_is_raised_and_the_loader_goes_on_later(daemon, bucket, proxy):
    with daemon.connect(timeout=1) as cache:
        loader = bucket.open(cache).rows(16, **NUMPY)
        proxy.set(unavailable=1, match="/data/")
        batches = iter(loader)
        with pytest.raises(latentd.StorageError, match=r"/data/[0-9a-f]{32} .*SlowDown"):
            next(batches)
        proxy.set(unavailable=0)
        assert sorted(flat(checked_ids(batches))) == list(range(640))


def test_newer_credentials_replace_those_of_a_running_fetcher(daemon, s3, bucket, proxy):
    with daemon.connect(timeout=1) as old, daemon.connect() as new:
        dataset = bucket.open(old)
        assert read(dataset, 1) == 1
        proxy.set(expired=1)
        with pytest.raises(latentd.StorageError, match="ExpiredToken"):
            read(dataset, 2)
        renewed = new.dataset(bucket.url, storage_options=s3.options)
        assert (read(renewed, 2), read(dataset, 3), len(fetchers(dataset))) == (2, 3, 1)


@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_a_damaged_object_is_named_and_never_served(cache, tmp_path, harm):
    place = Location(tmp_path / "place").publish(range(20), range(20, 40))
    path = Path(place.url, place.parts[1].data_names[1])
    good = path.read_bytes()
    path.unlink()
    if harm != "delete":
        path.write_bytes(good[:100] if harm == "cut" else bytes([good[0] ^ 1]) + good[1:])
    dataset = place.open(cache, cache_size=1 << 30)
    with pytest.raises(latentd.DamagedError, match=path.name):
        checked_ids(dataset.rows(16, **NUMPY))
    assert read(dataset, 3) == 3
    path.write_bytes(good)
    assert len(checked_ids(dataset.rows(16, **NUMPY))) == 40
