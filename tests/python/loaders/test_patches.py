"""Patches, context parallelism, and the posterior's noise, which must not notice either."""

import itertools

import numpy as np
import pytest
import torch
from clips import clip, close_all, on_mesh, tokens_of, write_clips, write_texts
from support import DTYPES, random_bits, same_bits

import latentd

PATCH = (1, 2, 2)


def test_tokens_are_in_wans_order(cache):
    with cache.writer("d") as writer:
        writer.add({"x": np.arange(16).reshape(2, 1, 2, 4)})
    (pack,) = cache.dataset("d").packs(2, patch=PATCH)
    assert pack["x"].tolist() == [[0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]]
    assert pack.grid_sizes["x"].tolist() == [[1, 1, 2]]


@pytest.mark.parametrize("seed", range(4))
def test_any_patch_of_any_latent_equals_numpys(cache, seed):
    rng = np.random.default_rng(seed)
    for case in range(12):
        patch = tuple(rng.integers(1, 4, 3).tolist())
        channels = int(rng.choice([1, 3, 8, 16, 21, 70]))
        # Some are larger than a chunk, so that lines are cut in two, or wider than a tile.
        most = [(4, 4, 12), (5, 30, 40), (2, 3, 1500)][case % 6 // 4 * (1 + case // 6)]
        dtype = DTYPES[rng.choice([1, 7, 9, 10, 12])]
        latents = [
            random_bits(rng, (channels, *(rng.integers(1, most) * patch)), dtype) for _ in range(3)
        ]
        with cache.writer(str(case), allow_nonfinite=True) as writer:
            writer.add_batch({"x": latents})
        dataset = cache.dataset(str(case))
        with dataset.packs(10**6, patch=patch, framework="numpy") as loader:
            (pack,) = loader
        assert same_bits(
            pack["x"], np.concatenate([tokens_of(latents[key], patch) for key in pack.sample_keys])
        )
        with dataset.samples(1, patch=patch, framework="numpy") as loader:
            for batch in loader:
                assert same_bits(batch["x"][0], tokens_of(latents[batch.sample_keys[0]], patch))


def test_patching_casts_and_the_budget_counts_tokens(cache):
    dataset = write_clips(cache, channels=16)
    for pack in dataset.packs(30, patch=PATCH, dtype=torch.bfloat16):
        tokens = [tokens_of(clip(index, 16)["latent"], PATCH) for index in pack["index"].tolist()]
        assert torch.equal(pack["latent"], torch.from_numpy(np.concatenate(tokens)).bfloat16())
        assert (pack.by, pack.global_tokens) == ("latent", len(pack["latent"]))
        assert pack.global_tokens <= 30
    with pytest.raises(latentd.InvalidError, match="'clip-001' has 12 tokens"):
        dataset.packs(11, patch=PATCH)
    with pytest.raises(latentd.InvalidError, match="no field has 4 axes"):
        write_texts(cache, [1]).packs(11, patch=PATCH)


def test_context_ranks_get_transformer_engines_chunks(cache):
    loaders = on_mesh(write_texts(cache, [6, 3]).packs, 1, 2, max_tokens=9, shuffle=False)
    for (pack,), rows in zip(loaders, ([0, 1, 6, 7, 8, 11], [2, 3, 4, 5, 9, 10]), strict=True):
        assert pack.cu_seqlens["tokens"].tolist() == [0, 6, 9]
        assert pack.cu_seqlens_padded["tokens"].tolist() == [0, 8, 12]
        assert (pack.max_seqlen["tokens"], pack.max_seqlen_padded["tokens"]) == (6, 8)
        whole = np.array([0, 1, 2, 3, 4, 5, 0, 0, 10000, 10001, 10002, 0])
        assert pack["tokens"].tolist() == whole[rows].tolist()
        assert pack.loss_mask["tokens"].tolist() == [row not in (6, 7, 11) for row in rows]


def reassembled(shards, field, values):
    """Each sample's padded sequence, from every context rank's two chunks of it."""
    size = len(shards)
    offsets = shards[0].cu_seqlens_padded[field] // size
    outer = shards[0].position_ids[field].ndim
    rows = [values(shard).reshape(-1, *values(shard).shape[outer:]) for shard in shards]
    sequences = []
    for start, end in itertools.pairwise(offsets):
        halves = [
            np.split(part[start:end], 2) if size > 1 else [part[start:end]] * 2 for part in rows
        ]
        sequences.append(
            np.concatenate(
                [first for first, _ in halves] + [last for _, last in halves[::-1] if size > 1]
            )
        )
    return sequences


@pytest.mark.parametrize("context", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("packs", {"max_tokens": 40}),
        ("packs", {"max_tokens": 60, "padded": True}),
        ("packs", {"max_tokens": 50, "pad_multiple": 5}),
        ("samples", {"batch_size": 3, "pad": ["text"], "drop_last": False}),
        ("samples", {"batch_size": 3, "pad": ["text", "latent"]}),
    ],
)
def test_context_shards_reassemble(cache, context, kind, options):
    make = getattr(write_clips(cache), kind)
    plain = on_mesh(make, 2, patch=PATCH, **options)
    loaders = on_mesh(make, 2, context, patch=PATCH, **options)
    multiple = np.lcm(options.get("pad_multiple", 1), 2 * context if context > 1 else 1)
    for rank in range(2):
        for whole, *shards in zip(
            plain[rank], *loaders[rank * context : (rank + 1) * context], strict=True
        ):
            assert all(shard["index"].tolist() == whole["index"].tolist() for shard in shards)
            for field in ("latent", "text"):
                assert len({shard[field].shape for shard in shards}) == 1
                parts = zip(
                    reassembled(shards, field, lambda shard, field=field: shard[field]),
                    reassembled(
                        shards, field, lambda shard, field=field: shard.position_ids[field]
                    ),
                    reassembled(shards, field, lambda shard, field=field: shard.loss_mask[field]),
                    strict=True,
                )
                for row, (values, positions, mask) in enumerate(parts):
                    expected = clip(whole["index"][row])[field]
                    expected = tokens_of(expected, PATCH) if field == "latent" else expected
                    assert len(values) % multiple == 0
                    assert shards[-1].lengths[field][row] == len(expected)
                    assert same_bits(values[: len(expected)], expected)
                    assert not values[len(expected) :].any()
                    assert positions.tolist() == list(range(len(values)))
                    assert np.array_equal(mask, (positions < len(expected)) & (row < whole.valid))
    close_all(plain + loaders)


