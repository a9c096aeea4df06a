import os
import signal

import ml_dtypes
import pytest
from locations import contents, counts, sample
from support import python

import latentd
from latentd._remote import objects

FINGERPRINT = {"model": "toy", "layer": 3}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setenv("LATENTD_PART_BYTES", "40000")
    monkeypatch.setattr(objects, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(objects, "EXTENT_BYTES", 9000)


def write(cache, name="source", keys=range(40), fields=("acts", "half", "label", "tokens")):
    """With meta, stamps and masks on some samples."""

    def made(key):
        tensors = sample(key) | {"half": sample(key)["acts"][:, :3].astype(ml_dtypes.bfloat16)}
        return {field: tensors[field] for field in fields}

    stamped = [key for key in keys if len(sample(key)["tokens"]) % 3 == 0]
    cache.fill(
        name,
        stamped,
        lambda some: map(made, some),
        stamps=[f"stamp {key}" for key in stamped],
        fingerprint=FINGERPRINT,
        progress=False,
    )
    with cache.writer(name) as writer:
        for key in set(keys) - set(stamped):
            tokens = sample(key)["tokens"]
            mask = tokens % 4 > 0 if len(tokens) % 3 == 1 else None
            writer.add(made(key), key, {"é": key} if len(tokens) % 2 else None, mask=mask)
    return cache.dataset(name)


@pytest.mark.parametrize(
    ("layout", "keys"), [("rows", range(-5, 35)), ("samples", [f"a/é{n}" for n in range(40)])]
)
def test_all_four_directions_keep_everything(cache, tmp_path, layout, keys):
    source = write(cache, keys=keys)
    copies = [
        cache.copy("source", tmp_path / "one", layout=layout),
        cache.copy(tmp_path / "one", tmp_path / "two"),
        cache.copy(tmp_path / "two", "back"),
        cache.copy("back", "again"),
    ]
    for copy in copies:
        assert (copy.digest, copy.version, copy.fingerprint) == (source.digest, 1, FINGERPRINT)
        assert contents(copy) == contents(source)
    assert cache.show(tmp_path / "two")["layout"] == layout
    assert len(counts(tmp_path / "one")) > 2


def test_some_fields_and_keys_have_the_digest_of_writing_only_those(cache, tmp_path):
    write(cache)
    chosen = {"fields": ["tokens", "half"], "keys": range(3, 40, 2)}
    expected = write(cache, "expected", **chosen)
    cache.copy("source", tmp_path / "all")
    for number, source in enumerate(["source", tmp_path / "all"]):
        for target in (f"some-{number}", tmp_path / f"some-{number}"):
            for _ in range(2):
                copy = cache.copy(source, target, **chosen)
                assert (copy.digest, copy.version) == (expected.digest, 1)
            assert contents(copy) == contents(expected)


def test_a_copy_of_a_location_has_its_newest_samples(cache, tmp_path):
    with cache.writer(tmp_path / "place") as writer:
        for key in range(30):
            writer.add(sample(key), key)
        writer.commit()
        writer.remove([1, 29])
        writer.replace(sample(2, seed=1), 2)
    assert contents(cache.copy(tmp_path / "place", "back")) == contents(
        cache.dataset(tmp_path / "place")
    )


def test_copies_add_up_and_refuse_what_disagrees(cache, tmp_path):
    whole, place = write(cache), tmp_path / "place"
    cache.copy("source", place, keys=range(25))
    assert cache.copy("source", place, keys=range(20, 40)).digest == whole.digest
    assert sum(counts(place)) == 40
    with pytest.raises(latentd.ConflictError, match="has the fields"):
        cache.copy("source", place, fields=["acts"])
    with pytest.raises(latentd.ConflictError, match="layout 'rows', not 'samples'"):
        cache.copy("source", place, layout="samples")
    with cache.writer("source") as writer:
        writer.replace(whole.read(1, "numpy"), 0)
    with pytest.raises(latentd.ConflictError, match="key 0 with other bytes"):
        cache.copy("source", place)
    cache.writer("other", {"model": "toy", "layer": 4}).commit()
    with pytest.raises(latentd.ConflictError, match="'layer' is 3 there and 4 here"):
        cache.copy("other", place)
    assert cache.dataset(place).version == 2


def test_bad_arguments_leave_no_location(cache, tmp_path):
    write(cache, keys=range(3))
    cache.mock("mock", samples=2)
    for source, options, message in [
        ("source", {"fields": ["x"]}, "no field 'x'"),
        ("source", {"fields": []}, "at least one"),
        ("source", {"keys": [77]}, "such as 77"),
        ("source", {"layout": "columns"}, "'columns'"),
        ("mock", {}, "is a mock"),
        (tmp_path / "nothing", {}, "no dataset at"),
    ]:
        with pytest.raises(ValueError, match=message):
            cache.copy(source, tmp_path / "place", **options)
    assert not (tmp_path / "place").exists()
    with pytest.raises(latentd.ConflictError, match="holds other things"):
        cache.copy("source", tmp_path)


KILLED = """
import os, signal, sys, latentd
from latentd._remote.storage import Storage
put, left = Storage.put, [int(sys.argv[3])]
def dying_put(*arguments):
    put(*arguments)
    left[0] -= 1
    if left[0] <= 0:
        os.kill(os.getpid(), signal.SIGKILL)
Storage.put = dying_put
latentd.connect(sys.argv[1]).copy("source", sys.argv[2])
"""


def test_a_killed_copy_publishes_nothing_and_resumes(daemon, cache, tmp_path):
    source, place = write(cache), tmp_path / "place"
    assert python(KILLED, daemon.socket, place, 10, check=False).returncode == -signal.SIGKILL
    with pytest.raises(latentd.NotFoundError):
        cache.dataset(place)
    before = {path: os.stat(path).st_ino for path in (place / "data").iterdir()}
    assert before
    code = "import sys, latentd; latentd.connect(sys.argv[1]).copy('source', sys.argv[2])"
    python(code, daemon.socket, place)
    assert {path: os.stat(path).st_ino for path in before} == before
    assert contents(cache.dataset(place)) == contents(source)


def test_through_a_bucket(cache, s3):
    source, place, options = write(cache), s3.url("copy"), {"storage_options": s3.options}
    assert cache.copy("source", place, **options).digest == source.digest
    assert contents(cache.copy(place, "back", **options)) == contents(source)
    assert cache.verify(place, **options)["ok"]
    assert cache.gc(place, grace=0, **options)["removed_objects"] == 0
    cache.remove(place, **options)
    assert not [entry for page in s3.store("copy").list() for entry in page]


def test_a_sample_beyond_a_part_is_refused():
    with pytest.raises(latentd.InvalidError, match="'big' has 1073741825 bytes"):
        list(objects.split([objects.Sample("big", (), 2**30 + 1)], 2**30))


def test_parts_fill_up_to_each_limit():
    def sizes(count, size, meta=b""):
        samples = (objects.Sample(key, (1,), size, meta=meta) for key in range(count))
        return [len(part) for part in objects.split(samples, 2**30)]

    assert sizes(1025, 2**20) == [1024, 1]
    assert sizes(262_145, 1) == [262_144, 1]
    assert sizes(30, 1, bytes(2**20)) == [29, 1]
