"""Datasets and versions that go away while they are wanted, and formats that are too new."""

import re
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PROGRAMS, ids, numbered_sample, wait_until, write_numbered
from xxhash import xxh3_64_intdigest

import latentd


def folders(daemon):
    return sorted(path.name for path in (daemon.store / "datasets").iterdir())


def test_a_forced_removal_fails_loaders_and_writers_and_frees_the_disk(daemon, cache, numbers):
    old = iter(numbers.rows(1))
    next(old)
    assert daemon.report("compact", "numbers")["streams_on_old_files"] == 1
    with pytest.raises(latentd.BusyError, match=r"in use \(loaders: 1, writers: 0\).* force"):
        cache.remove("numbers")
    new, writer = iter(numbers.samples(1)), cache.writer("numbers")
    kept = next(new)
    copy = kept["id"].tolist()
    writer.add(numbered_sample(100), 100)
    bystander = write_numbered(cache, "other").rows(1)

    assert daemon.report("rm", "numbers", "--force") == {"removed": "numbers"}
    for attempt in (lambda: list(old), lambda: list(new), writer.commit, writer.close):
        with pytest.raises(latentd.NotFoundError, match="there is no dataset 'numbers'"):
            attempt()
    wait_until(lambda: folders(daemon) == ["other"])
    assert kept["id"].tolist() == copy
    assert (len(ids(bystander)), bystander.stats()["reconnections"]) == (1000, 0)
    assert "removed 'numbers' by force, which ended 3 connections" in daemon.log.read_text()


def test_nothing_goes_on_with_a_new_dataset_of_the_same_name(cache, numbers):
    batches, writer = iter(numbers.rows(1)), cache.writer("numbers")
    next(batches)
    writer.add(numbered_sample(100), 100)
    cache.remove("numbers", force=True)
    write_numbered(cache, keys=range(3))
    for attempt in (lambda: list(batches), writer.close):
        with pytest.raises(latentd.NotFoundError, match="removed and made again"):
            attempt()
    assert cache.show("numbers")["uncommitted"] == 0


@pytest.mark.parametrize("command", [["compact", "d"], ["shuffle", "d", "new"]])
def test_a_forced_removal_undoes_a_rewrite(slow, command):
    with slow.connect() as cache:
        write_numbered(cache, "d", range(96), rows=256, width=1024)
        program = [PROGRAMS / "latentctl", "--socket", slow.socket, *command, "--memory=8M"]
        with subprocess.Popen(program, stderr=subprocess.PIPE, text=True) as rewrite:
            wait_until(lambda: len(folders(slow)) == 2)
            cache.remove("d", force=True)
            assert "undone, because dataset 'd' was removed" in rewrite.stderr.read()
        wait_until(lambda: folders(slow) == [])


def test_making_using_and_removing_at_once_leaves_the_store_whole(daemon, cache):
    done = threading.Event()

    def use(key):
        while not done.is_set():
            try:
                with cache.writer("d") as writer:
                    writer.add(numbered_sample(key), key)
                with cache.dataset("d").rows(5, framework="numpy") as loader:
                    assert all((batch["x"][:, 0] == batch["id"]).all() for batch in loader)
                assert all("error" not in entry for entry in cache.status()["datasets"])
            except (latentd.NotFoundError, latentd.InvalidError):  # Gone, or still empty.
                pass

    def remove():
        try:
            cache.remove("d", force=True)
        except latentd.NotFoundError:
            return False
        return True

    with ThreadPoolExecutor(3) as pool:
        users = [pool.submit(use, key) for key in range(3)]
        try:
            for _ in range(40):
                wait_until(remove)
        finally:
            done.set()
        for user in users:
            user.result()
    remove()
    wait_until(lambda: folders(daemon) == [] and cache.status()["memory"]["used_bytes"] == 0)


@pytest.mark.parametrize("as_view", [False, True])
def test_a_version_that_is_gone_cannot_be_resumed(daemon, cache, numbers, as_view):
    loader = (numbers.select(range(50)) if as_view else numbers).rows(1)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    with cache.writer("numbers") as writer:
        writer.remove(0)
    assert daemon.ctl("compact", "numbers", "--drop-old-versions").returncode == 0
    gone = "`latentctl compact` has dropped cannot be resumed"
    with pytest.raises(latentd.ConflictError, match=f"the digest {state['digest']}.*{gone}"):
        cache.dataset("numbers").rows(1).load_state_dict(state)
    daemon.restart()
    with pytest.raises(latentd.NotFoundError, match=gone):
        list(batches)


def test_a_state_of_a_newer_format_is_refused(numbers):
    loader = numbers.rows(10)
    with pytest.raises(latentd.ProtocolError, match=r"has format 99, .* upgrade"):
        loader.load_state_dict(loader.state_dict() | {"latentd_state": 99})


def test_a_dataset_of_a_newer_format_is_named_and_left_alone(daemon, cache, numbers):
    cache.mock("new")
    daemon.kill()
    index = daemon.store / "datasets/new/index.mdb"
    content = bytearray(index.read_bytes())
    # An LMDB node has its value's size, flags, its key's size and the key. Then come our checksum
    # and the record, which starts with the format.
    for node in re.finditer(rb"\x07\x00dataset.{8}\x08\x01", bytes(content), re.DOTALL):
        (size,), body = struct.unpack_from("=I", content, node.start() - 6), node.end() - 2
        content[body + 1] = 2
        seed = (xxh3_64_intdigest(b"dataset") ^ (size - 8)) * 3 % 2**64
        checksum = xxh3_64_intdigest(content[body : body + size - 8]) ^ seed
        struct.pack_into("=Q", content, body - 8, checksum)
    index.write_bytes(content)
    daemon.start()
    for attempt in (cache.dataset, cache.writer, lambda name: cache.verify(name, repair=True)):
        with pytest.raises(latentd.ProtocolError, match=r"'new': it has format 2, .* upgrade"):
            attempt("new")
    assert ["error" in entry for entry in daemon.report("ls")] == [True, False]
    assert index.read_bytes() == content
