import pickle
import warnings

import numpy as np
import pytest
from clips import global_steps, on_mesh
from support import flat, same_bits

import latentd

COMBINE = {"x": ["a", "b"]}


def write(cache, name, field, keys=range(64), **options):
    with cache.writer(name, **options) as writer:
        for key in keys:
            values = np.random.default_rng([key, ord(field)]).normal(size=(64, 256)).astype("f4")
            writer.add({field: values, "tokens": 64 * key + np.arange(64)}, key)
    return cache.dataset(name)


def check_rows(both, left, right, ranks):
    layers = [np.concatenate([each[key][n] for key in range(64)]) for each, n in [left, right]]
    loaders = on_mesh(both.rows, ranks, global_batch_size=256, window=1 << 20, combine=COMBINE)
    batches = flat(loaders)
    for batch in batches:
        assert same_bits(batch["x"], np.stack([of[batch["tokens"]] for of in layers], 1))
    assert sorted(flat(batch["tokens"].tolist() for batch in batches)) == list(range(4096))
    return [batch["tokens"].tolist() for batch in batches]


def test_either_side_may_be_remote_or_encoded(cache, s3, request):
    url = s3.url(request.node.name)
    left = write(cache, f"{url}/a", "a", storage_options=s3.options)
    right = write(cache, f"{url}/b", "b", storage_options=s3.options)
    stored = write(cache, "b", "b", encoding="int4")
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        order = check_rows(left.join(right), (left, "a"), (right, "b"), 2)
    whole = cache.copy(left.join(right), f"{url}/ab", storage_options=s3.options, progress=False)
    assert sorted(whole.fields) == ["a", "b", "tokens"]
    assert check_rows(left.join(stored), (left, "a"), (stored, "b"), 2) == order
    check_rows(stored.join(left), (left, "a"), (stored, "b"), 1)


def test_sides_that_were_not_written_alike_warn_and_a_copy_cures_it(daemon, cache, tmp_path):
    left = write(cache, tmp_path / "a", "a")
    write(cache, tmp_path / "b", "b", range(0, 70, 2))
    right = write(cache, tmp_path / "b", "b", range(1, 70, 2))
    both = pickle.loads(pickle.dumps(left.join(right)))
    with pytest.warns(RuntimeWarning, match=r"not written alike.*cache\.copy"):
        check_rows(both, (left, "a"), (right, "b"), 2)
    cured = cache.copy(both, tmp_path / "ab", progress=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        check_rows(cured, (left, "a"), (right, "b"), 2)
    assert daemon.report("keys", tmp_path / "ab") == list(range(64))


def test_remote_clips_draw_captions_and_resume_on_another_node(start_daemon, tmp_path):
    def loaders(cache, ranks):
        clips, texts = (cache.dataset(tmp_path / name) for name in "ab")
        both = clips.join(texts, fields=["b"], on=lambda key, meta: [key % 5, 7])
        return on_mesh(both.samples, ranks, global_batch_size=lambda shapes: 4, window=1 << 20)

    with start_daemon(name="first").connect() as cache, warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        write(cache, tmp_path / "a", "a", layout="samples")
        texts = write(cache, tmp_path / "b", "b", range(8), layout="samples")
        (alone,) = loaders(cache, 1)
        state, batches = alone.state_dict(5), list(alone)
        drawn = {k: b for of in batches for k, b in zip(of.sample_keys, of["b"], strict=True)}
        for key, values in drawn.items():
            assert any(same_bits(values, texts[other]["b"]) for other in (key % 5, 7))
        with start_daemon(name="second").connect() as other:
            ranks = loaders(other, 2)
            for loader in ranks:
                loader.load_state_dict(state)
            assert list(map(flat, global_steps(ranks))) == [
                batch.sample_keys for batch in batches[5:]
            ]
            ranks[1].set_epoch(0)
            ranks[1].seek(0)
            for batch in ranks[1]:
                assert same_bits(batch["b"], np.stack([drawn[key] for key in batch.sample_keys]))


def test_a_join_of_locations_is_not_partitioned(cache, tmp_path):
    both = write(cache, "a", "a", [0]).join(write(cache, tmp_path / "b", "b", [0]))
    with pytest.raises(latentd.InvalidError, match="leave out partitioned=True"):
        both.rows(4, partitioned=True)
