"""`verify --repair`."""

import os
import random

import numpy as np
import pytest
from support import flat, flip_byte_after, ids, numbered_sample, write_numbered

import latentd

ROWS, WIDTH = 4, 1024


def harm(daemon, key):
    row = np.full(WIDTH, key * ROWS + 1, np.float32).tobytes()
    (path,) = [path for path in daemon.segments("d") if row in path.read_bytes()]
    flip_byte_after(path, row)


def fill(cache, keys):
    encoded = []

    def encode(batch):
        encoded.extend(batch)
        return [numbered_sample(key, ROWS, WIDTH) for key in batch]

    return cache.fill("d", keys, encode, batch_size=8, progress=False), sorted(encoded)


@pytest.mark.parametrize("seed", range(4))
def test_fill_encodes_just_what_was_damaged_and_the_run_resumes(daemon, cache, seed):
    rng = random.Random(seed)
    fill(cache, range(40))
    wanted = range(40 - 10 * (seed % 2))  # All the samples, or a view of them.
    dataset, _ = fill(cache, wanted)
    with dataset.rows(8) as loader:
        expected, state = ids(loader), loader.state_dict(3) | {"epoch": 0}
    damaged = sorted(rng.sample(wanted, rng.randint(1, 6)))
    for key in damaged:
        harm(daemon, key)

    report = cache.verify("d", repair=True)
    assert [report[key] for key in ("ok", "repaired", "version")] == [True, True, 2]
    assert [entry["key"] for entry in report["damaged"]] == damaged
    left = [key for key in range(40) if key not in damaged]
    twin = write_numbered(cache, "twin", left, ROWS, WIDTH)
    for key in ("digest", "samples", "rows", "bytes", "fields"):
        assert cache.show("d")[key] == cache.show(twin.name)[key]
    again = cache.verify("d", repair=True)
    assert [again[key] for key in ("ok", "repaired", "version")] == [True, False, 2]
    assert again["damaged_in_old_versions"] == len(damaged)

    daemon.restart()
    mended, encoded = fill(cache, wanted)
    assert (encoded, mended.digest) == (damaged, dataset.digest)
    with mended.rows(8) as loader:
        loader.load_state_dict(state)
        assert ids(loader) == expected[3:]
    assert f"repaired 'd': version 2 is without {len(damaged)} damaged" in daemon.log.read_text()


def test_a_truncated_segment_names_its_samples_and_spares_the_rest(daemon, cache):
    write_numbered(cache, "d", range(10), ROWS, WIDTH)
    daemon.restart()
    dataset = write_numbered(cache, "d", range(10, 20), ROWS, WIDTH)
    os.truncate(daemon.segments("d")[1], 8192)
    for loader in (dataset.rows(8), dataset.samples(2), dataset.packs(8)):
        with pytest.raises(latentd.DamagedError, match=r"sample 1\d of dataset 'd' .*truncated"):
            ids(loader)
    assert len(ids(dataset.samples(2, keys=range(10)))) == 5
    assert daemon.log.read_text().count(f"pid {os.getpid()} of uid {os.getuid()} met damage") == 3
    result = daemon.ctl("verify", "d", "--repair", "--drop-unreadable")
    assert (result.returncode, "10 damaged. Version 3 is without" in result.stdout) == (0, True)
    assert sorted(flat(ids(cache.dataset("d").rows(8)))) == list(range(10 * ROWS))
    assert "--drop-old-versions" in daemon.ctl("compact", "d").stderr
    assert daemon.ctl("compact", "d", "--drop-old-versions").returncode == 0
    assert cache.verify("d")["damaged_in_old_versions"] == 0


