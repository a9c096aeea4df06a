"""Every loader serves an encoded field as it would serve a plain copy of its decoded values."""

import warnings

import numpy as np
import pytest
from activations import BF16, TYPICAL_LOSS, activations, write
from support import same_bits

import latentd

NUMPY = {"framework": "numpy"}


@pytest.fixture(params=["maps", "disk"])
def daemon(start_daemon, request):
    return start_daemon(*(["--page-cache=0"] if request.param == "disk" else []))


def decoded(cache, dataset):
    return cache.copy(dataset.name, f"{dataset.name}-plain", encoding="plain", progress=False)


def assert_same_batches(ours, theirs):
    for batch, due in zip(ours, theirs, strict=True):
        assert batch.keys() == due.keys()
        assert all(same_bits(batch[name], due[name]) for name in due)


def assert_rows_are_the_samples(loader, read):
    """Blocks have more encoded rows than plain ones, so the order is another."""
    count, samples = 0, {}
    for batch in loader:
        for row, number, position in zip(
            batch["x"], batch.sample_ids, batch.positions, strict=True
        ):
            if number not in samples:
                samples[number] = read(int(number))
            assert same_bits(row, samples[number][position].astype(row.dtype))
            count += 1
    return count


@pytest.mark.parametrize("seed", range(9))
def test_loaders_on_any_mesh_and_after_a_resume(cache, seed):
    rng = np.random.default_rng(seed)
    shape = [(rng.integers(1, 300),), (3, rng.integers(1, 50)), (256,)][seed % 3]
    dtype, encoding = [BF16, "f2", "f4"][rng.integers(3)], list(TYPICAL_LOSS)[seed // 3]
    dataset = write(cache, "d", encoding=encoding, shape=shape, dtype=dtype)
    plain = decoded(cache, dataset)
    assert (plain.encoding, plain.fields) == ({}, dataset.fields)
    common = NUMPY | {"dtype": [None, "float16", "bfloat16", "float32", "float64"][seed % 5]}
    mesh = latentd.Mesh(data=(1, 2), context=(int(rng.integers(2)), 2))
    for make in [
        lambda source: source.rows(50, shuffle=False, drop_last=False, **common),
        lambda source: source.samples(2, shuffle=False, **common),
        lambda source: source.samples(3, pad=["id", "x"], shuffle=False, mesh=mesh, **common),
        lambda source: source.select(range(3, 20)).packs(
            300, by="x", shuffle=False, mesh=mesh, **common
        ),
    ]:
        assert_same_batches(make(dataset), make(plain))

    loader = dataset.rows(64, drop_last=False, window=50_000, **common)
    served = assert_rows_are_the_samples(loader, lambda key: plain.read(key, "numpy")["x"])
    assert served == dataset.num_rows
    whole, half = (
        dataset.rows(
            global_batch_size=64, ignore={"id": [3]}, mesh=latentd.Mesh(data=data), **common
        )
        for data in [(0, 1), (1, 2)]
    )
    half.load_state_dict(whole.state_dict(step=5))
    assert_same_batches(half, [{k: x[32:] for k, x in batch.items()} for batch in whole][5:])
    ours, theirs = (source.stats("x", **NUMPY) for source in (dataset, plain))
    assert same_bits(ours.mean, theirs.mean)
    assert same_bits(ours.variance, theirs.variance)


def test_rows_that_are_larger_than_a_chunk(cache):
    """With so many fields, a chunk has 128 KiB."""
    others = {f"y{number}": np.zeros(9) for number in range(150)}
    with cache.writer("d", encoding="int8") as writer:
        for key in range(2):
            writer.add({"x": activations(key, 9, (3, 50_001), "f4")} | others)
    dataset = cache.dataset("d")
    given = activations(1, 9, (3, 50_001), "f4")
    assert np.abs(dataset.read(1, "numpy")["x"] - given).mean() < 0.03
    plain, options = decoded(cache, dataset), {"fields": ["x"], "shuffle": False, **NUMPY}
    assert_same_batches(dataset.rows(6, **options), plain.rows(6, **options))
    assert_same_batches(dataset.samples(2, **options), plain.samples(2, **options))
    assert same_bits(dataset.stats("x", **NUMPY).mean, plain.stats("x", **NUMPY).mean)


def test_patches(cache):
    with cache.writer("d", encoding="int6") as writer:
        writer.add_batch({"x": [activations(key, 70, (2, 6, 10)) for key in range(4)]})
    dataset = cache.dataset("d")
    options = {"patch": (1, 2, 2), "dtype": "float32", "shuffle": False, **NUMPY}
    assert_same_batches(dataset.packs(60, **options), decoded(cache, dataset).packs(60, **options))


def test_a_mixture_decodes_each_dataset_by_its_own_calibration(cache):
    parts = [write(cache, f"d{model}", range(5), model=model) for model in range(3)]
    weights = [1, 2, 1]
    mixture, plain = (
        latentd.mix(dict(zip(each, weights, strict=True)))
        for each in (parts, [decoded(cache, part) for part in parts])
    )
    loader = mixture.rows(32, **NUMPY)
    assert assert_rows_are_the_samples(loader, lambda n: parts[n // 5].read(n % 5, "numpy")["x"])
    options = {"by": "x", "shuffle": False, **NUMPY}
    assert_same_batches(mixture.packs(300, **options), plain.packs(300, **options))
    assert same_bits(mixture.stats("x", **NUMPY).mean, plain.stats("x", **NUMPY).mean)
    for other in (write(cache, "int4", [0], "int4"), cache.dataset("d0-plain")):
        with pytest.raises(latentd.InvalidError, match=r"as int8.*`copy` them to one `encoding`"):
            latentd.mix({parts[0]: 1, other: 1}).rows(8)


def test_a_follower_under_a_size_limit(cache):
    with cache.writer("d", encoding="int4", size_limit=32 << 20) as writer:
        writer.add_batch({"x": [activations(key, 100) for key in range(10)]})
        writer.finish()
    dataset = cache.dataset("d")
    loader = dataset.rows(50, follow=True, window=9000, **NUMPY)
    assert assert_rows_are_the_samples(loader, lambda key: dataset.read(key, "numpy")["x"]) == 1000


def test_a_cast_that_overflows_warns_and_a_mask_is_refused(cache):
    x = activations(0, 100, (256,))
    x[7, 7] = 1e6
    with cache.writer("d", encoding="int8") as writer:
        writer.add({"x": x})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(latentd.DataWarning, match="infin"):
            list(cache.dataset("d").rows(100, dtype="float16", **NUMPY))
    with pytest.raises(latentd.InvalidError, match="too inexact for a mask"):
        cache.dataset("d").packs(100, mask="x")
