"""A location as a dataset: the same samples and batches on any nodes."""

import itertools
import multiprocessing
import os
import pickle
import re
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from numbered_location import Location, checked_ids, fetchers
from support import (
    JOBS,
    ROOT,
    flat,
    job_results,
    joined,
    python,
    run,
    stop_embedded,
    wait_until,
    write_numbered,
)
from users import BOB, shared_daemon

import latentd

NUMPY = {"framework": "numpy"}


@pytest.fixture
def place(tmp_path):
    """100 samples of 16 rows, in two versions and three parts."""
    return Location(tmp_path / "place").publish(range(30)).publish(range(30, 70), range(70, 100))


def fetched(cache, location):
    return cache.show(location.url)["remote"]["fetched_bytes"]


def test_a_location_has_the_samples_versions_and_digests_of_a_stored_dataset(cache, place):
    dataset, stored = place.open(cache), write_numbered(cache, rows=16, width=64)
    assert (dataset.name, dataset.version, dataset.digest) == (place.url, 2, stored.digest)
    assert (dataset.keys(), dataset.fingerprint) == (stored.keys(), {"model": "m"})
    assert np.array_equal(dataset.read(42, "numpy")["x"], place.sample(42)["x"])
    assert np.array_equal(dataset.stats("x", **NUMPY).mean, stored.stats("x", **NUMPY).mean)
    assert len(place.open(cache, 1)) == 30
    assert cache.datasets() == ["numbers"]
    report = cache.show(place.url)
    assert [report[name] for name in ("name", "samples", "parts", "layout")] == [
        place.url,
        100,
        3,
        "rows",
    ]
    place.publish([100])
    assert (len(dataset), len(place.open(cache))) == (100, 101)


def test_rows_filters_views_and_mixtures(cache, place):
    def served(source, **options):
        return flat(checked_ids(source.rows(50, drop_last=False, **NUMPY, **options)))

    dataset = place.open(cache)
    order = served(dataset)
    assert order != sorted(order) == list(range(1600))
    assert sorted(served(dataset, ignore={"id": [3, 900]})) == sorted(set(order) - {3, 900})
    view = dataset.select([5, 77])
    assert view.name == place.url
    assert sorted(served(view)) == [*range(80, 96), *range(1232, 1248)]
    stored = write_numbered(cache, keys=range(100, 200), rows=16, width=64)
    assert sorted(served(latentd.mix([(dataset, 1), (stored, 1)]))) == list(range(3200))
    with pytest.warns(RuntimeWarning, match=r"shuffle=False.*layout=\"samples\""):
        assert served(dataset, shuffle=False) == list(range(1600))
    with pytest.warns(RuntimeWarning, match=r"samples\(\) needs many more"):
        assert sorted(flat(flat(checked_ids(dataset.samples(4, **NUMPY))))) == list(range(1600))
    with pytest.raises(latentd.InvalidError, match="leave out partitioned"):
        dataset.rows(8, partitioned=True)


def test_only_what_the_local_cache_lacks_of_a_range_is_fetched(daemon, cache, tmp_path):
    place = Location(tmp_path / "place", layout="samples", rows=4096, width=256).publish([0])
    size = place.sample(0)["x"].nbytes
    dataset, second_half = place.open(cache, cache_size=2 * size), {"id": range(2048, 4096)}
    for _ in dataset.rows(64, fields=["x"], ignore=second_half, shuffle=False, **NUMPY):
        pass
    daemon.restart()
    assert np.array_equal(dataset.read(0, "numpy")["x"], place.sample(0)["x"])
    assert 0.4 * size < fetched(cache, place) < 0.6 * size


