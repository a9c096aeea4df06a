"""Writing encoded fields: what they lose, what is refused, and what is stored."""

import math
import re
import struct
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from activations import (
    BF16,
    TYPICAL_LOSS,
    activations,
    contents,
    sample,
    shown_loss,
    unexplained,
    write,
)
from support import flat, flip_byte_after, same_bits

import latentd

DTYPES = [np.dtype("f2"), BF16, np.dtype("f4")]


def stored_rows(dataset, key):
    buffer, shape, _ = dataset._read(key, payload=True, encoded=True).parts(len(dataset.fields) - 1)
    return np.frombuffer(buffer, np.uint8).reshape(shape)


def decode_as_documented(calibration, rows):
    """Gives the values, and each one's step."""
    bits, _, rank, _ = struct.unpack_from("<IIIf", calibration)
    means, scales = np.frombuffer(calibration, "f4", offset=16 + 8 * rank).reshape(2, -1)
    levels, steps, at = [], [], 0
    for first in range(0, len(means), 32):
        count = min(32, len(means) - first)
        half, quarter = math.ceil(count / 2), math.ceil(count / 4)
        size = count if bits == 8 else half + quarter * (bits == 6)
        step, codes = rows[:, at : at + 2].copy().view(BF16), rows[:, at + 2 : at + 2 + size]
        at += 2 + size
        if bits < 8:
            low, top = codes[:, :half], codes[:, half:]
            codes = np.hstack([low & 15, low >> 4])[:, :count]
            if bits == 6:
                codes = codes | np.hstack([top >> 2 * i & 3 for i in range(4)])[:, :count] << 4
        levels.append(codes.astype("f4") - 2 ** (bits - 1))
        steps.append(step.astype("f4").repeat(count, 1))
    assert at == rows.shape[1]
    return np.hstack(levels) * np.hstack(steps) * scales + means, np.abs(np.hstack(steps)) * scales


@pytest.mark.parametrize("seed", range(36))
def test_any_rows_come_back_within_a_step(cache, seed):
    rng = np.random.default_rng(seed)
    dtype, encoding = DTYPES[seed % 3], list(TYPICAL_LOSS)[seed // 3 % 3]
    shape = [(rng.integers(1, 200),), (3, rng.integers(1, 40)), (32 * rng.integers(1, 9),)][
        seed // 12
    ]
    x = activations(seed, 300, shape, np.float64).reshape(300, -1)
    constant, zero, spiked = rng.random((3, x.shape[1])) < 0.1
    x[:, constant], x[:, zero] = rng.normal(0, 100), 0
    outlier = 65504 if dtype == "f2" else 1e5
    x[::100, spiked & ~constant & ~zero] = rng.choice([-outlier, outlier])
    x[250, rng.integers(x.shape[1])] = outlier
    x = (
        (x * (1 if dtype == "f2" else 10.0 ** rng.integers(-8, 8)))
        .astype(dtype)
        .reshape(-1, *shape)
    )
    with cache.writer("d", encoding={"x": encoding}) as writer:
        writer.add({"x": x[:200]})
        writer.add({"x": x[200:]})
    dataset = cache.dataset("d")
    got = np.concatenate([dataset.read(key, "numpy")["x"] for key in dataset])
    due, steps = decode_as_documented(
        dataset._calibrations["x"].content,
        np.concatenate([stored_rows(dataset, k) for k in dataset]),
    )
    assert same_bits(got, due.astype(dtype).reshape(x.shape))
    given, got = x.astype(float).reshape(300, -1), got.astype(float).reshape(300, -1)
    assert np.isfinite(got).all()
    assert (np.abs(due - given) <= 1.51 * steps + 1e-6 * np.abs(given)).all()
    assert (got[:200, constant | zero] == given[:200, constant | zero]).all()
    assert shown_loss(cache, "d") == pytest.approx(unexplained(got, given), rel=0.02, abs=1e-12)
    assert dataset.encoding == {"x": encoding}
    assert cache.verify("d")["ok"]


@pytest.mark.parametrize("encoding", TYPICAL_LOSS)
def test_huge_first_tokens_cost_the_others_nothing(cache, encoding):
    x = activations(0, 20_000, (64,)).reshape(-1, 8, 64)
    x[:, 0, ::9] = 25_000
    with cache.writer("d", encoding=encoding) as writer:
        writer.add_batch({"x": x})
    (batch,) = cache.dataset("d").samples(len(x), shuffle=False, framework="numpy")
    loss = unexplained(batch["x"][:, 1:].reshape(-1, 64), x[:, 1:].reshape(-1, 64))
    assert TYPICAL_LOSS[encoding] / 2 < loss < TYPICAL_LOSS[encoding]


def test_the_bytes_are_pinned(cache):
    """They are in the digest, so no processor, compiler or release may change them."""
    x = (np.arange(100 * 45).reshape(100, 45) ** 2 % 1009 - np.arange(45) * 20) / 64
    with cache.writer("d", encoding={"a": "int8", "b": "int6", "c": "int4"}) as writer:
        writer.add({name: x.astype(dtype) for name, dtype in zip("abc", DTYPES, strict=True)})
    assert cache.dataset("d").digest == "c98f86af49b9d5bfee17e193e6134ce7"


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (np.zeros((9, 4), "i4"), "is int32, and only float16, bfloat16 and float32"),
        (np.zeros((9, 4)), "is float64.*cast it first"),
        (np.float32(1), "is a scalar"),
        (np.zeros(9, "f4"), "scalar in each row.*first axis of 1"),
        (np.zeros((0, 4), "f4"), "no rows to calibrate"),
        (np.zeros((2, 0), "f4"), "has 1 to 524288 values"),
        (np.zeros((1, 524289), "f2"), "has 1 to 524288 values"),
        (np.array([[1, 2], [3, np.nan]], "f2"), "row 1 of field 'x' of sample 'a' holds NaN"),
        (np.array([[-np.inf]], BF16), "row 0 .* holds NaN, infinity"),
        (np.array([[1e20]], "f4"), r"beyond 1e\+15"),
    ],
)
def test_a_refused_first_write_leaves_no_calibration(cache, x, cause):
    with cache.writer("d", encoding={"x": "int8"}, allow_nonfinite=True) as writer:
        with pytest.raises(latentd.InvalidError, match=cause):
            writer.add({"x": x}, "a")
        writer.add(sample(0, rows=70), 0)
    assert cache.dataset("d").digest == write(cache, "clean", [0]).digest