@pytest.mark.parametrize("history", ["committed", "uncommitted", "replaced"])
@pytest.mark.parametrize(
    ("key", "marker"),
    [("short", b"a marker"), ("long" * 500, b"a marker"), ("short", b"short\0")],
    ids=["body", "body of a long key", "name"],
)
def test_a_damaged_record_of_the_index_is_repaired_too(daemon, cache, key, marker, history):
    with cache.writer("twin") as twin:
        twin.add({"x": [1]}, "a")
    writer = cache.writer("d")
    writer.add({"x": [1]}, "a")
    if history == "replaced":  # This older sample must not come back.
        writer.add({"x": [3]}, key)
        writer.commit()
    writer.replace({"x": [2]}, key, meta="a marker")
    if history != "uncommitted":
        writer.commit()
    writer.close()
    daemon.kill()
    index = daemon.store / "datasets/d/index.mdb"
    if marker.endswith(b"\0"):  # A name ends in its version, complemented.
        marker += (~(1 + (history == "replaced"))).to_bytes(8, "big", signed=True)
    content = index.read_bytes()
    assert marker in content
    index.write_bytes(content.replace(marker, marker[:2] + b"b" + marker[3:]))
    daemon.start()
    assert cache.verify("d", repair=True)["damaged_count"] == 1
    assert (cache.verify("d")["ok"], cache.dataset("d").keys()) == (True, ["a"])
    assert cache.dataset("d").digest == cache.dataset("twin").digest
    if history == "replaced":
        assert cache.dataset("d", 1).read(key, "numpy")["x"] == [3]
    with cache.writer("d") as writer:
        writer.add({"x": [2]}, key)
    assert daemon.ctl("compact", "d", "--drop-old-versions").returncode == 0
    assert (cache.verify("d")["ok"], cache.dataset("d").keys()) == (True, ["a", key])


def test_a_repair_drops_only_what_fails_its_checksum(daemon, cache, tmp_path):
    fill(cache, range(10))
    daemon.restart()
    fill(cache, range(20))
    harm(daemon, 3)
    segment = daemon.segments("d")[1]
    whole = segment.read_bytes()
    segment.rename(tmp_path / "away")
    result = daemon.ctl("verify", "d", "--repair")
    assert result.returncode == 1
    assert "1 damaged. Version 3" in result.stdout
    assert "10 cannot be read" in result.stdout
    segment.write_bytes(whole[:8192])  # A copy that is still on its way.
    report = cache.verify("d", repair=True)
    assert (report["ok"], report["repaired"], report["unreadable_count"]) == (False, False, 10)
    segment.write_bytes(whole)
    assert fill(cache, range(20))[1] == [3]
    daemon.restart()
    assert cache.verify("d")["ok"]


@pytest.mark.parametrize("loss", [os.unlink, lambda path: os.truncate(path, 0)])
def test_the_first_fill_after_a_lost_segment_works(daemon, cache, loss):
    before, _ = fill(cache, range(10))
    loss(daemon.segments("d")[0])
    assert cache.verify("d", repair=True, drop_unreadable=True)["dropped_count"] == 10
    after, encoded = fill(cache, range(10))
    assert (after.digest, encoded) == (before.digest, list(range(10)))
    assert cache.verify("d")["ok"]


def test_a_repair_waits_for_writers_and_keeps_what_they_have_mended(daemon, cache):
    write_numbered(cache, "d", range(10), ROWS, WIDTH)
    harm(daemon, 3)
    harm(daemon, 5)
    writer = cache.writer("d")
    writer.replace(numbered_sample(3, ROWS, WIDTH), 3)
    with pytest.raises(latentd.BusyError, match=r"writers: 1"):
        cache.verify("d", repair=True)
    writer.close()
    assert cache.verify("d", repair=True)["repaired"]
    assert cache.dataset("d").keys() == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    assert cache.verify("d")["ok"]


def test_nothing_to_repair_changes_nothing(cache):
    cache.mock("mock")
    cache.writer("empty").close()
    for name, version in (("mock", 1), ("empty", 0)):
        report = cache.verify(name, repair=True)
        assert [report[key] for key in ("ok", "repaired", "version")] == [True, False, version]
