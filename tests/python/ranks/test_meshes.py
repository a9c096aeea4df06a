"""Real torchrun jobs on Gloo."""

import functools
import re
import sys

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp
from support import (
    JOBS,
    ROOT,
    Daemon,
    ids,
    job_environment,
    job_results,
    joined,
    run,
    torchrun,
    write_numbered,
)

import latentd

OPTIONS = {
    "global_batch_size": 132,
    "ignore": {"id": [3, 500]},
    "window": 10_000,
    "drop_last": False,
}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("node"))
    with daemon.connect() as cache:
        write_numbered(cache, "other", range(99))
        write_numbered(cache)
        with cache.writer("other") as writer:
            writer.finish()
    yield daemon
    assert daemon.stop() == 0


@pytest.fixture(scope="module")
def job(node, tmp_path_factory):
    """Runs the job once for each number of ranks."""

    @functools.cache
    def on(ranks):
        folder = tmp_path_factory.mktemp(f"ranks{ranks}")
        torchrun(ranks, JOBS / "meshes.py", folder, env=job_environment(node))
        return [results | {"folder": folder} for results in job_results(folder, ranks)]

    return on


@pytest.fixture
def alone(node):
    with node.connect() as cache:
        yield cache.dataset("numbers").rows(**OPTIONS)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_any_number_of_ranks_gets_the_same_batches_and_state(job, alone, ranks):
    results = job(ranks)
    assert [rank["steps"] for rank in results] == [8] * ranks
    for epoch in range(2):
        assert joined(rank["epochs"][epoch] for rank in results) == ids(alone)
    third = ids(alone)
    dcp.load({"loader": alone}, checkpoint_id=results[0]["folder"] / "checkpoint")
    assert [rank["state"] for rank in results] == [alone.state_dict()] * ranks
    assert ids(alone) == third[3:]


@pytest.mark.parametrize(
    ("names", "replicas", "sharded"),
    [
        ("dp tp", [[0, 2], [1, 3]], [True, False]),
        ("tp dp", [[0, 1], [2, 3]], [False, True]),
        ("dp_replicate dp_shard", [[0, 1, 2, 3]], [True, True]),
        ("cp fsdp", [[0, 1], [2, 3]], [False, True]),
        ("expert dp", [[0, 1], [2, 3]], [False, True]),
    ],
)
def test_a_two_by_two_mesh_gets_the_same_batches(job, alone, names, replicas, sharded):
    results, expected = [rank[names] for rank in job(4)], ids(alone)
    for replica in replicas:
        assert joined(results[rank]["local"] for rank in replica) == expected
    for rank in results:
        assert rank["dtensor"] == [{"ids": batch, "placements": sharded} for batch in expected]


def test_parts_of_the_world_can_have_their_own_loaders(job, alone):
    results = job(4)
    assert joined(rank["submesh"] for rank in results[2:]) == ids(alone)
    assert [rank["stages"] for rank in results] == [["x"], ["x"], ["id"], ["id"]]
    assert results[1]["alone"] == 10


def test_a_mixture_and_a_follower_give_the_ranks_one_processs_batches(job, node):
    results = job(4)
    with node.connect() as cache:
        numbers, other = cache.dataset("numbers"), cache.dataset("other")
        mixed = ids(latentd.mix([(numbers, 1), (other, 2)]).rows(**OPTIONS))
        followed = ids(other.rows(follow=True, **OPTIONS))
    assert joined(rank["mixed"] for rank in results) == mixed
    for replica in (results[::2], results[1::2]):
        assert joined(rank["followed"] for rank in replica) == followed


def test_an_unknown_axis_is_never_guessed(job):
    for rank in job(4):
        assert re.search("mesh axis 'expert' means.*mesh_axes=", rank["unknown"])
        assert "mesh axis 0 means" in rank["unnamed"]


REFUSALS = {
    "weights": "weights is '0.5,0.5' on ranks 0, 1, 2 but '0.333333333,0.666666667' on rank 3",
    "follow": "kind is 'rows' on ranks 0, 2, 3 but 'followed rows' on rank 1",
    "seed": "ConflictError.*seed is 0 on ranks 0, 1, 3 but 7 on rank 2",
    "size": "global_batch_size is 32 on ranks 0, 1, 2 but 36 on rank 3",
    "data": r"digest is '\w{32}' on ranks 0, 2, 3 but '\w{32}' on rank 1.*partitioned=True",
    "ignore": "ignore is .* on ranks 0, 1 but .* on ranks 2, 3",
    "dtype": "'x': 'float16'} on rank 0 but .*'x': 'float32'} on ranks 1, 2, 3",
    "field": "NotFoundError: on rank 3: there is no field 'y'",
    "argument": "InvalidError: on rank 0: batch_size must be .* not -1",
    "divide": "batch of 10 cannot be divided among 4 data ranks.* 8 and 12",
}


def test_a_difference_or_failure_on_one_rank_raises_on_all(job):
    for rank in job(4):
        for name, pattern in REFUSALS.items():
            assert re.search(pattern, rank["refusals"][name])
        assert rank["afterwards"] == 5


def test_a_rank_that_never_arrives_is_named(job):
    assert all(
        "TimedOutError: rank 2 did not make this loader within 1 s" in rank["absent"]
        for rank in job(4)
    )
    assert all("TimedOutError: rank 0 did not" in rank["absent leader"] for rank in job(4)[1:])


def test_a_mesh_must_make_sense():
    with pytest.raises(
        ValueError, match=r"rank on a data axis of size 2 must be an integer from 0 to 1, not 2"
    ):
        latentd.Mesh(data=(2, 2))
    with pytest.raises(ValueError, match=r"must be \(rank, size\), not 4"):
        latentd.Mesh(context=4)


def test_a_loader_made_before_the_process_group_refuses_to_repeat_rows(alone, monkeypatch):
    monkeypatch.setattr("latentd._mesh.world_size", lambda: 2)
    with pytest.raises(latentd.UsageError, match=r"before torch\.distributed started"):
        iter(alone)


@pytest.mark.long
def test_the_autoencoder_saved_on_two_ranks_goes_on_on_four(daemon, cache, tmp_path):
    rng = np.random.default_rng(0)
    with cache.writer("d") as writer:
        writer.add_batch(
            {"resid": (rng.normal(size=(40, 25, 4)) @ rng.normal(size=(4, 32))).astype("f4")}
        )
    script = [
        ROOT / "examples/train_sae.py",
        "--dataset=d",
        "--global-batch-size=64",
        "--features=64",
    ]
    options = {"env": job_environment(daemon)}

    def losses(result):
        return [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", result.stdout)]

    whole = losses(run(sys.executable, *script, "--steps=50", **options))
    first = losses(torchrun(2, *script, "--steps=22", f"--checkpoint={tmp_path}/run", **options))
    second = losses(torchrun(4, *script, "--steps=50", f"--checkpoint={tmp_path}/run", **options))
    assert (len(first), len(second)) == (22, 28)
    assert first + second == pytest.approx(whole, rel=1e-5)
    assert whole[-1] < 0.7 * whole[0]
