"""What was stored or saved in each format must keep opening whole."""

import json
import shutil

import pytest
from support import ROOT

import latentd

FIXTURES = sorted((ROOT / "tests/fixtures").glob("format-*"))
LABELS = ("sample_ids", "positions", "sources")


def plain(fields):
    return {
        name: [array.dtype.name, list(array.shape), array.tobytes().hex()]
        for name, array in fields.items()
    }


def plain_batches(loader):
    return [
        plain(batch | {f"_{name}": getattr(batch, name) for name in LABELS if hasattr(batch, name)})
        for batch in loader
    ]


def open_loader(cache, case, *, newest=False):
    """A case is of one dataset, or of a mixture of (name, version, weight)."""
    parts = case.get("parts") or [("acts", case["version"], None)]
    parts = [(cache.dataset(name, None if newest else v), weight) for name, v, weight in parts]
    source = parts[0][0] if parts[0][1] is None else latentd.mix(parts)
    return getattr(source, case.get("kind", "rows"))(**case["options"], framework="numpy")


def settings_of(cache, name):
    report = cache.show(name)
    names = ("shared", "quota_bytes", "size_limit_bytes", "finished")
    return {name: report[name] for name in names} | {
        "cursors": [cursor["name"] for cursor in report["cursors"]]
    }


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
        loader = open_loader(cache, case)
        assert [plain_batches(loader), plain_batches(loader)] == case["epochs"]
        resumed = open_loader(cache, case, newest=True)
        resumed.load_state_dict(case["state"])
        assert plain_batches(resumed) == case["epochs"][1][case.get("taken", 1) :] != []


def test_limits_cursors_and_grants_are_as_they_were_set(fixture):
    cache, expected = fixture
    assert cache.show("acts")["uncommitted"] == 1
    for name, settings in expected.get("settings", {}).items():
        assert settings_of(cache, name) == settings


def test_it_can_still_be_written_to(fixture):
    cache, _ = fixture
    before = cache.dataset("acts")
    with cache.writer("acts") as writer:
        assert writer.add(before[0]) == 101
    assert cache.dataset("acts").keys() == [*before.keys(), 100, 101]
    assert cache.verify("acts")["ok"]
