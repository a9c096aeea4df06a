"""Writers, fills and imports whose dataset is a location."""

import random
import threading
import time

import numpy as np
import pytest
from locations import contents, counts, read, sample, staged
from support import JOBS, flat, job_environment, job_results, python, torchrun, wait_until

import latentd
from latentd._remote import cursors, writing
from latentd._remote.storage import Storage


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.setenv("LATENTD_PART_BYTES", "20000")
    return tmp_path / "place"


def outcome(call, *arguments, **options):
    try:
        return call(*arguments, **options)
    except latentd.Error as error:
        return type(error)


@pytest.mark.parametrize("seed", range(3))
def test_any_calls_have_the_results_of_a_stored_dataset(cache, place, seed):
    rng, names = random.Random(seed), ["stored", place]
    named = (lambda number: f"é/{number}") if seed == 2 else int
    writers = [cache.writer(name) for name in names]
    for _ in range(150):
        key, roll = named(rng.randrange(25)), rng.random()
        fields = sample(key, rng.choice([0, 0, 1]))
        extra = {"meta": {"n": 1}, "mask": fields["tokens"] > 30} if len(fields["acts"]) % 2 else {}
        if roll < 0.45:
            results = [outcome(writer.add, fields, key, **extra) for writer in writers]
        elif roll < 0.7:
            results = [outcome(writer.replace, fields, key, **extra) for writer in writers]
        elif roll < 0.85:
            results = [outcome(writer.remove, key) for writer in writers]
        elif roll < 0.93:
            for writer in writers:
                writer.close()
            writers = [cache.writer(name) for name in names]
            continue
        else:
            pairs = zip(names, writers, strict=True)
            results = [cache.dataset(name, writer.commit()).digest for name, writer in pairs]
        assert results[0] == results[1]
    for writer in writers:
        writer.commit()
        writer.close()
    assert contents(cache.dataset(place)) == contents(cache.dataset("stored"))
    assert not staged(cache)


def test_parts_are_uploaded_as_they_fill_and_published_by_commit(cache, place):
    with cache.writer(place, {"layer": 1}, layout="samples") as writer:
        for key in range(60):
            assert writer.add(sample(key)) == key
            assert len(staged(cache)) <= 3
        assert len(list((place / "indexes").iterdir())) > 5
        assert counts(place) == []
        assert cache.datasets() == []
        assert (writer.commit(), writer.commit()) == (1, 1)
    assert sum(counts(place)) == 60
    with cache.writer(place) as writer:
        assert writer.add_batch({name: [value] * 2 for name, value in sample(0).items()}) == [
            60,
            61,
        ]
    assert cache.dataset(place).fingerprint == {"layer": 1}


def test_refusals_name_the_location_and_change_nothing(cache, place):
    with cache.writer(place) as writer:
        writer.add(sample(0), 0)
        writer.commit()
        writer.add(sample(1), 1)
        for fields, key, message in [
            (sample(0, 1), 0, "key 0 with other bytes"),
            (sample(1, 1), 1, "key 1 with other bytes"),
            ({"x": np.zeros(3)}, 2, "has the fields"),
            (sample(2), "two", "integer keys"),
        ]:
            with pytest.raises(latentd.ConflictError, match=f"{place}.*{message}"):
                writer.add(fields, key)
        with pytest.raises(latentd.InvalidError, match="NaN"):
            writer.add(sample(2) | {"acts": np.full((1, 64), np.nan, np.float32)}, 2)
        with pytest.raises(latentd.InvalidError, match="the mask has 99 rows"):
            writer.add(sample(0), 0, mask=np.ones(99))
        assert writer.finish() == writer.finish() == 2
        with pytest.raises(latentd.ConflictError, match="is finished"):
            writer.add(sample(2), 2)
    assert cache.dataset(place).keys() == [0, 1]


def test_two_nodes_publish_one_key(start_daemon, cache, place):
    with start_daemon(name="other").connect() as other:
        first, second = cache.writer(place), other.writer(place)
        for key in range(20):
            first.add(sample(key), key)
            second.add(sample(key + 10, seed=int(key == 2)), key + 10)
        first.commit()
        with pytest.raises(latentd.ConflictError, match=r"keys \[12\]"):
            second.commit()
        second.close()
        with other.writer(place) as second:
            assert second.commit() == 2
            assert sum(counts(place)) == 30
            np.testing.assert_array_equal(read(place)[12]["acts"], sample(12)["acts"])
            second.replace(sample(12, 1), 12)
        np.testing.assert_array_equal(read(place)[12]["acts"], sample(12, 1)["acts"])


