"""Restarted jobs, ranks that stay away, and launchers without a process group."""

import contextlib
import json
import logging
import multiprocessing
import socket
import subprocess
import sys
import time
import warnings

import pytest
import torch.distributed as dist
from support import JOBS, flat, job_environment, numbered_sample, wait_until
from torch.testing._internal.distributed import fake_pg  # noqa: F401

import latentd


def test_a_job_goes_on_after_one_of_its_two_agents_is_replaced(start_daemon, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    with contextlib.ExitStack() as stack:

        def agent(name, hosts=False):
            command = [
                *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"),
                *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"),
                f"--rdzv-conf=is_host={hosts},keep_alive_interval=1,keep_alive_max_attempt=6",
                "--local-addr=127.0.0.1",
                *(JOBS / "elastic.py", tmp_path, name),
            ]
            environment = job_environment(start_daemon(name=name)) | {
                "GLOO_SOCKET_IFNAME": "lo",
                # On a store that is kept, Gloo itself dials the addresses of dead workers.
                "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            }
            process = stack.enter_context(subprocess.Popen(command, env=environment))
            stack.callback(process.terminate)
            return process

        survivor = agent("survivor", hosts=True)
        assert agent("doomed").wait(120) == -9
        assert [agent("new").wait(90), survivor.wait(60)] == [0, 0]

    results = [json.loads((tmp_path / f"{n}-12.json").read_text()) for n in ("survivor", "new")]
    assert [result["restarts"] for result in results] == ["1", "0"]
    assert sorted(flat(flat(result["batches"] for result in results))) == list(range(12))


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """Runs a function on some ranks of three, as new processes on a store that outlives them.
    Gives each rank's result or error, and the ranks log to tmp_path / "log"."""
    monkeypatch.setattr("latentd._dist._rendezvous._LINGER", 0.2)
    context = multiprocessing.get_context("fork")
    (tmp_path / "log").touch()

    def work(function, rank, delay):
        logging.getLogger("latentd").addHandler(logging.FileHandler(tmp_path / "log"))
        store = dist.FileStore(str(tmp_path / "meeting"))
        dist.init_process_group("fake", store=store, rank=rank, world_size=3)
        time.sleep(delay)
        try:
            result = function(rank)
        except latentd.Error as error:
            result = str(error)
        (tmp_path / f"{rank}.json").write_text(json.dumps(result))

    def run(function, delays):
        processes = [context.Process(target=work, args=(function, *d)) for d in delays.items()]
        with contextlib.ExitStack() as stack:
            for process in processes:
                process.start()
                stack.callback(process.kill)
            for process in processes:
                process.join(60)
                assert process.exitcode == 0
        return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in delays]

    return run


@pytest.mark.parametrize("late", [0, 2])
def test_no_attempt_believes_what_an_earlier_one_left_in_the_store(attempt, numbers, late):
    def make(timeout=30, seeds=(0, 0, 0)):
        return lambda rank: len(numbers.rows(10, seed=seeds[rank], timeout=timeout))

    everyone = {0: 0, 1: 0, 2: 0} | {late: 0.2}
    others = {rank: 0 for rank in everyone if rank != late}
    assert all(f"rank {late} did not" in error for error in attempt(make(1), others))
    assert attempt(make(), everyone) == [33] * 3
    assert all("but 5 on rank 2" in error for error in attempt(make(seeds=(0, 0, 5)), everyone))
    assert attempt(make(), everyone) == [33] * 3
    assert all(f"rank {late} did not" in error for error in attempt(make(1), others))


def test_a_restarted_fill_does_not_inherit_a_failure(attempt, cache):
    def fill(encode):
        return lambda rank: len(cache.fill("d", range(9), encode, progress=False))

    everyone = {0: 0.2, 1: 0, 2: 0}
    assert all("ZeroDivisionError" in error for error in attempt(fill(lambda _: 1 / 0), everyone))
    assert attempt(fill(lambda keys: map(numbered_sample, keys)), everyone) == [9] * 3


@pytest.mark.parametrize(("first", "missing"), [(0, "ranks 1, 2"), (2, "ranks 0, 1")])
def test_a_wait_says_who_is_missing_and_goes_on(
    attempt, cache, tmp_path, monkeypatch, first, missing
):
    monkeypatch.setattr("latentd._dist._rendezvous.FIRST_NOTICE", 0.1)
    log = tmp_path / "log"

    def fill(rank):
        wait_until(lambda: rank == first or log.read_text())
        return len(cache.fill("d", [1], lambda keys: [numbered_sample(1)], progress=False))

    assert attempt(fill, {0: 0, 1: 0, 2: 0}) == [1] * 3
    said = log.read_text().splitlines()[0]
    assert f"for {missing} to call this fill. Inside main_process_first()" in said
    assert "prepare_data()" in said


@pytest.mark.parametrize(
    ("variables", "warns"),
    [
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4", True),
        ("SLURM_PROCID=3 SLURM_NTASKS=4", True),
        ("RANK=0 WORLD_SIZE=4", True),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4", True),
        ("PMI_RANK=1 PMI_SIZE=4", True),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", False),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=1", False),
        ("RANK=0 WORLD_SIZE=1 SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=4", False),
        ("RANK=first WORLD_SIZE=", False),
    ],
)
def test_tasks_without_a_process_group_are_warned(numbers, monkeypatch, variables, warns):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert len(numbers.rows(10, mesh=latentd.Mesh())) == 100
        assert len(numbers.rows(10, mesh=latentd.Mesh(data=(1, 4)))) == 25
        assert len(numbers.rows(10)) == 100
    said = [(warning.filename, "is one of 4" in str(warning.message)) for warning in caught]
    assert said == [(__file__, True)] * warns
