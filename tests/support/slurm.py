"""A Slurm cluster of this one node, with its own key, ports and folders."""

import contextlib
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from support import free_ports, run, wait_until

CONFIGURATION = """
ClusterName=latentd
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1000
ProctrackType=proctrack/{tracker}
TaskPlugin={tasks}
MpiDefault=none
MailProg=/bin/true
KillWait=2
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} Sockets=1 CoresPerSocket={cpus} RealMemory=8000
PartitionName=all Nodes=ALL Default=YES
"""
CGROUP_CONFIGURATION = "CgroupPlugin=cgroup/v1\nConstrainCores=yes\nConstrainRAMSpace=yes\n"
CONTROLLERS = ["cpuset", "freezer", "memory"]
# In a cgroup namespace, Slurm's groups lie below this process's, whose limits so go on holding.
OWN_CGROUPS = f"""
set -e
mount -t tmpfs none /sys/fs/cgroup
for name in {" ".join(CONTROLLERS)}; do
    mkdir /sys/fs/cgroup/$name
    mount -t cgroup -o $name none /sys/fs/cgroup/$name
done
exec "$@"
"""


def own_cgroups():
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    return [Path(f"/sys/fs/cgroup/{name}{path}") for _, name, path in lines if name in CONTROLLERS]


class Cluster:
    def __init__(self, folder, confined):
        self.folder, self.confined = folder, confined
        inherited = {name: value for name, value in os.environ.items() if "SLURM_" not in name}
        self.environment = inherited | {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command, **options):
        return run(*command, env=self.environment, cwd=self.folder, **options).stdout.strip()

    def submit(self, *arguments):
        return self.run("sbatch", "--parsable", *arguments)

    def state(self, job):
        return self.run("squeue", "--noheader", "--states=all", "--format=%T", "--job", job)

    def output(self, job):
        path = self.folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def await_output(self, job, ready):
        def check():
            assert self.state(job) != "FAILED", self.output(job)
            return ready(self.output(job))

        return wait_until(check, 120, pause=0.2)

    def await_end(self, job, expected="COMPLETED"):
        busy = ("PENDING", "RUNNING", "COMPLETING")
        wait_until(lambda: self.state(job) not in busy, 120, pause=0.2)
        assert self.state(job) == expected, self.output(job)


@contextlib.contextmanager
def _serving(cluster, name, *command):
    with (cluster.folder / f"{name}.log").open("w") as log:
        words = [str(word) for word in command]
        process = subprocess.Popen(words, stdout=log, stderr=log, env=cluster.environment)
    try:
        yield
    finally:
        process.terminate()
        process.wait(60)


def _remove_cgroups():
    for group in own_cgroups():
        for path in sorted(group.glob("slurm/**"), reverse=True):
            with contextlib.suppress(OSError):
                path.rmdir()


@contextlib.contextmanager
def cluster_in(folder, confined):
    """With `confined`, cgroups hold each job to its memory and CPUs, and find its processes."""
    cpus = len(os.sched_getaffinity(0))
    if os.geteuid() or not shutil.which("slurmd") or cpus < 2:
        pytest.skip("a Slurm cluster needs root, slurmd and two CPUs")
    if confined and len(own_cgroups()) < len(CONTROLLERS):
        pytest.skip("this Slurm needs systemd for version 2 of cgroups")
    settings = CONFIGURATION.format(
        host=socket.gethostname().partition(".")[0],
        ports=free_ports(2),
        folder=folder,
        cpus=cpus,
        tracker="cgroup" if confined else "linuxproc",
        tasks="task/affinity,task/cgroup" if confined else "task/affinity",
    )
    (folder / "slurm.conf").write_text(settings)
    (folder / "cgroup.conf").write_text(CGROUP_CONFIGURATION if confined else "")
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes(os.urandom(128))
    files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
    munge = [f"--{flag}={folder / name}" for flag, name in files.items()]
    within = ["unshare", "--cgroup", "--mount", "sh", "-c", OWN_CGROUPS, "sh"] if confined else []
    cluster = Cluster(folder, confined)
    with contextlib.ExitStack() as stack:
        if confined:
            stack.callback(_remove_cgroups)
        stack.enter_context(_serving(cluster, "munged", "munged", "-Ff", *munge))
        wait_until((folder / "munge").exists)
        stack.enter_context(_serving(cluster, "slurmctld", "slurmctld", "-D"))
        stack.enter_context(_serving(cluster, "slurmd", *within, "slurmd", "-D"))
        wait_until(lambda: cluster.run("sinfo", "-ho%T", check=False) == "idle", 60, pause=0.2)
        try:
            yield cluster
        finally:
            cluster.run("scancel", "--partition=all")
            wait_until(lambda: not cluster.run("squeue", "--noheader"), 60, pause=0.2)
