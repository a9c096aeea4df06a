"""A changed byte in an index gives the right answers or an error, for that dataset alone."""

import os
import random
import re
import shutil
import struct

import pytest
from support import flat, ids, numbered_sample, write_numbered

import latentd

PAGE = 4096
KEYS = range(300)


def sample(key):
    return numbered_sample(key + 1000 * (key % 50 == 7), rows=2)


@pytest.fixture
def original(daemon, cache, numbers, tmp_path):
    """Its index has branches, overflow pages, free pages and keys with two records."""
    write_numbered(cache, "d", KEYS, rows=2)
    with cache.writer("d") as writer:
        for key in KEYS[7::50]:
            writer.replace(sample(key), key, meta="m" * 5000)
    return shutil.copytree(daemon.store / "datasets/d", tmp_path / "original")


def copy_in(daemon, original, name):
    return shutil.copytree(original, daemon.store / "datasets" / name) / "index.mdb"


def flip(index, rng):
    """Most of a page is records or nothing, so this favours the bytes that hold trees together."""
    content = index.read_bytes()
    with index.open("r+b") as file:
        for _ in range(rng.choice([1, 1, 4])):
            start = PAGE * rng.choice(
                [rng.randrange(2), *rng.sample(range(len(content) // PAGE), 5)]
            )
            (node,) = struct.unpack_from("<H", content, start + 16 + 2 * rng.randrange(4))
            places = [rng.randrange(24), node + rng.randrange(24), rng.randrange(PAGE)]
            at = start + (rng.randrange(152) if start < 2 * PAGE else rng.choice(places) % PAGE)
            file.seek(at)
            file.write(bytes([content[at] ^ rng.choice([1, 2, 4, 128, rng.randrange(1, 256)])]))


def read_keys(cache, name):
    dataset = cache.dataset(name)
    assert dataset.version >= 2
    for key in KEYS[7::25]:
        assert dataset.read(key, "numpy")["id"].tolist() == sample(key)["id"].tolist()


def stream(cache, name):
    with cache.dataset(name).rows(100, shuffle=False, framework="numpy") as loader:
        assert flat(ids(loader))[:600] == flat(sample(key)["id"].tolist() for key in KEYS)


def write(cache, name):
    write_numbered(cache, name, [400], rows=2)


def outcomes(cache, name, *uses):
    for use in uses:
        try:
            use(cache, name)
            yield "right"
        except (latentd.DamagedError, latentd.NotFoundError) as error:
            yield str(error)


@pytest.mark.parametrize("in_use", [False, True])
def test_flipped_bytes_harm_only_their_dataset(daemon, cache, numbers, original, in_use):
    rng, seen = random.Random(in_use), []
    for trial in range(int(os.environ.get("LATENTD_FLIPS", "60"))):
        index = copy_in(daemon, original, name := f"copy{trial}")
        if in_use:
            read_keys(cache, name)
        flip(index, rng)
        seen += outcomes(cache, name, read_keys, stream, write, read_keys)
        cache.remove(name)
    assert "right" in seen
    assert any("the index file is damaged at page" in outcome for outcome in seen)
    assert len(ids(numbers.rows(10, framework="numpy"))) == 100
    assert daemon.process.poll() is None


@pytest.mark.parametrize("size", [0, 3 * PAGE])
def test_truncation_while_in_use_is_an_error(daemon, cache, original, size):
    index = copy_in(daemon, original, "copy")
    read_keys(cache, "copy")
    os.truncate(index, size)
    assert all("truncated" in text for text in outcomes(cache, "copy", read_keys, stream, write))


@pytest.mark.parametrize(("of_newer", "change"), [(True, -2), (False, 2), (True, 1)])
def test_a_changed_commit_number_never_goes_back_in_time(daemon, cache, original, of_newer, change):
    index = copy_in(daemon, original, "copy")
    content = bytearray(index.read_bytes())
    metas = sorted((struct.unpack_from("<Q", content, at), at) for at in (144, PAGE + 144))
    (number,), at = metas[of_newer]
    struct.pack_into("<Q", content, at, number + change)
    index.write_bytes(content)
    with pytest.raises(latentd.DamagedError, match="the index file is damaged"):
        cache.dataset("copy")


def test_a_table_that_is_renamed_while_in_use_stops_writes(daemon, cache, original):
    index = copy_in(daemon, original, "copy")
    read_keys(cache, "copy")
    content = index.read_bytes().replace(b"samples", b"scmples")
    with index.open("r+b") as file:
        file.write(content)
    with pytest.raises(latentd.DamagedError):
        write(cache, "copy")
    assert daemon.process.poll() is None


def test_a_fault_from_damage_that_gave_no_sign_is_an_error(daemon, cache, original):
    index = copy_in(daemon, original, "copy")
    read_keys(cache, "copy")
    before, content = index.stat(), index.read_bytes()
    with index.open("r+b") as file:
        for name in re.finditer(re.escape(struct.pack(">Qq", 2**63 + 32, ~1)), content):
            file.seek(name.start() - 8)
            file.write(struct.pack("<I", 1 << 30))  # The size of the value.
    os.utime(index, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(latentd.DamagedError, match="damaged while in use"):
        cache.dataset("copy").read(32, "numpy")
    with pytest.raises(latentd.DamagedError, match="damaged at page"):
        write(cache, "copy")


def test_a_renamed_record_does_not_bring_back_the_one_before(daemon, cache, original):
    index = copy_in(daemon, original, "copy")
    name = lambda version: struct.pack(">Qq", 2**63 + 7, ~version)  # noqa: E731
    index.write_bytes(index.read_bytes().replace(name(2), name(3)))
    with pytest.raises(latentd.DamagedError, match=r"sample 7 .*fails its checksum"):
        cache.dataset("copy").read(7, "numpy")
    assert cache.dataset("copy").read(8, "numpy")["id"].tolist() == [16, 17]


def test_a_listing_reads_no_page_of_the_samples(daemon, cache, original):
    index = copy_in(daemon, original, "copy")
    content = bytearray(index.read_bytes())
    for name in re.finditer(re.escape(struct.pack(">Qq", 2**63 + 150, ~1)), bytes(content)):
        # Its node's flags. Other tables' pages may have the same bytes in their unused parts.
        content[name.start() - 4] ^= 4
    index.write_bytes(content)
    assert [entry["samples"] for entry in daemon.report("ls")] == [300, 300, 100]
    with pytest.raises(latentd.DamagedError, match="damaged at page"):
        read_keys(cache, "copy")
