"""The store is a small file system of its own, which only the daemon has mounted."""

import errno
from pathlib import Path

import pytest
from support import flat, ids, numbered_sample, run, write_numbered

import latentd

WIDTH = 2560
UNSHARE = ["unshare", "--map-root-user", "--mount"]


@pytest.fixture
def daemon(start_daemon, tmp_path):
    store = tmp_path / "node/store"
    store.mkdir(parents=True)
    if run(*UNSHARE, "mount", "-t", "tmpfs", "tmpfs", store, check=False).returncode:
        pytest.skip("this system does not allow a mount namespace")
    script = 'mount -t tmpfs -o size=24m tmpfs "$0" && exec "$@"'
    return start_daemon(prefix=[*UNSHARE, "sh", "-c", script, store])


def take_space(daemon, size=2**30):
    """As another program would. Gives the file."""
    ballast = Path(f"/proc/{daemon.pid}/root{daemon.store}/ballast")
    with ballast.open("ab", buffering=0) as file:
        try:
            for _ in range(size // 4096):
                file.write(bytes(4096))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
    return ballast


def test_a_writer_that_fills_the_disk_can_commit_and_later_go_on(daemon, cache, numbers):
    ballast = take_space(daemon, 10 << 20)
    with cache.writer("d") as writer:
        with pytest.raises(latentd.StorageError, match="disk is full"):
            _ = [writer.add(numbered_sample(key, width=WIDTH)) for key in range(1000)]
        key = writer.next_key
        writer.commit()
        assert key > 90
        assert sorted(flat(ids(cache.dataset("d").rows(10)))) == list(range(10 * key))
        ballast.unlink()
        for later in range(key, key + 20):
            writer.add(numbered_sample(later, width=WIDTH), later)
    assert (len(cache.dataset("d")), cache.verify("d")["ok"]) == (key + 20, True)
    assert "met a failure in 'd'" in daemon.log.read_text()


def test_samples_that_were_accepted_before_the_disk_filled_are_kept(daemon, cache):
    with cache.writer("d") as writer:
        for key in range(5):
            writer.add(numbered_sample(key, width=WIDTH), key)
        ballast = take_space(daemon)
        for attempt in (writer.flush, writer.commit, writer.flush):
            with pytest.raises(latentd.StorageError, match="disk is full"):
                attempt()
        ballast.unlink()
    assert cache.dataset("d").digest == write_numbered(cache, "e", range(5), width=WIDTH).digest
    assert cache.verify("d")["ok"]


def test_all_reading_goes_on_and_all_else_fails_clearly(daemon, cache, numbers):
    others = [f"other{i}" for i in range(34)]  # So many that `numbers` has to be opened again.
    for name in others:
        cache.mock(name)
    ballast = take_space(daemon)
    assert sorted(flat(ids(numbers.rows(10, ignore={"id": [-1]})))) == list(range(1000))
    assert len(ids(numbers.samples(10))) == len(ids(numbers.packs(100))) == 10
    assert numbers[7]["id"][0] == 70
    assert cache.verify("numbers")["ok"]
    assert cache.status()["disk"]["free_bytes"] == 0
    commands = [["compact", "numbers"], ["shuffle", "numbers", "s"], ["mock", "m"]]
    for command in commands:
        result = daemon.ctl(*command)
        assert (result.returncode, "free some space" in result.stderr) == (1, True), result.stderr
    with pytest.raises(latentd.StorageError, match="disk is full"):
        cache.writer("new")
    cache.remove(others.pop())
    assert cache.datasets() == sorted(["numbers", *others])
    ballast.unlink()
    assert [daemon.ctl(*command).returncode for command in commands] == [0, 0, 0]
    assert cache.dataset("numbers").digest == numbers.digest


def test_lmdbs_mapped_lock_file_has_no_holes(daemon, numbers):
    """Each reader takes a slot in it, and one in a hole would raise SIGBUS on a full disk."""
    lock = Path(f"/proc/{daemon.pid}/root{daemon.store}/datasets/numbers/index.mdb-lock").stat()
    assert lock.st_blocks * 512 >= lock.st_size > 0
