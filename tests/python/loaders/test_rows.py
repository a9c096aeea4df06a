import collections

import numpy as np
import pytest
import torch
from support import DTYPES, flat, ids, python, random_bits, same_bits, write_numbered

import latentd


def random_dataset(cache, rng):
    """Gives each stored row's fields by (key, position)."""
    widths = [(), (1,), (3,), (2, 5), (0,), (67,), (700,), (9000,)]
    layout = {
        f"f{i}": (DTYPES[rng.integers(len(DTYPES))], widths[rng.integers(len(widths))])
        for i in range(rng.integers(1, 4))
    }
    token_dtype = rng.choice(["i1", "u2", "i4", "i8"])
    longest = rng.choice([2, 9, 120])
    rows = {}
    with cache.writer("d", allow_nonfinite=True) as writer:
        for number in rng.permutation(rng.integers(2, 30)).tolist():
            key, count = (
                f"k{number}" if longest == 9 else 3 * number - 20,
                int(rng.integers(number < 2, longest + 1)),
            )
            sample = {
                name: random_bits(rng, (count, *width), dtype)
                for name, (dtype, width) in layout.items()
            }
            sample["token"] = rng.integers(-2, 6, count).astype(token_dtype)
            mask = rng.random(count) < 0.8 if number > 1 and rng.random() < 0.5 else None
            writer.add(sample, key, mask=mask)
            if rng.random() < 0.1:
                writer.flush()
            for position in range(count):
                if mask is None or mask[position]:
                    rows[key, position] = {name: value[position] for name, value in sample.items()}
    return cache.dataset("d"), rows


