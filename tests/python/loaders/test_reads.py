"""How blocks come from disk: their size, and io_uring or threads."""

import os
import random
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from support import flip_byte_after, preloading, wait_until

import latentd

KIB, MIB = 1 << 10, 1 << 20
NUMPY = {"framework": "numpy"}
NO_URING = "int io_uring_queue_init(void) { return -1; }"
NO_LOCKING = "int io_uring_register_buffers_update_tag(void) { return -12; }"
# The probe at the start asks for one entry.
NO_RING_LATER = """
#define _GNU_SOURCE
#include <dlfcn.h>
int io_uring_queue_init(unsigned entries, void *ring, unsigned flags) {
    int (*real)(unsigned, void *, unsigned) = dlsym(RTLD_NEXT, "io_uring_queue_init");
    return entries == 1 ? real(entries, ring, flags) : -12;
}
"""


def write(cache, width=768, samples=64, rows=lambda key: 100, name="d"):
    """Every value of x tells its row and column."""
    first = 0
    with cache.writer(name) as writer:
        for key in range(samples):
            numbers = np.arange(first, first := first + rows(key))
            x = (numbers[:, None] * width + np.arange(width)).astype(np.int32)
            writer.add({"id": numbers, "x": x, "gap": numbers % 37}, key=key)
    return cache.dataset(name)


def served(loader):
    found = []
    for batch in loader:
        width = batch["x"].shape[-1]
        assert np.array_equal(batch["x"], batch["id"][..., None] * width + np.arange(width))
        found.append(batch["id"].tolist())
    return found


def from_disk(start_daemon, **options):
    daemon = start_daemon("--page-cache=0", **options)
    if not daemon.report("status")["disk"]["io_uring"] and "prefix" not in options:
        pytest.skip("this kernel forbids io_uring")
    return daemon


@pytest.mark.parametrize("seed", range(6))
def test_any_block_from_disk_gives_the_batches_of_the_page_cache(start_daemon, seed):
    rng = random.Random(seed)
    width = rng.choice([100, 768, 1024, 3001])
    lengths = [rng.choice([1, 7, 60, 200]) for _ in range(80)]
    trials = [
        {"block": rng.choice([4, 40, 128, 600, 4096]) * KIB, "window": rng.choice([1, 8]) * MIB}
        | {"seed": trial, **NUMPY}
        for trial in range(3)
    ]
    results = []
    for daemon in (start_daemon(name="warm"), from_disk(start_daemon)):
        with daemon.connect() as cache:
            dataset = write(cache, width, len(lengths), lengths.__getitem__)
            mixture = latentd.mix([(dataset, 3), (write(cache, width, 9, name="other"), 1)])
            results.append(
                [
                    served(loader)
                    for options in trials
                    for loader in (
                        dataset.rows(64, **options),
                        dataset.rows(64, ignore={"gap": [0]}, **options),
                        mixture.rows(64, **options),
                        dataset.samples(2, drop_last=False, **options),
                        dataset.packs(400, by="x", **options),
                    )
                ]
            )
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("source", "share"),
    [(None, 1), (NO_LOCKING, 1), (NO_URING, 0), (NO_RING_LATER, 0)],
    ids=["allowed", "unlocked", "forbidden", "failing"],
)
def test_io_uring_reads_where_it_can_and_threads_elsewhere(start_daemon, tmp_path, source, share):
    from_disk(start_daemon, name="probe")
    daemon = from_disk(start_daemon, prefix=preloading(tmp_path, source) if source else ())
    with daemon.connect() as cache:
        loader = write(cache).rows(64, fields=["id", "x"], window=4 * MIB, **NUMPY)
        assert sorted(np.ravel(served(loader))) == list(range(6400))
        disk = cache.status()["disk"]
        assert disk["io_uring"] == (source != NO_URING)
        assert disk["io_uring_bytes"] / disk["read_bytes"] == pytest.approx(share, abs=0.1)


def open_segments(daemon):
    folder = Path(f"/proc/{daemon.process.pid}/fd")
    return [link for link in map(os.path.realpath, folder.iterdir()) if "segment-" in link]


def test_a_removed_datasets_files_are_closed_while_another_is_read(start_daemon):
    daemon = from_disk(start_daemon)
    with daemon.connect() as cache:
        other = write(cache, name="other").rows(64, window=MIB, **NUMPY)
        next(iter(other))
        with write(cache).rows(64, window=MIB, **NUMPY) as loader:
            served(loader)
        cache.remove("d")
        wait_until(lambda: all("/other/" in link for link in open_segments(daemon)))


