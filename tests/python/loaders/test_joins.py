import collections
import json

import numpy as np
import pytest
from clips import close_all, on_mesh, write_clips
from support import flat, same_bits

import latentd

CAPTIONS = {"": 0, "a cat": 2, "a kitten": 3, "a dog": 5}


def write_layer(cache, name, keys=range(12), rows=lambda key: 4, tokens=0, mask=None, **options):
    with cache.writer(name, **options) as writer:
        for key in keys:
            rng = np.random.default_rng([key, *name.encode()])
            fields = {
                "resid": rng.normal(size=(rows(key), 8)).astype("f4"),
                "tokens": 10 * key + np.arange(rows(key)) + tokens * (key == 7),
            }
            writer.add(fields, key, {"layer": name, name: key}, mask=mask and mask(key))
    return cache.dataset(name)


@pytest.fixture
def texts(cache):
    with cache.writer("texts") as writer:
        for caption, length in CAPTIONS.items():
            writer.add({"caption": np.full((length, 2), length, "f4")}, caption)
    return cache.dataset("texts")


def disk(daemon):
    return sum(path.stat().st_size for path in daemon.store.rglob("segment-*"))


def test_equal_keys_meet_and_nothing_is_copied(daemon, cache):
    six, seven = write_layer(cache, "six"), write_layer(cache, "seven")
    before = disk(daemon)
    with pytest.raises(latentd.InvalidError, match=r"""fields=\{.resid.: .resid_2.\}"""):
        six.join(seven)
    both = six.join(seven, fields={"resid": "resid7"})
    assert list(both.fields) == ["resid", "resid7", "tokens"]
    assert both.meta(3) == {"layer": "six", "six": 3, "seven": 3}
    assert same_bits(both[3]["resid7"], seven[3]["resid"])
    assert repr(both).startswith("<latentd.Dataset joining 'six' and 'seven': 12 samples, 48 rows")
    combine = {"x": ["resid", "resid7"]}
    (batch,) = both.rows(48, combine=combine, ignore={"tokens": [-1]}, shuffle=False)
    assert (list(batch), batch["x"].shape) == (["x", "tokens"], (48, 2, 8))
    stats = both.stats("x", combine=combine, skip_first=1)
    rows = batch["x"][batch.positions > 0].double()
    np.testing.assert_allclose(stats.mean_norm, rows.norm(dim=2).mean(0), rtol=1e-6)
    np.testing.assert_allclose(stats.mean, rows.mean(0), atol=1e-6)
    assert disk(daemon) == before


def test_layers_of_other_text_rows_or_masks_are_refused_by_key(cache):
    six, rename = write_layer(cache, "six"), {"resid": "other"}
    with pytest.raises(latentd.ConflictError, match=r"tokens.*\b7\b|\b7\b.*tokens"):
        six.join(write_layer(cache, "text", tokens=1), fields=rename)
    longer = write_layer(cache, "longer", rows=lambda key: 4 + 2 * (key == 5))
    by_key = {key: key for key in six}
    with pytest.raises(latentd.Error, match=r"sample 5, .* 6 rows .* has 4"):
        six.join(longer, fields=rename, on=by_key).rows(4)
    first, second = (
        write_layer(cache, f"mask{row}", mask=lambda key, row=row: np.arange(4) != row * (key == 9))
        for row in (1, 2)
    )
    with pytest.raises(latentd.Error, match=r"\b9\b.*mask|mask.*\b9\b"):
        first.join(second, fields=rename, on=by_key).rows(4)
    (batch,) = first.join(first, fields=rename).rows(36, shuffle=False, framework="numpy")
    assert batch.positions.tolist() == (batch["tokens"] % 10).tolist()


def test_what_becomes_of_samples_without_a_partner(cache):
    six, few = write_layer(cache, "six"), write_layer(cache, "few", [0, 1, 5, 40])
    rename = {"resid": "other"}
    with pytest.raises(latentd.NotFoundError, match=r"\b9\b.*2, 3, 4.*missing="):
        six.join(few, fields=rename)
    assert six.join(few, fields=rename, missing="drop").keys() == [0, 1, 5]
    empty = six.join(few, fields=rename, missing="empty")
    assert [len(empty[key]["other"]) for key in range(6)] == [4, 4, 0, 0, 0, 4]


def test_odds_are_kept_and_draws_depend_on_epoch_and_serving_but_not_on_the_mesh(cache, texts):
    clips = write_clips(cache, 240)
    odds = {"a cat": 0.6, "a kitten": 0.3, "": 0.1}
    both = clips.join(texts, on=lambda key, meta: odds)

    def draws(source, ranks=1, epoch=0, **options):
        options |= {"global_batch_size": 12, "pad": ["caption"], "fields": ["caption", "index"]}
        loaders = on_mesh(source.samples, ranks, **options)
        for loader in loaders:
            loader.set_epoch(epoch)
        found = {
            (key, serving): length
            for batch in flat(loaders)
            for key, serving, length in zip(
                batch.sample_keys, batch.servings, batch.lengths["caption"], strict=True
            )
        }
        close_all(loaders)
        return found

    first = draws(both)
    assert draws(both, 4, shuffle=False) == first
    assert draws(both.select(clips.keys()[:120]), 3).items() <= first.items()
    assert first != draws(both, epoch=1)
    assert first != draws(both, seed=1)
    repeated = draws(both.repeat(10), 2)
    assert first.items() <= repeated.items()
    counts = collections.Counter(repeated.values())
    shares = [counts[CAPTIONS[caption]] / 2400 for caption in odds]
    np.testing.assert_allclose(shares, list(odds.values()), atol=0.03)
    assert len(both["clip-000"]["caption"]) == CAPTIONS["a cat"]


