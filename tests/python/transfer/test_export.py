"""An export moves a dataset whole, and nothing else passes for one."""

import json
import shutil

import numpy as np
import pytest
from safetensors import safe_open
from support import DTYPES, random_bits, same_bits, write_numbered

import latentd
from latentd._ffi._arguments import JsonText
from latentd._transfer import exporting

INDEX = "latentd-index.json"
NAMES = ["x", "__metadata__", "0/x", "a b", 'é"\\', "../up", "1"]
METAS = [None, {"a": "é\n"}, [], JsonText(b' { "b" :1.50,"a":"\\u00e9"}\n'), JsonText(b"null")]


@pytest.fixture
def other(start_daemon):
    with start_daemon(name="other").connect() as connection:
        yield connection


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(exporting, "FILE_BYTES", 1000)


def parts(folder):
    return sorted(folder.glob("*.safetensors"))


@pytest.mark.parametrize("seed", range(4))
def test_any_dataset_comes_back_with_its_digest(cache, other, tmp_path, seed):
    rng = np.random.default_rng(seed)
    keys = [-(2**63), 2**63 - 1, *range(-3, 20)] if seed % 2 else ["", "a/../b", "é\n", *"1234567"]
    fields = {
        NAMES[i] if i < len(NAMES) else f"f{i}": (dtype, rng.integers(4))
        for i, dtype in enumerate(rng.permutation(DTYPES))
    }
    fingerprint = {"model": "é", "layers": [1, 2.0]} if seed < 2 else None
    with cache.writer("x", fingerprint, allow_nonfinite=True) as writer:
        for number, key in enumerate(keys):
            sample = {
                name: random_bits(rng, rng.integers(5, size=rank), dtype)
                for name, (dtype, rank) in fields.items()
            }
            writer.add(sample, key, METAS[number % len(METAS)])
    original = cache.dataset("x")
    index = cache.export("x", tmp_path / "out")
    assert index == json.loads((tmp_path / "out" / INDEX).read_text())
    assert len(index["files"]) > 1
    copy = other.import_(tmp_path / "out", "y")
    assert (copy.digest, copy.fingerprint) == (original.digest, fingerprint)
    assert other.import_(tmp_path / "out", "y").version == copy.version


def test_the_files_are_plain_safetensors(cache, numbers, tmp_path):
    cache.export(numbers.name, tmp_path / "out")
    keys = []
    for path in parts(tmp_path / "out"):
        assert path.stat().st_mode == (tmp_path / "out" / INDEX).stat().st_mode
        with safe_open(path, "numpy") as file:
            for place, entry in enumerate(json.loads(file.metadata()["samples"])):
                keys.append(entry["key"])
                assert same_bits(file.get_tensor(f"{place}/x"), numbers[keys[-1]]["x"])
    assert keys == numbers.keys()


def test_positions_move_too(cache, other, tmp_path):
    rng = np.random.default_rng(0)
    mask = rng.random((40, 6)) < rng.random((40, 1)) * 1.5
    with cache.writer("x") as writer:
        writer.add_batch({"x": rng.normal(size=(40, 6, 3)), "label": np.arange(40)}, mask=mask)
    cache.export("x", tmp_path / "out")
    copy = other.import_(tmp_path / "out", "x")
    assert copy.digest == cache.dataset("x").digest
    [batch] = copy.rows(int(mask.sum()), fields=["x"], shuffle=False, framework="numpy")
    assert np.array_equal([batch.sample_ids, batch.positions], mask.nonzero())


def test_a_fill_after_the_move_encodes_only_what_changed(cache, other, tmp_path):
    encoded = []

    def encode(keys):
        encoded.extend(keys)
        return [{"x": np.ones(3)} for _ in keys]

    cache.fill("x", ["a", "b", "c"], encode, stamps=[1, 2, 3])
    cache.export("x", tmp_path / "out")
    other.import_(tmp_path / "out", "x")
    other.fill("x", ["a", "b", "c"], encode, stamps=[1, 7, 3])
    assert encoded == ["a", "b", "c", "b"]


def test_an_older_version_and_then_the_newer(cache, other, numbers, tmp_path):
    newer = write_numbered(cache, keys=range(100, 130))
    for dataset in (numbers, newer):
        cache.export("numbers", tmp_path / dataset.digest, version=dataset.version)
        assert other.import_(tmp_path / dataset.digest, "x").digest == dataset.digest


def test_an_export_is_not_mixed_into_other_samples(cache, other, numbers, tmp_path):
    cache.export("numbers", tmp_path / "out")
    write_numbered(other, "later", keys=range(500, 503))
    write_numbered(other, "more", keys=range(101))
    other.writer("stated", {"model": "a"}).close()
    for name in ("later", "more", "stated"):
        before = other.show(name)
        with pytest.raises(latentd.ConflictError, match="something other than the start"):
            other.import_(tmp_path / "out", name)
        assert other.show(name)["digest"] == before["digest"]
        assert other.show(name)["uncommitted"] == 0


def test_a_bad_copy_is_named_and_never_stored(cache, other, numbers, tmp_path):
    index = cache.export("numbers", folder := tmp_path / "out")
    path = parts(folder)[3]
    whole = path.read_bytes()
    for content, cause in [
        (whole[:-1], "truncated"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "checksum"),
        (None, "missing"),
    ]:
        path.write_bytes(content) if content else path.unlink()
        with pytest.raises(latentd.InvalidError, match=f"{path.name}.*{cause}"):
            other.import_(folder, "x")
        assert len(other.dataset("x")) == sum(file["samples"] for file in index["files"][:3])
    path.write_bytes(whole)
    for changed, kind, cause in [
        ({"files": index["files"][1:]}, latentd.InvalidError, "do not add up"),
        ({"files": [{}]}, latentd.InvalidError, "not an export's index"),
        ({"format": 3}, latentd.ProtocolError, "has format 3"),
    ]:
        (folder / INDEX).write_text(json.dumps(index | changed))
        with pytest.raises(kind, match=cause):
            other.import_(folder, "x")
    (folder / INDEX).write_text(json.dumps(index), "utf-8-sig")
    assert other.import_(folder, "x").digest == numbers.digest


def test_an_export_overwrites_only_its_own_unfinished_work(cache, numbers, tmp_path):
    index = cache.export("numbers", folder := tmp_path / "exports/out")
    with pytest.raises(latentd.InvalidError, match="exports lie deeper"):
        cache.import_(folder.parent, "x")
    (folder / INDEX).unlink()
    parts(folder)[-1].write_bytes(b"half")
    with pytest.raises(latentd.InvalidError, match="only part of an export"):
        cache.import_(folder, "x")
    assert cache.export("numbers", folder) == index
    write_numbered(cache, keys=[100])
    with pytest.raises(latentd.ConflictError, match="name an empty folder"):
        cache.export("numbers", folder)
    assert cache.import_(shutil.move(folder, tmp_path / "moved"), "x").digest == numbers.digest


def test_what_cannot_be_exported(cache, numbers, tmp_path):
    cache.mock("mock", samples=2)
    with pytest.raises(latentd.InvalidError, match="is a mock"):
        cache.export("mock", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    (tmp_path / "file").touch()
    with pytest.raises(latentd.StorageError, match=r"cannot export to .*file"):
        cache.export("numbers", tmp_path / "file")


def test_a_dataset_without_samples(cache, tmp_path):
    cache.writer("x", {"model": "a"}).commit()
    cache.export("x", tmp_path / "out")
    copy = cache.import_(tmp_path / "out", "y")
    assert (len(copy), copy.fingerprint) == (0, {"model": "a"})