def test_damage_that_io_uring_reads_is_named(start_daemon):
    daemon = from_disk(start_daemon)
    with daemon.connect() as cache:
        dataset = write(cache)
        marker = np.arange(1750 * 768, 1750 * 768 + 8, dtype=np.int32).tobytes()
        flip_byte_after(daemon.segments("d")[0], marker)
        with pytest.raises(latentd.DamagedError, match=r"sample 17 of dataset .d. is damaged"):
            served(dataset.rows(64, window=4 * MIB, **NUMPY))


@pytest.mark.parametrize("kind", ["rows", "samples", "packs"])
def test_a_block_is_part_of_the_order_and_of_the_state(cache, kind):
    dataset = write(cache, width=64, samples=400, rows=lambda key: 10)
    size = {"rows": 50, "samples": 5, "packs": 50}[kind]

    def make(**block):
        by = {"by": "x"} if kind == "packs" else {}
        return getattr(dataset, kind)(size, window=256 * KIB, **by, **block, **NUMPY)

    usual, small = make(), make(block=10 * KIB)
    assert "block" not in usual.state_dict()
    assert usual.plan()["block_bytes"] > small.plan()["block_bytes"] == 10 * KIB
    whole = served(make(block=10 * KIB))
    assert whole != served(make()) == served(make(block=128 * KIB))
    next(iter(small))
    resumed = make(block=10 * KIB)
    resumed.load_state_dict(small.state_dict())
    assert served(resumed) == whole[1:]
    with pytest.raises(latentd.ConflictError, match="block is 10240 in the state and not set"):
        usual.load_state_dict(small.state_dict())
    with pytest.raises(latentd.ConflictError, match="block is missing in the state and 10240"):
        small.load_state_dict(usual.state_dict())


def test_followers_of_different_blocks_share_no_bytes(start_daemon):
    with start_daemon("--page-cache=0").connect() as cache:
        dataset = write(cache)
        cache.writer("d").finish()
        loaders = [
            dataset.rows(64, follow=True, window=8 * MIB, block=block, **NUMPY)
            for block in (40 * KIB, 128 * KIB)
        ]
        first, second = zip(
            *(map(served, ([a], [b])) for a, b in zip(*loaders, strict=True)), strict=True
        )
        assert first != second
        assert sorted(np.ravel(first)) == sorted(np.ravel(second)) == list(range(6400))


def test_a_block_out_of_range_or_for_a_location_is_refused(cache, tmp_path):
    dataset = write(cache, samples=4)
    for block in (4095, 4 * MIB + 1):
        with pytest.raises(latentd.InvalidError, match=f"4 KiB to 4 MiB\\), not {block}"):
            dataset.rows(8, block=block)
    cache.copy("d", f"file://{tmp_path}/location")
    with pytest.raises(latentd.InvalidError, match="takes no `block`"):
        cache.dataset(f"file://{tmp_path}/location").rows(8, block=MIB)


def test_a_loader_that_mixes_badly_says_what_would_do(cache, daemon):
    with cache.writer("d") as writer:
        for _ in range(8):
            writer.add_batch({"x": np.zeros((512, 256, 32), np.float16)})
    dataset, window = cache.dataset("d"), 8 * MIB
    with pytest.warns(latentd.DataWarning, match="draws on only") as caught:
        poor = dataset.rows(512, window=window, block=16 * KIB)
    message = str(caught[0].message)
    told = float(re.search(r"only (\S+) of", message)[1])
    assert told == pytest.approx(poor.plan()["mixing"], abs=0.05)
    advice = re.findall(r"(window|block)=(\d+)", message)
    assert [option for option, _ in advice] == ["window", "block"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for option, size in advice:
            options = {"window": window, "block": 16 * KIB, option: int(size)}
            assert dataset.rows(512, **options).plan()["mixing"] > 0.77
        dataset.rows(512, window=window, shuffle=False)
    assert "reads     16.0 KiB" in daemon.ctl("plan", "d", "--batch-size=8", "--block=16K").stdout


def test_jobs_that_share_a_large_window_all_get_deep_rings(start_daemon):
    with start_daemon("--page-cache=0", "--memory=24M").connect() as cache:
        dataset = write(cache, samples=128)
        loaders = [dataset.rows(4, fields=["x"], window=8 * MIB, **NUMPY) for _ in range(4)]
        plans = [loader.plan() for loader in loaders]
        assert plans[0]["window_bytes"] > 12 * MIB
        assert len({plan["ring_bytes"] for plan in plans}) == 1
