import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import lmdb
import numpy as np
import pytest
import torch
import xxhash
from support import DTYPES, numbered_sample, random_bits, run, same_bits, write_numbered

import latentd

ONE, TWO = {"x": np.ones((2, 3), np.float32)}, {"x": np.full((5, 3), 2, np.float32)}


def test_every_dtype_and_shape_comes_back_bit_for_bit(cache):
    rng = np.random.default_rng(0)
    samples = [
        {
            f"{dtype.name}/{rank}": random_bits(rng, rng.integers(0, 5, rank), dtype)
            for dtype in DTYPES
            for rank in range(4)
        }
        for _ in range(6)
    ]
    with cache.writer("all", allow_nonfinite=True) as writer:
        assert [
            writer.add(sample, meta={"n": n, "é": [None, 1.5]}) for n, sample in enumerate(samples)
        ] == list(range(6))
    dataset = cache.dataset("all")
    for key, sample in enumerate(samples):
        arrays, tensors = dataset.read(key, "numpy"), dataset[key]
        assert arrays.keys() == sample.keys()
        assert dataset.meta(key) == {"n": key, "é": [None, 1.5]}
        for name, array in sample.items():
            assert same_bits(arrays[name], array)
            assert tensors[name].dtype == getattr(torch, array.dtype.name)
            assert tensors[name].shape == array.shape
    with cache.writer("again", allow_nonfinite=True) as writer:
        for key in dataset:
            writer.add(dataset[key], key, dataset.meta(key))
    assert cache.dataset("again").digest == dataset.digest


def test_awkward_tensors_are_stored_by_value(cache):
    base = torch.arange(24.0).reshape(4, 6)
    given = {
        "transposed": base.T,
        "strided": base[::2, 1::2],
        "expanded": base[:1].expand(3, 6),
        "gradient": base.clone().requires_grad_() * 2,
        "big_endian": np.arange(6, dtype=">i4"),
        "fortran": np.asfortranarray(base.numpy()),
        "reversed": base.numpy()[::-1],
        "list": [[1, 2], [3, 4]],
        "number": 2.5,
    }
    expected = {
        name: value.tolist() if hasattr(value, "tolist") else value for name, value in given.items()
    }
    with cache.writer("d") as writer:
        writer.add(given)
        base.zero_()
    assert {name: value.tolist() for name, value in cache.dataset("d")[0].items()} == expected


@pytest.mark.parametrize(
    "keys",
    [
        [5, -(2**63), 2**63 - 1, 0, -1, 256],
        ["b", "", "a/../b", "é", "Z", "a", "a\x01", "\U0001f600", "\uffff", "line\nbreak"],
        [
            "p" * n + tail
            for n in (479, 480, 481, 4000)
            for tail in ("", "a", "b", "z", "é", "\x01")
        ],
    ],
)
def test_samples_are_ordered_by_key(cache, keys):
    with cache.writer("d") as writer:
        for index in np.random.default_rng(0).permutation(len(keys)):
            writer.add({"x": np.array([index])}, key=keys[index])
    dataset = cache.dataset("d")
    expected = sorted(keys, key=lambda key: key.encode() if isinstance(key, str) else key)
    assert dataset.keys() == expected
    assert [dataset[key]["x"].item() for key in keys] == list(range(len(keys)))
    (batch,) = dataset.rows(len(keys), shuffle=False)
    assert [keys[index] for index in batch["x"]] == expected


def test_the_digest_is_the_documented_sum(cache):
    def text(data):
        return struct.pack("<Q", len(data)) + data

    total = 0
    with cache.writer("d") as writer:
        for key in ["one", "two", "three"]:
            x = np.full((2, len(key)), 7, np.int16)
            writer.add({"x": x}, key=key, meta={"b": 1, "a": key})
            header = (
                struct.pack("<Q", 2) + text(key.encode()) + text(b'{"a":"%b","b":1}' % key.encode())
            )
            field = (
                text(b"x") + struct.pack("<Q", 5) + text(struct.pack("<2Q", *x.shape)) + x.tobytes()
            )
            total += xxhash.xxh3_128_intdigest(header + field)
    assert cache.dataset("d").digest == f"{total % 2**128:032x}"


