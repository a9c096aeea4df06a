"""Choosing, splitting, repeating, renaming and looking at datasets."""

import json
import pickle

import numpy as np
import pytest
from clips import on_mesh, real_keys, write_clips
from support import flat, flip_byte_after, ids, stop_embedded, write_numbered

import latentd


def test_select_by_key_and_meta(cache):
    clips = write_clips(cache, 12)
    view = clips.select(where=lambda key, meta: meta and meta["n"] > 4 and key != "clip-009")
    assert view.keys() == ["clip-005", "clip-007", "clip-011"]
    assert view.select(where=lambda key, meta: meta["n"] == 7).keys() == ["clip-007"]
    with pytest.raises(latentd.InvalidError, match="a list of keys, or where="):
        clips.select()


def test_the_parts_of_a_split_keep_their_keys_as_the_dataset_grows(cache):
    small, rest = write_numbered(cache, keys=range(40), rows=1).split(0.1)
    assert small.keys() == [3, 9, 16, 21, 38]  # Saved states of later releases depend on these.
    assert sorted(small.keys() + rest.keys()) == list(range(40))
    dataset = write_numbered(cache, keys=range(40, 2000), rows=1)
    grown, _ = dataset.split(0.1)
    assert [key for key in grown if key < 40] == small.keys()
    assert 160 < len(grown) < 240
    assert dataset.split(0.1, seed=1)[0].keys() != grown.keys()
    for fraction, message in ((10, "between 0 and 1"), (1e-9, "leaves a part empty")):
        with pytest.raises(latentd.InvalidError, match=message):
            dataset.split(fraction)


def test_reading_some_fields_does_not_touch_the_others(daemon, cache):
    marker = np.frombuffer(b"activations!" * 50_000, np.uint8)
    with cache.writer("text") as writer:
        writer.add({"acts": marker, "tokens": np.arange(5), "label": 3}, 0)
    flip_byte_after(daemon.segments("text")[0], b"activations!")
    daemon.restart()
    dataset = cache.dataset("text")
    found = dataset.read(0, "numpy", fields=["tokens", "label"])
    assert [(name, of.tolist()) for name, of in found.items()] == [
        ("tokens", [0, 1, 2, 3, 4]),
        ("label", 3),
    ]
    with pytest.raises(latentd.DamagedError):
        dataset.read(0)
    with pytest.raises(latentd.NotFoundError, match="token"):
        dataset.read(0, fields=["token"])


def test_five_repeated_clips_feed_eight_ranks(cache):
    repeated = write_clips(cache, 5).repeat(8)
    loaders = on_mesh(repeated.samples, 8, batch_size=1, fields=["index"])
    state = loaders[0].state_dict()
    assert sorted(flat(map(real_keys, flat(loaders)))) == sorted(repeated.keys() * 8)
    with pytest.raises(latentd.ConflictError, match="repeats"):
        repeated.repeat(2).samples(8, fields=["index"]).load_state_dict(state)
    with pytest.raises(latentd.InvalidError, match="repeats"):
        repeated.repeat(0)


def test_a_renamed_dataset_keeps_its_versions_views_and_states(daemon, cache, numbers):
    write_numbered(cache, "other", range(3))
    with numbers.select(range(50)).rows(10) as loader:
        state, batches = loader.state_dict(7), ids(loader)
        with pytest.raises(latentd.BusyError):
            cache.rename("numbers", "new")
    with pytest.raises(latentd.ConflictError, match="other"):
        cache.rename("numbers", "other")
    for bad in ("a/b", "", ".."):
        with pytest.raises(latentd.InvalidError):
            cache.rename("numbers", bad)
    cache.rename("numbers", "new")
    assert daemon.ctl("rename", "new", "newer").stdout == "Renamed new to newer.\n"
    daemon.restart()
    assert cache.datasets() == ["newer", "other"]
    loader = cache.dataset("newer").select(range(50)).rows(10)
    loader.load_state_dict(state)
    assert ids(loader) == batches[7:]
    assert len(write_numbered(cache, "newer", [100])) == 101


def test_compact_and_shuffle(cache, numbers):
    with cache.writer("numbers") as writer:
        writer.remove(range(50))
    before = cache.show("numbers")["disk_bytes"]
    assert cache.compact("numbers", drop_old_versions=True)["name"] == "numbers"
    assert cache.show("numbers")["disk_bytes"] < before
    shuffled = cache.shuffle("numbers", "shuffled", fields=["id"], seed=3)
    rows = flat(ids(shuffled.rows(50, shuffle=False)))
    assert ("x" in shuffled.fields, sorted(rows)) == (False, list(range(500, 1000)))
    assert rows != sorted(rows)


def test_latentctl_lists_keys_with_meta_and_shows_shapes(daemon, cache):
    write_clips(cache, 3)
    with cache.writer("clips") as writer:
        writer.add(cache.dataset("clips")["clip-000"], "odd\n\x1b[2J", "\x1b[2J")
    assert daemon.report("keys", "clips") == cache.dataset("clips").keys()
    assert daemon.report("keys", "clips", "--meta")[1] == {"key": "clip-001", "meta": {"n": 1}}
    lines = daemon.ctl("keys", "clips", "--meta").stdout.splitlines()
    assert json.loads(lines[1].split("\t")[1]) == {"n": 1}
    assert (len(lines), "\x1b" in lines[3]) == (4, False)
    assert "[3, 1-3, 4-6, 2-6]" in daemon.ctl("show", "clips").stdout


def test_connect_sets_the_memory_of_a_daemon_that_it_starts(tmp_path):
    with latentd.connect(store=tmp_path, memory=300 << 20) as cache:
        assert pickle.loads(pickle.dumps(cache)).status()["memory"]["budget_bytes"] == 300 << 20
        with pytest.warns(RuntimeWarning, match="runs already, with a budget of 314572800"):
            latentd.connect(store=tmp_path, memory=1 << 30).close()
    stop_embedded(tmp_path)
    with pytest.raises(latentd.InvalidError, match="--memory"):
        latentd.connect(tmp_path / "socket", memory=1 << 30)


def test_each_repr_says_what_the_object_holds(daemon, cache, numbers):
    contents = "100 samples, 1000 rows; 'id' int64, 'x' float32>"
    assert repr(numbers) == f"<latentd.Dataset 'numbers', version 1: {contents}"
    assert repr(numbers.repeat(2)) == f"<latentd.Mixture of 1 'numbers', 2 times: {contents}"
    assert repr(cache) == f"<latentd.Cache at '{daemon.socket}'>"
    with numbers.rows(10, fields=["x"], mesh=latentd.Mesh((1, 2))) as loader:
        next(iter(loader))
    assert repr(loader) == (
        "<latentd.Loader of 'numbers': 20 rows a step, fields ['x'], data rank 1 of 2, epoch 0, "
        "step 1 of 50, closed>"
    )
    with cache.writer("numbers") as writer:
        assert repr(writer) == "<latentd.Writer of 'numbers'>"