@pytest.mark.parametrize("seed", range(60))
def test_each_row_comes_exactly_once_with_its_fields_aligned(cache, seed):
    rng = np.random.default_rng(seed)
    dataset, rows = random_dataset(cache, rng)
    keys = dataset.keys()
    assert dataset.num_rows == len(rows)
    for _ in range(4):
        subset = [key for key in keys if rng.random() < 0.7] if rng.random() < 0.4 else None
        ignored = rng.integers(-2, 6, rng.integers(3)).tolist()
        eligible = sorted(
            place
            for place, row in rows.items()
            if (subset is None or place[0] in subset) and int(row["token"]) not in ignored
        )
        ranks, share = int(rng.choice([1, 1, 2, 3])), int(rng.choice([1, 2, 7, 50, 140]))
        size, drop_last, shuffle = ranks * share, bool(rng.random() < 0.5), bool(rng.random() < 0.8)
        fields = [name for name in dataset.fields if rng.random() < 0.7] or None
        options = {
            "fields": fields,
            "keys": subset,
            "ignore": {"token": ignored},
            "drop_last": drop_last,
            "shuffle": shuffle,
            "window": int(2 ** rng.uniform(0, 26)),
            "seed": seed,
            "framework": "numpy",
        }
        if len(eligible) < (size if drop_last else 1):
            with pytest.raises(ValueError, match=r"eligible rows|no rows"):
                dataset.rows(size, **options)
            continue
        loaders = [
            dataset.rows(share, mesh=latentd.Mesh(data=(rank, ranks)), **options)
            for rank in range(ranks)
        ]
        for _epoch in range(2):
            served, steps = [], 0
            for batches in zip(*loaders, strict=True):
                steps += 1
                assert {batch.global_valid for batch in batches} == {
                    sum(batch.valid for batch in batches)
                }
                for batch in batches:
                    places = [
                        (keys[i], p)
                        for i, p in zip(batch.sample_ids, batch.positions.tolist(), strict=True)
                    ]
                    assert len(places) == (share if ranks > 1 else batch.valid)
                    assert list(batch) == (fields or list(dataset.fields))
                    for name, values in batch.items():
                        assert same_bits(values, np.stack([rows[place][name] for place in places]))
                    served += places[: batch.valid]
            assert (
                steps
                == len(loaders[0])
                == (len(eligible) // size if drop_last else -(-len(eligible) // size))
            )
            assert len(set(served)) == len(served) == len(eligible) - loaders[0].dropped
            assert loaders[0].dropped == (len(eligible) % size if drop_last else 0)
            assert set(served) <= set(eligible)
            assert shuffle or served == eligible[: len(served)]


def test_the_order_depends_on_seed_and_epoch_and_on_nothing_local(start_daemon):
    orders = []
    for threads, keys, options in [
        ("1", range(60), {}),
        ("5", range(59, -1, -1), {"fields": ["id"], "dtype": "bf16"}),
    ]:
        with start_daemon("--threads", threads, name=threads).connect() as cache:
            dataset = write_numbered(cache, keys=keys, rows=50, width=1024)
            loader = dataset.rows(300, window=3 << 20, **options)
            orders.append(
                [ids(loader), ids(loader), ids(dataset.rows(300, window=3 << 20, seed=1))]
            )
    assert orders[0] == orders[1]
    assert len({str(order) for order in orders[0]}) == 3


def test_every_row_is_as_likely_to_be_first_and_to_be_dropped(cache):
    loader = write_numbered(cache, keys=range(7), rows=1).rows(3, framework="numpy")
    first, dropped, epochs = collections.Counter(), collections.Counter(), 3500
    for _ in range(epochs):
        served = flat(ids(loader))
        first[served[0]] += 1
        dropped.update(set(range(7)) - set(served))
    for counts in (first, dropped):
        # The 99.9th percentile of chi-squared with 6 degrees of freedom.
        assert sum((counts[row] - epochs / 7) ** 2 / (epochs / 7) for row in range(7)) < 22.5


FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def interesting_values(dtype):
    if dtype.itemsize <= 2:
        patterns = torch.arange(65536, dtype=torch.int32)
        return patterns.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
    # Each 16-bit value, each point halfway between two, and their nearest neighbours.
    exact = [
        interesting_values(narrow).double().nan_to_num().sort().values for narrow in FLOATS[:2]
    ]
    points = torch.cat([*exact, *[(values + values.roll(1)) / 2 for values in exact]]).to(dtype)
    edge = torch.tensor([float("inf"), float("nan"), 65520.0, 2.0**-25], dtype=dtype).repeat(16384)
    return torch.cat(
        [part for x in (points, edge) for part in (x, x.nextafter(x * 2), x.nextafter(x * 0), -x)]
    )


@pytest.mark.parametrize("source", [*FLOATS, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_casts_round_as_pytorch_does(cache, source):
    if source == torch.float64 and torch.__version__ < "2.5":
        pytest.skip("this PyTorch rounds float64 twice, through float32")
    values = interesting_values(source)
    with cache.writer("d", allow_nonfinite=True) as writer:
        writer.add(
            {
                "long": values.view(-1, 1024),
                "short": values.view(-1, 4),
                "count": torch.arange(len(values) // 4),
            }
        )
    dataset = cache.dataset("d")
    for target in FLOATS:
        expected = values.to(target)
        for fields, width in [(["long"], 1024), (["short", "count"], 4)]:
            (batch,) = dataset.rows(
                len(values) // width, fields=fields, dtype=target, shuffle=False
            )
            got = batch[fields[0]].flatten()
            assert got.dtype == target
            assert torch.equal(got.isnan(), expected.isnan())
            assert torch.equal(
                got[~got.isnan()].view(torch.uint8), expected[~got.isnan()].view(torch.uint8)
            )
        assert batch["count"].dtype == torch.int64


def test_every_dtype_streams_as_a_tensor(cache):
    rng = np.random.default_rng(0)
    sample = {dtype.name: random_bits(rng, (6, 4), dtype) for dtype in DTYPES}
    with cache.writer("d", allow_nonfinite=True) as writer:
        writer.add(sample)
    (batch,) = cache.dataset("d").rows(6, shuffle=False)
    for name, array in sample.items():
        assert batch[name].dtype == getattr(torch, name)
        assert batch[name].view(torch.uint8).numpy().tobytes() == array.tobytes()


def test_masked_rows_are_not_stored_and_keep_their_positions(cache):
    tokens = torch.arange(12).view(3, 4)
    mask = torch.tensor([[1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 0]])
    with cache.writer("d") as writer:
        writer.add_batch(
            {"tokens": tokens, "label": torch.tensor([7, 8, 9])}, keys=range(1, 4), mask=mask
        )
    dataset = cache.dataset("d")
    assert (dataset[2]["tokens"].tolist(), dataset[2]["label"].item()) == ([6, 7], 8)
    (batch,) = dataset.rows(6, fields=["tokens"], shuffle=False, with_info=True)
    assert batch["tokens"].tolist() == [0, 1, 6, 7, 8, 10]
    assert batch.positions.tolist() == batch["_positions"].tolist() == [0, 1, 2, 3, 0, 2]
    assert batch.sample_ids.tolist() == batch["_sample_ids"].tolist() == [0, 0, 1, 1, 2, 2]


def test_the_index_of_eligible_rows_is_kept_and_checked(daemon, numbers):
    def tables():
        return {
            path: path.stat().st_ino for path in (daemon.store / "datasets/numbers").glob("table-*")
        }

    expected = ids(numbers.rows(50, ignore={"id": [5, 500]}))
    built = tables()
    daemon.restart()
    assert ids(numbers.rows(50, ignore={"id": [500, 5, 5]}, fields=["x", "id"])) == expected
    assert tables() == built
    daemon.kill()
    for path in built:
        path.write_bytes(path.read_bytes().replace(b"\x0a", b"\x0b"))
    daemon.start()
    assert ids(numbers.rows(50, ignore={"id": [5, 500]})) == expected


def test_iterators_epochs_and_seeking(numbers):
    loader = numbers.rows(100)
    first, second = ids(loader), ids(loader)
    assert (loader.epoch, loader.step) == (2, 0)
    loader.set_epoch(0)
    abandoned = iter(loader)
    next(abandoned)
    assert ids(loader) == first
    with pytest.raises(latentd.Error, match="newer iterator"):
        next(abandoned)
    loader.seek(7)
    loader.set_epoch(1)
    iter(loader)
    assert ids(loader) == second[7:]
    loader.set_epoch(0)
    counted = iter(loader)
    assert ids(next(counted) for _ in range(len(loader))) == first
    assert ids(loader) == second
    with pytest.raises(ValueError, match=r"step 11 .* 10 steps"):
        loader.seek(11)
    loader.close()
    with pytest.raises(latentd.Error, match="loader is closed"):
        iter(loader)


def test_the_progress_bar_counts_this_ranks_steps(numbers, capsys):
    assert len(list(numbers.rows(30, mesh=latentd.Mesh(data=(1, 2)), progress=True))) == 16
    assert "16/16" in capsys.readouterr().err


REFUSED = {
    "no field 'y'; the fields are 'id', 'x'": {"fields": ["y"]},
    "names 'x' twice": {"fields": ["x", "x"]},
    "`fields` is empty": {"fields": []},
    "has no key 100": {"keys": [1, 100]},
    "has integer keys, not string keys": {"keys": ["1"]},
    "keys must be a list": {"keys": "abc"},
    "no rows left after `keys` and `ignore`": {"keys": []},
    "batch of 1001 is more than the 1000 eligible rows.*at most 1000": {"batch_size": 1001},
    "batch_size must be an integer from 1": {"batch_size": 0},
    "not 2.5": {"batch_size": 2.5},
    "exactly one of": {"global_batch_size": 10},
    "must be 1 to 2147483648, not": {"batch_size": 2**62},
    "of 10 cannot be divided among 4 data ranks; the nearest sizes that work are 8 and 12": {
        "batch_size": None,
        "global_batch_size": 10,
        "mesh": latentd.Mesh(data=(0, 4)),
    },
    "needs a field of integers, and 'x' is float32": {"ignore": {"x": [1]}},
    "`ignore` must be a dict": {"ignore": [1]},
    "not to int32": {"dtype": torch.int32},
    "window, in bytes, must be": {"window": -1},
    "framework must be": {"framework": "flax"},
    "device 'nowhere' cannot be used": {"device": "nowhere"},
    "need a DeviceMesh": {"dtensor": True},
}


def test_settings_that_cannot_work_are_refused_and_leave_nothing(cache, numbers):
    for message, options in REFUSED.items():
        with pytest.raises(ValueError, match=message) as caught:
            numbers.rows(**{"batch_size": 10} | options)
        assert isinstance(caught.value, latentd.Error)
    assert cache.status()["memory"]["used_bytes"] == 0


def test_fields_that_do_not_line_up_are_named(cache):
    with cache.writer("d") as writer:
        writer.add({"a": np.ones((4, 3)), "b": np.ones((4, 2), int)}, "first")
        writer.add({"a": np.ones((4, 5)), "b": np.ones((6, 2), int)}, "second")
    dataset = cache.dataset("d")
    with pytest.raises(
        ValueError, match="sample 'second', field 'b' has 6 rows but field 'a' has 4"
    ):
        dataset.rows(2, fields=["b", "a"])
    with pytest.raises(
        ValueError, match=r"\[4, 3\] in sample 'first' but \[4, 5\] in sample 'second'"
    ):
        dataset.rows(2, fields=["a"])
    with pytest.raises(ValueError, match=r"one value a row, and field 'b' is \[4, 2\]"):
        dataset.rows(2, fields=["b"], ignore={"b": 1})
    assert (len(dataset.rows(2, fields=["b"])), len(dataset.rows(2, keys=["first"]))) == (5, 2)


def test_the_memory_budget_refuses_and_comes_back(start_daemon):
    with start_daemon("--memory", "17M").connect() as cache:
        dataset = write_numbered(cache, keys=range(20), rows=100, width=1024)
        with pytest.raises(
            latentd.BudgetError,
            match=r"2000 rows.* needs 31.4 MiB.* 17.0 MiB memory budget.*--memory",
        ):
            dataset.rows(2000, dtype=torch.float64)
        with dataset.rows(1000) as loader:
            assert sorted(flat(ids(list(loader)))) == list(range(2000))
            with pytest.raises(latentd.BudgetError):
                dataset.rows(1000)
        assert len(dataset.rows(1000)) == 2


def test_numpy_alone_never_imports_pytorch(daemon, numbers):
    code = """
import sys, latentd, numpy as np
with latentd.connect(sys.argv[1]) as cache:
    with cache.writer("d") as writer:
        writer.add({"x": np.ones((4, 2), "f4")})
    (batch,) = cache.dataset("d").rows(4, dtype="bfloat16", framework="numpy")
    print(batch["x"].dtype, batch.positions.dtype, "torch" in sys.modules)
    sys.modules["torch"] = None
    print(type(cache.dataset("d")[0]["x"]).__name__)
"""
    assert python(code, daemon.socket).stdout.split() == ["bfloat16", "int64", "False", "ndarray"]


def test_ignored_values_do_not_wrap_around(cache):
    with cache.writer("d") as writer:
        writer.add({"signed": np.array([-1, 5]), "unsigned": np.array([2**64 - 1, 5], "u8")})
    dataset = cache.dataset("d")
    cases = [("signed", -1), ("signed", 2**64 - 1), ("unsigned", -1), ("unsigned", 2**64 - 1)]
    assert [len(dataset.rows(1, ignore={field: value})) for field, value in cases] == [1, 2, 2, 1]