def test_versions_follow_a_model_through_random_changes(cache):
    rng = np.random.default_rng(1)
    model, history = {}, {}
    with cache.writer("d") as writer:
        for _ in range(400):
            key, action = (
                int(rng.integers(12)),
                rng.choice(["add", "replace", "remove", "flush", "commit"]),
            )
            value = int(rng.integers(3))
            sample = {"x": np.full((value + 1, 2), value)}
            if action == "add" and model.setdefault(key, value) != value:
                with pytest.raises(
                    latentd.ConflictError, match=f"key {key} with other bytes.*replace"
                ):
                    writer.add(sample, key)
            elif action == "add":
                writer.add(sample, key)
            elif action == "replace":
                model[key] = value
                writer.replace(sample, key)
            elif action == "remove" and model.pop(key, None) is None:
                with pytest.raises(KeyError, match=f"no key {key}"):
                    writer.remove(key)
            elif action == "remove":
                writer.remove(key)
            elif action == "flush":
                writer.flush()
            else:
                history[writer.commit()] = dict(model)
    assert len(history) > 20
    for version, expected in history.items():
        dataset = cache.dataset("d", version)
        assert {key: dataset[key]["x"][0, 0].item() for key in dataset} == expected
        assert dataset.num_rows == sum(value + 1 for value in expected.values())
    with cache.writer("fresh") as writer:
        for key, value in reversed(model.items()):
            writer.add({"x": np.full((value + 1, 2), value)}, key)
    assert cache.dataset("fresh").digest == cache.dataset("d").digest
    assert cache.verify("d")["ok"]


def test_adding_the_same_bytes_again_changes_nothing(cache, numbers):
    before = cache.show("numbers")
    write_numbered(cache)
    with cache.writer("numbers") as writer:
        writer.replace(numbered_sample(3), 3)
    after = cache.show("numbers")
    assert (after["version"], after["digest"]) == (1, before["digest"])
    assert after["disk_bytes"] - before["disk_bytes"] < before["bytes"]


def test_flushed_samples_wait_for_a_commit(cache):
    with pytest.raises(ZeroDivisionError), cache.writer("d") as writer:
        writer.add(ONE) / 0
    assert cache.datasets() == []
    with pytest.raises(KeyError, match="no version yet"):
        cache.dataset("d")
    with cache.writer("d") as writer:
        assert writer.next_key == 1
    assert cache.datasets() == ["d"]
    assert cache.dataset("d").keys() == [0]


def test_a_loader_keeps_its_version(cache, numbers):
    loader = numbers.rows(100, shuffle=False)
    with cache.writer("numbers") as writer:
        writer.remove(range(50))
        writer.replace(numbered_sample(0), 99)
    assert torch.cat([batch["id"] for batch in loader]).tolist() == list(range(1000))
    assert (len(numbers), len(cache.dataset("numbers"))) == (100, 50)


