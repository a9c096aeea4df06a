"""Whole samples and packs from a location: the order, and what each node fetches for it."""

import collections
import re

import numpy as np
import pytest
from clips import close_all, global_steps, on_mesh, real_keys
from locations import publish
from support import Daemon, flat

import latentd

MIB = 1 << 20
COUNT = 480
WINDOW = 384 << 10  # Its blocks have 48 KiB, so that a small dataset has many.


def text(key):
    rows = 8 + 4 * (key * 7 % 5)
    values = np.arange(rows * 32, dtype=np.int32).reshape(rows, 32) + key * 1000
    return {"x": values, "mask": (np.arange(rows) < key % 9).astype(np.uint8)}


def publish_texts(location, parts=3, **options):
    """The parts take turns in key order, as those of several writers do."""
    keys = [range(part, COUNT, parts) for part in range(parts)]
    publish(str(location), *({key: text(key) for key in each} for each in keys), **options)
    return str(location)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return publish_texts(tmp_path_factory.mktemp("texts"), layout="samples")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """One node for the tests that count no fetches, which spares them a fetcher's start each."""
    daemon = Daemon(tmp_path_factory.mktemp("node"))
    try:
        with daemon.connect(timeout=20) as connection:
            yield connection
    finally:
        assert daemon.stop() == 0, daemon.log.read_text()


def traffic(cache):
    """The bytes and requests of all of a node's locations."""
    reports = [each["remote"] for each in cache.status()["datasets"] if each.get("remote")]
    return np.array([sum(r[name] for r in reports) for name in ("fetched_bytes", "requests")])


def buckets(source):
    return lambda **options: source.samples(global_batch_size=8, window=WINDOW, **options)


def packs(source):
    return lambda **options: source.packs(96, by="x", packs_per_step=8, window=WINDOW, **options)


def checked_keys(loader):
    """An epoch's keys, once each batch is found to have their values."""
    keys = []
    with loader:
        for batch in loader:
            expected = np.concatenate([text(key)["x"] for key in batch.sample_keys])
            assert np.array_equal(batch["x"].reshape(-1, 32), expected)
            keys += real_keys(batch)
    return keys


@pytest.mark.parametrize("kind", [buckets, packs])
@pytest.mark.parametrize("shuffle", [True, False])
def test_every_mesh_gets_the_same_steps_and_each_sample_once(cache, texts, kind, shuffle):
    make = kind(cache.dataset(texts))
    epochs = []
    for ranks in (1, 2, 8) if shuffle else (1, 2):
        loaders = on_mesh(make, ranks, shuffle=shuffle, drop_last=False, fields=["x"])
        epochs.append([flat(step) for step in global_steps(loaders)])
        close_all(loaders)
    assert all(epoch == epochs[0] for epoch in epochs)
    assert sorted(flat(epochs[0])) == list(range(COUNT))
    assert shuffle or kind is buckets or flat(epochs[0]) == list(range(COUNT))
    assert checked_keys(make(mesh=latentd.Mesh((3, 4)), shuffle=shuffle, framework="numpy"))


@pytest.mark.parametrize("kind", [buckets, packs])
def test_a_state_resumes_on_an_empty_node_with_another_mesh(cache, start_daemon, texts, kind):
    with kind(cache.dataset(texts))(framework="numpy") as loader:
        first = flat(global_steps([loader]))
        batches = iter(loader)
        for _ in range(5 * loader.accumulation_steps):
            next(batches)
        state = loader.state_dict()
        rest = [real_keys(batch) for batch in batches]
    assert state["order"] == 2
    assert rest != first[-len(rest) :]
    with start_daemon(name="other").connect(timeout=20) as other:
        loaders = on_mesh(kind(other.dataset(texts)), 4)
        for each in loaders:
            each.load_state_dict(state)
        assert flat(flat(global_steps(loaders))) == flat(rest)
        close_all(loaders)


def test_a_state_does_not_load_on_the_same_samples_in_other_parts(cache, texts, tmp_path):
    same = cache.dataset(publish_texts(tmp_path / "same", parts=2, layout="samples"))
    assert same.digest == cache.dataset(texts).digest
    with buckets(cache.dataset(texts))(pad=["x", "mask"], framework="numpy") as loader:
        state = loader.state_dict()
    with (
        buckets(same)(pad=["x", "mask"], framework="numpy") as loader,
        pytest.raises(latentd.Error, match="does not fit"),
    ):
        loader.load_state_dict(state)


def test_keys_views_and_skipping_serve_the_right_samples(cache, texts):
    dataset, keys = cache.dataset(texts), list(range(5, COUNT, 7))
    options = {"framework": "numpy", "drop_last": False}
    assert sorted(checked_keys(buckets(dataset)(keys=keys, **options))) == keys
    assert sorted(checked_keys(packs(dataset.select(keys=keys))(**options))) == keys
    short = dataset.packs(16, by="x", oversize="skip", window=WINDOW, **options)
    assert sorted(checked_keys(short)) == [k for k in range(COUNT) if len(text(k)["x"]) <= 16]


