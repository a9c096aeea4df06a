"""Two nodes in network namespaces, each with its own daemon, store and two ranks."""

import contextlib
import os
import re
import subprocess
import sys

import pytest
from support import (
    JOBS,
    Daemon,
    flat,
    ids,
    job_environment,
    job_results,
    joined,
    run,
    write_numbered,
)

PARTS = [range(37), range(37, 100)]


@contextlib.contextmanager
def two_namespaces():
    """They are joined to each other and to nothing else."""
    names = [f"latentd-{os.getpid()}-{node}" for node in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            if run("ip", "netns", "add", name, check=False).returncode:
                pytest.skip("making network namespaces needs root")
            stack.callback(run, "ip", "netns", "delete", name)
        run(
            "ip",
            "link",
            "add",
            "wire",
            "netns",
            names[0],
            "type",
            "veth",
            "peer",
            "wire",
            "netns",
            names[1],
        )
        for node, name in enumerate(names):
            run("ip", "-n", name, "address", "add", f"10.77.0.{node + 1}/24", "dev", "wire")
            for device in ("wire", "lo"):
                run("ip", "-n", name, "link", "set", device, "up")
        yield [["ip", "netns", "exec", name] for name in names]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with two_namespaces() as prefixes, contextlib.ExitStack() as stack:
        launchers = []
        for node, prefix in enumerate(prefixes):
            daemon = Daemon(folder / f"node{node}", prefix=prefix)
            stack.callback(daemon.stop)
            with daemon.connect() as cache:
                write_numbered(cache, "part", PARTS[node])
                if node:  # The same samples, in another order and under another version number.
                    write_numbered(cache, keys=range(99, 50, -1))
                expected = ids(write_numbered(cache).rows(132))
            flags = (
                f"--nnodes=2 --node-rank={node} --nproc-per-node=2 --master-addr=10.77.0.1 "
                "--master-port=29500"
            )
            command = [
                *prefix,
                sys.executable,
                "-m",
                "torch.distributed.run",
                *flags.split(),
                JOBS / "nodes.py",
                folder,
            ]
            launchers.append(
                subprocess.Popen(
                    command, env=job_environment(daemon) | {"GLOO_SOCKET_IFNAME": "wire"}
                )
            )
            stack.callback(launchers[-1].terminate)
        assert [launcher.wait(200) for launcher in launchers] == [0, 0]
    return job_results(folder, 4), expected


def test_nodes_with_the_same_data_get_the_batches_of_one_rank(cluster):
    ranks, expected = cluster
    assert ranks[0]["daemon"] == ranks[1]["daemon"] != ranks[2]["daemon"] == ranks[3]["daemon"]
    assert joined(rank["same"] for rank in ranks) == expected


def test_nodes_with_different_data_are_refused_by_default(cluster):
    for rank in cluster[0]:
        assert re.search(
            r"digest is '\w+' on ranks 0, 1 but '\w+' on ranks 2, 3.*partitioned=True",
            rank["different"],
        )


def test_partitions_take_equal_steps_and_report_the_rest(cluster):
    ranks, _ = cluster
    for epoch in range(2):
        shares = [rank["epochs"][epoch] for rank in ranks]
        assert [[len(batch) for batch in share] for share in shares] == [[10] * 18] * 4
        assert len(set(flat(flat(shares)))) == 720
        assert max(flat(shares[0] + shares[1])) < 370 <= min(flat(shares[2] + shares[3]))
    assert set(flat(ranks[2]["epochs"][0])) != set(flat(ranks[2]["epochs"][1]))
    counts = [
        [rank["stats"][name] for name in ("steps", "eligible", "dropped", "dropped_here")]
        for rank in ranks
    ]
    assert counts == [[18, 1000, 280, 10]] * 2 + [[18, 1000, 280, 270]] * 2


def test_partitions_resume_after_both_have_grown(cluster):
    ranks, _ = cluster
    for rank in ranks:
        assert rank["state"] == rank["state again"] == ranks[0]["state"]
        assert rank["grown steps"] == 28
        assert rank["resumed"] == rank["epochs"][1][6:]
        assert "saved with partitioned=True" in rank["wrong placement"]


def test_partitions_refuse_what_cannot_work(cluster):
    ranks, _ = cluster
    assert ranks[0]["dp tp"] == ranks[1]["dp tp"] != ranks[2]["dp tp"] == ranks[3]["dp tp"]
    for rank in ranks:
        assert "ranks 0, 2 must get the same rows but hold different partitions" in rank["tp dp"]
        assert "needs drop_last=True" in rank["tail"]
        assert "8 and 12" in rank["divide"]
        assert re.search("on ranks 0, 1: .* 370 eligible rows", rank["too big"])
