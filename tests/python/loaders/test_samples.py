"""Whole samples, in buckets."""

import collections
import itertools
import json
import pickle

import numpy as np
import pytest
import torch
from clips import clip, close_all, global_steps, on_mesh, write_clips
from support import DTYPES, flat, flip_byte_after, random_bits, same_bits

import latentd


@pytest.fixture
def clips(cache):
    """Buckets of 16, 16 and 8 latents, with texts of 7 lengths."""
    return write_clips(cache)


def keys_by_step(loaders):
    return [flat(step) for step in global_steps(loaders)]


def test_batches_hold_their_samples_with_keys_and_meta(clips):
    keys = clips.keys()
    for batch in clips.samples(4, pad=["text"], pad_values={"text": -1}, dtype="float32"):
        indices = batch["index"].tolist()
        assert (
            batch.sample_keys == [keys[i] for i in batch.sample_ids] == [keys[i] for i in indices]
        )
        assert batch.meta == [{"n": i} if i % 2 else None for i in indices]
        lengths = [1 + i % 7 for i in indices]
        assert {name: value.tolist() for name, value in batch.lengths.items()} == {"text": lengths}
        assert batch["text"].shape == (4, max(lengths), 5)
        assert batch["text"].dtype == torch.float32
        for row, (index, length) in enumerate(zip(indices, lengths, strict=True)):
            assert same_bits(batch["latent"][row], clip(index)["latent"])
            assert same_bits(batch["text"][row, :length], clip(index)["text"].astype(np.float32))
            assert (batch["text"][row, length:] == -1).all()
            assert batch.loss_mask["text"][row].tolist() == [
                i < length for i in range(max(lengths))
            ]
        assert not hasattr(batch, "positions")


@pytest.mark.filterwarnings("ignore::latentd.DataWarning")
@pytest.mark.parametrize("seed", range(8))
def test_any_mesh_gets_each_sample_once_in_the_same_batches_and_resumes(cache, seed):
    rng = np.random.default_rng(seed)
    dataset = write_clips(cache, int(rng.integers(35, 90)))
    size, drop_last = int(rng.choice([4, 6, 12])), bool(seed % 2)
    options = {
        "global_batch_size": size,
        "pad": ["text"],
        "seed": seed,
        "drop_last": drop_last,
        "window": int(rng.choice([3000, 1 << 30])),
    }
    alone = on_mesh(dataset.samples, **options)
    epochs = [keys_by_step(alone), keys_by_step(alone)]
    assert epochs[0] != epochs[1]
    for epoch in epochs:
        assert len(epoch) == len(alone[0])
        assert len(set(flat(epoch))) == len(flat(epoch)) == len(dataset) - alone[0].dropped
        assert drop_last or not alone[0].dropped

    step = int(rng.integers(len(epochs[1])))
    alone[0].set_epoch(1)
    state = json.loads(json.dumps(alone[0].state_dict(step=step)))
    for ranks in (2, size):
        loaders = on_mesh(dataset.samples, ranks, **options)
        for batches in zip(*loaders, strict=True):
            assert len({(batch["latent"].shape, batch["text"].shape) for batch in batches}) == 1
            assert sum(batch.valid for batch in batches) == batches[0].global_valid
            assert flat(b.sample_keys[: b.valid] for b in batches) == epochs[0][batches[0].step]
            assert all(not b.loss_mask["text"][b.valid :].any() for b in batches)
        for loader in loaders:
            loader.load_state_dict(state)
        assert keys_by_step(loaders) == epochs[1][step:]
        close_all(loaders)


def test_each_epoch_drops_other_samples_and_mixes_the_buckets(clips):
    loader = clips.samples(3, fields=["latent"], framework="numpy")
    assert (len(loader), loader.dropped) == (12, 4)
    epochs = [[(batch["latent"].shape, batch.sample_keys) for batch in loader] for _ in range(8)]
    assert set(flat(keys for _, keys in flat(epochs))) == set(clips.keys())
    assert len({tuple(shape for shape, _ in epoch) for epoch in epochs}) == 8


def test_without_shuffling_batches_go_by_their_first_keys(clips):
    loader = clips.samples(5, fields=["latent"], shuffle=False, drop_last=False)
    batches = [batch.sample_keys for batch in loader]
    assert batches == sorted(map(sorted, batches))
    assert collections.Counter(map(len, batches)) == {5: 7, 1: 2, 3: 1}


def test_fields_that_split_the_samples_alike_give_the_same_order(clips):
    orders = [
        keys_by_step(on_mesh(clips.samples, batch_size=4, **options))
        for options in ({"fields": ["latent"]}, {"pad": ["text"], "dtype": "bfloat16"})
    ]
    assert orders[0] == orders[1]
    state = clips.samples(4, fields=["latent"]).state_dict()
    with pytest.raises(latentd.ConflictError, match=r"shapes is .* decide its buckets"):
        clips.samples(4, fields=["text"]).load_state_dict(state)
    with pytest.raises(latentd.ConflictError, match='kind is "samples" in the state and "rows"'):
        clips.rows(4, fields=["text"]).load_state_dict(state)


