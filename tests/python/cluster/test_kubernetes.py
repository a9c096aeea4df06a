"""The manifests in deploy/kubernetes. No cluster runs: bubblewrap starts their containers'
commands, each in mount, PID, user, network and IPC namespaces of its own."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import torch
import yaml
from support import ROOT, ids, run, wait_until
from users import open_folder, setpriv

import latentd

FOLDER = ROOT / "deploy/kubernetes"
MANIFESTS = {path.stem: yaml.safe_load(path.read_text()) for path in FOLDER.glob("*.yaml")}
DAEMON_POD, JOB_POD = (MANIFESTS[name]["spec"]["template"]["spec"] for name in ("daemonset", "job"))
(DAEMON,), (TRAINER,) = DAEMON_POD["containers"], JOB_POD["containers"]
READER = """
import json, sys, latentd
dataset = latentd.connect(timeout=60).dataset("/shared/gpt2")
batches = iter(dataset.rows(10, window=1 << 20, framework="numpy"))
print(json.dumps(next(batches)["id"].tolist()), flush=True)
sys.stdin.read()
print(json.dumps([batch["id"].tolist() for batch in batches]))
"""


@pytest.mark.parametrize("version", ["1.30", kubernetes_validate.utils.latest_version()])
@pytest.mark.parametrize("name", MANIFESTS)
def test_the_published_schemas_accept_a_manifest_and_refuse_a_misspelling(name, version):
    kubernetes_validate.validate(MANIFESTS[name], version, strict=True)
    misspelt = json.loads(json.dumps(MANIFESTS[name]).replace("mountPath", "mountpath"))
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, version, strict=True)


def test_the_images_are_those_of_the_containerfile_and_this_version():
    built = set(re.findall(r"-t (\S+)", (FOLDER / "Containerfile").read_text()))
    used = {each["image"] for each in [DAEMON, TRAINER, *DAEMON_POD["initContainers"]]}
    assert used == built
    assert {image.partition(":")[2] for image in used} == {latentd.__version__}


class Node:
    """Has a folder for each volume."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []
        for volume in ("store", "socket", "shared"):
            (folder / volume).mkdir(0o755)
        (init,) = DAEMON_POD["initContainers"]
        run(*self._bubblewrap(init), *init["command"])

    def _bubblewrap(self, container, *flags):
        words = ["bwrap", *flags, "--unshare-pid", "--unshare-net", "--unshare-ipc"]
        for top in Path("/").iterdir():
            if top.name not in ("proc", "dev", "run", "var", "tmp", "shared"):
                words += ["--ro-bind-try", top, top]
        words += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--ro-bind", self.folder]
        words += ["/programs", "--die-with-parent", "--chdir", "/"]
        for mount in container["volumeMounts"]:
            kind = "--ro-bind" if mount.get("readOnly") else "--bind"
            words += [kind, self.folder / mount["name"], mount["mountPath"]]
        return words

    def in_daemon(self, *command):
        user = DAEMON["securityContext"]["runAsUser"]
        flags = ["--unshare-user", "--as-pid-1", "--setenv", "PATH", f"/programs:{os.defpath}"]
        return [*setpriv(user), *self._bubblewrap(DAEMON, *flags), "--remount-ro", "/", *command]

    def in_trainer(self, *command, groups=JOB_POD["securityContext"]["supplementalGroups"]):
        """Outside, it is root, because the interpreter may lie where only root can read it."""
        flags = ["--unshare-user", "--uid", JOB_POD["securityContext"]["runAsUser"]]
        for variable in TRAINER["env"]:
            flags += ["--setenv", variable["name"], variable["value"]]
        words = self._bubblewrap(TRAINER, *flags, "--unsetenv", "LOGNAME", "--unsetenv", "TMPDIR")
        checkout = ["--ro-bind", ROOT, ROOT, "--chdir", ROOT / "examples"]
        return [*setpriv(0, groups), *words, *checkout, *command]

    def start(self, command, **options):
        self.processes.append(subprocess.Popen(list(map(str, command)), text=True, **options))
        return self.processes[-1]

    def passes(self, probe):
        return run(*self.in_daemon(*DAEMON[probe]["exec"]["command"]), check=False).returncode == 0

    def start_daemon(self):
        self.sandbox = self.start(self.in_daemon(*DAEMON["command"]))
        wait_until(lambda: self.passes("startupProbe"))

    def stop_daemon(self):
        """As the kubelet does: with a signal to the container's first process."""
        pid = self.sandbox.pid
        os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), signal.SIGTERM)
        assert self.sandbox.wait(30) == 0


@pytest.fixture
def node():
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    with open_folder() as folder, contextlib.ExitStack() as stack:
        node = Node(folder)
        stack.callback(lambda: [(each.kill(), each.communicate()) for each in node.processes[::-1]])
        node.start_daemon()
        yield node


@pytest.fixture
def shared(node, cache):
    with cache.writer(node.folder / "shared/gpt2") as writer:
        numbers = torch.arange(100 * 64).view(100, 64)
        writer.add_batch({"resid": torch.randn(100, 64, 1024), "id": numbers})
    return cache.dataset(node.folder / "shared/gpt2")


def test_the_probes_tell_whether_the_daemon_serves_and_only_its_group_may_connect(node):
    assert node.passes("readinessProbe")
    assert node.passes("livenessProbe")
    assert "pid 1," in run(*node.in_trainer("/programs/latentctl", "status")).stdout
    outsider = run(*node.in_trainer("/programs/latentctl", "status", groups=()), check=False)
    assert "may not connect" in outsider.stderr
    node.stop_daemon()
    assert not node.passes("readinessProbe")
    assert not node.passes("livenessProbe")


def test_pods_read_one_location_while_others_leave_and_the_daemon_restarts(node, shared):
    expected = ids(shared.rows(10, window=1 << 20))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    pods = [node.start(node.in_trainer(sys.executable, "-c", READER), **pipes) for _ in range(3)]
    assert [json.loads(pod.stdout.readline()) for pod in pods] == [expected[0]] * 3

    def rest_of(pod):
        node.processes.remove(pod)
        return json.loads(pod.communicate(timeout=100)[0])

    assert rest_of(pods[2]) == expected[1:]
    assert rest_of(pods[0]) == expected[1:]
    node.stop_daemon()
    node.start_daemon()
    assert rest_of(pods[1]) == expected[1:]


def test_the_job_trains_and_leaves_a_checkpoint(node, shared):
    quick = ["--global-batch-size=64", "--features=8", "--steps=5"]
    command = node.in_trainer(*TRAINER["command"], *TRAINER["args"], *quick)
    assert re.fullmatch(r"step 5 loss \S+\n", run(*command).stdout)
    assert torch.load(node.folder / "shared/run.pt")["loader"]["digest"] == shared.digest
