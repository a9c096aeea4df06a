"""Private daemons in the jobs of a real slurmctld and slurmd, and the script in deploy/slurm."""

import json
import re
import shlex
import sys

import pytest
import slurm
import torch
from support import JOBS, PROGRAMS, ROOT, free_ports, is_alive, run, wait_until

MIB = 1 << 20


@pytest.fixture(scope="module", params=["bound", "cgroups"])
def cluster(request, tmp_path_factory):
    with slurm.cluster_in(tmp_path_factory.mktemp("slurm"), request.param == "cgroups") as cluster:
        cluster.environment |= {"PYTHONPATH": str(ROOT / "tests/support"), "OMP_NUM_THREADS": "1"}
        yield cluster


def submit(cluster, store, gate, *flags):
    task = shlex.join(map(str, [sys.executable, JOBS / "slurm_task.py", store, gate]))
    return cluster.submit(*flags, f"--wrap=srun --cpu-bind=cores {task}")


def reports(cluster, job, count):
    def parsed(text):
        lines = re.findall(r"^{.*}$", text, re.M)
        return len(lines) >= count and [json.loads(line) for line in lines]

    return cluster.await_output(job, parsed)


def test_each_of_two_jobs_has_one_daemon_within_its_means_that_ends_with_it(cluster, tmp_path):
    gate, crowd = tmp_path / "gate", ["--ntasks=3", "--overcommit"]
    first = submit(cluster, tmp_path / "a", gate, *crowd, "--mem=1200")
    second = submit(cluster, tmp_path / "b", gate, *crowd, "--mem-per-cpu=1600")
    a, b = reports(cluster, first, 3), reports(cluster, second, 3)
    for tasks, memory in ((a, 1200), (b, 1600)):
        assert len({task["daemon"] for task in tasks}) == 1
        assert {(task["threads"], task["budget"]) for task in tasks} == {(1, memory * MIB // 2)}
        assert tasks[0]["daemon_cpus"] == sorted({cpu for task in tasks for cpu in task["cpus"]})
    assert not set(a[0]["daemon_cpus"]) & set(b[0]["daemon_cpus"])

    cluster.run("scancel", first)
    cluster.await_end(first, "CANCELLED")
    wait_until(lambda: not is_alive(a[0]["daemon"]))
    gate.touch()
    cluster.await_end(second)
    assert {task["daemon"] for task in reports(cluster, second, 6)} == {b[0]["daemon"]}
    wait_until(lambda: not is_alive(b[0]["daemon"]))


def test_a_job_outlives_the_job_whose_daemon_it_shares(cluster, tmp_path):
    first = submit(cluster, tmp_path / "store", tmp_path / "gate")
    (starter,) = reports(cluster, first, 1)
    second = submit(cluster, tmp_path / "store", tmp_path / "gate")
    assert reports(cluster, second, 1)[0]["daemon"] == starter["daemon"]
    cluster.run("scancel", first)
    cluster.await_end(first, "CANCELLED")
    (tmp_path / "gate").touch()
    cluster.await_end(second)
    last = reports(cluster, second, 2)[1]["daemon"]
    # Only a cgroup lets Slurm find the daemon, and then the second job starts its own.
    assert (last != starter["daemon"]) == cluster.confined


@pytest.mark.parametrize("cluster", ["bound"], indirect=True)
def test_the_job_script_resumes_after_a_requeue(cluster, cache, tmp_path):
    with cache.writer(tmp_path / "shared") as writer:
        writer.add_batch({"resid": torch.randn(40, 64, 16, generator=torch.manual_seed(0))})
    scratch = tmp_path / "scratch"
    (port,) = free_ports(1)
    variables = f"LATENTD_SCRATCH={scratch},MASTER_ADDR=127.0.0.1,MASTER_PORT={port}"
    flags = ["--dataset", tmp_path / "shared", "--global-batch-size=64", "--features=32"]

    def train(checkpoint, steps):
        script = [ROOT / "deploy/slurm/train.sbatch", ROOT / "examples/train_resumable.py"]
        more = ["--checkpoint", tmp_path / checkpoint, f"--steps={steps}", "--save-every=7"]
        return cluster.submit("--ntasks=2", f"--export=ALL,{variables}", *script, *flags, *more)

    def losses(text):
        return {int(step): loss for step, loss in re.findall(r"step (\d+) loss (\S+)\n", text)}

    job = train("broken.pt", 10**6)
    cluster.await_output(job, lambda text: len(losses(text)) > 10)
    # This is the warning of the time limit.
    cluster.run("scancel", "--batch", "--signal=USR1", job)
    wait_until(lambda: cluster.state(job) == "PENDING", 60, pause=0.2)
    before = cluster.output(job)
    stop = max(losses(before)) + 70
    after = cluster.await_output(job, lambda text: stop in losses(text) and text[len(before) :])
    cluster.run("scancel", job)
    cluster.await_end(job, "CANCELLED")
    assert min(losses(after)) - max(losses(before)) in (7, 14)

    unbroken = train("unbroken.pt", stop)
    cluster.await_end(unbroken)
    expected = losses(cluster.output(unbroken))
    seen = {step: loss for step, loss in losses(before + after).items() if step <= stop}
    assert seen.items() <= expected.items()
    assert not list(scratch.glob(f"*-{unbroken}"))


@pytest.mark.parametrize(
    ("variables", "mib"),
    [
        ({"SLURM_MEM_PER_NODE": "600"}, 300),
        ({"SLURM_MEM_PER_CPU": "200", "SLURM_CPUS_ON_NODE": "4"}, 400),
        ({"SLURM_MEM_PER_GPU": "500", "SLURM_GPUS_ON_NODE": "2"}, 500),
        ({"SLURM_MEM_PER_NODE": "0"}, None),
        ({"SLURM_MEM_PER_NODE": "-1", "SLURM_MEM_PER_CPU": "9" * 30}, None),
    ],
)
def test_the_budget_is_half_of_what_the_job_asked_for(variables, mib):
    def budget(environment):
        settings = run(PROGRAMS / "latentd", "--check", env=environment).stdout
        return int(re.search(r"^memory = (\d+)", settings, re.M)[1])

    assert budget(variables) == (mib * MIB if mib else budget({}))