def test_a_drawn_side_sets_no_bucket_budget_or_row_and_is_not_copied(cache, texts):
    both = write_clips(cache).join(texts, on=lambda key, meta: ["a cat", "a dog"])
    with pytest.raises(latentd.InvalidError, match=r"caption.*odds.*pad"):
        both.samples(2, fields=["latent", "caption"])
    with pytest.raises(latentd.InvalidError, match=r"caption.*odds"):
        both.packs(50, by="caption", fields=["caption"])
    with pytest.raises(latentd.InvalidError, match=r"caption.*odds"):
        both.rows(2, fields=["caption"])
    with pytest.raises(latentd.InvalidError, match="several variants of field 'caption'"):
        cache.copy(both.select(["clip-001"]), "copy", progress=False)


def test_after_a_caption_edit_on_new_data_decides(daemon, cache, texts):
    clips = write_clips(cache, 8)

    def loader(caption, **options):
        both = clips.join(texts, on=dict.fromkeys(clips, "a cat") | {"clip-007": caption})
        return both.samples(1, fields=["caption"], shuffle=False, **options)

    def last(batches):
        return [len(batch["caption"][0]) for batch in batches if batch.sample_keys == ["clip-007"]]

    state = loader("a kitten").state_dict(2)
    assert state["join"].split(",")[:2] == [clips.digest, texts.digest]
    state = json.loads(json.dumps(state))
    daemon.restart()
    cache.compact("texts")
    stays, moves = loader("a dog"), loader("a dog", on_new_data="next_epoch")
    with pytest.warns(latentd.DataWarning, match="goes back to the data"):
        stays.load_state_dict(state)
    moves.load_state_dict(state)
    assert last(stays) + last(stays) == [3, 3]
    assert last(moves) + last(moves) == [3, 5]
    assert moves.dataset["clip-007"]["caption"].shape == (5, 2)


def test_a_copy_of_a_join_or_view_is_the_dataset_written_whole(cache):
    mask = lambda key: np.arange(4) != key % 4  # noqa: E731
    six = write_layer(cache, "six", mask=mask)
    small = write_layer(cache, "small", mask=mask, encoding="int6")
    both = six.join(small, fields={"resid": "a"}).select(range(2, 9))
    copied = cache.copy(both, "copy", progress=False)
    assert (copied.keys(), copied.encoding) == (list(range(2, 9)), {"a": "int6"})
    assert cache.verify("copy")["ok"]
    for key in both:
        ours, theirs = (each.read(key, "numpy", with_info=True) for each in (copied, both))
        assert all(same_bits(ours[name], theirs[name]) for name in theirs)
        assert copied.meta(key) == both.meta(key)
    assert cache.copy(both, "copy", progress=False).version == copied.version
    view = six.select([1, 4])
    assert cache.copy(view, "view", progress=False).digest == view.digest


def test_a_side_that_is_removed_or_replaced_is_reported(cache):
    both = write_layer(cache, "six").join(write_layer(cache, "seven"), fields={"resid": "b"})
    with both.rows(4), pytest.raises(latentd.BusyError):
        cache.remove("seven")
    cache.remove("seven")
    write_layer(cache, "seven", range(20))
    with pytest.raises(latentd.NotFoundError, match="seven"):
        both.rows(4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"missing": "skip"}, '"error" or "drop" or "empty"'),
        ({"fields": []}, "`fields` is empty"),
        ({"fields": ["nothing"], "on": {}}, "nothing"),
        ({"on": [1, 2]}, "a dict by left key or a function"),
        ({"on": {0: {"a cat": "half"}}}, "odds are numbers"),
        ({"on": {0: {"a cat": -1, "": 2}}}, "odds"),
        ({"on": {0: {"a cat": float("nan")}}}, "odds"),
        ({"on": lambda key, meta: "a bird"}, "a bird"),
        ({}, "integer|string"),
    ],
)
def test_bad_options_are_named(cache, texts, options, message):
    with pytest.raises(latentd.Error, match=message):
        write_layer(cache, "six").join(texts, **options)


def test_what_a_join_does_not_take(cache, texts):
    six, rename = write_layer(cache, "six"), {"resid": "b"}
    with pytest.raises(latentd.InvalidError, match="size limit"):
        six.join(write_layer(cache, "limited", size_limit=1 << 28), fields=rename)
    with pytest.raises(latentd.InvalidError, match="mock"):
        six.join(cache.mock("mock"))
    with pytest.raises(latentd.InvalidError, match="mix or repeat after joining"):
        six.join(six.repeat(2))
    with pytest.raises(latentd.InvalidError, match="follow"):
        six.join(six, fields=rename).rows(4, follow=True)
    assert "b" in six.repeat(2).join(six, fields=rename).fields