def test_a_bucket_that_is_never_served_is_reported(clips):
    with pytest.warns(
        latentd.DataWarning, match=r"1 of the 3 buckets .* 8 samples .*\[3, 2, 6, 2\].*clip-002"
    ) as seen:
        loader = clips.samples(12, pad=["text"])
    assert seen[0].filename == __file__
    plan = loader.plan()
    assert [plan[name] for name in ("steps", "dropped", "unserved_buckets")] == [2, 16, 1]
    assert plan["buckets"][0] == {
        "shapes": {"index": [], "latent": [3, 2, 6, 2], "text": [None, 5]},
        "first_key": "clip-002",
        "samples": 8,
        "steps": 0,
        "dropped": 8,
        "global_batch_size": 12,
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 17, "pad": "text"}, "17 is more than the 16 samples .* use at most 16"),
        ({"batch_size": 4}, "largest of 21 buckets.* `pad` the fields"),
        ({"global_batch_size": 3, "mesh": latentd.Mesh((0, 2))}, "2 and 4"),
        ({}, "exactly one of batch_size"),
        ({"batch_size": 1, "pad": ["index"]}, "'index' is a scalar"),
        ({"batch_size": 1, "pad": ["txt"]}, "no field 'txt'"),
        ({"batch_size": 1, "pad_values": {"text": 1}}, "never padded"),
        ({"batch_size": 1, "keys": []}, "`keys` is empty"),
        ({"batch_size": 1, "patch": (2, 2, 2)}, r"'clip-000' is \[3, 1, 4, 6\].* \[2, 2, 2\]"),
        ({"batch_size": 1, "patch": (2, 2)}, "frames, height, width"),
        ({"batch_size": 1, "patch": (1, 999, 1)}, "1 to 256"),
    ],
)
def test_what_cannot_work_is_refused(clips, options, message):
    with pytest.raises(ValueError, match=message):
        clips.samples(**options)


def test_every_dtype_and_empty_and_large_samples_keep_their_bits(cache):
    rng = np.random.default_rng(0)
    samples = [
        {str(i): random_bits(rng, (rows, 3), dtype) for i, dtype in enumerate(DTYPES)}
        | {"none": np.zeros((2, 0)), "large": random_bits(rng, (700_001,), DTYPES[3])}
        for rows in (0, 1, 50, 0, 9)
    ]
    with cache.writer("d", allow_nonfinite=True) as writer:
        for sample in samples:
            writer.add(sample)
    padded = [str(i) for i in range(len(DTYPES))]
    (batch,) = cache.dataset("d").samples(9, pad=padded, drop_last=False, framework="numpy")
    for row, key in enumerate(batch.sample_keys):
        for name, expected in samples[key].items():
            assert same_bits(batch[name][row][: len(expected)], expected)
            assert not any(batch[name][row][len(expected) :].tobytes())


def test_kept_batches_and_their_attributes_stay_as_they_were(clips, daemon):
    loader = clips.samples(1, pad=["text"], with_info=True)
    kept = [batch for _ in range(2) for batch in loader]
    assert loader.stats()["copies"] > 0
    loader.close()
    daemon.kill()
    for batch in [*kept, pickle.loads(pickle.dumps(kept[-1]))]:
        index = int(batch["index"])
        assert batch.sample_keys == batch["_sample_keys"] == [f"clip-{index:03}"]
        assert batch.lengths["text"].tolist() == [1 + index % 7]
        assert same_bits(batch["latent"][0], clip(index)["latent"])


def test_a_restart_is_a_pause_and_workers_serve_the_same(clips, daemon):
    def make():
        return clips.select(clips.keys()[5:]).samples(2, pad=["text"])

    expected = [batch.sample_keys for batch in make()]
    batches = iter(make())
    first = [batch.sample_keys for batch in itertools.islice(batches, 3)]
    daemon.restart()
    assert first + [batch.sample_keys for batch in batches] == expected
    workers = torch.utils.data.DataLoader(
        pickle.loads(pickle.dumps(make())), batch_size=None, num_workers=1
    )
    assert [batch.sample_keys for batch in workers] == expected


@pytest.mark.parametrize("patch", [None, (1, 2, 2)])
def test_a_damaged_sample_is_named_and_not_served(cache, daemon, patch):
    latents = [np.full((4, 2, 32, 32), value + 0.3, np.float32) for value in range(3)]
    with cache.writer("d") as writer:
        writer.add_batch({"x": latents}, ["a", "b", "c"])
    flip_byte_after(daemon.segments("d")[0], latents[1].tobytes()[:64])
    loader = cache.dataset("d").samples(1, shuffle=False, patch=patch)
    batches = iter(loader)
    next(batches)
    with pytest.raises(latentd.DamagedError, match="sample 'b' of dataset 'd'"):
        next(batches)
    loader.seek(2)
    assert next(iter(loader)).sample_keys == ["c"]


@pytest.mark.parametrize("daemon", ["64M"], indirect=True)
def test_ranks_share_one_plan_and_give_its_memory_back(cache):
    def used():
        return cache.status()["memory"]["used_bytes"]

    dataset = cache.mock("m", samples=1_000_000, tokens=1, width=1)
    loaders = on_mesh(dataset.samples, 4, batch_size=1)
    assert 28e6 <= used() < 30e6
    with pytest.raises(latentd.BudgetError, match="plan of an epoch's samples needs"):
        cache.mock("more", samples=10**8, tokens=1, width=1).samples(1)
    close_all(loaders)
    assert used() == 0
