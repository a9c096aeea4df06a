"""rows(follow=True): its order, waiting, ending and resuming."""

import json
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch
from support import flat, ids, joined, numbered_sample, wait_until, write_numbered

import latentd

ROW_BYTES = 32


def follow(dataset, batch=16, window_rows=64, **options):
    options = {"global_batch_size": batch, "window": window_rows * ROW_BYTES} | options
    return dataset.rows(follow=True, **options)


def write_finished(cache, name="log", **options):
    write_numbered(cache, name, **options)
    with cache.writer(name) as writer:
        writer.finish()
    return cache.dataset(name)


def test_windows_are_served_in_turn_and_each_is_shuffled(cache):
    loader = follow(write_finished(cache))
    rows = flat(ids(loader))
    windows = [rows[first : first + 64] for first in range(0, 960, 64)]
    assert [sorted(window) for window in windows] == np.arange(960).reshape(-1, 64).tolist()
    assert all(window != sorted(window) for window in windows)
    assert len({tuple(np.argsort(window)) for window in windows}) == 15
    assert len(set(rows[960:])) == 32
    assert (loader.dropped, loader.epoch, loader.stats()["steps"]) == (8, 1, None)
    again = flat(ids(loader))
    assert again != rows
    assert sorted(again[:960]) == list(range(960))
    with pytest.raises(TypeError, match="no length"):
        len(loader)


