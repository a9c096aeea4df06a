"""Encoding once, on one node, and the views that it gives."""

import contextlib
import json
import multiprocessing
import os
import pickle
import re
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import ids, numbered_sample, wait_until, write_numbered

import latentd


class Encoder:
    """Notes each key in a file, which processes can share."""

    def __init__(self, folder, before=lambda keys: None):
        self.path, self.before = folder / "encoded", before
        self.path.touch()

    def __call__(self, keys):
        self.before(keys)
        with self.path.open("a") as file:
            file.write("".join(f"{key} {os.getpid()}\n" for key in keys))
        return [numbered_sample(key) for key in keys]

    def column(self, index):
        return [int(line.split()[index]) for line in self.path.read_text().splitlines()]

    def take(self):
        keys = sorted(self.column(0))
        self.path.write_text("")
        return keys


@pytest.fixture
def encode(tmp_path):
    return Encoder(tmp_path)


@pytest.fixture
def fork():
    """Starts processes, and at the end kills any that are left."""
    processes = []

    def start(function, *arguments, **options):
        processes.append(
            multiprocessing.get_context("fork").Process(
                target=function, args=arguments, kwargs=options
            )
        )
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


def test_one_process_encodes_only_what_is_missing(cache, encode, capsys):
    calls = []
    encode.before = calls.append
    dataset = cache.fill("d", np.array([5, 3, 5, 9, 1, 0]), encode, batch_size=2)
    assert calls == [[5, 3], [9, 1], [0]]
    assert dataset.digest == write_numbered(cache, keys=[0, 1, 3, 5, 9]).digest
    assert "5/5" in capsys.readouterr().err
    encode.take()
    again = cache.fill("d", dataset.keys(), encode)
    assert (again.version, encode.take(), capsys.readouterr().err) == (1, [], "")
    assert cache.fill("d", range(10), encode).keys() == list(range(10))
    assert encode.take() == [2, 4, 6, 7, 8]
    assert len(cache.fill("d", [], encode)) == len(cache.fill("empty", [], encode)) == 0


def test_a_changed_stamp_encodes_one_key_and_open_loaders_keep_theirs(cache, tmp_path):
    paths = {str(tmp_path / name): name for name in ("a", "é b", "c")}
    encoded = []

    def encode(keys):
        encoded.extend(keys)
        return [({"bytes": np.fromfile(key, np.uint8)}, {"name": paths[key]}) for key in keys]

    def fill():
        encoded.clear()
        return cache.fill("d", list(paths), encode, stamps=latentd.stamp_files(list(paths)))

    for name in paths.values():
        (tmp_path / name).write_bytes(b"old")
    loader = fill().samples(3)
    os.utime(tmp_path / "a", (0, 0))
    (tmp_path / "c").write_bytes(b"new")
    dataset = fill()
    assert encoded == [str(tmp_path / "c")]
    assert (bytes(dataset[encoded[0]]["bytes"]), dataset.meta(encoded[0])) == (
        b"new",
        {"name": "c"},
    )
    assert [bytes(row) for row in next(iter(loader))["bytes"]] == [b"old"] * 3
    with pytest.raises(latentd.StorageError, match=r"cannot stamp .*gone"):
        latentd.stamp_files([tmp_path / "gone"])


def test_a_new_stamp_is_kept_even_if_the_bytes_are_the_same(cache, encode, daemon):
    write_numbered(cache, "d", range(3))
    for stamps, expected in [
        (None, []),
        ([1, None, b"x"], [0, 2]),
        ({0: 1, 1: None, 2: b"x"}, []),
        (["1", None, b"x"], [0]),
        (None, []),
        (["1", None, b"x"], []),
    ]:
        cache.fill("d", range(3), encode, stamps=stamps)
        assert encode.take() == expected
        daemon.restart()


