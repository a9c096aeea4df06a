"""Values that would be wrong without a word: casts, repeats, positions and rows of channels."""

import collections
import warnings

import ml_dtypes
import numpy as np
import pytest

import latentd

BF16 = ml_dtypes.bfloat16
LIMITS = [
    # The largest that stays finite, and the least that does not.
    ("float32", "float16", 65519.99, 65520.0),
    (BF16, "float16", 65280.0, 65536.0),
    ("float64", "float16", 65519.999999, 1e300),
    ("float32", "bfloat16", 3.396e38, 3.3962e38),
    ("float64", "float32", 3.4028235e38, 3.41e38),
]


@pytest.mark.parametrize(("stored", "dtype", "fits", "overflows"), LIMITS)
@pytest.mark.parametrize("width", [3, 1000])
def test_a_cast_warns_of_each_batch_that_overflows(cache, stored, dtype, fits, overflows, width):
    values = [fits, -fits, np.inf, np.nan, overflows, -overflows, 1]
    with cache.writer("d", allow_nonfinite=True) as writer:
        for value in values:
            x = np.ones((1, width), stored)
            x[0, width // 2] = value
            writer.add({"x": x})
    options = {"dtype": dtype, "shuffle": False, "framework": "numpy"}
    dataset = cache.dataset("d")
    for loader in dataset.rows(1, **options), dataset.samples(1, **options):
        batches, warned = iter(loader), []
        for _ in values:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                next(batches)
            assert all(f"cast to {dtype} turned values of 'x'" in str(w.message) for w in caught)
            warned.append(len(caught))
        assert warned == [0, 0, 0, 0, 1, 1, 0]


@pytest.mark.parametrize("kind", ["samples", "packs"])
def test_servings_count_a_mixtures_repeats_in_the_order_of_the_epoch(cache, kind):
    def make(name, keys):
        return cache.fill(
            name, keys, lambda keys: [{"x": np.ones(2)} for _ in keys], progress=False
        )

    few = make("few", [100, 101, 102])
    mixture = latentd.mix([(make("many", range(40)), 1), (few, 1)])

    def pairs(ranks, epoch):
        size = {"global_batch_size": 4} if kind == "samples" else {"max_tokens": 4}
        size |= {"packs_per_step": 2} if kind == "packs" else {}
        loaders = [
            getattr(mixture, kind)(**size, mesh=latentd.Mesh(data=(r, ranks)), framework="numpy")
            for r in range(ranks)
        ]
        for loader in loaders:
            loader.set_epoch(epoch)
        batches = [batch for step in zip(*loaders, strict=True) for batch in step]
        return [p for b in batches for p in zip(b.sample_keys, b.servings.tolist(), strict=True)]

    for epoch in 0, 3:
        seen = collections.Counter()
        for key, serving in pairs(1, epoch):
            assert serving == seen[key]
            seen[key] += 1
        assert seen[100] > 10
        assert pairs(2, epoch) == pairs(1, epoch)
    assert next(iter(few.samples(3, framework="numpy"))).servings.tolist() == [0, 0, 0]


def test_a_shuffle_says_when_it_cuts_clips_into_channels(daemon, cache, numbers):
    with cache.writer("clips") as writer:
        writer.add_batch({"latent": np.ones((4, 16, 2, 4, 4), np.float32)})
    assert "field 'latent' has 4 axes" in daemon.ctl("shuffle", "clips", "a").stderr
    assert "warning" not in daemon.report("shuffle", "numbers", "b")


def test_positions_lead_back_to_a_row_of_its_sample(cache):
    rng = np.random.default_rng(0)
    tokens, mask = rng.permutation(600).reshape(30, 20), rng.random((30, 20)) < 0.6
    mask[0], mask[1], mask[2] = True, np.arange(20) < 5, False
    with cache.writer("d") as writer:
        writer.add_batch({"tokens": tokens}, mask=mask)
    dataset = cache.dataset("d")
    samples = [dataset.read(key, "numpy", with_info=True) for key in dataset.keys()]
    assert [s["_positions"].tolist() for s in samples] == [np.flatnonzero(m).tolist() for m in mask]
    for batch in dataset.rows(16, framework="numpy"):
        for token, id_, at in zip(batch["tokens"], batch.sample_ids, batch.positions, strict=True):
            assert samples[id_]["tokens"][samples[id_]["_positions"] == at] == [token]
    assert dataset.read(1, with_info=True)["_positions"].tolist() == [0, 1, 2, 3, 4]
