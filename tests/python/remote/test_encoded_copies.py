"""Encoded fields at locations, and through copies, exports and imports."""

import json
import re

import numpy as np
import pytest
from activations import TYPICAL_LOSS, activations, contents, sample, shown_loss, write
from safetensors.numpy import load_file
from support import flat, same_bits

import latentd

QUIET = {"progress": False}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setenv("LATENTD_PART_BYTES", "40000")


def test_a_bucket_holds_what_a_store_would(start_daemon, cache, s3, tmp_path):
    stored, location = write(cache, "d", encoding="int6"), s3.url(tmp_path.name)
    for keys, encoding in [(range(9), "int6"), (range(7, 24), None)]:
        with cache.writer(location, encoding=encoding, storage_options=s3.options) as writer:
            for key in keys:
                writer.add(sample(key, rows=70 + key % 5), key)
    assert cache.gc(location, grace=0, storage_options=s3.options)["removed_objects"] == 0
    with start_daemon(name="other").connect() as other:
        remote = other.dataset(location, storage_options=s3.options)
        assert (remote.digest, remote.encoding) == (stored.digest, {"x": "int6"})
        assert contents(remote) == contents(stored)
        rows = flat(batch["x"] for batch in remote.rows(32, drop_last=False, framework="numpy"))
        due = flat(stored.read(key, "numpy")["x"] for key in stored)
        assert sorted(row.tobytes() for row in rows) == sorted(row.tobytes() for row in due)
        assert shown_loss(other, location) == pytest.approx(shown_loss(cache, "d"), rel=0.01)
        assert other.verify(location)["ok"]
        with pytest.raises(latentd.ConflictError, match="stores 'x' as int6"):
            other.writer(location, encoding="int8")
        other.remove(location, force=True)
    assert not s3.store(tmp_path.name).list().collect()


def test_writers_and_fills_of_a_location_share_one_calibration(start_daemon, cache, tmp_path):
    place = tmp_path / "place"
    with start_daemon(name="other").connect() as other:
        writers = [each.writer(place, encoding="int8") for each in (cache, other)]
        for key, writer in enumerate(writers):
            writer.add(sample(key, rows=70 + key), key)
        for writer in writers[::-1]:
            writer.commit()
    assert cache.dataset(place).digest == write(cache, "d", range(2)).digest
    assert cache.gc(place, grace=0)["removed_objects"] == 1

    encoded = []

    def encode(keys):
        encoded.extend(keys)
        return map(sample, keys)

    remote = cache.fill(tmp_path / "filled", range(40), encode, encoding="int4", **QUIET)
    assert sorted(encoded) == list(range(40))
    assert remote.digest == cache.fill("filled", range(40), encode, encoding="int4", **QUIET).digest


def test_a_damaged_calibration_is_named(start_daemon, cache, tmp_path):
    write(cache, tmp_path / "place", [0])
    (path,) = (tmp_path / "place/calibrations").iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with start_daemon(name="other").connect() as other:
        for use in (other.dataset, other.verify):
            with pytest.raises(latentd.DamagedError, match=f"calibrations/{path.name}"):
                use(tmp_path / "place")


def write_masked(cache, name, encoding=None):
    with cache.writer(name, encoding=encoding) as writer:
        for key in range(24):
            fields = sample(key, rows=90, dtype="f2") | {"y": activations(key, 90, (3, 11), "f4")}
            writer.add(fields, key, {"n": key}, mask=np.arange(90) % 7 != key)
    return cache.dataset(name)