def test_a_view_is_like_a_dataset_of_its_keys_and_pruning_makes_it_one(cache, encode):
    keys = list(range(3, 100, 4))
    whole, small = write_numbered(cache), write_numbered(cache, "small", keys)
    view = cache.fill("numbers", keys, encode)
    assert (view.keys(), view.digest, view.num_rows) == (keys, small.digest, 250)
    assert (3 in view, 4 in view, len(cache.dataset("numbers"))) == (True, False, 100)
    with pytest.raises(KeyError, match=r"view of version 1 .* has no key 4"):
        view.rows(1, keys=[4])
    for ours, theirs in zip(pickle.loads(pickle.dumps(view)).rows(7), small.rows(7), strict=True):
        assert ours.sample_ids.tolist() == theirs.sample_ids.tolist()
        assert ours["id"].tolist() == theirs["id"].tolist()
    assert view.select(keys[5:9]).digest == whole.select(keys[5:9]).digest != view.digest
    with pytest.raises(KeyError, match="has no key 4"):
        view.select([3, 4, 7])

    state = view.rows(7).state_dict(step=20)
    grown = cache.fill("numbers", [*keys, 200], encode).rows(7)
    grown.load_state_dict(state)
    assert grown.dataset.keys() == keys
    assert ids(grown) == ids(small.rows(7))[20:]
    pruned = cache.fill("numbers", keys, encode, prune=True)
    assert cache.dataset("numbers").digest == pruned.digest == view.digest
    assert (encode.take(), len(whole), cache.verify("numbers")["ok"]) == ([200], 100, True)


def test_an_exception_names_the_keys_and_keeps_what_was_finished(cache, encode):
    encode.before = lambda keys: 1 / (7 not in keys)
    with pytest.raises(latentd.EncodeError, match=r"ZeroDivisionError.* keys 6, 7, 8") as caught:
        cache.fill("d", range(12), encode, batch_size=3)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert (caught.value.keys, encode.take()) == ([6, 7, 8], list(range(6)))
    assert cache.status()["writers"] == []
    encode.before = lambda keys: None
    assert len(cache.fill("d", range(12), encode)) == 12
    assert encode.take() == list(range(6, 12))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encode": lambda keys: [numbered_sample(0)]}, "gave 1 samples for keys 0, 1"),
        ({"encode": lambda keys: numbered_sample(0)}, "gave a dict"),
        ({"encode": lambda keys: None}, "gave a NoneType"),
        ({"encode": lambda keys: [3, 4]}, "key 0 is refused: a sample is a dict"),
        ({"encode": "vae"}, "must be a function"),
        ({"stamps": [1]}, "1 stamps for 2 keys"),
        ({"stamps": {0: "a"}}, "lacks 1 of the keys, such as 1"),
        ({"keys": [1, 1], "stamps": [1, 2]}, "listed twice"),
        ({"keys": [1, "a"]}, "all integers or all strings"),
        ({"keys": ["a"]}, "has integer keys"),
        ({"keys": "clip.mp4"}, "must be a list"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"fingerprint": {"vae": 2}}, "'vae' is 1 there and 2 here"),
    ],
)
def test_what_cannot_work_is_refused(cache, encode, options, message):
    cache.fill("d", [9], encode, fingerprint={"vae": 1})
    with pytest.raises(ValueError, match=message):
        cache.fill("d", **{"keys": [0, 1], "encode": encode, "batch_size": 2} | options)
    assert cache.show("d")["uncommitted"] == 0


def test_a_path_is_a_key_wherever_its_string_is(cache):
    paths = [Path("clips") / name for name in ("a.mp4", "é b.mp4", "c.mp4")]
    names, given = [str(path) for path in paths], []

    def encode(keys):
        given.extend(keys)
        return [(numbered_sample(len(str(key))), {"from": key}) for key in keys]

    dataset = cache.fill("d", paths, encode, stamps=dict.fromkeys(paths, 1))
    assert cache.fill("d", names, encode, stamps=dict.fromkeys(paths, 1)).digest == dataset.digest
    assert (given, dataset.keys()) == (paths, sorted(names))
    assert (paths[1] in dataset, Path("other") in dataset) == (True, False)
    assert dataset.meta(paths[1]) == {"from": names[1]}
    assert dataset[paths[1]]["id"].tolist() == dataset[names[1]]["id"].tolist()
    assert dataset.select([paths[0], names[2]]).keys() == [names[0], names[2]]
    assert ids(dataset.rows(5, keys=paths[:1])) == ids(dataset.rows(5, keys=names[:1]))
    with cache.writer("d") as writer:
        assert writer.add(numbered_sample(1), Path("new")) == "new"
        assert writer.add_batch({"id": [[1]], "x": np.ones((1, 1, 8), "f4")}, [Path("b")]) == ["b"]
        writer.replace(numbered_sample(2), Path("new"))
        writer.remove(paths[0])
        writer.remove(paths[1:])
    assert cache.dataset("d").keys() == ["b", "new"]