def test_several_writers_give_the_digest_of_one(cache, numbers):
    def work(first):
        with cache.writer("shared") as writer:
            for key in [*range(first, 100, 4), *range(10)]:
                writer.add(numbered_sample(key), key)

    threads = [threading.Thread(target=work, args=[first]) for first in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert cache.dataset("shared").digest == numbers.digest
    assert cache.verify("shared")["ok"]


def test_writers_conflict_before_either_flushes(cache):
    with cache.writer("d") as first, cache.writer("d") as second:
        first.add(ONE, 1)
        with pytest.raises(latentd.ConflictError, match=r"another writer.*key 1"):
            second.add(TWO, 1)
        with pytest.raises(
            latentd.ConflictError, match=r"automatic keys need the only writer.*has 2"
        ):
            second.add(TWO)
        first.close()
        assert second.add(TWO) == 2


def test_a_fingerprint_names_what_differs(cache):
    cache.writer("d", {"model": "gpt2", "layer": 6, "old": True}).close()
    with pytest.raises(ValueError, match="another fingerprint") as caught:
        cache.writer("d", {"model": "gpt2", "layer": 7, "new": [1]})
    for part in [
        "'layer' is 6 there and 7 here",
        "'old' is true there and absent here",
        "'new' is absent there and [1] here",
    ]:
        assert part in str(caught.value)
    assert "model" not in str(caught.value)
    with cache.writer("d", {"old": True, "layer": 6, "model": "gpt2"}):
        pass
    assert cache.dataset("d").fingerprint == {"model": "gpt2", "layer": 6, "old": True}


REFUSED = {
    "is float32 in the dataset, not float64": lambda w: w.add({"x": np.ones((2, 3))}),
    "has 2 axes in each sample of the dataset, not 1": lambda w: w.add({"x": np.ones(3, "f4")}),
    "fields 'y', but every sample of the dataset has 'x'": lambda w: w.add({"y": ONE["x"]}),
    "has integer keys, not string keys": lambda w: w.add(ONE, "a"),
    "all integers or all strings": lambda w: w.add_batch({"x": [ONE["x"]] * 2}, [1, "a"]),
    "not 9223372036854775808": lambda w: w.add(ONE, 2**63),
    "not 1.5": lambda w: w.add(ONE, 1.5),
    "without NUL": lambda w: w.add(ONE, "a\0b"),
    "has 5000 bytes; the limit is 4096": lambda w: w.add(ONE, "k" * 5000),
    "complex64": lambda w: w.add({"x": torch.ones(2, 3, dtype=torch.complex64)}),
    "dense tensor": lambda w: w.add({"x": torch.eye(3).to_sparse()}),
    "is not a tensor": lambda w: w.add({"x": [[1], [2, 3]]}),
    "has 17 axes; the limit is 16": lambda w: w.add({"x": np.ones((1,) * 17, "f4")}),
    "at least one field": lambda w: w.add({}),
    "a dict of named tensors, not a ndarray": lambda w: w.add(ONE["x"]),
    "meta must be JSON data": lambda w: w.add(ONE, meta={"x": float("nan")}),
    "meta takes 2.0 MiB": lambda w: w.add(ONE, meta="m" * 2**21),
    "the mask has 3 rows but field 'x' has 2": lambda w: w.add(ONE, mask=[1, 0, 1]),
    "only 0 and 1": lambda w: w.add(ONE, mask=[0, -np.inf]),
    "field 'x' has 2, keys has 3, meta has 1": lambda w: w.add_batch(
        {"x": np.ones((2, 2, 3), "f4")}, [7, 8, 9], [{}]
    ),
    "key 0 with other bytes": lambda w: w.add_batch({"x": [TWO["x"]] * 2}, [7, 0]),
    "key 7 is given twice": lambda w: w.add_batch({"x": [ONE["x"], TWO["x"]]}, [7, 7]),
}


def test_a_refused_write_changes_nothing_and_names_the_cause(cache):
    with cache.writer("d") as writer:
        writer.add(ONE)
        for message, attempt in REFUSED.items():
            with pytest.raises(ValueError, match=message) as caught:
                attempt(writer)
            assert isinstance(caught.value, latentd.Error)
        writer.add(TWO)
    with cache.writer("clean") as writer:
        writer.add_batch({"x": [ONE["x"], TWO["x"]]})
    assert cache.dataset("d").digest == cache.dataset("clean").digest


@pytest.mark.parametrize("name", ["", ".", "..", ".hidden", "x" * 201, "a\nb", "\x1b[2J"])
def test_a_bad_name_is_refused_and_makes_nothing(daemon, cache, name):
    for attempt in (cache.writer, cache.dataset, cache.remove):
        with pytest.raises(ValueError, match="cannot name a dataset") as caught:
            attempt(name)
        assert str(caught.value).isprintable()
    assert list((daemon.store / "datasets").iterdir()) == []


def test_missing_things_are_named_with_what_there_is(cache, numbers):
    with pytest.raises(KeyError, match="no dataset 'number'; the store has 'numbers'"):
        cache.dataset("number")
    with pytest.raises(KeyError, match="no version 3; its newest is 1"):
        cache.dataset("numbers", 3)
    with pytest.raises(KeyError, match="has no key 100"):
        numbers[100]
    assert (99 in numbers, 100 in numbers, "99" in numbers) == (True, False, False)


def test_a_sample_may_dwarf_the_ring_and_a_chunk(start_daemon):
    rng = np.random.default_rng(2)
    sample = {"wide": rng.random((3, 700_001), "f4"), "tall": rng.random((1_000_003, 2))}
    with start_daemon("--memory", "24M").connect() as cache:
        with cache.writer("d") as writer:
            writer.add({name: value[:1] for name, value in sample.items()}, 0)
            writer.add(sample, 1)
            writer.add(sample, 1)
        dataset = cache.dataset("d")
        assert all(same_bits(dataset.read(1, "numpy")[name], sample[name]) for name in sample)
        assert cache.show("d")["disk_bytes"] < 1.1 * cache.show("d")["bytes"]
        rows = dataset.rows(
            1, fields=["wide"], keys=[1], shuffle=False, dtype="float16", framework="numpy"
        )
        assert same_bits(
            np.concatenate([batch["wide"].copy() for batch in rows]), sample["wide"].astype("f2")
        )


def test_the_index_grows_by_itself(daemon, cache):
    keys = [f"{n:0300}" for n in np.random.default_rng(3).permutation(60_000)]
    with cache.writer("d") as writer:
        writer.add_batch({"x": np.arange(60_000)[:, None]}, keys)
    assert (daemon.store / "datasets/d/index.mdb").stat().st_size > 16 << 20
    assert cache.dataset("d").keys() == sorted(keys)


def test_segments_are_plain_lmdb_with_each_field_apart(daemon, numbers):
    daemon.stop()
    with lmdb.open(
        str(daemon.segments("numbers")[0]), subdir=False, readonly=True, lock=False
    ) as env:
        payloads = [value[4080:] for _, value in env.begin().cursor()]
    whole = numbered_sample(0, rows=1000)
    assert [
        payload.startswith(field.tobytes())
        for payload, field in zip(payloads, whole.values(), strict=True)
    ] == [True, True]


def test_remove_frees_the_disk_once_nothing_uses_it(daemon, cache, numbers):
    with numbers.rows(10) as loader:
        batch = next(iter(loader))
        with pytest.raises(latentd.BusyError, match=r"in use \(loaders: 1, writers: 0\)"):
            cache.remove("numbers")
    cache.remove("numbers")
    assert list((daemon.store / "datasets").iterdir()) == []
    with open(f"/proc/{daemon.pid}/maps") as maps:
        assert "datasets" not in maps.read()
    assert torch.equal(batch["x"][:, 0].long(), batch["id"])
    write_numbered(cache, keys=range(3))
    with pytest.raises(KeyError, match="removed and made again"):
        numbers[0]


def test_many_datasets_can_be_open_in_turn(cache):
    names = [f"blocks.{n:02}.résid out" for n in range(40)]
    datasets = [write_numbered(cache, name, [n]) for n, name in enumerate(names)]
    assert cache.datasets() == names
    assert [dataset.keys() for dataset in datasets] == [[n] for n in range(40)]


@pytest.mark.parametrize("writers", [16, 256])
@pytest.mark.parametrize("daemon", ["1G"], indirect=True)
def test_many_writers_get_rings_and_grow_a_full_index_once(daemon, cache, writers):
    each, meta = 1024 // writers, {"caption": "x" * 30000}
    together = threading.Barrier(writers)

    def write(rank):
        with cache.writer("d") as writer:
            keys = range(rank * each, (rank + 1) * each)
            writer.add_batch({"x": np.array(keys)}, keys=keys, meta=[meta] * each)
            together.wait(30)

    with ThreadPoolExecutor(writers) as pool:
        list(pool.map(write, range(writers)))
    assert cache.dataset("d").keys() == list(range(1024))
    index = daemon.store / "datasets" / "d" / "index.mdb"
    with open(f"/proc/{daemon.pid}/maps") as maps:
        [span] = [line.split()[0] for line in maps if line.endswith(f"{index}\n")]
    start, end = (int(address, 16) for address in span.split("-"))
    assert 16 << 20 < index.stat().st_size <= end - start <= 8 * index.stat().st_size


SCARCE_MAPS = """
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
void *mmap(void *at, size_t size, int protection, int flags, int fd, off_t offset) {
    char link[32], path[4096] = "", limit[32] = "";
    sprintf(link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, path, sizeof path - 1);
    if (length > 9 && !strcmp(path + length - 9, "index.mdb") &&
        readlink(getenv("LIMIT"), limit, 31) > 0 && size > atol(limit))
        return errno = ENOMEM, (void *)-1;
    return (void *)syscall(SYS_mmap, at, size, protection, flags, fd, offset);
}
void *mmap64(void *, size_t, int, int, int, off_t) __attribute__((alias("mmap")));
"""


@pytest.mark.parametrize("largest_map", [0, 16 << 20, 32 << 20])
def test_an_index_that_cannot_be_mapped_again_mends_itself(start_daemon, tmp_path, largest_map):
    shim, limit = tmp_path / "maps.so", tmp_path / "limit"
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", shim, input=SCARCE_MAPS)
    daemon = start_daemon(prefix=("env", f"LD_PRELOAD={shim}", f"LIMIT={limit}"))

    def outgrow_the_first_map():
        with cache.writer("d") as writer:
            meta = [{"caption": "x" * 30000}] * 600
            writer.add_batch({"x": np.arange(600)}, keys=range(1, 601), meta=meta)

    with daemon.connect(timeout=20) as cache:
        with cache.writer("d") as writer:
            writer.add({"x": np.int64(7)}, key=0)
        limit.symlink_to(str(largest_map))
        if largest_map < 32 << 20:
            with pytest.raises(latentd.Error, match=r"cannot map .* index; raise"):
                outgrow_the_first_map()
            if largest_map:
                assert cache.dataset("d").keys() == [0]
            limit.unlink()
        outgrow_the_first_map()
        assert cache.dataset("d").keys() == list(range(601))
    assert daemon.ctl("verify", "d").returncode == 0
