"""framework="jax". JAX's threads do not survive a fork, so it runs only in processes of its own."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support import (
    JOBS,
    Daemon,
    free_ports,
    ids,
    job_environment,
    job_results,
    joined,
    run,
    write_numbered,
)

import latentd

ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "GLOO_SOCKET_IFNAME": "lo"}


def test_one_process(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}"]
    tests = os.path.join(os.path.dirname(__file__), "jax_in_one_process.py")
    assert " skipped" not in run(*command, tests, env=os.environ | ENVIRONMENT).stdout


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The cache, the location, and what each of two processes found."""
    folder = tmp_path_factory.mktemp("jax")
    daemon, location = Daemon(folder), str(folder / "shared")
    try:
        with daemon.connect() as cache:
            cache.copy(write_numbered(cache), location, progress=False)
            with cache.writer("texts") as writer:
                writer.add_batch({"tokens": [np.arange(1, 2 + key) for key in range(10)]})
            command = [sys.executable, JOBS / "jax_processes.py", folder, str(free_ports(1)[0])]
            environment = job_environment(daemon) | ENVIRONMENT
            processes = [
                subprocess.Popen([*command, location], env=environment | {"RANK": rank})
                for rank in "01"
            ]
            assert [process.wait() for process in processes] == [0, 0]
            yield cache, location, job_results(folder, 2)
    finally:
        assert daemon.stop() == 0


def torch_rows(dataset):
    return dataset.rows(global_batch_size=200, seed=3)


def as_lists(loader):
    return [{name: tensor.tolist() for name, tensor in batch.items()} for batch in loader]


@pytest.mark.parametrize(
    ("sharding", "ranks"),
    [
        ("data", 2),
        ("data, model", 2),
        ("two axes", 2),
        ("model, data", 1),
        ("interleaved", 1),
        ("replicated", 1),
    ],
)
def test_global_arrays_are_pytorchs_global_batches(job, sharding, ranks):
    cache, _, found = job
    expected = as_lists(torch_rows(cache.dataset("numbers")))
    assert len(expected) == 5
    for process, results in enumerate(found):
        assert results[sharding]["batches"] == expected
        assert results[sharding]["data"] == [process % ranks, ranks]
        assert results[sharding]["warned"] == (sharding == "interleaved")


def test_without_a_sharding_each_process_is_a_data_rank(job):
    cache, _, found = job
    assert joined([each["local"] for each in found]) == ids(torch_rows(cache.dataset("numbers")))
    assert not any(each["imports torch"] for each in found)


def test_a_program_may_have_set_its_mesh(job):
    assert job[2][0]["within a mesh"]["batches"] == job[2][0]["data"]["batches"]


def test_a_location_is_served_alike(job):
    cache, location, found = job
    assert found[1]["location"]["batches"] == as_lists(torch_rows(cache.dataset(location)))


def test_a_compiled_step_takes_a_batch_and_pytorch_resumes_after_it(job):
    cache, _, found = job
    first, *rest = ids(torch_rows(cache.dataset("numbers")))
    assert [each["sum"] for each in found] == [sum(first)] * 2
    assert found[0]["state"] == found[1]["state"]
    resumed = torch_rows(cache.dataset("numbers"))
    resumed.load_state_dict(found[0]["state"])
    assert ids(resumed) == rest


def test_padded_samples_and_their_layouts_are_global(job):
    cache, _, found = job
    options = {"global_batch_size": 4, "pad": ["tokens"], "drop_last": False}
    ranks = [cache.dataset("texts").samples(**options, mesh=latentd.Mesh((r, 2))) for r in (0, 1)]
    expected = [
        [
            [row for batch in step for row in part(batch)["tokens"].tolist()]
            for part in (dict, lambda batch: batch.lengths, lambda batch: batch.loss_mask)
        ]
        for step in zip(*ranks, strict=True)
    ]
    assert len(expected) == 3
    assert [each["samples"] for each in found] == [expected] * 2


def test_a_difference_or_a_failure_raises_in_both_processes(job):
    for results in job[2]:
        assert "seed is 0 on rank 0 but 1 on rank 1" in results["seeds differ"]
        assert results["one fails"].startswith("NotFoundError: on rank 1:")