def test_pruning_to_no_keys_warns_before_it_removes(cache, encode, numbers):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(latentd.DataWarning):
            cache.fill("numbers", [], encode, prune=True)
    assert len(cache.dataset("numbers")) == 100
    with pytest.warns(latentd.DataWarning, match="no keys, so prune=True") as caught:
        cache.fill("numbers", [], encode, prune=True)
    assert caught[0].filename == __file__
    assert (len(cache.dataset("numbers")), len(cache.dataset("numbers", 1))) == (0, 100)


def test_only_a_stored_sample_or_an_open_writer_pins_a_fingerprint(cache, encode, daemon):
    with pytest.raises(latentd.EncodeError):
        cache.fill("d", [0], lambda keys: 1 / 0, fingerprint={"vae": "failed"})
    cache.fill("d", [], encode, fingerprint={"vae": "no keys"})
    daemon.restart()
    with cache.writer("d"), pytest.raises(latentd.ConflictError, match='"no keys" there'):
        cache.fill("d", [0], encode, fingerprint={"vae": "right"})
    assert cache.fill("d", [0], encode, fingerprint={"vae": "right"}).fingerprint["vae"] == "right"
    daemon.restart()
    with pytest.raises(latentd.ConflictError, match='"right" there and "late" here'):
        cache.fill("d", [0], encode, fingerprint={"vae": "late"})


def test_of_fills_that_race_with_different_fingerprints_only_one_stores(cache, encode, daemon):
    start = threading.Barrier(4)

    def fill(name, vae):
        with daemon.connect() as own, contextlib.suppress(latentd.ConflictError):
            start.wait(20)
            return own.fill(name, [vae], encode, fingerprint={"vae": vae}, progress=False).keys()

    with ThreadPoolExecutor(4) as pool:
        for name in map(str, range(20)):
            cache.writer(name, {"vae": 0}).close()
            stored = [keys for keys in pool.map(fill, [name] * 4, range(4)) if keys]
            dataset = cache.dataset(name)
            assert stored == [dataset.keys()] == [[dataset.fingerprint["vae"]]]


@pytest.mark.parametrize(
    ("there", "here", "message"),
    [
        (
            {"pad": "x" * 200, "z": {"k": 1}},
            {"pad": "x" * 200, "z": {"k": 2}},
            "'vae.z.k' is 1 there and 2 here",
        ),
        ([{"a": 1}, {"a": 2}], [{"a": 1}, {}], "'vae[1].a' is 2 there and absent here"),
        ([1], [1, 5], "'vae[1]' is absent there and 5 here"),
        (["a", "b", "a"], ["b", "a", "a"], "'vae' has the same items in another order"),
        (["a", "b", "a"], ["a", "b", "b"], """'vae[2]' is "a" there and "b" here"""),
        (
            "é" * 200 + "v1",
            "é" * 200 + "v2",
            f'is ...{"é" * 12}v1" there and ...{"é" * 12}v2" here',
        ),
        (*(json.loads("[" * 200 + n + "]" * 200) for n in "12"), "[[[[2]]]]"),
    ],
    ids=range(7),
)
def test_a_refusal_says_what_differs_deep_in_a_fingerprint(cache, encode, there, here, message):
    cache.fill("d", [0], encode, fingerprint={"vae": there})
    with pytest.raises(latentd.ConflictError, match=re.escape(message)):
        cache.fill("d", [0], encode, fingerprint={"vae": here})