def test_what_cannot_work_is_refused(cache):
    write(cache, "int8", [0])
    write(cache, "plain", [0], None)
    for options, cause in [
        ({"encoding": "fp8"}, "'int8', 'int6', 'int4', not 'fp8'"),
        ({"encoding": {"x": 8}}, "not 8"),
        ({"encoding": ["x"]}, r"not \['x'\]"),
        ({"calibration": {"x": activations(0)}}, "which `encoding` must then name"),
        ({"encoding": {"x": "int8"}, "calibration": activations(0)}, "dict of rows by field"),
    ]:
        with pytest.raises(latentd.InvalidError, match=cause):
            cache.writer("new", **options)
    for name, encoding, cause in [
        ("int8", "int4", "stores 'x' as int8"),
        ("int8", {"id": "int8"}, "'id' cannot be written as int8"),
        ("plain", "int8", "stores no field encoded"),
    ]:
        with pytest.raises(latentd.ConflictError, match=cause):
            cache.writer(name, encoding=encoding)
        assert cache.show(name)["writers"] == 0
    with cache.writer("int8") as writer:
        for fields, cause in [
            (sample(1, shape=(71,)), r"\[40, 71\], and its encoding is for rows of \[70\]"),
            (sample(1, dtype="f4"), "calibrated as bfloat16, not as float32"),
            ({"y": activations(1)}, "the fields are 'y'"),
        ]:
            with pytest.raises(latentd.InvalidError, match=cause):
                writer.add(fields)
    with (
        pytest.raises(latentd.InvalidError, match="no field can be stored as int8"),
        cache.writer("new", encoding="int8") as writer,
    ):
        writer.add({"id": np.arange(3)})


def test_masked_rows_are_neither_calibrated_on_nor_checked(cache):
    x, mask = activations(0, 200), np.arange(200) % 3 > 0
    with cache.writer("kept", encoding="int6") as writer:
        writer.add({"x": x[mask]})
        writer.add({"x": x[:0, :0]})
    x[~mask] = np.nan
    with cache.writer("masked", encoding="int6") as writer:
        writer.add({"x": x}, mask=mask)
        writer.add({"x": x}, mask=mask & False)
    assert cache.dataset("masked").digest == cache.dataset("kept").digest


def test_few_rows_and_a_bad_fit_are_warned_of_once(cache):
    with cache.writer("few", encoding="int8") as writer:
        with pytest.warns(latentd.DataWarning, match="calibrated on only 1 row,") as caught:
            writer.add({"x": activations(0, 1)})
        assert caught[0].filename == __file__
    options = {"encoding": {"x": "int8"}, "calibration": {"x": activations(0, 500)}}
    with cache.writer("d", **options) as writer, warnings.catch_warnings():
        warnings.simplefilter("error", latentd.DataWarning)
        for key in range(40):
            writer.add({"x": activations(key, 1 if key < 9 else 100)})
        with pytest.warns(latentd.DataWarning, match="fit its calibration badly"):
            writer.add({"x": activations(0, 8192, model=1)})
        writer.add({"x": activations(1, 8192, model=1)})
    assert len(cache.dataset("d")) == 42