@pytest.mark.parametrize("seed", range(6))
def test_the_batches_depend_on_neither_timing_nor_mesh_nor_where_they_resume(cache, seed):
    rng = np.random.default_rng(seed)
    lengths = [1, *rng.integers(0, rng.choice([4, 40, 300]), 30)]
    starts = np.cumsum([0, *lengths])
    ignored = rng.choice(starts[-1], starts[-1] * (seed % 3) // 3, replace=False).tolist()
    options = {
        "batch": 12,
        "window_rows": int(rng.integers(1, 20 + starts[-1] // 8)),
        "ignore": {"id": ignored},
        "shuffle": seed != 5,
        "drop_last": False,
        "seed": seed,
    }

    def add(writer, key):
        numbers = np.arange(starts[key], starts[key + 1])
        writer.add({"id": numbers, "x": np.repeat(numbers[:, None], 8, 1).astype(np.float32)}, key)

    def consume(loader):
        batches = []
        for batch in loader:
            assert (batch["x"] == batch["id"][:, None]).all()
            assert (starts[batch.sample_ids] + batch.positions.numpy() == batch["id"].numpy()).all()
            batches.append(batch["id"][: batch.valid].tolist())
        return batches

    with cache.writer("live") as writer, ThreadPoolExecutor(3) as pool:
        add(writer, 0)
        writer.commit()
        meshes = [latentd.Mesh(data=(rank, 3)) for rank in range(3)]
        loaders = [follow(cache.dataset("live"), **options, mesh=mesh) for mesh in meshes]
        shares = pool.map(consume, loaders)
        for key in range(1, len(lengths)):
            add(writer, key)
            if rng.random() < 0.4:
                writer.commit()
        writer.finish()
        live = joined(shares)
    assert sorted(flat(live)) == sorted(set(range(starts[-1])) - set(ignored))

    with cache.writer("later") as writer:
        for key in rng.permutation(len(lengths)):
            add(writer, key)
        writer.finish()
    loader = follow(cache.dataset("later"), **options)
    for step in (len(live) * 2 // 3, len(live), 0):
        loader.set_epoch(0)
        loader.seek(step)
        state = json.loads(json.dumps(loader.state_dict()))
        resumed = follow(cache.dataset("later"), **options)
        resumed.load_state_dict(state)
        assert consume(resumed) == consume(loader) == live[step:]


def test_it_waits_until_the_window_is_committed_and_ends_only_when_told(daemon, cache):
    writer = cache.writer("log")
    for key in range(7):
        writer.add(numbered_sample(key), key)
    writer.commit()
    loader, served = follow(cache.dataset("log"), drop_last=False), []
    thread = threading.Thread(target=lambda: served.extend(ids(loader)))
    thread.start()

    def waits_at(step):
        streams = cache.status()["streams"]
        return [(stream["step"], stream["bottleneck"]) for stream in streams] == [
            (step, "producer")
        ]

    wait_until(lambda: waits_at(4))
    assert cache.status()["streams"][0]["steps"] is None
    assert re.search(r" 4 .*producer", daemon.ctl("status").stdout)
    for key in range(7, 14):
        writer.add(numbered_sample(key), key)
    writer.close()  # Flushed is not committed, and a producer that leaves has not finished.
    daemon.restart()
    wait_until(lambda: waits_at(4))
    with cache.writer("log") as writer:
        writer.commit()
        wait_until(lambda: waits_at(8))
        writer.finish()
    thread.join()
    assert sorted(flat(served)) == list(range(140))
    assert loader.stats()["reconnections"] == 1


def test_samples_come_once_as_they_were_added_and_in_the_order_of_their_commits(cache):
    with cache.writer("log") as writer:
        for key in ("m", "k" * 600 + "b", "gone"):
            writer.add({"id": np.array([len(key)])}, key)
        writer.remove("gone")
        writer.commit()
        loader = cache.dataset("log").rows(1, follow=True, shuffle=False, window=8)
        writer.replace({"id": np.array([-1])}, "m")
        writer.add({"id": np.array([7])}, "z")
        writer.add({"id": np.array([5])}, "a")
        writer.finish()
    assert flat(ids(loader)) == [601, 1, 5, 7]


def test_a_finished_dataset_refuses_new_keys(cache):
    write_finished(cache)
    with cache.writer("log") as writer:
        writer.add(numbered_sample(3), 3)
        with pytest.raises(latentd.ConflictError, match=r"is finished.*new key 100"):
            writer.add(numbered_sample(100), 100)
        writer.finish()
    assert cache.show("log")["finished"]


def test_a_state_outlives_compacting_but_not_the_loss_of_old_versions(daemon, cache):
    write_numbered(cache, "log", keys=range(50, 100))
    loader = follow(write_finished(cache, keys=range(50)))
    batches = ids(islice(loader, 20))
    state = loader.state_dict(step=10)
    assert "loaders that follow it" in daemon.ctl("compact", "log").stderr
    loader.close()
    assert daemon.ctl("compact", "log").returncode == 0
    with follow(cache.dataset("log")) as loader:
        loader.load_state_dict(state)
        assert ids(loader)[:10] == batches[10:]
    assert daemon.ctl("compact", "log", "--drop-old-versions").returncode == 0
    with pytest.raises(latentd.ConflictError, match="another commit log"):
        follow(cache.dataset("log")).load_state_dict(state)


def test_a_new_iterator_goes_on(cache):
    dataset = write_finished(cache)
    loader = follow(dataset)
    first = ids(islice(loader, 3))
    loader.set_epoch(0)
    assert first + ids(loader) == ids(follow(dataset))


def test_rows_of_another_width_are_refused_when_they_come(cache):
    with cache.writer("log", size_limit=32 << 20) as writer:
        for key in range(32):
            writer.add(numbered_sample(key, 8, 4096 + (key >= 8)), key)
        writer.finish()
    options = {"follow": True, "window": 1 << 20}
    loader = cache.dataset("log").rows(16, **options)
    assert len(list(islice(loader, 4))) == 4
    with pytest.raises(latentd.InvalidError, match=r"4096\] in sample 7 but .*4097\] in sample 8"):
        next(iter(loader))
    # This one marks the windows beyond, so that a seek passes over the change.
    assert len(ids(cache.dataset("log").rows(16, fields=["id"], **options))) == 16
    loader.seek(9)
    with pytest.raises(latentd.InvalidError, match=r"\[4096\].*\[4097\] from about sample 15"):
        next(iter(loader))


def test_what_cannot_be_followed_is_refused(cache, numbers):
    with pytest.warns(latentd.DataWarning, match="no writer and is not finished"):
        loader = follow(numbers)
    with pytest.raises(latentd.UsageError, match="another process"):
        pickle.dumps(loader)
    with pytest.raises(latentd.UsageError, match="num_workers=0"):
        list(torch.utils.data.DataLoader(loader, batch_size=None, num_workers=1))
    with pytest.raises(latentd.ConflictError, match='"rows" in the state and "followed rows"'):
        loader.load_state_dict(numbers.rows(16).state_dict())
    with cache.writer("empty"):
        pass
    cases = {
        "no mock": lambda: follow(cache.mock("mock", samples=1)),
        "`keys`": lambda: follow(numbers, keys=[1]),
        "a view never changes": lambda: follow(numbers.select([1])),
        "no samples yet": lambda: follow(cache.dataset("empty")),
        "with follow=True": lambda: numbers.rows(8, cursor="job"),
        "only a loader with follow=True": lambda: numbers.rows(8).release_cursor(),
        "at most 86400 s": lambda: follow(numbers, expiry=86401),
        "1 to 200 bytes": lambda: follow(numbers, cursor="c" * 201),
    }
    for message, attempt in cases.items():
        with pytest.raises(latentd.InvalidError, match=message):
            attempt()
    with pytest.raises(latentd.TimedOutError, match=r"no committed rows after 0\.1 s"):
        cache.dataset("empty", wait=0.1)