def test_beyond_64_nodes_a_larger_window_is_advised(cache, tmp_path, monkeypatch):
    dataset = Location(tmp_path / "place", rows=64).publish(range(16)).open(cache)
    monkeypatch.setenv("WORLD_SIZE", "1024")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    options = {"global_batch_size": 1024, "mesh": latentd.Mesh(data=(0, 1024)), **NUMPY}
    with pytest.warns(RuntimeWarning, match="128 nodes fetch the same bytes.*window=8 << 30"):
        dataset.rows(**options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dataset.rows(window=8 << 30, **options)


def test_the_readme_trains_from_a_bucket(s3, tmp_path, monkeypatch):
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    seen = []
    names = {
        "latentd": latentd,
        "keys": range(64),
        "encode": lambda keys: [{"resid": np.full((128, 8), key)} for key in keys],
        "train": lambda rows: seen.extend(rows[:, 0].tolist()),
    }
    exec(example.replace("s3://bucket/gpt2", s3.url("readme")), names)
    names["cache"].close()
    stop_embedded(tmp_path / "cache")
    assert sorted(seen) == sorted(list(range(64)) * 128)


def test_samples_and_packs(cache, tmp_path):
    place = Location(tmp_path / "place", layout="samples", rows=lambda key: 1 + key % 3)
    dataset = place.publish(range(24), range(24, 60)).open(cache)
    every = sorted(flat(place.sample(key)["id"].tolist() for key in range(60)))
    assert sorted(flat(flat(checked_ids(dataset.samples(4, **NUMPY))))) == every
    packs = dataset.packs(12, by="x", drop_last=False, **NUMPY)
    assert sorted(flat(checked_ids(packs))) == every
    with pytest.warns(RuntimeWarning, match="far fewer samples"):
        rows = dataset.rows(8, **NUMPY)
    assert sorted(flat(checked_ids(rows))) == every


def test_any_number_of_empty_nodes_gives_the_same_batches_and_resumes(start_daemon, tmp_path):
    place = Location(tmp_path / "place", rows=64, width=256)
    place.publish(*(range(first, first + 64) for first in range(0, 256, 64)))
    with ExitStack() as stack:
        caches = [stack.enter_context(start_daemon(name=f"n{n}").connect()) for n in range(8)]

        def loaders(nodes):
            return [
                place.open(cache).rows(
                    global_batch_size=512, mesh=latentd.Mesh(data=(rank, len(nodes))), **NUMPY
                )
                for rank, cache in enumerate(nodes)
            ]

        def epoch(loaders):
            return [flat(step) for step in zip(*map(checked_ids, loaders), strict=True)]

        (alone,) = loaders(caches[:1])
        expected, state = epoch([alone]), alone.state_dict() | {"epoch": 0, "step": 20}
        assert sorted(flat(expected)) == list(range(256 * 64))
        place.publish([1000])
        resumed = loaders(caches[1:3])
        for loader in resumed:
            with pytest.warns(latentd.DataWarning, match="goes back to the data"):
                loader.load_state_dict(state)
        assert epoch(resumed) == expected[20:]
        place.open = lambda cache: cache.dataset(place.url, 1)
        assert epoch(loaders(caches)) == expected


def test_ranks_agree_when_a_location_changes_between_their_opens(start_daemon, tmp_path):
    sockets = [start_daemon(name=name).socket for name in "ab"]
    environment = os.environ | {"PYTHONPATH": str(JOBS.parent)}
    run(sys.executable, JOBS / "location.py", tmp_path, *sockets, env=environment)
    ranks = job_results(tmp_path, 2)
    assert [rank["opened"] for rank in ranks] == [1, 2]
    for name, first in [("rows", 0), ("mixture", 0), ("followed", 64)]:
        assert sorted(flat(joined([rank[name] for rank in ranks]))) == list(range(first, 128))
    for rank in ranks:
        assert rank["pinned"].startswith("ConflictError: the ranks disagree: digest")
        assert rank["cursors"] == ["job"]


def test_a_field_that_is_not_served_is_not_fetched(cache, tmp_path):
    place = Location(tmp_path / "place", rows=256, width=256).publish(range(32))
    dataset = place.open(cache)
    assert fetched(cache, place) == 0
    assert len(list(dataset.rows(512, fields=["id"], **NUMPY))) == 16
    assert 0 < fetched(cache, place) < dataset.num_rows * 1024 / 20


def test_the_local_cache_is_bounded_and_outlives_the_daemon(daemon, tmp_path):
    place = Location(tmp_path / "place", rows=256, width=256).publish(range(16), range(16, 32))
    with daemon.connect() as cache:
        expected = checked_ids(place.open(cache, cache_size=64 << 20).rows(512, **NUMPY))
        assert 8 << 20 <= cache.show(place.url)["remote"]["cache_bytes"] <= 64 << 20
    daemon.restart()
    with daemon.connect() as cache:
        assert checked_ids(place.open(cache).rows(512, **NUMPY)) == expected
        assert fetched(cache, place) == 0
        place.open(cache, cache_size=0)
        assert cache.show(place.url)["remote"]["cache_bytes"] == 0


def test_a_node_reads_each_index_once(daemon, proxy, tmp_path):
    place = Location(proxy.url(tmp_path.name), proxy.options).publish(*([n] for n in range(20)))

    def open_it(_):
        with daemon.connect() as cache:
            return cache.show(place.url, storage_options=place.options)["samples"]

    # A stall of no time only counts the requests.
    proxy.set(stall=1, stall_seconds=0, match="/(indexes|data)/")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(open_it, range(8))) == [20] * 8
    assert 20 <= proxy.counts()["faults"] < 40