def test_writers_that_race_for_a_bucket_lose_nothing(cache, s3):
    place = s3.url("race")

    def write(number):
        with cache.writer(place, storage_options=s3.options) as writer:
            for key in range(number, 24, 4):
                writer.add(sample(key), key)
                writer.add(sample(100 + key // 4), 100 + key // 4)
                writer.commit()

    threads = [threading.Thread(target=write, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(read(place, s3.options)) == [*range(24), *range(100, 106)]
    assert sum(counts(place, s3.options)) == 30


KILLED = """
import os, random, signal, sys, time, numpy as np, latentd
from latentd._remote import staging, storage, writing
def count():
    global left
    if (left := left - 1) == 0:
        os.kill(os.getpid(), signal.SIGKILL)
def mortal(function):
    return lambda *arguments: (count(), function(*arguments), count())[1]
storage.Storage.put = mortal(storage.Storage.put)
storage.Storage.create = mortal(storage.Storage.create)
staging._Journal.change = mortal(staging._Journal.change)
def write():
    with latentd.connect(sys.argv[1]).writer(sys.argv[2]) as writer:
        print("start", writer.next_key, flush=True)
        for key in range(writer.next_key, 24):
            writer.add({"x": np.full((4, 256), key, np.int64)})
            writer.flush()
            print("flushed", key + 1, flush=True)
            if key % 7 == 6:
                writer.commit()
rng, code = random.Random(0), -signal.SIGKILL
while code == -signal.SIGKILL:
    left = rng.randrange(5, 40)
    if os.fork() == 0:
        write()
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.wait()[1])
    with latentd.connect(sys.argv[1]) as cache:
        while cache.status()["writers"]:
            time.sleep(0.01)
sys.exit(code)
"""


def test_a_killed_writer_loses_nothing_that_it_flushed(daemon, cache, place):
    output, flushed = python(KILLED, daemon.socket, place).stdout, 0
    for word, number in map(str.split, output.splitlines()):
        assert word == "flushed" or flushed <= int(number) <= flushed + 1
        flushed = int(number)
    assert output.count("start") > 3
    assert {key: int(fields["x"].max()) for key, fields in read(place).items()} == {
        key: key for key in range(24)
    }
    assert sum(counts(place)) == 24
    assert not staged(cache)


def test_a_commit_publishes_what_closed_writers_have_left_on_the_node(daemon, cache, place):
    writers = [cache.writer(place) for _ in range(3)]
    for key, writer in enumerate(writers):
        writer.add(sample(key), key)
    writers[0].close()
    daemon.restart()
    writers[1].commit()
    assert sorted(read(place)) == [0, 1]
    writers[2].commit()
    assert sorted(read(place)) == [0, 1, 2]


def test_a_writer_outlasts_a_restart_of_the_daemon_and_a_failed_upload(daemon, cache, place):
    with cache.writer(place) as writer:
        (place / "indexes").write_text("in the way")
        for key in range(30):
            if outcome(writer.add, sample(key), key) == latentd.StorageError:
                daemon.restart()
                (place / "indexes").unlink()
                writer.add(sample(key), key)
    assert (place / "indexes").is_dir()
    assert sorted(read(place)) == list(range(30))


def test_a_size_limit_waits_for_cursors_and_deletes_what_they_have_passed(cache, tmp_path):
    storage, limit = Storage(place := tmp_path / "live"), 32 << 20

    def stored():
        return sum(entry.size for entry in storage.list("data"))

    def produce():
        with cache.writer(place, size_limit=limit) as writer:
            for key in range(48):
                writer.add({"x": np.full((256, 1024), key, np.int32)})
            with pytest.raises(latentd.ConflictError, match="size limit"):
                writer.remove(47)
            writer.finish()

    producer = threading.Thread(target=produce, daemon=True)
    producer.start()
    wait_until(lambda: stored() > limit - (3 << 20))
    cursors.write(storage, cursors.Cursor("job", 0, 1, 3, 600.0, time.time(), time.time()))
    cursors.note_follower(storage)
    wait_until(lambda: cache.show(place)["version"] == 17)
    assert cache.show(place)["dropped_samples"] == 4
    assert producer.is_alive()
    assert stored() <= limit
    cursors.release(storage, "job")
    producer.join()
    assert limit - (3 << 20) < stored() <= limit
    assert cache.show(place)["finished"]
    assert cache.verify(place)["samples"] == 30
    assert cache.copy(place, "rest").keys() == list(range(18, 48))


def fill(cache, name, keys, fail=None, **options):
    encoded = []

    def encode(some):
        if fail in some:
            raise OSError("unreadable")
        encoded.extend(some)
        return [(sample(key), {"key": key}) for key in some]

    return cache.fill(name, keys, encode, batch_size=3, progress=False, **options), encoded


def test_a_fill_encodes_what_no_node_has_published(start_daemon, cache, place):
    stamps = dict.fromkeys(range(40), "old")
    with pytest.raises(latentd.EncodeError):
        fill(cache, place, range(40), fail=31, stamps=stamps)
    assert cache.dataset(place).version > 3
    with start_daemon(name="other").connect() as other:
        dataset, encoded = fill(other, place, range(40), stamps=stamps | {4: "new"})
        assert encoded == [4, *range(30, 40)]
        assert contents(dataset) == contents(
            fill(cache, "stored", range(40), stamps=stamps | {4: "new"})[0]
        )
    view, encoded = fill(cache, place, range(10, 20))
    assert (view.keys(), encoded, len(cache.dataset(place))) == (list(range(10, 20)), [], 40)
    assert fill(cache, place, range(10, 20), prune=True)[0].digest == view.digest
    assert cache.dataset(place).digest == view.digest
    with pytest.raises(latentd.InvalidError, match="partitioned"):
        fill(cache, place, range(3), partitioned=True)


def test_a_slow_fill_publishes_parts_that_are_not_full(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "PUBLISH_SECONDS", 0)
    fill(cache, tmp_path / "place", range(4))
    assert counts(tmp_path / "place") == [1] * 4


def test_ranks_on_several_nodes_share_a_fill(start_daemon, daemon, cache, place, tmp_path):
    sockets = [daemon.socket, daemon.socket, start_daemon(name="other").socket]
    torchrun(3, JOBS / "fill_location.py", tmp_path, *sockets, env=job_environment(daemon))
    ranks = job_results(tmp_path, 3)
    assert all("unreadable" in rank["failed"]["result"] for rank in ranks)
    encoded = [rank["failed"]["encoded"] + rank["rerun"]["encoded"] for rank in ranks]
    assert all(encoded)
    assert sorted(flat(encoded)) == list(range(60))
    assert sum(counts(tmp_path / "all")) == 60
    assert {rank["rerun"]["result"] for rank in ranks} == {
        cache.dataset(tmp_path / "all", cache.show(tmp_path / "all")["version"] - 1).digest
    }
    assert {rank["pruned"]["result"] for rank in ranks} == {cache.dataset(tmp_path / "all").digest}
    assert cache.dataset(tmp_path / "all").keys() == list(range(50))
    assert [rank["lost"]["result"] for rank in ranks[:2]] == [ranks[0]["rerun"]["result"]] * 2


def test_an_import_goes_to_a_location_and_takes_in_changes(cache, place, tmp_path):
    (files := tmp_path / "files").mkdir()
    for key in range(12):
        np.savez(files / f"{key}.npz", **sample(key))
    assert cache.import_(files, place).digest == cache.import_(files, "stored").digest
    assert cache.import_(files, place).version == 1
    np.savez(files / "3.npz", **sample(3, seed=1))
    (files / "4.npz").unlink()
    with pytest.warns(latentd.DataWarning, match="no longer has 1 keys"):
        changed = [cache.import_(files, name).digest for name in (place, "stored")]
    assert changed[0] == changed[1]
    assert sum(counts(place)) == 13
    cache.export("stored", tmp_path / "export")
    assert cache.import_(tmp_path / "export", tmp_path / "again").digest == changed[0]