def test_copies_encode_keep_change_and_decode(cache, tmp_path):
    write_masked(cache, "plain")
    encoding = {"x": "int8", "y": "int6"}
    first = cache.copy("plain", "first", encoding=encoding, **QUIET)
    loss = shown_loss(cache, "first")
    assert loss == pytest.approx(TYPICAL_LOSS["int8"], rel=0.4)
    cache.copy("plain", tmp_path / "plain", **QUIET)
    for source, target, asked in [
        ("plain", tmp_path / "a", encoding),
        (tmp_path / "plain", "b", encoding),
        ("first", tmp_path / "c", None),
        (tmp_path / "c", "d", {"x": "int8"}),
        ("plain", "first", None),
    ]:
        copied = cache.copy(source, target, encoding=asked, **QUIET)
        assert (copied.digest, copied.encoding, copied.meta(3)) == (
            first.digest,
            encoding,
            {"n": 3},
        )
        assert shown_loss(cache, target) == pytest.approx(loss)
        positions = copied.read(3, "numpy", with_info=True)["_positions"]
        assert positions.tolist() == [row for row in range(90) if row % 7 != 3]

    narrow = cache.copy(tmp_path / "a", "narrow", fields=["y"], **QUIET)
    assert same_bits(narrow.read(5, "numpy")["y"], first.read(5, "numpy")["y"])
    ours, theirs = cache.show("narrow")["fields"][0], cache.show("first")["fields"][2]
    assert ours == theirs | {"unexplained_variance": pytest.approx(theirs["unexplained_variance"])}
    assert contents(cache.copy(tmp_path / "a", "back", encoding="plain", **QUIET)) == contents(
        first
    )
    again = cache.copy("first", "again", encoding={"x": "int4", "y": "plain"}, **QUIET)
    assert again.encoding == {"x": "int4"}
    assert shown_loss(cache, "again") == pytest.approx(TYPICAL_LOSS["int4"], rel=0.4)
    for options, kind, cause in [
        ({"target": "first", "encoding": "int4"}, latentd.ConflictError, "stores 'x' as int8"),
        ({"target": "new", "encoding": {"z": "int4"}}, latentd.NotFoundError, "names 'z'"),
        ({"target": "new", "encoding": {"id": "int4"}}, latentd.InvalidError, "is int64"),
    ]:
        with pytest.raises(kind, match=cause):
            cache.copy("plain", **options, **QUIET)
    assert "new" not in cache.datasets()


def test_a_dry_run_writes_nothing_and_foretells_the_copy(daemon, cache):
    write(cache, "plain", range(60), None)
    estimate = daemon.report("copy", "plain", "small", "--encoding=x=int6", "--dry-run")
    text = daemon.ctl("copy", "plain", "small", "--encoding=int6", "--dry-run").stdout
    assert re.search(r"Nothing was written.*x +int6 .*\(\d+%\) +\d\.\de-04", text, re.S)
    assert cache.datasets() == ["plain"]
    assert daemon.report("copy", "plain", "small", "--encoding", "x = int6")["copied"] == 60
    shown = cache.show("small")
    assert estimate["bytes"] == shown["bytes"]
    field = estimate["fields"][1]
    assert field.pop("unexplained_variance") == pytest.approx(shown_loss(cache, "small"), rel=0.05)
    assert field.items() <= shown["fields"][1].items()
    assert (
        "'int8', 'int6', 'int4', 'plain', not 'int5'"
        in daemon.ctl("copy", "plain", "new", "--encoding=int5").stderr
    )


def test_an_export_keeps_the_bytes_unless_it_decodes(daemon, cache, tmp_path):
    dataset = write_masked(cache, "d", {"x": "int8"})
    assert cache.export("d", tmp_path / "kept", **QUIET)["format"] == 2
    for name in ("kept", tmp_path / "place"):
        assert cache.import_(tmp_path / "kept", name, **QUIET).digest == dataset.digest
        assert shown_loss(cache, name) == pytest.approx(shown_loss(cache, "d"))
    renamed = cache.import_(tmp_path / "kept", "renamed", fields={"x": "z"}, **QUIET)
    assert same_bits(renamed.read(2, "numpy")["z"], dataset.read(2, "numpy")["x"])

    report = daemon.report("export", "d", tmp_path / "plain", "--decode")
    assert json.loads((tmp_path / "plain/latentd-index.json").read_text())["format"] == 1
    (path,) = (tmp_path / "plain").glob("*.safetensors")
    assert same_bits(load_file(path)["2/x"], dataset.read(2, "numpy")["x"])
    plain = cache.import_(tmp_path / "plain", "plain", **QUIET)
    assert (plain.digest, contents(plain)) == (report["digest"], contents(dataset))
    assert daemon.ctl("import", tmp_path / "plain", "int4", "--encoding=y=int4").returncode == 0
    assert cache.dataset("int4").encoding == {"y": "int4"}