def test_samples_are_whole_when_the_layout_is_for_rows(cache, tmp_path):
    dataset = cache.dataset(publish_texts(tmp_path / "rows", layout="rows"))
    with pytest.warns(RuntimeWarning, match="layout"):
        loader = packs(dataset)(framework="numpy")
    assert sorted(checked_keys(loader)) == list(range(COUNT))


@pytest.mark.parametrize(("kind", "shuffle"), [(buckets, True), (packs, True), (packs, False)])
def test_a_mixture_of_a_location_and_a_stored_dataset(cache, texts, kind, shuffle):
    with cache.writer("local") as writer:
        for key in range(COUNT, COUNT + 80):
            writer.add(text(key), key=key)
    mixture = latentd.mix([(cache.dataset(texts), 2), (cache.dataset("local"), 1)])
    loader = kind(mixture)(framework="numpy", drop_last=False, shuffle=shuffle)
    served = collections.Counter(checked_keys(loader))
    assert served == {key: 1 if key < COUNT else 3 for key in range(COUNT + 80)}


def test_context_ranks_get_their_halves_and_mask_sums_are_right(cache, texts):
    loaders = on_mesh(packs(cache.dataset(texts)), context=2, mask="mask", fields=["x"])
    steps = collections.defaultdict(list)
    for index, halves in enumerate(zip(*loaders, strict=True)):
        whole = np.concatenate([text(key)["x"] for key in halves[0].sample_keys])
        values = np.concatenate([half["x"].ravel() for half in halves])
        assert np.array_equal(np.sort(values), np.sort(whole.ravel()))
        steps[index // 8, float(halves[0].global_mask_sum)] += halves[0].sample_keys
    close_all(loaders)
    for (_, total), keys in steps.items():
        assert total == sum(text(key)["mask"].sum() for key in keys)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A location of small samples in two shapes and two interleaved parts, and its bytes."""
    location = str(tmp_path_factory.mktemp("large"))
    rows = np.random.default_rng(0).choice([3, 5], 4096)
    samples = {key: {"x": np.full((n, 1024), key, np.int32)} for key, n in enumerate(rows)}
    parts = [{key: samples[key] for key in range(first, len(rows), 2)} for first in range(2)]
    publish(location, *parts, layout="samples")
    return location, int(rows.sum()) * 4096


@pytest.mark.parametrize("kind", ["samples", "packs"])
def test_nodes_fetch_the_data_once_between_them(start_daemon, large, kind):
    location, size = large
    nodes, ranks, window = 2, 4, 8 * MIB  # Blocks then have 1 MiB.
    caches = [start_daemon(name=f"node{node}").connect(timeout=20) for node in range(nodes)]
    options = {"global_batch_size": 16} if kind == "samples" else {"max_tokens": 16}
    loaders = [
        getattr(caches[rank * nodes // ranks].dataset(location), kind)(
            mesh=latentd.Mesh((rank, ranks)), window=window, framework="numpy", **options
        )
        for rank in range(ranks)
    ]
    keys = []
    for batch in flat(zip(*loaders, strict=True)):
        assert np.array_equal(np.unique(batch["x"]), sorted(batch.sample_keys))
        keys += batch.sample_keys
    fetched, requests = sum(traffic(cache) for cache in caches)
    close_all(loaders + caches)
    assert len(set(keys)) == len(keys) > 4096 - 2 * 16
    # By then, they have also read two or three windows of the next epoch.
    assert 0.99 * size < fetched < 1.05 * size + 3 * window
    assert requests < 1.5 * fetched / MIB


def test_requests_are_long_and_jobs_share_them(daemon, large):
    location, size = large
    cache = daemon.connect(timeout=20)
    dataset = cache.dataset(location)
    jobs = [dataset.samples(64, framework="numpy") for _ in range(3)]
    assert sum(1 for _ in zip(*jobs, strict=True)) == len(jobs[0])
    fetched, requests = traffic(cache)
    close_all([*jobs, cache])
    assert 0.98 * size < fetched < 1.2 * size
    assert requests <= 150 * fetched / 1e9 + 2


def test_large_samples_are_shuffled_as_stored_ones_and_fetched_alone(cache, tmp_path):
    samples = {key: {"x": np.full(32 << 10, key, np.int32)} for key in range(64)}
    publish(str(tmp_path / "big"), samples, layout="samples")
    with cache.writer("big") as writer:
        for key, sample in samples.items():
            writer.add(sample, key=key)
    orders = []
    for name in ("big", str(tmp_path / "big")):
        # A sample is as large as a block of this window.
        with cache.dataset(name).samples(4, window=MIB, framework="numpy") as loader:
            orders.append([batch["x"][:, -1].tolist() for batch in loader])
    assert orders[0] == orders[1]
    assert sorted(flat(orders[1])) == list(samples)


def test_the_window_that_a_refusal_offers_fits(start_daemon, large):
    with start_daemon("--memory", "48M").connect(timeout=20) as cache:
        dataset = cache.dataset(large[0])
        with pytest.raises(latentd.BudgetError, match="would fit") as refusal:
            dataset.packs(16, framework="numpy")
        window = int(re.search(r"window=(\d+)", str(refusal.value))[1])
        with dataset.packs(16, window=window, framework="numpy") as loader:
            assert sum(len(batch.sample_keys) for batch in loader) == 4096
        assert traffic(cache)[0] < 1.1 * large[1] + 3 * window
