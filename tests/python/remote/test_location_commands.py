"""Verifying, cleaning and removing locations, and latentctl on them."""

import json
import os
import time

import pytest
from locations import contents, sample, staged
from support import PROGRAMS, run

import latentd


def fill(cache, place, keys=range(200)):
    encoded = []

    def encode(some):
        encoded.extend(some)
        return map(sample, some)

    return cache.fill(place, keys, encode, batch_size=50, progress=False), encoded


@pytest.fixture
def place(cache, tmp_path):
    fill(cache, tmp_path / "all" / "place")
    return tmp_path / "all" / "place"


def files(place):
    return {str(path.relative_to(place)) for path in place.rglob("*") if path.is_file()}


def largest(place):
    return max((place / "data").iterdir(), key=os.path.getsize)


def test_a_repair_drops_only_the_samples_of_a_damaged_page(daemon, cache, place):
    before = contents(cache.dataset(place))
    assert cache.verify(place).keys() == cache.verify(fill(cache, "stored")[0].name).keys()
    content = bytearray((path := largest(place)).read_bytes())
    content[100_000] ^= 1
    path.write_bytes(content)
    result = daemon.ctl("verify", place)
    assert (result.returncode, path.name in result.stdout) == (1, True)
    with pytest.raises(latentd.DamagedError, match=path.name):
        cache.copy(place, "copy")
    report = cache.verify(place, repair=True)
    assert (report["ok"], report["version"]) == (True, 2)
    assert 0 < report["dropped_count"] < 30
    dataset, encoded = fill(cache, place)
    assert encoded == [entry["key"] for entry in report["damaged"]]
    assert contents(dataset) == before
    assert (
        sum(
            len(batch["acts"])
            for batch in dataset.rows(7, fields=["acts"], drop_last=False, framework="numpy")
        )
        == dataset.num_rows
    )
    assert cache.verify(place)["ok"]


def test_a_lost_object_is_given_up_only_on_request(cache, place):
    before = contents(cache.dataset(place))
    os.truncate(largest(place), 50)
    report = cache.verify(place, repair=True)
    assert (report["ok"], report["unreadable_count"], report["version"]) == (False, 200, 1)
    assert cache.verify(place, repair=True, drop_unreadable=True)["dropped_count"] == 200
    assert contents(fill(cache, place)[0]) == before


def test_gc_spares_versions_uploads_in_progress_and_what_is_not_ours(cache, place, monkeypatch):
    monkeypatch.setenv("LATENTD_PART_BYTES", "20000")
    fill(cache, place, range(5))
    with cache.writer(place) as writer:
        writer.remove(range(200))
    for name in ("notes.txt", "data/notes.txt", "tmp/mine"):
        (place / name).write_text("not latentd's")
    kept = files(place)
    writer = cache.writer(place)
    for key in range(30):
        writer.add(sample(key, seed=1), key)
    writer.close()
    uploading = files(place) - kept
    assert uploading
    (place / "data" / ("a" * 32)).write_text("no index names this")
    (place / "tmp" / ("b" * 32)).write_text("old")
    os.utime(place / "tmp" / ("b" * 32), (0, time.time() - 8 * 86400))
    report = cache.gc(place)
    assert (report["removed_objects"], report["removed_bytes"]) == (2, 22)
    assert report["spared_bytes"] == sum(os.path.getsize(place / name) for name in uploading)
    assert files(place) == kept | uploading
    cache.gc(place, grace=0)
    assert files(place) == kept
    with pytest.raises(latentd.DamagedError, match=r"is missing.*latentctl rm latentd-staging:"):
        cache.writer(place)


def test_gc_deletes_nothing_if_it_cannot_tell_what_is_needed(cache, place):
    next((place / "indexes").iterdir()).unlink()
    before = files(place)
    with pytest.raises(latentd.DamagedError, match="is missing"):
        cache.gc(place, grace=0)
    assert files(place) == before


def test_remove_deletes_only_our_objects(cache, place):
    for name in ("notes.txt", "data/notes.txt"):
        (place / name).write_text("not latentd's")
    writer = cache.writer(place)
    writer.add(sample(500), 500)
    with pytest.raises(latentd.BusyError):
        cache.remove(place)
    cache.remove(place, force=True)
    with pytest.raises(latentd.NotFoundError):
        writer.close()
    assert files(place) == {"notes.txt", "data/notes.txt"}
    assert not staged(cache)
    assert not cache.status()["datasets"]
    (place / "data" / ("a" * 32)).write_text("another program's")
    for call in (cache.remove, cache.gc):
        with pytest.raises(latentd.NotFoundError, match="no dataset at"):
            call(place)
    assert len(files(place)) == 3


def test_a_writer_does_not_publish_into_a_removed_location(start_daemon, cache, place):
    writer = cache.writer(place)
    writer.add(sample(500), 500)
    with start_daemon(name="other").connect() as other:
        other.remove(place)
    with pytest.raises(latentd.NotFoundError, match="was removed"):
        writer.commit()
    assert not files(place)


def test_latentctl_takes_locations(daemon, cache, place):
    digest, copy = cache.dataset(place).digest, place.parent / "copy"
    copied = daemon.report("copy", place, copy, "--layout=samples")
    assert copied == {
        "name": str(copy),
        "version": 1,
        "samples": 200,
        "copied": 200,
        "digest": digest,
    }
    some = daemon.ctl("copy", copy, "some", "--fields=label", "--keys=3,5")
    assert some.stdout.startswith("Copied 2 of 2 samples to some: version 1")
    assert cache.dataset("some").fields == {"label": "int64"}
    listed = daemon.report("ls", place.parent)
    assert [(entry["name"], entry["layout"]) for entry in listed] == [
        (str(copy), "samples"),
        (str(place), "rows"),
    ]
    assert "rows" in daemon.ctl("ls", place).stdout
    loader = ["--fields=acts", "--batch-size=64"]
    assert daemon.report("plan", place, *loader)["steps"] == cache.dataset(place).num_rows // 64
    bench = daemon.report("bench", place, *loader, "--seconds=0.05")
    assert (bench["name"], bench["batches"] > 0) == (str(place), True)
    shown = daemon.ctl("show", place).stdout
    assert all(text in shown for text in (digest, "rows, in 1 parts", "requests of"))
    assert "FETCHED" in daemon.ctl("status").stdout
    fetched = daemon.report("metrics")["latentd_remote_fetched_bytes_total"]["samples"]
    assert max(entry["value"] for entry in fetched) >= os.path.getsize(largest(place))
    assert daemon.ctl("gc", copy).stdout.startswith("Deleted 0 objects")
    assert daemon.report("rm", copy) == {"removed": str(copy)}
    assert not copy.exists()


def test_latentctl_says_why_it_fails(daemon, tmp_path):
    result = daemon.ctl("show", tmp_path / "none", "--json")
    assert (result.returncode, json.loads(result.stdout)) == (
        1,
        {"error": f"there is no dataset at {tmp_path}/none"},
    )
    assert daemon.ctl("gc", "name").returncode == daemon.ctl("copy", "one").returncode == 2
    absent = [PROGRAMS / "latentctl", "--socket", tmp_path / "nobody"]
    assert run(*absent, "copy", "a", "b", check=False).returncode == 3
    assert run(*absent, "ls", tmp_path / "none").stdout == "No datasets.\n"
    without = run(
        *absent, "ls", tmp_path, env=os.environ | {"LATENTD_PYTHON": "false"}, check=False
    )
    assert "a location needs Python" in without.stderr
