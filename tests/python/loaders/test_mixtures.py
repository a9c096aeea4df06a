"""Mixtures: proportions, bytes, meshes and resuming."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from support import flat, flip_byte_after, ids, joined, numbered_sample, same_bits, write_numbered

import latentd


def write_ragged(cache, name, keys, base, longest=30, width=4):
    """Ids count from `base`, and a sample's meta is its first one."""
    rng = np.random.default_rng(base)
    with cache.writer(name) as writer:
        for key in keys:
            numbers = base + np.arange(rng.integers(1, longest))
            fields = {"id": numbers, "x": np.repeat(numbers[:, None], width, 1).astype(np.float32)}
            writer.add(fields, key, meta=base)
            base += len(numbers)
    return cache.dataset(name)


@pytest.fixture
def pair(cache):
    """1,000 rows with ids from 0, and 200 with ids from 5,000."""
    return write_numbered(cache, "a"), write_numbered(cache, "b", keys=range(500, 520))


def test_an_epoch_serves_every_dataset_whole_and_in_proportion(pair):
    a, b = pair
    loader = latentd.mix([(a, 0.7), (b, 0.3)]).rows(64, drop_last=False)
    served = Counter(flat(ids(loader)))
    assert [served[i] for i in range(1000)] == [1] * 1000
    repeats = Counter(served[i] for i in range(5000, 5200))
    assert repeats == {2: 171, 3: 29}  # 1,000 * 0.3 / 0.7 is 429.
    assert loader.plan()["mixture"] == [
        {"dataset": "a", "weight": 0.7, "eligible": 1000, "served": 1000},
        {"dataset": "b", "weight": 0.3, "eligible": 200, "served": 429},
    ]
    assert latentd.mix([(a, 7), (b, 3)]).digest == loader.dataset.digest
    assert latentd.mix([(a, 3), (b, 7)]).digest != loader.dataset.digest


def test_each_batch_is_mixed(cache):
    a = write_numbered(cache, "a", range(400), rows=64, width=512)
    b = write_numbered(cache, "b", range(400, 500), rows=64, width=512)
    shares = [
        batch.sources.float().mean() for batch in latentd.mix([(a, 0.7), (b, 0.3)]).rows(1024)
    ]
    assert len(shares) == 35
    assert 0.24 < min(shares) < max(shares) < 0.36