def test_racing_writers_take_the_first_calibration(cache):
    writers = [cache.writer("d", encoding="int8" if key % 2 else None) for key in range(8)]
    writers[1].add(sample(1, rows=100), 1)

    def add(key):
        with writers[key] as writer:
            writer.add(sample(key, rows=100), key)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(8)))
    assert cache.dataset("d").digest == write(cache, "e", [1, *range(8)], rows=lambda _: 100).digest
    first, other = cache.writer("f", encoding="int8"), cache.writer("f", encoding="int4")
    first.add(sample(0), 0)
    with pytest.raises(latentd.ConflictError, match="stores 'x' as int8"):
        other.add(sample(1), 1)


def test_a_restart_loses_nothing(daemon, cache):
    with cache.writer("d", encoding="int8") as writer:
        for key in range(24):
            writer.add(sample(key, rows=70 + key % 5), key)
            if key in (0, 9):
                daemon.restart()
    assert cache.dataset("d").digest == write(cache, "calm").digest


def test_a_fill_calibrates_on_spread_keys_and_encodes_each_once(cache):
    encoded = []

    def encode(keys):
        if 77 in keys and not encoded.count(None):
            encoded.append(None)
            raise OSError("unreadable")
        encoded.extend(keys)
        return [sample(key, model=key // 50) for key in keys]

    options = {"encoding": {"x": "int8"}, "progress": False}
    with pytest.raises(latentd.EncodeError):
        cache.fill("a", range(100), encode, **options)
    assert np.diff(sorted(encoded[:16])).max() <= 7
    first = cache.fill("a", range(100), encode, **options)
    assert sorted(key for key in encoded if key is not None) == list(range(100))
    assert cache.fill("b", range(100)[::-1], encode, batch_size=7, **options).digest == first.digest


def test_show_has_the_loss_of_what_is_there(daemon, cache):
    dataset = write(cache, "d", encoding="int4", shape=(64,))
    given = [activations(key, 70 + key % 5, (64,)) for key in dataset]
    loss = unexplained(
        np.concatenate([dataset.read(key, "numpy")["x"] for key in dataset]), np.concatenate(given)
    )
    plain, field = cache.show("d")["fields"]
    assert "encoding" not in plain
    assert (field["bytes"], field["decoded_bytes"]) == (36 * field["rows"], 128 * field["rows"])
    assert field["unexplained_variance"] == pytest.approx(loss, rel=1e-3)
    assert re.search(rf"x +int4 .*\(72%\) +{loss:.1e}", daemon.ctl("show", "d").stdout)
    with cache.writer("d") as writer:
        writer.add(sample(0, shape=(64,), model=1), 99)
        writer.commit()
        assert shown_loss(cache, "d") > 1.2 * loss
        writer.remove(99)
    assert shown_loss(cache, "d") == pytest.approx(loss, rel=1e-3)


def test_compact_shuffle_and_verify_keep_the_bytes(daemon, cache):
    dataset = write(cache, "d", range(23, -1, -1), "int6", shape=(2, 21))
    before, loss = contents(dataset), shown_loss(cache, "d")
    rows = flat(dataset.read(key, "numpy")["x"] for key in dataset)
    assert daemon.ctl("compact", "d").returncode == daemon.ctl("shuffle", "d", "s").returncode == 0
    daemon.restart()
    shuffled = cache.dataset("s")
    assert contents(cache.dataset("d")) == before
    found = flat(shuffled.read(key, "numpy")["x"] for key in shuffled)
    assert sorted(row.tobytes() for row in found) == sorted(row.tobytes() for row in rows)
    assert shuffled.encoding == {"x": "int6"}
    assert [shown_loss(cache, name) for name in "ds"] == pytest.approx([loss, loss])
    assert cache.verify("s")["ok"]
    flip_byte_after(daemon.segments("d")[0], stored_rows(dataset, 5)[3].tobytes())
    with pytest.raises(latentd.DamagedError):
        dataset.read(5, "numpy")
    assert 5 in [entry["key"] for entry in cache.verify("d")["damaged"]]


def test_a_quota_counts_the_encoded_bytes(cache):
    write(cache, "d", [0], "int4", shape=(1024,))
    cache.set_quota("d", cache.show("d")["disk_bytes"] + (12 << 20))
    with cache.writer("d") as writer:
        writer.add(sample(1, rows=8192, shape=(1024,)), 1)
        with pytest.raises(latentd.QuotaError):
            writer.add(sample(2, rows=16384, shape=(1024,)), 2)
