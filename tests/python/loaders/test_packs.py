"""Samples that are concatenated, or padded, up to a budget of tokens."""

import json
import pickle

import numpy as np
import pytest
import torch
from clips import close_all, global_steps, on_mesh, write_clips, write_texts
from support import flat

import latentd


def log_normal(count, longest=8191, seed=0):
    return np.clip(np.random.default_rng(seed).lognormal(6, 1, count), 1, longest).astype(int)


@pytest.fixture
def texts(cache):
    return write_texts(cache, log_normal(300, 2000))


def check_pack(pack, lengths, budget, padded):
    sizes = [lengths[key] for key in pack.sample_keys]
    assert pack.lengths["tokens"].tolist() == sizes
    assert pack.cu_seqlens["tokens"].dtype == np.int32
    assert pack.cu_seqlens["tokens"].tolist() == [0, *np.cumsum(sizes)]
    assert pack.max_seqlen == {"tokens": max(sizes), "counts": max(sizes)}
    assert pack["tokens"].size <= budget
    assert pack["tokens"].shape == ((len(sizes), max(sizes)) if padded else (sum(sizes),))
    positions = pack.position_ids["tokens"]
    real = positions < np.array(sizes)[:, None] if padded else np.ones(sum(sizes), bool)
    assert np.array_equal(pack.loss_mask["tokens"], real & bool(pack.valid))
    assert np.array_equal(
        pack["tokens"][real], np.repeat(pack.sample_keys, sizes) * 10000 + positions[real]
    )
    assert positions[real].tolist() == flat(range(size) for size in sizes)
    assert (pack["tokens"][~real] == -100).all()


