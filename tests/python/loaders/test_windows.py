"""Data beyond the page cache: the same batches, read once, within the budget."""

import itertools
import os
import random
import re
import time
from pathlib import Path

import numpy as np
import pytest
from clips import on_mesh
from support import flip_byte_after, ids, same_bits, wait_until

import latentd

MIB = 1 << 20
ROWS, WIDTH = 64, 1024
SAMPLE_BYTES = ROWS * WIDTH * 4
NUMPY = {"framework": "numpy"}


def write_rows(cache, samples=512, name="d"):
    """Every value of x tells its row and column."""
    with cache.writer(name) as writer:
        for key in range(samples):
            numbers = np.arange(key * ROWS, (key + 1) * ROWS)
            x = (numbers[:, None] * WIDTH + np.arange(WIDTH)).astype(np.int32)
            writer.add({"id": numbers, "x": x}, key=key)
    return cache.dataset(name)


def checked(batch):
    assert np.array_equal(batch["x"], batch["id"][..., None] * WIDTH + np.arange(WIDTH))
    return batch["id"].tolist()


def take(batches, count):
    return [checked(batch) for batch in itertools.islice(batches, count)]


def read_bytes(cache):
    return cache.status()["disk"]["read_bytes"]


def reserved(cache):
    return cache.status()["memory"]["reserved_bytes"]


@pytest.fixture
def direct(start_daemon, request):
    """A client of a daemon that uses no page cache. An indirect parameter is its --memory."""
    daemon = start_daemon("--page-cache=0", "--memory", getattr(request, "param", "256M"), name="x")
    with daemon.connect(timeout=20) as cache:
        cache.daemon = daemon
        yield cache