def test_nan_is_refused_with_key_and_field_unless_it_is_allowed(cache):
    encoded = []

    def encode(keys):
        encoded.extend(keys)
        return [
            {"x": np.float32(1), "y": np.array([0, np.inf if key == "b" else 1.0])} for key in keys
        ]

    with pytest.raises(latentd.InvalidError, match="field 'y' of sample 'b' holds NaN or infinity"):
        cache.fill("d", ["a", "b", "c"], encode, batch_size=3)
    dataset = cache.fill("d", ["a", "b", "c"], encode, allow_nonfinite=True)
    assert (encoded, dataset["b"]["y"][1]) == (["a", "b", "c", "b"], np.inf)


@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"]
)
def test_a_writer_refuses_exactly_the_values_that_are_not_finite(cache, name):
    dtype, rng = np.dtype(getattr(ml_dtypes, name, name)), np.random.default_rng(0)
    values = rng.integers(0, 256, 200_000 * dtype.itemsize, np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(values)
    good = np.append(values[finite], ml_dtypes.finfo(dtype).max)
    with cache.writer("d") as writer:
        writer.add({"x": good})
        for bad in [*values[~finite][:10], np.array(-np.inf).astype(dtype)]:
            spoilt = good[: rng.integers(1, len(good))].copy()
            spoilt[rng.choice([0, -1, len(spoilt) // 2])] = bad
            with pytest.raises(latentd.InvalidError, match="field 'x' of sample 1 holds NaN"):
                writer.add({"x": spoilt})
        writer.add({"x": np.array([np.nan, 1]).astype(dtype)}, mask=[0, 1])
    assert len(cache.dataset("d")) == 2


def test_processes_share_the_keys_and_get_one_version(cache, encode, fork, tmp_path):
    def fill(rank):
        # Nobody can finish before all have had a key.
        encode.before = lambda keys: (
            (tmp_path / f"began{rank}").touch(),
            wait_until(lambda: len(list(tmp_path.glob("began*"))) == 4),
        )
        dataset = cache.fill("d", range(100), encode, batch_size=1 + rank, progress=False)
        (tmp_path / str(rank)).write_text(f"{dataset.version} {dataset.digest}")

    for process in [fork(fill, rank) for rank in range(4)]:
        process.join(60)
    assert {(tmp_path / str(rank)).read_text() for rank in range(4)} == {
        f"1 {write_numbered(cache).digest}"
    }
    assert len(set(encode.column(1))) == 4
    assert encode.take() == list(range(100))


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_the_keys_of_a_killed_or_stopped_process_go_to_the_others(
    cache, encode, fork, tmp_path, fate
):
    def fail_at_six(keys):
        if 6 in keys:
            (tmp_path / "holding").touch()
            time.sleep(600)

    victim = fork(
        cache.fill, "d", range(20), Encoder(tmp_path, fail_at_six), batch_size=3, progress=False
    )
    wait_until((tmp_path / "holding").exists)
    encode.before = lambda keys: 19 in keys and os.kill(victim.pid, fate)
    dataset = cache.fill("d", range(20), encode, timeout=0.5 if fate == signal.SIGSTOP else 600)
    assert dataset.digest == write_numbered(cache, keys=range(20)).digest
    # A stopped process has not flushed its samples, so they have to be made again.
    again = list(range(6)) if fate == signal.SIGSTOP else []
    assert encode.take() == sorted([*range(20), *again])


def test_a_fill_goes_on_through_daemon_restarts(cache, encode, daemon):
    encode.before = lambda keys: keys[0] % 7 == 3 and daemon.restart()
    assert cache.fill("d", range(20), encode).digest == write_numbered(cache, keys=range(20)).digest
    assert encode.take() == list(range(20))


def test_progress_counts_what_the_others_do(cache, encode, fork, tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr(
        latentd._fill._fill.Progress, "show", lambda self, done, total: shown.append(done)
    )
    other = Encoder(tmp_path, lambda keys: 30 in keys and wait_until((tmp_path / "go").exists))
    fork(cache.fill, "d", range(40), other)
    wait_until(lambda: len(encode.column(0)) == 30 and time.sleep(0.3) is None)
    encode.before = lambda keys: 39 in keys and (tmp_path / "go").touch()
    cache.fill("d", range(40), encode)
    assert shown[1:4] == [29, 30, 31]  # The other's last call counts once it makes another.
    assert shown[-1] == 40