@pytest.mark.parametrize("seed", range(12))
def test_any_mesh_gets_each_sample_once_within_the_budget_and_resumes(cache, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(rng.choice([0, 30]), 60, rng.integers(12, 200))
    dataset = write_texts(cache, lengths)
    budget, per_step, padded = (
        int(rng.choice([60, 150, 700])),
        int(rng.choice([4, 6])),
        seed % 3 == 0,
    )
    options = {
        "max_tokens": budget,
        "padded": padded,
        "seed": seed,
        "drop_last": bool(seed % 2),
        "balance": ["tokens", "attention", 100][seed % 4 % 3],
        "mask": "counts",
        "pad_values": {"tokens": -100},
    }
    alone = on_mesh(dataset.packs, packs_per_step=per_step, **options)
    epochs = [global_steps(alone) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    for epoch in epochs:
        keys = flat(flat(epoch))
        assert len(epoch) * per_step == len(alone[0])
        assert len(set(keys)) == len(keys) == len(dataset) - alone[0].dropped
        assert alone[0].dropped in (0, len(dataset) % per_step * options["drop_last"])

    step = int(rng.integers(len(epochs[1]) + 1))
    alone[0].set_epoch(1)
    state = json.loads(json.dumps(alone[0].state_dict(step=step * per_step)))
    for ranks in (2, per_step):
        loaders = on_mesh(dataset.packs, ranks, packs_per_step=per_step, **options)
        for rank, loader in enumerate(loaders):
            each = per_step // ranks
            for index, pack in enumerate(loader):
                check_pack(pack, lengths, budget, padded)
                assert (pack.step, pack.global_step) == (index, index // each)
                assert pack.ends_step == (index % each == each - 1)
                packs = epochs[0][pack.global_step]
                assert pack.sample_keys[: pack.valid] == packs[rank * each + index % each]
                assert pack.global_samples == len(flat(packs))
                assert pack.global_tokens == lengths[flat(packs)].sum()
                assert pack.global_mask_sum == sum(
                    dataset.read(key, "numpy")["counts"].sum() for key in flat(packs)
                )
        close_all(loaders)
        loaders = on_mesh(dataset.packs, ranks, **options)
        for loader in loaders:
            loader.load_state_dict(state)
            assert loader.state_dict() == state
        assert global_steps(loaders) == epochs[1][step:]
        assert global_steps(loaders) == epochs[2]
        close_all(loaders)


def test_a_state_from_within_a_step_needs_its_own_ranks(texts):
    loader = texts.packs(3000, packs_per_step=4)
    packs = [pack.sample_keys for pack in loader]
    state = loader.state_dict(step=6)
    resumed = texts.packs(3000)
    resumed.load_state_dict(state)
    assert [pack.sample_keys for pack in pickle.loads(pickle.dumps(resumed))] == packs[6:]
    other = texts.packs(3000, mesh=latentd.Mesh((0, 2)))
    with pytest.raises(
        latentd.ConflictError, match=r"after 2 of each rank's 4 packs.* only 1 data"
    ):
        other.load_state_dict(state)
    other.load_state_dict(state | {"part": 0})
    assert next(iter(other)).sample_keys == packs[4]
    for options, message in [
        ({"mesh": latentd.Mesh((0, 3))}, "ranks that divides 4, not on 3"),
        ({"packs_per_step": 2}, "packs_per_step is 4 in the state and 2 here"),
        ({"max_tokens": 3001}, "max_tokens is 3000 in the state and 3001 here"),
        ({"pad_multiple": 8}, "shapes is"),
    ]:
        with pytest.raises(latentd.ConflictError, match=message):
            texts.packs(**{"max_tokens": 3000} | options).load_state_dict(state)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.skipif(torch.__version__ < "2.5", reason="its nested tensors take no max_seqlen")
def test_variable_length_attention_takes_the_offsets_as_they_are(cache):
    torch.manual_seed(0)
    samples = [torch.randn(length, 2, 8) for length in (5, 1, 17, 9, 30, 2)]
    with cache.writer("d") as writer:
        writer.add_batch({"x": samples})
    (pack,) = cache.dataset("d").packs(64)
    assert type(pack.max_seqlen["x"]) is int
    nested = torch.nested.nested_tensor_from_jagged(
        pack["x"], pack.cu_seqlens["x"], max_seqlen=pack.max_seqlen["x"]
    )
    heads = nested.transpose(1, 2)
    attention = torch.nn.functional.scaled_dot_product_attention
    for key, result in zip(pack.sample_keys, attention(heads, heads, heads).unbind(), strict=True):
        alone = samples[key].transpose(0, 1)
        torch.testing.assert_close(result, attention(alone, alone, alone))


def test_packs_are_full_even_new_in_each_epoch_and_not_sorted(cache):
    lengths = log_normal(6000)
    dataset = write_texts(cache, lengths)
    (loader,) = on_mesh(dataset.packs, max_tokens=16384, packs_per_step=8, fields=["counts"])
    assert len(loader) == 8 * -(-lengths.sum() // (8 * 16384))
    first, second = global_steps([loader]), global_steps([loader])
    assert not {frozenset(pack) for pack in flat(first)} & {
        frozenset(pack) for pack in flat(second)
    }
    served = lengths[flat(flat(first))]
    assert abs(np.corrcoef(np.arange(len(served)), served)[0, 1]) < 0.05
    assert abs(np.mean(served[1:] < served[:-1]) - 0.5) < 0.03
    assert loader.plan()["fill"] == pytest.approx(lengths.sum() / (len(loader) * 16384))

    def evenness(steps, power):
        costs = np.array([[(lengths[pack] ** power).sum() for pack in step] for step in steps])
        return costs.mean() / costs.max(axis=1).mean()

    assert evenness(first, 1) == pytest.approx(loader.plan()["balance"])
    assert evenness(first, 1) > 0.995
    squares = on_mesh(dataset.packs, 8, max_tokens=16384, balance="attention", fields=["counts"])
    assert evenness(global_steps(squares), 2) > max(0.85, evenness(first, 2) + 0.2)


def test_a_few_samples_are_spread_evenly_over_the_ranks(cache):
    dataset = write_texts(cache, [6, 5, 4, 3, 7, 2])
    for seed in range(10):
        (step,) = global_steps(on_mesh(dataset.packs, 3, max_tokens=100, seed=seed))
        assert sorted(map(sorted, step)) == [[0, 3], [1, 2], [4, 5]]


def test_without_shuffling_packs_are_in_key_order(texts):
    packs = flat(
        global_steps(on_mesh(texts.packs, 2, max_tokens=2500, shuffle=False, max_samples=5))
    )
    assert flat(packs) == texts.keys()
    assert max(map(len, packs)) == 5


@pytest.mark.parametrize(("longest", "budget"), [(800, 800), (900, 900)])
def test_the_budget_is_derived_from_the_effective_batch_size(cache, longest, budget):
    dataset = write_texts(cache, [longest] + [99] * (longest - 100) + [100] * (1379 - longest))
    loaders = on_mesh(dataset.packs, 8, max_tokens=1000, effective_batch_size=128)
    assert (loaders[0].max_tokens, loaders[0].accumulation_steps) == (budget, 2)
    state = loaders[0].state_dict()
    steps = global_steps(loaders)
    assert len(steps) in (10, 11)
    for ranks in (1, 16):
        others = on_mesh(dataset.packs, ranks, max_tokens=1000, effective_batch_size=128)
        for loader in others:
            loader.load_state_dict(state)
        assert global_steps(others) == steps
        close_all(others)


@pytest.mark.parametrize("padded", [False, True])
def test_steps_have_about_the_effective_batch_size(cache, padded):
    dataset = write_texts(cache, log_normal(4000, 2000))
    loaders = on_mesh(
        dataset.packs,
        2,
        max_tokens=10000,
        effective_batch_size=100,
        padded=padded,
        fields=["counts"],
    )
    assert loaders[0].max_tokens <= 10000
    assert len(global_steps(loaders)) in (40, 41)


def test_oversize_samples_are_refused_or_skipped_and_reported(cache):
    dataset = write_texts(cache, [5, 40, 7, 90, 3, 8])
    with pytest.raises(
        latentd.InvalidError, match=r"sample 3 has 90 tokens, and 2 of 6 .*max_tokens=90"
    ):
        dataset.packs(20)
    with pytest.raises(latentd.InvalidError, match="max_tokens=96"):
        dataset.packs(90, pad_multiple=16)
    with pytest.warns(latentd.DataWarning, match=r"2 samples .* more than 20 tokens .* 1, 3"):
        loader = dataset.packs(20, oversize="skip")
    assert sorted(flat(pack.sample_ids.tolist() for pack in loader)) == [0, 2, 4, 5]
    assert (loader.stats()["skipped"], loader.plan()["skipped_keys"]) == (2, [1, 3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": None}, "give max_tokens"),
        ({"max_tokens": 2**31}, "from 1 to 2147483647"),
        ({"max_tokens": 0, "oversize": "skip"}, "max_tokens must be"),
        ({"max_tokens": 3, "oversize": "skip", "pad_multiple": 4}, "skip every sample"),
        ({"oversize": "drop"}, '"error" or "skip"'),
        (
            {"mesh": latentd.Mesh((0, 64))},
            "40 samples .* 64 data ranks .* at least 64 samples, or at most 40",
        ),
        ({"packs_per_step": 42, "mesh": latentd.Mesh((0, 3))}, "packs_per_step=39 or less"),
        ({"packs_per_step": 4, "mesh": latentd.Mesh((0, 3))}, "3 and 6"),
        (
            {"effective_batch_size": 2, "mesh": latentd.Mesh((0, 3))},
            "2 samples of effective_batch_size",
        ),
        ({"by": None}, "'latent' and 'text' differ in length"),
        ({"by": "index"}, "neither a scalar"),
        (
            {"fields": None},
            r"'latent' is \[3, 1, 4, 6\] in sample 'clip-000' but .* give a `patch`",
        ),
        ({"by": "latent", "stack": ["text"]}, r"'text' is \[1, 5\] in sample"),
        ({"mask": "absent"}, "no field 'absent'"),
        ({"balance": "evenly"}, '"tokens" or "attention"'),
        ({"pad_values": {"text": "0"}}, "must be a float"),
    ],
)
def test_what_cannot_work_is_refused(cache, options, message):
    with pytest.raises(ValueError, match=message):
        write_clips(cache).packs(**{"max_tokens": 50, "by": "text", "fields": ["text"]} | options)


def test_pad_values_must_fit_their_fields(texts):
    for field, value in [
        ("counts", 2),
        ("counts", -1),
        ("tokens", 0.5),
        ("tokens", float("nan")),
        ("tokens", 2.0**63),
    ]:
        with pytest.raises(latentd.InvalidError, match="cannot be padded with"):
            texts.packs(2000, pad_values={field: value})


def test_a_mask_of_any_dtype_is_summed(cache):
    masks = {
        name: [torch.tensor([0.5, 3, 0] * n).to(getattr(torch, name)) for n in (1, 5000)]
        for name in ("bfloat16", "float64", "int8", "bool")
    }
    with cache.writer("d") as writer:
        writer.add_batch(masks)
    for name, total in zip(masks, (3.5, 3.5, 3, 2), strict=True):
        (pack,) = cache.dataset("d").packs(20000, mask=name, fields=["bool"], with_info=True)
        assert pack.global_mask_sum == pack["_global_mask_sum"] == total * 5001
    (pack,) = cache.dataset("d").packs(20000)
    with pytest.raises(AttributeError, match="the loader's `mask`"):
        _ = pack.global_mask_sum
