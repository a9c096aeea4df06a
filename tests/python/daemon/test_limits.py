"""Each limit of docs/reference.md: what is at it works, and what is past it is refused."""

import re
import socket
import struct

import numpy as np
import pytest
from support import ROOT

import latentd

MIB = 2**20
ONE = {"x": np.ones(1, "u1")}


def write(cache, fields=ONE, key=0, meta=None, name="d", fingerprint=None):
    with cache.writer(name, fingerprint) as writer:
        writer.add(fields, key, meta)
    dataset = cache.dataset(name)
    read = dataset.read(key, "numpy")
    assert {name: x.shape for name, x in read.items()} == {n: x.shape for n, x in fields.items()}
    assert (dataset.keys(), dataset.meta(key)) == ([key], meta)
    assert len(list(dataset.samples(1, framework="numpy"))) == 1


def write_many(cache, count):
    with cache.writer("d") as writer:
        writer.add_batch({"x": np.ones((count, 1), "u1")})
    assert len(cache.dataset("d")) == count


def share(cache, count):
    cache.mock("d")
    cache.share("d", read=range(count - 1))
    assert len(cache.share("d", read=count)["shared"]) == count


LIMITS = {
    "Dataset name": (200, "200", lambda cache, n: write(cache, name="é" + "n" * (n - 2))),
    "Field name": (255, "255", lambda cache, n: write(cache, {"f" * n: ONE["x"]})),
    "String key": (4096, "4,?096", lambda cache, n: write(cache, key="k" * n)),
    "Fields in a sample": (
        1024,
        "1,?024",
        lambda cache, n: write(cache, {str(i): ONE["x"] for i in range(n)}),
    ),
    "axes of a field": (16, "16", lambda cache, n: write(cache, {"x": np.ones((1,) * n, "u1")})),
    "Meta": (MIB, r"1(\.0)? MiB", lambda cache, n: write(cache, meta="m" * (n - 2))),
    "a fingerprint": (
        MIB,
        r"1(\.0)? MiB",
        lambda cache, n: write(cache, fingerprint={"f": "f" * (n - 8)}),
    ),
    "Samples in one call": (262_144, "262,?144", write_many),
    "shared with": (256, "256", share),
}


@pytest.mark.parametrize("what", LIMITS)
def test_at_and_past_the_limit(cache, what):
    limit, spelled, attempt = LIMITS[what]
    with pytest.raises(latentd.InvalidError, match=spelled):
        attempt(cache, limit + 1)
    for entry in cache.status()["datasets"]:
        assert entry["uncommitted"] == 0
        cache.remove(entry["name"])
    attempt(cache, limit)
    rows = [row for row in (ROOT / "docs/reference.md").read_text().splitlines() if what in row]
    assert any(re.search(spelled, row) for row in rows if row.startswith("|"))


def test_a_sample_is_measured_before_it_is_touched(cache, tmp_path):
    """The file is one hole, so reading it would take minutes."""
    cache.writer("d").close()
    cache.set_quota("d", MIB)
    sample = np.memmap(tmp_path / "hole", "u1", "w+", shape=2**40 + 1)
    with cache.writer("d") as writer:
        with pytest.raises(latentd.InvalidError, match=r"limit of 1\.0 TiB"):
            writer.add({"x": sample})
        writer.add(ONE)
    (tmp_path / "hole").unlink()


def test_a_call_may_fill_a_frame_and_no_more(cache):
    metas = ["m" * (MIB - 2)] * 64
    with cache.writer("d") as writer:
        with pytest.raises(latentd.InvalidError, match=r"64(\.0)? MiB"):
            writer.add_batch({"x": np.ones((64, 1), "u1")}, meta=metas)
        assert writer.add_batch({"x": np.ones((63, 1), "u1")}, meta=metas[1:])[-1] == 62


@pytest.mark.parametrize("excess", [0, 1])
def test_the_daemon_reads_a_whole_frame_and_hangs_up_on_a_longer_one(daemon, excess):
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(60)
        client.connect(str(daemon.socket))
        client.sendall(struct.pack("=I", 64 * MIB + excess) + bytes(0 if excess else 64 * MIB))
        reply = client.recv(4096)
    assert reply == b"" if excess else b"not a valid message" in reply
