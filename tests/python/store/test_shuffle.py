"""`latentctl shuffle` writes each row once, anywhere, with its source."""

import os
import pty

import numpy as np
import pytest
from clips import write_clips
from support import PROGRAMS, run, same_bits, write_numbered


def whole(dataset):
    (batch,) = dataset.rows(dataset.num_rows, shuffle=False, framework="numpy")
    return batch


def test_the_result_is_uniform_and_depends_on_the_seed_but_not_on_memory(daemon, cache):
    write_numbered(cache, "d", range(5, 1005), 100, 32)
    shown = daemon.report("shuffle", "d", "a")
    assert (shown["rows"], shown["fingerprint"]["shuffle_of"]) == (100_000, "d")
    assert daemon.report("shuffle", "d", "b", "--memory=512K")["digest"] == shown["digest"]
    assert daemon.report("shuffle", "d", "c", "--seed=1")["digest"] != shown["digest"]
    assert cache.verify("b")["ok"]
    rows = whole(cache.dataset("b"))
    assert sorted(rows["id"]) == list(range(500, 100_500))
    assert np.array_equal(rows["id"], rows["source_key"] * 100 + rows["source_position"])
    assert np.array_equal(rows["x"], np.repeat(rows["id"][:, None], 32, axis=1))
    cells, _, _ = np.histogram2d(rows["id"], np.arange(100_000), 30)
    assert ((cells - cells.mean()) ** 2 / cells.mean()).sum() == pytest.approx(29**2, abs=5 * 41)
    assert abs(np.corrcoef(rows["id"][1:], rows["id"][:-1])[0, 1]) < 0.02

    daemon.report("shuffle", "b", "again")
    again = whole(cache.dataset("again"))
    assert np.array_equal(again["id"], again["source_key"] * 100 + again["source_position"])
    with cache.writer("again") as writer:
        writer.add({name: value[:1] for name, value in again.items()})
    assert cache.dataset("again").keys() == list(range(99))


def test_string_keys_masks_and_rows_larger_than_a_chunk(daemon, cache):
    x = np.random.default_rng(0).normal(size=(3, 4, 300_000)).astype(np.float32)
    keys = ["a", "längste", ""]
    with cache.writer("d") as writer:
        writer.add_batch({"x": x}, keys, mask=np.array([[0, 1, 1, 0], [0] * 4, [1, 0, 0, 1]], bool))
    daemon.report("shuffle", "d", "new", "--memory=1M")
    rows = whole(cache.dataset("new"))
    found = [bytes(key).rstrip(b"\0").decode() for key in rows["source_key"]]
    assert sorted(zip(found, rows["source_position"], strict=True)) == [
        ("", 0),
        ("", 3),
        ("a", 1),
        ("a", 2),
    ]
    assert same_bits(rows["x"], x[[keys.index(key) for key in found], rows["source_position"]])


@pytest.mark.parametrize("daemon", ["16M"], indirect=True)
def test_what_cannot_work_is_refused(daemon, cache, numbers):
    write_clips(cache)
    write_numbered(cache, "large", range(20), 256, 1024)
    with cache.writer("clash") as writer:
        writer.add({"source_key": [1]})
    for arguments, message in [
        (["numbers", "clips"], "there is a dataset 'clips' already"),
        (["numbers", "../up"], "name"),
        (["nothing", "new"], "there is no dataset"),
        (["clips", "new"], "use --fields"),
        (["clash", "new"], "has one of that name"),
        (["large", "new", "--memory=1G"], "a shuffle needs"),
        (["numbers"], "and a new name"),
    ]:
        assert message in daemon.ctl("shuffle", *arguments).stderr
    assert daemon.report("shuffle", "clips", "new", "--fields=index")["rows"] == 40
    assert len(list((daemon.store / "datasets").iterdir())) == 5


def test_a_terminal_sees_progress(daemon, numbers):
    ours, theirs = pty.openpty()
    line = f'exec "$0" --socket "$1" shuffle numbers new 2>&{theirs}'
    run("bash", "-c", line, PROGRAMS / "latentctl", daemon.socket, pass_fds=[theirs])
    assert b"100.0% after" in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
