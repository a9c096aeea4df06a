"""JAX on four CPU devices. test_jax.py runs this file."""

import gc
import pickle
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import DTYPES, ROOT, flat, ids, random_bits, same_bits, stop_embedded, write_numbered

import latentd
from latentd._dist._sharding import count_ranks

jax.config.update("jax_num_cpu_devices", 4)
MESH = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))
BY_ROW = NamedSharding(MESH, PartitionSpec(("data", "model")))


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/jax.md").read_text(), re.S)
    exec(example, names := {})
    names["cache"].close()
    stop_embedded(tmp_path / "cache")
    assert (names["loss"], len(names["batch"]["resid"].devices())) == (1, 4)


@pytest.mark.parametrize("sharding", [None, BY_ROW])
def test_every_dtype_arrives_bit_for_bit(cache, x64, sharding):
    rng = np.random.default_rng(0)
    sample = {dtype.name: random_bits(rng, (8, 16), dtype) for dtype in DTYPES}
    with cache.writer("all", allow_nonfinite=True) as writer:
        writer.add({name: jnp.asarray(array) for name, array in sample.items()}, 0)
    dataset = cache.dataset("all")
    (batch,) = dataset.rows(8, shuffle=False, framework="jax", sharding=sharding)
    for found in (batch, dataset.read(0, "jax")):
        for name, array in sample.items():
            assert isinstance(found[name], jax.Array)
            assert same_bits(found[name], array), name


def test_an_integer_that_jax_would_cut_is_refused_and_not_skipped(cache):
    with cache.writer("wide") as writer:
        writer.add({"hash": np.array([1, -(2**31), 2**31, 3])}, 0)
    loader = cache.dataset("wide").rows(2, shuffle=False, framework="jax")
    batches = iter(loader)
    assert next(batches)["hash"].tolist() == [1, -(2**31)]
    with pytest.raises(latentd.InvalidError, match=r"'hash' has the value 2147483648.*enable_x64"):
        next(batches)
    assert loader.step == 1


@pytest.mark.parametrize("sharding", [None, BY_ROW])
def test_kept_batches_stay_right_and_compile_once(cache, sharding):
    dataset, traces = write_numbered(cache, keys=range(400), width=64), []

    @jax.jit
    def step(batch):
        traces.append(None)
        return batch["x"][:, 0] - batch["id"]

    kept = list(dataset.rows(40, framework="jax", sharding=sharding))
    gc.collect()
    assert ids(kept) == ids(dataset.rows(40, framework="numpy"))
    assert not any(step(batch).any() for batch in kept)
    assert len(traces) == 1
    assert kept[3].step == 3
    assert isinstance(kept[3].sample_ids, np.ndarray)
    assert type(jax.tree.map(jnp.negative, kept[0])) is latentd.Batch


def test_device_dtype_mixtures_packs_and_statistics(cache, numbers):
    device = jax.devices()[2]
    mixture = latentd.mix([(numbers, 1), (write_numbered(cache, "more", range(100, 120)), 1)])
    batch = next(iter(mixture.rows(8, framework="jax", device=device, dtype=jnp.bfloat16)))
    assert (batch["x"].devices(), batch["x"].dtype) == ({device}, jnp.bfloat16)
    assert batch.sources.tolist() == [int(each >= 1000) for each in batch["id"].tolist()]
    pack = next(iter(numbers.packs(30, framework="jax", device=device)))
    assert pack.cu_seqlens["x"].tolist() == [0, 10, 20, 30]
    assert pack.position_ids["x"].devices() == {device}
    mean = numbers.stats("x", framework="jax").mean
    assert (isinstance(mean, jax.Array), mean.tolist()) == (True, [499.5] * 8)
    loader = numbers.rows(8, framework="jax", device="cpu")
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader)


def test_a_short_last_batch_is_padded_to_the_shards(cache):
    dataset = write_numbered(cache, keys=range(1, 10))
    options = {"drop_last": False, "framework": "jax", "sharding": BY_ROW}
    batches = list(dataset.rows(40, **options))
    assert (batches[-1].valid, batches[-1]["id"][10:].tolist()) == (10, [0, 0])
    assert sorted(flat(b["id"][: b.valid].tolist() for b in batches)) == list(range(10, 100))
    *_, last = dataset.samples(4, pad=["x", "id"], **options)
    assert last.lengths["x"].tolist() == [10, 0, 0, 0]
    assert last.loss_mask["x"].sum() == 10
    assert last.cu_seqlens["x"].tolist() == [0, 10]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: d.rows(6, framework="jax", sharding=BY_ROW), "multiple of 4, not 6"),
        (lambda d: d.samples(lambda shapes: 2, framework="jax", sharding=BY_ROW), "4, not 2"),
        (lambda d: d.packs(40, framework="jax", sharding=BY_ROW), "not equal slices"),
        (lambda d: d.rows(8, framework="numpy", sharding=BY_ROW), 'needs framework="jax"'),
        (lambda d: d.rows(8, framework="jax", sharding=MESH), "must be a jax.sharding.Named"),
        (lambda d: d.rows(8, framework="jax", sharding=BY_ROW, device="cpu"), "leave out `mesh`"),
        (lambda d: d.rows(8, framework="jax", device=BY_ROW), "pass `sharding`"),
        (lambda d: d.rows(8, framework="jax", device="abacus"), "'abacus' cannot be used"),
        (lambda d: d.rows(8, framework="jax", dtensor=True), "need a DeviceMesh"),
        (lambda d: pickle.dumps(d.rows(8, framework="jax", sharding=BY_ROW)), "cannot be pickled"),
        (
            lambda d: latentd.sample_posterior(next(iter(d.samples(2, framework="jax"))), "x"),
            "jax.device_put",
        ),
    ],
)
def test_what_cannot_work_is_refused(numbers, make, message):
    with pytest.raises(latentd.Error, match=message):
        make(numbers)


def test_an_axis_that_the_mesh_does_not_divide_names_its_field(cache):
    sharding = NamedSharding(MESH, PartitionSpec("data", "model"))
    with pytest.raises(latentd.InvalidError, match=r"field 'x' is \[8, 7\]"):
        next(iter(write_numbered(cache, width=7).rows(8, framework="jax", sharding=sharding)))


def test_each_process_needs_one_slice_and_no_finer_cut_would_do():
    rng = random.Random(0)
    for _ in range(300):
        size, true_ranks = rng.randint(1, 4), rng.randint(1, 6)
        needs = [set(range(rank * size, (rank + 1) * size)) for rank in range(true_ranks)]
        assert count_ranks(size * true_ranks, needs * rng.randint(1, 2)) == true_ranks
        needs.append(set(rng.choices(range(size * true_ranks), k=2)))
        each = size * true_ranks // count_ranks(size * true_ranks, needs)
        assert all(len({shard // each for shard in own}) == 1 for own in needs)
