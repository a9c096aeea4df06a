"""Options by field, combinations, and a batch size for each bucket."""

import functools
import pickle

import numpy as np
import pytest
import torch
from clips import SIZES, clip, global_steps, on_mesh, tokens_of, write_clips
from support import flat, ids, same_bits

import latentd


@pytest.fixture
def clips(cache):
    return write_clips(cache)


def test_dtype_patch_and_padding_apply_to_their_field_alone(cache):
    rng = np.random.default_rng(0)
    sample = {name: rng.normal(size=(2, 2, 4, 6)).astype("f4") for name in ("video", "control")}
    with cache.writer("clip") as writer:
        writer.add(sample | {"text": np.ones((5, 3), "f4"), "fps": np.float32(29.97)})
    (batch,) = cache.dataset("clip").samples(
        1,
        pad=["text"],
        dtype={"video": torch.bfloat16},
        patch={"video": (1, 2, 2), "control": (2, 1, 1)},
        pad_multiple={"text": 8},
    )
    video = torch.from_numpy(tokens_of(sample["video"], (1, 2, 2))).bfloat16()
    assert torch.equal(batch["video"][0], video)
    assert same_bits(batch["control"][0], tokens_of(sample["control"], (2, 1, 1)))
    assert (batch["text"].shape, batch["fps"].item()) == ((1, 8, 3), np.float32(29.97))
    assert batch.patch == {"video": (1, 2, 2), "control": (2, 1, 1)}


@pytest.mark.parametrize("context", [1, 2])
def test_a_combination_is_the_stack_of_its_fields_whatever_their_shaping(cache, context):
    with cache.writer("pairs") as writer:
        for key in range(10):
            one, other = clip(key), clip(key + 35)
            writer.add({f"{n}{i}": of[n] for n in one for i, of in enumerate([one, other])}, key)
    dataset = cache.dataset("pairs")
    combine = {name: [f"{name}1", f"{name}0"] for name in ("latent", "text", "index")}
    common = {"patch": (1, 2, 2), "pad_multiple": 4, "dtype": "float32", "drop_last": False}
    for make, options, axes in (
        (dataset.samples, {"batch_size": 2, "pad": ["text0", "text1"]}, 2),
        (dataset.packs, {"max_tokens": 30, "by": "latent0"}, 1),
        (dataset.packs, {"max_tokens": 30, "by": "latent0", "padded": True}, 2),
    ):
        apart = on_mesh(make, 1, context, **common, **options)
        together = on_mesh(make, 1, context, combine=combine, **common, **options)
        for plain, batch in zip(flat(apart), flat(together), strict=True):
            assert list(batch) == ["index", "latent", "text"]
            for name, members in combine.items():
                axis = 1 if name == "index" else axes
                assert same_bits(batch[name], np.stack([plain[each] for each in members], axis))
            assert same_bits(batch.lengths["text"], plain.lengths["text0"])


def test_followers_combine_and_skip(cache):
    with cache.writer("live") as writer:
        for key in range(8):
            writer.add({"id": np.arange(3) + 10 * key, "twice": 2 * (np.arange(3) + 10 * key)})
        writer.finish()
    options = {"follow": True, "skip_first": 1, "combine": {"x": ["id", "twice"]}}
    rows = torch.cat([batch["x"] for batch in cache.dataset("live").rows(4, **options)])
    assert sorted(rows.tolist()) == [[n, 2 * n] for n in range(80) if n % 10 in (1, 2)]


def test_skip_first_is_an_ignore_of_each_samples_first_rows(numbers):
    firsts = [n for n in range(1000) if n % 10 < 2]
    loader = numbers.rows(50, skip_first=2, ignore={"id": [5]}, drop_last=False)
    assert ids(loader) == ids(numbers.rows(50, ignore={"id": [5, *firsts]}, drop_last=False))
    with pytest.raises(latentd.ConflictError, match="skip_first"):
        numbers.rows(50, ignore={"id": [5]}, drop_last=False).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"combine": ["text"]}, "must be a dict"),
        ({"combine": {"x": []}}, "one list of fields"),
        ({"combine": {"x": ["text", "latent"]}}, "one dtype and one shape"),
        ({"combine": {"x": ["text", "text"]}}, "twice"),
        ({"combine": {"index": ["text"]}}, "a field already"),
        ({"dtype": {"index": "float32"}}, "only floating-point"),
        ({"dtype": {"nothing": "float32"}}, "nothing"),
        ({"patch": {"text": (1, 2, 2)}}, "text"),
        ({"patch": {"latent": (2, 2)}}, "patch of field 'latent'"),
        ({"pad_multiple": {"text": 0}}, "pad_multiple of field 'text'"),
    ],
)
def test_bad_options_are_named(clips, options, message):
    with pytest.raises(latentd.Error, match=message):
        clips.samples(1, pad=["text"], **options)


