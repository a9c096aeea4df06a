"""Damaged bytes are never served."""

import os

import numpy as np
import pytest
from support import flat, flip_byte_after, ids, numbered_sample, write_numbered

import latentd

ROWS, WIDTH = 4, 1024
MARKER = np.full(WIDTH, 7 * ROWS + 1, np.float32).tobytes()  # A row of sample 7.


@pytest.fixture
def dataset(cache):
    return write_numbered(cache, "d", range(20), ROWS, WIDTH)


def test_a_flipped_byte_is_named_and_can_be_mended(daemon, cache, dataset):
    assert len(ids(dataset.rows(8))) == 10
    flip_byte_after(daemon.segments("d")[0], MARKER)
    with pytest.raises(latentd.DamagedError, match="sample 7 of dataset 'd' is damaged"):
        dataset[7]
    loader = dataset.rows(8)
    batches = iter(loader)
    with pytest.raises(latentd.DamagedError, match="sample 7 "):
        list(batches)
    stuck = loader.step
    with pytest.raises(latentd.DamagedError, match="sample 7 "):
        next(batches)
    assert loader.step == stuck
    assert len(flat(ids(dataset.rows(4, keys=[6, 8])))) == 8
    assert len(ids(dataset.rows(8, fields=["id"]))) == 10

    result = daemon.ctl("verify", "d")
    assert (result.returncode, "1 damaged" in result.stdout) == (1, True)
    assert [entry["key"] for entry in cache.verify("d")["damaged"]] == [7]
    with cache.writer("d") as writer:
        writer.replace(numbered_sample(7, ROWS, WIDTH), 7)
    assert cache.dataset("d").digest == dataset.digest
    assert len(ids(cache.dataset("d").rows(8))) == 10
    assert daemon.ctl("verify", "d").returncode == 0


def evict(path):
    """Truncating is the one sure way to take pages from a file that another process has mapped."""
    content = path.read_bytes()
    with path.open("r+b") as file:
        file.truncate(0)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def test_bytes_are_checked_again_when_they_come_from_disk(daemon, cache):
    loader = write_numbered(cache, "d", range(200), ROWS, WIDTH).rows(8, shuffle=False)
    ids(loader)
    loader.seek(50)
    next(iter(loader))
    flip_byte_after(daemon.segments("d")[0], MARKER)
    evict(daemon.segments("d")[0])
    with pytest.raises(latentd.DamagedError, match="sample 7 "):
        ids(loader)


@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 100_000), os.unlink])
def test_a_truncated_or_missing_segment_harms_only_its_dataset(
    daemon, cache, dataset, numbers, harm
):
    daemon.kill()
    harm(daemon.segments("d")[0])
    daemon.start()
    with pytest.raises(latentd.DamagedError, match=r"sample \d+ .*(truncated|missing)"):
        ids(dataset.rows(8))
    assert not cache.verify("d")["ok"]
    assert len(ids(numbers.rows(10))) == 100


def test_truncation_in_the_middle_of_a_window_is_an_error(daemon, cache):
    batches = iter(write_numbered(cache, "d", range(100), ROWS, WIDTH).rows(1))
    for _ in range(200):
        next(batches)
    os.truncate(daemon.segments("d")[0], 0)
    with pytest.raises(latentd.DamagedError, match="truncated"):
        ids(batches)
    assert cache.status()["pid"] == daemon.pid


def test_a_segment_of_another_dataset_is_damage(daemon, cache, dataset):
    write_numbered(cache, "other", range(20, 40), ROWS, WIDTH)
    daemon.kill()
    os.replace(daemon.segments("other")[0], daemon.segments("d")[0])
    daemon.start()
    assert cache.verify("d")["damaged_count"] == 20


def test_a_damaged_index_is_reported_and_can_be_removed(daemon, cache, numbers):
    with cache.writer("d") as writer:
        writer.add({"x": [1]}, meta="a marker")
    daemon.kill()
    index = daemon.store / "datasets/d/index.mdb"
    index.write_bytes(index.read_bytes().replace(b"a marker", b"a barker"))
    daemon.start()
    with pytest.raises(latentd.DamagedError, match="fails its checksum"):
        cache.dataset("d").meta(0)
    assert [entry["key"] for entry in cache.verify("d")["damaged"]] == [0]
    daemon.kill()
    os.truncate(index, 8192)
    daemon.start()
    broken, intact = daemon.report("ls")
    assert "truncated" in broken["error"]
    assert intact["samples"] == 100
    cache.remove("d")
    assert cache.datasets() == ["numbers"]


@pytest.mark.parametrize("width", [1024, 1500, 300_000])
def test_wide_rows_that_are_verified_after_their_copy_are_never_served_damaged(
    daemon, cache, width
):
    dataset = write_numbered(cache, "d", range(12), 2, width)
    flip_byte_after(daemon.segments("d")[0], np.full(1024, 15, np.float32).tobytes())

    def read(source):
        for batch in source.rows(2, framework="numpy"):
            assert (batch["x"] == batch["x"][:, -1:]).all()

    for source in (dataset, latentd.mix([(dataset, 1)]), dataset):
        with pytest.raises(latentd.DamagedError, match=r"sample [67] of .* is damaged"):
            read(source)
