"""What was stored or saved in each format must keep opening whole."""

import json
import shutil

import pytest
from support import ROOT

FIXTURES = sorted((ROOT / "tests/fixtures").glob("format-*"))


def plain(fields):
    return {
        name: [array.dtype.name, list(array.shape), array.tobytes().hex()]
        for name, array in fields.items()
    }


def plain_batches(loader):
    return [
        plain(batch | {"_sample_ids": batch.sample_ids, "_positions": batch.positions})
        for batch in loader
    ]


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def fixture(request, start_daemon, tmp_path):
    shutil.copytree(request.param / "store", tmp_path / "node/store")
    with start_daemon().connect() as cache:
        yield cache, json.loads((request.param / "expected.json").read_text())


def test_there_is_a_fixture_of_todays_format(daemon):
    assert (FIXTURES[-1] / "store/latentd.format").read_text() == (
        daemon.store / "latentd.format"
    ).read_text()


def test_samples_and_digests_are_as_they_were_written(fixture):
    cache, expected = fixture
    for version in expected["versions"]:
        dataset = cache.dataset(version["name"], version["version"])
        assert [dataset.digest, dataset.fingerprint] == [version["digest"], version["fingerprint"]]
        assert [
            [key, dataset.meta(key), plain(dataset.read(key, "numpy"))] for key in dataset
        ] == version["samples"]
        assert cache.verify(dataset.name)["ok"]
        with cache.writer("copy", allow_nonfinite=True) as writer:
            for key in dataset:
                writer.add(dataset[key], key, dataset.meta(key))
        assert cache.dataset("copy").digest == version["digest"]
        cache.remove("copy")


def test_batches_and_saved_states_are_as_they_were(fixture):
    cache, expected = fixture
    for case in expected["loaders"]:
        loader = cache.dataset("acts", case["version"]).rows(**case["options"], framework="numpy")
        assert [plain_batches(loader), plain_batches(loader)] == case["epochs"]
        resumed = cache.dataset("acts").rows(**case["options"], framework="numpy")
        resumed.load_state_dict(case["state"])
        assert plain_batches(resumed) == case["epochs"][1][1:]


def test_it_can_still_be_written_to(fixture):
    cache, _ = fixture
    before = cache.dataset("acts")
    with cache.writer("acts") as writer:
        assert writer.add(before[0]) == 101
    assert cache.dataset("acts").keys() == [*before.keys(), 100, 101]
    assert cache.verify("acts")["ok"]