def test_combined_fields_of_other_shapes_are_named(cache):
    with cache.writer("odd") as writer:
        for key in range(4):
            writer.add({"a": np.ones((3, 2)), "b": np.ones((3 + (key == 2), 2))})
    dataset, combine = cache.dataset("odd"), {"x": ["a", "b"]}
    for make in (dataset.rows, dataset.samples, functools.partial(dataset.packs, by="x")):
        with pytest.raises(latentd.InvalidError, match=r"\b2\b"):
            make(8, combine=combine, drop_last=False)
    with pytest.raises(latentd.InvalidError, match="one shape"):
        dataset.stats("x", combine=combine)


def by_frames(shapes):
    assert shapes["text"] == (None, 5)
    return {1: 6, 2: 4, 3: 2}[shapes["latent"][1]]


@pytest.mark.parametrize("drop_last", [True, False])
def test_each_bucket_has_its_size_on_any_mesh_and_after_a_resume(clips, drop_last):
    options = {"global_batch_size": by_frames, "pad": ["text"], "drop_last": drop_last}
    (alone,) = on_mesh(clips.samples, **options)
    state, copied, steps = alone.state_dict(3), pickle.dumps(alone), global_steps([alone])
    for (keys,) in steps:
        (frames,) = {SIZES[int(key[5:]) % 5 % 3][0] for key in keys}
        assert len(keys) == {1: 6, 2: 4, 3: 2}[frames] or not drop_last
    served = flat(flat(steps))
    assert len(set(served)) == len(served) == 40 - alone.dropped == 40 - 4 * drop_last
    assert global_steps([pickle.loads(copied)]) == steps
    assert sorted(bucket["global_batch_size"] for bucket in alone.plan()["buckets"]) == [2, 4, 6]
    halves = options | {"global_batch_size": None, "batch_size": lambda s: by_frames(s) // 2}
    for settings in (options, halves):
        ranks = on_mesh(clips.samples, 2, **settings)
        for loader in ranks:
            loader.load_state_dict(state)
        assert [[flat(step)] for step in global_steps(ranks)] == steps[3:]
    with pytest.raises(latentd.ConflictError, match="bucket_sizes"):
        clips.samples(**halves).load_state_dict(state)
    with pytest.raises(latentd.ConflictError, match="global_batch_size"):
        clips.samples(**options | {"global_batch_size": 6}).load_state_dict(state)


def test_a_bad_size_function_is_named(clips):
    with pytest.raises(KeyError, match="video"):
        clips.samples(lambda shapes: shapes["video"][1])
    with pytest.raises(latentd.InvalidError, match=r"batch_size for the bucket .*not 0"):
        clips.samples(lambda shapes: 0)
    with pytest.raises(latentd.InvalidError, match=r"\b4\b"):
        on_mesh(clips.samples, 4, global_batch_size=by_frames, pad=["text"])
    with pytest.raises(latentd.InvalidError, match="must be a number"):
        clips.samples(by_frames, pad=["text"], partitioned=True)


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_the_posterior_is_shifted_and_scaled_by_channel_with_or_without_patches(cache, framework):
    dataset = write_clips(cache, 3, channels=4).select(["clip-001"])
    shift, scale = np.array([0.5, -2]), torch.tensor([3.0, 0.25]).view(1, 2, 1, 1, 1)

    def draw(patch=None, at_epoch=0, **options):
        loader = dataset.samples(1, fields=["latent"], patch=patch, framework=framework)
        loader.set_epoch(at_epoch)
        (batch,) = loader
        return np.asarray(latentd.sample_posterior(batch, "latent", dim=0, **options)[0])

    expected = (draw() - shift.reshape(2, 1, 1, 1)) * scale[0].numpy()
    np.testing.assert_allclose(draw(shift=shift, scale=scale), expected, atol=1e-5)
    patched = draw({"latent": (1, 2, 2)}, shift=list(shift), scale=scale)
    np.testing.assert_allclose(patched, tokens_of(expected, (1, 2, 2)), atol=1e-5)
    assert same_bits(draw(at_epoch=5, epoch=0), draw())
    assert not same_bits(draw(at_epoch=5), draw())
    with pytest.raises(latentd.InvalidError, match=r"shift has 4 values, .* 2 channels"):
        draw(shift=[0, 1, 2, 3])
