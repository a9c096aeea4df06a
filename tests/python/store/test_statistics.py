"""Dataset.stats, against NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import DTYPES, flip_byte_after, write_numbered

import latentd


def check(stats, rows):
    rows = rows.astype(np.float64)
    assert stats.count == len(rows)
    assert stats.mean.shape == stats.variance.shape == rows.shape[1:]
    np.testing.assert_allclose(stats.mean, rows.mean(0), rtol=1e-11, atol=1e-12)
    np.testing.assert_allclose(stats.variance, rows.var(0), rtol=1e-9)
    norms = np.linalg.norm(rows.reshape(len(rows), -1), axis=1)
    assert stats.mean_norm == pytest.approx(norms.mean(), rel=1e-11)


@pytest.mark.parametrize("shape", [(), (13,), (2, 3)])
def test_every_dtype_and_shape(cache, shape):
    rng = np.random.default_rng(len(shape))
    rows = {dtype.name: rng.uniform(-2, 9, (90, *shape)).clip(0).astype(dtype) for dtype in DTYPES}
    with cache.writer("all") as writer:
        for part in (slice(0, 1), slice(1, 1), slice(1, 90)):
            writer.add({name: values[part] for name, values in rows.items()})
    for name, values in rows.items():
        check(cache.dataset("all").stats(name, framework="numpy"), values)


def test_a_large_mean_does_not_swamp_the_variance_and_threads_change_no_bit(start_daemon):
    rows = np.random.default_rng(0).normal(1e9, 1e-3, (70, 70_000))
    found = []
    for threads, keys in [(1, range(7)), (3, reversed(range(7)))]:
        with start_daemon(f"--threads={threads}", name=f"n{threads}").connect() as cache:
            with cache.writer("wide") as writer:
                for key in keys:
                    writer.add({"x": rows[10 * key : 10 * key + 10]}, key)
            found.append(cache.dataset("wide").stats("x"))
    np.testing.assert_allclose(found[0].variance, (rows - 1e9).var(0), rtol=1e-3)
    assert torch.equal(found[0].mean, found[1].mean)
    assert torch.equal(found[0].variance, found[1].variance)
    assert found[0].mean_norm == found[1].mean_norm


def test_they_are_of_the_rows_that_a_loader_serves(cache):
    rng = np.random.default_rng(0)
    with cache.writer("acts") as writer:
        for _ in range(30):
            fields = {"x": rng.normal(size=(20, 6)).astype(ml_dtypes.bfloat16)}
            writer.add(fields | {"tokens": rng.integers(4, size=20)}, mask=rng.random(20) < 0.7)
    acts, mock = cache.dataset("acts"), cache.mock("mock", samples=9, width=300, tokens=50)
    for source, field, ignore in [
        (acts, "x", None),
        (acts, "x", {"tokens": [0]}),
        (acts.select(range(5)), "x", None),
        (latentd.mix([(acts, 1), (acts.select([3, 4]), 2)]), "x", {"tokens": 1}),
        (mock, "activations", None),
    ]:
        loader = source.rows(100, ignore=ignore, drop_last=False, framework="numpy")
        served = np.concatenate([batch[field] for batch in loader])
        check(source.stats(field, ignore=ignore, framework="numpy"), served)


def test_the_field_is_read_once_for_each_version(daemon, cache, numbers):
    assert numbers.stats("x").mean.tolist() == [499.5] * 8
    flip_byte_after(daemon.segments("numbers")[0], np.full(8, 77, np.float32).tobytes())
    daemon.restart()
    assert numbers.stats("x").mean.tolist() == [499.5] * 8
    with pytest.raises(latentd.DamagedError, match=r"sample \d of dataset 'numbers'"):
        write_numbered(cache, keys=[100]).stats("x")


def test_what_has_no_statistics_is_refused(cache, numbers):
    with pytest.raises(latentd.NotFoundError, match="'y'"):
        numbers.stats("y")
    with pytest.raises(latentd.InvalidError, match="no eligible rows"):
        numbers.stats("x", ignore={"id": range(1000)})
    with pytest.raises(latentd.InvalidError, match="differ in width"):
        write_numbered(cache, keys=[100], width=3).stats("x")
    with pytest.raises(latentd.InvalidError, match="1 to 1048576 elements"):
        cache.mock("wide", samples=1, width=2**20 + 1, tokens=1).stats("activations")