def write_varied(cache, seed):
    """Samples of very different sizes, written out of key order."""
    rng, values = random.Random(seed), np.random.default_rng(seed)
    width, most = [(3, 40), (200, 400), (40000, 4), (300000, 2)][seed % 4]
    keys = rng.sample(range(1000), min(300, 8 * MIB // (width * most * 2) + 12))
    with cache.writer("d") as writer:
        for key in keys if seed % 3 else sorted(keys):
            rows = rng.choice([0, 1, most, rng.randint(1, most)])
            sample = {
                "x": values.normal(size=(rows, width)).astype(np.float32),
                "token": values.integers(0, 9, rows),
                "video": values.normal(size=(2, 1, 4, 2 + 2 * (key % 2))).astype(np.float16),
            }
            writer.add(sample, key)
    return cache.dataset("d"), keys, most


def random_loader(rng, keys, most):
    ranks = rng.choice([1, 1, 2, 3])
    options = {
        "mesh": latentd.Mesh((rng.randrange(ranks), ranks)),
        "seed": rng.randrange(9),
        "shuffle": rng.random() < 0.8,
        "window": rng.choice([1, 20_000, MIB, 4 << 30]),
        "drop_last": False,
        "dtype": rng.choice([None, np.float16]),
        "keys": rng.choice([None, keys[2:]]),
    }
    size = rng.choice([1, 5, 70]) if most > 4 else 1
    return options | NUMPY, rng.choice(
        [
            ("rows", {"batch_size": size * most // 2, "fields": ["x", "token"]}),
            ("rows", {"batch_size": size * most // 2, "fields": ["x"], "ignore": {"token": [1]}}),
            ("samples", {"batch_size": size, "pad": ["x", "token"]}),
            ("packs", {"max_tokens": most * size, "by": "x", "patch": (1, 2, 2)}),
        ]
    )


@pytest.mark.parametrize("seed", range(12))
def test_batches_are_those_from_the_page_cache(cache, direct, seed):
    rng = random.Random(seed)
    (mapped, keys, most), (read, _, _) = write_varied(cache, seed), write_varied(direct, seed)
    for _ in range(6):
        common, (kind, options) = random_loader(rng, keys, most)
        loaders = [getattr(dataset, kind)(**common, **options) for dataset in (mapped, read)]
        step = rng.randrange(len(loaders[0]))
        for loader in loaders:
            loader.seek(step)
        for _ in range(3):
            for theirs, ours in zip(*loaders, strict=True):
                assert np.array_equal(theirs.sample_ids, ours.sample_ids)
                assert all(same_bits(theirs[name], ours[name]) for name in theirs)
        for loader in loaders:
            loader.close()
    assert read_bytes(direct) > 0
    assert direct.status()["memory"]["used_bytes"] == 0


def test_an_epoch_reads_each_byte_once_and_only_its_own_lanes_and_fields(direct):
    dataset = write_rows(direct)
    for ranks, share in [(1, 1), (2, 1 / 2)]:
        before = read_bytes(direct)
        mesh = latentd.Mesh((ranks - 1, ranks))
        options = {"fields": ["x"], "window": 16 * MIB, "mesh": mesh}
        with dataset.rows(global_batch_size=256, **options, **NUMPY) as loader:
            for _ in range(8):
                served = sum(len(batch["x"]) for batch in loader)
        assert served == 512 * ROWS * share
        assert 0.8 < (read_bytes(direct) - before) / (8 * 512 * SAMPLE_BYTES * share) < 1.15


@pytest.mark.parametrize("rows", [1, ROWS])
def test_samples_small_or_large_are_read_once_for_all_ranks(direct, rows):
    with direct.writer("d") as writer:
        writer.add_batch({"x": np.ones((16384 // rows, rows, WIDTH), np.float32)})
    loaders = on_mesh(direct.dataset("d").samples, 2, batch_size=256 // rows, window=8 * MIB)
    for _ in range(4):
        assert sum(1 for _ in zip(*loaders, strict=True)) == 32
    assert 0.75 < read_bytes(direct) / (4 * 64 * MIB) < 1.2


def test_the_next_window_is_read_while_the_trainer_rests(direct):
    loader = write_rows(direct).rows(64, fields=["x"], window=32 * MIB, **NUMPY)
    loader.seek(100)
    wait_until(lambda: read_bytes(direct) > 34 * MIB)
    assert 34 * MIB < direct.status()["memory"]["window_bytes"] <= reserved(direct)


def test_jobs_on_one_order_share_their_reads_and_their_memory(direct):
    dataset = write_rows(direct)
    first = dataset.rows(256, window=16 * MIB, **NUMPY)
    alone = reserved(direct)
    jobs = [first, *(dataset.rows(256, window=16 * MIB, **NUMPY) for _ in range(7))]
    assert reserved(direct) == alone
    epochs = [[checked(batch) for batch in step] for step in zip(*jobs, strict=True)]
    assert all(step == [step[0]] * 8 for step in epochs)
    assert read_bytes(direct) < 1.5 * 512 * SAMPLE_BYTES


def test_a_job_far_behind_finds_what_the_others_read_while_memory_is_free(direct):
    dataset = write_rows(direct)
    leader, follower = (iter(dataset.rows(256, window=4 * MIB, **NUMPY)) for _ in range(2))
    assert take(leader, 1) == take(follower, 1)
    expected = take(leader, 100)
    before = direct.status()["streams"][1]["read_bytes"]
    assert take(follower, 50) == expected[:50]
    assert direct.status()["streams"][1]["read_bytes"] - before < 10 * MIB


@pytest.mark.parametrize("direct", ["96M"], indirect=True)
@pytest.mark.parametrize("kind", ["rows", "samples"])
def test_a_paused_job_holds_nobody_back_and_catches_up_alone(direct, kind):
    dataset = write_rows(direct, 1024)
    if kind == "samples":
        with direct.writer("small") as writer:
            for batch in dataset.rows(4096, shuffle=False, **NUMPY):
                writer.add_batch(dict(batch))
        dataset = direct.dataset("small")
    window = (44 if kind == "rows" else 24) * MIB
    leader, paused = (iter(getattr(dataset, kind)(128, window=window, **NUMPY)) for _ in range(2))
    expected = take(leader, 100)
    assert take(paused, 100) == expected
    # Until its ring is full and it has rested a moment, a job does not count as paused.
    wait_until(lambda: direct.status()["streams"][1]["bottleneck"] == "trainer")
    time.sleep(0.3)
    for _ in range(15):
        expected += take(leader, 20)
        memory = direct.status()["memory"]
        assert memory["window_bytes"] < memory["used_bytes"] <= 96 * MIB
    streams = direct.status()["streams"]
    assert streams[0]["read_bytes"] < 1.15 * (400 * 128 * WIDTH * 4 + 2 * window)
    assert take(paused, 300) == expected[100:]
    assert take(paused, 100) == take(leader, 100)


@pytest.mark.parametrize(("flag", "segments"), [("--page-cache=0", 2), ("--page-cache=1G", 1)])
def test_a_writer_leaves_a_segment_that_is_read_directly(start_daemon, flag, segments):
    daemon = start_daemon(flag)
    with daemon.connect() as cache, cache.writer("growing") as writer:
        writer.add({"x": np.ones((17, MIB), np.float32)})
        writer.commit()
        with cache.dataset("growing").rows(1, **NUMPY):
            writer.add({"x": np.zeros((2, MIB), np.float32)})
            writer.commit()
        assert len(daemon.segments("growing")) == segments
        assert cache.verify("growing")["ok"]


@pytest.mark.parametrize("direct", ["512M"], indirect=True)
def test_the_charge_is_for_this_nodes_lanes_and_at_most_the_dataset(direct):
    dataset, options = write_rows(direct), {"global_batch_size": 256, "fields": ["x"]} | NUMPY
    with dataset.rows(window=64 * MIB, **options):
        whole = reserved(direct)
    assert 64 * MIB < whole < 112 * MIB
    ranks = [dataset.rows(window=64 * MIB, mesh=latentd.Mesh((0, 8)), **options)]
    assert reserved(direct) < whole / 3
    ranks += [dataset.rows(window=64 * MIB, mesh=latentd.Mesh((r, 8)), **options) for r in range(8)]
    assert reserved(direct) == whole
    ranks += [dataset.rows(window=1 << 40, seed=seed, **options) for seed in range(3)]
    assert 1 <= reserved(direct) / (512 * SAMPLE_BYTES) < 1.04
    for loader in ranks:
        loader.close()
    assert direct.status()["memory"]["used_bytes"] == 0


def test_data_that_fits_its_window_is_read_only_once(direct):
    loader = write_rows(direct, 64).rows(256, fields=["x"], **NUMPY)
    assert [sum(1 for _ in loader) for _ in range(5)] == [16] * 5
    assert read_bytes(direct) == 64 * SAMPLE_BYTES


@pytest.mark.parametrize("daemon", ["64M"], indirect=True)
@pytest.mark.parametrize(("kind", "ranks"), [("rows", 1), ("rows", 4), ("samples", 1)])
def test_a_window_that_cannot_fit_is_refused_with_one_that_does(cache, kind, ranks):
    make = getattr(write_rows(cache), kind)
    options = {"global_batch_size": 64 if kind == "rows" else 4}
    with pytest.raises(
        latentd.BudgetError, match=r"window of 4.0 GiB needs .* --memory"
    ) as refusal:
        on_mesh(make, ranks, **options)
    window = int(re.search(r"window=(\d+)", str(refusal.value))[1])
    del refusal
    wait_until(lambda: cache.status()["memory"]["used_bytes"] == 0)
    loaders = on_mesh(make, ranks, window=window, **options)
    assert all(take(loader, 3) for loader in loaders)
    assert cache.status()["memory"]["used_bytes"] > 48 * MIB


@pytest.mark.parametrize("daemon", ["64M"], indirect=True)
def test_a_state_of_an_older_version_needs_room_for_just_one_window(cache):
    with write_rows(cache, 160).rows(64, **NUMPY) as loader:
        expected, state = take(loader, 6)[3:], loader.state_dict(step=3)
    with write_rows(cache, 161).rows(64, **NUMPY) as loader:
        with pytest.raises(latentd.ConflictError):
            loader.load_state_dict(state | {"eligible": 1})
        assert len(take(loader, 2)) == 2
        loader.load_state_dict(state)
        assert take(loader, 3) == expected


@pytest.mark.parametrize("kind", ["rows", "samples"])
def test_damage_is_named_and_the_loader_goes_on_once_it_is_mended(direct, kind):
    dataset = write_rows(direct, 20)
    marker = np.arange(7 * ROWS * WIDTH, 7 * ROWS * WIDTH + 8, dtype=np.int32).tobytes()
    segment = direct.daemon.segments("d")[0]
    intact = segment.read_bytes()
    flip_byte_after(segment, marker)
    loader = getattr(dataset, kind)(4, window=MIB, **NUMPY)
    batches = iter(loader)
    with pytest.raises(latentd.DamagedError, match="sample 7 of dataset 'd' is damaged"):
        take(batches, None)
    stuck = loader.step
    segment.write_bytes(intact)
    assert stuck + len(take(batches, None)) == len(loader)
    loader.close()
    os.truncate(segment, 100_000)
    with pytest.raises(latentd.DamagedError, match=r"sample \d+ .*truncated"):
        take(getattr(dataset, kind)(4, **NUMPY), None)


def test_no_segment_stays_mapped_or_open(direct):
    dataset = write_rows(direct, 64)
    direct.daemon.restart()
    with dataset.rows(256, ignore={"id": [3]}, window=MIB, **NUMPY) as loader:
        assert len(take(loader, None)) == 15
        assert dataset[5]["x"].shape == (ROWS, WIDTH)
        assert direct.verify("d")["ok"]
        assert "segment-" not in Path(f"/proc/{direct.daemon.pid}/maps").read_text()
    descriptors = Path(f"/proc/{direct.daemon.pid}/fd")
    assert not [path for path in descriptors.iterdir() if "segment-" in os.path.realpath(path)]


@pytest.mark.parametrize("kind", ["rows", "samples"])
def test_cold_data_that_fits_is_read_ahead_once_and_then_mapped(daemon, cache, kind):
    dataset = write_rows(cache, 256)
    expected = ids(getattr(dataset, kind)(16, fields=["id"], window=8 * MIB, **NUMPY))
    daemon.kill()
    with daemon.segments("d")[0].open() as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    daemon.start()
    loader = getattr(dataset, kind)(16, window=8 * MIB, **NUMPY)
    assert take(loader, None) == expected
    if not (cold := read_bytes(cache)):
        pytest.skip("this file system keeps its pages in memory")
    assert len(take(loader, None)) == len(expected)
    status = cache.status()
    assert (status["memory"]["window_bytes"], status["streams"][0]["fits_page_cache"]) == (0, True)
    assert read_bytes(cache) == cold


def test_a_few_cold_pages_do_not_make_a_stream_leave_the_page_cache(daemon, cache):
    dataset = write_rows(cache, 512)
    daemon.kill()
    with daemon.segments("d")[0].open("rb") as file:
        file.read()
        os.posix_fadvise(file.fileno(), 64 * MIB, 6 * MIB, os.POSIX_FADV_DONTNEED)
    daemon.start()
    assert len(take(dataset.rows(256, **NUMPY), None)) == 128
    assert read_bytes(cache) == 0


def test_the_page_cache_is_counted_over_all_datasets(start_daemon):
    with start_daemon("--page-cache", "20M").connect() as cache:
        first, second = write_rows(cache, 64, "a"), write_rows(cache, 64, "b")
        loaders = [first.rows(8, **NUMPY), first.samples(1, **NUMPY), second.rows(8, **NUMPY)]
        fits = [stream["fits_page_cache"] for stream in cache.status()["streams"]]
        assert fits == [True, True, False]
        assert all(take(loader, 1) for loader in loaders)
