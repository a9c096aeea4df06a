"""What readers may take from a dataset's owner and from each other: disk, memory and room."""

import numpy as np
import pytest
from support import flat, ids, numbered_sample, wait_until, write_numbered
from users import ALICE, BOB, CAROL, shared_daemon

import latentd

MIB = 2**20
NUMPY = {"framework": "numpy"}


def test_a_readers_views_cost_the_owner_nothing_and_still_resume():
    rng = np.random.default_rng(0)
    with shared_daemon() as daemon:
        with daemon.cache_of(ALICE) as alice:
            write_numbered(alice, "d", range(2000), rows=1)
            alice.share("d", read="everyone")
        index = daemon.store / "datasets/d/index.mdb"
        before = index.read_bytes()
        with daemon.cache_of(BOB) as bob:
            dataset = bob.dataset("d")
            views = [dataset.select(np.flatnonzero(rng.random(2000) < 0.5)) for _ in range(20)]
            expected, digest = ids(views[3].rows(50, **NUMPY)), views[3].digest
        assert index.read_bytes() == before
        assert daemon.ctl_of(ALICE, "compact", "d").returncode == 0
        daemon.restart()
        with daemon.cache_of(CAROL) as carol:
            assert ids(carol._dataset_with("d", digest).rows(50, **NUMPY)) == expected


def test_views_and_tables_keep_within_the_quota_and_give_way_to_writes(cache):
    with cache.writer("d") as writer:
        writer.add_batch({"x": np.zeros((20000, 1), np.int8)})
    quota = cache.show("d")["disk_bytes"] + 3 * MIB
    cache.set_quota("d", quota)
    for key in range(20):
        cache.dataset("d").select(range(key, 20000)).rows(8, **NUMPY).close()
        assert cache.show("d")["disk_bytes"] <= quota
    with cache.writer("d") as writer:
        writer.add({"x": np.zeros(2 * MIB, np.int8)})
    assert len(cache.dataset("d")) == 20001


@pytest.mark.filterwarnings("ignore:.*has no writer")
def test_the_owner_releases_anybodys_cursor_and_a_reader_only_their_own():
    with shared_daemon() as daemon:
        with daemon.cache_of(ALICE) as alice, alice.writer("d", size_limit=32 * MIB) as writer:
            writer.add(numbered_sample(0))
            alice.share("d", read="everyone")
        with daemon.cache_of(BOB) as bob:
            loader = bob.dataset("d").rows(2, follow=True, cursor="job", window=64, **NUMPY)
            assert "only its owner" in daemon.ctl_of(CAROL, "release", "d", "job").stderr
            assert [cursor["name"] for cursor in bob.show("d")["cursors"]] == ["job"]
            assert daemon.ctl_of(ALICE, "release", "d", "job").returncode == 0
            assert bob.show("d")["cursors"] == []
            assert len(next(iter(loader))["id"]) == 2
            loader.release_cursor()
            bob.dataset("d").rows(2, follow=True, cursor="other", window=64, **NUMPY).close()
            bob.release_cursor("d", "other")
            with pytest.raises(latentd.NotFoundError, match="no cursor 'other'"):
                bob.release_cursor("d", "other")


def test_a_followers_window_is_reserved_once_for_its_ranks(start_daemon):
    with start_daemon("--memory=64M").connect() as cache, cache.writer("d") as writer:
        writer.add(numbered_sample(0, 16, 1024))
        writer.commit()
        dataset = cache.dataset("d")
        with pytest.raises(latentd.BudgetError, match=r"a window of 128.0 MiB .* would fit"):
            dataset.rows(64, follow=True, window=128 * MIB, **NUMPY)
        loaders = [dataset.rows(64, follow=True, window=24 * MIB, **NUMPY) for _ in range(3)]
        assert 24 * MIB <= cache.status()["memory"]["reserved_bytes"] < 32 * MIB
        for loader in loaders:
            loader.close()
        wait_until(lambda: cache.status()["memory"]["reserved_bytes"] == 0)


@pytest.mark.parametrize("ignore", [None, {"id": range(0, 6000, 7)}])
def test_followers_get_the_same_batches_from_disk_as_from_the_page_cache(start_daemon, ignore):
    def batches(*flags):
        with start_daemon(*flags, name=str(len(flags))).connect() as cache:
            with cache.writer("d") as writer:
                for key in range(60):
                    writer.add(numbered_sample(key, 100, 512))
                writer.finish()
            options = {"follow": True, "window": MIB, "drop_last": False, "ignore": ignore}
            loaders = [
                cache.dataset("d").rows(32, mesh=latentd.Mesh(data=(rank, 2)), **options, **NUMPY)
                for rank in range(2)
            ]
            served = flat(zip(*loaders, strict=True))
            assert all((batch["x"] == batch["id"][:, None]).all() for batch in served)
            return ids(served)

    assert batches("--page-cache=0") == batches()


@pytest.mark.parametrize("launcher", [None, "8"])
def test_early_ranks_leave_later_ones_a_ring(start_daemon, monkeypatch, launcher):
    if launcher:  # They are replicas, which only the launcher's count gives away.
        monkeypatch.setenv("LOCAL_WORLD_SIZE", launcher)
    with start_daemon("--memory=80M").connect() as cache:
        dataset = cache.mock("m", width=2048)
        meshes = [latentd.Mesh(data=(0, 1) if launcher else (rank, 8)) for rank in range(8)]
        loaders = [dataset.rows(1024, mesh=mesh, **NUMPY) for mesh in meshes]  # 4 MiB a batch
        assert [len(next(iter(loader))["tokens"]) for loader in loaders] == [1024] * 8