def test_keys_metas_masks_and_removals_arrive(cache, tmp_path):
    def change(name):
        with cache.writer(name) as writer:
            for key in ["b", "é", "a", "gone"]:
                rows = np.arange(12.0).reshape(4, 3) + len(key)
                meta = {"key": key} if key != "b" else None
                writer.add(
                    {"x": rows}, key=key, meta=meta, mask=np.array([1, 0, key == "a", 1]) > 0
                )
        with cache.writer(name) as writer:
            writer.remove("gone")
            writer.replace({"x": np.ones((2, 3))}, key="b")
        return cache.dataset(name)

    stored, remote = change("stored"), change(str(tmp_path / "place"))
    assert (remote.keys(), remote.digest) == (["a", "b", "é"], stored.digest)
    for key in remote:
        ours, theirs = (each.read(key, "numpy", with_info=True) for each in (remote, stored))
        assert all(np.array_equal(ours[name], theirs[name]) for name in ("x", "_positions"))
        assert remote.meta(key) == stored.meta(key)


def test_what_is_no_dataset_says_so(cache, place, tmp_path):
    with pytest.raises(latentd.NotFoundError, match="there is no dataset at"):
        cache.dataset(tmp_path / "nothing")
    with pytest.raises(latentd.InvalidError, match=r"other things, such as 'node/'"):
        cache.dataset(tmp_path)
    with pytest.raises(latentd.NotFoundError, match="versions 1 to 2, and no 3"):
        place.open(cache, 3)
    with pytest.raises(latentd.TimedOutError, match="no committed rows"):
        Location(tmp_path / "empty").open(cache, wait=0.01)
    with pytest.raises(latentd.InvalidError, match="cache_size must be"):
        place.open(cache, cache_size=-1)
    with pytest.raises(latentd.InvalidError, match="are for a location"):
        cache.dataset("numbers", cache_size=1)


def test_a_location_that_is_made_anew_is_another_dataset(cache, place, tmp_path):
    old = place.open(cache)
    os.rename(place.url, tmp_path / "moved")
    new = Location(place.url).publish([7]).open(cache)
    assert (len(old), new.keys()) == (100, [7])


def test_pickles_hold_no_secret_and_open_in_another_process(cache, s3, tmp_path, no_aws):
    place = Location(s3.url(tmp_path.name), s3.options).publish(range(10))
    dataset = place.open(cache)
    loader = dataset.select(range(8)).rows(16, **NUMPY)
    saved = pickle.dumps((dataset, loader))
    shown = repr((saved, loader.state_dict(), loader.plan(), cache.status(), cache.show(place.url)))
    assert s3.options["secret_access_key"] not in shown
    assert s3.options["access_key_id"] not in shown
    (tmp_path / "saved").write_bytes(saved)
    code = """
import pickle
import re, sys
dataset, loader = pickle.load(open(sys.argv[1], "rb"))
print(dataset.name, [batch["id"].tolist() for batch in loader])
"""
    assert python(code, tmp_path / "saved").stdout == f"{place.url} {checked_ids(loader)}\n"


def test_forked_dataloader_workers(cache, s3, tmp_path):
    torch = pytest.importorskip("torch")
    dataset = Location(s3.url(tmp_path.name), s3.options).publish(range(10)).open(cache)
    workers = {"num_workers": 1, "batch_size": None, "multiprocessing_context": "fork"}
    through = checked_ids(torch.utils.data.DataLoader(dataset.rows(16), **workers))
    assert through == checked_ids(dataset.rows(16))
    samples = torch.utils.data.DataLoader(dataset, sampler=[3], **workers)
    assert checked_ids(samples) == [list(range(48, 64))]


def test_a_spawned_process_gets_the_credentials_and_starts_a_fetcher(daemon, s3, tmp_path, no_aws):
    place = Location(s3.url(tmp_path.name), s3.options).publish(range(10))
    with daemon.connect() as cache:
        dataset = place.open(cache)
    wait_until(lambda: not fetchers(dataset))
    child = multiprocessing.get_context("spawn").Process(target=dataset.read, args=(3, "numpy"))
    child.start()
    child.join()
    assert child.exitcode == 0


def test_another_user_gets_nothing_until_it_is_shared(s3, tmp_path):
    place = Location(s3.url(tmp_path.name), s3.options).publish(range(10))
    denied = {"storage_options": s3.options_of("stranger")}
    with shared_daemon() as daemon, daemon.connect() as ours:
        dataset = place.open(ours)
        expected = checked_ids(dataset.rows(16, **NUMPY))
        with daemon.cache_of(BOB) as theirs:
            with pytest.raises(latentd.AccessError, match="403"):
                theirs.dataset(place.url, **denied)
            with pytest.raises(latentd.AccessError):
                theirs.dataset(dataset._local_name)
        ours.share(place.url, read=BOB)
        with daemon.cache_of(BOB) as theirs:
            with pytest.warns(latentd.DataWarning, match="user 0 has opened"):
                shared = theirs.dataset(place.url, **denied)
            assert checked_ids(itertools.islice(shared.rows(16, **NUMPY), 10)) == expected