@pytest.mark.parametrize("flags", [(), ("--page-cache=0",)], ids=["mapped", "from disk"])
@pytest.mark.parametrize("seed", range(4))
def test_any_mixture_gives_its_datasets_bytes_in_proportion(start_daemon, flags, seed):
    rng = np.random.default_rng(seed)
    with start_daemon(*flags).connect() as cache:
        datasets = [
            write_ragged(cache, f"d{i}", range(rng.integers(3, 40)), 10_000 * i, width=600)
            for i in range(rng.integers(1, 5))
        ]
        weights = rng.uniform(0.1, 1, len(datasets))
        mixture = latentd.mix(zip(datasets, weights, strict=True))
        options = {"drop_last": False, "framework": "numpy", "shuffle": seed != 0}
        keys, served = mixture.keys(), Counter()
        for batch in mixture.rows(50, ignore={"id": [0, 10_001]}, window=1 << 19, **options):
            assert (batch["x"] == batch["id"][:, None]).all()
            assert (batch.sources == batch["id"] // 10_000).all()
            dataset, key = datasets[batch.sources[0]], keys[batch.sample_ids[0]]
            assert dataset.meta(key) + batch.positions[0] == batch["id"][0]
            served.update(batch["id"].tolist())
        sizes = np.array([d.num_rows - (i < 2) for i, d in enumerate(datasets)])
        assert len(served) == sizes.sum()
        for i, share in enumerate(weights * (sizes / weights).max()):
            counts = [count for row, count in served.items() if row // 10_000 == i]
            assert abs(sum(counts) - share) <= 0.501
            assert max(counts) - min(counts) <= 1

        served = Counter()
        for pack in mixture.packs(64, **options):
            assert (pack["x"] == pack["id"][:, None]).all()
            assert pack["id"][pack.cu_seqlens["id"][:-1]].tolist() == pack.meta
            assert pack.sample_keys == [keys[i] for i in pack.sample_ids]
            served.update(pack.sources.tolist())
        sizes = np.array([len(d) for d in datasets])
        np.testing.assert_allclose(
            [served[i] for i in range(len(sizes))], weights * (sizes / weights).max(), atol=0.501
        )


KINDS = {
    "rows": {"global_batch_size": 24, "window": 2000},
    "samples": {"global_batch_size": 12, "pad": ["id", "x"]},
    "packs": {"max_tokens": 64, "packs_per_step": 12},
}


def steps_of(mixture, kind, ranks, state=None):
    shares = []
    for rank in range(ranks):
        with getattr(mixture, kind)(**KINDS[kind], mesh=latentd.Mesh(data=(rank, ranks))) as loader:
            if state:
                loader.load_state_dict(state)
            batches, size = ids(loader), loader.accumulation_steps
            shares.append([flat(batches[i : i + size]) for i in range(0, len(batches), size)])
    return joined(shares)


@pytest.mark.parametrize("kind", KINDS)
def test_the_order_is_that_of_any_mesh_and_resumes_after_the_datasets_change(daemon, cache, kind):
    def mixed():
        return latentd.mix([(cache.dataset("a"), 2), (cache.dataset("b").select(range(20)), 1)])

    write_ragged(cache, "a", range(200), 0)
    write_ragged(cache, "b", range(30), 10_000)
    expected = steps_of(mixed(), kind, 1)
    assert len(expected) > 4
    assert steps_of(mixed(), kind, 3) == steps_of(mixed(), kind, 4) == expected

    loader = getattr(mixed(), kind)(**KINDS[kind])
    loader.seek(3 * loader.accumulation_steps)
    state = loader.state_dict()
    write_ragged(cache, "a", range(200, 230), 5000)
    assert steps_of(mixed(), kind, 2) != expected
    daemon.restart()
    assert steps_of(mixed(), kind, 2, state) == expected[3:]
    assert flat(ids(loader)) == flat(expected[3:])

    resumed = getattr(mixed(), kind)(**KINDS[kind])
    resumed.load_state_dict(state)
    assert len(resumed.dataset.datasets[0]) == 200
    copy = pickle.loads(pickle.dumps(resumed))
    for batch in copy:
        firsts = torch.tensor([batch.meta] if kind != "rows" else [batch["id"].tolist()])[0]
        assert (batch.sources == firsts // 10_000).all()
    assert copy.epoch == 1


@pytest.mark.filterwarnings("ignore::latentd.DataWarning")
@pytest.mark.parametrize("seed", range(3))
def test_the_plan_counts_what_the_first_epoch_serves(cache, seed):
    a, b = write_ragged(cache, "a", range(90), 0, 8), write_ragged(cache, "b", range(31), 10_000)
    mixture, options = latentd.mix([(a, 2), (b, 1 + seed)]), {"seed": seed, "shuffle": seed > 0}
    for loader in (
        mixture.rows(190, **options),
        mixture.samples(6, **options),
        mixture.packs(15, oversize="skip", packs_per_step=4, **options),
    ):
        planned = [part["served"] for part in loader.plan()["mixture"]]
        served = Counter(flat(batch.sources[: batch.valid].tolist() for batch in loader))
        assert planned == [served[0], served[1]]
        assert loader.dropped or loader.plan()["skipped"]


def test_a_state_of_other_weights_or_data_is_refused(cache, pair):
    a, b = pair
    state = latentd.mix([(a, 0.7), (b, 0.3)]).rows(8).state_dict()
    with pytest.raises(latentd.ConflictError, match=r'"0.7,0.3" in the state and "0.5,0.5" here'):
        latentd.mix([(a, 1), (b, 1)]).rows(8).load_state_dict(state)
    with pytest.raises(latentd.ConflictError, match="other data"):
        latentd.mix([(b, 0.7), (a, 0.3)]).rows(8).load_state_dict(state)
    with pytest.raises(latentd.ConflictError, match="other data"):
        a.rows(8).load_state_dict(state)
    with pytest.raises(latentd.ConflictError, match="weights is missing"):
        latentd.mix([(a, 1)]).rows(8).load_state_dict(a.rows(8).state_dict())


def test_unshuffled_datasets_take_turns(pair):
    a, b = pair
    loader = latentd.mix([(a, 3), (b, 1)]).samples(8, shuffle=False)
    first = next(iter(loader))
    assert first.sample_keys == [0, 500, 1, 2, 3, 501, 4, 5]


def test_buckets_span_the_datasets_and_keys_of_both_kinds_are_told_apart(cache):
    a = write_numbered(cache, "a", range(6))
    with cache.writer("b") as writer:
        for key in range(6):
            writer.add(numbered_sample(key + 10, rows=10 + key % 2), f"clip {key}")
    mixture = latentd.mix([(a, 1), (cache.dataset("b"), 1)])
    batches = list(mixture.samples(9, drop_last=False))
    assert sorted(sorted(batch.sample_keys) for batch in batches) == [
        [*"012345", "clip 0", "clip 2", "clip 4"],
        ["clip 1", "clip 3", "clip 5"],
    ]
    assert mixture.keys()[5:7] == [5, "clip 0"]


@pytest.mark.parametrize("flags", [(), ("--page-cache=0",)], ids=["mapped", "from disk"])
def test_mocks_mix_with_stored_samples(start_daemon, flags):
    with start_daemon(*flags).connect() as cache:
        mock = cache.mock("mock", samples=5, width=1500, tokens=400)
        with cache.writer("real") as writer:
            writer.add(cache.mock("other", samples=1, width=1500, tokens=400, seed=1)[0])
        mixture = latentd.mix([(mock, 1), (cache.dataset("real"), 1)])
        whole = [d.read(key, "numpy")["activations"] for d in mixture.datasets for key in d]
        for batch in mixture.rows(500, framework="numpy"):
            rows = [whole[i][row] for i, row in zip(batch.sample_ids, batch.positions, strict=True)]
            assert same_bits(batch["activations"], rows)
        for batch in mixture.samples(2, framework="numpy"):
            assert same_bits(batch["activations"], [whole[i] for i in batch.sample_ids])


def test_only_the_fields_that_all_have_alike_are_served(cache, pair):
    with cache.writer("c") as writer:
        sample = numbered_sample(900)
        writer.add({"id": sample["id"], "x": sample["x"].astype(np.float16), "more": sample["id"]})
    mixture = latentd.mix([(pair[0], 1), (cache.dataset("c"), 0)])
    assert mixture.fields == {"id": "int64"}
    for fields in (None, ["x"]):
        with pytest.raises(latentd.InvalidError, match=r"'x' of 'c' \(float16, 2 axes\).*: 'id'$"):
            mixture.rows(10, fields=fields)
    assert sorted(flat(ids(mixture.rows(10, fields=["id"])))) == list(range(1000))


def test_mixtures_that_cannot_work_are_refused(cache, pair):
    a, b = pair
    narrow = write_numbered(cache, "narrow", range(3), width=2)
    cases = {
        "1 to 256 datasets, not 0": lambda: latentd.mix([]),
        "1 to 256 datasets, not 257": lambda: latentd.mix([(a, 1)] * 257),
        "a pair such as": lambda: latentd.mix([a, b]),
        "that of 'b' is -1": lambda: latentd.mix([(a, 1), (b, -1)]),
        "that of 'a' is nan": lambda: latentd.mix([(a, float("nan"))]),
        "all weights": lambda: latentd.mix([(a, 0), (b, 0)]),
        "under a billionth": lambda: latentd.mix([(a, 1), (b, 1e-12)]),
        "`select` a part": lambda: latentd.mix([(a, 1e-9), (b, 1)]).rows(8),
        "takes no `keys`": lambda: latentd.mix([(a, 1)]).rows(8, keys=[1]),
        "cannot be followed": lambda: latentd.mix([(a, 1)]).rows(8, follow=True),
        "takes no mixture": lambda: latentd.mix([(a, 1)]).rows(8, partitioned=True),
        "differ in width": lambda: latentd.mix([(a, 1), (narrow, 1)]).rows(8),
        "'b' has no rows": lambda: latentd.mix([(a, 1), (b, 1)]).rows(
            8, ignore={"id": range(5000, 5200)}
        ),
    }
    for message, attempt in cases.items():
        with pytest.raises(latentd.InvalidError, match=message):
            attempt()


def test_a_mixture_holds_its_datasets_and_leaves_nothing_behind(daemon, cache, pair):
    loader = latentd.mix(zip(pair, (1, 1), strict=True)).rows(8)
    with pytest.raises(latentd.BusyError, match="loaders: 1"):
        cache.remove("b")
    loader.close()
    assert cache.show("b")["streams"] == 0
    cache.remove("b")
    assert [path.name for path in (daemon.store / "datasets").iterdir()] == ["a"]
    assert cache.status()["memory"]["used_bytes"] == 0


def test_damage_in_one_dataset_is_never_served(daemon, pair):
    flip_byte_after(daemon.segments("b")[0], np.full(8, 5007, np.float32).tobytes())
    with pytest.raises(latentd.DamagedError, match=r"sample 5\d\d of dataset 'a, b'"):
        list(latentd.mix(zip(pair, (1, 1), strict=True)).rows(8))


@pytest.mark.parametrize("kind", ["rows", "samples"])
def test_a_shuffled_loader_and_one_in_order_do_not_take_each_others_blocks(start_daemon, kind):
    with start_daemon("--page-cache=0").connect() as cache:
        parts = write_numbered(cache, "a"), write_numbered(cache, "b", keys=range(500, 520))
        loader = getattr(latentd.mix(zip(parts, (1, 1), strict=True)), kind)
        alone = []
        for shuffle in True, False:
            with loader(8, shuffle=shuffle) as only:
                alone.append(ids(only))
        both = [loader(8, shuffle=shuffle) for shuffle in (True, False)]
        assert [ids(each) for each in both] == alone