def test_a_stacked_field_reaches_every_context_rank_whole(cache):
    with cache.writer("d") as writer:
        writer.add_batch(
            {"tokens": [np.arange(5), np.arange(9)], "pooled": np.arange(6.0).reshape(2, 3)}
        )
    for (pack,) in on_mesh(
        cache.dataset("d").packs, 1, 2, max_tokens=20, stack=["pooled"], shuffle=False
    ):
        assert pack["pooled"].tolist() == [[0, 1, 2], [3, 4, 5]]
        assert list(pack.cu_seqlens) == ["tokens"]


def posteriors(loaders):
    return {
        key: latent
        for loader in loaders
        for batch in loader
        for key, latent in zip(
            batch.sample_keys, latentd.sample_posterior(batch, "latent", scale=0.7), strict=True
        )
    }


def test_the_posteriors_noise_goes_by_seed_epoch_and_key_alone(cache):
    dataset = write_clips(cache, channels=6)
    options = {"fields": ["latent"], "drop_last": False}
    alone = on_mesh(dataset.samples, batch_size=3, **options)
    first, second = posteriors(alone), posteriors(alone)
    ranks = posteriors(on_mesh(dataset.samples, 4, batch_size=2, **options))
    seeded = posteriors(on_mesh(dataset.samples, batch_size=3, seed=1, **options))
    tensors = posteriors([dataset.samples(5, **options)])
    for key in dataset:
        assert same_bits(first[key], ranks[key])
        assert not np.allclose(first[key], second[key])
        assert not np.allclose(first[key], seeded[key])
        np.testing.assert_allclose(tensors[key], first[key], rtol=1e-5, atol=1e-6)

    for padded in (False, True):
        loaders = on_mesh(dataset.packs, 1, 2, max_tokens=40, patch=PATCH, padded=padded)
        for shards in zip(*loaders, strict=True):
            drawn = reassembled(
                shards, "latent", lambda shard: latentd.sample_posterior(shard, "latent", scale=0.7)
            )
            for key, tokens in zip(shards[0].sample_keys, drawn, strict=True):
                expected = tokens_of(first[key], PATCH)
                np.testing.assert_allclose(tokens[: len(expected)], expected, rtol=1e-6)
                assert not tokens[len(expected) :].any()


