"""Devices and replicas, as far as a machine without a GPU can show them."""

import contextlib
import os
import sys
from pathlib import Path

import gpu_double
import pytest
import torch
from clips import write_clips
from support import (
    JOBS,
    ROOT,
    Daemon,
    job_environment,
    job_results,
    python,
    run,
    torchrun,
    write_numbered,
)

import latentd

DOUBLE = ROOT / "build/c/tests/gpu/double/libcuda.so.1"
WITH_DOUBLE = {gpu_double.VARIABLE: str(DOUBLE)} if DOUBLE.exists() else {}
needs_double = pytest.mark.skipif(not WITH_DOUBLE, reason="the CUDA Toolkit's headers are missing")
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


@needs_double
def test_the_gpu_tests_pass_on_the_double(tmp_path):
    tests = Path(__file__).with_name("test_gpu.py")
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}", tests]
    assert " passed, 4 skipped" in run(*command, env=os.environ | WITH_DOUBLE).stdout


@without_gpu
def test_asking_for_cuda_without_it_is_a_clear_error(numbers, cache):
    for device in ("cuda", "cuda:1", 0):
        with pytest.raises(
            latentd.InvalidError, match=r"device 'cuda.*nvidia-smi|built without CUDA"
        ):
            numbers.rows(4, device=device)
    assert cache.status()["streams"] == []


def test_another_device_gets_a_blocking_copy_and_says_so(numbers, daemon):
    loader = numbers.rows(4, device="meta", dtype=torch.float64)
    batch = next(iter(loader))
    assert (batch["x"].device.type, batch["x"].dtype) == ("meta", torch.float64)
    assert loader.stats()["bytes"] == 4 * (8 + 8 * 4)
    assert (loader.stats()["path"], numbers.rows(4).stats()["path"]) == ("blocking", "host")
    assert "this is 'meta'" in loader.stats()["path_reason"]
    daemon.restart()
    list(loader)
    assert "blocking" in daemon.ctl("status").stdout


def test_nothing_loads_the_driver_until_a_gpu_is_asked_for(numbers, daemon):
    code = (
        "import sys, latentd; cache = latentd.connect(sys.argv[1]);"
        "list(cache.dataset('numbers').rows(4, framework='numpy'));"
        "print(open('/proc/self/maps').read())"
    )
    maps = python(
        code, daemon.socket, env=os.environ | {"LD_LIBRARY_PATH": str(DOUBLE.parent)}
    ).stdout
    assert "_native" in maps
    assert "libcuda" not in maps
    assert "libnccl" not in maps


@pytest.mark.parametrize(
    ("local_rank", "current", "in_use", "expected"),
    [
        (None, 0, [], 0),
        (None, 2, [2], 2),
        ("3", 0, [], 3),
        ("3", 0, [0, 3], 3),
        ("3", 1, [1], 1),
        ("3", 0, [0], 0),
        ("5", 0, [], 1),
    ],
)
def test_cuda_means_the_chosen_device_or_else_the_ranks_own(
    monkeypatch, local_rank, current, in_use, expected
):
    monkeypatch.setenv("LOCAL_RANK", local_rank or "")
    assert latentd._tensors._cuda.own_index(current, 4, in_use.__contains__) == expected


def test_a_build_without_the_toolkit_works_and_says_what_it_lacks(tmp_path):
    run("meson", "setup", tmp_path, ROOT, "-Dcuda=disabled", "-Doptimization=0", "-Dwerror=true")
    run("ninja", "-C", tmp_path, "client/latentctl")
    run("meson", "test", "-C", tmp_path, "samples")
    assert (
        "built without the CUDA Toolkit" in run(tmp_path / "client/latentctl", "--version").stdout
    )


def test_broadcasting_needs_a_device_mesh(numbers):
    with pytest.raises(latentd.InvalidError, match="need a DeviceMesh"):
        numbers.rows(4, replicas="broadcast")
    with pytest.raises(latentd.InvalidError, match='"read" or "broadcast"'):
        numbers.rows(4, replicas=True)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Ranks 1 and 3 have a daemon whose payload is gone, so they can only receive."""
    folder = tmp_path_factory.mktemp("replicas")
    with contextlib.ExitStack() as stack:
        daemons = []
        for name in ("intact", "hollow"):
            daemons.append(Daemon(folder / name))
            stack.callback(daemons[-1].stop)
            with daemons[-1].connect() as cache:
                write_numbered(cache), write_clips(cache)
        for segment in daemons[1].segments("numbers") + daemons[1].segments("clips"):
            segment.unlink()
        sockets = [daemon.socket for daemon in daemons * 2]
        torchrun(
            4, JOBS / "replicas.py", folder, *sockets, env=job_environment(daemons[0]) | WITH_DOUBLE
        )
    return job_results(folder, 4)


DEVICES = [(None, "host"), pytest.param("cuda", "pinned", marks=needs_double)]


@pytest.mark.parametrize(("device", "path"), DEVICES)
def test_replicas_receive_what_they_would_have_read(ranks, device, path):
    for rank, results in enumerate(ranks):
        roles = ["receives" if rank % 2 else "sends"] * 4 + ["receives" if rank else "sends"]
        assert results[f"{device}"] == [[True, role, role, path] for role in roles]
        astray = results[f"{device} astray"]
        assert "must seek, set epochs and load states alike" in astray if rank > 1 else astray == 10


def test_pipeline_stages_read_for_themselves_and_replicas_need_the_same_fields(ranks):
    assert [rank["stages"] for rank in ranks] == ["sends", "receives"] * 2
    assert all("share a reader" in rank["fields"] for rank in ranks)


def test_followers_on_several_nodes_are_refused(ranks):
    assert all("one stored dataset on one node" in rank["followers"] for rank in ranks)


def test_the_readers_failure_reaches_its_replica_and_neither_moves_on(ranks):
    assert ranks[0]["damaged"] == ranks[2]["damaged"] == [0, 1]
    assert "DamagedError: sample" in ranks[1]["damaged"][0]
    assert "DamagedError: rank 1 could not take step 0" in ranks[3]["damaged"][0]
    assert ranks[1]["damaged"][1] == ranks[3]["damaged"][1] == 0


def test_a_stalled_or_dead_peer_is_an_error_within_the_timeout(ranks):
    assert (
        "TimedOutError: a replica did not take step 1 of epoch 0 within 3 s" in ranks[0]["lost"][0]
    )
    assert "UnavailableError: a replica was lost at step 1" in ranks[3]["lost"][0]
    assert all(ranks[rank]["lost"][1] == ranks[rank]["lost"][0] for rank in (0, 3))