def test_each_serving_of_a_mixtures_clip_has_its_own_noise_on_any_mesh_and_after_a_resume(cache):
    for name, keys in [("many", range(22)), ("few", [100, 101])]:
        with cache.writer(name) as writer:
            writer.add_batch({"latent": np.zeros((len(keys), 8, 3, 2, 2), np.float32)}, keys)
    mixture = latentd.mix([(cache.dataset("many"), 1), (cache.dataset("few"), 1)])

    def draws(steps):
        return [
            (key, latent.tobytes())
            for batches in steps
            for batch in batches
            for key, latent in zip(
                batch.sample_keys,
                latentd.sample_posterior(dict(batch), "latent", scale=0.7),
                strict=True,
            )
        ]

    def loaders(ranks):
        return on_mesh(mixture.samples, ranks, batch_size=4 // ranks, with_info=True)

    whole = draws(zip(*loaders(1), strict=True))
    repeats = [latent for key, latent in whole if key == 100]
    assert len(set(repeats)) == len(repeats) > 5
    alone = posteriors(on_mesh(cache.dataset("few").samples, batch_size=2))
    assert repeats[0] == alone[100].tobytes()
    state, resumed = loaders(1)[0].state_dict(step=3), loaders(2)
    for loader in resumed:
        loader.load_state_dict(state)
    assert draws(zip(*resumed, strict=True)) == whole[12:]


def test_the_posterior_is_that_of_diffusers(cache):
    from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

    moments = torch.zeros(2, 1, 8, 4, 40, 40)
    moments[:, :, :4] = 3
    moments[:, :, 4:] = torch.tensor([-100.0, 0, 2, 100]).view(4, 1, 1, 1)
    with cache.writer("d") as writer:
        writer.add_batch({"both": moments, "mean": moments[:, 0, :4], "logvar": moments[:, 0, 4:]})
    (batch,) = cache.dataset("d").samples(2, with_info=True)
    theirs = DiagonalGaussianDistribution(moments[:, 0].double())
    for drawn in (
        latentd.sample_posterior(batch, "both", dim=1, scale=2)[:, 0] / 2,
        latentd.sample_posterior(dict(batch), "mean", "logvar"),
    ):
        noise = (drawn - theirs.mean) / theirs.std
        assert noise[:, 1:].mean(dim=(2, 3, 4)).abs().max() < 0.05
        assert (noise.std(dim=(2, 3, 4)) - 1).abs().max() < 0.06
        assert torch.corrcoef(noise.flatten(1))[0, 1].abs() < 0.03
    with pytest.raises(latentd.InvalidError, match=r"\[2, 1, 8, 4, 40, 40\] .* with `dim`"):
        latentd.sample_posterior(batch, "both")
    with pytest.raises(latentd.InvalidError, match="with_info=True"):
        latentd.sample_posterior({"both": batch["both"]}, "both")


def one_batch(cache, samples, kind, **options):
    with cache.writer("d") as writer:
        writer.add_batch({"m": samples}, range(len(samples)))
    (batch,) = getattr(cache.dataset("d"), kind)(shuffle=False, **options)
    return batch


@pytest.mark.parametrize("framework", ["torch", "numpy"])
@pytest.mark.parametrize(
    ("shape", "dim", "kind", "options", "is_default"),
    [
        ((8, 8, 4, 4), 0, "samples", {}, True),
        ((8, 16, 4, 4), 0, "samples", {}, True),
        ((8, 8, 4, 4), 1, "samples", {}, False),
        ((4, 5, 6, 8), 3, "samples", {}, False),
        ((16, 8), 1, "samples", {}, False),
        ((3, 8, 4, 4), 1, "samples", {"pad": ["m"], "pad_multiple": 32}, False),
        ((3, 4, 4, 8), 3, "samples", {"pad": ["m"], "pad_multiple": 32}, True),
        ((3, 8, 4, 4), 1, "packs", {}, False),
        ((5, 8), 1, "packs", {}, True),
    ],
)
def test_the_posterior_never_halves_another_axis_than_the_channels(
    cache, framework, shape, dim, kind, options, is_default
):
    moments = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    mean, logvar = np.split(moments, 2, dim)
    logvar -= 20
    size = {"batch_size": 1} if kind == "samples" else {"max_tokens": 8}
    batch = one_batch(cache, [moments], kind, framework=framework, **size, **options)
    drawn = latentd.sample_posterior(batch, "m", dim=dim)
    sample = drawn[0] if kind == "samples" else drawn
    np.testing.assert_allclose(sample[: len(mean)], mean, atol=0.01)
    if is_default:
        assert same_bits(latentd.sample_posterior(batch, "m"), drawn)
    else:
        with pytest.raises(latentd.InvalidError, match=f"log-variances with dim={dim}"):
            latentd.sample_posterior(batch, "m")


@pytest.mark.parametrize(
    ("shape", "options", "is_clear"),
    [
        ((8, 3, 4, 4), {}, True),
        ((32, 4, 8, 8), {}, True),
        ((8, 16, 16), {}, True),
        ((4, 8, 4, 4), {}, False),
        ((16, 8, 4, 4), {}, False),
        ((3, 8, 4, 4), {"pad": ["m"]}, False),
    ],
)
def test_the_shape_decides_the_posteriors_axis_if_the_values_do_not(
    cache, shape, options, is_clear
):
    samples = list(np.random.default_rng(0).normal(size=(2, *shape)))
    batch = one_batch(cache, samples, "samples", batch_size=2, **options)
    if is_clear:
        assert latentd.sample_posterior(batch, "m").shape == (2, shape[0] // 2, *shape[1:])
    else:
        with pytest.raises(latentd.InvalidError, match="neither its shape nor its values"):
            latentd.sample_posterior(batch, "m")


def test_the_posteriors_axis_is_checked_once_on_a_gpu(cache, monkeypatch):
    batch = one_batch(cache, [np.zeros((8, 3, 4, 4))], "samples", batch_size=1)
    reads = []
    monkeypatch.setattr(latentd._tensors._cuda, "is_on_gpu", torch.is_tensor)
    monkeypatch.setattr(latentd._recipes._posterior, "_checked_on_gpu", set())
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: reads.append(tensor.shape) or tensor)
    for _ in range(3):
        latentd.sample_posterior(batch, "m")
    assert reads == [(8, 3, 4, 4)]
